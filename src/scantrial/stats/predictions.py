"""A table of predictions, checked and arranged so that arms can be compared row for row."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from scantrial.base.errors import InputError
from scantrial.base.tables import PATIENT_COLUMNS, has_columns, read_table

CASE = ["patient", "scan", "slice"]
AREA, INTENSITY = "lesion_area_mm2", "lesion_intensity"
CLASS, DICE = "class", "dice"
IMAGE_METRICS = ("psnr", "ssim", "nmse")
ABSTAINED = "abstained"  # 1 where the model would have answered "cannot assess", and otherwise 0
FOLD = "fold"  # empty for a reader that was not trained for the trial
POSITION_SCORE = "position_score"  # from the slice's position alone, fitted on other patients
FRONTIER, FRONTIER_STEP = "frontier", "frontier_step"  # an arm's sequence, and its place in that
SCAN_TIME = "scan_time_s"
READER = "reader"  # who gave the score, in a study with several readers
MIN_DISTINCT_NUMBERS = 6  # distinct values: fewer may be the codes of classes

_NUMERIC = (DICE, "truth", "score", "threshold", "scan", "slice", "repeat", AREA, INTENSITY)
_NUMERIC_OF_A_RUN = (ABSTAINED, POSITION_SCORE, FRONTIER_STEP, SCAN_TIME)
_DEFAULTS = {"target": "target", "scan": 0, "slice": -1, "repeat": 0}

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Readings:
    """One arm's predictions of one binary target, in an order that depends on the cases alone.

    Attributes:
        cases: (rows,) the patient, scan and slice.
        patient: (rows,) codes that count from 0.
        truth: (rows,) whether the finding is there.
        score: (repeats, rows).
        call: (repeats, rows) whether the score reaches its threshold, if there is one.
        area_mm2: (rows,) of the slice's largest lesion.
        intensity: (rows,) of its lesions, relative to tissue.
        abstained: (rows,) the fraction of repeats that could not assess the case.
        position_score: (rows,) the score of slice position alone, if the table has it.
        fold: (rows,) a code for the fold that tested the case.
        fits: how many trained models made the scores, which is 0 for a fixed reader.
    """

    cases: pd.MultiIndex
    patient: NDArray[np.int64]
    truth: NDArray[np.bool_]
    score: Floats
    call: NDArray[np.bool_] | None
    area_mm2: Floats | None
    intensity: Floats | None
    abstained: Floats
    position_score: Floats | None
    fold: NDArray[np.int64]
    fits: int

    def select(self, rows: NDArray[np.bool_]) -> "Readings":
        """Return the readings of some rows. Patients keep their codes."""

        def subset(column: Floats | None) -> Floats | None:
            return None if column is None else column[rows]

        return Readings(
            cases=self.cases[rows],
            patient=self.patient[rows],
            truth=self.truth[rows],
            score=self.score[:, rows],
            call=None if self.call is None else self.call[:, rows],
            area_mm2=subset(self.area_mm2),
            intensity=subset(self.intensity),
            abstained=self.abstained[rows],
            position_score=subset(self.position_score),
            fold=self.fold[rows],
            fits=self.fits,
        )


def read_predictions(path: Path, numbers: Collection[str] = ()) -> pd.DataFrame:
    """Read anyone's predictions. Only `arm`, `patient`, `truth` and `score` are required.

    Args:
        path: a CSV file. A table of image quality has `psnr`, `ssim` and `nmse` in place of the
            truth and score, and one of segmentations has `dice`.
        numbers: targets that may have any truth, however few its values.
    """
    *other_headers, usual_header = (
        {"arm": ["arm"], "patient": PATIENT_COLUMNS} | {name: [name] for name in names}
        for names in (IMAGE_METRICS, [DICE], ["truth", "score"])
    )
    header = next((header for header in other_headers if has_columns(path, header)), usual_header)
    table = read_table(path, header)
    frame = pd.DataFrame(index=table.cells.index)
    for column in ("arm", "patient", "target"):
        if column in table:
            table.refuse(column, table.cells[column] == "", "Fill it in.")
            frame[column] = table.names(column)
    for column in (CLASS, FOLD, FRONTIER, READER):
        if column in table:
            frame[column] = table.names(column).mask(table.cells[column] == "")
    for column in (*_NUMERIC, *_NUMERIC_OF_A_RUN, *IMAGE_METRICS):
        if column in table:
            frame[column] = table.numbers(column)
    if "truth" not in frame or "score" not in frame:
        return frame
    known = frame["truth"].notna()
    is_number = target_names(frame).isin(number_targets(frame, numbers))
    remedy = "Write 0 or 1, or leave it empty. If the target is a number, give it a margin."
    table.refuse("truth", known & ~is_number & ~frame["truth"].isin([0, 1]), remedy)
    table.refuse("score", known & frame["score"].isna(), "Each known truth needs a score.")
    return frame


def target_names(frame: pd.DataFrame) -> pd.Series:
    """Return each row's target. A table that names none has one, called "target"."""
    return frame["target"] if "target" in frame else pd.Series(_DEFAULTS["target"], frame.index)


def number_targets(frame: pd.DataFrame, named: Collection[str]) -> list[str]:
    """Return the targets whose truth is not 0 or 1, and either has many values or is `named`."""
    if "truth" not in frame:
        return []
    targets = target_names(frame)
    not_binary = targets[frame["truth"].notna() & ~frame["truth"].isin([0, 1])].unique()
    counts = {target: frame.loc[targets == target, "truth"].nunique() for target in not_binary}
    return [
        name for name, count in counts.items() if name in named or count >= MIN_DISTINCT_NUMBERS
    ]


def arrange(frame: pd.DataFrame, source: object) -> dict[str, dict[str, Readings]]:
    """Return the readings of binary targets, by arm and target.

    Args:
        frame: the predictions. Rows whose truth is unknown are left out.
        source: what error messages call the table.
    """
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
        readings.setdefault(str(arm), {})[str(target)] = _to_readings(rows, where)
    return readings


def with_defaults(frame: pd.DataFrame, source: object) -> pd.DataFrame:
    """Return the table with the optional columns that every kind of target uses filled in."""
    if FOLD not in frame:  # repeats show that the readers were trained, on one split
        frame = frame.assign(**{FOLD: 0 if "repeat" in frame else np.nan})
    if ABSTAINED in frame and not frame[ABSTAINED].dropna().isin([0, 1]).all():
        raise InputError(
            f"{source}: the column '{ABSTAINED}' has a value other than 0 and 1. Write 1 where the "
            "reader could not assess the case, and otherwise 0."
        )
    filled = {
        column: frame[column].fillna(default) if column in frame else default
        for column, default in _DEFAULTS.items()
    }
    abstained = frame[ABSTAINED].astype(float).fillna(0) if ABSTAINED in frame else 0.0
    return frame.assign(**filled, **{ABSTAINED: abstained})


def with_cases(frame: pd.DataFrame, source: object, within: Sequence[str] = ()) -> pd.DataFrame:
    """Return the table with every column that names a case, and check that each has one truth.

    Args:
        frame: the predictions.
        source: what error messages call the table.
        within: columns for each of whose values a case has a row of its own.
    """
    has_slices = "slice" in frame
    frame = with_defaults(frame, source)
    if not has_slices:  # then a patient's rows pair up in the order given
        frame["slice"] = frame.groupby(
            ["arm", "target", "patient", "scan", "repeat", *within]
        ).cumcount()
    repeated = frame.duplicated(["arm", "target", *CASE, "repeat", *within])
    if repeated.any():
        raise InputError(
            f"{source}: row {repeated.idxmax()} repeats an earlier row's arm, patient, slice and "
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


def count_fits(rows: pd.DataFrame) -> int:
    """Return how many trained models made one arm's rows, which is 0 for a fixed reader."""
    if rows[FOLD].isna().all() and rows["repeat"].nunique() == 1:
        return 0
    return len(rows[[FOLD, "repeat"]].drop_duplicates())


def _to_readings(rows: pd.DataFrame, where: str) -> Readings:
    rows = rows.sort_values(["repeat", *CASE])
    repeats = rows["repeat"].nunique()
    cases = rows.drop_duplicates(CASE)
    if len(cases) * repeats != len(rows):
        raise InputError(f"{where}: the repeats cover different cases. Give each the same rows.")

    def by_repeat(column: str) -> Floats:
        return rows[column].to_numpy(float).reshape(repeats, -1)

    def by_case(column: str) -> Floats | None:
        return cases[column].to_numpy(float, na_value=np.nan) if column in cases else None

    def is_complete(column: str) -> bool:
        return column in rows and bool(rows[column].notna().all())

    return Readings(
        cases=pd.MultiIndex.from_frame(cases[CASE]),
        patient=pd.factorize(cases["patient"])[0],
        truth=cases["truth"].to_numpy(float) == 1,
        score=by_repeat("score"),
        call=by_repeat("score") >= by_repeat("threshold") if is_complete("threshold") else None,
        area_mm2=by_case(AREA),
        intensity=by_case(INTENSITY),
        abstained=by_repeat(ABSTAINED).mean(axis=0),
        position_score=by_case(POSITION_SCORE) if is_complete(POSITION_SCORE) else None,
        fold=pd.factorize(cases[FOLD])[0],
        fits=count_fits(rows),
    )
