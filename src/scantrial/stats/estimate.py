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
    """A value that is normal, or Student's t with `df` degrees of freedom, about the truth.

    A sample that shows no spread (every patient read perfectly, say) has a standard error of zero,
    which would prove anything. It proves only that exceptions are rare enough to be missed among
    `patients`, so the exact binomial bound on that takes over.
    """

    value: float
    se: float
    patients: int
    df: float = math.inf

    def interval(self, lowest: float = -1, highest: float = 1) -> Interval:
        """The 95% interval, kept inside the possible range."""
        half = self.se * float(special.stdtrit(self.df, 0.975))
        if self.no_spread:
            half = 1 - 0.025 ** (1 / self.patients)
        return max(self.value - half, lowest), min(self.value + half, highest)

    def p_above(self, null: float) -> float:
        """One-sided p-value for the claim that the true value is above `null`."""
        return self._tail(self.value - null)

    def p_below(self, null: float) -> float:
        """One-sided p-value for the claim that the true value is below `null`."""
        return self._tail(null - self.value)

    def p_differs(self, null: float = 0) -> float:
        """Two-sided p-value."""
        return min(2 * self._tail(abs(self.value - null)), 1)

    @property
    def no_spread(self) -> bool:
        """Whether the exact bound takes over from the standard error."""
        return self.se < 1e-12

    def _tail(self, distance: float) -> float:
        if self.no_spread:
            return (1 - min(max(distance, 0), 1)) ** self.patients
        return float(special.stdtr(self.df, -distance / self.se))


def add_variances(*parts: tuple[float, float]) -> tuple[float, float]:
    """Standard error and Satterthwaite's degrees of freedom for independent (variance, df)."""
    total = sum(variance for variance, _ in parts)
    spread = sum(variance**2 / df for variance, df in parts)
    return math.sqrt(total), total**2 / spread if spread else math.inf


def patient_mean(table: ArrayLike) -> Estimate:
    """Of (patients, repeats): Student's t over patients, with the seeds' variance added."""
    values = np.asarray(table, float)
    parts = [
        (float(values.mean(axis=1 - axis).var(ddof=1)) / count, count - 1.0)
        for axis, count in enumerate(values.shape)
        if count > 1
    ]
    se, df = add_variances(*parts)
    # Identical values give no spread, and that is exact: it is no accident of a small sample.
    return Estimate(float(values.mean()), max(se, 1e-9), len(values), df)
