"""The tables of a run: `predictions.csv`, `patients.csv` and `slices.csv`."""

import pandas as pd

from scantrial.acquisition.prepared import outlined
from scantrial.data.targets import LESION
from scantrial.stats.image_quality import METRICS
from scantrial.stats.predictions import ABSTAINED, AREA, CASE, CLASS, DICE, INTENSITY
from scantrial.trial.fit import Fit
from scantrial.trial.plan import Plan

_COLUMNS = ["arm", "patient", "slice", "target", "truth", "score", "scan", AREA, "threshold"]
_COLUMNS += [*METRICS, "fold", "repeat", INTENSITY, CLASS, DICE, ABSTAINED]


def predictions_table(plan: Plan, tested: list[Fit]) -> pd.DataFrame:
    """Return every test prediction of these fits."""
    rows = pd.concat([rows for fit in tested for rows in fit.predictions()], ignore_index=True)
    return _in_file_order(_with_intensities(plan, rows))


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
    optional = (AREA, INTENSITY, "threshold", CLASS, DICE, ABSTAINED, *METRICS)
    unused = [name for name in optional if rows[name].isna().all()]
    return rows.drop(columns=unused + [name for name in ("scan", "repeat") if not rows[name].any()])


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
