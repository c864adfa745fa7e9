"""Segmentation as the target. One class of each pixel serves all the regions that a study names."""

import math
from typing import Literal

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from scantrial.data.cohort import Member
from scantrial.data.source import Labels
from scantrial.data.targets import Segmentation
from scantrial.device import all_reduce
from scantrial.models.readers.base import ReaderOutput
from scantrial.models.targets.base import (
    CANNOT_ASSESS,
    Floats,
    LabelArray,
    LabelledReading,
    ScanReading,
    Target,
)
from scantrial.models.targets.settings import TargetSettings
from scantrial.stats.predictions import ABSTAINED, DICE


class SegmentationTarget(Target):
    """A slice's label says whether anything is drawn on it. The pixels' are in the label maps.

    Attributes:
        regions: each is some of the cohort's mask values, and has its own row. They may overlap.
    """

    is_yes_or_no = True

    kind: Literal["mask"] = "mask"
    regions: list[TargetSettings]

    @property
    def names(self) -> list[str]:
        return [region.name for region in self.regions]

    @property
    def logit_count(self) -> int:
        return 0

    @property
    def structures(self) -> list[tuple[int, ...]]:
        """The mask values of each class: the fewest classes of which every region is a union."""
        groups: dict[tuple[bool, ...], list[int]] = {}
        for value in sorted({value for region in self.regions for value in region.label}):
            membership = tuple(value in region.label for region in self.regions)
            groups.setdefault(membership, []).append(value)
        return [tuple(values) for values in groups.values()]

    def strata(self, labels: LabelArray) -> LabelArray:
        """Each region weighs as much in the folds' balance as any other target does."""
        return np.tile(labels[:, None], len(self.regions))

    def example_losses(self, output: ReaderOutput, labels: Labels) -> Tensor:
        """Return the mean cross-entropy of each example's known pixels."""
        pixels = _PixelPredictions(output, labels)
        known_pixels = pixels.is_known.flatten(1).sum(dim=1).clamp_min(1)
        return pixels.cross_entropy.flatten(1).sum(dim=1) / known_pixels

    def loss(self, output: ReaderOutput, labels: Labels) -> Tensor:
        """Return cross-entropy plus one minus soft Dice, both over the whole batch."""
        pixels, axes = _PixelPredictions(output, labels), (0, 1, 3, 4)
        known_pixels = all_reduce(pixels.is_known.sum()).clamp_min(1)
        cross_entropy = all_reduce(pixels.cross_entropy.sum()) / known_pixels
        predicted = (pixels.probabilities * (pixels.is_known & ~pixels.undrawn))[:, :, 1:]
        true = pixels.one_hot[:, :, 1:]
        overlap = all_reduce((predicted * true).sum(axes))
        dice = (2 * overlap + 1) / (all_reduce(predicted.sum(axes) + true.sum(axes)) + 1)
        return cross_entropy + 1 - dice.mean()

    def rows(self, reading: ScanReading, with_slices: bool = False) -> pd.DataFrame:
        """Each region's row has its largest volume over the frames."""
        if reading.doubt:
            return pd.DataFrame({"target": self.names, "call": CANNOT_ASSESS})
        volumes_ml = [reading.volumes_ml[:, parts].sum(axis=1).max() for parts in self._parts()]
        return pd.DataFrame({"target": self.names, "volume_ml": volumes_ml})

    def truth(self, member: Member) -> Floats:
        return np.full(len(self.regions), np.nan)

    def test_rows(self, case: LabelledReading) -> pd.DataFrame:
        predicted, true, undrawn = case.reading.classes, case.true_classes, case.undrawn
        assert predicted is not None and true is not None and undrawn is not None
        scores = [dice_score(predicted, true, parts, undrawn) for parts in self._parts()]
        abstained = int(case.reading.doubt is not None)
        return pd.DataFrame({"target": self.names, DICE: scores, ABSTAINED: abstained}).dropna()

    def _parts(self) -> NDArray[np.bool_]:
        """Return (regions, structures): which structures each region is made of."""
        first_values = [values[0] for values in self.structures]
        return np.array([np.isin(first_values, region.label) for region in self.regions])


class _PixelPredictions:
    """A batch's pixels. Every attribute broadcasts to (batch, frames, classes, rows, columns)."""

    def __init__(self, output: ReaderOutput, labels: Labels) -> None:
        logits, label_maps, undrawn = output.segmentation, labels.label_maps, labels.undrawn
        assert logits is not None and label_maps is not None and undrawn is not None
        classes = torch.arange(logits.shape[2], device=logits.device).view(-1, 1, 1)
        self.probabilities = logits.contiguous().softmax(dim=2)
        self.is_known = label_maps[:, :, None] >= 0
        self.one_hot = label_maps[:, :, None] == classes
        self.undrawn = functional.pad(undrawn, (1, 0))[..., None, None]
        # A structure that nobody drew may lie anywhere in the background.
        is_possible = self.one_hot | (self.undrawn & self.one_hot[:, :, :1])
        likelihood = (self.probabilities * is_possible).sum(dim=2, keepdim=True)
        self.cross_entropy = -(likelihood + 1e-12).log() * self.is_known


def dice_score(
    predicted: Segmentation,
    true: Segmentation,
    parts: NDArray[np.bool_],
    undrawn: NDArray[np.bool_],
) -> float:
    """Return a region's Dice in each frame's volume, averaged over the frames that show it.

    Args:
        predicted, true: (slices, frames, rows, columns) classes. A true -1 is unknown.
        parts: (structures,) which make up the region.
        undrawn: (frames, structures).
    """
    is_inside = np.concatenate([[False], parts, [False]])  # The unknown class, -1, is the last.
    predicted_region, true_region = is_inside[predicted] & (true >= 0), is_inside[true]
    axes = (0, 2, 3)
    is_shown = true_region.any(axis=axes) & ~undrawn[:, parts].any(axis=1)
    overlap = (predicted_region & true_region).sum(axis=axes)
    total = predicted_region.sum(axis=axes) + true_region.sum(axis=axes)
    return float(np.mean(2 * overlap[is_shown] / total[is_shown])) if is_shown.any() else math.nan


def structure_volumes_ml(classes: Segmentation, structures: int, voxel_mm3: float) -> Floats:
    """Return (frames, structures), from classes (slices, frames, rows, columns)."""
    frames = classes.swapaxes(0, 1)
    counts = np.array([np.bincount(frame.ravel(), minlength=1 + structures) for frame in frames])
    return counts[:, 1:] * voxel_mm3 / 1000
