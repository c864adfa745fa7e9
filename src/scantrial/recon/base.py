"""What all reconstructions share."""

import operator
from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from scantrial.base.settings import Settings
from scantrial.data.measurement import Measurement
from scantrial.physics.encoding import Encoding
from scantrial.physics.similarity import log_error
from scantrial.recon.maps import estimate_maps


class Reconstruction(nn.Module):
    """Makes images (batch, rows, columns) of one contrast and frame. Subclasses supply `solve`."""

    def solve(self, encoding: Encoding, samples: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, measurement: Measurement) -> Tensor:
        return self.solve(measurement.encoding(estimate_maps(measurement)), measurement.samples)

    def images(self, measurement: Measurement) -> Tensor:
        """Return real or complex (batch, contrasts, frames, rows, columns)."""
        images = torch.stack([self(image) for image in measurement.split()], dim=1)
        return images.unflatten(1, (measurement.contrasts, measurement.frames))

    def loss(self, images: Tensor, reference: Tensor) -> Tensor:
        """Return what training minimises, for images and true magnitudes (batch, rows, columns)."""
        return log_error(images, reference)


class CineReconstruction(Reconstruction):
    """Makes all frames together. A subclass supplies `images`."""

    def forward(self, measurement: Measurement) -> Tensor:
        return self.images(measurement)[:, 0, 0]


class SelfSupervised(CineReconstruction):
    """A network that learns to restore what is hidden from it.

    Attributes:
        masks_its_input: whether it hides parts of a full scan itself, or is given a short scan.
    """

    masks_its_input = False
    optimiser: Literal["adamw", "muon"] = "muon"

    def self_supervised_loss(self, measurement: Measurement, full: Measurement) -> Tensor:
        raise NotImplementedError


class MethodSettings(Settings):
    """A reconstruction's table in a study."""

    # Whether it estimates coil maps, for which several coils need the centre of k-space.
    needs_coil_maps: ClassVar[bool] = True
    # Whether it fills in missing Cartesian lines, and so has nothing to do along a trajectory.
    fills_in_lines: ClassVar[bool] = False

    def build(self) -> Reconstruction:
        raise NotImplementedError


class NetworkMethod(MethodSettings):
    """A reconstruction with weights, and how they are trained.

    Attributes:
        steps, batch_size: the length of the training, and the slices of each step.
        learning_rate: Adam's peak learning rate.
        quality_weight: what the loss gains for each dB by which its images' quality score falls
            below the full scan's.
    """

    steps: int = Field(300, ge=1, le=10_000_000)
    batch_size: int = Field(1, ge=1, le=256)
    learning_rate: float = Field(2e-3, gt=0, le=1)
    quality_weight: float = Field(0, ge=0, le=1, exclude_if=operator.not_)
