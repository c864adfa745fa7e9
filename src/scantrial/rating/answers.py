"""Stores each rater's answers, in a file that is whole at every moment."""

import threading
from datetime import UTC, datetime
from pathlib import Path
from typing import ClassVar

from pydantic import BaseModel

from scantrial.base.errors import InputError
from scantrial.base.files import Document, digest
from scantrial.base.tables import fold_case
from scantrial.rating.questionnaire import Questionnaire

_ANSWERS_FOLDER = "answers"


class RaterAnswer(BaseModel):
    value: int
    time: datetime


class AnswerSheet(Document):
    """One rater's latest answers, by item and then by question."""

    KIND: ClassVar[str] = "answer-sheet"
    FILE: ClassVar[str] = "answers.json"

    rater: str
    answers: dict[str, dict[str, RaterAnswer]]

    def values_of(self, item: str) -> dict[str, int]:
        """Return the value of each answer so far to one item, by question."""
        return {question: answer.value for question, answer in self.answers.get(item, {}).items()}


def rater_id(name: str) -> str:
    """Return what stands for a name in paths. Letter case and spacing do not change it."""
    return digest(fold_case(name).split())


def list_sheet_files(folder: Path) -> list[Path]:
    return sorted((folder / _ANSWERS_FOLDER).glob(f"*/{AnswerSheet.FILE}"))


class AnswerStore:
    """The answers to a folder's questionnaire. Any process may read them while one records."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.questionnaire = Questionnaire.read(folder)
        self._item_ids = {item.id for item in self.questionnaire.items}
        self._choices = {
            (question.name, choice.value)
            for question in self.questionnaire.questions
            for choice in question.choices
        }
        self._write_lock = threading.Lock()

    def is_valid(self, item: str, question: str, value: int) -> bool:
        """Whether the questionnaire has this item, and offers this answer to this question."""
        return item in self._item_ids and (question, value) in self._choices

    def read_sheets(self) -> list[AnswerSheet]:
        """Return the sheet of everyone who has answered, sorted by name."""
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
        with self._write_lock:
            sheet = self.read_sheet(rater)
            now = datetime.now(UTC).replace(microsecond=0)
            sheet.answers.setdefault(item, {})[question] = RaterAnswer(value=value, time=now)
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
        for item in sheet.answers:
            for question, value in sheet.values_of(item).items():
                if not self.is_valid(item, question, value):
                    raise InputError(
                        f"{rater_folder / AnswerSheet.FILE} answers other pictures or questions "
                        f"than {self.folder} holds. Move it back to the study that it came from."
                    )
        return sheet
