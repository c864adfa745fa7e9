"""An image ruler: one slice at eight levels of noise, which gives a model's scores a meaning."""

from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field, FiniteFloat
from torch import Tensor

from scantrial.base.errors import InputError
from scantrial.base.files import Document, PathLike
from scantrial.data.formats.writers import write_npy
from scantrial.quality.versions import add_noise

LEVELS = 8
_SLICE_FILE = "slice.npy"
_PerLevel = Annotated[list[FiniteFloat], Field(min_length=LEVELS, max_length=LEVELS)]


class Ruler(Document):
    """A ruler's levels, from 0 (the noisiest) to 7, and its pass mark.

    The slice itself is stored in the same folder, so that any model can score it.

    Attributes:
        snr_db: each level's SNR.
        noise: the SD of the noise that is added for each level, as for `add_noise`.
        scores: each level's score.
        scored_by: the fingerprint of the model that gave those scores.
        pass_level: the least acceptable level.
        chosen: whether a person chose that level.
    """

    KIND: ClassVar[str] = "ruler"
    FILE: ClassVar[str] = "ruler.json"

    snr_db: _PerLevel
    noise: _PerLevel
    scores: _PerLevel
    scored_by: str
    pass_level: int = Field(LEVELS // 2, ge=1, le=LEVELS - 1)
    chosen: bool = False

    def images(self, folder: Path, seed: int = 0) -> Tensor:
        """Return the ruler's images (levels, rows, columns).

        Args:
            folder: the ruler's folder, which holds its slice.
            seed: decides the noise.
        """
        return add_noise(read_slice(folder), self.noise, seed)

    def level(self, score: float) -> int:
        """Return the level whose score is nearest to this one."""
        return int(np.abs(np.subtract(self.scores, score)).argmin())

    def min_score(self, level: int) -> float:
        """Return the score at which a level begins, halfway from the level below.

        Args:
            level: from 0 to 8. The first and last levels are as wide as their neighbours.
        """
        first, second, *_, last_but_one, last = self.scores
        scores = [2 * first - second, *self.scores, 2 * last - last_but_one]
        return (scores[level] + scores[level + 1]) / 2


def write_slice(folder: Path, image: Tensor) -> None:
    """Store magnitudes (rows, columns) as the slice of the ruler in a folder."""
    write_npy(folder / _SLICE_FILE, (image / image.max()).numpy().astype(np.float16))


def read_slice(folder: Path) -> Tensor:
    """Return the slice (rows, columns) of the ruler in a folder."""
    path = folder / _SLICE_FILE
    try:
        image = np.load(path, allow_pickle=False).astype(np.float32)
        return torch.from_numpy(image.reshape(image.shape[0], image.shape[1]))
    except (OSError, ValueError, EOFError, IndexError):
        raise InputError(
            f"{path} is missing or damaged. Make the ruler again with `scantrial quality ruler`."
        ) from None


def set_pass_level(folder: PathLike, level: int) -> Ruler:
    """Change a stored ruler's least acceptable level, and return the ruler.

    Args:
        folder: the ruler's folder.
        level: from 1 to 7.

    Example:
        >>> set_pass_level("rulers/knee", 5).pass_level
        5
    """
    check_pass_level(level)
    ruler = Ruler.read(Path(folder)).model_copy(update={"pass_level": level, "chosen": True})
    ruler.write(Path(folder))
    return ruler


def check_pass_level(level: int) -> None:
    """Raise an InputError unless this can be a ruler's least acceptable level."""
    if not 1 <= level < LEVELS:
        raise InputError(f"The least acceptable level must be 1 to {LEVELS - 1}, not {level}.")
