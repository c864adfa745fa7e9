"""A light decoder that turns a backbone's stages into lesion maps."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from scantrial.device import full_precision

_WIDTH = 32
_INITIAL_LOG_ODDS = -4.0  # Few pixels lie in a lesion.


class LesionDecoder(nn.Module):
    """A feature pyramid (Lin et al. 2017), whose output has twice the first stage's resolution.

    Args:
        stage_channels: the channels of each of the backbone's stages, finest first.
        maps: how many lesion maps it makes.
    """

    def __init__(self, stage_channels: Sequence[int], maps: int) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(_convolution(channels, 1) for channels in stage_channels)
        self.merge = _convolution(_WIDTH, 3)
        self.output = nn.Conv2d(_WIDTH, 4 * maps, 3, padding=1)
        assert self.output.bias is not None
        with torch.no_grad():  # The four pixels of a block start alike, so no checkerboard shows.
            self.output.weight.copy_(self.output.weight[::4].repeat_interleave(4, dim=0))
            self.output.bias.fill_(_INITIAL_LOG_ODDS)

    def forward(self, stage_maps: Sequence[Tensor]) -> Tensor:
        """Return log odds (batch, maps, rows, columns)."""
        *finer, merged = (
            lateral(maps) for lateral, maps in zip(self.laterals, stage_maps, strict=True)
        )
        for maps in reversed(finer):
            merged = maps + functional.interpolate(merged, maps.shape[2:], mode="bilinear")
        features = self.merge(merged)
        with full_precision(features.device):
            return functional.pixel_shuffle(self.output(features.float()), 2)


def _convolution(in_channels: int, size: int) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, _WIDTH, size, padding=size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(_WIDTH), nn.ReLU(inplace=True))
