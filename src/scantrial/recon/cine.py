"""A cine's lines on their grid, and linear interpolation of each line in time."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import torch
from torch import Tensor

from scantrial.data.measurement import Measurement
from scantrial.physics.coils import root_sum_of_squares
from scantrial.physics.fourier import to_image, to_kspace
from scantrial.recon.base import MethodSettings, Reconstruction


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
    def of(cls, measurement: Measurement, scale: Tensor | None = None) -> Self:
        parts, (rows, width) = measurement.parts, measurement.shape
        batch, coils = measurement.samples.shape[:2]
        values = measurement.samples.new_zeros(batch, len(parts), coils, rows, width)
        taken = torch.zeros(len(parts), width, dtype=torch.bool, device=values.device)
        for frame, part in enumerate(parts):
            values[:, frame, :, :, part.sampling + width // 2] = to_image(part.samples, (-2,))
            taken[frame, part.sampling + width // 2] = True
        if scale is None:  # in double precision, because squares of raw values may not fit
            norms = torch.view_as_real(values).flatten(1).norm(dim=1, dtype=torch.float64)
            scale = (norms / (len(parts) * rows * width) ** 0.5).float().view(-1, 1, 1, 1, 1)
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
    kind: Literal["interpolation"]

    def build(self) -> Reconstruction:
        return Interpolation()

    def work(self, coils: int) -> float:
        return 0.2 * coils


class Interpolation(Reconstruction):
    def frames(self, measurement: Measurement) -> Tensor:
        lines = CineLines.of(measurement)
        images = images_of(lines.restored(lines.from_neighbours))
        return root_sum_of_squares(images) * lines.scale[:, 0]

    def forward(self, measurement: Measurement) -> Tensor:
        return self.frames(measurement)[:, 0]
