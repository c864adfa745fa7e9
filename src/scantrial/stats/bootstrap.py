"""The bootstrap over patients.

A replicate is a vector of how often each patient was drawn. A metric that can be written in those
counts gives all its replicates in one matrix product; any other is called once for each.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from scantrial.stats.estimate import Interval

Floats = NDArray[np.float64]
Codes = NDArray[np.int64]
OfCounts = Callable[[Floats], Floats]  # (replicates, patients) to (replicates,)
_CHUNK_ELEMENTS = 4_000_000


@dataclass(frozen=True)
class Bootstrap:
    """A metric, its standard error, its 95% percentile interval and the replicates."""

    value: float
    se: float
    ci: Interval
    replicates: Floats


def bootstrap(
    metric: Literal["auc", "mean"] | Callable[..., float],
    *columns: ArrayLike,
    patient: ArrayLike,
    replicates: int = 2000,
    seed: int = 0,
) -> Bootstrap:
    """Resample whole patients.

    `metric` is "auc" of (truth, score), "mean" of one value a row (an error, a hit, a paired
    difference), or any function of the columns. Replicates in which it is undefined are dropped.

    >>> bootstrap("mean", [1, 1, 0, 1], patient=["a", "a", "b", "c"]).value
    0.75
    """
    arrays = [np.asarray(column) for column in columns]
    code = np.unique(np.asarray(patient), return_inverse=True)[1]
    if any(len(array) != len(code) for array in arrays):
        raise ValueError("each column needs one value for each entry of `patient`")
    patients = int(code.max()) + 1
    if callable(metric):
        of_counts = _any_metric(metric, code, arrays)
    else:
        of_counts = _auc(code, *arrays) if metric == "auc" else _mean(code, *arrays)
    rng = np.random.default_rng(seed)
    chunk = max(_CHUNK_ELEMENTS // patients, 1)
    parts = []
    for start in range(0, replicates, chunk):
        size = min(chunk, replicates - start)
        drawn = rng.integers(patients, size=(size, patients)) + patients * np.arange(size)[:, None]
        counts = np.bincount(drawn.ravel(), minlength=size * patients).reshape(size, patients)
        with np.errstate(invalid="ignore"):
            parts.append(of_counts(counts.astype(float)))
    values = np.concatenate(parts)
    values = values[np.isfinite(values)]
    low, high = np.quantile(values, [0.025, 0.975])
    value = of_counts(np.ones((1, patients)))[0]
    return Bootstrap(float(value), float(values.std(ddof=1)), (float(low), float(high)), values)


def _any_metric(metric: Callable[..., float], code: Codes, columns: list[np.ndarray]) -> OfCounts:
    def once(counts: Floats) -> float:
        rows = np.repeat(np.arange(len(code)), counts[code].astype(int))
        return metric(*(column[rows] for column in columns))

    return lambda counts: np.array([once(row) for row in counts], dtype=float)


def _mean(code: Codes, values: np.ndarray) -> OfCounts:
    sums, sizes = np.bincount(code, values), np.bincount(code)
    return lambda counts: (counts @ sums) / (counts @ sizes)


def _auc(code: Codes, truth: np.ndarray, score: np.ndarray) -> OfCounts:
    positive = truth.astype(bool)
    patients = int(code.max()) + 1
    # Negatives matter only by where they fall among the positives: between two, or tied with one.
    levels = np.unique(score[positive])
    level = np.searchsorted(levels, score, "left") + np.searchsorted(levels, score, "right")
    positives, negatives = (
        sparse.csr_array(
            (np.ones(rows.sum()), (level[rows], code[rows])), (2 * len(levels) + 1, patients)
        )
        for rows in (positive, ~positive)
    )

    def beaten(weights: Floats) -> Floats:
        """Weighted negatives that each patient's positives beat: (n, patients) to the same."""
        step = max(_CHUNK_ELEMENTS // negatives.shape[0], 1)
        parts = []
        for start in range(0, len(weights), step):
            at_level = negatives @ weights[start : start + step].T
            parts.append((positives.T @ (at_level.cumsum(axis=0) - at_level / 2)).T)
        return np.concatenate(parts)

    # With few patients, tabulate every pair of them once and never look at a slice again.
    pairs = beaten(np.eye(patients)) if patients <= 1500 else None

    def of_counts(counts: Floats) -> Floats:
        wins = ((beaten(counts) if pairs is None else counts @ pairs) * counts).sum(axis=1)
        return wins / (counts @ positives.sum(axis=0)) / (counts @ negatives.sum(axis=0))

    return of_counts
