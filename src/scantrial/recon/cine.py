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
    """Hybrid space: image along the readout, and k-space across it. A still has one frame.

    Attributes:
        values: complex (batch, frames, coils, rows, lines), zero where nothing was measured.
        taken: (frames, lines) which were measured.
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
        """Put the Cartesian measurements of one contrast's frames on their grid."""
        (batch, coils), (rows, width) = frames[0].samples.shape[:2], frames[0].shape
        values = frames[0].samples.new_zeros(batch, len(frames), coils, rows, width)
        taken = torch.zeros(len(frames), width, dtype=torch.bool, device=values.device)
        for index, frame in enumerate(frames):
            assert frame.lines is not None
            values[:, index, :, :, frame.lines + width // 2] = to_image(frame.samples, (-2,))
            taken[index, frame.lines + width // 2] = True
        if scale is None:  # in double precision, because squares of raw values may not fit
            norms = torch.view_as_real(values).flatten(1).norm(dim=1, dtype=torch.float64)
            scale = (norms / (len(frames) * rows * width) ** 0.5).float().view(-1, 1, 1, 1, 1)
        return cls(values / scale.where(scale > 0, 1), taken, scale)

    @cached_property
    def from_neighbours(self) -> Tensor:
        """Each line as the nearest other frames that have it predict it. A heartbeat is a loop."""
        frames = len(self.taken)
        if frames == 1:
            return torch.zeros_like(self.values)
        now = torch.arange(frames, device=self.taken.device)[:, None]
        steps = now.T[:, 1:]
        ends = []
        for sign in (-1, 1):
            # If no other frame has the line, this lands on one that holds zero there.
            gap = 1 + self.taken[(now + sign * steps) % frames].byte().argmax(dim=1)
            index = ((now + sign * gap) % frames)[None, :, None, None].expand_as(self.values)
            ends.append((gap[:, None, None], self.values.gather(1, index)))
        (back, before), (on, after) = ends
        return before + (after - before) * (back / (back + on))

    @property
    def mean(self) -> Tensor:
        """(batch, 1, coils, rows, lines) each line's mean over the frames that have it."""
        return self.values.sum(dim=1, keepdim=True) / self.taken.sum(dim=0).clamp_min(1)

    def restored(self, estimate: Tensor) -> Tensor:
        """An estimate of `values`, with the measured lines put back."""
        return self.values + estimate * ~self.taken[:, None, None]


def images_of(hybrid: Tensor) -> Tensor:
    return to_image(hybrid, (-1,))


def hybrid_of(images: Tensor) -> Tensor:
    return to_kspace(images, (-1,))


class InterpolationSettings(MethodSettings):
    needs_coil_maps, fills_in_lines = False, True

    kind: Literal["interpolation"]

    def build(self) -> Reconstruction:
        return Interpolation()


class Interpolation(CineReconstruction):
    def images(self, measurement: Measurement) -> Tensor:
        contrasts = []
        for lines in CineLines.of_contrasts(measurement):
            coil_images = images_of(lines.restored(lines.from_neighbours))
            contrasts.append(root_sum_of_squares(coil_images) * lines.scale[:, 0])
        return torch.stack(contrasts, dim=1)
