"""A U-Net that is cheap to train on a CPU, for segmentation and for cine images.

It starts from patches of 2 x 2 pixels, adds the skip connections that `UNet` concatenates, and uses
batch normalisation. A training step takes about half as long as in a `UNet` of equal width.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_PATCH_SIZE = 2
_MAX_WIDTH_FACTOR = 6  # relative to the finest level


class LightUNetOutput(NamedTuple):
    outputs: Tensor  # float32 (batch, out_channels, rows, columns)
    memory: Tensor  # the last features, which another network of equal width can start from
    levels: list[Tensor]  # the encoder's features, finest first


class LightUNet(nn.Module):
    """A U-Net for images of any matrix size.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        channels: The width of the finest level.
        levels: The number of downsamplings. Each doubles the width, up to six times `channels`.
    """

    def __init__(self, in_channels: int, out_channels: int, *, channels: int, levels: int) -> None:
        super().__init__()
        self.size_multiple = _PATCH_SIZE * 2**levels
        self.widths = [channels * min(2**level, _MAX_WIDTH_FACTOR) for level in range(levels + 1)]
        width_pairs = list(pairwise(self.widths))
        self.stem = nn.Conv2d(in_channels, channels, _PATCH_SIZE, _PATCH_SIZE)
        self.down = nn.ModuleList([_conv_norm_relu(channels, channels)])
        self.down.extend(
            nn.Sequential(_conv_norm_relu(narrow, wide, stride=2), _conv_norm_relu(wide, wide))
            for narrow, wide in width_pairs
        )
        self.narrow = nn.ModuleList(
            nn.Conv2d(wide, narrow, 1, bias=False) for narrow, wide in reversed(width_pairs)
        )
        self.up = nn.ModuleList(_conv_norm_relu(width, width) for width, _ in reversed(width_pairs))
        self.head = nn.Conv2d(channels, out_channels * _PATCH_SIZE**2, 1)

    def forward(self, images: Tensor, memory: Tensor | None = None) -> LightUNetOutput:
        """Return the outputs, together with the features that other networks build on.

        Args:
            images: (batch, in_channels, rows, columns).
            memory: The `memory` of an earlier network, which is added to the stem's output.
        """
        rows, columns = images.shape[2:]
        if rows % self.size_multiple or columns % self.size_multiple:
            images = functional.pad(
                images, (0, -columns % self.size_multiple, 0, -rows % self.size_multiple)
            )
        features = self.stem(images.contiguous(memory_format=torch.channels_last))
        if memory is not None:  # a network with fewer levels may have padded it less
            down, across = (features.shape[axis] - memory.shape[axis] for axis in (2, 3))
            features = features + functional.pad(memory, (0, across, 0, down))
        levels = []
        for stage in self.down:
            features = stage(features)
            levels.append(features)
        for narrow, stage, skip in zip(self.narrow, self.up, levels[-2::-1], strict=True):
            features = stage(functional.interpolate(narrow(features), scale_factor=2) + skip)
        outputs = functional.pixel_shuffle(self.head(features), _PATCH_SIZE)[..., :rows, :columns]
        return LightUNetOutput(outputs.float(), features, levels)


def _conv_norm_relu(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))
