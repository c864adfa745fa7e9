"""How sensitivity depends on a lesion's size and brightness."""

import math
import warnings
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from scipy import special

from scantrial.stats.estimate import Z95, Interval

RELIABLE_SENSITIVITY = 0.8
_MIN_PATIENTS, _MIN_HITS_AND_MISSES = 5, 3
_MAX_COEFFICIENT = 20  # A larger one means that hits and misses are perfectly separated.

Floats = NDArray[np.float64]


class Effect(BaseModel):
    """An odds ratio of detection, and its Wald test."""

    odds_ratio: float
    odds_ratio_ci: Interval
    z: float
    p_value: float


class Detection(BaseModel):
    """Logistic regression over positive slices, with errors clustered by patient.

    Attributes:
        size: the effect of twice the area.
        intensity: the effect of a tenth more brightness, relative to tissue.
        smallest_mm: the diameter from which on the lower 95% bound of sensitivity is at least 80%,
            by size alone. It is None if no size that was seen reaches that.
    """

    size: Effect
    intensity: Effect | None
    smallest_mm: float | None


class _LogisticFit(NamedTuple):
    """The intercept comes first, and then a coefficient for each predictor."""

    coefficients: Floats
    covariance: Floats

    def effect(self, index: int) -> Effect:
        log_ratio, se = float(self.coefficients[index]), math.sqrt(self.covariance[index, index])
        low, high = np.exp(np.clip([log_ratio - Z95 * se, log_ratio + Z95 * se], -50, 50))
        z = log_ratio / se
        p_value = 2 * float(special.ndtr(-abs(z)))
        return Effect(
            odds_ratio=math.exp(log_ratio), odds_ratio_ci=(low, high), z=z, p_value=p_value
        )


def diameter_mm(area_mm2: Floats) -> Floats:
    """Return the diameter of the circle with this area."""
    return 2 * np.sqrt(area_mm2 / math.pi)


def fit_detection(
    hits: Floats, area_mm2: Floats, intensity: Floats | None, patient: NDArray[np.int64]
) -> Detection | None:
    """Regress the detection of positive slices on their lesions, or return None if data are few.

    Args:
        hits: (slices,) the fraction of repeats that called each slice positive.
        area_mm2: (slices,) of its largest lesion. Slices without one are left out.
        intensity: (slices,) of its lesions, relative to tissue.
        patient: (slices,) whose each slice is.
    """
    has_area = area_mm2 > 0
    log_area, hits, patient = np.log2(area_mm2[has_area]), hits[has_area], patient[has_area]
    if len(set(patient)) < _MIN_PATIENTS:
        return None
    if min(hits.sum(), (1 - hits).sum()) < _MIN_HITS_AND_MISSES:
        return None
    by_size = _fit_logistic(hits, [log_area], patient)
    if by_size is None:
        return None
    by_both = None
    if intensity is not None and np.isfinite(intensity[has_area]).all():
        by_both = _fit_logistic(hits, [log_area, 10 * intensity[has_area]], patient)
    return Detection(
        size=(by_both or by_size).effect(1),
        intensity=by_both.effect(2) if by_both else None,
        smallest_mm=_find_smallest_reliable_mm(by_size, log_area),
    )


def _fit_logistic(
    hits: Floats, predictors: list[Floats], patient: NDArray[np.int64]
) -> _LogisticFit | None:
    """Return the fit, or None if hits and misses are separated or a predictor is constant."""
    from statsmodels.genmod.families import Binomial
    from statsmodels.genmod.generalized_linear_model import GLM

    design = np.column_stack([np.ones_like(hits), *predictors])
    if np.linalg.matrix_rank(design, rtol=1e-6) < design.shape[1]:
        return None
    with warnings.catch_warnings(action="ignore"):
        fit = GLM(hits, design, Binomial()).fit(cov_type="cluster", cov_kwds={"groups": patient})
    is_bounded = np.abs(fit.params[1:]).max() < _MAX_COEFFICIENT
    has_errors = np.isfinite(fit.bse).all() and fit.bse.all()
    if not (fit.converged and is_bounded and has_errors):
        return None
    return _LogisticFit(fit.params, fit.cov_params())


def _find_smallest_reliable_mm(by_size: _LogisticFit, log_area: Floats) -> float | None:
    grid = np.linspace(log_area.min(), log_area.max(), 400)
    design = np.column_stack([np.ones_like(grid), grid])
    se = np.sqrt(((design @ by_size.covariance) * design).sum(axis=1))
    is_reliable = special.expit(design @ by_size.coefficients - Z95 * se) >= RELIABLE_SENSITIVITY
    stays_reliable = np.logical_and.accumulate(is_reliable[::-1])[::-1]
    return float(diameter_mm(2 ** grid[stays_reliable])[0]) if stays_reliable.any() else None
