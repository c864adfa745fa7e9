"""Each arm's figures within a subgroup of patients, such as one site's. They carry no verdict."""

from collections.abc import Collection

import pandas as pd
from pydantic import BaseModel

from scantrial.base.errors import InputError
from scantrial.stats.accuracy import Outcome
from scantrial.stats.comparison import AnyOutcome, Comparison, compare
from scantrial.stats.estimate import Interval
from scantrial.stats.lesion_accuracy import EndpointValue
from scantrial.stats.measures import MeasureOutcome
from scantrial.stats.operating_point import Rate
from scantrial.stats.predictions import FRONTIER, FRONTIER_STEP


class SubgroupOutcome(BaseModel):
    """One arm on one target. Only a binary target has a sensitivity and a specificity."""

    endpoint: EndpointValue
    sensitivity: Rate | None = None
    specificity: Rate | None = None


class Subgroup(BaseModel):
    """The test patients who share one value of a column.

    Attributes:
        outcomes: by target and arm. A target is left out if the patients are too few for an
            interval, or lack one of its classes.
    """

    patients: int
    outcomes: dict[str, dict[str, SubgroupOutcome]]


def describe_subgroup(
    patients: Collection[str],
    predictions: pd.DataFrame,
    lesions: pd.DataFrame | None,
    whole: Comparison,
) -> Subgroup:
    """Return the figures of these patients, estimated as those of the `whole` trial were."""
    rows = predictions[predictions["patient"].isin(patients)]
    rows = rows.drop(columns=[FRONTIER, FRONTIER_STEP], errors="ignore")
    outcomes = {}
    for target, reference in whole.arms[whole.reference].items():
        target_lesions = None
        if isinstance(reference, Outcome) and lesions is not None and whole.endpoint:
            is_wanted = lesions["patient"].isin(patients) & (lesions["target"] == target)
            target_lesions = lesions[is_wanted] if target in whole.lesions else None
        try:
            part = compare(
                rows[rows["target"] == target],
                reference=whole.reference,
                margins={target: reference.margin} if isinstance(reference, MeasureOutcome) else {},
                lesions=target_lesions,
                endpoint=None if target_lesions is None else whole.endpoint,
            )
        except InputError:  # The whole table passed the same checks, so these patients are too few.
            continue
        outcomes[target] = {arm: _summarise(one) for arm, one in part.by_arm(target).items()}
    return Subgroup(patients=rows["patient"].nunique(), outcomes=outcomes)


def _summarise(outcome: AnyOutcome) -> SubgroupOutcome:
    if isinstance(outcome, Outcome):
        point = outcome.operating_point
        return SubgroupOutcome(
            endpoint=outcome.endpoint,
            sensitivity=point and point.sensitivity,
            specificity=point and point.specificity,
        )
    figure: tuple[str, float, Interval] = (
        outcome.figure
        if isinstance(outcome, MeasureOutcome)
        else ("PSNR", outcome.psnr, outcome.psnr_ci)
    )
    name, value, ci = figure
    differences = {"difference": outcome.difference, "difference_ci": outcome.difference_ci}
    return SubgroupOutcome(endpoint=EndpointValue(name=name, value=value, ci=ci, **differences))
