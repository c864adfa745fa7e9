"""A 2-D U-Net (Ronneberger, Fischer and Brox), with instance normalisation and leaky ReLUs."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_NEGATIVE_SLOPE = 0.2
_NORM_EPSILON = 1e-5
_MIN_PIXELS_TO_SPLIT = 96 * 96  # a CPU is faster on images this large one at a time


class UNet(nn.Module):
    """A U-Net that maps (batch, in_channels, rows, columns) to (batch, out_channels, ...).

    It takes any matrix size, and returns float32 on the same matrix. No example affects another,
    and training and evaluation behave alike.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        channels: The width of the finest level.
        levels: The number of poolings, each of which doubles the width.
        patch: Squares of this many pixels a side are stacked as channels on the way in, and
            unstacked on the way out. That loses nothing, and divides the work by patch^2.

    Example:
        >>> UNet(1, 3, channels=4, levels=2)(torch.rand(2, 1, 21, 30)).shape
        torch.Size([2, 3, 21, 30])
    """

    def __init__(
        self, in_channels: int, out_channels: int, *, channels: int, levels: int, patch: int = 1
    ) -> None:
        super().__init__()
        self.patch, self.size_multiple = patch, patch * 2**levels
        widths = [channels * 2**level for level in range(levels + 1)]
        self.down = nn.ModuleList(map(_conv_block, [in_channels * patch**2, *widths], widths))
        decoder_widths = widths[-2::-1]
        self.enlarge = nn.ModuleList(
            nn.Sequential(nn.ConvTranspose2d(2 * n, n, 2, stride=2, bias=False), _NormActivation())
            for n in decoder_widths
        )
        self.up = nn.ModuleList(_conv_block(2 * n, n) for n in decoder_widths)
        self.head = nn.Conv2d(channels, out_channels * patch**2, 1)

    def forward(self, images: Tensor) -> Tensor:
        rows, columns = images.shape[2:]
        pad_rows, pad_columns = -rows % self.size_multiple, -columns % self.size_multiple
        top, left = pad_rows // 2, pad_columns // 2
        if pad_rows or pad_columns:
            images = functional.pad(images, (left, pad_columns - left, top, pad_rows - top))
        if self.patch > 1:
            images = functional.pixel_unshuffle(images, self.patch)
        # One example's features stay in the cache, and have the faster normalisation.
        if images.is_cpu and len(images) > 1 and images[0, 0].numel() >= _MIN_PIXELS_TO_SPLIT:
            result = torch.cat([self._encode_and_decode(image) for image in images.split(1)])
        else:
            result = self._encode_and_decode(images)
        if self.patch > 1:
            result = functional.pixel_shuffle(result, self.patch)
        return result[..., top : top + rows, left : left + columns].float()

    def _encode_and_decode(self, images: Tensor) -> Tensor:
        features = self.down[0](_to_channels_last(images))
        skips = []
        for block in self.down[1:]:
            skips.append(features)
            features = block(functional.avg_pool2d(features, 2))
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            features = block(torch.cat([enlarge(features), skips.pop()], dim=1))
        return self.head(features)


def _to_channels_last(images: Tensor) -> Tensor:
    """Copy to channels-last. Unlike `contiguous`, this also sets strides for axes of length 1."""
    return torch.empty_like(images, memory_format=torch.channels_last).copy_(images)


def _conv_block(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False),
        _NormActivation(),
        nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False),
        _NormActivation(),
    )


class _NormActivation(nn.Module):
    """Instance normalisation, followed by a leaky ReLU."""

    def forward(self, features: Tensor) -> Tensor:
        # For one example the two are the same, and only batch normalisation keeps channels last.
        norm = torch.batch_norm if len(features) == 1 else torch.instance_norm
        normalised = norm(features, None, None, None, None, True, 0.0, _NORM_EPSILON, False)
        return functional.leaky_relu(normalised, _NEGATIVE_SLOPE, inplace=True)
