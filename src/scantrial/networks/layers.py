"""Small layers that the readers with a backbone add to it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

_LOG_GAMMA_SD = 0.2
_DECODER_CHANNELS, _FIRST_STAGE_STRIDE = 32, 4


class RandomGamma(nn.Module):
    """In training, raises each image (batch, channels, rows, columns) to a random power near 1.

    Like dropout, it regularises the network, here against scanners with another contrast.
    """

    def forward(self, images: Tensor) -> Tensor:
        if not self.training:
            return images
        gamma = (_LOG_GAMMA_SD * torch.randn(len(images), 1, 1, 1, device=images.device)).exp()
        if images.requires_grad:  # A power under 1 has no gradient at zero.
            images = images.clamp_min(1e-6)
        return images**gamma


class PyramidDecoder(nn.Module):
    """Maps the feature maps of a backbone's stages to logits for each pixel (Lin et al. 2017)."""

    def __init__(self, stage_channels: Sequence[int], outputs: int) -> None:
        super().__init__()
        width = _DECODER_CHANNELS
        self.laterals = nn.ModuleList(nn.Conv2d(channels, width, 1) for channels in stage_channels)
        self.head = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(width, outputs * _FIRST_STAGE_STRIDE**2, 3, padding=1),
            nn.PixelShuffle(_FIRST_STAGE_STRIDE),
        )

    def forward(self, stage_maps: Sequence[Tensor], shape: tuple[int, int]) -> Tensor:
        """Return (batch, outputs, *shape). The maps are in the order of the stages."""
        *finer, merged = (
            lateral(maps) for lateral, maps in zip(self.laterals, stage_maps, strict=True)
        )
        for maps in reversed(finer):
            merged = maps + functional.interpolate(merged, maps.shape[2:], mode="bilinear")
        return functional.interpolate(self.head(merged).float(), shape, mode="bilinear")
