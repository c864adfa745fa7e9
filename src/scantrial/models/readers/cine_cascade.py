"""The default reader of a cine: a network fills in its lines, and a U-Net reads the frames.

Each contrast is filled in alone, with the same weights.
"""

from typing import Literal

import torch

from scantrial.data.measurement import Measurement
from scantrial.models.readers.base import Reader, ReaderOutput, ReaderShape
from scantrial.models.readers.pretrainable import PretrainableReader, PretrainableSettings
from scantrial.models.readers.unet import UNetHead
from scantrial.recon.cine import CineLines
from scantrial.recon.cine_cascade import (
    UNET_CHANNELS,
    CascadeSize,
    CineCascade,
    low_resolution_maps,
    unet_input,
)


class CascadeReaderSettings(CascadeSize, PretrainableSettings):
    """The table of the cascade as a reader.

    Attributes:
        kind: U-Nets that refine a cine's interpolation in time, and another that reads it.
        frozen: always false, since the cascade has no encoder to freeze.
    """

    kind: Literal["cine-cascade"]
    frozen: Literal[False] = False

    def build(self, shape: ReaderShape) -> Reader:
        return CascadeReader(self, shape, CineCascade(self), self.channels)


class CascadeReader(PretrainableReader):
    """A reader that goes on learning to fill in k-space while it learns its targets.

    Args:
        core: what fills in the lines.
        channels: the width of the U-Net that reads the frames.
    """

    core: CineCascade

    def __init__(
        self, settings: PretrainableSettings, shape: ReaderShape, core: CineCascade, channels: int
    ) -> None:
        super().__init__(settings, shape)
        self.core = core
        self.head = UNetHead(UNET_CHANNELS * shape.contrasts, channels, shape)

    def forward(self, measurement: Measurement) -> ReaderOutput:
        filled = [self.core.fill(lines) for lines in CineLines.of_contrasts(measurement)]
        images = [
            unet_input(cine.images, cine.change, low_resolution_maps(cine.images))
            for cine in filled
        ]
        output: ReaderOutput = self.head(torch.cat(images, 1), self.prior_logits, filled[0].memory)
        return output._replace(self_supervised_loss=lambda full: self.core.error(filled, full))
