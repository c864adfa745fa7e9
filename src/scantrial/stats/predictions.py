"""A table of predictions, checked and arranged so that arms can be compared row for row."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from scantrial.base.errors import InputError
from scantrial.base.tables import PATIENT, has_columns, read_table
from scantrial.stats.image_quality import METRICS

CASE = ["patient", "scan", "slice"]
AREA, INTENSITY = "lesion_area_mm2", "lesion_intensity"
CLASS, DICE = "class", "dice"
ABSTAINED = "abstained"  # 1 where the model would have answered "cannot assess", and otherwise 0
LEAST_OF_A_NUMBER = 6  # distinct values: fewer may be the codes of classes
_DEFAULTS = {"target": "target", "scan": 0, "slice": -1, "repeat": 0}


@dataclass(frozen=True)
class Readings:
    """One arm's predictions of one target, in an order that depends on the cases alone."""

    cases: pd.MultiIndex  # (patient, scan, slice)
    patient: NDArray[np.int64]  # (rows,) counting from 0
    truth: NDArray[np.bool_]  # (rows,)
    score: NDArray[np.float64]  # (repeats, rows)
    call: NDArray[np.bool_] | None  # (repeats, rows)
    area_mm2: NDArray[np.float64] | None  # (rows,) of the slice's largest lesion
    intensity: NDArray[np.float64] | None = None  # (rows,) of its lesions, relative to tissue


def read_predictions(path: Path, numbers: Collection[str] = ()) -> pd.DataFrame:
    """Read anyone's predictions. Only `arm`, `patient`, `truth` and `score` are required.

    A table of image quality has `psnr`, `ssim` and `nmse` in place of the last two, and one of
    outlines has `dice`. The targets `numbers` may have any truth, however few its values.
    """
    who = {"arm": ["arm"], "patient": PATIENT}
    *others, findings = (
        who | {name: [name] for name in own} for own in (METRICS, [DICE], ["truth", "score"])
    )
    table = read_table(path, next((own for own in others if has_columns(path, own)), findings))
    frame = pd.DataFrame(index=table.cells.index)
    for column in ("arm", "patient", "target"):
        if column in table:
            table.refuse(column, table.cells[column] == "", "Fill it in.")
            frame[column] = table.names(column)
    if CLASS in table:
        frame[CLASS] = table.names(CLASS).mask(table.cells[CLASS] == "")
    for column in (
        DICE,
        "truth",
        "score",
        "threshold",
        "scan",
        "slice",
        "repeat",
        AREA,
        INTENSITY,
        *METRICS,
    ):
        if column in table:
            frame[column] = table.numbers(column)
    if "truth" not in frame or "score" not in frame:
        return frame
    known = frame["truth"].notna()
    free = frame.get("target", pd.Series("target", frame.index)).isin(
        number_targets(frame, numbers)
    )
    remedy = "Write 0 or 1, or leave it empty. If the target is a number, give it a margin."
    table.refuse("truth", known & ~free & ~frame["truth"].isin([0, 1]), remedy)
    table.refuse("score", known & frame["score"].isna(), "Each known truth needs a score.")
    return frame


def number_targets(frame: pd.DataFrame, named: Collection[str]) -> list[str]:
    """Those whose truth is not 0 or 1, and either has many values or is `named`."""
    if "truth" not in frame:
        return []
    targets = frame["target"] if "target" in frame else pd.Series("target", frame.index)
    odd = targets[frame["truth"].notna() & ~frame["truth"].isin([0, 1])].unique()
    counts = {target: frame.loc[targets == target, "truth"].nunique() for target in odd}
    return [t for t, count in counts.items() if t in named or count >= LEAST_OF_A_NUMBER]


def arrange(frame: pd.DataFrame, source: object) -> dict[str, dict[str, Readings]]:
    """Readings by arm and target. Rows whose truth is unknown are left out."""
    if missing := {"arm", "patient", "truth", "score"} - set(frame):
        raise InputError(f"{source} lacks the columns {sorted(missing)}. Add them.")
    frame = frame[frame["truth"].notna()]
    if frame.empty:
        raise InputError(f"{source} has no row with a known truth. Fill in 'truth' with 0 or 1.")
    if not frame["truth"].isin([0, 1]).all() or frame["score"].isna().any():
        raise InputError(f"{source} needs a truth of 0 or 1 and a score in each row.")
    frame = with_cases(frame, source)
    readings: dict[str, dict[str, Readings]] = {}
    for (arm, target), rows in frame.groupby(["arm", "target"], sort=False):
        where = f"{source}: arm '{arm}', target '{target}'"
        readings.setdefault(str(arm), {})[str(target)] = _readings(rows, where)
    return readings


def with_cases(frame: pd.DataFrame, source: object, within: Sequence[str] = ()) -> pd.DataFrame:
    """With every column that names a case. Each may have one row, for each value of `within`."""
    has_slices = "slice" in frame
    frame = frame.assign(
        **{
            column: frame[column].fillna(default) if column in frame else default
            for column, default in _DEFAULTS.items()
        }
    )
    if not has_slices:  # then a patient's rows pair up in the order given
        frame["slice"] = frame.groupby(
            ["arm", "target", "patient", "scan", "repeat", *within]
        ).cumcount()
    twice = frame.duplicated(["arm", "target", *CASE, "repeat", *within])
    if twice.any():
        raise InputError(
            f"{source}: row {twice.idxmax()} repeats an earlier row's arm, patient, slice and "
            "target. Remove it, or tell the two apart with a 'scan' or 'repeat' column."
        )
    truth = frame.reindex(columns=["truth"])["truth"].astype(float).fillna(0)
    by_case = truth.groupby([frame[column] for column in ("target", *CASE, *within)])
    disputed = by_case.transform("first") != truth
    if disputed.any():
        raise InputError(
            f"{source}: row {disputed.idxmax()} has another truth than an earlier row for the "
            "same patient, slice and target. The truth must be the same in every arm."
        )
    return frame


def _readings(rows: pd.DataFrame, where: str) -> Readings:
    rows = rows.sort_values(["repeat", *CASE])
    repeats = rows["repeat"].nunique()
    cases = rows.drop_duplicates(CASE)
    if len(cases) * repeats != len(rows):
        raise InputError(f"{where}: the repeats cover different cases. Give each the same rows.")
    score = rows["score"].to_numpy(float).reshape(repeats, -1)
    call = None
    if "threshold" in rows and rows["threshold"].notna().all():
        call = score >= rows["threshold"].to_numpy(float).reshape(repeats, -1)
    return Readings(
        cases=pd.MultiIndex.from_frame(cases[CASE]),
        patient=pd.factorize(cases["patient"])[0],
        truth=cases["truth"].to_numpy(float) == 1,
        score=score,
        call=call,
        area_mm2=cases[AREA].to_numpy(float, na_value=np.nan) if AREA in cases else None,
        intensity=cases[INTENSITY].to_numpy(float, na_value=np.nan) if INTENSITY in cases else None,
    )
