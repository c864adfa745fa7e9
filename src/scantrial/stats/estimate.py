"""An estimate with its standard error, and the intervals and tests that follow from those."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

Interval = tuple[float, float]
Z95 = float(special.ndtri(0.975))


@dataclass(frozen=True)
class Estimate:
    """A value whose error is normal, or Student's t with `df` degrees of freedom.

    A sample that shows no spread (every patient read perfectly, say) has a standard error of zero,
    which would prove anything. It proves only that exceptions are rare enough to be missed among
    `patients`, so the exact binomial bound on their rate takes over.
    """

    value: float
    se: float
    patients: int
    df: float = math.inf

    @property
    def no_spread(self) -> bool:
        """Whether the exact bound takes over from the standard error."""
        return self.se < 1e-12

    def interval(self, lowest: float = -1, highest: float = 1) -> Interval:
        """Return the 95% interval, cut to the range of possible values."""
        if self.no_spread:
            half_width = 1 - 0.025 ** (1 / self.patients)
        else:
            half_width = self.se * float(special.stdtrit(self.df, 0.975))
        return max(self.value - half_width, lowest), min(self.value + half_width, highest)

    def p_above(self, null: float) -> float:
        """Return the one-sided p-value for the claim that the true value is above `null`."""
        return self._tail_probability(self.value - null)

    def p_below(self, null: float) -> float:
        """Return the one-sided p-value for the claim that the true value is below `null`."""
        return self._tail_probability(null - self.value)

    def p_differs(self, null: float = 0) -> float:
        """Return the two-sided p-value for the claim that the true value is not `null`."""
        return min(2 * self._tail_probability(abs(self.value - null)), 1)

    def _tail_probability(self, distance: float) -> float:
        if self.no_spread:
            return (1 - min(max(distance, 0), 1)) ** self.patients
        return float(special.stdtr(self.df, -distance / self.se))


def add_variances(*parts: tuple[float, float]) -> tuple[float, float]:
    """Return the standard error of a sum, and its degrees of freedom by Satterthwaite's formula.

    Args:
        parts: the variance and the degrees of freedom of each independent term.
    """
    total = sum(variance for variance, _ in parts)
    denominator = sum(variance**2 / df for variance, df in parts)
    return math.sqrt(total), total**2 / denominator if denominator else math.inf


def patient_mean(table: ArrayLike) -> Estimate:
    """Return the mean of (patients, repeats), with the variance of both in its error."""
    values = np.asarray(table, float)
    parts = [
        (float(means.var(ddof=1)) / len(means), len(means) - 1.0)
        for means in (values.mean(axis=1), values.mean(axis=0))
        if len(means) > 1
    ]
    se, df = add_variances(*parts)
    # Identical values give no spread, and that is exact: it is no accident of a small sample.
    return Estimate(float(values.mean()), max(se, 1e-9), len(values), df)
