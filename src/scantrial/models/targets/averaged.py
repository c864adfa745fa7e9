"""What numbers and classes share: a patient's scores come from slices or from volumes."""

from typing import Self

import numpy as np
import pandas as pd

from scantrial.models.targets.base import (
    CANNOT_ASSESS,
    CalibrationData,
    Floats,
    LabelledReading,
    ScanReading,
    Target,
    volumetric_training_set,
)
from scantrial.stats.predictions import ABSTAINED
from scantrial.stats.volumetry import VolumetricModel


class AveragedTarget(Target):
    """It has a score, and a row, for each of its logits."""

    from_volumes: VolumetricModel | None = None

    def scores_of_logits(self, logits: Floats) -> Floats:
        """Return (slices, scores) from (slices, logits)."""
        raise NotImplementedError

    def fit_volumes(self, features: Floats, labels: Floats) -> VolumetricModel:
        """Return a model of (scans,) labels from (scans, features) of the segmented volumes."""
        raise NotImplementedError

    def scores_of_volumes(self, model: VolumetricModel, reading: ScanReading) -> Floats:
        """Return a patient's (scores,)."""
        raise NotImplementedError

    def call_columns(self, scores: Floats) -> pd.DataFrame:
        """Return the `call`, and any other column, with a row for each of (cases, scores)."""
        raise NotImplementedError

    def calibrated(self, data: CalibrationData) -> Self:
        if not data.segmented or self.level == "slice":
            return self
        members, features = volumetric_training_set(self, data)
        labels = np.array([self.labels(member)[0] for member in members])
        return self.model_copy(update={"from_volumes": self.fit_volumes(features, labels)})

    def rows(self, reading: ScanReading, with_slices: bool = False) -> pd.DataFrame:
        """What cannot be assessed gets no score, which could be misread."""
        rows = self._table(reading)
        abstains = rows.pop(ABSTAINED) == 1
        calls = rows["call"].mask(abstains, CANNOT_ASSESS)
        return rows.assign(score=rows["score"].mask(abstains), call=calls)

    def test_rows(self, case: LabelledReading) -> pd.DataFrame:
        rows = self._table(case.reading).drop(columns="call").assign(truth=self.truth(case.member))
        has_label = np.isfinite(case.labels[: len(rows) // self.logit_count, self.column])
        return rows[has_label.repeat(self.logit_count)]

    def _table(self, reading: ScanReading) -> pd.DataFrame:
        scores = self.scores_of_logits(reading.logits[:, self.logits].astype(float))
        is_assessed = reading.is_assessable
        if self.level == "patient":
            scores = scores[reading.counted_slices].mean(axis=0, keepdims=True)
            is_assessed = np.array([reading.doubt is None])
        if self.from_volumes:
            scores = self.scores_of_volumes(self.from_volumes, reading)[None]
        columns = {
            "slice": self.slice_numbers(len(scores)).repeat(self.logit_count),
            "target": self.settings.name,
            "score": scores.ravel(),
            ABSTAINED: (~is_assessed).repeat(self.logit_count).astype(int),
        }
        return pd.DataFrame(columns).join(self.call_columns(scores))
