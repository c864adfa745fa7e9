"""The root sum of squares of the zero-filled coil images."""

from dataclasses import replace
from typing import Literal

from torch import Tensor

from scantrial.data.measurement import Measurement
from scantrial.physics.coils import root_sum_of_squares
from scantrial.recon.base import MethodSettings, Reconstruction


class RssSettings(MethodSettings):
    """The zero-filled reconstruction's table.

    Attributes:
        kind: the root sum of squares of the zero-filled coil images.
    """

    needs_coil_maps = False

    kind: Literal["rss"]

    def build(self) -> Reconstruction:
        return ZeroFilled()


class ZeroFilled(Reconstruction):
    def forward(self, measurement: Measurement) -> Tensor:
        # The samples are scaled, as the squares of raw values may not fit in float32.
        peak = measurement.samples.detach().abs().amax(dim=(1, 2, 3), keepdim=True).clamp_min(1e-30)
        scaled = replace(measurement, samples=measurement.samples / peak)
        return peak[:, 0] * root_sum_of_squares(scaled.coil_images())
