"""A lesion-level figure as a study's endpoint, and the evidence that an arm matches it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import numpy as np
import pandas as pd
from pydantic import Field, model_validator

from scantrial.base.errors import InputError
from scantrial.base.settings import Settings, expand_kind
from scantrial.stats.accuracy import Outcome
from scantrial.stats.estimate import Estimate, add_variances
from scantrial.stats.evidence import Evidence, Hurdle, object_to_size, weigh_evidence
from scantrial.stats.fit_variation import variance_between_seeds
from scantrial.stats.froc import ANY_SIZE, Froc, Ratio, SizeRange, average, frocs_by_repeat
from scantrial.stats.lesion_accuracy import (
    EndpointValue,
    false_positives_interval,
    sensitivity_interval,
)
from scantrial.stats.lesion_matching import KIND, SCAN
from scantrial.stats.non_inferiority import MarginTest
from scantrial.stats.patient_means import PairedMeans

_SENSITIVITY_SD, _FALSE_POSITIVES_SD = 0.01, 0.05  # assumed between fits
_CORRELATION_WITHIN_PATIENT = 0.25  # assumed of errors that were not seen
_FAILURE_FALSE_POSITIVES = 4.0  # So many more in one scan are an outright failure.
# At a fixed threshold, sensitivity can be bought with false positives, and the reverse.
_MAX_EXTRA_FALSE_POSITIVES, _MAX_LOST_SENSITIVITY = 0.5, 0.1

Diameter = Annotated[float, Field(ge=0)]


class LesionEndpoint(Settings):
    """The lesion-level figure that decides the verdicts, in place of the slices' AUROC.

    Attributes:
        kind: the share of lesions found, the false positives in each scan, or the FROC score.
        false_positives: the number in each scan at which the sensitivity is read off the FROC
            curve. Without it, the threshold is a probability of 0.5.
        diameter_mm: only lesions from the first size up to the second count.
        margin: the loss that would not matter, in the figure's own units. By default it is the
            study's.
    """

    kind: Literal["lesion-sensitivity", "false-positives", "froc"]
    false_positives: float | None = Field(None, gt=0, le=50)
    diameter_mm: tuple[Diameter, Diameter] | None = None
    margin: float | None = Field(None, gt=0)

    @model_validator(mode="before")
    @classmethod
    def _from_kind(cls, value: Any) -> Any:
        return expand_kind(value)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.false_positives and self.kind != "lesion-sensitivity":
            raise ValueError('false_positives belongs to the kind "lesion-sensitivity".')
        if self.size[0] >= self.size[1]:
            raise ValueError("diameter_mm: give the smaller size first, as in [3, 10].")
        if self.is_sensitivity and (self.margin or 0) >= 0.5:
            raise ValueError("margin: give the fraction of lesions that may be lost, such as 0.05.")
        return self

    @property
    def is_sensitivity(self) -> bool:
        """Whether it is a fraction of the lesions. Otherwise lower values are better."""
        return self.kind != "false-positives"

    @property
    def size(self) -> SizeRange:
        return self.diameter_mm or ANY_SIZE

    @property
    def name(self) -> str:
        name = {
            "lesion-sensitivity": "lesion sensitivity",
            "false-positives": "false positives per scan",
            "froc": "FROC score",
        }[self.kind]
        if rate := self.false_positives:
            name += f" at {rate:g} false positive{'' if rate == 1 else 's'} per scan"
        return f"{name}, {self.size[0]:g} to {self.size[1]:g} mm" if self.diameter_mm else name

    def measure(self, froc: Froc) -> Ratio:
        if self.kind == "lesion-sensitivity":
            return froc.sensitivity(self.false_positives, self.size)
        return froc.score(self.size) if self.kind == "froc" else froc.false_positives(self.size)


class EndpointReadings:
    """One arm's endpoint on one target.

    Args:
        rows: that arm's and target's of `lesions.csv`.
    """

    def __init__(self, rows: pd.DataFrame, endpoint: LesionEndpoint) -> None:
        self.endpoint, self.frocs = endpoint, frocs_by_repeat(rows)
        self.repeats = [endpoint.measure(froc) for froc in self.frocs]
        self.mean = average(self.repeats)
        self.is_counted = self.mean.denominators > 0  # (patients,)
        scans = rows[rows[KIND] == SCAN]
        self.scans = scans[self.is_counted[pd.factorize(scans["patient"], sort=True)[0]]]

    def describe(self, reference: "EndpointReadings | None" = None) -> EndpointValue:
        interval = (
            sensitivity_interval if self.endpoint.is_sensitivity else false_positives_interval
        )
        value = EndpointValue(
            name=self.endpoint.name,
            value=self.mean.values[0],
            ci=interval(self.mean),
            lower_is_better=not self.endpoint.is_sensitivity,
        )
        if reference:
            difference = _subtract(self, reference)
            limit = 1 if self.endpoint.is_sensitivity else math.inf
            value.difference = difference.value
            value.difference_ci = difference.interval(-limit, limit)
        return value


def compare_endpoint(
    rows: Mapping[str, pd.DataFrame],
    outcomes: Mapping[str, Outcome],
    reference: str,
    endpoint: LesionEndpoint,
) -> dict[str, Evidence]:
    """Add the endpoint to each arm's outcome on one target, and return the other arms' evidence.

    Args:
        rows: by arm, the target's rows of `lesions.csv`.
        endpoint: with its margin.
    """
    assert endpoint.margin is not None
    if unpaired := [arm for arm in outcomes if not _has_scans_of(rows, arm, reference)]:
        raise InputError(
            f"The lesions of '{unpaired[0]}' are missing, or are not of the reference's scans and "
            "repeats. A lesion-level endpoint needs a lesion map of each scan from every arm."
        )
    readings = {arm: EndpointReadings(rows[arm], endpoint) for arm in outcomes}
    baseline, evidence = readings[reference], {}
    objection = outcomes[reference].reason = _object_to_reference(baseline, endpoint.margin)
    is_estimable = baseline.is_counted.sum() > 1
    for arm, outcome in outcomes.items():
        if outcome.lesions and is_estimable:
            outcome.lesions.endpoint = readings[arm].describe(
                None if arm == reference else baseline
            )
        if arm != reference:
            evidence[arm] = (
                weigh_lesions(readings[arm], baseline, endpoint.margin, objection)
                if is_estimable
                else Evidence([Hurdle(1, objection or "")], 1, objection)
            )
    return evidence


def _has_scans_of(rows: Mapping[str, pd.DataFrame], arm: str, reference: str) -> bool:
    if not {arm, reference} <= rows.keys():
        return False
    first, second = (
        sorted(table.loc[table[KIND] == SCAN, ["patient", "scan", "repeat"]].itertuples(False))
        for table in (rows[arm], rows[reference])
    )
    return first == second


def _object_to_reference(reference: EndpointReadings, margin: float) -> str | None:
    """Return why matching this reference would prove nothing, or None if it would."""
    endpoint = reference.endpoint
    size = endpoint.size if endpoint.is_sensitivity else ANY_SIZE
    found = average([froc.sensitivity(None, size) for froc in reference.frocs])
    if too_few := object_to_size(
        int(np.count_nonzero(found.denominators)), "patients have such lesions"
    ):
        return too_few
    floor = margin if endpoint.is_sensitivity else _MAX_LOST_SENSITIVITY
    found = reference.mean if endpoint.is_sensitivity else found
    if sensitivity_interval(found)[0] <= floor:
        return (
            f"The reference found only {found.values[0]:.0%} of the lesions, so matching it proves "
            "nothing."
        )
    return None


def weigh_lesions(
    arm: EndpointReadings, reference: EndpointReadings, margin: float, objection: str | None
) -> Evidence:
    """Return the evidence for an arm on the reference's scans.

    To fail outright on a patient is to find none of their lesions, or to add four false positives.
    """
    is_sensitivity = arm.endpoint.is_sensitivity
    sign = 1 if is_sensitivity else -1
    difference = _subtract(arm, reference)
    gain = replace(difference, value=sign * difference.value)
    # An arm that looks better than the margin has erred less often than it would at the margin, and
    # so understates its error. The missing errors are added, and tend to share a patient.
    sizes = arm.mean.denominators[arm.is_counted]
    design_effect = 1 + _CORRELATION_WITHIN_PATIENT * (np.square(sizes).sum() / sizes.sum() - 1)
    lacking = min(max(margin + gain.value, 0), margin) * design_effect / sizes.sum()
    at_margin = replace(gain, se=math.sqrt(gain.se**2 + lacking))
    by_patient = [
        sign * (ratio.numerators - baseline.numerators)[arm.is_counted] / sizes.mean()
        for ratio, baseline in zip(arm.repeats, reference.repeats, strict=True)
    ]
    sd_between_fits = _SENSITIVITY_SD if is_sensitivity else _FALSE_POSITIVES_SD
    paired = PairedMeans.from_rows(
        np.column_stack(by_patient), arm.scans, reference.scans, sd_between_fits
    )
    # A patient with one lesion can fail outright too, though that hardly moves the pooled figure.
    equally = replace(paired.by_patient, losses=paired.by_patient.losses * sizes.mean() / sizes)
    return weigh_evidence(
        MarginTest(gain, at_margin, margin),
        paired.fits,
        [paired.by_patient, equally],
        patients=len(arm.is_counted),
        failure_loss=reference.mean.values[0] if is_sensitivity else _FAILURE_FALSE_POSITIVES,
        objection=objection or _object_to_trade(arm, reference),
    )


def _subtract(arm: EndpointReadings, reference: EndpointReadings) -> Estimate:
    """Both arms have the same resamples of patients, each with thresholds of its own."""
    by_repeat = np.array(
        [a.values - b.values for a, b in zip(arm.repeats, reference.repeats, strict=True)]
    )
    values, patients = by_repeat.mean(axis=0), int(arm.is_counted.sum())
    df = max(patients - 1, 1)
    se, combined_df = add_variances(
        (float(np.nanvar(values[1:])) * patients / df, df),
        (variance_between_seeds(by_repeat[:, 0]), max(len(by_repeat) - 1, 1)),
    )
    return Estimate(float(values[0]), se, patients, min(combined_df, df))


def _object_to_trade(arm: EndpointReadings, reference: EndpointReadings) -> str | None:
    def excess(measure: Callable[[Froc], Ratio]) -> float:
        arms, references = (average(list(map(measure, side.frocs))) for side in (arm, reference))
        return float(arms.values[0] - references.values[0])

    endpoint = arm.endpoint
    if endpoint.kind == "false-positives":
        if (lost := -excess(Froc.sensitivity)) > _MAX_LOST_SENSITIVITY:
            return f"It finds {lost:.0%} fewer of the lesions, which lowers its false positives."
        return None
    has_fixed_threshold = endpoint.kind == "lesion-sensitivity" and not endpoint.false_positives
    if has_fixed_threshold and (extra := excess(Froc.false_positives)) > _MAX_EXTRA_FALSE_POSITIVES:
        return (
            f"It makes {extra:.1f} more false positives per scan, which raises its sensitivity. "
            "Give the endpoint a rate of false_positives at which to compare."
        )
    return None
