"""A reader study's questions, and the key that unblinds its pictures."""

from typing import ClassVar

from pydantic import BaseModel

from scantrial.base.files import Document
from scantrial.rating.questionnaire import Choice, Question

LESION, CONFIDENCE, QUALITY = "lesion_seen", "confidence", "quality"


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


class ItemOrigin(BaseModel):
    """Where an item came from. A patient's slices of one `level` are pairs across the arms.

    `slice` counts from 0 in the source's order.
    """

    patient: str
    arm: str
    level: int
    slice: int


class UnblindingKey(Document):
    """What the raters must not know.

    Attributes:
        fov_mm, pixels: the side of every picture.
        white_percentile: the intensity that is drawn white, among a patient's slices in one arm.
        notes: cautions for the report. They name no patient.
        origins: each item's origin, by its ID.
    """

    KIND: ClassVar[str] = "reader-study"
    FILE: ClassVar[str] = "key.json"

    arms: list[str]
    fov_mm: float
    pixels: int
    white_percentile: float
    notes: list[str]
    origins: dict[str, ItemOrigin]
