"""What all readers share."""

from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, field_validator
from torch import Tensor, nn

from scantrial.base.errors import InputError
from scantrial.base.settings import Settings
from scantrial.data.measurement import Measurement
from scantrial.device import full_precision, to_device
from scantrial.models.field_of_view import FieldOfView, Size
from scantrial.physics.coils import root_sum_of_squares

MIN_PIXELS = 8  # along each side of the image that a network gets
_EMBEDDING_GRID = 4


class ReaderShape(NamedTuple):
    """What a reader gives (logits, and structures to segment) and gets (contrasts and frames).

    Attributes:
        mapped_logits: those whose targets have segmentations or boxes.
        fov_mm: the field of view of a typical scan.
    """

    logits: int
    structures: int = 0
    contrasts: int = 1
    frames: int = 1
    mapped_logits: tuple[int, ...] = ()
    fov_mm: Size = (240, 240)


class ReaderOutput(NamedTuple):
    """What a reader makes of a batch.

    Attributes:
        logits: (batch, logits).
        embed: computes (batch, channels), for the out-of-distribution detector.
        segmentation: logits (batch, frames, background and structures, rows, columns).
        self_supervised_loss: computes a further loss from the same slices, fully sampled.
        lesion_maps: log odds (batch, mapped logits, rows, columns) that a pixel lies in a lesion.
        map_mm: what those maps cover, around the centre of the field of view.
    """

    logits: Tensor
    embed: Callable[[], Tensor]
    segmentation: Tensor | None = None
    self_supervised_loss: Callable[[Measurement], Tensor] | None = None
    lesion_maps: Tensor | None = None
    map_mm: Size | None = None


class Reader(nn.Module):
    """A network from a `Measurement` to a `ReaderOutput`. A subclass supplies `forward`.

    Attributes:
        context: how many neighbours on either side come with each slice, in the batch's order.
        prior_logits: (logits,) each binary target's log odds in the training patients.
    """

    context = 0
    prior_logits: Tensor

    def __init__(self, shape: ReaderShape) -> None:
        super().__init__()
        self.shape = shape
        self.register_buffer("prior_logits", torch.zeros(shape.logits))

    def forward(self, measurement: Measurement) -> ReaderOutput:
        raise NotImplementedError

    def read_stacks(
        self, measurement: Measurement, stacks: NDArray[np.int64], fov: FieldOfView
    ) -> ReaderOutput:
        """Read slices of one scan, each of which was measured once.

        Args:
            stacks: (examples x (2 context + 1),) the places in the batch of each example's slices.
        """
        return self(measurement.of_slices(to_device(stacks, measurement.samples.device)))

    def load_pretrained(self, weights: Mapping[str, Tensor]) -> None:
        """Start from the content of the file that the study's `weights` names."""
        raise InputError("this reader cannot start from weights. Leave them out.")

    def fold_batch_norms(self) -> None:
        """Make the reader faster, at the cost of its learning any more."""


class ReaderOptions(Settings):
    """A reader's table in a study.

    Attributes:
        weights: the starting weights: `imagenet`, `none`, or a folder. For a backbone that folder
            holds its `model.safetensors`, and for a cine's network it is an earlier model, which
            saw no test patient. By default they are ImageNet's if the backbone has them.
    """

    # Whether its training warps the images. That reads every line from disk, so the readers that
    # are meant for large cohorts are only mirrored and shifted.
    trains_with_warps: ClassVar[bool] = True
    maps_lesions: ClassVar[bool] = False  # whether its reader gives `lesion_maps`

    weights: str | None = Field(None, min_length=1)

    @field_validator("weights", mode="before")
    @classmethod
    def _in_any_case(cls, value: object) -> object:
        is_keyword = isinstance(value, str) and value.lower() in ("imagenet", "none")
        return str(value).lower() if is_keyword else value

    def build(self, shape: ReaderShape) -> Reader:
        raise NotImplementedError

    def check(self, shape: ReaderShape, matrix: tuple[int, int]) -> None:
        """Refuse a shape or a matrix that this reader cannot take."""
        if min(matrix) < MIN_PIXELS:
            raise InputError(
                f"a matrix of {min(matrix)} is under {MIN_PIXELS} pixels. Give a larger one."
            )


class LinearHeads(nn.Module):
    """Maps features (batch, features) to logits, which start near zero."""

    def __init__(self, features: int, logits: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(logits, features) * 0.05 / features**0.5)
        self.bias = nn.Parameter(torch.zeros(logits))

    def forward(self, features: Tensor) -> Tensor:
        with full_precision(features.device):
            return nn.functional.linear(features.float(), self.weight, self.bias)


def zero_filled_magnitudes(measurement: Measurement) -> Tensor:
    """Return (batch, contrasts x frames, rows, columns), each image with about unit power."""
    images = [root_sum_of_squares(image.zero_filled()) for image in measurement.split()]
    return torch.stack(images, dim=1)


def embed_early_maps(first: Tensor, second: Tensor) -> Tensor:
    """Return (batch, channels) from the feature maps of a network's first two stages.

    That is every channel's mean, and a coarse map of where the first stage is active.
    """
    first, second = first.float(), second.float()
    activity = nn.functional.adaptive_avg_pool2d(first.mean(1), _EMBEDDING_GRID).flatten(1)
    return torch.cat([first.mean((2, 3)), activity, second.mean((2, 3))], dim=1)
