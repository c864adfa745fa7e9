"""The test that an arm does not fail outright on a few patients.

An arm that fails on one patient in thirty looks perfect in many small trials, and no standard
error can show the patients that were never drawn. So the failures are counted, and a binomial test
asks whether they could be common enough to use up the margin.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy  # which loads each of its parts on first use
from numpy.typing import NDArray
from scipy import special

from scantrial.stats.verdicts import ALPHA

# Jeffreys' binomial test adds half a failure to the count, and Clopper and Pearson's adds one.
# At a level of 2.5% the first makes up to 8% false claims, and the second costs much power.
_ADDED_FAILURES = 0.75
_MIN_FRACTION_OF_A_FAILURE = 0.6
_MAX_GROWTH = 1e4


@dataclass(frozen=True)
class FailureTest:
    """A count of outright failures, against the rate of them that the margin has room for.

    Attributes:
        failures: the arm's less the reference's. One that is partial counts as a fraction.
        tolerable_rate: the fraction of patients on whom failing would bring the loss to the margin.
    """

    failures: float
    patients: int
    tolerable_rate: float

    @classmethod
    def from_losses(cls, losses: NDArray[np.float64], failure_loss: float, margin: float) -> Self:
        """Count the failures among patients, each of whom has the same weight.

        Args:
            losses: (patients,) how much worse the arm did than the reference.
            failure_loss: what a patient on whom the arm fails outright would lose.
            margin: the mean loss that would not matter.
        """
        patients, failure_loss = len(losses), max(failure_loss, margin)
        outright = np.abs(losses) > _MIN_FRACTION_OF_A_FAILURE * failure_loss
        failures = float(np.clip(losses[outright].sum() / failure_loss, 0, patients))
        # Ordinary losses use up some of the margin. Their noise is the other tests' concern, so
        # only the part beyond one standard error counts here.
        ordinary = float(losses.mean()) - failures * failure_loss / patients
        se = float(np.where(outright, 0, losses).std(ddof=1)) / math.sqrt(patients)
        ordinary -= min(max(ordinary, -se), se)
        return cls(failures, patients, min(max((margin - ordinary) / failure_loss, 0), 1))

    def p(self, growth: float = 1) -> float:
        """Return the one-sided p-value, in a trial `growth` times as large with the same rates."""
        failed, spared = growth * self.failures, growth * (self.patients - self.failures)
        shape = failed + _ADDED_FAILURES, spared + 1 - _ADDED_FAILURES
        return float(special.betaincc(*shape, self.tolerable_rate))

    def growth(self) -> float:
        """Return how many times these patients would pass the test, if the rates stayed as seen."""
        if self.p(_MAX_GROWTH) >= ALPHA:
            return math.inf
        if self.p(0) <= ALPHA:
            return 0.0
        return float(scipy.optimize.brentq(lambda growth: self.p(growth) - ALPHA, 0, _MAX_GROWTH))
