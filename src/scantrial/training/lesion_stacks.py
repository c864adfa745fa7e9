"""The dense reader's examples: runs of three slices with their lesion masks, and patches of them.

Every slice of a run is supervised, so none is simulated only to serve as a neighbour. The images
are moved after the simulation, by the same interpolation that cuts out the patch.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scantrial.data.cohort import Cohort
from scantrial.models.field_of_view import Size
from scantrial.models.targets.base import LabelArray, Target, has_known_label

RUN_LENGTH = 3
_MAX_ROTATION_RAD, _LOG_ZOOM_SD = 0.3, 0.1
_ON_LESION = 0.5  # the probability that a patch of a slice with a lesion is placed on it
_MAX_OFFSET = 0.35  # of a lesion from its patch's centre, as a fraction of the patch's side
_OVERHANG = 0.08  # how far a patch may pass the image's edge, as a fraction of the image's side


class Run(NamedTuple):
    """Three neighbouring slices of one scan. At the end of a stack, the last slice repeats.

    Attributes:
        labels: (3, targets).
        masks: (3, maps, rows, columns) on the scan's own grid.
    """

    member: int
    indices: list[int]
    labels: LabelArray
    masks: NDArray[np.bool_]


class LesionStacks:
    """The slices that have a known label. Each is a row, and the middle of a run.

    Args:
        labels: by member of the cohort, (slices, targets).
        mapped: the targets that have segmentations or boxes.
    """

    def __init__(
        self, cohort: Cohort, labels: Mapping[int, LabelArray], mapped: Sequence[Target]
    ) -> None:
        self._cohort, self._labels = cohort, labels
        self._sources = [target.settings.source for target in mapped]
        self._places = [
            (member, index)
            for member, values in labels.items()
            for index in np.flatnonzero(has_known_label(values)).tolist()
        ]
        self.labels = np.array([labels[member][index] for member, index in self._places])

    def __len__(self) -> int:
        return len(self._places)

    def run(self, row: int) -> Run:
        member, middle = self._places[row]
        labels = self._labels[member]
        indices = np.clip([middle - 1, middle, middle + 1], 0, len(labels) - 1).tolist()
        masks = [
            [self._cohort.outline(member, source, index) for source in self._sources]
            for index in indices
        ]
        return Run(member, indices, labels[indices], np.array(masks))


def draw_patches(
    run: Run, image_mm: Size, positions_mm: Tensor, flip: bool, zoom: bool, rng: np.random.Generator
) -> Tensor:
    """Return (3, rows, columns, 2): where each slice's patch lies, once turned, zoomed and moved.

    Neighbouring slices look alike, so each has a patch of its own.

    Args:
        image_mm: the size of the scan's image.
        positions_mm: (rows, columns, 2) a patch's pixels, around the centre of the image.
    """
    outlines = [masks.any(axis=0) for masks in run.masks]
    return torch.stack(
        [_draw_patch(one, image_mm, positions_mm, flip, zoom, rng) for one in outlines]
    )


def _draw_patch(
    outline: NDArray[np.bool_],
    image_mm: Size,
    positions_mm: Tensor,
    flip: bool,
    zoom: bool,
    rng: np.random.Generator,
) -> Tensor:
    side_mm = (positions_mm[-1, -1] - positions_mm[0, 0]).numpy()
    reach_mm = np.maximum(np.subtract(image_mm, side_mm), 0) / 2 + np.multiply(image_mm, _OVERHANG)
    centre_mm = rng.uniform(-reach_mm, reach_mm)
    lesion_pixels = np.flatnonzero(outline)
    if len(lesion_pixels) and rng.random() < _ON_LESION:
        shape = np.array(outline.shape)
        pixel = np.array(np.divmod(rng.choice(lesion_pixels), shape[1]))
        lesion_mm = (pixel - shape // 2) * np.divide(image_mm, shape)
        offset_mm = rng.uniform(-_MAX_OFFSET, _MAX_OFFSET, 2) * side_mm
        centre_mm = np.clip(lesion_mm + offset_mm, -reach_mm, reach_mm)
    angle = rng.uniform(-_MAX_ROTATION_RAD, _MAX_ROTATION_RAD)
    scale = np.exp(rng.normal(0, _LOG_ZOOM_SD)) if zoom else 1
    side = rng.choice([1, -1]) if flip else 1
    cos, sin = scale * np.cos(angle), scale * np.sin(angle)
    transform = torch.tensor([[cos, sin], [-sin * side, cos * side]], dtype=torch.float32)
    return positions_mm @ transform + torch.tensor(centre_mm, dtype=torch.float32)
