"""What raters are shown and asked. It holds nothing that could unblind them."""

import secrets
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, Field

from scantrial.base.files import Document, digest, write_atomically

Token = Annotated[str, Field(pattern=r"^[0-9a-f]{24}$")]


class Choice(BaseModel):
    """One possible answer, and the key on the keyboard that gives it."""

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


class Questionnaire(Document):
    """Every question is asked of every item. `captions` name an item's pictures, in order."""

    KIND: ClassVar[str] = "rating"
    FILE: ClassVar[str] = "rating.json"

    title: str
    seed: int
    questions: list[Question] = Field(min_length=1)
    items: list[Item] = Field(min_length=1)
    captions: list[str] = Field(default_factory=list)

    def order(self, rater: str) -> list[Item]:
        """Shuffle the items for the rater with this ID. The order is the same at every sitting."""
        shuffled = sorted(range(len(self.items)), key=lambda index: digest(self.seed, rater, index))
        ordered: list[Item] = []
        for index in shuffled:
            item = self.items[index]
            ordered.insert(_find_position(item, ordered), item)
        return ordered


def _find_position(item: Item, ordered: list[Item]) -> int:
    """Return the last position that is not next to the item's group, or else the end."""
    for position in range(len(ordered), -1, -1):
        neighbours = ordered[max(position - 1, 0) : position + 1]
        if item.group is None or all(other.group != item.group for other in neighbours):
            return position
    return len(ordered)


def new_token() -> str:
    """Return a random ID, which cannot be worked out from a seed or a name."""
    return secrets.token_hex(12)


def picture_path(folder: Path, token: str) -> Path:
    return folder / "pictures" / f"{token}.png"


def write_picture(folder: Path, pixels: NDArray[np.uint8]) -> str:
    """Store a grey picture (rows, columns), and return its token."""
    token = new_token()
    with write_atomically(picture_path(folder, token)) as scratch:
        # If it were compressed, a file's size would tell a noisy picture from a smooth one.
        Image.fromarray(pixels).save(scratch, format="png", compress_level=0)
    return token
