"""A patient's call from the scores of their slices, and what guessing would achieve."""

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from scantrial.stats.estimate import Interval
from scantrial.stats.operating_point import threshold_below

WINDOW_MM = 15.0
_RANDOM_TRIALS = 1000
_EVEN_ODDS = 0.5

Floats = NDArray[np.float64]


def window_mean(scores: Floats, spacing_mm: float, window_mm: float = WINDOW_MM) -> float:
    """Return the highest mean of (slices,) scores over neighbours that span about `window_mm`."""
    width = min(max(round(window_mm / spacing_mm), 1), len(scores))
    return float(np.convolve(scores, np.ones(width) / width, "valid").max())


def patient_threshold(truth: NDArray[np.bool_], scores: Floats) -> float:
    """Return the threshold with the best Youden index, midway between two of (scans,) scores.

    With only one class or one score to learn from, it is the lowest positive score, or 0.5 if
    that is less.
    """
    distinct = np.unique(scores)
    if truth.all() or not truth.any() or len(distinct) < 2:
        return float(scores[truth].min(initial=_EVEN_ODDS))
    thresholds = (distinct[1:] + distinct[:-1]) / 2
    calls = scores >= thresholds[:, None]
    youden_index = calls[:, truth].mean(axis=1) - calls[:, ~truth].mean(axis=1)
    return float(thresholds[youden_index.argmax()])


def clearing_threshold(healthy_scores: Floats) -> float:
    """Return the score that nine in ten of these healthy scans lie under, or 0 without any."""
    return float(np.quantile(healthy_scores, 0.9)) if len(healthy_scores) else 0.0


def agreeing_thresholds(
    risks: Floats,
    patient_score: float,
    *,
    slice_threshold: float,
    positive_from: float,
    clear_below: float,
) -> tuple[float, float]:
    """Return one scan's thresholds, under which its patient is positive just if a slice is.

    Any positive slice makes the patient positive, with two exceptions. A patient whose score
    reaches `positive_from` is positive anyway, and so is their likeliest slice. A patient who
    scores under `clear_below`, as healthy ones do, is negative unless some positive slice is more
    likely diseased than not: a sensitive threshold for slices would else clear nobody.

    Args:
        risks: (slices,) of the slices that can be assessed. There must be at least one.
        patient_score: pooled from the slices.
        slice_threshold: the model's usual threshold for a slice.
        positive_from: the model's usual threshold for a patient.
        clear_below: from `clearing_threshold`, and no more than `positive_from`.

    Returns:
        The thresholds for this scan's slices and for its patient.
    """
    highest = float(risks.max())
    if highest < slice_threshold:
        if patient_score < positive_from:
            return slice_threshold, positive_from
        return threshold_below(highest, risks), positive_from
    if patient_score >= positive_from:
        return slice_threshold, positive_from
    if patient_score < clear_below and highest < _EVEN_ODDS:
        return _EVEN_ODDS, positive_from
    return slice_threshold, 0.0


class Chance(BaseModel):
    """The mean and central 95% of 1,000 trials that give each case a uniform random score."""

    auc: float
    auc_range: Interval
    f1: float
    f1_range: Interval


def simulate_chance(truth: NDArray[np.bool_], seed: int) -> Chance:
    """Simulate the AUROC of random scores for (rows,) labels, and their F1 when cut at 0.5."""
    rng, positives = np.random.default_rng(seed), int(truth.sum())
    negatives = len(truth) - positives
    rank_sums = np.array(
        [rng.choice(len(truth), positives, replace=False).sum() for _ in range(_RANDOM_TRIALS)]
    )
    areas = (rank_sums - positives * (positives - 1) / 2) / (positives * negatives)  # Mann-Whitney
    true_positives = rng.binomial(positives, 0.5, _RANDOM_TRIALS)
    false_positives = rng.binomial(negatives, 0.5, _RANDOM_TRIALS)
    f1 = 2 * true_positives / (true_positives + false_positives + positives)
    auc_range, f1_range = (tuple(np.quantile(values, [0.025, 0.975])) for values in (areas, f1))
    return Chance(auc=areas.mean(), auc_range=auc_range, f1=f1.mean(), f1_range=f1_range)
