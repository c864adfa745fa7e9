"""The channelised Hotelling observer as a reader. Its template has a closed form."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from scipy import signal
from torch import Tensor

from scantrial.base.errors import InputError
from scantrial.data.targets import Box
from scantrial.external.volume import Volume
from scantrial.models.readers.base import Reader, ReaderShape
from scantrial.models.readers.whole_volume import (
    Structures,
    VolumeOutput,
    VolumeReader,
    VolumeReaderOptions,
)
from scantrial.physics.anatomy import Region, brain_fraction
from scantrial.physics.noise import Images, foreground_level, tissue_level
from scantrial.stats.observer import Floats, Template, channel_reach_mm, laguerre_gauss

_WIDTH_IN_DIAMETERS = 1.5  # The channels then span a lesion and the tissue around it.
_MAX_LOG_ODDS = 30


class HotellingSettings(VolumeReaderOptions):
    """The Hotelling observer's table.

    Attributes:
        kind: the channelised Hotelling observer, which needs no training.
        channels: the number of Laguerre-Gauss channels.
        diameter_mm: the size of lesion that they suit. By default it is the training lesions'
            median.
    """

    kind: Literal["hotelling"]
    channels: int = Field(6, ge=1, le=20)
    diameter_mm: float | None = Field(None, gt=0, le=200)

    def build(self, shape: ReaderShape) -> Reader:
        return HotellingObserver(self, shape)

    def check(self, shape: ReaderShape, matrix: tuple[int, int]) -> None:
        super().check(shape, matrix)
        if not shape.mapped_logits or shape.structures or shape.frames > 1:
            raise InputError(
                "the Hotelling observer needs a binary target with segmentations or boxes, and "
                "answers no mask target and reads no cine. Insert lesions, or use another reader."
            )


class HotellingObserver(VolumeReader):
    """Scores a site by Laguerre-Gauss channels within its slice, in units of the scan's tissue.

    Attributes:
        template: (contrasts x channels + 1,) the weights, and then the bias.
    """

    template: Tensor

    def __init__(self, settings: HotellingSettings, shape: ReaderShape) -> None:
        super().__init__(shape)
        self.count = settings.channels
        self.width_mm = _WIDTH_IN_DIAMETERS * (settings.diameter_mm or 1)
        size = shape.contrasts * self.count + 1
        self.register_buffer("template", torch.zeros(size, dtype=torch.float64))

    def set_template(self, template: Template) -> None:
        self.template.copy_(torch.from_numpy(np.append(template.weights, template.bias)))

    def channel_outputs(self, volume: Volume, sites: Sequence[Box]) -> Floats:
        """Return (sites, contrasts x channels), at the centre of each box."""
        images, pixel_mm = self._padded_images(volume)
        outputs = np.zeros((len(sites), len(self.template) - 1))
        for row, (index, top, left, height, width) in enumerate(sites):
            centre = np.array([top + (height - 1) / 2, left + (width - 1) / 2])
            corner = centre.clip(0, np.subtract(volume.grid.scan_shape[:2], 1)).astype(int)
            channels = self._channels(pixel_mm, centre - corner)
            rows, columns = map(slice, corner, corner + channels.shape[1:])
            patch = images[index, :, rows, columns]
            outputs[row] = np.einsum("kij,cij->kc", patch, channels).ravel()
        return outputs

    def score_sites(self, volume: Volume, sites: Sequence[Box]) -> Floats:
        """Return (sites,) the log likelihood ratio that each has a lesion."""
        template = self.template.cpu().numpy()
        return self.channel_outputs(volume, sites) @ template[:-1] + template[-1]

    def read_volumes(self, frames: Sequence[Volume], structures: Structures) -> VolumeOutput:
        """Score every pixel within the organ as a site."""
        images, pixel_mm = self._padded_images(frames[0])
        template = self.template.cpu().numpy()
        channels = self._channels(pixel_mm, np.zeros(2))
        kernel = np.tensordot(template[:-1].reshape(-1, self.count), channels, 1)[None]
        scores = signal.fftconvolve(images, kernel, "valid", axes=(2, 3)).sum(axis=1) + template[-1]
        organ = find_organ(frames[0].in_scan_order()[:, 0], tuple(pixel_mm))
        return VolumeOutput(np.where(organ, scores, -_MAX_LOG_ODDS).astype(np.float32))

    def _padded_images(self, volume: Volume) -> tuple[Images, Floats]:
        """Return (slices, contrasts, rows, columns) padded for the channels, and (2,) pixel_mm."""
        images, pixel_mm = volume.in_scan_order(), volume.grid.scan_voxel_mm[:2]
        levels = np.array([tissue_level(stack) or 1 for stack in images.swapaxes(0, 1)], "f4")
        margins = np.array([0, 0, *self._reach(pixel_mm)])[:, None]
        return np.pad(images / levels[:, None, None], margins, "edge"), pixel_mm

    def _reach(self, pixel_mm: Floats) -> NDArray[np.int64]:
        return np.ceil(channel_reach_mm(self.width_mm, self.count) / pixel_mm).astype(int)

    def _channels(self, pixel_mm: Floats, offset: Floats) -> Floats:
        """Return (channels, rows, columns), centred so many pixels from the middle one."""
        reach = self._reach(pixel_mm)
        pixels = np.moveaxis(np.indices(tuple(2 * reach + 1)), 0, -1) - reach - offset
        radius_mm = np.linalg.norm(pixels * pixel_mm, axis=-1)
        return laguerre_gauss(radius_mm, self.width_mm, self.count) * pixel_mm.prod()


def find_organ(images: Images, pixel_mm: tuple[float, ...]) -> Region:
    """Return the deep tissue of (slices, rows, columns). A linear filter fires on the scalp."""
    return (brain_fraction(images, pixel_mm) > 0.99) & (images > foreground_level(images))
