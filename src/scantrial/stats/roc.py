"""The area under the ROC curve (AUROC) and its error, when a patient gives many slices.

The variance is DeLong's (1988), extended to clusters by Obuchowski (Biometrics 1997). With one row
for each patient the two are the same. A tie counts as half a win.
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
    """An AUROC, or a paired difference of two, with each patient's contribution to its error.

    Attributes:
        repeats: (repeats,) the area under each training seed.
        from_positives: (patients with a positive,) the contribution of each one's positive rows.
        from_negatives: (patients with a negative,) the same for negative rows.
        has_positive, has_negative: (patients,) who has a row of that class.
        is_clustered: whether any patient has several rows.
    """

    repeats: Floats
    from_positives: Floats
    from_negatives: Floats
    has_positive: NDArray[np.bool_]
    has_negative: NDArray[np.bool_]
    is_clustered: bool

    def __sub__(self, other: "RocArea") -> "RocArea":
        """Return the difference from an area that was measured on the same rows."""
        return replace(
            self,
            repeats=self.repeats - other.repeats,
            from_positives=self.from_positives - other.from_positives,
            from_negatives=self.from_negatives - other.from_negatives,
        )

    def estimate(self) -> Estimate:
        """Return the mean over seeds, with an error that counts both patients and seeds."""
        positive, negative = self.from_positives, self.from_negatives
        has_both = self.has_positive & self.has_negative
        covariance = positive[has_both[self.has_positive]] @ negative[has_both[self.has_negative]]
        variance = (
            _bessel_correction(len(positive)) * (positive @ positive)
            + _bessel_correction(len(negative)) * (negative @ negative)
            + _bessel_correction(len(has_both)) * 2 * covariance
        )
        parts = [(max(float(variance), 0), math.inf)]
        if (seeds := len(self.repeats)) > 1:
            parts.append((float(self.repeats.var(ddof=1)) / seeds, seeds - 1))
        se, df = add_variances(*parts)
        return Estimate(float(self.repeats.mean()), se, min(len(positive), len(negative)), df)

    def interval(self) -> Interval:
        """Return the 95% interval of an area. It does not apply to a difference.

        With one row a patient it is DeLong's, as other software prints it. Many slices a patient
        make the area's error skewed near 1, where only an interval on the logit scale covers.
        """
        auc = self.estimate()
        if not self.is_clustered or auc.no_spread:
            return auc.interval(0, 1)
        logit_se = auc.se / (auc.value * (1 - auc.value))
        logit = replace(auc, value=special.logit(auc.value), se=logit_se)
        low, high = special.expit(logit.interval(-math.inf, math.inf))
        return float(low), float(high)


def _bessel_correction(count: int) -> float:
    return count / (count - 1)


def is_estimable(truth: NDArray[np.bool_], patient: NDArray[np.int64]) -> bool:
    """Whether the variance exists, which takes two patients with each class."""
    return all(len(np.unique(patient[rows])) >= 2 for rows in (truth, ~truth))


def roc_area(truth: ArrayLike, score: ArrayLike, patient: ArrayLike | None = None) -> RocArea:
    """Return the AUROC, with each patient's contribution to its error.

    Args:
        truth: (rows,) whether each row is positive.
        score: (rows,) or (repeats, rows).
        patient: (rows,) whose each row is. By default, each row is another patient's.
    """
    is_positive = np.asarray(truth, dtype=bool)
    scores = np.atleast_2d(np.asarray(score, dtype=float))
    codes = np.arange(len(is_positive))
    if patient is not None:
        codes = np.unique(np.asarray(patient), return_inverse=True)[1]
    if not is_estimable(is_positive, codes):
        raise ValueError(
            "An AUROC's error needs two patients with a positive and two with a negative."
        )
    # DeLong's placement values: the fraction of the other class that each row is ranked right with.
    positives, negatives = scores[:, is_positive], scores[:, ~is_positive]
    of_positives = np.array(list(map(_fraction_outscored, positives, negatives)))
    of_negatives = 1 - np.array(list(map(_fraction_outscored, negatives, positives)))
    areas, patients = of_positives.mean(axis=1), codes.max() + 1

    def sum_by_patient(placements: Floats, rows: NDArray[np.bool_]) -> Floats:
        residuals = (placements.mean(axis=0) - areas.mean()) / rows.sum()
        return np.bincount(codes[rows], residuals, patients).astype(float)

    has_positive = np.bincount(codes[is_positive], minlength=patients) > 0
    has_negative = np.bincount(codes[~is_positive], minlength=patients) > 0
    return RocArea(
        repeats=areas,
        from_positives=sum_by_patient(of_positives, is_positive)[has_positive],
        from_negatives=sum_by_patient(of_negatives, ~is_positive)[has_negative],
        has_positive=has_positive,
        has_negative=has_negative,
        is_clustered=bool(patients < len(codes)),
    )


def _fraction_outscored(scores: Floats, others: Floats) -> Floats:
    """Return for each score the fraction of `others` that lie below it."""
    ordered = np.sort(others)
    ranks = np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right")
    return ranks / (2 * len(others))


def unpaired_difference(first: RocArea, second: RocArea) -> Estimate:
    """Return the difference between areas from different patients, for Welch's test."""
    first_auc, second_auc = first.estimate(), second.estimate()
    se, df = add_variances(
        (first_auc.se**2, min(len(first.has_positive) - 1, first_auc.df)),
        (second_auc.se**2, min(len(second.has_positive) - 1, second_auc.df)),
    )
    patients = min(first_auc.patients, second_auc.patients)
    return Estimate(first_auc.value - second_auc.value, se, patients, df)


def roc_curve(truth: NDArray[np.bool_], score: Floats) -> tuple[Floats, Floats]:
    """Return the false-positive rate and the sensitivity, from (0, 0) to (1, 1).

    `truth` and `score` are (rows,). Each curve has a point for each distinct score, after the 0.
    """
    rank = np.unique(-score, return_inverse=True)[1]
    false_positives = np.append(0, np.bincount(rank, ~truth).cumsum())
    true_positives = np.append(0, np.bincount(rank, truth).cumsum())
    return false_positives / false_positives[-1], true_positives / true_positives[-1]
