"""What several readers' ratings show about each arm: its figures, its evidence and a study size."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from scantrial.stats.accuracy import (
    Accuracy,
    Outcome,
    check_readings,
    select_small_lesions,
)
from scantrial.stats.binary_evidence import measure_floor, object_to_reference
from scantrial.stats.estimate import Estimate
from scantrial.stats.evidence import MIN_PATIENTS, Evidence, Hurdle, object_to_size
from scantrial.stats.floor import Floor
from scantrial.stats.non_inferiority import error_ratio
from scantrial.stats.obuchowski_rockette import ReaderFigures, ReaderSummary, StudySize
from scantrial.stats.operating_point import OperatingPoint, Rate
from scantrial.stats.reader_panel import Panel
from scantrial.stats.verdicts import Judgement

_PLANNED_READERS = (3, 4, 5, 6, 8, 10, 15, 20)


def compare_panels(
    panels: Mapping[str, Mapping[str, Panel]],
    reference: str,
    *,
    margin: float,
    small_lesion_mm2: float,
    floors: Mapping[str, float],
    has_slice_numbers: bool,
    source: object,
) -> tuple[dict[str, dict[str, Judgement]], dict[str, dict[str, Evidence]], dict[str, Floor]]:
    """Return the outcomes and the evidence by arm and target, and slice position's AUROC by target.

    The arguments are those of `compare`, with `source` as what error messages call the table.
    """
    _check_panels(panels, reference, source)
    outcomes: dict[str, dict[str, Judgement]] = {arm: {} for arm in panels}
    evidence: dict[str, dict[str, Evidence]] = {arm: {} for arm in panels}
    position_floors = {}
    for target, baseline in panels[reference].items():
        fullest = max(baseline.readings.values(), key=lambda readings: len(readings.truth))
        if floor := measure_floor(fullest, has_slice_numbers):
            position_floors[target] = floor
        floor_auc = max(floors.get(target, 0), floor.auc if floor else 0)
        standard = _describe_panel(baseline, None, margin, small_lesion_mm2)
        standard.reason = object_to_reference(fullest, standard, floor_auc, margin)
        outcomes[reference][target] = standard
        for arm in (arm for arm in panels if arm != reference and target in panels[arm]):
            pair = panels[arm][target], baseline
            outcomes[arm][target] = _describe_panel(*pair, margin, small_lesion_mm2)
            evidence[arm][target] = _weigh_panel(*pair, margin, standard.reason)
    return outcomes, evidence, position_floors


def _check_panels(
    panels: Mapping[str, Mapping[str, Panel]], reference: str, source: object
) -> None:
    """Refuse a reader whose ratings have no interval, or do not match theirs of the reference."""
    for arm, by_target in panels.items():
        for target, panel in by_target.items():
            baseline = panels[reference].get(target)
            for reader, readings in panel.readings.items():
                where = f"{source}: reader '{reader}', arm '{arm}', target '{target}'"
                check_readings(readings, baseline.readings[reader] if baseline else None, where)


def _describe_panel(
    arm: Panel, reference: Panel | None, margin: float, small_lesion_mm2: float
) -> Outcome:
    """Return an arm's outcome, as yet without a verdict. The reference's own has no `reference`."""
    areas = arm.areas()
    outcome = Outcome(**dict(_measure_accuracy(arm, reference)))
    outcome.readers = ReaderSummary(auc=dict(zip(arm.readings, areas.values, strict=True)))
    if small := _select_small_lesions(arm, small_lesion_mm2):
        reference_small = _select_small_lesions(reference, small_lesion_mm2) if reference else None
        outcome.small_lesions = _measure_accuracy(small, reference_small)
    if reference:
        reference_areas = reference.areas()
        differences = areas - reference_areas
        variance, df = differences.variance(), differences.estimate().df
        outcome.readers.df = df if math.isfinite(df) else None
        outcome.readers.variance = variance
        outcome.readers.sizes = [
            StudySize(readers=count, patients=size_study(areas, reference_areas, margin, count))
            for count in sorted({*_PLANNED_READERS, variance.readers})
        ]
    return outcome


def _weigh_panel(arm: Panel, reference: Panel, margin: float, objection: str | None) -> Evidence:
    """Return the evidence that an arm loses less than the margin, for readers in general.

    Args:
        objection: the reason to make no claim against this reference, if there is one.
    """
    areas, reference_areas = arm.areas(), reference.areas()
    differences = areas - reference_areas
    difference, variance = differences.estimate(), differences.variance()
    too_few = object_to_size(differences.patients, "patients of the rarer class were read")
    objection = objection or too_few
    needed = size_study(areas, reference_areas, margin, variance.readers, at_most=math.inf)
    if difference.value <= -margin:
        reason = "It lost more than the margin, though that could be chance."
    elif difference.interval()[0] > -margin:
        reason = (
            "Its interval just clears the margin. But an arm that did lose as much would vary "
            "more than this one, and that is not ruled out."
        )
    else:
        reason = "These readers and patients do not rule out a loss as large as the margin."
        if needed is None and not difference.no_spread:
            reason += " More patients alone would not settle it: it needs more readers."
    is_short = needed is not None and needed > variance.patients and not objection
    return Evidence(
        hurdles=[
            Hurdle(estimate_at_margin(areas, reference_areas, margin).p_above(-margin), reason)
        ],
        p_inferior=1.0 if too_few else difference.p_below(-margin),
        objection=objection,
        patients_needed=needed if is_short else None,
        prospective_patients=size_study(areas, reference_areas, margin, variance.readers),
    )


def estimate_at_margin(arm: ReaderFigures, reference: ReaderFigures, margin: float) -> Estimate:
    """Return the difference of AUROCs, with the error that it would have at the margin.

    A few readers may agree by luck, so the error is never less than that due to the patients alone.
    """
    difference, at_margin = (arm - reference).estimate(), subtract_at_margin(arm, reference, margin)
    errors = difference.se, at_margin.estimate().se, at_margin.fixed_reader_se()
    return replace(difference, se=max(errors))


def subtract_at_margin(
    arm: ReaderFigures, reference: ReaderFigures, margin: float
) -> ReaderFigures:
    """Return the readers' differences, with the arm's errors as large as at the margin.

    As for a single reader, a sample that flatters an arm also understates the arm's error.
    """
    auc = float(arm.values.mean())
    ratio = max(error_ratio(float(reference.values.mean()) - margin, auc), 1)
    values = auc + ratio * (arm.values - auc)
    return replace(arm, values=values, contributions=ratio * arm.contributions) - reference


def size_study(
    arm: ReaderFigures, reference: ReaderFigures, margin: float, readers: int, at_most: float = 0
) -> int | None:
    """Return the patients with which so many readers would pass the arm, with 80% power.

    The true difference is taken to be as seen, but no better than `at_most`.
    """
    differences = arm - reference
    variance, null = differences.variance(), subtract_at_margin(arm, reference, margin).variance()
    effect = min(float(differences.values.mean()), at_most) + margin
    patients = variance.patients_for_power(effect, readers, null)
    fewest_for_verdict = math.ceil(MIN_PATIENTS * variance.patients / differences.patients)
    return patients and max(patients, fewest_for_verdict)


def _measure_accuracy(arm: Panel, reference: Panel | None) -> Accuracy:
    areas, rows = arm.areas(), arm.rows()
    auc = areas.estimate()
    accuracy = Accuracy(
        patients=rows["patient"].nunique(),
        positives=rows["truth"].sum(),
        negatives=(~rows["truth"]).sum(),
        repeats=max(len(readings.score) for readings in arm.readings.values()),
        auc=auc.value,
        auc_se=auc.se,
        auc_ci=auc.interval(0, 1),
    )
    if _has_calls(arm):
        sensitivity, specificity = (_to_rate(arm.rates(truth), 0) for truth in (True, False))
        accuracy.operating_point = OperatingPoint(
            sensitivity=sensitivity, specificity=specificity, ppv=None, npv=None, f1=None
        )
    if reference is None:
        return accuracy
    difference = (areas - reference.areas()).estimate()
    accuracy.difference, accuracy.difference_se = difference.value, difference.se
    accuracy.difference_ci, accuracy.p_value = difference.interval(), difference.p_differs()
    accuracy.paired = all(
        readings.cases.equals(reference.readings[reader].cases)
        for reader, readings in arm.readings.items()
    )
    if _has_calls(arm) and _has_calls(reference):
        accuracy.sensitivity_difference = _to_rate(arm.rates(True) - reference.rates(True), -1)
        accuracy.specificity_difference = _to_rate(arm.rates(False) - reference.rates(False), -1)
    return accuracy


def _has_calls(panel: Panel) -> bool:
    return all(readings.call is not None for readings in panel.readings.values())


def _to_rate(figures: ReaderFigures, lowest: float) -> Rate:
    estimate = figures.estimate()
    return Rate(value=estimate.value, ci=estimate.interval(lowest, 1))


def _select_small_lesions(panel: Panel, max_area_mm2: float) -> Panel | None:
    """Return the panel on small lesions and negative cases, if every reader has enough of both."""
    selected = {}
    for reader, readings in panel.readings.items():
        if (small := select_small_lesions(readings, max_area_mm2)) is None:
            return None
        # A panel needs codes that leave no gaps.
        selected[reader] = replace(small, patient=np.unique(small.patient, return_inverse=True)[1])
    return replace(panel, readings=selected)
