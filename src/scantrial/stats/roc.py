"""Area under the ROC curve when a patient gives many slices.

The variance is DeLong's (1988), extended to clusters by Obuchowski (Biometrics 1997). With one row
for each patient the two are the same. Ties count a half.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from scantrial.stats.estimate import Estimate, Interval, add_variances

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class RocArea:
    """An AUROC, or a paired difference of two, with each patient's share of its error."""

    repeats: Floats  # (repeats,) the area under each training seed
    from_positives: Floats  # (patients with a positive,)
    from_negatives: Floats  # (patients with a negative,)
    has_positive: NDArray[np.bool_]  # (patients,)
    has_negative: NDArray[np.bool_]
    clustered: bool  # whether any patient has several rows

    def __sub__(self, other: "RocArea") -> "RocArea":
        """The difference from an area measured on the same rows."""
        return replace(
            self,
            repeats=self.repeats - other.repeats,
            from_positives=self.from_positives - other.from_positives,
            from_negatives=self.from_negatives - other.from_negatives,
        )

    def estimate(self) -> Estimate:
        """The mean over seeds; its error counts both patients and seeds."""
        positive, negative = self.from_positives, self.from_negatives
        both = (
            positive[self.has_negative[self.has_positive]]
            @ (negative[self.has_positive[self.has_negative]])
        )
        variance = (
            _bessel(len(positive)) * (positive @ positive)
            + _bessel(len(negative)) * (negative @ negative)
            + _bessel(len(self.has_positive)) * 2 * both
        )
        parts = [(max(float(variance), 0), math.inf)]
        if (seeds := len(self.repeats)) > 1:
            parts.append((float(self.repeats.var(ddof=1)) / seeds, seeds - 1))
        se, df = add_variances(*parts)
        return Estimate(float(self.repeats.mean()), se, min(len(positive), len(negative)), df)

    def interval(self) -> Interval:
        """The 95% interval of an area (not of a difference).

        With one row a patient it is DeLong's, as other software prints it. Many slices a patient
        make the area's error skewed near 1, where only an interval on the logit scale covers.
        """
        auc = self.estimate()
        if not self.clustered or auc.se < 1e-12:
            return auc.interval(0, 1)
        se = auc.se / (auc.value * (1 - auc.value))
        logit = replace(auc, value=special.logit(auc.value), se=se)
        low, high = special.expit(logit.interval(-math.inf, math.inf))
        return float(low), float(high)


def _bessel(count: int) -> float:
    return count / (count - 1)


def estimable(truth: NDArray[np.bool_], patient: NDArray[np.int64]) -> bool:
    """Whether a variance exists: two patients with a positive, and two with a negative."""
    return all(len(np.unique(patient[rows])) >= 2 for rows in (truth, ~truth))


def roc_area(truth: ArrayLike, score: ArrayLike, patient: ArrayLike | None = None) -> RocArea:
    """AUROC of `score` (rows,) or (repeats, rows). Without `patient`, each row is one."""
    positive = np.asarray(truth, dtype=bool)
    scores = np.atleast_2d(np.asarray(score, dtype=float))
    code = np.arange(len(positive))
    if patient is not None:
        code = np.unique(np.asarray(patient), return_inverse=True)[1]
    if not estimable(positive, code):
        raise ValueError("AUROC's error needs two patients with a positive and two with a negative")
    beats = np.array([_placements(row[positive], row[~positive]) for row in scores])
    beaten = 1 - np.array([_placements(row[~positive], row[positive]) for row in scores])
    areas = beats.mean(axis=1)

    def by_patient(placements: Floats, rows: NDArray[np.bool_]) -> tuple[Floats, NDArray[np.bool_]]:
        present = np.bincount(code[rows], minlength=code.max() + 1) > 0
        errors = (placements.mean(axis=0) - areas.mean()) / rows.sum()
        return np.bincount(code[rows], errors, len(present))[present].astype(float), present

    from_positives, has_positive = by_patient(beats, positive)
    from_negatives, has_negative = by_patient(beaten, ~positive)
    clustered = len(has_positive) < len(positive)
    return RocArea(areas, from_positives, from_negatives, has_positive, has_negative, clustered)


def _placements(scores: Floats, others: Floats) -> Floats:
    """The share of `others` that each score beats."""
    ordered = np.sort(others)
    ranks = np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right")
    return ranks / (2 * len(others))


def unpaired_difference(first: RocArea, second: RocArea) -> Estimate:
    """The difference between areas from different patients, by Welch's test."""
    one, two = first.estimate(), second.estimate()
    se, df = add_variances(
        (one.se**2, min(len(first.has_positive) - 1, one.df)),
        (two.se**2, min(len(second.has_positive) - 1, two.df)),
    )
    return Estimate(one.value - two.value, se, min(one.patients, two.patients), df)


def hanley_mcneil_se(auc: float, positives: int, negatives: int) -> float:
    """The standard error of a published AUROC of independent cases, from its counts alone."""
    q1, q2 = auc / (2 - auc), 2 * auc**2 / (1 + auc)
    spread = auc * (1 - auc) + (positives - 1) * (q1 - auc**2) + (negatives - 1) * (q2 - auc**2)
    return math.sqrt(spread / (positives * negatives))


def roc_curve(truth: NDArray[np.bool_], score: Floats) -> tuple[Floats, Floats]:
    """False-positive rate and sensitivity at each distinct threshold, from (0, 0) to (1, 1)."""
    level = np.unique(-score, return_inverse=True)[1]
    false, true = (np.append(0, np.bincount(level, rows).cumsum()) for rows in (~truth, truth))
    return false / false[-1], true / true[-1]
