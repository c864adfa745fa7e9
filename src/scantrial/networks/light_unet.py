"""A U-Net that is cheap to train on a CPU, for outlining and for cines.

It starts from squares of 2 x 2 pixels, adds its skips where `UNet` joins them, and uses batch
normalisation. A step takes about half the time of a `UNet`'s of equal width.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_PATCH, _MOST_GROWTH = 2, 6


class Maps(NamedTuple):
    outputs: Tensor  # float32 (batch, outputs, rows, columns)
    memory: Tensor  # its last features, which another of equal width can start from
    levels: list[Tensor]  # the features on the way down, finest first


class LightUNet(nn.Module):
    """On any matrix. `channels` is the finest level's width, which `levels` poolings double."""

    def __init__(self, inputs: int, outputs: int, *, channels: int, levels: int) -> None:
        super().__init__()
        self.multiple = _PATCH * 2**levels
        self.widths = [channels * min(2**level, _MOST_GROWTH) for level in range(levels + 1)]
        steps = list(pairwise(self.widths))
        self.stem = nn.Conv2d(inputs, channels, _PATCH, _PATCH)
        self.down = nn.ModuleList([_layer(channels, channels)])
        self.down.extend(nn.Sequential(_layer(a, b, 2), _layer(b, b)) for a, b in steps)
        self.narrow = nn.ModuleList(nn.Conv2d(b, a, 1, bias=False) for a, b in reversed(steps))
        self.up = nn.ModuleList(_layer(a, a) for a, _ in reversed(steps))
        self.head = nn.Conv2d(channels, outputs * _PATCH**2, 1)

    def forward(self, images: Tensor, memory: Tensor | None = None) -> Maps:
        rows, columns = images.shape[2:]
        if rows % self.multiple or columns % self.multiple:
            images = functional.pad(images, (0, -columns % self.multiple, 0, -rows % self.multiple))
        features = self.stem(images.contiguous(memory_format=torch.channels_last))
        if memory is not None:  # which one of fewer levels may have padded less
            down, across = (features.shape[axis] - memory.shape[axis] for axis in (2, 3))
            features = features + functional.pad(memory, (0, across, 0, down))
        levels = []
        for stage in self.down:
            levels.append(features := stage(features))
        for narrow, stage, skipped in zip(self.narrow, self.up, levels[-2::-1], strict=True):
            features = stage(functional.interpolate(narrow(features), scale_factor=2) + skipped)
        outputs = functional.pixel_shuffle(self.head(features), _PATCH)[..., :rows, :columns]
        return Maps(outputs.float(), features, levels)


def _layer(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))
