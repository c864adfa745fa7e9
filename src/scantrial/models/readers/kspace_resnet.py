"""KMAE's convolutional baseline: a ResNet that takes k-space itself as its picture."""

from typing import Literal

import torch
from torch import Tensor

from scantrial.base.errors import InputError
from scantrial.data.measurement import Measurement
from scantrial.models.readers.base import Reader, ReaderShape
from scantrial.models.readers.classifier import Classifier, ClassifierSettings
from scantrial.physics.coils import matched_combination
from scantrial.physics.fourier import to_kspace

PAPER = {"backbone": "resnet50", "weights": "none", "downsample": 1}


class KSpaceResNetSettings(ClassifierSettings):
    """The table of the ResNet on k-space.

    Attributes:
        kind: a ResNet on the real and imaginary parts of k-space.
    """

    trains_with_warps = True

    kind: Literal["kspace-resnet"]

    def build(self, shape: ReaderShape) -> Reader:
        return KSpaceResNet(self, shape, channels=2)

    def check(self, shape: ReaderShape, matrix: tuple[int, int]) -> None:
        super().check(shape, matrix)
        if shape.structures:
            raise InputError(
                "kspace-resnet's features lie in k-space, and not at places in the patient, "
                "so it cannot segment. Choose another reader, or give the arm outlines = false."
            )
        if self.context:
            raise InputError("kspace-resnet takes no context. Leave it out.")


class KSpaceResNet(Classifier):
    """The real and imaginary parts of each frame or contrast are channels."""

    def stage_maps(self, measurement: Measurement) -> list[Tensor]:
        images = [frame.zero_filled(self.downsample) for frame in measurement.split()]
        combined = [matched_combination(image) if image.shape[1] > 1 else image for image in images]
        kspace = to_kspace(torch.cat(combined, dim=1))
        return self.backbone.stage_maps(torch.cat([kspace.real, kspace.imag], dim=1))
