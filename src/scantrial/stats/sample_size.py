"""How many patients a later study would need, for a two-sided test at 5%."""

import math

from scipy import special

from scantrial.base.errors import InputError
from scantrial.stats.estimate import Z95
from scantrial.stats.roc import RocArea


def growth_for_difference(first: RocArea, second: RocArea, power: float = 0.8) -> float:
    """Return how many times these patients would tell two areas apart (Obuchowski 1997).

    Args:
        first, second: from `scantrial.stats.roc.roc_area`, on the same rows.
        power: the probability of showing the difference, if it is as seen.
    """
    difference = (first - second).estimate()
    # Under the null hypothesis the second area varies as the first does.
    null_variance = difference.se**2 + first.estimate().se ** 2 - second.estimate().se ** 2
    if null_variance <= 0 or not difference.value:
        raise InputError(
            "The two areas are equal, or the second varies far more than the first, so the "
            "formula does not hold. Give the area that varies more as the first."
        )
    detectable = Z95 * math.sqrt(null_variance) + special.ndtri(power) * difference.se
    return (detectable / difference.value) ** 2


def cases_for_auc(auc: float, controls_per_case: float = 1, power: float = 0.8) -> float:
    """Return how many independent cases show that an AUROC is above chance (Obuchowski 2004).

    Args:
        auc: the true AUROC.
        controls_per_case: how many negative patients there are for each positive one.
        power: the probability of showing it.

    >>> math.ceil(cases_for_auc(0.8))
    13
    """
    null_sd, sd = _binormal_sd(0.5, controls_per_case), _binormal_sd(auc, controls_per_case)
    return ((Z95 * null_sd + special.ndtri(power) * sd) / (auc - 0.5)) ** 2


def power_for_auc(auc: float, cases: int, controls: int) -> float:
    """Return the probability that a study shows an AUROC above chance.

    Args:
        auc: the true AUROC.
        cases, controls: how many independent patients are positive, and how many negative.
    """
    null_sd, sd = _binormal_sd(0.5, controls / cases), _binormal_sd(auc, controls / cases)
    return float(special.ndtr((math.sqrt(cases) * (auc - 0.5) - Z95 * null_sd) / sd))


def _binormal_sd(auc: float, controls_per_case: float) -> float:
    """Return Obuchowski's approximation of an AUROC's SD, times the root of the count of cases."""
    a2 = (1.414 * special.ndtri(auc)) ** 2  # the squared distance between the two normal classes
    return math.sqrt(0.0099 * math.exp(-a2 / 2) * (5 * a2 + 8 + (a2 + 8) / controls_per_case))
