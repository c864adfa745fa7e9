"""The dense reader: it maps each lesion, and scores a slice by its map.

Its images have one pixel size, whatever the protocol's matrix and the scan's field of view. So one
set of weights can read every protocol.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from scantrial.base.errors import InputError
from scantrial.data.measurement import Measurement
from scantrial.device import full_precision, to_device
from scantrial.models.field_of_view import FieldOfView, Size, pixel_positions, sample_at
from scantrial.models.readers.base import (
    LinearHeads,
    Reader,
    ReaderOutput,
    ReaderShape,
    embed_early_maps,
)
from scantrial.models.readers.classifier import BackboneSettings, standardise
from scantrial.networks import LAYOUTS
from scantrial.networks.backbone import pool_features
from scantrial.networks.lesion_decoder import LesionDecoder
from scantrial.networks.pretrained import load_weights
from scantrial.physics.coils import root_sum_of_squares
from scantrial.physics.fourier import fourier_resample, resize_centred

STRIDE = 16  # An image's sides are multiples of this, so that the stages' maps line up.
MIN_PIXEL_MM, _MAX_SIDE = 0.05, 1024
# By default, a smallish lesion is this many pixels across, but no pixel is wider than the limit.
_PIXELS_ACROSS_LESION, _SMALLISH_QUANTILE, _MAX_PIXEL_MM = 12, 0.25, 2.5
_SCORE_OFFSET = 3.0  # The log-sum-exp of an untrained map is about this.
_NEIGHBOUR_WEIGHT = 0.2  # of the first convolution's ImageNet weights

PixelSize = Annotated[float, Field(ge=MIN_PIXEL_MM, le=20)]


class DenseSettings(BackboneSettings):
    """The dense reader's table.

    Attributes:
        kind: a network that maps each lesion.
        pixel_mm: the dense reader's pixel size. By default it follows the training lesions.
    """

    maps_lesions = True

    kind: Literal["dense"]
    pixel_mm: PixelSize | None = None

    def build(self, shape: ReaderShape) -> Reader:
        return DenseReader(self, shape)

    def check(self, shape: ReaderShape, matrix: tuple[int, int]) -> None:
        super().check(shape, matrix)
        if not shape.mapped_logits:
            raise InputError(
                "the dense reader learns from a binary target's segmentations or boxes, and no "
                "target has any. Import the cohort with a 'mask' column, or use reader = \"image\"."
            )
        if shape.structures or shape.frames > 1:
            raise InputError(
                'the dense reader answers no mask target and reads no cine. Use reader = "unet".'
            )
        if self.pixel_mm and max(shape.fov_mm) / self.pixel_mm > _MAX_SIDE:
            raise InputError(
                f"reader.pixel_mm = {self.pixel_mm:g} gives images over {_MAX_SIDE} pixels wide. "
                "Give a larger one."
            )


def choose_pixel_mm(lesion_areas_mm2: Sequence[float], scan_pixel_mm: float) -> float:
    """Return the pixel size that these lesions need. It is never finer than the scans' own."""
    if not lesion_areas_mm2:
        return scan_pixel_mm
    diameter_mm = 2 * math.sqrt(np.quantile(lesion_areas_mm2, _SMALLISH_QUANTILE) / math.pi)
    return max(min(diameter_mm / _PIXELS_ACROSS_LESION, _MAX_PIXEL_MM), scan_pixel_mm)


class DenseReader(Reader):
    """A backbone and a light decoder, on each slice and the mean of its two neighbours.

    A target without segmentations or boxes is answered from the pooled features instead.
    """

    context = 1

    def __init__(self, settings: DenseSettings, shape: ReaderShape) -> None:
        super().__init__(shape)
        self.pixel_mm = settings.pixel_mm or _MAX_PIXEL_MM
        self.backbone = LAYOUTS[settings.backbone].build(2 * shape.contrasts)
        self.decoder = LesionDecoder(self.backbone.stage_channels(), len(shape.mapped_logits))
        others = [logit for logit in range(shape.logits) if logit not in shape.mapped_logits]
        self.heads = LinearHeads(self.backbone.features, len(others)) if others else None
        self._logit_order = np.argsort([*shape.mapped_logits, *others]).tolist()

    def forward(self, measurement: Measurement) -> ReaderOutput:
        """Read slices that each stand between their neighbours, with the usual field of view."""
        usual = FieldOfView(self.shape.fov_mm, self.shape.fov_mm)
        return self.read_stacks(measurement, np.arange(len(measurement.samples)), usual)

    def read_stacks(
        self, measurement: Measurement, stacks: NDArray[np.int64], fov: FieldOfView
    ) -> ReaderOutput:
        images = self.magnitudes(measurement, fov.encoded_mm)
        shape = self.grid_shape(fov.image_mm)
        images = standardise(sample_at(images, fov.encoded_mm, self.positions(shape)))
        output = self.read_images(images[to_device(stacks.reshape(-1, 3), images.device)])
        return output._replace(map_mm=(shape[0] * self.pixel_mm, shape[1] * self.pixel_mm))

    def read_images(self, stacks: Tensor) -> ReaderOutput:
        """Read the middle of each standardised stack (batch, 3, contrasts, rows, columns)."""
        below, middle, above = stacks.unbind(1)
        stage_maps = self.backbone.stage_maps(torch.cat([middle, (below + above) / 2], dim=1))
        maps = self.decoder(stage_maps)
        logits = maps.flatten(2).logsumexp(dim=2) - _SCORE_OFFSET
        if self.heads:
            logits = torch.cat([logits, self.heads(pool_features(stage_maps[-1]))], dim=1)
        return ReaderOutput(
            logits[:, self._logit_order] + self.prior_logits,
            lambda: embed_early_maps(*stage_maps[:2]),
            lesion_maps=functional.interpolate(maps, middle.shape[2:], mode="bilinear"),
        )

    def magnitudes(self, measurement: Measurement, encoded_mm: Size) -> Tensor:
        """Return (slices, contrasts, rows, columns) over `encoded_mm`, at about `pixel_mm`.

        The complex images are resampled, which averages noise that their magnitudes would keep.
        """
        rows, columns = (max(round(length / self.pixel_mm), 1) for length in encoded_mm)
        with full_precision(measurement.samples.device):
            images = [_coil_images(image, (rows, columns)) for image in measurement.split()]
            return torch.stack(list(map(root_sum_of_squares, images)), dim=1)

    def grid_shape(self, image_mm: Size) -> tuple[int, int]:
        """Return the rows and columns of the reader's pixels that cover a field of view."""
        # A sliver at the edge is not worth another stride.
        strides = np.ceil(np.divide(image_mm, self.pixel_mm * STRIDE) - 0.05)
        rows, columns = np.clip(STRIDE * strides, 2 * STRIDE, _MAX_SIDE).astype(int).tolist()
        return rows, columns

    def positions(self, shape: tuple[int, int]) -> Tensor:
        """Return (*shape, 2) in mm: so many of the reader's pixels, around the centre."""
        return pixel_positions(shape, (shape[0] * self.pixel_mm, shape[1] * self.pixel_mm))

    def load_pretrained(self, weights: Mapping[str, Tensor]) -> None:
        load_weights(self.backbone, weights)
        with torch.no_grad():  # Equal weights would blur a slice with its neighbours.
            of_slice, of_neighbours = self.backbone.conv1.weight.chunk(2, dim=1)
            of_slice.mul_(2 * (1 - _NEIGHBOUR_WEIGHT))
            of_neighbours.mul_(2 * _NEIGHBOUR_WEIGHT)

    def fold_batch_norms(self) -> None:
        self.backbone = self.backbone.fuse_batch_norm()


def _coil_images(image: Measurement, shape: tuple[int, int]) -> Tensor:
    """Return one image's zero-filled complex (slices, coils, *shape), over its field of view."""
    if image.lines is None:
        is_halved = all(n % 2 == 0 and n >= 2 * m for n, m in zip(image.shape, shape, strict=True))
        return fourier_resample(image.zero_filled(2 if is_halved else 1), shape)
    # Cropping k-space first spares the transform of detail that these pixels cannot show.
    is_within = (image.lines >= -(shape[1] // 2)) & (image.lines <= (shape[1] - 1) // 2)
    is_within |= ~is_within.any()  # An image needs a line, if only one that folds back.
    samples = resize_centred(image.samples, shape[0], -2)[..., is_within]
    cropped = replace(image, samples=samples, lines=image.lines[is_within], shape=shape)
    return cropped.zero_filled()
