"""The image reader: a backbone on the magnitude image, zero-filled if lines are missing."""

from typing import Literal

from torch import Tensor
from torch.nn import functional

from scantrial.data.measurement import Measurement
from scantrial.models.readers.base import Reader, ReaderShape
from scantrial.models.readers.classifier import Classifier, ClassifierSettings
from scantrial.physics.coils import matched_combination, root_sum_of_squares


class ImageSettings(ClassifierSettings):
    """The table of an image classifier.

    Attributes:
        kind: a classifier of magnitude images.
    """

    kind: Literal["image", "densenet-paper", "multi-coil"]

    def build(self, shape: ReaderShape) -> Reader:
        reader = MultiCoilReader if self.kind == "multi-coil" else ImageReader
        return reader(self, shape)


PAPER = {"backbone": "densenet121", "hidden": (512, 512, 512, 512)}  # of Arnold et al.


class ImageReader(Classifier):
    def magnitudes(self, measurement: Measurement, block: int) -> Tensor:
        return root_sum_of_squares(measurement.zero_filled(block))

    def images(self, measurement: Measurement) -> Tensor:
        if self.downsample == 1 or measurement.lines is None:
            return self.magnitudes(measurement, self.downsample)[:, None]
        # A far line's fringes survive in the magnitude, where averaging complex pixels loses them.
        images = self.magnitudes(measurement, 1)[:, None]
        return functional.avg_pool2d(images, self.downsample, ceil_mode=True)


class MultiCoilReader(ImageReader):
    """Combines coils by a matched filter that it takes from the measured samples."""

    def magnitudes(self, measurement: Measurement, block: int) -> Tensor:
        return root_sum_of_squares(matched_combination(measurement.zero_filled(block)))
