"""The ResNet: ordinary (He 2016a) or pre-activation (He 2016b), of any depth and width.

Parameters are named as in the published ImageNet checkpoints, so those load without translation.
"""

import copy
from itertools import pairwise
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval


class Layout(NamedTuple):
    """Blocks per stage, the first stage's channels, and the hub's ImageNet weights if any."""

    blocks: tuple[int, ...]
    width: int = 64
    bottleneck: bool = False
    preactivation: bool = False
    imagenet: str | None = None


LAYOUTS = {
    "resnet-small": Layout((1, 1, 1), width=16),
    "resnet14": Layout((2, 2, 2), imagenet="timm/resnet18.a1_in1k"),  # ResNet-18's first 3 stages
    "resnet18": Layout((2, 2, 2, 2), imagenet="timm/resnet18.a1_in1k"),
    "resnet50": Layout((3, 4, 6, 3), bottleneck=True, imagenet="timm/resnet50.a1_in1k"),
    "preact-resnet18": Layout((2, 2, 2, 2), preactivation=True),
    "preact-resnet50": Layout((3, 4, 6, 3), bottleneck=True, preactivation=True),
}


class Block(nn.Module):
    """A residual block of two convolutions, or three with a bottleneck."""

    def __init__(self, inputs: int, width: int, stride: int, layout: Layout) -> None:
        super().__init__()
        self.preactivation = layout.preactivation
        # (output channels, kernel size, stride) of each convolution
        steps = [(width, 3, stride), (width, 3, 1)]
        if layout.bottleneck:
            steps = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        self.depth = len(steps)
        self.outputs = inputs
        for number, (outputs, size, step) in enumerate(steps, start=1):
            convolution = nn.Conv2d(self.outputs, outputs, size, step, size // 2, bias=False)
            norm = nn.BatchNorm2d(self.outputs if self.preactivation else outputs)
            self.add_module(f"conv{number}", convolution)
            self.add_module(f"bn{number}", norm)
            self.outputs = outputs
        self.downsample = nn.Sequential()
        if stride != 1 or inputs != self.outputs:
            self.downsample.append(nn.Conv2d(inputs, self.outputs, 1, stride, bias=False))
            if not self.preactivation:
                self.downsample.append(nn.BatchNorm2d(self.outputs))

    def forward(self, features: Tensor) -> Tensor:
        branch = features
        for number in range(1, self.depth + 1):
            convolution, norm = getattr(self, f"conv{number}"), getattr(self, f"bn{number}")
            if self.preactivation:
                branch = convolution(norm(branch).relu_())
            else:
                branch = norm(convolution(branch.relu_() if number > 1 else branch))
        branch = branch.add_(self.downsample(features))
        return branch if self.preactivation else branch.relu_()


class ResNet(nn.Module):
    """Images (batch, channels, height, width) to features (batch, `self.features`).

    The features are the last map's mean and maximum: the maximum keeps a small lesion from being
    averaged away.
    """

    def __init__(self, layout: Layout, channels: int) -> None:
        super().__init__()
        self.layout = layout
        self.conv1 = nn.Conv2d(channels, layout.width, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(layout.width)
        channels = layout.width
        for stage, count in enumerate(layout.blocks):
            blocks = nn.Sequential()
            for index in range(count):
                stride = 2 if stage > 0 and index == 0 else 1
                block = Block(channels, layout.width * 2**stage, stride, layout)
                blocks.append(block)
                channels = block.outputs
            self.add_module(f"layer{stage + 1}", blocks)
        self.last = nn.Sequential()
        if layout.preactivation:
            self.last.extend([nn.BatchNorm2d(channels), nn.ReLU(inplace=True)])
        self.features = 2 * channels

    def forward(self, images: Tensor) -> Tensor:
        return self.after_first_convolution(self.conv1(images))

    def after_first_convolution(self, maps: Tensor) -> Tensor:
        """The rest of the network, for callers that compute `conv1` in a way of their own."""
        maps = self.bn1(maps.contiguous(memory_format=torch.channels_last))
        # Pooling commutes with ReLU, and leaves it a quarter of the work.
        maps = functional.max_pool2d(maps, 3, 2, 1).relu()
        for stage in range(len(self.layout.blocks)):
            maps = getattr(self, f"layer{stage + 1}")(maps)
        maps = self.last(maps).float()
        return torch.cat([maps.mean((2, 3)), maps.amax((2, 3))], dim=1)

    def folded(self) -> Self:
        """A copy for inference, with each batch norm that follows a convolution folded into it."""
        network = copy.deepcopy(self).eval()
        for parent in list(network.modules()):
            for (first, convolution), (second, norm) in pairwise(list(parent.named_children())):
                if isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                    if isinstance(parent, Block) and parent.preactivation:
                        continue  # there the norm runs before its convolution
                    setattr(parent, first, fuse_conv_bn_eval(convolution, norm))
                    setattr(parent, second, nn.Identity())
        return network
