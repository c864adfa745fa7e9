"""What raters are shown and asked. It holds nothing that they may not know."""

import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, Field

from scantrial.base.files import Document, digest, replacing

Token = Annotated[str, Field(pattern=r"^[0-9a-f]{24}$")]


class Choice(BaseModel):
    """One possible answer, and the key that gives it."""

    key: str = Field(pattern=r"^[0-9a-z]$")
    value: int
    label: str


class Question(BaseModel):
    name: str
    text: str
    choices: list[Choice] = Field(min_length=2)


class Item(BaseModel):
    """Pictures that are shown side by side. Items of one `group` are kept apart in the order."""

    id: Token
    pictures: list[Token] = Field(min_length=1)
    group: int | None = None


class Booklet(Document):
    """Every question is asked of every item. `captions` name an item's pictures, in order."""

    KIND: ClassVar[str] = "rating"
    FILE: ClassVar[str] = "rating.json"

    title: str
    seed: int
    questions: list[Question] = Field(min_length=1)
    items: list[Item] = Field(min_length=1)
    captions: list[str] = Field(default_factory=list)

    def order(self, rater: str) -> list[Item]:
        """The items in one rater's own order, which is the same at every sitting."""
        places = sorted(range(len(self.items)), key=lambda place: digest(self.seed, rater, place))
        ordered: list[Item] = []
        for item in (self.items[place] for place in places):
            gaps = range(len(ordered), -1, -1)
            apart = (gap for gap in gaps if _is_apart(item, ordered[max(gap - 1, 0) : gap + 1]))
            ordered.insert(next(apart, len(ordered)), item)
        return ordered


def _is_apart(item: Item, neighbours: Sequence[Item]) -> bool:
    return item.group is None or all(other.group != item.group for other in neighbours)


def new_token() -> str:
    """An id that no seed or name leads to."""
    return secrets.token_hex(12)


def picture_path(folder: Path, token: str) -> Path:
    return folder / "pictures" / f"{token}.png"


def write_picture(folder: Path, pixels: NDArray[np.uint8]) -> str:
    """Store a grey picture (rows, columns), and return its token."""
    token = new_token()
    with replacing(picture_path(folder, token)) as scratch:
        # Not compressed, or a file's size would tell a noisy picture from a smooth one.
        Image.fromarray(pixels).save(scratch, format="png", compress_level=0)
    return token
