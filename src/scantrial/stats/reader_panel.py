"""Several readers' ratings of one arm, arranged for the multi-reader, multi-case analysis."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from scantrial.base.errors import InputError, format_list
from scantrial.stats.obuchowski_rockette import ReaderFigures
from scantrial.stats.predictions import (
    ABSTAINED,
    CASE,
    READER,
    Readings,
    arrange,
    with_cases,
)
from scantrial.stats.roc import roc_area

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Panel:
    """The readers of one arm and target.

    Attributes:
        readings: by reader, in the order of their names.
        patients: those of every reader and arm of the target, so that arms can be subtracted.
    """

    readings: Mapping[str, Readings]
    patients: pd.Index

    def rows(self) -> pd.DataFrame:
        """Return the `patient` and `truth` of each case that any reader read."""
        cases = (
            r.cases.to_frame(index=False).assign(truth=r.truth) for r in self.readings.values()
        )
        return pd.concat(cases).drop_duplicates(CASE)

    def areas(self) -> ReaderFigures:
        """Return the readers' AUROCs, with DeLong's covariances, clustered by patient."""
        return self._gather(lambda r: measure_area(r.truth, r.score, r.patient))

    def rates(self, truth: bool) -> ReaderFigures:
        """Return the readers' sensitivities if `truth` is true, and else their specificities."""
        return self._gather(lambda readings: _measure_rate(readings, truth))

    def _gather(self, measure: Callable[[Readings], tuple[float, Floats, int]]) -> ReaderFigures:
        values, contributions, counts = zip(*map(measure, self.readings.values()), strict=True)
        on_all_patients = np.zeros((len(values), len(self.patients)))
        for index, readings in enumerate(self.readings.values()):
            columns = self.patients.get_indexer(readings.cases.unique("patient"))
            on_all_patients[index, columns] = contributions[index]
        return ReaderFigures(np.array(values), on_all_patients, min(counts))


def measure_area(
    truth: NDArray[np.bool_], score: Floats, patient: NDArray[np.int64]
) -> tuple[float, Floats, int]:
    """Return an AUROC, each patient's contribution to its error, and the rarer class's patients."""
    area = roc_area(truth, score, patient)
    contributions = np.zeros(len(area.has_positive))
    contributions[area.has_positive] += _unbias(area.from_positives)
    contributions[area.has_negative] += _unbias(area.from_negatives)
    rarer = min(len(area.from_positives), len(area.from_negatives))
    return float(area.repeats.mean()), contributions, rarer


def _measure_rate(readings: Readings, truth: bool) -> tuple[float, Floats, int]:
    """Return the same for the fraction of right calls among the cases with this truth."""
    assert readings.call is not None
    in_class = readings.truth == truth
    right = (readings.call == truth).mean(axis=0)
    rate = float(right[in_class].mean())
    contributions = np.bincount(readings.patient, in_class * (right - rate)) / in_class.sum()
    has_class = np.bincount(readings.patient, in_class) > 0
    contributions[has_class] = _unbias(contributions[has_class])
    return rate, contributions, int(has_class.sum())


def _unbias(residuals: Floats) -> Floats:
    """Scale residuals so that their sum of squares has Bessel's correction."""
    return residuals * math.sqrt(len(residuals) / (len(residuals) - 1))


def has_several_readers(frame: pd.DataFrame) -> bool:
    """Whether some arm has several readers. A column that only names each arm's model has not."""
    if READER not in frame or "arm" not in frame:
        return False
    groups = [column for column in ("arm", "target") if column in frame]
    return bool((frame.groupby(groups)[READER].nunique() > 1).any())


def arrange_panels(frame: pd.DataFrame, source: object) -> dict[str, dict[str, Panel]]:
    """Return the panels by arm and target. Every reader of a target must have read every arm.

    Args:
        frame: the ratings. Rows whose truth is unknown are left out.
        source: what error messages call the table.
    """
    frame = _check_rows(frame, source)
    panels: dict[str, dict[str, Panel]] = {str(arm): {} for arm in frame["arm"].unique()}
    for target, rows in frame.groupby("target", sort=False):
        by_reader = {
            str(reader): arrange(reader_rows, f"{source}: reader '{reader}'")
            for reader, reader_rows in rows.groupby(READER)
        }
        if len(by_reader) < 2:
            raise InputError(
                f"{source}: the target '{target}' has only one reader, and another has several. "
                "Put it in a table of its own."
            )
        patients = pd.Index(rows["patient"].unique()).sort_values()
        for arm in map(str, rows["arm"].unique()):
            if absent := [reader for reader, arms in by_reader.items() if arm not in arms]:
                raise InputError(
                    f"{source}: arm '{arm}' has no rating of '{target}' by these readers: "
                    f"{format_list(absent)}. Each reader must read every arm. Add those ratings, "
                    "or leave those readers out."
                )
            readings = {reader: arms[arm][str(target)] for reader, arms in by_reader.items()}
            panels[arm][str(target)] = Panel(readings, patients)
    return panels


def _check_rows(frame: pd.DataFrame, source: object) -> pd.DataFrame:
    """Return the rows with a known truth, with every column that names a case."""
    is_binary = {"patient", "truth", "score"} <= set(frame) and "class" not in frame
    if not is_binary or set(frame["truth"].dropna()) != {0, 1}:
        raise InputError(
            f"{source} has several readers, and they can be compared only on a 'truth' of 0 and 1 "
            f"with a 'score'. To pool the readers, rename the column '{READER}'."
        )
    frame = frame[frame["truth"].notna()]
    if (is_unnamed := frame[READER].isna()).any():
        raise InputError(f"{source}: row {is_unnamed.idxmax()} names no reader. Fill it in.")
    frame = with_cases(frame.astype({READER: str}), source, within=[READER])
    if frame[ABSTAINED].any():
        raise InputError(
            f"{source} has several readers and abstentions, which their analysis cannot charge "
            f"for. Give each such case the score of 'unsure', and remove '{ABSTAINED}'."
        )
    disputed = frame.groupby(["target", *CASE])["truth"].transform("first") != frame["truth"]
    if disputed.any():
        raise InputError(
            f"{source}: row {disputed.idxmax()} has another truth than an earlier row for the "
            "same patient, slice and target. The truth must be the same for every reader."
        )
    return frame
