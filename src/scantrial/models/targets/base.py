"""What every kind of target must supply, and what it is given."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import BaseModel, Field
from torch import Tensor

from scantrial.data.cohort import Member
from scantrial.data.source import Labels
from scantrial.data.targets import Level, Segmentation
from scantrial.models.readers.base import ReaderOutput
from scantrial.models.targets.settings import TargetSettings
from scantrial.stats.volumetry import volume_features

Floats = NDArray[np.float64]
LabelArray = NDArray[np.floating[Any]]  # (slices, targets), with NaN where a label is unknown
CANNOT_ASSESS = "cannot assess"


class ScanReading(NamedTuple):
    """What a model read in one scan, in the order and on the grid of that scan.

    Attributes:
        logits: (slices, logits).
        has_signal: (slices,) whether anything was measured.
        is_assessable: (slices,) whether the model may make a call.
        doubt: why the patient cannot be cleared or measured, if so.
        classes: (slices, frames, rows, columns) the segmentation, if the model makes one.
        volumes_ml: (frames, structures) of that segmentation.
        lesion_maps: by target, the probability (slices, rows, columns) that a voxel lies in a
            lesion, if the reader gives that and it was asked for.
    """

    logits: NDArray[np.float32]
    has_signal: NDArray[np.bool_]
    spacing_mm: float
    is_assessable: NDArray[np.bool_]
    doubt: str | None = None
    classes: Segmentation | None = None
    volumes_ml: Floats = np.zeros((0, 0))
    lesion_maps: Mapping[str, NDArray[np.float32]] = MappingProxyType({})

    @property
    def counted_slices(self) -> NDArray[np.bool_]:
        """(slices,) those that a patient's score comes from: all that are not empty, if any."""
        return self.has_signal | ~self.has_signal.any()


class LabelledReading(NamedTuple):
    """A reading of a cohort's scan, with what is known of that scan.

    Attributes:
        true_classes, undrawn: as `class_map` and `undrawn_structures` give them, for Dice.
    """

    reading: ScanReading
    member: Member
    labels: LabelArray
    true_classes: Segmentation | None = None
    undrawn: NDArray[np.bool_] | None = None


class DecisionRules(BaseModel, frozen=True):
    """How a study wants its thresholds chosen. The keys are explained in docs/studies.md."""

    sensitivity: float
    threshold: float | None
    blend_slices: bool


@dataclass(frozen=True)
class CalibrationData:
    """What a trained model's targets are fitted to. No test patient is in it.

    Attributes:
        members: every training and validation scan.
        segmented: readings of many of those, if patients' answers are to come from volumes.
    """

    validation: list[LabelledReading]
    members: list[Member]
    segmented: list[LabelledReading]
    rules: DecisionRules


class Target(BaseModel):
    """One question that a model answers. It owns its labels, logits, loss, calibration and rows.

    Attributes:
        column: its place along the last axis of the labels.
        first_logit: the place of its first logit among the reader's.
        has_lesion_map: whether the cohort's segmentations or boxes show where its lesions are.
    """

    # Whether its labels are 0 or 1, so that training draws the rarer value more often.
    is_yes_or_no: ClassVar[bool] = False

    settings: TargetSettings
    level: Level
    column: int = 0
    first_logit: int = 0
    has_lesion_map: bool = Field(False, exclude_if=operator.not_)

    @property
    def names(self) -> list[str]:
        """What the `target` column of its rows may hold."""
        return [self.settings.name]

    @property
    def logit_count(self) -> int:
        return 1

    @property
    def logits(self) -> slice:
        return slice(self.first_logit, self.first_logit + self.logit_count)

    def labels(self, member: Member) -> Floats:
        """Return (slices,), with NaN where unknown. Every slice shares a patient-level label."""
        values = self.settings.values(member)
        labels = [np.nan if value is None else self.encode(value) for value in values]
        return np.broadcast_to(np.array(labels, float), member.scan.shape[0])

    def encode(self, value: float | str) -> float:
        """Return the label of one of the cohort's values."""
        return float(value)

    def strata(self, labels: LabelArray) -> LabelArray:
        """Turn (rows,) labels into (rows, strata) of 0, 1 or NaN, by which folds are balanced."""
        return labels[:, None]

    def fitted_to_labels(self, labels: LabelArray) -> Self:
        """Return the target as it is to be trained, given the training slices' labels (rows,)."""
        return self

    def prior_logits(self, labels: LabelArray, weights: Floats) -> Floats:
        """Return the logits of a reader that knows only (rows,) labels, drawn by these weights."""
        return np.zeros(self.logit_count)

    def example_losses(self, output: ReaderOutput, labels: Labels) -> Tensor:
        """Return (batch,) losses, which are 0 where the label is unknown."""
        raise NotImplementedError

    def loss(self, output: ReaderOutput, labels: Labels) -> Tensor:
        return self.example_losses(output, labels).mean()

    def calibrated(self, data: CalibrationData) -> Self:
        """Return the target with whatever it needs to turn a trained reader's logits into calls."""
        return self

    def rows(self, reading: ScanReading, with_slices: bool = False) -> pd.DataFrame:
        """Return what `predict` says of a scan: `target`, and `slice`, `score`, `call` and more.

        Args:
            with_slices: add rows that show where a patient-level finding lies, if it has any.
        """
        raise NotImplementedError

    def truth(self, member: Member) -> Floats:
        """Return the true value for each of `rows`, without those of `with_slices`."""
        return self.labels(member)[: None if self.level == "slice" else 1]

    def test_rows(self, case: LabelledReading) -> pd.DataFrame:
        """Return a test scan's rows of `predictions.csv`. A row keeps its score if it abstains."""
        raise NotImplementedError

    def patient_test_rows(self, case: LabelledReading) -> pd.DataFrame:
        """Return a test scan's rows of `patients.csv`, if the target has any."""
        return pd.DataFrame()

    def slice_scores(self, reading: ScanReading) -> pd.DataFrame:
        """Return a scan's rows of `slices.csv`, if the target has any."""
        return pd.DataFrame()

    def slice_numbers(self, count: int) -> Any:
        """Return the `slice` column of so many rows. It is empty for a patient-level target."""
        return pd.array(range(count) if self.level == "slice" else [None] * count, "Int64")


def has_known_label(labels: LabelArray) -> NDArray[np.bool_]:
    """Return (slices,) which can be learned from. In a study of images alone, all can."""
    return np.isfinite(labels).any(axis=1) | (labels.shape[1] == 0)


def volumetric_training_set(target: Target, data: CalibrationData) -> tuple[list[Member], Floats]:
    """Return the segmented scans whose label is known, and (scans, features) of their volumes."""
    cases = [case for case in data.segmented if np.isfinite(target.labels(case.member)[0])]
    features = np.array([volume_features(case.reading.volumes_ml) for case in cases])
    return [case.member for case in cases], features
