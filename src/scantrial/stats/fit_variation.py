"""The luck of training: how much a difference between arms would change if both were refitted."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from scantrial.stats.estimate import Estimate, add_variances

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class FitVariation:
    """Three views of the variance of a difference between two arms.

    Attributes:
        assumed: the least that training adds, given how many fits each arm averages over.
        between_seeds: what the repeats show. The difference's own error already includes it.
        between_folds: what the folds show, which includes the choice of patients.
        folds: how many folds that last figure comes from.
    """

    assumed: float = 0
    between_seeds: float = 0
    between_folds: float = 0
    folds: int = 1

    def widen(self, difference: Estimate) -> Estimate:
        """Return the difference with the variance between fits in its error.

        A few fits can agree by chance, so they may raise the assumed variance but never lower it.
        """
        parts = [
            (difference.se**2, difference.df),
            (max(self.assumed - self.between_seeds, 0), math.inf),
        ]
        unexplained = self.between_folds - sum(variance for variance, _ in parts)
        if self.folds > 1 and unexplained > 0:
            parts.append((unexplained, self.folds - 1))
        se, df = add_variances(*parts)
        return replace(difference, se=se, df=df)


def variance_of_mean_fit(sd_between_fits: float, fits: int) -> float:
    """Return the variance that training adds to an arm's mean over this many fits."""
    return sd_between_fits**2 / fits if fits else 0.0


def variance_between_seeds(by_repeat: Floats) -> float:
    """Return the variance of the mean of (repeats,) values, or 0 if there is only one."""
    return float(by_repeat.var(ddof=1)) / len(by_repeat) if len(by_repeat) > 1 else 0.0


def variance_between_folds(residuals: Floats, fold: NDArray[np.int64]) -> float:
    """Return an estimate's variance with the fold as the unit, or 0 if there is only one.

    Args:
        residuals: (patients,) each patient's contribution to the estimate's error. They sum to 0.
        fold: (patients,) the fold that tested each patient.
    """
    by_fold = np.bincount(np.unique(fold, return_inverse=True)[1], residuals)
    folds = len(by_fold)
    return float(by_fold @ by_fold) * folds / (folds - 1) if folds > 1 else 0.0
