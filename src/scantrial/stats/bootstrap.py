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
Codes = NDArray[np.int64]  # (rows,) each row's patient, counting from 0
MetricOfCounts = Callable[[Floats], Floats]  # from (replicates, patients) to (replicates,)
_MAX_CHUNK_ELEMENTS = 4_000_000
_MAX_PATIENTS_TO_TABULATE = 1500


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
    """Return a metric with its uncertainty, by resampling whole patients.

    Args:
        metric: "auc" of the columns truth and score; "mean" of one column, such as errors, hits or
            paired differences; or any function that takes the columns and returns a number.
        columns: each (rows,).
        patient: (rows,) whose each row is.
        replicates: how many resamples to draw. Those in which the metric is undefined are dropped.
        seed: decides the resamples.

    >>> bootstrap("mean", [1, 1, 0, 1], patient=["a", "a", "b", "c"]).value
    0.75
    """
    arrays = [np.asarray(column) for column in columns]
    codes = np.unique(np.asarray(patient), return_inverse=True)[1]
    if any(len(array) != len(codes) for array in arrays):
        raise ValueError("Each column needs one value for each entry of `patient`.")
    if callable(metric):
        evaluate = _prepare_function(metric, codes, arrays)
    elif metric == "auc":
        evaluate = _prepare_auc(codes, *arrays)
    else:
        evaluate = _prepare_mean(codes, *arrays)
    rng, patients = np.random.default_rng(seed), int(codes.max()) + 1
    chunk_size = max(_MAX_CHUNK_ELEMENTS // patients, 1)
    chunks = []
    for start in range(0, replicates, chunk_size):
        counts = draw_patient_counts(rng, min(chunk_size, replicates - start), patients)
        with np.errstate(invalid="ignore"):
            chunks.append(evaluate(counts.astype(float)))
    values = np.concatenate(chunks)
    values = values[np.isfinite(values)]
    low, high = np.quantile(values, [0.025, 0.975])
    value = evaluate(np.ones((1, patients)))[0]
    return Bootstrap(float(value), float(values.std(ddof=1)), (float(low), float(high)), values)


def draw_patient_counts(
    rng: np.random.Generator, replicates: int, patients: int
) -> NDArray[np.int64]:
    """Return (replicates, patients) how often each patient is drawn, with replacement."""
    draws = rng.integers(patients, size=(replicates, patients))
    cells = draws + patients * np.arange(replicates)[:, None]
    return np.bincount(cells.ravel(), minlength=cells.size).reshape(cells.shape)


def _prepare_function(
    metric: Callable[..., float], codes: Codes, columns: list[np.ndarray]
) -> MetricOfCounts:
    def evaluate_replicate(counts: Floats) -> float:
        rows = np.repeat(np.arange(len(codes)), counts[codes].astype(int))
        return metric(*(column[rows] for column in columns))

    return lambda counts: np.array([evaluate_replicate(row) for row in counts], dtype=float)


def _prepare_mean(codes: Codes, values: np.ndarray) -> MetricOfCounts:
    sums, row_counts = np.bincount(codes, values), np.bincount(codes)
    return lambda counts: (counts @ sums) / (counts @ row_counts)


def _prepare_auc(codes: Codes, truth: np.ndarray, score: np.ndarray) -> MetricOfCounts:
    is_positive, patients = truth.astype(bool), int(codes.max()) + 1
    # Negatives matter only by where they fall among the positives: between two, or tied with one.
    distinct = np.unique(score[is_positive])
    rank = np.searchsorted(distinct, score, "left") + np.searchsorted(distinct, score, "right")
    shape = 2 * len(distinct) + 1, patients
    positives, negatives = (  # how many rows of each rank each patient has
        sparse.csr_array((np.ones(rows.sum()), (rank[rows], codes[rows])), shape)
        for rows in (is_positive, ~is_positive)
    )

    def count_wins(counts: Floats) -> Floats:
        """Return (replicates, patients) the drawn negatives that a patient's positives outscore."""
        chunk_size = max(_MAX_CHUNK_ELEMENTS // shape[0], 1)
        chunks = []
        for start in range(0, len(counts), chunk_size):
            at_rank = negatives @ counts[start : start + chunk_size].T
            below_rank = at_rank.cumsum(axis=0) - at_rank / 2
            chunks.append((positives.T @ below_rank).T)
        return np.concatenate(chunks)

    # With few patients, tabulate every pair of them once and never look at a slice again.
    pair_wins = count_wins(np.eye(patients)) if patients <= _MAX_PATIENTS_TO_TABULATE else None

    def evaluate(counts: Floats) -> Floats:
        wins_by_patient = count_wins(counts) if pair_wins is None else counts @ pair_wins
        wins = (wins_by_patient * counts).sum(axis=1)
        return wins / (counts @ positives.sum(axis=0)) / (counts @ negatives.sum(axis=0))

    return evaluate
