"""Compare arms with a reference: is each as good, to within a margin?"""

import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import pandas as pd
from pydantic import BaseModel

from scantrial.base.errors import InputError, suggest
from scantrial.base.files import PathLike
from scantrial.stats.accuracy import Outcome, check_readings, describe_readings
from scantrial.stats.binary_evidence import measure_floor, object_to_reference, weigh_readings
from scantrial.stats.design import read_orders, read_scan_times
from scantrial.stats.evidence import Evidence
from scantrial.stats.floor import Floor
from scantrial.stats.froc import frocs_by_repeat
from scantrial.stats.frontier import Frontier, check_order, judge_arms
from scantrial.stats.image_quality import IMAGE, MARGIN_DB, ImageOutcome, compare_images
from scantrial.stats.lesion_accuracy import LesionOutcome, describe_lesions
from scantrial.stats.lesion_evidence import LesionEndpoint, compare_endpoint
from scantrial.stats.measures import (
    ClassOutcome,
    MeasureOutcome,
    NumberOutcome,
    SegmentationOutcome,
    compare_measure,
    measure_targets,
)
from scantrial.stats.predictions import (
    Readings,
    arrange,
    read_predictions,
    target_names,
    with_defaults,
)
from scantrial.stats.reader_evidence import compare_panels
from scantrial.stats.reader_panel import arrange_panels, has_several_readers
from scantrial.stats.verdicts import ALPHA, Judgement

MARGIN = 0.02
SMALL_LESION_MM2 = 400.0

AnyOutcome = Outcome | ImageOutcome | NumberOutcome | ClassOutcome | SegmentationOutcome


class Comparison(BaseModel):
    """The statistics of a trial.

    Attributes:
        arms: the outcomes, as `arms[arm][target]`.
        frontiers: by label, the sequences of arms that were tested in a fixed order.
        floor: by target, the AUROC of slice position alone.
        shortest: the quickest of all arms that passed, if it is quicker than the reference.
        endpoint: the lesion-level figure that decided the verdicts, with its margin, if one did.
    """

    reference: str
    margin: float
    alpha: float
    small_lesion_mm2: float
    prevalence: float | None
    margin_db: float = MARGIN_DB
    arms: dict[str, dict[str, AnyOutcome]]
    frontiers: dict[str, Frontier] = {}
    floor: dict[str, Floor] = {}
    shortest: str | None = None
    endpoint: LesionEndpoint | None = None

    @property
    def findings(self) -> dict[str, dict[str, Outcome]]:
        """`arms` with the binary targets alone."""
        return {
            arm: {target: o for target, o in outcomes.items() if isinstance(o, Outcome)}
            for arm, outcomes in self.arms.items()
        }

    @property
    def lesions(self) -> dict[str, dict[str, LesionOutcome]]:
        """The lesion-level figures, by target and then by arm, if there are lesions to find."""
        by_target: dict[str, dict[str, LesionOutcome]] = {}
        for arm, outcomes in self.findings.items():
            for target, outcome in outcomes.items():
                if outcome.lesions and outcome.lesions.count:
                    by_target.setdefault(target, {})[arm] = outcome.lesions
        return by_target

    def margin_of(self, target: str) -> float:
        """Return a binary target's margin, in the units of its endpoint."""
        lesions = self.findings[self.reference][target].lesions
        if self.endpoint and self.endpoint.margin and lesions and lesions.endpoint:
            return self.endpoint.margin
        return self.margin

    @property
    def measures(self) -> dict[str, dict[str, MeasureOutcome]]:
        """The numbers, classes and segmentations, by target and then by arm."""
        by_target: dict[str, dict[str, MeasureOutcome]] = {}
        for arm, outcomes in self.arms.items():
            for target, outcome in outcomes.items():
                if isinstance(outcome, MeasureOutcome):
                    by_target.setdefault(target, {})[arm] = outcome
        return by_target

    @property
    def images(self) -> dict[str, ImageOutcome]:
        """The image quality by arm, if it was measured."""
        by_arm = {arm: outcomes.get(IMAGE) for arm, outcomes in self.arms.items()}
        return {arm: o for arm, o in by_arm.items() if isinstance(o, ImageOutcome)}

    @property
    def deciding_targets(self) -> list[str]:
        """The targets that an arm must pass. Image quality decides only if there is no other."""
        outcomes = self.arms[self.reference]
        diagnostic = [name for name in outcomes if not isinstance(outcomes[name], ImageOutcome)]
        return diagnostic or list(outcomes)

    @property
    def passed(self) -> list[str]:
        """The arms that were shown to be non-inferior on every deciding target."""
        targets = self.deciding_targets
        return [
            arm
            for arm, outcomes in self.arms.items()
            if all(
                name in outcomes and outcomes[name].verdict == "non-inferior" for name in targets
            )
        ]

    @property
    def reasons(self) -> dict[str, list[str]]:
        """Each reason for a verdict other than "non-inferior", with the arms that it concerns."""
        names_targets = len(self.arms[self.reference]) > 1
        subjects: dict[str, list[str]] = {}
        for arm, outcomes in self.arms.items():
            for target, outcome in outcomes.items():
                if outcome.verdict and outcome.reason:
                    subject = f"{arm} on {target}" if names_targets else arm
                    subjects.setdefault(outcome.reason, []).append(subject)
        return subjects

    def by_arm(self, target: str) -> dict[str, AnyOutcome]:
        """Return the outcome on one target of each arm that has it."""
        return {arm: outcomes[target] for arm, outcomes in self.arms.items() if target in outcomes}

    def find_shortest(
        self, scan_times_s: Mapping[str, float], among: Collection[str] | None = None
    ) -> str | None:
        """Return the quickest arm that passed, or None if none is quicker than the reference.

        Args:
            scan_times_s: by arm. Of arms that take equally long, the surest is returned.
            among: the arms to choose from, if not all.
        """

        def rank(arm: str) -> tuple[float, float]:
            outcomes = (self.arms[arm][target] for target in self.deciding_targets)
            return scan_times_s[arm], max(outcome.non_inferiority_p or 0 for outcome in outcomes)

        reference_s = scan_times_s.get(self.reference, 0)
        quicker = [arm for arm in self.passed if scan_times_s.get(arm, math.inf) < reference_s]
        return min((a for a in quicker if among is None or a in among), key=rank, default=None)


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
    lesions: pd.DataFrame | None = None,
    endpoint: LesionEndpoint | None = None,
) -> Comparison:
    """Describe each arm on each target, and test it for non-inferiority against the reference.

    A binary target is compared by AUROC, a number by mean absolute error, a target with a row for
    each `class` by accuracy, and one with a `dice` by that. Rows with a `psnr`, `ssim` and `nmse`
    are compared as the target "image". A run's verdicts are those of this function. A table with
    several names under `reader` gets the multi-reader, multi-case analysis.

    Args:
        predictions: a CSV file or a data frame with the columns `arm`, `patient`, `truth` and
            `score`. The manual's page on statistics lists the optional columns.
        reference: the arm that the others are tested against.
        margin: the loss of AUROC that would not matter.
        small_lesion_mm2: lesions under this area are also described apart.
        prevalence: the one at which to give PPV and NPV, if not the cohort's.
        margin_db: the loss of PSNR that would not matter.
        in_order: maps a label, such as a scanner's name, to arms in an order fixed before the
            trial, longest scan first. It replaces any order that the table states.
        floors: by target, a further AUROC that the reference must beat for a match to count.
        margins: by target, the margins of numbers, classes and segmentations.
        lesions: a run's table of `lesions.csv`, for the lesion-level figures of binary targets.
        endpoint: which of those figures decides the verdicts on their targets, in place of AUROC.
    """
    _check_options(margin, prevalence, margin_db)
    margins, floors = margins or {}, floors or {}
    if isinstance(predictions, pd.DataFrame):
        source, frame = "The predictions", predictions
    else:
        source, frame = str(predictions), read_predictions(Path(predictions), margins)
    if has_several_readers(frame):
        if prevalence is not None or margins or lesions is not None or endpoint:
            raise InputError(
                f"{source} has several readers, who are compared by AUROC alone. Leave out the "
                "prevalence, other targets' margins and lesions."
            )
        return _compare_readers(
            frame, source, reference, margin, small_lesion_mm2, in_order, floors
        )
    kinds = measure_targets(frame, margins)
    readings, measure_rows, image_rows = _split_by_kind(frame, kinds, margins, source)
    diagnosing = list(dict.fromkeys([*readings, *map(str, measure_rows["arm"].unique())]))
    names = list(dict.fromkeys([*diagnosing, *map(str, image_rows["arm"].unique())]))
    reference = _find_reference(reference, diagnosing or names, source)
    in_order = in_order or read_orders(frame, reference, source)
    check_order(in_order, diagnosing, reference)
    for arm, by_target in readings.items():
        for target, arm_readings in by_target.items():
            where = f"{source}: arm '{arm}', target '{target}'"
            check_readings(arm_readings, readings.get(reference, {}).get(target), where)

    outcomes: dict[str, dict[str, Judgement]] = {arm: {} for arm in names}
    evidence: dict[str, dict[str, Evidence]] = {arm: {} for arm in names}
    position_floors = {}
    for target, baseline in readings.get(reference, {}).items():
        if floor := measure_floor(baseline, has_slice_numbers="slice" in frame):
            position_floors[target] = floor
        floor_auc = max(floors.get(target, 0), floor.auc if floor else 0)
        standard = describe_readings(baseline, None, prevalence, small_lesion_mm2)
        standard.reason = object_to_reference(baseline, standard, floor_auc, margin)
        outcomes[reference][target] = standard
        for arm in (arm for arm in readings if arm != reference and target in readings[arm]):
            pair = readings[arm][target], baseline
            outcomes[arm][target] = describe_readings(*pair, prevalence, small_lesion_mm2)
            evidence[arm][target] = weigh_readings(*pair, margin, standard.reason)
    if endpoint:
        endpoint = endpoint.model_copy(update={"margin": endpoint.margin or margin})
    _compare_lesions(lesions, endpoint, reference, outcomes, evidence)
    for target, kind in kinds.items():
        rows = measure_rows[target_names(measure_rows) == target]
        measured, weighed = compare_measure(rows, kind, reference, margins.get(target), source)
        for arm in measured:
            outcomes[arm][target] = measured[arm]
        for arm in weighed:
            evidence[arm][target] = weighed[arm]
    frontiers = _add_verdicts(outcomes, evidence, in_order)
    if len(image_rows):
        for arm, quality in compare_images(image_rows, reference, margin_db, source).items():
            outcomes[arm][IMAGE] = quality

    comparison = Comparison(
        reference=reference,
        margin=margin,
        alpha=ALPHA,
        small_lesion_mm2=small_lesion_mm2,
        prevalence=prevalence,
        margin_db=margin_db,
        arms=outcomes,
        frontiers=frontiers,
        floor=position_floors,
        endpoint=endpoint,
    )
    if scan_times_s := read_scan_times(frame, source):
        _record_shortest(comparison, scan_times_s)
    return comparison


def _compare_readers(
    frame: pd.DataFrame,
    source: str,
    reference: str,
    margin: float,
    small_lesion_mm2: float,
    in_order: Mapping[str, Sequence[str]] | None,
    floors: Mapping[str, float],
) -> Comparison:
    """Compare the arms by the mean AUROC of several readers."""
    panels = arrange_panels(frame, source)
    reference = _find_reference(reference, list(panels), source)
    in_order = in_order or read_orders(frame, reference, source)
    check_order(in_order, panels, reference)
    outcomes, evidence, position_floors = compare_panels(
        panels,
        reference,
        margin=margin,
        small_lesion_mm2=small_lesion_mm2,
        floors=floors,
        has_slice_numbers="slice" in frame,
        source=source,
    )
    frontiers = _add_verdicts(outcomes, evidence, in_order)
    comparison = Comparison(
        reference=reference,
        margin=margin,
        alpha=ALPHA,
        small_lesion_mm2=small_lesion_mm2,
        prevalence=None,
        arms=outcomes,
        frontiers=frontiers,
        floor=position_floors,
    )
    if scan_times_s := read_scan_times(frame, source):
        _record_shortest(comparison, scan_times_s)
    return comparison


def _add_verdicts(
    outcomes: Mapping[str, dict[str, Judgement]],
    evidence: Mapping[str, Mapping[str, Evidence]],
    in_order: Mapping[str, Sequence[str]],
) -> dict[str, Frontier]:
    """Put each arm's verdict into its outcome, and return the frontiers."""
    judgements, frontiers = judge_arms(evidence, in_order)
    for (arm, target), judgement in judgements.items():
        outcomes[arm][target] = outcomes[arm][target].model_copy(update=dict(judgement))
    return frontiers


def _compare_lesions(
    lesions: pd.DataFrame | None,
    endpoint: LesionEndpoint | None,
    reference: str,
    outcomes: Mapping[str, Mapping[str, Judgement]],
    evidence: Mapping[str, dict[str, Evidence]],
) -> None:
    """Add the lesion-level figures to `outcomes`. An endpoint's evidence replaces the AUROC's."""
    if lesions is None:
        if endpoint:
            raise InputError("A lesion-level endpoint needs the table of lesions. Give it too.")
        return
    for target, rows in with_defaults(lesions, "The lesions").groupby("target", sort=False):
        by_arm = {str(arm): arm_rows for arm, arm_rows in rows.groupby("arm", sort=False)}
        binary = {arm: o for arm in outcomes if isinstance(o := outcomes[arm].get(target), Outcome)}
        for arm in binary.keys() & by_arm.keys():
            binary[arm].lesions = describe_lesions(frocs_by_repeat(by_arm[arm]))
        if endpoint:
            for arm, weighed in compare_endpoint(by_arm, binary, reference, endpoint).items():
                evidence[arm][target] = weighed


def _check_options(margin: float, prevalence: float | None, margin_db: float) -> None:
    if not 0 < margin < 0.5:
        raise InputError(f"The margin is {margin:g}. Give it in units of AUROC, such as 0.02.")
    if prevalence is not None and not 0 < prevalence < 1:
        raise InputError(f"The prevalence is {prevalence:g}. Give a fraction, such as 0.03.")
    if not 0 < margin_db < math.inf:
        raise InputError(f"The margin for images is {margin_db:g}. Give a loss in dB, such as 1.")


def _split_by_kind(
    frame: pd.DataFrame, measures: Collection[str], with_margins: Collection[str], source: str
) -> tuple[dict[str, dict[str, Readings]], pd.DataFrame, pd.DataFrame]:
    """Return the readings of binary targets, the rows of `measures`, and the rows of images."""
    for target in set(with_margins).difference(measures):
        raise InputError(
            f"{source} has no number, class or outline '{target}' to give a margin. "
            + (suggest(target, measures) if measures else "Leave it out.")
        )
    image_rows = frame.dropna(subset="psnr") if "psnr" in frame else frame[:0]
    is_measure = target_names(frame).isin(measures)
    binary_rows = frame[~is_measure]
    has_binary = "truth" in frame and binary_rows["truth"].notna().any()
    has_others = len(image_rows) > 0 or is_measure.any()
    readings = arrange(binary_rows, source) if has_binary or not has_others else {}
    return readings, frame[is_measure], image_rows


def _find_reference(name: str, arms: Sequence[str], source: str) -> str:
    """Return the arm of this name, whatever its letter case."""
    matches = [name] if name in arms else [a for a in arms if a.casefold() == name.casefold()]
    if len(matches) != 1:
        raise InputError(f"{source} has no arm '{name}'. {suggest(name, arms)}")
    return matches[0]


def _record_shortest(comparison: Comparison, scan_times_s: Mapping[str, float]) -> None:
    """Name the shortest scan, and drop any frontier's winner that saves no time."""
    comparison.shortest = comparison.find_shortest(scan_times_s)
    for frontier in comparison.frontiers.values():
        if frontier.shortest and not comparison.find_shortest(scan_times_s, [frontier.shortest]):
            frontier.shortest = frontier.prospective_patients = None
