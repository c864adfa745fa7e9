"""The channelised Hotelling observer: the best linear detector within a few smooth channels.

With channel outputs v, its template is w = S^-1 (mean v with the signal - mean v without), where S
is the mean of the two covariances. Its detectability is d'^2 = w . (difference of the means).
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel
from scipy import special

from scantrial.stats.bootstrap import bootstrap
from scantrial.stats.estimate import Interval

Floats = NDArray[np.float64]


def laguerre_gauss(radius_mm: Floats, width_mm: float, count: int) -> Floats:
    """Return (count, ...): sqrt(2) / a exp(-pi r^2 / a^2) L_j(2 pi r^2 / a^2), for a width a.

    Over the plane, these channels are orthonormal.
    """
    x = 2 * np.pi * (radius_mm / width_mm) ** 2
    polynomials = np.stack([special.eval_laguerre(order, x) for order in range(count)])
    return np.sqrt(2) / width_mm * np.exp(-x / 2) * polynomials


def channel_reach_mm(width_mm: float, count: int) -> float:
    """Return the radius beyond which every channel is next to zero."""
    return width_mm * (np.sqrt(2 * count / np.pi) + 0.7)


class Template(NamedTuple):
    """For channel outputs v, `v @ weights + bias` is the log likelihood ratio of a signal."""

    weights: Floats
    bias: float


def fit_template(present: Floats, absent: Floats) -> Template:
    """Return the Hotelling template of outputs (sites, channels) with and without the signal."""
    covariance = np.atleast_2d(np.cov(present.T) + np.cov(absent.T)) / 2
    mean_present, mean_absent = present.mean(axis=0), absent.mean(axis=0)
    # A coarse protocol may leave the finest channels with nothing of their own.
    weights = np.linalg.pinv(covariance, 1e-10, hermitian=True) @ (mean_present - mean_absent)
    return Template(weights, float(-weights @ (mean_present + mean_absent) / 2))


class Detectability(BaseModel):
    """How far an observer's scores at lesions lie from those at lesion-free sites, in their SD.

    Attributes:
        d_prime_ci: the 95% interval, from resampling patients.
    """

    d_prime: float
    d_prime_ci: Interval
    lesions: int
    lesion_free_sites: int


def d_prime(truth: NDArray[np.bool_], score: Floats) -> float:
    """Return (mean with - mean without) / sqrt(mean of the two variances), or NaN if undefined."""
    present, absent = score[truth], score[~truth]
    if min(len(present), len(absent)) < 2:
        return np.nan
    variance = (present.var(ddof=1) + absent.var(ddof=1)) / 2
    return float((present.mean() - absent.mean()) / np.sqrt(variance)) if variance else np.nan


def measure_detectability(
    truth: ArrayLike, score: ArrayLike, patient: ArrayLike
) -> Detectability | None:
    """Return the d' of test sites, each argument (sites,), or None if they are too few."""
    is_lesion, scores = np.asarray(truth, bool), np.asarray(score, float)
    if np.isnan(d_prime(is_lesion, scores)):
        return None
    result = bootstrap(d_prime, is_lesion, scores, patient=patient)
    return Detectability(
        d_prime=result.value,
        d_prime_ci=result.ci,
        lesions=int(is_lesion.sum()),
        lesion_free_sites=int((~is_lesion).sum()),
    )
