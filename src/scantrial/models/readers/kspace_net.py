"""KSpace-Net, of the EMRT paper: complex kernels applied in k-space, then a ResNet.

The paper multiplies k-space by each kernel's spectrum and transforms every product back. That is
one inverse transform followed by a small circular convolution, which is what runs here.
"""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from scantrial.base.errors import InputError
from scantrial.data.measurement import Measurement
from scantrial.models.readers.base import Reader, ReaderShape
from scantrial.models.readers.classifier import Classifier, ClassifierSettings
from scantrial.physics.coils import matched_combination


class KSpaceNetSettings(ClassifierSettings):
    """KSpace-Net's table.

    Attributes:
        kind: complex kernels in k-space, followed by a classifier.
        kernels, kernel_size: the number of those kernels, and their side.
        magnitude: whether the backbone gets each filtered image's magnitude. Otherwise it gets real
            and imaginary parts, of the matched combination if there are several coils.
    """

    kind: Literal["kspace-net", "kspace-net-paper"]
    kernels: int = Field(1, ge=1, le=64)
    kernel_size: int = Field(5, ge=1, le=15)
    magnitude: bool = True

    def check(self, shape: ReaderShape, matrix: tuple[int, int]) -> None:
        super().check(shape, matrix)
        if min(matrix) // (self.downsample or 1) < self.kernel_size + 2:
            raise InputError(f"kernel_size is too large for a matrix of {min(matrix)}. Lower it.")
        if not self.magnitude and (shape.contrasts * shape.frames > 1 or self.context):
            raise InputError(
                "context, a cine and several contrasts need magnitude = true. Set that."
            )

    def build(self, shape: ReaderShape) -> Reader:
        return KSpaceNet(self, shape)


PAPER = {"kernels": 8, "magnitude": False, "backbone": "preact-resnet18", "hidden": 128}
PAPER |= {"weights": "none", "downsample": 1}


class KSpaceNet(Classifier):
    def __init__(self, settings: KSpaceNetSettings, shape: ReaderShape) -> None:
        count, size = settings.kernels, settings.kernel_size
        super().__init__(settings, shape, channels=count * (1 if settings.magnitude else 2))
        self.magnitude = settings.magnitude
        # (kernels, size, size, real and imaginary); the first starts as the identity.
        kernels = torch.randn(count, size, size, 2) / size
        kernels[0] = 0
        kernels[0, size // 2, size // 2, 0] = 1
        self.kernels = nn.Parameter(kernels)

    def images(self, measurement: Measurement) -> Tensor:
        images = measurement.zero_filled(self.downsample)
        padded = _wrap(_parts(images), self.kernels.shape[1] - 1, 0)
        filtered = functional.conv2d(padded, self._real_weights()).float()
        power = filtered.square().unflatten(0, images.shape[:2]).unflatten(2, (2, -1)).sum((1, 2))
        return (power + 1e-12).sqrt()

    def stage_maps(self, measurement: Measurement) -> list[Tensor]:
        if self.magnitude:
            return super().stage_maps(measurement)
        measurement = measurement.select(0, 0)
        images = measurement.zero_filled(self.downsample)
        if images.shape[1] > 1:  # a slice of one coil keeps its phase, in any company
            alone = ~measurement.samples[:, 1:].flatten(1).any(dim=1).view(-1, 1, 1, 1)
            images = torch.where(alone, images[:, :1], matched_combination(images))
        parts = _parts(images)
        weights, reach = self._real_weights(), self.kernels.shape[1] - 1
        # Nothing nonlinear lies between the kernels and the backbone's first convolution, so the
        # two make one convolution of 2 channels, and the 2p feature maps are never formed.
        first = self.backbone.conv1
        with torch.autocast(parts.device.type, enabled=False):
            merged = functional.conv_transpose2d(first.weight, weights)
        margin = first.kernel_size[0] // 2
        maps = functional.conv2d(_wrap(parts, reach + margin, margin), merged, stride=first.stride)
        return self.backbone.stage_maps_after_first_convolution(maps)

    def _real_weights(self) -> Tensor:
        """Weights (2p, 2, size, size) from (real, imaginary) to p real, then p imaginary, maps."""
        real, imaginary = self.kernels.flip(1, 2).unbind(-1)  # conv2d correlates
        return torch.cat([torch.stack([real, -imaginary], 1), torch.stack([imaginary, real], 1)])


def _parts(images: Tensor) -> Tensor:
    """(batch x coils, real and imaginary, rows, columns)."""
    return torch.view_as_real(images.flatten(0, 1)).permute(0, 3, 1, 2)


def _wrap(images: Tensor, before: int, after: int) -> Tensor:
    """Pad circularly, as an image from Fourier samples repeats."""
    padded = functional.pad(images, (before, after, before, after), mode="circular")
    return padded.contiguous(memory_format=torch.channels_last)
