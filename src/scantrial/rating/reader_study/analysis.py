"""Unblinds a reader study's answers, and writes what they show."""

from pathlib import Path
from typing import ClassVar

import pandas as pd

from scantrial.base.errors import InputError
from scantrial.base.files import Document, PathLike, digest, refuse_replacing_foreign, write_text
from scantrial.base.tables import write_table
from scantrial.rating.answers import AnswerSheet, AnswerStore
from scantrial.rating.questionnaire import Questionnaire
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


class ReaderStudyAnalysis(Document):
    """A reader study's results.

    Attributes:
        finished: whether everyone who has started has answered everything.
        raters: by name, how many of the `pictures` they have answered in full.
        arms: summaries by arm, and then by question.
        fingerprint: changes if any answer does.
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


_OUTPUT_FILES = (REPORT_FILE, ANSWERS_FILE, ReaderStudyAnalysis.FILE)


def analyse_rating(folder: PathLike, *, force: bool = False) -> ReaderStudyAnalysis:
    """Analyse the answers so far, into the folder's report.html, answers.csv and analysis.json.

    Args:
        folder: a folder from `prepare_rating`. It may be served meanwhile.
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
    answers = _unblind(questionnaire, key, sheets)
    analysis = _analyse(questionnaire, key, sheets, answers)
    if force or not _is_written(analysis, path):
        _refuse_replacing(path, questionnaire.title, force)
        page = render(
            "reader-study.html",
            analysis=analysis,
            booklet=questionnaire,
            key=key,
            alpha=ALPHA,
            lesion=LESION,
        )
        write_table(path / ANSWERS_FILE, answers)
        write_text(path / REPORT_FILE, page)
        analysis.write(path)
    return analysis


def _is_written(analysis: ReaderStudyAnalysis, folder: Path) -> bool:
    has_all_files = all((folder / name).is_file() for name in _OUTPUT_FILES)
    return has_all_files and ReaderStudyAnalysis.read(folder) == analysis


def _refuse_replacing(folder: Path, title: str, force: bool) -> None:
    refuse_replacing_foreign(folder / ANSWERS_FILE, "rater,patient,arm,level,slice,")
    refuse_replacing_foreign(folder / REPORT_FILE, f"<title>{title}</title>")
    ReaderStudyAnalysis.refuse_foreign(folder)
    for name in _OUTPUT_FILES:
        if (folder / name).exists() and not force:
            raise InputError(
                f"{folder / name} is from an earlier analysis. Pass --force to replace it."
            )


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


def _analyse(
    questionnaire: Questionnaire,
    key: UnblindingKey,
    sheets: list[AnswerSheet],
    answers: pd.DataFrame,
) -> ReaderStudyAnalysis:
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
    tests = compare_arms(answers, key.arms, questions)
    return ReaderStudyAnalysis(
        finished=is_finished,
        status=status,
        patients=len({origin.patient for origin in key.origins.values()}),
        pictures=picture_count,
        raters=rated_counts,
        arms=summaries,
        tests=tests,
        notes=_sample_size_notes(tests) + key.notes,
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
