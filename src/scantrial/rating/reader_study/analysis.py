"""Unblinding a reader study's answers, and writing what they show."""

from pathlib import Path
from typing import ClassVar

import pandas as pd

from scantrial.base.errors import InputError
from scantrial.base.files import Document, PathLike, digest, refuse_replacing_foreign, write_text
from scantrial.base.tables import write_table
from scantrial.rating.answers import AnswerStore, Sheet
from scantrial.rating.booklet import Booklet
from scantrial.rating.reader_study import statistics
from scantrial.rating.reader_study.key import LESION, Key
from scantrial.rating.reader_study.statistics import ALPHA, PairedTest, Summary
from scantrial.report.page import render

REPORT, ANSWERS = "report.html", "answers.csv"


class Analysis(Document):
    """A reader study's results.

    Attributes:
        finished: whether everyone who has begun has answered everything.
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
    arms: dict[str, dict[str, Summary]]
    tests: list[PairedTest]
    notes: list[str]
    fingerprint: str


def analyse_rating(folder: PathLike, *, force: bool = False) -> Analysis:
    """Analyse the answers so far, into the folder's report.html, answers.csv and analysis.json.

    The study may be served meanwhile. Replacing an analysis of other answers needs `force`.
    """
    path = Path(folder)
    store, key = AnswerStore(path), Key.read(path)
    booklet, sheets = store.booklet, store.sheets()
    if set(key.origins) != {item.id for item in booklet.items}:
        raise InputError(f"{path / Key.FILE} is another study's. Put this study's key back.")
    if not any(sheet.answers for sheet in sheets):
        raise InputError(f"{path} has no answers yet. Collect some with: scantrial rate serve")
    answers = _unblinded(booklet, key, sheets)
    analysis = _analysis(booklet, key, sheets, answers)
    if force or not _is_written(analysis, path):
        refuse_replacing_foreign(path / ANSWERS, "rater,patient,arm,level,slice,")
        refuse_replacing_foreign(path / REPORT, f"<title>{booklet.title}</title>")
        Analysis.refuse_foreign(path)
        for name in (REPORT, ANSWERS, Analysis.FILE):
            if (path / name).exists() and not force:
                raise InputError(
                    f"{path / name} is from an earlier analysis. Pass --force to replace it."
                )
        write_table(path / ANSWERS, answers)
        write_text(path / REPORT, _page(analysis, booklet, key))
        analysis.write(path)
    return analysis


def _is_written(analysis: Analysis, folder: Path) -> bool:
    whole = all((folder / name).is_file() for name in (REPORT, ANSWERS, Analysis.FILE))
    return whole and Analysis.read(folder) == analysis


def _unblinded(booklet: Booklet, key: Key, sheets: list[Sheet]) -> pd.DataFrame:
    """A row for each rater and each picture that they have begun."""
    names = [question.name for question in booklet.questions]
    rows = [
        {"rater": sheet.rater, **key.origins[item].model_dump()}
        | {name: given[name].value if name in given else None for name in names}
        | {"time": max(answer.time for answer in given.values()).isoformat()}
        for sheet in sheets
        for item, given in sheet.answers.items()
        if given
    ]
    table = pd.DataFrame(rows).astype(dict.fromkeys(names, "Int64"))
    return table.sort_values(["rater", "patient", "level", "arm"], ignore_index=True)


def _analysis(booklet: Booklet, key: Key, sheets: list[Sheet], answers: pd.DataFrame) -> Analysis:
    questions, pictures = booklet.questions, len(booklet.items)
    raters = {
        sheet.rater: sum(len(given) == len(questions) for given in sheet.answers.values())
        for sheet in sheets
    }
    done = sum(count == pictures for count in raters.values())
    who = f"{len(raters)} rater{'s' * (len(raters) > 1)}"
    status = f"Finished: {who} rated all {pictures} pictures."
    if done < len(raters):
        status = (
            f"Not finished: {sum(raters.values())} of {pictures * len(raters)} ratings are in, "
            f"from {who}. These results are provisional."
        )
    tests = statistics.paired_tests(answers, key.arms, questions)
    return Analysis(
        finished=done == len(raters),
        status=status,
        patients=len({origin.patient for origin in key.origins.values()}),
        pictures=pictures,
        raters=raters,
        arms={a: {q.name: statistics.summary(answers, a, q) for q in questions} for a in key.arms},
        tests=tests,
        notes=_too_few(tests) + key.notes,
        fingerprint=digest(answers.to_csv()),
    )


def _too_few(tests: list[PairedTest]) -> list[str]:
    patients = [test.patients for test in tests if test.patients]
    if not patients:
        return ["No rater has rated the same slice in two arms, so nothing is tested."]
    if max(patients) >= (needed := statistics.patients_needed(len(patients))):
        return []
    return [
        f"Too few patients for any test to show a difference, however large: {len(patients)} "
        f"corrected tests need at least {needed}, and these have {max(patients)}."
    ]


def _page(analysis: Analysis, booklet: Booklet, key: Key) -> str:
    return render(
        "reader-study.html",
        analysis=analysis,
        booklet=booklet,
        key=key,
        alpha=ALPHA,
        lesion=LESION,
    )
