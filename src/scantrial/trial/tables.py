"""The tables of a run: `predictions.csv`, `patients.csv`, `slices.csv` and `lesions.csv`."""

from itertools import product

import numpy as np
import pandas as pd

from scantrial.data.targets import LESION
from scantrial.protocol.compatibility import locate_images
from scantrial.simulation.lesions import segmented_volume
from scantrial.stats.floor import score_by_position
from scantrial.stats.image_quality import METRICS
from scantrial.stats.lesion_matching import DIAMETER, KIND
from scantrial.stats.predictions import (
    ABSTAINED,
    AREA,
    CASE,
    CLASS,
    DICE,
    FOLD,
    FRONTIER,
    FRONTIER_STEP,
    INTENSITY,
    POSITION_SCORE,
    SCAN_TIME,
)
from scantrial.trial.finished_fit import FinishedFit, deployed_fits
from scantrial.trial.plan import Plan
from scantrial.trial.steps.evaluate import TableName

_FOR_VERDICTS = (POSITION_SCORE, SCAN_TIME, FRONTIER, FRONTIER_STEP)
_COLUMNS = ["arm", "patient", "slice", "target", "truth", "score", "scan", AREA, "threshold"]
_COLUMNS += [*METRICS, FOLD, "repeat", INTENSITY, CLASS, DICE, ABSTAINED, *_FOR_VERDICTS]
_LESION_COLUMNS = ["arm", "patient", "scan", "target", KIND, "score", DIAMETER]
_LESION_COLUMNS += ["slice", "row", "column", FOLD, "repeat", ABSTAINED]


def predictions_table(plan: Plan, fits: list[FinishedFit]) -> pd.DataFrame:
    """Return every test prediction of these fits, with all else that the verdicts rest on."""
    rows = _gather(fits, "predictions")
    assert rows is not None
    rows = _with_position_scores(plan, _with_intensities(plan, rows))
    return _in_file_order(_with_design(plan, fits, rows))


def patients_table(fits: list[FinishedFit]) -> pd.DataFrame | None:
    """Return each test scan's score for the slice-level targets, if any has one."""
    rows = _gather(fits, "patients")
    return None if rows is None else _in_file_order(rows)


def slices_table(fits: list[FinishedFit]) -> pd.DataFrame | None:
    """Return each test slice's score for the patient-level targets, if there are any."""
    rows = _gather(fits, "slices")
    return None if rows is None else _in_file_order(rows).drop(columns="truth")


def lesions_table(fits: list[FinishedFit]) -> pd.DataFrame | None:
    """Return a row for each test scan, lesion and false positive, if any reader maps lesions."""
    tables = [table for fit in fits if fit.split.test and len(table := fit.table("lesions"))]
    if not tables:
        return None
    rows = pd.concat(tables, ignore_index=True)[_LESION_COLUMNS]
    return rows.astype(dict.fromkeys(["slice", "row", "column"], "Int64"))


def _gather(fits: list[FinishedFit], name: TableName) -> pd.DataFrame | None:
    tables = [table for fit in fits if fit.split.test and len(table := fit.table(name))]
    if not tables:
        return None
    rows = pd.concat(tables, ignore_index=True).reindex(columns=_COLUMNS).dropna(axis=1, how="all")
    rows = rows.reindex(columns=list(dict.fromkeys([*rows, "slice", "truth"])))
    is_whole = (rows["truth"].dropna() % 1 == 0).all()
    return rows.astype({"slice": "Int64", "truth": "Int64" if is_whole else float})


def _in_file_order(rows: pd.DataFrame) -> pd.DataFrame:
    """Order the columns, and drop the optional ones that say nothing."""
    rows = rows.reindex(columns=_COLUMNS)
    optional = (
        FOLD,
        AREA,
        INTENSITY,
        "threshold",
        CLASS,
        DICE,
        ABSTAINED,
        *METRICS,
        *_FOR_VERDICTS,
    )
    unused = [name for name in optional if rows[name].isna().all()]
    return rows.drop(columns=unused + [name for name in ("scan", "repeat") if not rows[name].any()])


def _with_design(plan: Plan, fits: list[FinishedFit], predictions: pd.DataFrame) -> pd.DataFrame:
    """Add each arm's scan time, and its place in a frontier's order of testing."""
    times_s = {
        arm: fit.card.protocol.timing().scan_time_s for arm, fit in deployed_fits(fits).items()
    }
    labels = {arm: label for label, order in plan.orders.items() for arm in order}
    steps = {arm: step for order in plan.orders.values() for step, arm in enumerate(order, 1)}
    arms = predictions["arm"]
    return predictions.assign(
        **{
            SCAN_TIME: arms.map(times_s).astype(float),
            FRONTIER: arms.map(labels),
            FRONTIER_STEP: arms.map(steps).astype("Int64"),
        }
    )


def _with_position_scores(plan: Plan, predictions: pd.DataFrame) -> pd.DataFrame:
    """Add the score of slice position alone, fitted on the same patients as the arms were."""
    tables = []
    for target in plan.binary_targets:
        for split in plan.splits:
            if split.seen and split.test and target.level == "slice":
                seen = _list_slices(plan, split.seen, target.column).dropna()
                test = _list_slices(plan, split.test, target.column)
                test[POSITION_SCORE] = score_by_position(
                    seen["position"].to_numpy(),
                    seen["truth"].to_numpy(),
                    test["position"].to_numpy(),
                )
                tables.append(test[[*CASE, POSITION_SCORE]].assign(target=target.settings.name))
    if not tables:
        return predictions
    return predictions.merge(pd.concat(tables).astype({"slice": "Int64"}), how="left")


def _list_slices(plan: Plan, patients: tuple[str, ...], column: int) -> pd.DataFrame:
    """Return a row for each slice of these patients, with its position and its truth."""
    indices = plan.members(patients)
    members = [plan.cohort.members[index] for index in indices]
    counts = [len(plan.labels[index]) for index in indices]
    return pd.DataFrame(
        {
            "patient": np.repeat([member.patient for member in members], counts),
            "scan": np.repeat([member.visit for member in members], counts),
            "slice": np.concatenate([np.arange(count) for count in counts]),
            "position": np.concatenate([plan.cohort.scan(i).slice_positions for i in indices]),
            "truth": np.concatenate([plan.labels[i][:, column] for i in indices], dtype=float),
        }
    )


def _with_intensities(plan: Plan, predictions: pd.DataFrame) -> pd.DataFrame:
    """Add the brightness of each slice's segmented lesions in the source, relative to tissue."""
    names = [target.name for target in plan.study.binary_targets if target.source == LESION]
    rows, protocol = [], plan.arms[plan.study.reference].cards[0].protocol
    for index in plan.members(set(predictions["patient"])) if names else []:
        member, scan = plan.cohort.members[index], plan.cohort.scan(index)
        if (segmentation := plan.cohort.segmentation(index)) is not None:
            contrasts, frames = locate_images(protocol, scan)
            volume = segmented_volume(scan, segmentation, contrasts[0], frames[0])
            for name, by_slice in product(names, enumerate(volume.relative_intensities().round(4))):
                rows.append((name, member.patient, member.visit, *by_slice))
    if not rows:
        return predictions
    table = pd.DataFrame(rows, columns=["target", *CASE, INTENSITY]).astype({"slice": "Int64"})
    return predictions.merge(table, how="left")
