"""What all reconstructions share."""

import operator
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from scantrial.base.settings import Settings
from scantrial.data.measurement import Measurement
from scantrial.physics.encoding import Encoding
from scantrial.physics.similarity import log_error
from scantrial.recon.maps import measured_maps


class Reconstruction(nn.Module):
    """A Measurement to complex images (batch, rows, columns). Subclasses supply `solve`."""

    def solve(self, encoding: Encoding, samples: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, measurement: Measurement) -> Tensor:
        return self.solve(measurement.encoding(measured_maps(measurement)), measurement.samples)

    def frames(self, measurement: Measurement) -> Tensor:
        """(batch, frames, rows, columns) of a cine."""
        return torch.stack([self(part) for part in measurement.parts], dim=1)

    def loss(self, images: Tensor, reference: Tensor) -> Tensor:
        """What training minimises, for its images and true magnitudes (batch, rows, columns)."""
        return log_error(images, reference)


class SelfTaught(Reconstruction):
    """A network that learns to restore what is hidden from it. Subclasses supply `frames`."""

    hides_itself = False  # else it is given a short scan
    optimiser: Literal["adamw", "muon"] = "muon"

    def self_loss(self, measured: Measurement, full: Measurement) -> Tensor:
        raise NotImplementedError

    def forward(self, measurement: Measurement) -> Tensor:
        return self.frames(measurement)[:, 0]


class MethodSettings(Settings):
    def build(self) -> Reconstruction:
        raise NotImplementedError

    def work(self, coils: int) -> float:
        """The time for a pixel, relative to that of a reader's training step."""
        raise NotImplementedError


class NetworkMethod(MethodSettings):
    """A reconstruction with weights, and how they are trained."""

    steps: int = Field(300, ge=1, le=10_000_000)
    batch_size: int = Field(1, ge=1, le=256)
    learning_rate: float = Field(2e-3, gt=0, le=1)
    quality_weight: float = Field(0, ge=0, le=1, exclude_if=operator.not_)


def steps_work(steps: int, coils: int) -> float:
    """`MethodSettings.work` for this many uses of A^H A, with the maps' estimation."""
    return (steps + 10) * (0.15 + 0.06 * coils)
