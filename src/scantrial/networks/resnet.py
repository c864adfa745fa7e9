"""The ResNet: ordinary (He 2016a) or pre-activation (He 2016b), of any depth and width.

Parameters are named as in the published ImageNet checkpoints, so those load without translation.
"""

from typing import NamedTuple

from torch import Tensor, nn

from scantrial.networks.backbone import Backbone


class ResNetLayout(NamedTuple):
    """The size and form of a ResNet.

    Attributes:
        blocks: The number of residual blocks in each stage.
        width: The first stage's channels, which each later stage doubles.
        bottleneck: Whether a block has three convolutions (1 x 1, 3 x 3, 1 x 1), and not two.
        preactivation: Whether batch norm and ReLU come before each convolution.
        imagenet: The Hugging Face repository of its ImageNet weights, if there is one.
    """

    blocks: tuple[int, ...]
    width: int = 64
    bottleneck: bool = False
    preactivation: bool = False
    imagenet: str | None = None

    def build(self, in_channels: int) -> "ResNet":
        """Build an untrained network for images with `in_channels` channels."""
        return ResNet(self, in_channels)


class ResidualBlock(nn.Module):
    """A residual block of two convolutions, or three with a bottleneck.

    Args:
        in_channels: The number of input channels.
        width: The channels of the 3 x 3 convolutions. A bottleneck outputs four times as many.
        stride: The factor by which the block downsamples.
        layout: The form of the block.
    """

    def __init__(self, in_channels: int, width: int, stride: int, layout: ResNetLayout) -> None:
        super().__init__()
        self.preactivation = layout.preactivation
        # Each convolution is (output channels, kernel size, stride).
        convolutions = [(width, 3, stride), (width, 3, 1)]
        if layout.bottleneck:
            convolutions = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        self.num_convolutions = len(convolutions)
        self.out_channels = in_channels
        for number, (channels, size, conv_stride) in enumerate(convolutions, start=1):
            convolution = nn.Conv2d(
                self.out_channels, channels, size, conv_stride, size // 2, bias=False
            )
            norm = nn.BatchNorm2d(self.out_channels if self.preactivation else channels)
            self.add_module(f"conv{number}", convolution)
            self.add_module(f"bn{number}", norm)
            self.out_channels = channels
        self.downsample = nn.Sequential()
        if stride != 1 or in_channels != self.out_channels:
            self.downsample.append(nn.Conv2d(in_channels, self.out_channels, 1, stride, bias=False))
            if not self.preactivation:
                self.downsample.append(nn.BatchNorm2d(self.out_channels))

    def forward(self, features: Tensor) -> Tensor:
        branch = features
        for number in range(1, self.num_convolutions + 1):
            convolution, norm = getattr(self, f"conv{number}"), getattr(self, f"bn{number}")
            if self.preactivation:
                branch = convolution(norm(branch).relu_())
            else:
                branch = norm(convolution(branch.relu_() if number > 1 else branch))
        branch = branch.add_(self.downsample(features))
        return branch if self.preactivation else branch.relu_()


class ResNet(Backbone):
    """A backbone of residual blocks, whose resolution halves from each stage to the next.

    Args:
        layout: The depth, width and form.
        in_channels: The number of image channels.
    """

    def __init__(self, layout: ResNetLayout, in_channels: int) -> None:
        super().__init__(in_channels, layout.width)
        self.layout = layout
        channels = layout.width
        for stage, num_blocks in enumerate(layout.blocks):
            blocks = nn.Sequential()
            for index in range(num_blocks):
                stride = 2 if stage > 0 and index == 0 else 1
                block = ResidualBlock(channels, layout.width * 2**stage, stride, layout)
                blocks.append(block)
                channels = block.out_channels
            self.add_module(f"layer{stage + 1}", blocks)
        self.last = nn.Sequential()
        if layout.preactivation:
            self.last.extend([nn.BatchNorm2d(channels), nn.ReLU(inplace=True)])
        self.features = 2 * channels

    @property
    def stages(self) -> list[nn.Module]:
        layers = [getattr(self, f"layer{n + 1}") for n in range(len(self.layout.blocks))]
        return [*layers, self.last]
