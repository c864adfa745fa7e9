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
_ERROR_EXPONENT = 0.75  # a binormal area's error goes roughly as (A (1 - A)) to this power
_MAX_NORMAL_AUC, _MIN_NORMAL_ERRORS = 0.75, 10


@dataclass(frozen=True)
class MarginTest:
    """An arm against the reference on one target.

    Attributes:
        difference: the arm's figure less the reference's, where higher is better.
        at_margin: the same value, with the error that it would have under the null hypothesis.
        margin: the loss that would not matter.
    """

    difference: Estimate
    at_margin: Estimate
    margin: float

    @property
    def p(self) -> float:
        """One-sided p-value for the claim that the loss is less than the margin."""
        return self.at_margin.p_above(-self.margin)

    def growth(self, at_most: float = math.inf) -> float:
        """Return how many times these patients (and repeats) give this test 80% power on its own.

        The true difference is taken to be as seen, but no better than `at_most`.
        """
        null = self.at_margin
        room = min(null.value, at_most) + self.margin
        if room <= 0:
            return math.inf
        if null.no_spread:
            return math.log(ALPHA) / math.log1p(-min(room, 0.5)) / null.patients

        def required_growth(growth: float) -> float:
            critical = special.stdtrit(max(null.df * growth, 1) if growth else 1, 1 - ALPHA)
            reach = critical * null.se + special.ndtri(POWER) * self.difference.se
            return float(reach / room) ** 2

        # Student's quantile falls as the trial grows, so the answer is a fixed point.
        return float(
            scipy.optimize.brentq(lambda g: required_growth(g) - g, 0, 2 * required_growth(0))
        )


def subtract_areas(arm: RocArea, reference: RocArea, paired: bool) -> Estimate:
    """Return the arm's area less the reference's, on the same rows or else on other patients."""
    return (arm - reference).estimate() if paired else unpaired_difference(arm, reference)


def margin_test(arm: RocArea, reference: RocArea, margin: float, paired: bool = True) -> MarginTest:
    """Test an arm's area against the reference's.

    Args:
        arm: the arm's area.
        reference: the reference's area.
        margin: the loss of AUROC that would not matter.
        paired: whether both were measured on the same rows, and not on different patients.
    """
    difference = subtract_areas(arm, reference, paired)
    auc, reference_auc = arm.estimate(), reference.estimate()
    null_auc, best_auc = reference_auc.value - margin, max(auc.value, reference_auc.value)
    # Independent cases with many errors in both arms: DeLong's approximation holds as it is.
    is_normal = (
        not (arm.is_clustered or reference.is_clustered)
        and best_auc < _MAX_NORMAL_AUC
        and difference.patients * (1 - best_auc) >= _MIN_NORMAL_ERRORS
    )
    if is_normal or difference.no_spread or auc.value <= null_auc:
        return MarginTest(difference, difference, margin)
    if auc.no_spread:  # a perfect arm has no errors to scale, so it borrows the reference's
        borrowed_se = reference_auc.se * error_ratio(null_auc, reference_auc.value)
        se = math.hypot(difference.se, borrowed_se)
    else:
        ratio = error_ratio(null_auc, auc.value)
        arm_at_margin = replace(
            arm,
            from_positives=ratio * arm.from_positives,
            from_negatives=ratio * arm.from_negatives,
        )
        se = subtract_areas(arm_at_margin, reference, paired).se
    df = min(difference.df, difference.patients - 1)
    return MarginTest(difference, replace(difference, se=max(se, difference.se), df=df), margin)


def error_ratio(auc: float, known_auc: float) -> float:
    """Return how many times larger an error is at `auc` than at `known_auc`."""
    spread, known_spread = (max(a, 0.5) * (1 - max(a, 0.5)) for a in (auc, known_auc))
    return float((spread / known_spread) ** _ERROR_EXPONENT) if known_spread else 1.0
