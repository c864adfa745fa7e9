"""Accuracy at one threshold, with intervals that treat the patient as the unit."""

import math
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from scipy import special

from scantrial.stats.estimate import Z95, Interval

Counts = NDArray[np.float64]


class Rate(BaseModel):
    """A proportion with its 95% interval."""

    value: float
    ci: Interval


class OperatingPoint(BaseModel):
    """A rate is None when nothing falls in its denominator."""

    sensitivity: Rate | None
    specificity: Rate | None
    ppv: Rate | None
    npv: Rate | None
    f1: Rate | None


def threshold_for(
    truth: NDArray[np.bool_], score: NDArray[np.float64], sensitivity: float
) -> float:
    """A threshold that finds at least this share of positives, and no more rows than it must."""
    positives = np.sort(score[truth])
    weakest = positives[math.floor((1 - sensitivity) * len(positives) + 1e-9)]
    # Halfway to the next score down, so that rounding cannot lose the weakest positive kept.
    return float(weakest + score[score < weakest].max(initial=0)) / 2


def proportion_interval(
    hits: float, total: float, method: Literal["wilson", "clopper-pearson"] = "wilson"
) -> Interval:
    """The 95% interval of a binomial proportion. The counts need not be whole."""
    from statsmodels.stats.proportion import proportion_confint

    low, high = proportion_confint(hits, total, method="wilson" if method == "wilson" else "beta")
    return max(float(low), 0), min(float(high), 1)


def effective_total(hits: Counts, totals: Counts) -> float:
    """How many independent rows these per-patient counts are worth (Rao and Scott 1992)."""
    share = hits.sum() / totals.sum()
    spread = float(((hits - share * totals) ** 2).sum())
    if share in (0, 1):  # correlation cannot be seen, so take the worst: one row a patient
        return float(np.count_nonzero(totals))
    worth = share * (1 - share) * totals.sum() ** 2 / spread if spread else math.inf
    return float(min(worth, totals.sum()))


def clustered_rate(hits: Counts, totals: Counts) -> Rate | None:
    """A proportion from counts (patients,), with Wilson's interval at the effective size."""
    if not totals.sum():
        return None
    share, total = float(hits.sum() / totals.sum()), effective_total(hits, totals)
    return Rate(value=share, ci=proportion_interval(share * total, total))


def predictive_values(
    sensitivity: float, positives: float, specificity: float, negatives: float, prevalence: float
) -> tuple[Rate, Rate]:
    """PPV and NPV at another prevalence, with the logit intervals of Mercaldo et al. (2007)."""
    if {sensitivity, specificity} & {0, 1}:  # their continuity correction
        sensitivity = (positives * sensitivity + Z95**2 / 2) / (positives + Z95**2)
        specificity = (negatives * specificity + Z95**2 / 2) / (negatives + Z95**2)
        positives, negatives = positives + Z95**2, negatives + Z95**2

    def rate(right: float, rights: float, wrong: float, wrongs: float, prior: float) -> Rate:
        logit = math.log(right / wrong) + special.logit(prior)
        half = Z95 * math.sqrt((1 - right) / (right * rights) + (1 - wrong) / (wrong * wrongs))
        value, low, high = special.expit([logit, logit - half, logit + half])
        return Rate(value=value, ci=(low, high))

    return (
        rate(sensitivity, positives, 1 - specificity, negatives, prevalence),
        rate(specificity, negatives, 1 - sensitivity, positives, 1 - prevalence),
    )


def operating_point(
    truth: NDArray[np.bool_],
    call: NDArray[np.bool_],
    patient: NDArray[np.int64],
    prevalence: float | None = None,
) -> OperatingPoint:
    """Rates for `call` (repeats, rows), averaged over repeats; `patient` counts from 0.

    With `prevalence`, PPV and NPV are for a population that has it, not for these rows.
    """
    called = np.atleast_2d(call).mean(axis=0)
    tp, fn, fp, tn = (
        np.bincount(patient, rows * share).astype(float)
        for rows in (truth, ~truth)
        for share in (called, 1 - called)
    )
    point = OperatingPoint(
        sensitivity=clustered_rate(tp, tp + fn),
        specificity=clustered_rate(tn, tn + fp),
        ppv=clustered_rate(tp, tp + fp),
        npv=clustered_rate(tn, tn + fn),
        f1=None,
    )
    # F1 rises with the proportion J = TP / (TP + FP + FN), so J's interval carries over.
    if overlap := clustered_rate(tp, tp + fp + fn):
        value, low, high = (2 * j / (1 + j) for j in (overlap.value, *overlap.ci))
        point.f1 = Rate(value=value, ci=(low, high))
    if prevalence is not None and point.sensitivity and point.specificity:
        point.ppv, point.npv = predictive_values(
            point.sensitivity.value,
            effective_total(tp, tp + fn),
            point.specificity.value,
            effective_total(tn, tn + fp),
            prevalence,
        )
    return point
