"""Unblinds a reader study's answers, and writes what they show."""

from pathlib import Path
from typing import ClassVar

import pandas as pd

from scantrial.base.errors import InputError
from scantrial.base.files import Document, PathLike, digest, refuse_replacing_foreign, write_text
from scantrial.base.tables import write_table
from scantrial.rating.answers import AnswerSheet, AnswerStore
from scantrial.rating.questionnaire import Questionnaire
from scantrial.rating.reader_study.detection_analysis import (
    DetectionResults,
    analyse_detection,
    list_detection_notes,
    tabulate_readings,
)
from scantrial.rating.reader_study.key import LESION, UnblindingKey
from scantrial.rating.reader_study.statistics import (
    ALPHA,
    AnswerSummary,
    PairedTest,
    compare_arms,
    min_patients,
    summarise_answers,
)
from scantrial.report.page import render

REPORT_FILE, ANSWERS_FILE = "report.html", "answers.csv"
MARKS_FILE, READINGS_FILE = "marks.csv", "readings.csv"
_MARK_COLUMNS = ["rater", "patient", "arm", "level", "slice", "row", "column"]


class ReaderStudyAnalysis(Document):
    """A reader study's results.

    Attributes:
        finished: whether everyone who has started has answered everything.
        raters: by name, how many of the `pictures` they have answered in full.
        arms: summaries by arm, and then by question.
        tests: those of a study of single slices.
        detection: a detection study's results, once a reader has finished.
        fingerprint: changes if any answer or mark does.
    """

    KIND: ClassVar[str] = "reader-study-analysis"
    FILE: ClassVar[str] = "analysis.json"

    finished: bool
    status: str
    patients: int
    pictures: int
    raters: dict[str, int]
    arms: dict[str, dict[str, AnswerSummary]]
    tests: list[PairedTest]
    notes: list[str]
    fingerprint: str
    detection: DetectionResults | None = None


def analyse_rating(folder: PathLike, *, force: bool = False) -> ReaderStudyAnalysis:
    """Analyse the answers so far, into the folder's report.html, answers.csv and analysis.json.

    Any marks go to marks.csv, and a detection study's scores to readings.csv, for `compare`.

    Args:
        folder: a folder from `prepare_rating` or `prepare_detection`. It may be served meanwhile.
        force: whether to replace an analysis of earlier answers.

    Example:
        >>> analyse_rating("ratings/mine").arms["3 T"]["quality"].mean  # doctest: +SKIP
        1.8
    """
    path = Path(folder)
    store, key = AnswerStore(path), UnblindingKey.read(path)
    questionnaire, sheets = store.questionnaire, store.read_sheets()
    if set(key.origins) != {item.id for item in questionnaire.items}:
        raise InputError(
            f"{path / UnblindingKey.FILE} is another study's. Put this study's key back."
        )
    if not any(sheet.answers for sheet in sheets):
        raise InputError(f"{path} has no answers yet. Collect some with: scantrial rate serve")
    answers, marks = _unblind(questionnaire, key, sheets), _unblind_marks(key, sheets)
    analysis = _summarise(questionnaire, key, sheets, answers)
    tables = {ANSWERS_FILE: answers}
    if any(sheet.marks for sheet in sheets):
        tables[MARKS_FILE] = marks
        analysis.fingerprint = digest(analysis.fingerprint, marks.to_csv())
    if plan := key.detection:
        readers = [name for name, count in analysis.raters.items() if count == analysis.pictures]
        if readers:
            readings = tables[READINGS_FILE] = tabulate_readings(answers, key, plan, readers)
            analysis.detection = analyse_detection(path, key, plan, readings, marks)
        notes = list_detection_notes(analysis.detection, len(sheets) - len(readers))
    else:
        analysis.tests = compare_arms(answers, key.arms, questionnaire.questions)
        notes = _sample_size_notes(analysis.tests)
    analysis.notes = notes + key.notes

    files = [path / name for name in (REPORT_FILE, *tables, ReaderStudyAnalysis.FILE)]
    is_written = not force and all(map(Path.is_file, files)) and analysis.read(path) == analysis
    if not is_written:
        _refuse_foreign_files(path, questionnaire.title, tables)
        if not force and (earlier := next(filter(Path.exists, files), None)):
            raise InputError(f"{earlier} is from an earlier analysis. Pass --force to replace it.")
        page = render(
            "detection-study.html" if plan else "reader-study.html",
            analysis=analysis,
            booklet=questionnaire,
            key=key,
            alpha=ALPHA,
            lesion=LESION,
        )
        for name, table in tables.items():
            write_table(path / name, table)
        write_text(path / REPORT_FILE, page)
        analysis.write(path)
    return analysis


def _refuse_foreign_files(folder: Path, title: str, tables: dict[str, pd.DataFrame]) -> None:
    for name, table in tables.items():
        refuse_replacing_foreign(folder / name, ",".join(table.columns[:5]) + ",")
    refuse_replacing_foreign(folder / REPORT_FILE, f"<title>{title}</title>")
    ReaderStudyAnalysis.refuse_foreign(folder)


def _unblind(
    questionnaire: Questionnaire, key: UnblindingKey, sheets: list[AnswerSheet]
) -> pd.DataFrame:
    """Return a row for each rater and each picture that they have started to rate."""
    questions = [question.name for question in questionnaire.questions]
    rows = []
    for sheet in sheets:
        for item, answers in sheet.answers.items():
            if not answers:
                continue
            values = dict.fromkeys(questions) | sheet.values_of(item)
            time = max(answer.time for answer in answers.values()).isoformat()
            origin = key.origins[item].model_dump()
            rows.append({"rater": sheet.rater, **origin, **values, "time": time})
    table = pd.DataFrame(rows).astype(dict.fromkeys(questions, "Int64"))
    return table.sort_values(["rater", "patient", "level", "arm"], ignore_index=True)


def _unblind_marks(key: UnblindingKey, sheets: list[AnswerSheet]) -> pd.DataFrame:
    """Return a row for each mark, with the slice, row and column of the scan as it is stored."""
    rows = [
        (sheet.rater, origin.patient, origin.arm, origin.level, *key.placements[item].locate(mark))
        for sheet in sheets
        for item, origin in key.origins.items()
        for mark in sheet.marks.get(item, [])
    ]
    return pd.DataFrame(sorted(rows), columns=_MARK_COLUMNS)


def _summarise(
    questionnaire: Questionnaire,
    key: UnblindingKey,
    sheets: list[AnswerSheet],
    answers: pd.DataFrame,
) -> ReaderStudyAnalysis:
    """Return the counts and summaries that every kind of study has."""
    questions, picture_count = questionnaire.questions, len(questionnaire.items)
    rated_counts = {
        sheet.rater: sum(len(item) == len(questions) for item in sheet.answers.values())
        for sheet in sheets
    }
    is_finished = all(count == picture_count for count in rated_counts.values())
    raters = "1 rater" if len(sheets) == 1 else f"{len(sheets)} raters"
    if is_finished:
        status = f"Finished: {raters} rated all {picture_count} pictures."
    else:
        status = (
            f"Not finished: {sum(rated_counts.values())} of {picture_count * len(sheets)} ratings "
            f"are in, from {raters}. These results are provisional."
        )
    summaries = {
        arm: {question.name: summarise_answers(answers, arm, question) for question in questions}
        for arm in key.arms
    }
    return ReaderStudyAnalysis(
        finished=is_finished,
        status=status,
        patients=len({origin.patient for origin in key.origins.values()}),
        pictures=picture_count,
        raters=rated_counts,
        arms=summaries,
        tests=[],
        notes=[],
        fingerprint=digest(answers.to_csv()),
    )


def _sample_size_notes(tests: list[PairedTest]) -> list[str]:
    patient_counts = [test.patients for test in tests if test.patients]
    if not patient_counts:
        return ["No rater has rated the same slice in two arms, so nothing is tested."]
    test_count = len(patient_counts)
    if max(patient_counts) >= min_patients(test_count):
        return []
    return [
        f"Too few patients for any test to show a difference, however large: {test_count} "
        f"corrected tests need at least {min_patients(test_count)}, and these have "
        f"{max(patient_counts)}."
    ]
