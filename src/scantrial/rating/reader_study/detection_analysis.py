"""What a detection study's answers and marks show, against the truth in its key."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import BaseModel

from scantrial.base.errors import InputError
from scantrial.rating.reader_study.key import (
    POSITIVE_SCORE,
    SCORE,
    DetectionCase,
    DetectionPlan,
    UnblindingKey,
    outline_path,
)
from scantrial.stats.comparison import Comparison, compare
from scantrial.stats.lesion_matching import FALSE_POSITIVE, KIND, LESION, match_lesions
from scantrial.stats.predictions import POSITION_SCORE

WASHOUT_DAYS = 14


class Localisation(BaseModel):
    """One arm's marks, over all finished readers. A lesion counts once for each reader."""

    lesions: int
    marked: int
    false_marks_per_case: float


class DetectionResults(BaseModel):
    """The results of the readers who have finished.

    Attributes:
        comparison: what `compare` gives for the folder's readings.csv.
        localisation: by arm. It is empty if the finding has no outlines, or nobody marked any.
        washout_days: by reader, the median time between one reading of a case and the next.
    """

    comparison: Comparison
    localisation: dict[str, Localisation]
    washout_days: dict[str, float]


def tabulate_readings(
    answers: pd.DataFrame, key: UnblindingKey, plan: DetectionPlan, readers: Sequence[str]
) -> pd.DataFrame:
    """Return these readers' scores as the table that `compare` takes."""
    truths = pd.DataFrame([case.model_dump() for case in plan.cases]).astype({"truth": int})
    columns = ["reader", "arm", "patient", "scan", "target", "truth", SCORE, "threshold", "time"]
    if truths["position"].notna().all():
        # Readers must beat a guess from how near a slab lies to where the lesions usually are.
        usual = truths["position"][truths["truth"] == 1].mean()
        truths[POSITION_SCORE] = (1 - (truths["position"] - usual).abs()).round(4)
        columns.append(POSITION_SCORE)
    readings = answers[answers["rater"].isin(readers)].merge(truths)
    readings = readings.sort_values("arm", key=lambda arms: arms.map(key.arms.index), kind="stable")
    readings = readings.rename(columns={"rater": "reader", "level": "scan"}).astype({SCORE: int})
    return readings.assign(target=plan.target, threshold=POSITIVE_SCORE)[columns]


def analyse_detection(
    folder: Path,
    key: UnblindingKey,
    plan: DetectionPlan,
    readings: pd.DataFrame,
    marks: pd.DataFrame,
) -> DetectionResults:
    """Analyse a table from `tabulate_readings`, and the unblinded marks."""
    timed = readings.assign(time=pd.to_datetime(readings["time"])).sort_values("time")
    gaps = timed.groupby(["reader", "patient", "scan"])["time"].diff() / pd.Timedelta(days=1)
    readers = readings["reader"].unique()
    return DetectionResults(
        comparison=compare(readings, reference=plan.reference, margin=plan.margin),
        localisation=_score_marks(folder, key, plan, marks[marks["rater"].isin(readers)], readers),
        washout_days=gaps.groupby(timed["reader"]).median().round(2).to_dict(),
    )


def list_detection_notes(results: DetectionResults | None, unfinished: int) -> list[str]:
    """Say what limits the results."""
    if results is None:
        return ["No reader has finished, so nothing is compared yet."]
    notes = []
    if unfinished:
        notes.append(f"Readers who have not finished are left out: {unfinished}.")
    if len(results.washout_days) == 1:
        notes.append("Only one reader has finished, so the results speak for that reader alone.")
    if hasty := sum(days < WASHOUT_DAYS for days in results.washout_days.values()):
        notes.append(
            f"{hasty} of {len(results.washout_days)} readers saw cases again within {WASHOUT_DAYS} "
            "days. They may have remembered them, which makes the arms look more alike."
        )
    return notes


def _score_marks(
    folder: Path,
    key: UnblindingKey,
    plan: DetectionPlan,
    marks: pd.DataFrame,
    readers: Sequence[str],
) -> dict[str, Localisation]:
    """Match marks to lesions by the rule that a run applies to its readers' maps."""
    if marks.empty or not all(case.outline for case in plan.cases):
        return {}
    slices = {(o.patient, o.level): key.placements[item].slices for item, o in key.origins.items()}
    by_reading = dict(list(marks.groupby(["rater", "arm", "patient", "level"])))
    counts = {arm: Counter[str]() for arm in key.arms}
    for case in plan.cases:
        outline = _load_outline(folder, case)
        for arm in key.arms:
            for reader in readers:
                points = by_reading.get((reader, arm, case.patient, case.level), marks[:0])
                depths = points["slice"].map(slices[case.patient, case.level].index)
                voxels = np.array([depths, points["row"], points["column"]], int)
                marked = np.zeros(outline.shape)
                # A mark in the picture's black margin counts at the scan's edge.
                marked.flat[np.ravel_multi_index(tuple(voxels), outline.shape, mode="clip")] = 1
                rows = match_lesions(marked, outline, case.pixel_mm)
                counts[arm].update(rows[KIND])
                counts[arm]["marked"] += rows["score"][rows[KIND] == LESION].count()
    readings = len(plan.cases) * len(readers)
    return {
        arm: Localisation(
            lesions=count[LESION],
            marked=count["marked"],
            false_marks_per_case=count[FALSE_POSITIVE] / readings,
        )
        for arm, count in counts.items()
    }


def _load_outline(folder: Path, case: DetectionCase) -> NDArray[np.bool_]:
    path = outline_path(folder, str(case.outline))
    try:
        return np.asarray(np.load(path), bool)
    except (OSError, ValueError, EOFError):
        raise InputError(f"{path} is missing or damaged. Restore it from a copy.") from None
