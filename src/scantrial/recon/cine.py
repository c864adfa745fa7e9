"""A cine's lines on their grid, and linear interpolation of each line in time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import torch
from torch import Tensor

from scantrial.data.measurement import Measurement
from scantrial.physics.coils import root_sum_of_squares
from scantrial.physics.fourier import to_image, to_kspace
from scantrial.recon.base import CineReconstruction, MethodSettings, Reconstruction


@dataclass(frozen=True)
class CineLines:
    """One contrast's frames in hybrid space: image along the readout, and k-space across it.

    Attributes:
        values: complex (batch, frames, coils, rows, lines), zero where nothing was measured.
        taken: (frames, lines) whether each was measured.
        scale: (batch, 1, 1, 1, 1) what `values` were divided by, for images of about unit power.
    """

    values: Tensor
    taken: Tensor
    scale: Tensor

    @classmethod
    def of_contrasts(cls, measurement: Measurement) -> list[Self]:
        return [cls.of(measurement.split(contrast)) for contrast in range(measurement.contrasts)]

    @classmethod
    def of(cls, frames: Sequence[Measurement], scale: Tensor | None = None) -> Self:
        """Put the Cartesian measurements of one contrast's frames on their grid.

        Args:
            scale: that of other lines, to be in the same units as they are.
        """
        (batch, coils), (rows, width) = frames[0].samples.shape[:2], frames[0].shape
        values = frames[0].samples.new_zeros(batch, len(frames), coils, rows, width)
        taken = torch.zeros(len(frames), width, dtype=torch.bool, device=values.device)
        for index, frame in enumerate(frames):
            assert frame.lines is not None
            values[:, index, :, :, frame.lines + width // 2] = to_image(frame.samples, (-2,))
            taken[index, frame.lines + width // 2] = True
        if scale is None:  # The squares of raw values may not fit in float32.
            norms = torch.view_as_real(values).flatten(1).norm(dim=1, dtype=torch.float64)
            scale = (norms / (len(frames) * rows * width) ** 0.5).float().view(-1, 1, 1, 1, 1)
        return cls(values / scale.where(scale > 0, 1), taken, scale)

    @cached_property
    def interpolated(self) -> Tensor:
        """Each line, interpolated from the nearest other frames that have it. Time is periodic."""
        frames = len(self.taken)
        if frames == 1:
            return torch.zeros_like(self.values)
        frame = torch.arange(frames, device=self.taken.device)[:, None]
        distances = torch.arange(1, frames, device=self.taken.device)

        def find_nearest(direction: int) -> tuple[Tensor, Tensor]:
            # If no other frame has the line, this lands on one that holds zero there.
            gap = 1 + self.taken[(frame + direction * distances) % frames].byte().argmax(dim=1)
            index = ((frame + direction * gap) % frames)[None, :, None, None]
            return gap[:, None, None], self.values.gather(1, index.expand_as(self.values))

        (gap_before, before), (gap_after, after) = find_nearest(-1), find_nearest(1)
        return before + (after - before) * (gap_before / (gap_before + gap_after))

    @property
    def mean(self) -> Tensor:
        """(batch, 1, coils, rows, lines) each line's mean over the frames that have it."""
        return self.values.sum(dim=1, keepdim=True) / self.taken.sum(dim=0).clamp_min(1)

    def enforce_consistency(self, estimate: Tensor) -> Tensor:
        """Return an estimate of `values`, with the measured lines put back."""
        return torch.where(self.taken[:, None, None], self.values, estimate)


def hybrid_to_images(hybrid: Tensor) -> Tensor:
    return to_image(hybrid, (-1,))


def images_to_hybrid(images: Tensor) -> Tensor:
    return to_kspace(images, (-1,))


class InterpolationSettings(MethodSettings):
    """The table of interpolation in time.

    Attributes:
        kind: linear interpolation of each line of a cine in time.
    """

    needs_coil_maps, fills_in_lines = False, True

    kind: Literal["interpolation"]

    def build(self) -> Reconstruction:
        return Interpolation()


class Interpolation(CineReconstruction):
    """Fills in each missing line linearly, from the nearest frames that have it."""

    def images(self, measurement: Measurement) -> Tensor:
        contrasts = []
        for lines in CineLines.of_contrasts(measurement):
            coil_images = hybrid_to_images(lines.enforce_consistency(lines.interpolated))
            contrasts.append(root_sum_of_squares(coil_images) * lines.scale[:, 0])
        return torch.stack(contrasts, dim=1)
