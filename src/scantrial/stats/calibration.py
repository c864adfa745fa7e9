"""Turn a reader's logits into risks, and measure how well risks match the labels."""

import numpy as np
import scipy  # which loads each of its parts on first use
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel, Field
from scipy import special

from scantrial.stats.bootstrap import draw_patient_counts
from scantrial.stats.estimate import Interval
from scantrial.stats.operating_point import Rate, clustered_rate

Floats = NDArray[np.float64]

_BINS = 10
_PRIOR_SD = (0.5, 1.0)  # of the slope's logarithm and of the offset, about the identity
_CORRELATION_WITHIN_PATIENT = 0.2  # assumed, since ten patients are too few to measure it
_CHANCE_DEVIANCE = 2.0  # what two free parameters gain on logits that are calibrated already
_MAX_LOGIT = 30.0
_REPLICATES = 1000


class Scaling(BaseModel):
    """Platt's scaling: risk = sigmoid(slope * logit + offset). The default changes nothing."""

    slope: float = Field(default=1.0, gt=0, allow_inf_nan=False)
    offset: float = Field(default=0.0, allow_inf_nan=False)

    def risk(self, logits: ArrayLike) -> Floats:
        """Return probabilities, in the shape of `logits`."""
        return np.asarray(special.expit(self.slope * np.asarray(logits, float) + self.offset))


class RiskBin(BaseModel):
    """The rows whose risk falls in one tenth of the range.

    Attributes:
        risk: their mean risk.
        observed: the fraction of them that is positive.
        count: how many they are, summed over repeats.
    """

    risk: float
    observed: Rate
    count: int


class Calibration(BaseModel):
    """How well risks match the fraction of rows that are positive.

    Attributes:
        error: the expected calibration error, the mean over rows of their bin's gap.
        brier: the mean squared error of the risks.
        bins: those that hold any rows, from low risk to high.
    """

    error: float
    error_ci: Interval
    brier: float
    bins: list[RiskBin]


def fit_scaling(logits: ArrayLike, truth: ArrayLike, patient: ArrayLike) -> Scaling:
    """Fit Platt's scaling to validation rows, and shrink it towards the identity.

    Each fold of a trial has another scaling, so noise in it reorders the pooled scores. Hence a
    patient's rows count for few, and the fit holds only as far as it gains more than chance would.

    Args:
        logits: (rows,) the reader's log odds.
        truth: (rows,) 0 or 1. Rows with NaN are left out. One class alone gives the identity.
        patient: (rows,) whose each row is.

    >>> fit_scaling([-3, -2, 2, 3], [0, 0, 1, 1], ["a", "b", "c", "d"])
    Scaling(slope=1.0, offset=0.0)
    """
    log_odds, labels = np.asarray(logits, float), np.asarray(truth, float)
    patients = np.asarray(patient)
    if log_odds.ndim != 1 or not log_odds.shape == labels.shape == patients.shape:
        raise ValueError("logits, truth and patient need one value for each row.")
    is_known = ~np.isnan(log_odds) & ~np.isnan(labels)
    log_odds, labels = log_odds[is_known].clip(-_MAX_LOGIT, _MAX_LOGIT), labels[is_known]
    if len(np.unique(labels)) < 2:
        return Scaling()
    _, codes, row_counts = np.unique(patients[is_known], return_inverse=True, return_counts=True)
    design_effect = 1 + (row_counts[codes] - 1) * _CORRELATION_WITHIN_PATIENT  # Kish's
    weights, prior_precision = 1 / design_effect, np.array(_PRIOR_SD) ** -2.0

    def loss_and_gradient(parameters: Floats) -> tuple[float, Floats]:
        log_slope, offset = parameters
        scaled = np.exp(log_slope) * log_odds
        calibrated = scaled + offset
        cross_entropy = np.logaddexp(0, calibrated) - labels * calibrated
        loss = weights @ cross_entropy + prior_precision @ parameters**2 / 2
        residuals = weights * (special.expit(calibrated) - labels)
        gradient = np.array([residuals @ scaled, residuals.sum()]) + prior_precision * parameters
        return float(loss), gradient

    identity, bounds = np.zeros(2), [(-5, 5), (-_MAX_LOGIT, _MAX_LOGIT)]
    best = scipy.optimize.minimize(
        loss_and_gradient, identity, jac=True, method="L-BFGS-B", bounds=bounds
    )
    deviance_gain = 2 * (loss_and_gradient(identity)[0] - best.fun)
    if deviance_gain <= _CHANCE_DEVIANCE:
        return Scaling()
    log_slope, offset = best.x * (1 - _CHANCE_DEVIANCE / deviance_gain)  # James and Stein's
    return Scaling(slope=float(np.exp(log_slope)), offset=float(offset))


def measure_calibration(
    truth: NDArray[np.bool_], risk: Floats, patient: NDArray[np.int64]
) -> Calibration:
    """Return the calibration error, the Brier score and the reliability curve.

    Args:
        truth: (rows,) whether each row is positive.
        risk: (rows,) or (repeats, rows). Repeats are pooled.
        patient: (rows,) codes that count from 0.
    """
    risk = np.atleast_2d(risk)
    repeats, patients = len(risk), int(patient.max()) + 1
    cells = (patient * _BINS + np.minimum(risk * _BINS, _BINS - 1).astype(int)).ravel()

    def sum_by_patient_and_bin(values: ArrayLike) -> Floats:
        weights = np.broadcast_to(values, risk.shape).ravel()
        return np.bincount(cells, weights, patients * _BINS).astype(float).reshape(patients, _BINS)

    counts = sum_by_patient_and_bin(1)
    positives, risk_sums = sum_by_patient_and_bin(truth), sum_by_patient_and_bin(risk)
    bins = []
    for index in range(_BINS):
        # A repeat is no new row, so it must not narrow the interval.
        if observed := clustered_rate(positives[:, index] / repeats, counts[:, index] / repeats):
            count = counts[:, index].sum()
            mean_risk = risk_sums[:, index].sum() / count
            bins.append(RiskBin(risk=mean_risk, observed=observed, count=count))
    error, error_ci = _calibration_error(positives - risk_sums, counts.sum(axis=1))
    brier = float(np.mean((risk - truth) ** 2))
    return Calibration(error=error, error_ci=error_ci, brier=brier, bins=bins)


def _calibration_error(excess_positives: Floats, row_counts: Floats) -> tuple[float, Interval]:
    """Return the expected calibration error and its interval.

    Noise adds to every absolute gap, so a percentile interval would never reach a true error of
    zero. By the triangle inequality the estimate is too high by at most the noise's absolute sum,
    which gives the lower bound. It is too low by at most the noise along the gaps' signs.

    Args:
        excess_positives: (patients, bins) the positives beyond those that the risks predict.
        row_counts: (patients,).
    """
    gaps = excess_positives.sum(axis=0) / row_counts.sum()
    error = float(np.abs(gaps).sum())
    counts = draw_patient_counts(np.random.default_rng(0), _REPLICATES, len(row_counts))
    noise = counts @ excess_positives / (counts @ row_counts)[:, None] - gaps
    overestimate = float(np.quantile(np.abs(noise).sum(axis=1), 0.975))
    underestimate = float(np.quantile(noise @ np.sign(gaps), 0.975))
    return error, (max(error - overestimate, 0), min(error + max(underestimate, 0), 1))
