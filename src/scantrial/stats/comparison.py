"""Compare arms with a reference: is each as good, to within a margin?"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from pydantic import BaseModel

from scantrial.base.errors import InputError, suggest
from scantrial.base.files import PathLike
from scantrial.stats.bootstrap import bootstrap
from scantrial.stats.calibration import Calibration, calibration
from scantrial.stats.detection import Detection, detection
from scantrial.stats.estimate import Interval
from scantrial.stats.frontier import Frontier, check_order, judge_arms
from scantrial.stats.image_quality import IMAGE, MARGIN_DB, ImageOutcome, compare_images
from scantrial.stats.measures import (
    ClassOutcome,
    MeasureOutcome,
    NumberOutcome,
    OutlineOutcome,
    compare_measure,
    measure_targets,
)
from scantrial.stats.non_inferiority import MarginTest, margin_test
from scantrial.stats.operating_point import OperatingPoint, Rate, clustered_rate, operating_point
from scantrial.stats.predictions import Readings, arrange, read_predictions
from scantrial.stats.roc import estimable, roc_area
from scantrial.stats.verdicts import ALPHA, Judgement, Verdict

MARGIN = 0.02
SMALL_LESION_MM2 = 400.0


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


class Outcome(Accuracy):
    """Accuracy with the test against the margin, and the same for small lesions alone."""

    non_inferiority_p: float | None = None
    non_inferiority_p_adjusted: float | None = None
    non_inferior: bool | None = None
    verdict: Verdict | None = None
    patients_needed: int | None = None
    small_lesions: Accuracy | None = None
    detection: Detection | None = None
    calibration: Calibration | None = None


AnyOutcome = Outcome | ImageOutcome | NumberOutcome | ClassOutcome | OutlineOutcome


class Comparison(BaseModel):
    """The statistics of a trial, as `arms[arm][target]`."""

    reference: str
    margin: float
    alpha: float
    small_lesion_mm2: float
    prevalence: float | None
    margin_db: float = MARGIN_DB
    arms: dict[str, dict[str, AnyOutcome]]
    frontiers: dict[str, Frontier] = {}

    @property
    def findings(self) -> dict[str, dict[str, Outcome]]:
        """`arms` with the binary targets alone."""
        return {
            arm: {target: o for target, o in outcomes.items() if isinstance(o, Outcome)}
            for arm, outcomes in self.arms.items()
        }

    @property
    def measures(self) -> dict[str, dict[str, MeasureOutcome]]:
        """The numbers, classes and outlines, by target and then by arm."""
        found: dict[str, dict[str, MeasureOutcome]] = {}
        for arm, outcomes in self.arms.items():
            for target, outcome in outcomes.items():
                if isinstance(outcome, MeasureOutcome):
                    found.setdefault(target, {})[arm] = outcome
        return found

    @property
    def images(self) -> dict[str, ImageOutcome]:
        """The image quality by arm, if it was measured."""
        found = {arm: outcomes.get(IMAGE) for arm, outcomes in self.arms.items()}
        return {arm: o for arm, o in found.items() if isinstance(o, ImageOutcome)}


def compare(
    predictions: PathLike | pd.DataFrame,
    *,
    reference: str,
    margin: float = MARGIN,
    small_lesion_mm2: float = SMALL_LESION_MM2,
    prevalence: float | None = None,
    margin_db: float = MARGIN_DB,
    in_order: Mapping[str, Sequence[str]] | None = None,
    floors: Mapping[str, float] | None = None,
    margins: Mapping[str, float | None] | None = None,
) -> Comparison:
    """AUROC for each arm and target, and a test of non-inferiority against `reference`.

    `predictions` is a CSV file or a data frame with the columns `arm`, `patient`, `truth` and
    `score`, and where they apply `target`, `scan`, `slice`, `repeat`, `threshold`,
    `lesion_area_mm2` and `lesion_intensity`. `margin` is the loss of AUROC that would not matter.
    Rows with a `psnr`, `ssim` and `nmse` are compared as the target "image", against `margin_db`.

    A target whose truth is a number is compared by mean absolute error, one with a row for each
    `class` by accuracy, and one with a `dice` by that. `margins` gives theirs, by target.

    `in_order` maps a label, such as a scanner's name, to arms in an order fixed before the trial,
    longest scan first. Each is tested down to its first failure, and gives one of `frontiers`.
    `floors` gives, by target, an AUROC above 0.5 that the reference must beat for a match to count.
    """
    if not 0 < margin < 0.5:
        raise InputError(f"The margin is {margin:g}. Give it in units of AUROC, such as 0.02.")
    if prevalence is not None and not 0 < prevalence < 1:
        raise InputError(f"The prevalence is {prevalence:g}. Give a fraction, such as 0.03.")
    if not 0 < margin_db < math.inf:
        raise InputError(f"The margin for images is {margin_db:g}. Give a loss in dB, such as 1.")
    margins = margins or {}
    if isinstance(predictions, pd.DataFrame):
        source, frame = "The predictions", predictions
    else:
        source, frame = str(predictions), read_predictions(Path(predictions), margins)
    images = frame.dropna(subset="psnr") if "psnr" in frame else frame[:0]
    kinds = measure_targets(frame, margins)
    for target in margins.keys() - kinds.keys():
        raise InputError(
            f"{source} has no number, class or outline '{target}' to give a margin. "
            + (suggest(target, kinds) if kinds else "Leave it out.")
        )
    targets = frame["target"] if "target" in frame else pd.Series("target", frame.index)
    binary, others = frame[~targets.isin(kinds)], frame[targets.isin(kinds)]
    no_binary = len(images) + len(others) and ("truth" not in frame or binary["truth"].isna().all())
    readings = {} if no_binary else arrange(binary, source)
    read = list(dict.fromkeys([*readings, *map(str, others["arm"].unique())]))
    names = list(dict.fromkeys([*read, *map(str, images["arm"].unique())]))
    if reference not in (choices := read or names):
        alike = [arm for arm in choices if arm.casefold() == reference.casefold()]
        if len(alike) != 1:
            raise InputError(f"{source} has no arm '{reference}'. {suggest(reference, choices)}")
        reference = alike[0]
    in_order = in_order or {}
    check_order(in_order, read, reference)

    findings: dict[str, dict[str, Outcome | MeasureOutcome]] = {arm: {} for arm in names}
    guessed = set()
    tests: dict[str, dict[str, MarginTest]] = {}
    for arm, own_readings in readings.items():
        for target, own in own_readings.items():
            base = None if arm == reference else readings.get(reference, {}).get(target)
            _check(own, base, arm == reference, f"{source}: arm '{arm}', target '{target}'")
            outcome, test = _outcome(own, base, prevalence, margin, small_lesion_mm2)
            findings[arm][target] = outcome
            if test:
                tests.setdefault(arm, {})[target] = test
            if arm == reference and outcome.auc_ci[0] <= max((floors or {}).get(target, 0), 0.5):
                guessed.add(target)
    for name, kind in kinds.items():
        rows = frame[targets == name]
        for arm, target, measure, test in compare_measure(
            rows, kind, reference, margins.get(name), source
        ):
            findings[arm][target] = measure
            if test:
                tests.setdefault(arm, {})[target] = test
            elif not measure.beats_floor:
                guessed.add(target)
    patients = {arm: {t: o.patients for t, o in found.items()} for arm, found in findings.items()}
    judgements, frontiers = judge_arms(tests, in_order, patients, guessed)
    for (arm, target), judgement in judgements.items():
        _record(findings[arm][target], judgement, None if target in guessed else tests[arm][target])
    arms: dict[str, dict[str, object]] = {arm: {**findings[arm]} for arm in names}
    if len(images):
        for arm, quality in compare_images(images, reference, margin_db, source).items():
            arms[arm][IMAGE] = quality
    return Comparison(
        reference=reference,
        margin=margin,
        alpha=ALPHA,
        small_lesion_mm2=small_lesion_mm2,
        prevalence=prevalence,
        margin_db=margin_db,
        arms=arms,
        frontiers=frontiers,
    )


def _outcome(
    own: Readings, base: Readings | None, prevalence: float | None, margin: float, small_mm2: float
) -> tuple[Outcome, MarginTest | None]:
    accuracy, test = _accuracy(own, base, prevalence, margin)
    outcome = Outcome(**dict(accuracy))
    if small := _small_lesions(own, small_mm2):
        base_small = _small_lesions(base, small_mm2) if base else None
        if base_small and outcome.paired and not base_small.cases.equals(small.cases):
            base_small = None  # the arms disagree on the lesions' areas
        outcome.small_lesions = _accuracy(small, base_small, prevalence, margin)[0]
    if own.call is not None and own.area_mm2 is not None:
        rows, found = own.truth, own.call.mean(axis=0)
        intensity = None if own.intensity is None else own.intensity[rows]
        outcome.detection = detection(found[rows], own.area_mm2[rows], intensity, own.patient[rows])
    if own.score.min() >= 0 and own.score.max() <= 1:
        outcome.calibration = calibration(own.truth, own.score, own.patient)
    return outcome, test


def _check(own: Readings, base: Readings | None, is_reference: bool, where: str) -> None:
    if not estimable(own.truth, own.patient):
        raise InputError(
            f"{where}: an interval needs two patients with a positive and two with a negative. "
            "Add patients, or leave this target out."
        )
    if is_reference:
        return
    if base is None:
        raise InputError(f"{where}: the reference has no predictions of this target. Add them.")
    if len(own.score) != len(base.score):
        raise InputError(f"{where}: the reference has another number of repeats. Match them.")
    # Leading zeros that a spreadsheet dropped must not make one patient look like two.
    mine, theirs = ({str(p).lstrip("0") for p in r.cases.unique("patient")} for r in (own, base))
    shared = not mine.isdisjoint(theirs)
    if shared and not own.cases.equals(base.cases):
        odd = len(own.cases.symmetric_difference(base.cases))
        raise InputError(
            f"{where}: {odd} cases are in only one of this arm and the reference. "
            "Give both the same patients and slices, so that the test is paired."
        )


def _accuracy(
    own: Readings, base: Readings | None, prevalence: float | None, margin: float
) -> tuple[Accuracy, MarginTest | None]:
    area = roc_area(own.truth, own.score, own.patient)
    auc = area.estimate()
    accuracy = Accuracy(
        patients=len(area.has_positive),
        positives=int(own.truth.sum()),
        negatives=int((~own.truth).sum()),
        repeats=len(own.score),
        auc=auc.value,
        auc_se=auc.se,
        auc_ci=area.interval(),
    )
    if own.call is not None:
        accuracy.operating_point = operating_point(own.truth, own.call, own.patient, prevalence)
        right = np.bincount(own.patient, (own.call == own.truth).mean(axis=0)).astype(float)
        if rate := clustered_rate(right, np.bincount(own.patient).astype(float)):
            accuracy.accuracy, accuracy.accuracy_ci = rate.value, rate.ci
    if base is None or not estimable(base.truth, base.patient):
        return accuracy, None
    base_area = roc_area(base.truth, base.score, base.patient)
    accuracy.paired = own.cases.equals(base.cases)
    test = margin_test(area, base_area, margin, accuracy.paired)
    difference = test.difference
    accuracy.difference, accuracy.difference_se = difference.value, difference.se
    accuracy.difference_ci, accuracy.p_value = difference.interval(), difference.p_differs()
    if accuracy.paired and own.call is not None and base.call is not None:
        more_calls = own.call.mean(axis=0) - base.call.mean(axis=0)
        gained = bootstrap("mean", more_calls[own.truth], patient=own.patient[own.truth])
        spared = bootstrap("mean", -more_calls[~own.truth], patient=own.patient[~own.truth])
        accuracy.sensitivity_difference = Rate(value=gained.value, ci=gained.ci)
        accuracy.specificity_difference = Rate(value=spared.value, ci=spared.ci)
    return accuracy, test


def _small_lesions(readings: Readings, limit_mm2: float) -> Readings | None:
    """Slices whose largest lesion is small, against all negative slices."""
    if readings.area_mm2 is None:
        return None
    rows = ~readings.truth | (readings.area_mm2 < limit_mm2)
    if not estimable(readings.truth[rows], readings.patient[rows]):
        return None
    return Readings(
        cases=readings.cases[rows],
        patient=readings.patient[rows],
        truth=readings.truth[rows],
        score=readings.score[:, rows],
        call=None if readings.call is None else readings.call[:, rows],
        area_mm2=None,
    )


def _record(
    outcome: Outcome | MeasureOutcome, judgement: Judgement, test: MarginTest | None
) -> None:
    """Without `test`, more patients would not help."""
    outcome.non_inferiority_p, outcome.non_inferiority_p_adjusted, outcome.verdict = judgement
    outcome.non_inferior = outcome.verdict == "non-inferior"
    if test and outcome.verdict == "inconclusive" and 1 < (growth := test.growth()) < math.inf:
        outcome.patients_needed = math.ceil(growth * outcome.patients)
