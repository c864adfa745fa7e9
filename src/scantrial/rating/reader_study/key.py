"""A reader study's questions, and the key that unblinds its pictures."""

from pathlib import Path
from typing import ClassVar

import numpy as np
from pydantic import BaseModel, Field

from scantrial.base.files import Document
from scantrial.rating.answers import LesionMark
from scantrial.rating.questionnaire import Choice, Question, Token

LESION, CONFIDENCE, QUALITY = "lesion_seen", "confidence", "quality"
SCORE = "score"  # a detection study's one question
POSITIVE_SCORE = 4  # from "probably present", a reading counts as a positive call


def make_questions(finding: str) -> list[Question]:
    """Return the three that Arnold et al. put to neuroradiologists. On both scales, 1 is best."""

    def make_scale(worst: str) -> list[Choice]:
        labels = enumerate(["excellent", "good", "average", "poor", worst], start=1)
        return [Choice(key=str(value), value=value, label=label) for value, label in labels]

    yes_no = [Choice(key="y", value=1, label="yes"), Choice(key="n", value=0, label="no")]
    return [
        Question(name=LESION, text=f"Do you see {finding} in this image?", choices=yes_no),
        Question(
            name=CONFIDENCE,
            text="How confident are you in this rating?",
            choices=make_scale("random"),
        ),
        Question(
            name=QUALITY,
            text="What is the diagnostic quality of the image?",
            choices=make_scale("nondiagnostic"),
        ),
    ]


def make_detection_question(finding: str) -> Question:
    """Return the scale of five from which an ROC curve is drawn."""
    labels = "definitely not", "probably not", "unsure", "probably", "definitely"
    choices = [Choice(key=str(n), value=n, label=label) for n, label in enumerate(labels, start=1)]
    return Question(name=SCORE, text=f"Do these slices show {finding}?", choices=choices)


class ItemOrigin(BaseModel):
    """Where an item came from. A patient's slices of one `level` are pairs across the arms.

    `slice` counts from 0 in the source's order. In a detection study, `level` numbers a patient's
    stacks, and `slice` is the lowest of a stack.
    """

    patient: str
    arm: str
    level: int
    slice: int


class Placement(BaseModel):
    """Where an item's stack lies in its scan.

    Attributes:
        slices: the scan's index of each slice of the stack.
        to_scan: (2, 3) from a mark's (row, column, 1) to the scan's row and column.
    """

    slices: list[int]
    to_scan: tuple[tuple[float, float, float], tuple[float, float, float]]

    def locate(self, mark: LesionMark) -> tuple[int, int, int]:
        """Return the scan's slice, row and column under a mark."""
        row, column = np.rint(np.dot(self.to_scan, (mark.row, mark.column, 1)))
        return self.slices[mark.slice], int(row), int(column)


class DetectionCase(BaseModel):
    """A stack that is read in every arm, and its truth.

    Attributes:
        outline: names the file of its lesions (slices of the stack, rows, columns), on the scan's
            own grid. It is None if the finding has no outlines.
        pixel_mm: the spacing of that grid's rows and columns.
        position: of a slab in its scan, from 0 to 1. A whole scan has none.
    """

    patient: str
    level: int
    truth: bool
    outline: Token | None
    pixel_mm: tuple[float, float]
    position: float | None = None


class DetectionPlan(BaseModel):
    """What a detection study tests, which is fixed before anyone reads."""

    reference: str
    target: str
    margin: float
    cases: list[DetectionCase]


def outline_path(folder: Path, token: str) -> Path:
    return folder / "outlines" / f"{token}.npy"


class UnblindingKey(Document):
    """What the raters must not know.

    Attributes:
        fov_mm, pixels: the side of every picture.
        white_level: the intensity that is drawn white, in multiples of typical tissue.
        white_percentile: takes its place in version 1, whose pictures were drawn by that.
        notes: cautions for the report. They name no patient.
        origins, placements: each item's, by its ID.
        detection: None unless the truth of each item is known.
    """

    KIND: ClassVar[str] = "reader-study"
    FILE: ClassVar[str] = "key.json"
    VERSION: ClassVar[int] = 2  # version 1 has no placements or detection

    arms: list[str]
    fov_mm: float
    pixels: int
    white_level: float | None = None
    white_percentile: float | None = None
    notes: list[str]
    origins: dict[str, ItemOrigin]
    placements: dict[str, Placement] = Field(default_factory=dict)
    detection: DetectionPlan | None = None
