"""From a reader's log odds to risks and calls, for slices and for patients."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel

from scantrial.data.targets import Level
from scantrial.learning.volumes import volume_truth
from scantrial.readers.pooling import Pooling, Weights, learned_pool
from scantrial.stats.calibration import Scaling, fit_scaling
from scantrial.stats.operating_point import threshold_for
from scantrial.stats.patient_calls import (
    WINDOW_MM,
    agreeing_thresholds,
    clearing_threshold,
    patient_threshold,
    window_mean,
)
from scantrial.stats.roc import roc_curve
from scantrial.stats.volumetry import FromVolumes
from scantrial.trial.abstention import Assessable
from scantrial.trial.findings import Finding

Floats = NDArray[np.float64]
CANNOT_ASSESS = "cannot assess"
_BLENDS = (0, 0.15, 0.3, 0.45)


class Volume(NamedTuple):
    """One scan's logits (slices, ...) for one target, and where it is known, the truth.

    `sizes` are those of its outlined structures.
    """

    logits: NDArray[np.float32]
    has_signal: NDArray[np.bool_]
    spacing_mm: float
    truth: NDArray[np.float32] = np.zeros(0, np.float32)
    patient: str = ""
    sizes: Floats = np.zeros(0)

    @property
    def filled(self) -> Floats:
        """The log odds of the slices that are not empty, if there are any."""
        return self.logits[self.has_signal | ~self.has_signal.any()].astype(float)

    @property
    def patient_truth(self) -> float:
        """1 if any slice is positive, 0 if all with signal are negative, and otherwise NaN."""
        counts = self.has_signal | ~np.isnan(self.truth)
        return float(volume_truth(self.truth[counts])) if counts.any() else np.nan


class Calls(NamedTuple):
    """Risks with their threshold and calls: one for each slice, or one for the patient."""

    risks: Floats
    threshold: float
    calls: NDArray[np.str_]


class Output(BaseModel):
    """One head of a reader. A risk of `threshold` or more is a positive call.

    A finding in slices has a `patient_threshold` too, unless the model never saw a healthy
    patient, and `agreeing_thresholds` explains `clear_below`. `scaling` calibrates at the
    finding's level.
    `blend` is the share of a slice's log odds that comes from its two neighbours.
    """

    finding: Finding
    level: Level
    threshold: float
    scaling: Scaling = Scaling()
    blend: float = 0
    patient_threshold: float | None = None
    clear_below: float = 0
    pooling: Pooling | None = None
    pooling_weights: Weights | None = None
    window_mm: float = WINDOW_MM
    from_volumes: FromVolumes | None = None

    def risks(self, volume: Volume) -> Floats:
        """One for each slice, or one for the patient."""
        return self.scaling.risk(self._at_level(volume))

    def patient_score(self, volume: Volume) -> float:
        """For a finding in slices, the score that `patient_threshold` is for."""
        if self.pooling in (None, "window"):
            return window_mean(self.scaling.risk(volume.filled), volume.spacing_mm, self.window_mm)
        return float(Scaling().risk(self._pooled(volume)))

    def decide(self, volume: Volume, assessable: Assessable) -> tuple[Calls, Calls | None]:
        """Make one scan's calls. A trial's tables, `predict` and `serve` all come from here.

        Returns:
            The calls at the finding's own level, and for a finding in slices the patient's call,
            if the model makes one.
        """
        risks, readable = self.risks(volume), assessable.slices
        may_clear = assessable.doubt is None
        if self.level == "patient":
            return _call(risks, self.threshold, readable.any(), may_clear), None
        if self.patient_threshold is None:
            return _call(risks, self.threshold, readable, readable), None
        score, for_slices = self.patient_score(volume), self.threshold
        for_patient, may_alarm = self.patient_threshold, bool(readable.any())
        if may_alarm:
            # A patient's score that comes from an unreadable slice must not implicate another.
            rests_on_unreadable = risks[volume.has_signal].max() > risks[readable].max()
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

    def blended(self, volumes: Sequence[Volume]) -> "Output":
        """With the blend under which these validation scans' slices are ranked best."""
        truth = np.concatenate([own.truth for own in volumes])

        def ranking(output: Output) -> float:
            logits = np.concatenate([output._at_level(own) for own in volumes])
            false, true = roc_curve(truth[truth >= 0] == 1, logits[truth >= 0])
            return float(np.diff(false) @ (true[1:] + true[:-1]))

        return max((self.model_copy(update={"blend": share}) for share in _BLENDS), key=ranking)

    def fitted(
        self,
        volumes: Sequence[Volume],
        sensitivity: float,
        threshold: float | None = None,
        *,
        saw_healthy: bool = True,
    ) -> "Output":
        """Calibrate on validation scans, and choose the thresholds.

        Args:
            volumes: the validation scans.
            sensitivity: what the threshold is to give on them.
            threshold: a risk to use in place of that.
            saw_healthy: whether any training or validation scan was free of the finding.
        """
        is_stated = threshold is not None
        parts = [self._at_level(own) for own in volumes]
        truth = np.concatenate([own.truth[: len(p)] for own, p in zip(volumes, parts, strict=True)])
        patients = np.repeat([own.patient for own in volumes], [len(part) for part in parts])
        logits, known = np.concatenate(parts), ~np.isnan(truth)
        # A model of volumes has been fitted to these scans already, and to more.
        scaling = Scaling() if self.from_volumes else fit_scaling(logits, truth, patients)
        threshold = threshold or threshold_for(
            truth[known] == 1, scaling.risk(logits[known]), sensitivity
        )
        output = self.model_copy(update={"scaling": scaling, "threshold": threshold})
        if self.level == "slice" and saw_healthy:
            decided = [own for own in volumes if not np.isnan(own.patient_truth)]
            affected = np.array([own.patient_truth == 1 for own in decided])
            scores = np.array([output.patient_score(own) for own in decided])
            output.patient_threshold = (
                patient_threshold(affected, scores)
                if self.pooling in (None, "window")
                else threshold_for(affected, scores, sensitivity)
            )
            if not is_stated:
                healthy_limit = clearing_threshold(scores[~affected])
                output.clear_below = min(healthy_limit, output.patient_threshold)
        return output

    def _at_level(self, volume: Volume) -> Floats:
        if self.level == "patient":
            return np.array([self._pooled(volume)])
        logits = volume.logits.astype(float)
        if self.blend:  # an empty slice is nobody's neighbour
            filled = volume.has_signal | ~volume.has_signal.any()
            padded = np.pad(logits[filled], 1, "edge")
            logits[filled] += self.blend * ((padded[:-2] + padded[2:]) / 2 - padded[1:-1])
        return logits

    def _pooled(self, volume: Volume) -> float:
        if self.from_volumes:
            return float(self.from_volumes(volume.sizes)[0])
        logits = volume.filled
        match self.pooling:
            case "learned":
                weights = torch.tensor(self.pooling_weights, dtype=torch.float64)
                return float(learned_pool(torch.from_numpy(logits)[:, None], weights[:, None]))
            case "window":
                return window_mean(logits, volume.spacing_mm, self.window_mm)
            case "max":
                return float(logits.max())
            case "mean":
                return float(logits.mean())
        return float(volume.logits.mean(dtype=float))  # as models of format version 1 were fitted


def _call(risks: Floats, threshold: float, may_alarm: ArrayLike, may_clear: ArrayLike) -> Calls:
    conditions = [
        (risks >= threshold) & np.asarray(may_alarm),
        (risks < threshold) & np.asarray(may_clear),
    ]
    return Calls(risks, threshold, np.select(conditions, ["positive", "negative"], CANNOT_ASSESS))
