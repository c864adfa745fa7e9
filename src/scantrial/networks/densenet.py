"""DenseNet (Huang et al. 2017)."""

from collections import OrderedDict
from typing import NamedTuple

import torch
from torch import Tensor, nn

from scantrial.networks.backbone import Backbone


class DenseNetLayout(NamedTuple):
    """The size of a DenseNet.

    Attributes:
        blocks: The number of layers in each dense block.
        growth: The number of channels that each layer adds.
        imagenet: The Hugging Face repository of its ImageNet weights, if there is one.
    """

    blocks: tuple[int, ...]
    growth: int = 32
    imagenet: str | None = None

    def build(self, in_channels: int) -> "DenseNet":
        """Build an untrained network for images with `in_channels` channels."""
        return DenseNet(self, in_channels)


def _norm_relu_conv(
    suffix: str, in_channels: int, out_channels: int, kernel_size: int
) -> dict[str, nn.Module]:
    """Return the three modules under their names in the ImageNet checkpoint."""
    return {
        f"norm{suffix}": nn.BatchNorm2d(in_channels),
        f"relu{suffix}": nn.ReLU(inplace=True),
        f"conv{suffix}": nn.Conv2d(
            in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False
        ),
    }


class _DenseLayer(nn.Sequential):
    """A bottleneck and a 3 x 3 convolution, whose output is concatenated to their input."""

    def __init__(self, in_channels: int, growth: int) -> None:
        bottleneck = _norm_relu_conv("1", in_channels, 4 * growth, 1)
        super().__init__(OrderedDict(bottleneck | _norm_relu_conv("2", 4 * growth, growth, 3)))

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([features, super().forward(features)], dim=1)


def _transition(in_channels: int) -> nn.Sequential:
    """Return a layer that halves both the channels and the resolution."""
    norm, relu, convolution = _norm_relu_conv("", in_channels, in_channels // 2, 1).items()
    # Pooling commutes with a 1 x 1 convolution, and leaves it a quarter of the work.
    pool = "pool", nn.AvgPool2d(2, ceil_mode=True)
    return nn.Sequential(OrderedDict([norm, relu, pool, convolution]))


class DenseNet(Backbone):
    """A backbone in which each layer sees the outputs of all earlier layers in its block.

    Args:
        layout: The depth and the growth rate.
        in_channels: The number of image channels.
    """

    def __init__(self, layout: DenseNetLayout, in_channels: int) -> None:
        channels = 2 * layout.growth
        super().__init__(in_channels, channels)
        self.body = nn.Sequential()
        for number, num_layers in enumerate(layout.blocks, start=1):
            if number > 1:
                self.body.add_module(f"transition{number - 1}", _transition(channels))
                channels //= 2
            block = nn.Sequential()
            for index in range(1, num_layers + 1):
                block.add_module(f"denselayer{index}", _DenseLayer(channels, layout.growth))
                channels += layout.growth
            self.body.add_module(f"denseblock{number}", block)
        self.body.add_module("norm5", nn.BatchNorm2d(channels))
        self.body.add_module("relu5", nn.ReLU())
        self.features = 2 * channels

    @property
    def stages(self) -> list[nn.Module]:
        return list(self.body)

    def published_name(self, name: str) -> str:
        if name.startswith("body."):
            return "features." + name.removeprefix("body.")
        return "features." + name.replace("conv1.", "conv0.").replace("bn1.", "norm0.")
