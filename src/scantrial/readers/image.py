"""The image reader: a ResNet on the magnitude image, zero-filled if lines are missing."""

from typing import Literal

from torch import Tensor

from scantrial.data.measurement import Measurement
from scantrial.physics.coils import root_sum_of_squares
from scantrial.readers.base import Augment, NetworkSettings, Reader, standardise


class ImageSettings(NetworkSettings):
    kind: Literal["image"]

    def build(self, targets: int) -> Reader:
        return ImageReader(self, targets, channels=1)


class ImageReader(Reader):
    def features(self, measurement: Measurement, augment: Augment | None) -> Tensor:
        images = self.shrink(root_sum_of_squares(measurement.zero_filled())[:, None])
        return self.backbone(standardise(augment(images) if augment else images))
