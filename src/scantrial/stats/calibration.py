"""Turn a reader's logits into risks, and measure how far risks can be taken at their word."""

import numpy as np
import scipy  # which loads each of its parts on first use
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel, Field
from scipy import special

from scantrial.stats.estimate import Interval
from scantrial.stats.operating_point import Rate, clustered_rate

Floats = NDArray[np.float64]

BINS = 10
_PRIOR_SD = (0.5, 1.0)  # of the slope's logarithm and of the offset, about the identity
_ALIKE = 0.2  # the correlation assumed within a patient: ten patients are too few to measure it
_BY_CHANCE = 2.0  # the deviance that two free parameters gain on calibrated logits
_LOGIT_LIMIT = 30.0
_REPLICATES = 1000


class Scaling(BaseModel):
    """Platt's scaling: risk = sigmoid(slope * logit + offset). The default changes nothing."""

    slope: float = Field(default=1.0, gt=0, allow_inf_nan=False)
    offset: float = Field(default=0.0, allow_inf_nan=False)

    def risk(self, logits: ArrayLike) -> Floats:
        """Probabilities, in the shape of `logits`."""
        return np.asarray(special.expit(self.slope * np.asarray(logits, float) + self.offset))


class Bin(BaseModel):
    """The rows whose risk falls in one tenth of the range. `count` is summed over repeats."""

    risk: float
    observed: Rate
    count: int


class Calibration(BaseModel):
    """How well risks match the share of rows that are positive.

    Attributes:
        error: the expected calibration error, the mean over rows of their bin's gap.
        brier: the mean squared error of the risks.
        bins: those that hold any rows, from low risk to high.
    """

    error: float
    error_ci: Interval
    brier: float
    bins: list[Bin]


def fit_scaling(logits: ArrayLike, truth: ArrayLike, patient: ArrayLike) -> Scaling:
    """Platt's scaling from validation rows (rows,), shrunk towards the identity.

    Each fold of a trial has its own scaling, so noise in it reorders the pooled scores. Hence a
    patient's rows count for few, and the fit is kept only as far as it gains more than chance
    would. Rows whose truth is NaN are left out; with only one class left, nothing is changed.

    >>> fit_scaling([-3, -2, 2, 3], [0, 0, 1, 1], ["a", "b", "c", "d"])
    Scaling(slope=1.0, offset=0.0)
    """
    x, y, who = np.asarray(logits, float), np.asarray(truth, float), np.asarray(patient)
    if x.ndim != 1 or not x.shape == y.shape == who.shape:
        raise ValueError("logits, truth and patient need one value for each row")
    known = ~np.isnan(x) & ~np.isnan(y)
    x, y = x[known].clip(-_LOGIT_LIMIT, _LOGIT_LIMIT), y[known]
    if len(np.unique(y)) < 2:
        return Scaling()
    _, code, rows = np.unique(who[known], return_inverse=True, return_counts=True)
    weight = 1 / (1 + (rows[code] - 1) * _ALIKE)  # Kish's design effect
    precision = np.array(_PRIOR_SD) ** -2.0

    def loss(point: Floats) -> tuple[float, Floats]:
        scaled = np.exp(point[0]) * x
        z = scaled + point[1]
        residual = weight * (special.expit(z) - y)
        value = weight @ (np.logaddexp(0, z) - y * z) + precision @ point**2 / 2
        return float(value), np.array([residual @ scaled, residual.sum()]) + precision * point

    identity = np.zeros(2)
    bounds = [(-5, 5), (-_LOGIT_LIMIT, _LOGIT_LIMIT)]
    best = scipy.optimize.minimize(loss, identity, jac=True, method="L-BFGS-B", bounds=bounds)
    gain = 2 * (loss(identity)[0] - best.fun)
    if gain <= _BY_CHANCE:
        return Scaling()
    log_slope, offset = best.x * (1 - _BY_CHANCE / gain)  # as James and Stein shrink
    return Scaling(slope=float(np.exp(log_slope)), offset=float(offset))


def calibration(truth: NDArray[np.bool_], risk: Floats, patient: NDArray[np.int64]) -> Calibration:
    """Of `risk` (repeats, rows) or (rows,), with the repeats pooled; `patient` counts from 0."""
    risk = np.atleast_2d(risk)
    patients = int(patient.max()) + 1
    cell = (patient * BINS + np.minimum(risk * BINS, BINS - 1).astype(int)).ravel()

    def by_cell(values: ArrayLike) -> Floats:
        weights = np.broadcast_to(values, risk.shape).ravel()
        return np.bincount(cell, weights, patients * BINS).astype(float).reshape(patients, BINS)

    counts, hits, risks = by_cell(1), by_cell(truth), by_cell(risk)
    bins = [
        Bin(risk=risks[:, b].sum() / counts[:, b].sum(), observed=rate, count=counts[:, b].sum())
        for b in range(BINS)
        # A repeat is no new row, so it must not narrow the interval.
        if (rate := clustered_rate(hits[:, b] / len(risk), counts[:, b] / len(risk)))
    ]
    error, interval = _error(hits - risks, counts.sum(axis=1))
    brier = float(np.mean((risk - truth) ** 2))
    return Calibration(error=error, error_ci=interval, brier=brier, bins=bins)


def _error(excess: Floats, rows: Floats) -> tuple[float, Interval]:
    """From positives less risks (patients, bins), and rows (patients,).

    Noise adds to every absolute gap, so a percentile interval would never reach a true error of
    zero. By the triangle inequality the estimate is too high by at most the noise's own absolute
    sum, which gives the lower bound. It is too low by at most the noise along the gaps' signs.
    """
    gaps = excess.sum(axis=0) / rows.sum()
    error = float(np.abs(gaps).sum())
    draws = np.random.default_rng(0).integers(len(rows), size=(_REPLICATES, len(rows)))
    counts = np.array([np.bincount(drawn, minlength=len(rows)) for drawn in draws])
    noise = counts @ excess / (counts @ rows)[:, None] - gaps
    over = np.quantile(np.abs(noise).sum(axis=1), 0.975)
    under = np.quantile(noise @ np.sign(gaps), 0.975)
    return error, (max(error - float(over), 0), min(error + max(float(under), 0), 1))
