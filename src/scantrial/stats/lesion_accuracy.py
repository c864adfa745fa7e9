"""The figures that describe an arm lesion by lesion, as `results.json` holds them."""

import math
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel
from scipy import special

from scantrial.stats.estimate import Interval
from scantrial.stats.froc import ANY_SIZE, FROC_RATES, Froc, Ratio, SizeRange, average
from scantrial.stats.operating_point import clustered_rate

SIZES: dict[str, SizeRange] = {
    "under 5 mm": (0, 5),
    "5 to 10 mm": (5, 10),
    "10 to 20 mm": (10, 20),
    "20 mm or more": (20, math.inf),
}


class FrocPoint(BaseModel):
    """The fraction of lesions found at so many false positives, of any size, for each scan."""

    false_positives_per_scan: float
    sensitivity: float
    sensitivity_ci: Interval


class LesionAccuracy(BaseModel):
    """How well an arm finds the lesions of some size. Without any, there is no sensitivity.

    Attributes:
        count, patients: how many such lesions there are, and how many patients have one.
        sensitivity, false_positives_per_scan: of the marks with a probability of 0.5 or more.
        froc_score: the mean of the sensitivities in `froc`.
    """

    count: int
    patients: int
    sensitivity: float | None = None
    sensitivity_ci: Interval | None = None
    false_positives_per_scan: float
    false_positives_per_scan_ci: Interval
    froc: list[FrocPoint] = []
    froc_score: float | None = None
    froc_score_ci: Interval | None = None


class EndpointValue(BaseModel):
    """The figure that verdicts rest on. Its `difference` is the arm's less the reference's."""

    name: str
    value: float
    ci: Interval
    difference: float | None = None
    difference_ci: Interval | None = None
    lower_is_better: bool = False

    @property
    def title(self) -> str:
        """Its name at the start of a label."""
        return self.name[0].upper() + self.name[1:]


class LesionOutcome(LesionAccuracy):
    """An arm's accuracy for all lesions, and for each size.

    Attributes:
        endpoint: if the study's endpoint is one of these figures.
    """

    scans: int
    by_size: dict[str, LesionAccuracy]
    endpoint: EndpointValue | None = None


def describe_lesions(repeats: Sequence[Froc]) -> LesionOutcome:
    """Return one arm's figures on one target, averaged over its repeats."""
    return LesionOutcome(
        **dict(_measure(repeats, ANY_SIZE)),
        scans=round(repeats[0].false_positives().denominators.sum()),
        by_size={name: _measure(repeats, size) for name, size in SIZES.items()},
    )


def sensitivity_interval(sensitivity: Ratio) -> Interval:
    """Resamples cannot show a miss that never occurred, so it spans Wilson's interval too."""
    rate = clustered_rate(sensitivity.numerators, sensitivity.denominators)
    assert rate is not None
    return _span_resamples(sensitivity, rate.ci)


def false_positives_interval(false_positives: Ratio) -> Interval:
    """Resamples understate the doubt about a few events, so it spans Poisson's interval too."""
    count, scans = false_positives.numerators.sum(), false_positives.denominators.sum()
    low = special.gammaincinv(count, 0.025) if count else 0
    return _span_resamples(
        false_positives, (low / scans, special.gammaincinv(count + 1, 0.975) / scans)
    )


def _span_resamples(ratio: Ratio, narrowest: Interval) -> Interval:
    low, high = np.nanquantile(ratio.values[1:], [0.025, 0.975])
    return float(min(low, narrowest[0])), float(max(high, narrowest[1]))


def _measure(repeats: Sequence[Froc], size: SizeRange) -> LesionAccuracy:
    sensitivity = average([froc.sensitivity(None, size) for froc in repeats])
    false_positives = average([froc.false_positives(size) for froc in repeats])
    accuracy = LesionAccuracy(
        count=round(sensitivity.denominators.sum()),
        patients=int(np.count_nonzero(sensitivity.denominators)),
        false_positives_per_scan=false_positives.values[0],
        false_positives_per_scan_ci=false_positives_interval(false_positives),
    )
    if not accuracy.count:
        return accuracy
    curve = [average([froc.sensitivity(rate, size) for froc in repeats]) for rate in FROC_RATES]
    accuracy.sensitivity = float(sensitivity.values[0])
    accuracy.sensitivity_ci = sensitivity_interval(sensitivity)
    accuracy.froc = [
        FrocPoint(
            false_positives_per_scan=rate,
            sensitivity=point.values[0],
            sensitivity_ci=sensitivity_interval(point),
        )
        for rate, point in zip(FROC_RATES, curve, strict=True)
    ]
    accuracy.froc_score = float(average(curve).values[0])
    accuracy.froc_score_ci = sensitivity_interval(average(curve))
    return accuracy
