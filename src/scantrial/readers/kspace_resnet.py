"""KMAE's convolutional baseline: a ResNet that takes k-space itself as its picture."""

from typing import Literal

import torch
from torch import Tensor

from scantrial.base.errors import InputError
from scantrial.data.measurement import Measurement
from scantrial.physics.coils import matched_combination
from scantrial.physics.fourier import to_kspace
from scantrial.readers.base import Augment, Reader, Shape
from scantrial.readers.classifier import Classifier, NetworkSettings

PAPER = {"backbone": "resnet50", "weights": "none", "downsample": 1}


class KSpaceResNetSettings(NetworkSettings):
    varies_images = False

    kind: Literal["kspace-resnet"]

    def build(self, shape: Shape) -> Reader:
        return KSpaceResNet(self, shape, channels=2)

    def check(self, shape: Shape, smallest: int) -> None:
        super().check(shape, smallest)
        if self.context:
            raise InputError("kspace-resnet takes no context. Leave it out.")


class KSpaceResNet(Classifier):
    """The real and imaginary parts of each frame or contrast are channels."""

    def features(self, measurement: Measurement, augment: Augment | None) -> Tensor:
        images = [own.zero_filled(self.downsample) for own in measurement.parts]
        combined = [matched_combination(own) if own.shape[1] > 1 else own for own in images]
        kspace = to_kspace(torch.cat(combined, dim=1))
        return self.backbone(torch.cat([kspace.real, kspace.imag], dim=1))
