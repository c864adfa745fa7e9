"""An image ruler: one slice at eight levels of noise, which gives a model's scores a meaning."""

from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field, FiniteFloat
from torch import Tensor

from scantrial.base.errors import InputError
from scantrial.base.files import Document, PathLike
from scantrial.data.formats.writing import write_npy
from scantrial.quality.versions import noisier

LEVELS = 8
_SLICE = "slice.npy"
Eight = Annotated[list[FiniteFloat], Field(min_length=LEVELS, max_length=LEVELS)]


class Ruler(Document):
    """Level 0 is the noisiest. The slice lies beside this file, so that any model can score it.

    Attributes:
        snr_db, noise: each level's SNR, and what `noisier` adds for it.
        scores: each level's, by the model whose fingerprint is `scored_by`.
        pass_level: the least acceptable level.
        chosen: whether a person chose that.
    """

    KIND: ClassVar[str] = "ruler"
    FILE: ClassVar[str] = "ruler.json"

    snr_db: Eight
    noise: Eight
    scores: Eight
    scored_by: str
    pass_level: int = Field(LEVELS // 2, ge=1, le=LEVELS - 1)
    chosen: bool = False

    def images(self, folder: Path, seed: int = 0) -> Tensor:
        """(levels, rows, columns) from the slice in the ruler's folder."""
        return noisier(read_slice(folder), self.noise, seed)

    def level(self, score: float) -> int:
        """The level whose score is nearest."""
        return int(np.abs(np.subtract(self.scores, score)).argmin())

    def border(self, level: int) -> float:
        """The score at which this level begins. The end levels are as wide as their neighbours."""
        first, second, *_, last_but_one, last = self.scores
        scores = [2 * first - second, *self.scores, 2 * last - last_but_one]
        return (scores[level] + scores[level + 1]) / 2


def write_slice(folder: Path, image: Tensor) -> None:
    write_npy(folder / _SLICE, (image / image.max()).numpy().astype(np.float16))


def read_slice(folder: Path) -> Tensor:
    try:
        image = np.load(folder / _SLICE, allow_pickle=False).astype(np.float32)
        return torch.from_numpy(image.reshape(image.shape[0], image.shape[1]))
    except (OSError, ValueError, EOFError, IndexError):
        raise InputError(
            f"{folder / _SLICE} is missing or damaged. Make the ruler again."
        ) from None


def set_pass_level(folder: PathLike, level: int) -> Ruler:
    """Change a ruler's least acceptable level."""
    check_pass_level(level)
    ruler = Ruler.read(Path(folder)).model_copy(update={"pass_level": level, "chosen": True})
    ruler.write(Path(folder))
    return ruler


def check_pass_level(level: int) -> None:
    if not 1 <= level < LEVELS:
        raise InputError(f"The least acceptable level must be 1 to {LEVELS - 1}, not {level}.")
