"""The tables of a run: `predictions.csv`, `patients.csv` and `slices.csv`."""

import numpy as np
import pandas as pd

from scantrial.acquisition.prepared import outlined
from scantrial.data.targets import LESION
from scantrial.stats.floor import score_by_position
from scantrial.stats.image_quality import METRICS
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
from scantrial.trial.fit import Fit
from scantrial.trial.plan import Plan

_FOR_VERDICTS = (POSITION_SCORE, SCAN_TIME, FRONTIER, FRONTIER_STEP)
_COLUMNS = ["arm", "patient", "slice", "target", "truth", "score", "scan", AREA, "threshold"]
_COLUMNS += [*METRICS, FOLD, "repeat", INTENSITY, CLASS, DICE, ABSTAINED, *_FOR_VERDICTS]


def predictions_table(plan: Plan, fits: list[Fit]) -> pd.DataFrame:
    """Return every test prediction of these fits, with all else that the verdicts rest on.

    Args:
        plan: the run's plan.
        fits: in the order of the plan's splits. An arm's scan time is that of its last fit.
    """
    tables = [rows for fit in fits if fit.test for rows in fit.predictions()]
    rows = _with_intensities(plan, pd.concat(tables, ignore_index=True))
    return _in_file_order(_with_design(plan, fits, _with_position_scores(plan, rows)))


def patients_table(tested: list[Fit]) -> pd.DataFrame | None:
    """Return each test scan's score for the slice-level targets, if any has one."""
    tables = [rows for fit in tested for rows in fit.patient_calls()]
    return _in_file_order(pd.concat(tables, ignore_index=True)) if tables else None


def slices_table(tested: list[Fit]) -> pd.DataFrame | None:
    """Return each test slice's score for the patient-level targets, if there are any."""
    tables = [rows for fit in tested for rows in fit.slice_scores()]
    if not tables:
        return None
    return _in_file_order(pd.concat(tables, ignore_index=True)).drop(columns="truth")


def _in_file_order(rows: pd.DataFrame) -> pd.DataFrame:
    """Order the columns, and drop the optional ones that say nothing."""
    rows = rows.reindex(columns=_COLUMNS)
    optional = (AREA, INTENSITY, "threshold", CLASS, DICE, ABSTAINED, *METRICS, *_FOR_VERDICTS)
    unused = [name for name in optional if rows[name].isna().all()]
    return rows.drop(columns=unused + [name for name in ("scan", "repeat") if not rows[name].any()])


def _with_design(plan: Plan, fits: list[Fit], predictions: pd.DataFrame) -> pd.DataFrame:
    """Add each arm's scan time, and its place in a frontier's order of testing."""
    last_fits = {fit.name: fit for fit in fits if fit.repeat == 0}
    times_s = {arm: fit.acquisition.cost().scan_time_s for arm, fit in last_fits.items()}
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
    for target, finding in enumerate(plan.study.findings):
        for split in plan.splits:
            if split.test and plan.levels[target] == "slice":
                seen = _list_slices(plan, split.train + split.validation, target).dropna()
                test = _list_slices(plan, split.test, target)
                test[POSITION_SCORE] = score_by_position(
                    seen["position"].to_numpy(),
                    seen["truth"].to_numpy(),
                    test["position"].to_numpy(),
                )
                tables.append(test[[*CASE, POSITION_SCORE]].assign(target=finding.name))
    if not tables:
        return predictions
    return predictions.merge(pd.concat(tables).astype({"slice": "Int64"}), how="left")


def _list_slices(plan: Plan, patients: tuple[str, ...], target: int) -> pd.DataFrame:
    """Return a row for each slice of these patients, with its position and its truth."""
    indices = plan.members(patients)
    members = [plan.cohort.members[index] for index in indices]
    counts = [len(plan.truth[index]) for index in indices]
    return pd.DataFrame(
        {
            "patient": np.repeat([member.patient for member in members], counts),
            "scan": np.repeat([member.visit for member in members], counts),
            "slice": np.concatenate([np.arange(count) for count in counts]),
            "position": np.concatenate([plan.cohort.scan(i).slice_positions for i in indices]),
            "truth": np.concatenate([plan.truth[i][:, target] for i in indices], dtype=float),
        }
    )


def _with_intensities(plan: Plan, predictions: pd.DataFrame) -> pd.DataFrame:
    """With the brightness of each slice's outlined lesions in the source, relative to tissue."""
    rows, grid = [], plan.starts[plan.study.reference][0]
    names = [finding.name for finding in plan.study.findings if finding.source == LESION]
    for index in plan.members(set(predictions["patient"])) if names else []:
        if lesions := outlined(plan.cohort, index, grid):
            member, values = plan.cohort.members[index], lesions.relative_intensities().round(4)
            rows += [
                (n, member.patient, member.visit, *own) for n in names for own in enumerate(values)
            ]
    if not rows:
        return predictions
    table = pd.DataFrame(rows, columns=["target", *CASE, INTENSITY]).astype({"slice": "Int64"})
    return predictions.merge(table, how="left")
