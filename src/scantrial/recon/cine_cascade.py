"""A cascade of small U-Nets that refines a cine's frames, and puts the measured lines back.

It starts from the interpolation in time. A k-space transformer makes its own first guess.
"""

from typing import Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from scantrial.base.settings import Settings
from scantrial.data.measurement import Measurement
from scantrial.networks.light_unet import LightUNet
from scantrial.physics.coils import root_sum_of_squares
from scantrial.physics.fourier import to_image, to_kspace
from scantrial.recon.base import NetworkMethod, SelfSupervised
from scantrial.recon.cine import CineLines, hybrid_to_images, images_to_hybrid

UNET_CHANNELS = 10  # the channels in which a U-Net gets a frame
_MAP_WINDOW_SD = 4.0  # in cycles/FOV


class CascadeSize(Settings):
    """The U-Nets that refine a cine.

    Attributes:
        cascades, channels: how many U-Nets refine the frames, and their width.
    """

    cascades: int = Field(2, ge=1, le=12)
    channels: int = Field(16, ge=2, le=256)


class CascadeSettings(CascadeSize, NetworkMethod):
    """The table of the cascade as a reconstruction.

    Attributes:
        kind: U-Nets that refine a cine's interpolation in time.
    """

    needs_coil_maps, fills_in_lines = False, True

    kind: Literal["cine-cascade"]
    learning_rate: float = Field(4e-3, gt=0, le=1)

    def build(self) -> "CineCascade":
        return CineCascade(self)


class FilledCine(NamedTuple):
    """One contrast's cine with its missing lines filled in, in the units of `lines`.

    Attributes:
        images: complex (batch, frames, coils, rows, columns).
        change: what the last data consistency step changed in them.
        memory: the last U-Net's hidden features.
    """

    lines: CineLines
    images: Tensor
    change: Tensor
    memory: Tensor | None


class CineCascade(SelfSupervised):
    """The U-Nets see the coils combined, so any number and order of coils will do."""

    def __init__(self, size: CascadeSize) -> None:
        super().__init__()
        self.optimiser = "muon"
        self.cascades = nn.ModuleList(
            LightUNet(UNET_CHANNELS, 2, channels=size.channels, levels=2)
            for _ in range(size.cascades)
        )
        for name, parameter in self.cascades.named_parameters():
            if ".head." in name:  # so that training starts from the first guess
                nn.init.zeros_(parameter)

    def fill(self, lines: CineLines) -> FilledCine:
        """Return every frame's coil images, whose measured lines are exactly those of `lines`."""
        return self.refine(lines, lines.interpolated)

    def refine(self, lines: CineLines, guess: Tensor) -> FilledCine:
        """Run the U-Nets on a guess at every line, which has the shape of `lines.values`."""
        change = hybrid_to_images((lines.values - guess).where(lines.taken[:, None, None], 0))
        images, memory = hybrid_to_images(lines.enforce_consistency(guess)), None
        for cascade in self.cascades:
            maps = low_resolution_maps(images)
            outputs, memory, _ = cascade(unet_input(images, change, maps), memory)
            step = torch.complex(*outputs.unbind(1)).unflatten(0, images.shape[:2])
            refined = images + step[:, :, None] * maps
            images = hybrid_to_images(lines.enforce_consistency(images_to_hybrid(refined)))
            change = images - refined
        return FilledCine(lines, images, change, memory)

    def images(self, measurement: Measurement) -> Tensor:
        filled = map(self.fill, CineLines.of_contrasts(measurement))
        images = [root_sum_of_squares(cine.images) * cine.lines.scale[:, 0] for cine in filled]
        return torch.stack(images, dim=1)

    def self_supervised_loss(self, measurement: Measurement, full: Measurement) -> Tensor:
        return self.error(list(map(self.fill, CineLines.of_contrasts(measurement))), full)

    def error(self, contrasts: list[FilledCine], full: Measurement) -> Tensor:
        """Return the mean absolute error of the filled-in cines, against the full scan."""
        errors = []
        for contrast, filled in enumerate(contrasts):
            reference = CineLines.of(full.split(contrast), filled.lines.scale).values
            residual = (filled.images - hybrid_to_images(reference)).where(
                filled.lines.scale > 0, 0
            )
            parts = torch.view_as_real(self.weigh_residual(residual))
            errors.append(parts.abs().mean() * reference.shape[2] ** 0.5)
        return torch.stack(errors).mean()

    def weigh_residual(self, residual: Tensor) -> Tensor:
        """Return the images' error in the form in which the loss counts it."""
        return residual


def low_resolution_maps(images: Tensor) -> Tensor:
    """Return maps (batch, 1, coils, rows, columns) from the frames' blurred mean."""
    rows, columns = (torch.arange(n, device=images.device) - n // 2 for n in images.shape[3:])
    window = torch.exp(-(rows[:, None] ** 2 + columns**2) / (2 * _MAP_WINDOW_SD**2))
    smooth = to_image(to_kspace(images.detach().mean(dim=1, keepdim=True)) * window)
    return smooth / (root_sum_of_squares(smooth)[:, :, None] + 1e-4)


def unet_input(images: Tensor, change: Tensor, maps: Tensor) -> Tensor:
    """Return a U-Net's input (batch x frames, `UNET_CHANNELS`, rows, columns).

    Its five complex images are a frame and its `change`, the mean of each over the two adjacent
    frames, and the mean of all frames.
    """
    combined = torch.stack([(part * maps.conj()).sum(dim=2) for part in (images, change)], dim=-1)
    adjacent = (combined.roll(1, 1) + combined.roll(-1, 1)) / 2
    mean = combined[..., :1].mean(dim=1, keepdim=True).expand_as(combined[..., :1])
    channels = torch.view_as_real(torch.cat([combined, adjacent, mean], dim=-1))
    return channels.flatten(-2).flatten(0, 1).permute(0, 3, 1, 2)
