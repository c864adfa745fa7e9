"""Accuracy at one threshold, with intervals that treat the patient as the unit."""

import math
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from scipy import special

from scantrial.stats.estimate import Z95, Interval

Counts = NDArray[np.float64]  # (patients,)


class Rate(BaseModel):
    """A proportion with its 95% interval."""

    value: float
    ci: Interval


class OperatingPoint(BaseModel):
    """The rates of calls at one threshold. A rate is None when its denominator is 0."""

    sensitivity: Rate | None
    specificity: Rate | None
    ppv: Rate | None
    npv: Rate | None
    f1: Rate | None


def threshold_for_sensitivity(
    truth: NDArray[np.bool_], score: NDArray[np.float64], sensitivity: float
) -> float:
    """Return a threshold that reaches this sensitivity, and calls no more rows than it must."""
    positives = np.sort(score[truth])
    lowest_hit = positives[math.floor((1 - sensitivity) * len(positives) + 1e-9)]
    return threshold_below(lowest_hit, score)


def threshold_below(score: float, scores: NDArray[np.float64]) -> float:
    """Return the point halfway from a score to the next one down, or to 0.

    A threshold at the score itself could lose that score to rounding.
    """
    return float(score + scores[scores < score].max(initial=0)) / 2


def proportion_interval(
    hits: float, total: float, method: Literal["wilson", "clopper-pearson"] = "wilson"
) -> Interval:
    """Return the 95% interval of a binomial proportion. The counts need not be whole."""
    from statsmodels.stats.proportion import proportion_confint

    low, high = proportion_confint(hits, total, method="wilson" if method == "wilson" else "beta")
    return max(float(low), 0), min(float(high), 1)


def _effective_sample_size(hits: Counts, totals: Counts) -> float:
    """Return how many independent rows these patients' rows are worth (Rao and Scott 1992)."""
    rate = hits.sum() / totals.sum()
    if rate in (0, 1):  # No correlation can be seen, so take the worst: one row a patient.
        return float(np.count_nonzero(totals))
    squared_residuals = float(((hits - rate * totals) ** 2).sum())
    if not squared_residuals:
        return float(totals.sum())
    return float(min(rate * (1 - rate) * totals.sum() ** 2 / squared_residuals, totals.sum()))


def clustered_rate(hits: Counts, totals: Counts) -> Rate | None:
    """Return a proportion over patients' rows, with Wilson's interval at the effective size."""
    if not totals.sum():
        return None
    rate, size = float(hits.sum() / totals.sum()), _effective_sample_size(hits, totals)
    return Rate(value=rate, ci=proportion_interval(rate * size, size))


def predictive_values(
    sensitivity: float, positives: float, specificity: float, negatives: float, prevalence: float
) -> tuple[Rate, Rate]:
    """Return PPV and NPV at a prevalence, with the logit intervals of Mercaldo et al. (2007).

    `positives` and `negatives` count the independent cases behind the two rates.
    """
    if {sensitivity, specificity} & {0, 1}:  # This is their continuity correction.
        sensitivity = (positives * sensitivity + Z95**2 / 2) / (positives + Z95**2)
        specificity = (negatives * specificity + Z95**2 / 2) / (negatives + Z95**2)
        positives, negatives = positives + Z95**2, negatives + Z95**2
    return (
        _posterior(prevalence, sensitivity, positives, 1 - specificity, negatives),
        _posterior(1 - prevalence, specificity, negatives, 1 - sensitivity, positives),
    )


def _posterior(
    prior: float, true_rate: float, class_size: float, false_rate: float, other_size: float
) -> Rate:
    """Return the probability of a class once it is called, by Bayes' rule.

    The call is made at `true_rate` in that class, and at `false_rate` in the other.
    """
    logit = math.log(true_rate / false_rate) + special.logit(prior)
    variance = (1 - true_rate) / (true_rate * class_size)
    variance += (1 - false_rate) / (false_rate * other_size)
    half_width = Z95 * math.sqrt(variance)
    value, low, high = special.expit([logit, logit - half_width, logit + half_width])
    return Rate(value=value, ci=(low, high))


def measure_operating_point(
    truth: NDArray[np.bool_],
    call: NDArray[np.bool_],
    patient: NDArray[np.int64],
    prevalence: float | None = None,
) -> OperatingPoint:
    """Return the rates of these calls, averaged over repeats.

    Args:
        truth: (rows,) whether each row is positive.
        call: (repeats, rows) whether it was called positive.
        patient: (rows,) codes that count from 0.
        prevalence: that of the population for PPV and NPV, if not these rows'.
    """
    called = np.atleast_2d(call).mean(axis=0)

    def count(rows: NDArray[np.bool_], weights: NDArray[np.float64]) -> Counts:
        return np.bincount(patient, np.where(rows, weights, 0)).astype(float)

    tp, fn = count(truth, called), count(truth, 1 - called)
    fp, tn = count(~truth, called), count(~truth, 1 - called)
    point = OperatingPoint(
        sensitivity=clustered_rate(tp, tp + fn),
        specificity=clustered_rate(tn, tn + fp),
        ppv=clustered_rate(tp, tp + fp),
        npv=clustered_rate(tn, tn + fn),
        f1=None,
    )
    # F1 rises with Jaccard's index J = TP / (TP + FP + FN), so J's interval carries over.
    if jaccard := clustered_rate(tp, tp + fp + fn):
        value, low, high = (2 * j / (1 + j) for j in (jaccard.value, *jaccard.ci))
        point.f1 = Rate(value=value, ci=(low, high))
    if prevalence is not None and point.sensitivity and point.specificity:
        point.ppv, point.npv = predictive_values(
            point.sensitivity.value,
            _effective_sample_size(tp, tp + fn),
            point.specificity.value,
            _effective_sample_size(tn, tn + fp),
            prevalence,
        )
    return point
