"""What raters are shown and asked. It holds nothing that could unblind them."""

import secrets
from contextlib import suppress
from pathlib import Path
from typing import Annotated, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, Field, model_validator

from scantrial.base.errors import InputError
from scantrial.base.files import Document, digest, write_atomically

Token = Annotated[str, Field(pattern=r"^[0-9a-f]{24}$")]
STACK_WHITE = 4096  # the value that is white at first, which leaves room for 16 times as much


class Choice(BaseModel):
    """One possible answer, and the key on the keyboard that gives it."""

    key: str = Field(pattern=r"^[0-9a-z]$")
    value: int
    label: str


class Question(BaseModel):
    name: str
    text: str
    choices: list[Choice] = Field(min_length=2)


class Stack(BaseModel):
    """Square slices to scroll through, in 16 bits so that a window can bring out any of them.

    Attributes:
        rated: the slice that the questions are about, or None if they are about the whole stack.
    """

    token: Token
    slices: int = Field(ge=1)
    pixels: int = Field(ge=1)
    rated: int | None = None


class Item(BaseModel):
    """Pictures that are shown side by side, or a stack.

    Attributes:
        pictures: beside a stack, that of its rated slice, if it has one.
        sides: the patient's directions at the top, right, bottom and left, if they are known.
        group: items of one group are kept apart in the order.
        session: a rater is shown all the items of one session before any of the next.
    """

    id: Token
    pictures: list[Token] = Field(default_factory=list)
    stack: Stack | None = None
    sides: str | None = Field(None, pattern=r"^[LRAPSI]{4}$")
    group: int | None = None
    session: int = Field(0, ge=0)

    @model_validator(mode="after")
    def _shows_something(self) -> Self:
        if not self.pictures and self.stack is None:
            raise ValueError("an item needs pictures or a stack.")
        return self


class Questionnaire(Document):
    """Every question is asked of every item.

    Attributes:
        captions: name an item's pictures, in order.
        marking: whether raters can mark lesions in the stacks.
    """

    KIND: ClassVar[str] = "rating"
    FILE: ClassVar[str] = "rating.json"
    VERSION: ClassVar[int] = 2  # version 1 has no stacks, sides, sessions or marking

    title: str
    seed: int
    questions: list[Question] = Field(min_length=1)
    items: list[Item] = Field(min_length=1)
    captions: list[str] = Field(default_factory=list)
    marking: bool = False

    def order(self, rater: str) -> list[Item]:
        """Shuffle the items for the rater with this ID. The order is the same at every sitting."""
        shuffled = sorted(range(len(self.items)), key=lambda index: digest(self.seed, rater, index))
        sessions: dict[int, list[Item]] = {}  # They too come in an order of the rater's own.
        for index in shuffled:
            item = self.items[index]
            ordered = sessions.setdefault(item.session, [])
            ordered.insert(_find_position(item, ordered), item)
        return [item for ordered in sessions.values() for item in ordered]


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


def stack_path(folder: Path, token: str) -> Path:
    return picture_path(folder, token).with_suffix(".npy")


def write_stack(folder: Path, pixels: NDArray[np.uint16], rated: int | None) -> Stack:
    """Store square slices (slices, rows, columns) in which `STACK_WHITE` is white."""
    stack = Stack(token=new_token(), slices=len(pixels), pixels=pixels.shape[1], rated=rated)
    with write_atomically(stack_path(folder, stack.token)) as scratch:
        np.save(scratch, np.ascontiguousarray(pixels))
    return stack


def open_stack(folder: Path, stack: Stack) -> NDArray[np.uint16]:
    """Memory-map a stack's (slices, rows, columns)."""
    path, shape = stack_path(folder, stack.token), (stack.slices, stack.pixels, stack.pixels)
    with suppress(OSError, ValueError, EOFError):
        pixels: NDArray[np.uint16] = np.load(path, mmap_mode="r")
        if pixels.shape == shape and pixels.dtype == np.uint16:
            return pixels
    raise InputError(f"{path} is missing or damaged. Copy the whole folder again.")


def write_picture(folder: Path, pixels: NDArray[np.uint8]) -> str:
    """Store a grey picture (rows, columns), and return its token."""
    token = new_token()
    with write_atomically(picture_path(folder, token)) as scratch:
        # If it were compressed, a file's size would tell a noisy picture from a smooth one.
        Image.fromarray(pixels).save(scratch, format="png", compress_level=0)
    return token
