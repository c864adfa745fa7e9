"""The evidence that an arm finds a binary target as well as the reference does."""

import numpy as np
from numpy.typing import NDArray

from scantrial.stats.accuracy import Accuracy
from scantrial.stats.evidence import Evidence, PatientLosses, object_to_size, weigh_evidence
from scantrial.stats.fit_variation import (
    FitVariation,
    variance_between_folds,
    variance_between_seeds,
    variance_of_mean_fit,
)
from scantrial.stats.floor import Floor, cross_validate_position
from scantrial.stats.non_inferiority import error_ratio, margin_test, subtract_areas
from scantrial.stats.predictions import Readings
from scantrial.stats.roc import RocArea, is_estimable, roc_area

CHANCE, MIN_REFERENCE_AUC = 0.5, 0.6
SD_BETWEEN_FITS, AUC_OF_THAT_SD = 0.01, 0.96  # as measured on real brain scans
_SMALLEST_FRACTIONS = (0.05, 0.1, 0.25)  # of affected patients, by their largest lesion

Floats = NDArray[np.float64]


def measure_floor(reference: Readings, has_slice_numbers: bool) -> Floor | None:
    """Return the AUROC of slice position alone, or None if the table does not tell it.

    Args:
        reference: the reference's readings.
        has_slice_numbers: whether the table numbers the slices. The floor is estimated from
            those numbers if the table has no scores for position.
    """
    scores = reference.position_score
    if scores is None and has_slice_numbers:
        cases = reference.cases.to_frame(index=False).assign(truth=reference.truth)
        scores = cross_validate_position(cases)
    if scores is None:
        return None
    area = roc_area(reference.truth, scores, reference.patient)
    return Floor(auc=area.estimate().value, auc_ci=area.interval())


def object_to_reference(
    reference: Readings, accuracy: Accuracy, floor_auc: float, margin: float
) -> str | None:
    """Return why matching this reference would prove nothing, or None if it would."""
    if too_few := _object_to_class_sizes(reference):
        return too_few
    subject = f"The reference (AUROC {accuracy.auc:.3f})"
    floor_auc = max(floor_auc, CHANCE)
    rival = f"slice position alone ({floor_auc:.3f})" if floor_auc > CHANCE else "chance"
    if accuracy.auc_ci[0] <= floor_auc:
        return f"{subject} was not shown to beat {rival}, so matching it proves nothing."
    if accuracy.auc - margin <= floor_auc:
        return f"{subject} beats {rival} by less than the margin, so matching it proves nothing."
    if accuracy.auc < MIN_REFERENCE_AUC:
        return f"{subject} is under {MIN_REFERENCE_AUC}, which is too poor to be worth matching."
    return None


def weigh_readings(
    arm: Readings, reference: Readings, margin: float, objection: str | None = None
) -> Evidence:
    """Return the evidence for an arm. To fail outright on a patient is to do no better than chance.

    Args:
        arm: its readings.
        reference: the reference's, of the same cases or of other patients.
        margin: the loss of AUROC that would not matter.
        objection: the reason to make no claim against this reference, if there is one.
    """
    paired = arm.cases.equals(reference.cases)
    area, reference_area = _area(arm), _area(reference)
    test = margin_test(area, reference_area, margin, paired)
    reference_auc = float(reference_area.repeats.mean())
    # Each arm varies as it would under the null hypothesis, which puts this one at the margin.
    assumed = sum(
        variance_of_mean_fit(SD_BETWEEN_FITS * error_ratio(auc, AUC_OF_THAT_SD), readings.fits)
        for readings, auc in ((arm, reference_auc - margin), (reference, reference_auc))
    )
    abstained, reference_abstained = _abstention_rates(arm), _abstention_rates(reference)
    if paired:
        independent = [(area - reference_area, max(arm, reference, key=lambda side: side.fits))]
        losses = _losses_by_patient(reference_area - area, arm)
    else:  # no patient has a loss of their own, so each is given the mean
        independent = [(area, arm), (reference_area, reference)]
        losses = np.full((2, len(abstained)), -test.difference.value)
        reference_abstained = np.full_like(abstained, reference_abstained.mean())
    fits = FitVariation(
        assumed=assumed,
        between_seeds=sum(variance_between_seeds(part.repeats) for part, _ in independent),
        between_folds=sum(_variance_between_folds(*part) for part in independent),
        folds=max(len(np.unique(readings.fold)) for _, readings in independent),
    )
    groups = [
        PatientLosses(class_losses[has_class], abstained[has_class], reference_abstained[has_class])
        for class_losses, has_class in zip(
            losses, (area.has_positive, area.has_negative), strict=True
        )
    ]
    return weigh_evidence(
        test,
        fits,
        groups,
        failure_loss=reference_auc - CHANCE,
        patients=len(area.has_positive),
        objection=objection
        or _object_to_class_sizes(arm)
        or _object_to_blindness(arm, reference, margin, paired),
    )


def _area(readings: Readings) -> RocArea:
    return roc_area(readings.truth, readings.score, readings.patient)


def _object_to_class_sizes(readings: Readings) -> str | None:
    positive, negative = (
        len(np.unique(readings.patient[rows])) for rows in (readings.truth, ~readings.truth)
    )
    rarer = "positive" if positive <= negative else "negative"
    return object_to_size(min(positive, negative), f"patients have a {rarer} case")


def _sum_by_class(readings: Readings, values: Floats | float = 1.0) -> Floats:
    """Return (2, patients) sums over each patient's positive rows, then their negative rows."""
    classes = (readings.truth, ~readings.truth)
    return np.array([np.bincount(readings.patient, np.where(rows, values, 0)) for rows in classes])


def _residuals_by_class(area: RocArea) -> Floats:
    """Return (2, patients) contributions to an area's error, from positives and from negatives."""
    residuals = np.zeros((2, len(area.has_positive)))
    residuals[0, area.has_positive] = area.from_positives
    residuals[1, area.has_negative] = area.from_negatives
    return residuals


def _variance_between_folds(area: RocArea, readings: Readings) -> float:
    first_rows = np.unique(readings.patient, return_index=True)[1]
    return variance_between_folds(_residuals_by_class(area).sum(axis=0), readings.fold[first_rows])


def _losses_by_patient(loss: RocArea, readings: Readings) -> Floats:
    """Return (2, patients) losses of AUROC, as judged among affected and among unaffected cases.

    A patient's loss is how far their own slices fell in the ranking, however few those are. The
    first row holds for patients with a positive, and its mean over them is the loss of an AUROC
    in which each weighs the same. The second row is the same for patients with a negative.
    """
    counts = _sum_by_class(readings)
    has_class = counts > 0
    rows_in_class = counts.sum(axis=1, keepdims=True)
    deviations = _residuals_by_class(loss) * rows_in_class / np.maximum(counts, 1)
    mean_deviations = deviations.mean(axis=1, keepdims=True, where=has_class)
    from_other_class = np.where(has_class, deviations - mean_deviations, 0)[::-1]
    return loss.repeats.mean() + deviations + from_other_class


def _abstention_rates(readings: Readings) -> Floats:
    """Return (patients,) rates in which a patient's positives weigh as much as their negatives."""
    counts = _sum_by_class(readings)
    rates = _sum_by_class(readings, readings.abstained) / np.maximum(counts, 1)
    return rates.mean(axis=0, where=counts > 0)


def _object_to_blindness(
    arm: Readings, reference: Readings, margin: float, paired: bool
) -> str | None:
    """Object if the arm loses most of the reference's skill in the patients with small lesions.

    They have few positive slices, so the pooled AUROC hardly notices them.
    """
    largest_mm2, reference_largest_mm2 = _largest_lesions(arm), _largest_lesions(reference)
    if paired:  # the areas are of the same lesions, whichever arm's rows state them
        largest_mm2 = reference_largest_mm2 = np.fmax(largest_mm2, reference_largest_mm2)
    by_patient = largest_mm2[np.unique(arm.patient, return_index=True)[1]]
    if np.isnan(by_patient).all():
        return None
    for max_area_mm2 in np.unique(np.nanquantile(by_patient, _SMALLEST_FRACTIONS, method="lower")):
        small = arm.select(~arm.truth | (largest_mm2 <= max_area_mm2))
        reference_small = reference.select(
            ~reference.truth | (reference_largest_mm2 <= max_area_mm2)
        )
        if not all(is_estimable(side.truth, side.patient) for side in (small, reference_small)):
            continue
        area, reference_area = _area(small), _area(reference_small)
        auc, reference_auc = area.repeats.mean(), reference_area.repeats.mean()
        difference = subtract_areas(area, reference_area, paired)
        lost_most = reference_auc - auc > max((reference_auc - CHANCE) / 2, margin)
        if lost_most and (difference.no_spread or difference.p_below(0) < 0.05):
            return (
                f"It misses small lesions: in the {area.has_positive.sum()} patients with none "
                f"over {max_area_mm2:.0f} mm², its AUROC is {auc:.3f} against {reference_auc:.3f}."
            )
    return None


def _largest_lesions(readings: Readings) -> Floats:
    """Return (rows,) the area in mm² of the largest lesion in each row's patient, or NaN."""
    largest_mm2 = np.full(readings.patient.max() + 1, np.nan)
    if readings.area_mm2 is not None:
        outlined = readings.truth & (readings.area_mm2 > 0)
        np.fmax.at(largest_mm2, readings.patient[outlined], readings.area_mm2[outlined])
    return largest_mm2[readings.patient]
