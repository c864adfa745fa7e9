"""A yes-or-no target: from a reader's log odds to risks and calls, for slices and for patients."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike, NDArray
from scipy import special
from torch import Tensor
from torch.nn import functional

from scantrial.data.source import Labels
from scantrial.models.readers.base import ReaderOutput
from scantrial.models.targets.base import (
    CANNOT_ASSESS,
    CalibrationData,
    Floats,
    LabelArray,
    LabelledReading,
    ScanReading,
    Target,
    volumetric_training_set,
)
from scantrial.models.targets.pooling import Pooling, Weights, learned_pool
from scantrial.models.targets.settings import comparable
from scantrial.stats.calibration import Scaling, fit_scaling
from scantrial.stats.operating_point import threshold_for_sensitivity
from scantrial.stats.patient_calls import (
    WINDOW_MM,
    agreeing_thresholds,
    clearing_threshold,
    patient_threshold,
    window_mean,
)
from scantrial.stats.predictions import ABSTAINED, AREA, MIN_DISTINCT_NUMBERS
from scantrial.stats.roc import roc_curve
from scantrial.stats.volumetry import VolumetricModel, volume_features

_BLENDS = (0, 0.15, 0.3, 0.45)


class Calls(NamedTuple):
    """Risks with their threshold and calls: one for each slice, or one for the patient."""

    risks: Floats
    threshold: float
    calls: NDArray[np.str_]


class BinaryTarget(Target):
    """A risk of `threshold` or more is a positive call.

    Attributes:
        scaling: calibrates the log odds at the target's own level.
        blend: the fraction of a slice's log odds that comes from its two neighbours.
        patient_threshold: for a slice-level target, unless the model never saw a healthy patient.
        clear_below: see `agreeing_thresholds`.
        from_volumes: if present, a patient's log odds come from the segmented volumes.
    """

    is_yes_or_no = True

    kind: Literal["binary"] = "binary"
    threshold: float = 0.5
    scaling: Scaling = Scaling()
    blend: float = 0
    patient_threshold: float | None = None
    clear_below: float = 0
    pooling: Pooling | None = None
    pooling_weights: Weights | None = None
    window_mm: float = WINDOW_MM
    from_volumes: VolumetricModel | None = None

    def encode(self, value: float | str) -> float:
        rule = self.settings
        if rule.any_of is not None:
            return comparable(value) in map(comparable, rule.any_of)
        if rule.none_of is not None:
            return comparable(value) not in map(comparable, rule.none_of)
        if rule.below is not None:
            return float(value) < rule.below
        return float(value) >= (1 if rule.at_least is None else rule.at_least)

    def prior_logits(self, labels: LabelArray, weights: Floats) -> Floats:
        prevalence = (weights @ (labels == 1) + 0.5) / (weights @ np.isfinite(labels) + 1)
        return special.logit([prevalence])

    def example_losses(self, output: ReaderOutput, labels: Labels) -> Tensor:
        return binary_cross_entropy(
            output.logits[:, self.first_logit], labels.values[:, self.column]
        )

    def risks(self, reading: ScanReading) -> Floats:
        """Return one risk for each slice, or one for the patient."""
        return self.scaling.risk(self._log_odds(reading))

    def patient_score(self, reading: ScanReading) -> float:
        """Return the score of a slice-level target that `patient_threshold` is for."""
        if self.pooling not in (None, "window"):
            return float(special.expit(self._pooled_log_odds(reading)))
        log_odds = reading.logits[reading.counted_slices, self.first_logit].astype(float)
        return window_mean(self.scaling.risk(log_odds), reading.spacing_mm, self.window_mm)

    def decide(self, reading: ScanReading) -> tuple[Calls, Calls | None]:
        """Make one scan's calls. A trial's tables, `predict` and `serve` all come from here.

        Returns:
            The calls at the target's own level, and for a slice-level target the patient's call,
            if the model makes one.
        """
        risks, readable = self.risks(reading), reading.is_assessable
        may_alarm, may_clear = bool(readable.any()), reading.doubt is None
        if self.level == "patient":
            return _call(risks, self.threshold, may_alarm, may_clear), None
        if self.patient_threshold is None:
            return _call(risks, self.threshold, readable, readable), None
        score = self.patient_score(reading)
        for_slices, for_patient = self.threshold, self.patient_threshold
        if may_alarm:
            # A patient's score that comes from an unreadable slice must not implicate another.
            rests_on_unreadable = risks[reading.has_signal].max() > risks[readable].max()
            if rests_on_unreadable and score >= for_patient and risks[readable].max() < for_slices:
                may_alarm = may_clear = False
            else:
                for_slices, for_patient = agreeing_thresholds(
                    risks[readable],
                    score,
                    slice_threshold=self.threshold,
                    positive_from=self.patient_threshold,
                    clear_below=self.clear_below if may_clear else 0,
                )
        return (
            _call(risks, for_slices, readable, readable),
            _call(np.array([score]), for_patient, may_alarm, may_clear),
        )

    def rows(self, reading: ScanReading, with_slices: bool = False) -> pd.DataFrame:
        calls, patient = self.decide(reading)
        rows = self._table(calls).assign(slice=self.slice_numbers(len(calls.risks)))
        if self.level == "slice":
            patient_call = str(patient.calls[0]) if patient else None
            return rows.assign(patient_score=self.patient_score(reading), patient_call=patient_call)
        return pd.concat([rows, self.slice_scores(reading)]) if with_slices else rows

    def test_rows(self, case: LabelledReading) -> pd.DataFrame:
        calls, _ = self.decide(case.reading)
        count, areas_mm2 = len(calls.risks), case.member.largest_lesions_mm2(self.settings.source)
        rows = self._test_table(calls, case.labels[:count, self.column])
        rows[AREA] = [areas_mm2.get(index, np.nan) for index in range(count)]
        return rows.assign(slice=self.slice_numbers(count)).dropna(subset="truth")

    def patient_test_rows(self, case: LabelledReading) -> pd.DataFrame:
        _, call = self.decide(case.reading)
        if call is None:
            return pd.DataFrame()
        return self._test_table(call, [self._patient_label(case)]).dropna(subset="truth")

    def slice_scores(self, reading: ScanReading) -> pd.DataFrame:
        if self.level == "slice" or self.from_volumes:
            return pd.DataFrame()
        scores = special.expit(reading.logits[:, self.first_logit].astype(float))
        numbers = pd.array(range(len(scores)), "Int64")
        return pd.DataFrame({"slice": numbers, "target": self.settings.name, "score": scores})

    def calibrated(self, data: CalibrationData) -> Self:
        target = self.model_copy()
        if data.segmented and self.level == "patient":
            target.from_volumes = self._fit_volumes(data)
        if data.rules.blend_slices and self.level == "slice":
            blends = (target.model_copy(update={"blend": blend}) for blend in _BLENDS)
            target = max(blends, key=lambda candidate: candidate._auroc(data.validation))
        log_odds, labels, patients = target._validation_set(data.validation)
        # A model of volumes has been fitted to these scans already, and to more.
        if not target.from_volumes:
            target.scaling = fit_scaling(log_odds, labels, patients)
        is_known = np.isfinite(labels)
        target.threshold = data.rules.threshold or threshold_for_sensitivity(
            labels[is_known] == 1, target.scaling.risk(log_odds[is_known]), data.rules.sensitivity
        )
        saw_healthy = any(patient_labels(self.labels(member)) == 0 for member in data.members)
        if self.level == "slice" and saw_healthy:
            target._choose_patient_thresholds(data)
        return target

    def _choose_patient_thresholds(self, data: CalibrationData) -> None:
        cases = [case for case in data.validation if np.isfinite(self._patient_label(case))]
        is_affected = np.array([self._patient_label(case) == 1 for case in cases])
        scores = np.array([self.patient_score(case.reading) for case in cases])
        if self.pooling in (None, "window"):
            self.patient_threshold = patient_threshold(is_affected, scores)
        else:
            self.patient_threshold = threshold_for_sensitivity(
                is_affected, scores, data.rules.sensitivity
            )
        if data.rules.threshold is None:
            self.clear_below = min(clearing_threshold(scores[~is_affected]), self.patient_threshold)

    def _validation_set(
        self, cases: Sequence[LabelledReading]
    ) -> tuple[Floats, LabelArray, NDArray[np.str_]]:
        """Return the log odds, label and patient of each case at the target's level."""
        log_odds = [self._log_odds(case.reading) for case in cases]
        counts = [len(values) for values in log_odds]
        labels = [
            case.labels[:count, self.column] for case, count in zip(cases, counts, strict=True)
        ]
        patients = np.repeat([case.member.patient for case in cases], counts)
        return np.concatenate(log_odds), np.concatenate(labels), patients

    def _auroc(self, cases: Sequence[LabelledReading]) -> float:
        log_odds, labels, _ = self._validation_set(cases)
        false_positives, true_positives = roc_curve(labels[labels >= 0] == 1, log_odds[labels >= 0])
        return float(np.trapezoid(true_positives, false_positives))

    def _fit_volumes(self, data: CalibrationData) -> VolumetricModel:
        """The rule is applied to a model of the column that the target is made from."""
        members, features = volumetric_training_set(self, data)
        values = np.array([self.settings.values(member)[0] for member in members])
        distinct, codes = np.unique(values, return_inverse=True)
        cut = self.settings.at_least if self.settings.below is None else self.settings.below
        if cut is not None and len(distinct) >= MIN_DISTINCT_NUMBERS:
            return VolumetricModel.fit_cutoff(
                features, values, cut, above=self.settings.below is None
            )
        is_positive = [bool(self.encode(value)) for value in distinct.tolist()]
        model = VolumetricModel.fit_classes(features, codes, len(distinct))
        return model.model_copy(update={"positive": is_positive})

    def _patient_label(self, case: LabelledReading) -> float:
        """An empty slice without a label does not keep a patient from being healthy."""
        labels = case.labels[:, self.column]
        labels = labels[case.reading.has_signal | np.isfinite(labels)]
        return float(patient_labels(labels)) if len(labels) else np.nan

    def _log_odds(self, reading: ScanReading) -> Floats:
        if self.level == "patient":
            return np.array([self._pooled_log_odds(reading)])
        log_odds = reading.logits[:, self.first_logit].astype(float)
        if self.blend:  # An empty slice is nobody's neighbour.
            padded = np.pad(log_odds[reading.counted_slices], 1, "edge")
            neighbours = (padded[:-2] + padded[2:]) / 2
            log_odds[reading.counted_slices] += self.blend * (neighbours - padded[1:-1])
        return log_odds

    def _pooled_log_odds(self, reading: ScanReading) -> float:
        if self.from_volumes:
            return float(self.from_volumes(volume_features(reading.volumes_ml))[0])
        log_odds = reading.logits[reading.counted_slices, self.first_logit].astype(float)
        match self.pooling:
            case "learned":
                weights = torch.tensor(self.pooling_weights, dtype=torch.float64)
                return float(learned_pool(torch.from_numpy(log_odds)[:, None], weights[:, None]))
            case "window":
                return window_mean(log_odds, reading.spacing_mm, self.window_mm)
            case "max":
                return float(log_odds.max())
        return float(log_odds.mean())

    def _table(self, calls: Calls) -> pd.DataFrame:
        columns = {"score": calls.risks, "threshold": calls.threshold, "call": calls.calls}
        return pd.DataFrame({"target": self.settings.name, **columns})

    def _test_table(self, calls: Calls, truth: ArrayLike) -> pd.DataFrame:
        rows = self._table(calls).assign(truth=truth)
        rows[ABSTAINED] = (rows.pop("call") == CANNOT_ASSESS).astype(int)
        return rows


def binary_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the negative log likelihood of each label in nats, or 0 where it is NaN."""
    loss = functional.binary_cross_entropy_with_logits(
        logits, labels.nan_to_num(), reduction="none"
    )
    return loss * labels.isfinite()


def patient_labels(slice_labels: LabelArray) -> LabelArray:
    """Return, along the first axis, 1 if any slice is positive, 0 if all are negative, or NaN."""
    return np.where((slice_labels == 1).any(axis=0), 1, slice_labels.max(axis=0))


def _call(risks: Floats, threshold: float, may_alarm: ArrayLike, may_clear: ArrayLike) -> Calls:
    conditions = [
        (risks >= threshold) & np.asarray(may_alarm),
        (risks < threshold) & np.asarray(may_clear),
    ]
    return Calls(risks, threshold, np.select(conditions, ["positive", "negative"], CANNOT_ASSESS))
