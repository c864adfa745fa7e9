"""Stores each rater's answers, in a file that is whole at every moment."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import ClassVar

from pydantic import BaseModel, Field

from scantrial.base.errors import InputError
from scantrial.base.files import Document
from scantrial.base.tables import fold_case
from scantrial.rating.names import rater_id
from scantrial.rating.questionnaire import Questionnaire

_ANSWERS_FOLDER = "answers"
MAX_MARKS = 100  # on one item


class RaterAnswer(BaseModel):
    value: int
    time: datetime


class LesionMark(BaseModel):
    """A point in an item's stack. The top left corner of a slice is at row 0 and column 0."""

    slice: int = Field(ge=0)
    row: float = Field(ge=0, allow_inf_nan=False)
    column: float = Field(ge=0, allow_inf_nan=False)


class AnswerSheet(Document):
    """One rater's latest answers, by item and then by question, and their marks by item."""

    KIND: ClassVar[str] = "answer-sheet"
    FILE: ClassVar[str] = "answers.json"

    rater: str
    answers: dict[str, dict[str, RaterAnswer]]
    marks: dict[str, list[LesionMark]] = Field(default_factory=dict)

    def values_of(self, item: str) -> dict[str, int]:
        """Return the value of each answer so far to one item, by question."""
        return {question: answer.value for question, answer in self.answers.get(item, {}).items()}


def list_sheet_files(folder: Path) -> list[Path]:
    return sorted((folder / _ANSWERS_FOLDER).glob(f"*/{AnswerSheet.FILE}"))


class AnswerStore:
    """The answers to a folder's questionnaire. Any process may read them while one records."""

    is_shared = False  # whether everybody edits the same answers, so that nobody gives a name

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.questionnaire = Questionnaire.read(folder)
        self._items = {item.id: item for item in self.questionnaire.items}
        self._choices = {
            (question.name, choice.value)
            for question in self.questionnaire.questions
            for choice in question.choices
        }
        self._write_lock = threading.Lock()

    def is_valid(self, item: str, question: str, value: int) -> bool:
        """Whether the questionnaire has this item, and offers this answer to this question."""
        return item in self._items and (question, value) in self._choices

    def can_mark(self, item: str, marks: list[LesionMark]) -> bool:
        """Whether the questionnaire has this item and takes marks, and these lie in its stack."""
        stack = self._items[item].stack if item in self._items else None
        if stack is None or not self.questionnaire.marking or len(marks) > MAX_MARKS:
            return False
        return all(m.slice < stack.slices and max(m.row, m.column) <= stack.pixels for m in marks)

    def describe(self) -> str:
        """Return a sentence for the page about what is stored, if the answers do not say it all."""
        return ""

    def read_sheets(self) -> list[AnswerSheet]:
        """Return the sheet of everyone who has answered or marked, sorted by name."""
        sheets = [self._read(file.parent) for file in list_sheet_files(self.folder)]
        return sorted(sheets, key=lambda sheet: fold_case(sheet.rater))

    def read_sheet(self, rater: str) -> AnswerSheet:
        """Return a rater's sheet, which is empty if they are new."""
        rater_folder = self._rater_folder(rater)
        if (rater_folder / AnswerSheet.FILE).exists():
            return self._read(rater_folder)
        return AnswerSheet(rater=rater, answers={})

    def record(self, rater: str, item: str, question: str, value: int) -> None:
        """Store a valid answer, in place of any earlier one."""
        with self._editing(rater) as sheet:
            now = datetime.now(UTC).replace(microsecond=0)
            sheet.answers.setdefault(item, {})[question] = RaterAnswer(value=value, time=now)

    def record_marks(self, rater: str, item: str, marks: list[LesionMark]) -> None:
        """Store an item's valid marks, in place of any earlier ones."""
        with self._editing(rater) as sheet:
            sheet.marks[item] = marks

    @contextmanager
    def _editing(self, rater: str) -> Iterator[AnswerSheet]:
        with self._write_lock:
            sheet = self.read_sheet(rater)
            yield sheet
            sheet.write(self._rater_folder(rater))

    def _rater_folder(self, rater: str) -> Path:
        return self.folder / _ANSWERS_FOLDER / rater_id(rater)

    def _read(self, rater_folder: Path) -> AnswerSheet:
        sheet = AnswerSheet.read(rater_folder)
        if rater_folder.name != rater_id(sheet.rater):  # A copy would count the rater twice.
            raise InputError(
                f"{rater_folder} is a copy of a rater's folder, or was renamed. "
                f"Move it away, or name it {rater_id(sheet.rater)}."
            )
        has_valid_answers = all(
            self.is_valid(item, question, value)
            for item in sheet.answers
            for question, value in sheet.values_of(item).items()
        )
        if not has_valid_answers or not all(self.can_mark(*pair) for pair in sheet.marks.items()):
            raise InputError(
                f"{rater_folder / AnswerSheet.FILE} answers other pictures or questions "
                f"than {self.folder} holds. Move it back to the study that it came from."
            )
        return sheet
