"""The figures that describe an arm on a binary target: its AUROC, its calls and its risks."""

import numpy as np
from pydantic import BaseModel

from scantrial.base.errors import InputError
from scantrial.stats.bootstrap import bootstrap
from scantrial.stats.calibration import Calibration, measure_calibration
from scantrial.stats.detection import Detection, fit_detection
from scantrial.stats.estimate import Interval
from scantrial.stats.lesion_accuracy import EndpointValue, LesionOutcome
from scantrial.stats.non_inferiority import subtract_areas
from scantrial.stats.obuchowski_rockette import ReaderSummary
from scantrial.stats.operating_point import (
    OperatingPoint,
    Rate,
    clustered_rate,
    measure_operating_point,
)
from scantrial.stats.predictions import Readings
from scantrial.stats.roc import is_estimable, roc_area
from scantrial.stats.verdicts import Judgement

AUROC = "AUROC"


class Accuracy(BaseModel):
    """One arm on one target. The fields from `difference` on are None for the reference."""

    patients: int
    positives: int
    negatives: int
    repeats: int
    auc: float
    auc_se: float
    auc_ci: Interval
    operating_point: OperatingPoint | None = None
    accuracy: float | None = None  # of the calls
    accuracy_ci: Interval | None = None
    difference: float | None = None
    difference_se: float | None = None
    difference_ci: Interval | None = None
    p_value: float | None = None
    paired: bool | None = None
    sensitivity_difference: Rate | None = None
    specificity_difference: Rate | None = None

    @property
    def auroc(self) -> EndpointValue:
        return EndpointValue(
            name=AUROC,
            value=self.auc,
            ci=self.auc_ci,
            difference=self.difference,
            difference_ci=self.difference_ci,
        )


class Outcome(Judgement, Accuracy):
    """An arm's accuracy with its verdict, for small lesions alone, and lesion by lesion."""

    small_lesions: Accuracy | None = None
    detection: Detection | None = None
    calibration: Calibration | None = None
    lesions: LesionOutcome | None = None
    readers: ReaderSummary | None = None

    @property
    def endpoint(self) -> EndpointValue:
        """The figure that its verdict rests on."""
        return (self.lesions and self.lesions.endpoint) or self.auroc


def check_readings(arm: Readings, reference: Readings | None, where: str) -> None:
    """Refuse readings that have no interval, or that cannot be compared with the reference's."""
    if not is_estimable(arm.truth, arm.patient):
        raise InputError(
            f"{where}: an interval needs two patients with a positive and two with a negative. "
            "Add patients, or leave this target out."
        )
    if reference is None:
        raise InputError(f"{where}: the reference has no predictions of this target. Add them.")
    if len(arm.score) != len(reference.score):
        raise InputError(f"{where}: the reference has another number of repeats. Match them.")
    # Leading zeros that a spreadsheet dropped must not make one patient look like two.
    arm_patients, reference_patients = (
        {str(patient).lstrip("0") for patient in readings.cases.unique("patient")}
        for readings in (arm, reference)
    )
    if arm_patients & reference_patients and not arm.cases.equals(reference.cases):
        unmatched = len(arm.cases.symmetric_difference(reference.cases))
        raise InputError(
            f"{where}: {unmatched} cases are in only one of this arm and the reference. "
            "Give both the same patients and slices, so that the test is paired."
        )


def describe_readings(
    arm: Readings, reference: Readings | None, prevalence: float | None, small_lesion_mm2: float
) -> Outcome:
    """Return an arm's outcome, as yet without a verdict.

    Args:
        arm: its readings.
        reference: the reference's, or None if the arm is the reference.
        prevalence: the one at which to give PPV and NPV, if not the cohort's.
        small_lesion_mm2: the area under which a lesion is small.
    """
    outcome = Outcome(**dict(_measure_accuracy(arm, reference, prevalence)))
    if small := select_small_lesions(arm, small_lesion_mm2):
        reference_small = select_small_lesions(reference, small_lesion_mm2) if reference else None
        if reference_small and outcome.paired and not reference_small.cases.equals(small.cases):
            reference_small = None  # the arms disagree on the lesions' areas
        outcome.small_lesions = _measure_accuracy(small, reference_small, prevalence)
    positives = arm.select(arm.truth)
    if positives.call is not None and positives.area_mm2 is not None:
        outcome.detection = fit_detection(
            positives.call.mean(axis=0), positives.area_mm2, positives.intensity, positives.patient
        )
    if arm.score.min() >= 0 and arm.score.max() <= 1:
        outcome.calibration = measure_calibration(arm.truth, arm.score, arm.patient)
    return outcome


def _measure_accuracy(
    arm: Readings, reference: Readings | None, prevalence: float | None
) -> Accuracy:
    area = roc_area(arm.truth, arm.score, arm.patient)
    auc = area.estimate()
    accuracy = Accuracy(
        patients=len(area.has_positive),
        positives=int(arm.truth.sum()),
        negatives=int((~arm.truth).sum()),
        repeats=len(arm.score),
        auc=auc.value,
        auc_se=auc.se,
        auc_ci=area.interval(),
    )
    if arm.call is not None:
        accuracy.operating_point = measure_operating_point(
            arm.truth, arm.call, arm.patient, prevalence
        )
        correct = np.bincount(arm.patient, (arm.call == arm.truth).mean(axis=0)).astype(float)
        if rate := clustered_rate(correct, np.bincount(arm.patient).astype(float)):
            accuracy.accuracy, accuracy.accuracy_ci = rate.value, rate.ci
    if reference is None:
        return accuracy
    reference_area = roc_area(reference.truth, reference.score, reference.patient)
    accuracy.paired = arm.cases.equals(reference.cases)
    difference = subtract_areas(area, reference_area, accuracy.paired)
    accuracy.difference, accuracy.difference_se = difference.value, difference.se
    accuracy.difference_ci, accuracy.p_value = difference.interval(), difference.p_differs()
    if accuracy.paired and arm.call is not None and reference.call is not None:
        more_calls = arm.call.mean(axis=0) - reference.call.mean(axis=0)
        gained = bootstrap("mean", more_calls[arm.truth], patient=arm.patient[arm.truth])
        spared = bootstrap("mean", -more_calls[~arm.truth], patient=arm.patient[~arm.truth])
        accuracy.sensitivity_difference = Rate(value=gained.value, ci=gained.ci)
        accuracy.specificity_difference = Rate(value=spared.value, ci=spared.ci)
    return accuracy


def select_small_lesions(readings: Readings, max_area_mm2: float) -> Readings | None:
    """Return the slices whose largest lesion is small and all negative slices, if enough."""
    if readings.area_mm2 is None:
        return None
    small = readings.select(~readings.truth | (readings.area_mm2 < max_area_mm2))
    return small if is_estimable(small.truth, small.patient) else None
