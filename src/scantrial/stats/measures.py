"""Numbers, classes and segmentations: each patient's mean, paired with the reference's."""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from scantrial.base.errors import InputError
from scantrial.stats.estimate import Z95, Interval, patient_mean
from scantrial.stats.evidence import Evidence, object_to_size
from scantrial.stats.floor import cross_validate_position
from scantrial.stats.non_inferiority import MarginTest
from scantrial.stats.operating_point import proportion_interval
from scantrial.stats.patient_means import PairedMeans, mean_by_patient
from scantrial.stats.predictions import (
    ABSTAINED,
    CASE,
    CLASS,
    DICE,
    number_targets,
    target_names,
    with_cases,
)
from scantrial.stats.verdicts import Judgement

NUMBER = "number"
MARGIN_DICE, MARGIN_ACCURACY, MARGIN_OF_SD = 0.02, 0.05, 0.1
MIN_REFERENCE_DICE = 0.5
SD_BETWEEN_FITS = 0.01  # of a Dice or an accuracy
SD_BETWEEN_FITS_OF_FLOOR = 0.02  # of a mean absolute error, as a fraction of its floor


class MeasureOutcome(Judgement):
    """One arm on one target. The fields from `difference` on are None for the reference.

    Attributes:
        floor: the best that one answer for everybody, or slice position alone, would score.
    """

    patients: int
    repeats: int
    margin: float
    floor: float
    difference: float | None = None
    difference_ci: Interval | None = None
    p_value: float | None = None

    @property
    def figure(self) -> tuple[str, float, Interval]:
        """The name of what is compared, its value and its interval."""
        raise NotImplementedError

    @property
    def beats_floor(self) -> bool:
        """Whether it is shown to beat the floor, and lies more than the margin beyond it."""
        _, value, (low, _) = self.figure
        return min(low, value - self.margin) > self.floor

    @property
    def form(self) -> str:
        """A format that shows a tenth of the margin."""
        return f".{max(1 - math.floor(math.log10(self.margin)), 0)}f"


class NumberOutcome(MeasureOutcome):
    """The mean absolute error, and Bland and Altman's bias and 95% limits of agreement."""

    mae: float
    mae_ci: Interval
    bias: float
    bias_ci: Interval
    limits_of_agreement: Interval

    @property
    def figure(self) -> tuple[str, float, Interval]:
        return "mean absolute error", self.mae, self.mae_ci

    @property
    def beats_floor(self) -> bool:
        return max(self.mae_ci[1], self.mae + self.margin) < self.floor


class ClassOutcome(MeasureOutcome):
    """The accuracy. `confusion` has a row for each true class, and is summed over repeats."""

    accuracy: float
    accuracy_ci: Interval
    classes: list[str]
    confusion: list[list[int]]

    @property
    def figure(self) -> tuple[str, float, Interval]:
        return "accuracy", self.accuracy, self.accuracy_ci


class SegmentationOutcome(MeasureOutcome):
    """The Dice of a segmentation."""

    dice: float
    dice_ci: Interval

    @property
    def figure(self) -> tuple[str, float, Interval]:
        return "Dice", self.dice, self.dice_ci


def measure_targets(frame: pd.DataFrame, named: Collection[str]) -> dict[str, str]:
    """Return the kind of each target that is not binary.

    Args:
        frame: the predictions.
        named: the targets that were given a margin.
    """
    targets = target_names(frame)
    kinds = dict.fromkeys(number_targets(frame, named), NUMBER)
    for column in (CLASS, DICE):
        kinds |= dict.fromkeys(targets[frame[column].notna()] if column in frame else [], column)
    return {target: kinds[target] for target in targets.unique() if target in kinds}


def compare_measure(
    rows: pd.DataFrame, kind: str, reference: str, margin: float | None, source: object
) -> tuple[dict[str, MeasureOutcome], dict[str, Evidence]]:
    """Return by arm the outcomes on one target, and the evidence for each arm but the reference.

    Args:
        rows: every arm's predictions of the target.
        kind: as `measure_targets` gives it.
        reference: the arm that the others are tested against.
        margin: the loss that would not matter, or None for the default of this kind.
        source: what error messages call the table.
    """
    rows = rows.dropna(subset=DICE if kind == DICE else "truth")
    if rows.empty:
        return {}, {}
    has_slice_numbers = "slice" in rows
    rows = with_cases(rows, source, [CLASS] if kind == CLASS else [])
    where = f"{source}: target '{rows['target'].iloc[0]}'"
    by_arm = _score_cases(rows, kind, where).groupby("arm", sort=False)
    arms = {str(arm): cases for arm, cases in by_arm}
    _check_pairing(arms, reference, where)
    baseline = arms[reference]
    margin = _choose_margin(margin, kind, baseline, where)
    floor = _measure_floor(baseline, kind, has_slice_numbers)
    outcomes = {arm: _describe(cases, kind, margin, floor) for arm, cases in arms.items()}
    objection = outcomes[reference].reason = _object_to_reference(outcomes[reference])
    failure_loss = _failure_loss(baseline, outcomes[reference])
    sd_between_fits = SD_BETWEEN_FITS_OF_FLOOR * floor if kind == NUMBER else SD_BETWEEN_FITS
    evidence = {}
    for arm in (arm for arm in arms if arm != reference):
        changes = mean_by_patient(arms[arm], "value") - mean_by_patient(baseline, "value")
        gains = -changes if kind == NUMBER else changes
        test = _test_gains(gains, kind, margin)
        difference = replace(test.difference, value=float(changes.mean()))
        outcomes[arm].difference, outcomes[arm].p_value = difference.value, difference.p_differs()
        outcomes[arm].difference_ci = difference.interval(-math.inf, math.inf)
        means = PairedMeans.from_rows(gains, arms[arm], baseline, sd_between_fits)
        evidence[arm] = means.weigh(test, failure_loss, objection)
    return outcomes, evidence


def _score_cases(rows: pd.DataFrame, kind: str, where: str) -> pd.DataFrame:
    """Return a row for each case, whose `value` is its Dice, its absolute error or its hit."""
    if kind == DICE:
        if not rows[DICE].between(0, 1).all():
            raise InputError(f"{where} has a Dice outside 0 to 1. Give fractions.")
        return rows.assign(value=rows[DICE])
    if not np.isfinite(rows["score"]).all():
        raise InputError(f"{where} needs a score wherever it has a truth. Fill those in.")
    if kind == NUMBER:
        errors = (rows["score"] - rows["truth"]).astype(float)
        return rows.assign(error=errors, value=errors.abs())
    key = ["arm", *CASE, "repeat"]
    cases = rows[rows["truth"] == 1].set_index(key)
    by_case = rows.sort_values(["score", CLASS]).groupby(key)
    if cases.index.has_duplicates or len(cases) != by_case.ngroups:
        raise InputError(
            f"{where}: each case needs a truth of 1 for one class, and 0 for the rest."
        )
    cases = cases.assign(true=cases[CLASS].astype(str), called=by_case[CLASS].last().astype(str))
    cases[ABSTAINED] = by_case[ABSTAINED].max()
    return cases.assign(value=(cases["true"] == cases["called"]).astype(float)).reset_index()


def _check_pairing(arms: dict[str, pd.DataFrame], reference: str, where: str) -> None:
    if reference not in arms:
        raise InputError(f"{where}: the reference has no predictions of it. Add them.")
    keys = {
        arm: pd.MultiIndex.from_frame(cases[[*CASE, "repeat"]].astype(str)).sort_values()
        for arm, cases in arms.items()
    }
    for arm, cases in arms.items():
        values = mean_by_patient(cases, "value")
        if not keys[arm].equals(keys[reference]) or len(values) < 2 or np.isnan(values).any():
            raise InputError(
                f"{where}: arm '{arm}' and the reference need the same cases and repeats, and two "
                "patients or more. Add what is missing."
            )


def _choose_margin(margin: float | None, kind: str, cases: pd.DataFrame, where: str) -> float:
    defaults = {DICE: MARGIN_DICE, CLASS: MARGIN_ACCURACY}
    margin = margin or defaults.get(kind) or float(f"{MARGIN_OF_SD * cases['truth'].std():.2g}")
    if not 0 < margin < (1 if kind in defaults else math.inf):
        raise InputError(f"{where}: its margin is {margin:g}. Give a loss in its own units.")
    return margin


def _measure_floor(cases: pd.DataFrame, kind: str, has_slice_numbers: bool) -> float:
    """Return the better score of one answer for everybody and of slice position alone."""

    def by_position(truth: pd.Series) -> np.ndarray | None:
        return cross_validate_position(cases.assign(truth=truth)) if has_slice_numbers else None

    def mean_over_patients(values: pd.Series) -> float:
        return float(values.astype(float).groupby(cases["patient"]).mean().mean())

    if kind == DICE:
        return 0.0
    if kind == NUMBER:
        truth = cases["truth"].astype(float)
        guesses = [guess for guess in (truth.median(), by_position(truth)) if guess is not None]
        return min(mean_over_patients((truth - guess).abs()) for guess in guesses)
    classes = sorted(set(cases["true"]))
    scores = [
        score for name in classes if (score := by_position(cases["true"] == name)) is not None
    ]
    guesses = [*classes, np.array(classes)[np.argmax(scores, axis=0)]] if scores else classes
    return max(mean_over_patients(cases["true"] == guess) for guess in guesses)


def _describe(cases: pd.DataFrame, kind: str, margin: float, floor: float) -> MeasureOutcome:
    values = mean_by_patient(cases, "value")
    mean = patient_mean(values)
    fields = {"patients": len(values), "repeats": values.shape[1], "margin": margin, "floor": floor}
    if kind == DICE:
        return SegmentationOutcome(**fields, dice=mean.value, dice_ci=mean.interval(0, 1))
    if kind == CLASS:
        classes = sorted({*cases["true"], *cases["called"]})
        counts = pd.crosstab(cases["true"], cases["called"])
        return ClassOutcome(
            **fields,
            accuracy=mean.value,
            accuracy_ci=proportion_interval(mean.value * mean.patients, mean.patients),
            classes=classes,
            confusion=counts.reindex(classes, columns=classes, fill_value=0).to_numpy().tolist(),
        )
    bias, half_width = patient_mean(mean_by_patient(cases, "error")), Z95 * cases["error"].std()
    return NumberOutcome(
        **fields,
        mae=mean.value,
        mae_ci=mean.interval(0, math.inf),
        bias=bias.value,
        bias_ci=bias.interval(-math.inf, math.inf),
        limits_of_agreement=(bias.value - half_width, bias.value + half_width),
    )


def _object_to_reference(reference: MeasureOutcome) -> str | None:
    if too_few := object_to_size(reference.patients):
        return too_few
    name, value, _ = reference.figure
    subject = f"The reference ({name} {value:{reference.form}})"
    if isinstance(reference, SegmentationOutcome) and reference.dice < MIN_REFERENCE_DICE:
        return f"{subject} is under {MIN_REFERENCE_DICE}, which is too poor to be worth matching."
    if not reference.beats_floor:
        return (
            f"{subject} was not shown to beat guessing ({reference.floor:{reference.form}}) by "
            "more than the margin, so matching it proves nothing."
        )
    return None


def _failure_loss(cases: pd.DataFrame, reference: MeasureOutcome) -> float:
    """Return what is lost by a Dice of 0, a wrong class, or the far end of a number's range."""
    if not isinstance(reference, NumberOutcome):
        return reference.figure[1]
    truth = cases["truth"].astype(float)
    return float(np.maximum(truth - truth.min(), truth.max() - truth).mean()) - reference.mae


def _test_gains(gains: np.ndarray, kind: str, margin: float) -> MarginTest:
    """Test (patients, repeats) gains over the reference, where higher is better."""
    gain = patient_mean(gains)
    if kind != CLASS:
        return MarginTest(gain, gain, margin)
    at_margin = replace(gain, se=max(gain.se, _tango_error(gains.mean(axis=1), margin)))
    # No disagreement among few patients is no proof of none, so the exact bound takes over.
    return MarginTest(gain if gains.any() else replace(gain, se=0), at_margin, margin)


def _tango_error(changes: np.ndarray, margin: float) -> float:
    """Return the error of a paired difference of proportions at the margin (Tango 1998)."""
    n, gained, lost = len(changes), changes.clip(0).sum(), (-changes).clip(0).sum()
    b, c = (2 * n - lost + gained) * margin - lost - gained, -gained * margin * (1 - margin)
    gain_rate = (math.sqrt(b**2 - 8 * n * c) - b) / (4 * n)
    return math.sqrt((2 * gain_rate + margin * (1 - margin)) / n)
