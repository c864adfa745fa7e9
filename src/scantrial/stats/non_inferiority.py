"""The test of a difference of AUROCs against a margin, and the patients that it needs.

An area's error shrinks as the area nears 1. So a sample that flatters an arm also understates its
error, and DeLong's test claims non-inferiority too often. This is a score-type test: it takes the
error that the arm would have if it did lie at the margin.
"""

import math
from dataclasses import dataclass, replace

import scipy  # which loads each of its parts on first use
from scipy import special

from scantrial.stats.estimate import Estimate
from scantrial.stats.roc import RocArea, unpaired_difference
from scantrial.stats.verdicts import ALPHA

POWER = 0.8
_GROWTH = 0.75  # a binormal area's error goes roughly as (A (1 - A)) to this power
_FAR_FROM_ONE, _MANY_ERRORS = 0.75, 10


@dataclass(frozen=True)
class MarginTest:
    """An arm against the reference on one target.

    Attributes:
        difference: the arm's area less the reference's, with DeLong's error.
        at_margin: the same value, with the error that it would have under the null hypothesis.
    """

    difference: Estimate
    at_margin: Estimate
    margin: float

    @property
    def p(self) -> float:
        """One-sided p-value for the claim that the loss is less than the margin."""
        return self.at_margin.p_above(-self.margin)

    def growth(self, at_most: float = math.inf) -> float:
        """How many times these patients (and repeats) give this test 80% power on its own.

        The true difference is taken to be as seen, but no better than `at_most`.
        """
        null = self.at_margin
        room = min(null.value, at_most) + self.margin
        if room <= 0:
            return math.inf
        if null.no_spread:
            return math.log(ALPHA) / math.log1p(-min(room, 0.5)) / null.patients

        def needed(growth: float) -> float:
            critical = special.stdtrit(max(null.df * growth, 1) if growth else 1, 1 - ALPHA)
            reach = critical * null.se + special.ndtri(POWER) * self.difference.se
            return float(reach / room) ** 2

        # Student's quantile falls as the trial grows, so the answer is a fixed point.
        return float(scipy.optimize.brentq(lambda g: needed(g) - g, 0, 2 * needed(0)))


def margin_test(arm: RocArea, reference: RocArea, margin: float, paired: bool = True) -> MarginTest:
    """Test `arm` against `reference`, measured on the same rows or else on other patients."""

    def less_reference(area: RocArea) -> Estimate:
        return (area - reference).estimate() if paired else unpaired_difference(area, reference)

    seen, own, base = less_reference(arm), arm.estimate(), reference.estimate()
    null, best = base.value - margin, max(own.value, base.value)
    # Independent cases with many errors in both arms: DeLong's approximation holds as it is.
    normal = (
        not (arm.clustered or reference.clustered)
        and best < _FAR_FROM_ONE
        and seen.patients * (1 - best) >= _MANY_ERRORS
    )
    if normal or seen.no_spread or own.value <= null:
        return MarginTest(seen, seen, margin)
    if own.no_spread:  # a perfect arm has no errors to scale, so it borrows the reference's
        se = math.hypot(seen.se, base.se * _error_ratio(null, base.value))
    else:
        ratio = _error_ratio(null, own.value)
        se = less_reference(
            replace(
                arm,
                from_positives=ratio * arm.from_positives,
                from_negatives=ratio * arm.from_negatives,
            )
        ).se
    at_margin = replace(seen, se=max(se, seen.se), df=min(seen.df, seen.patients - 1))
    return MarginTest(seen, at_margin, margin)


def _error_ratio(area: float, seen: float) -> float:
    """How many times the error at `seen` the error at `area` is, on the same patients."""
    new, old = (max(a, 0.5) * (1 - max(a, 0.5)) for a in (area, seen))
    return float((new / old) ** _GROWTH) if old else 1.0
