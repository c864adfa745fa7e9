"""The samplings that a study can name: masks of lines, and trajectories."""

import math
import operator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, field_validator, model_validator

from scantrial.base.errors import InputError
from scantrial.base.files import expanded
from scantrial.base.settings import Fraction, Settings, with_kind
from scantrial.protocol import masks, trajectories, vista
from scantrial.protocol.gradients import Coordinates, Readout
from scantrial.protocol.masks import Mask


class Cartesian(Settings):
    """A mask of lines."""

    def draw(self, available: Mask, rng: np.random.Generator) -> Mask:
        raise NotImplementedError

    def draw_cine(self, available: Mask, frames: int, rng: np.random.Generator) -> list[Mask]:
        """A mask for each frame. Unless the kind says otherwise, they are all the same."""
        return [self.draw(available, rng)] * frames


class Full(Cartesian):
    """Every line that holds signal."""

    kind: Literal["full"]

    def draw(self, available: Mask, rng: np.random.Generator) -> Mask:
        return available


class Budgeted(Cartesian):
    """Its lines are given as a `rate`, as an `acceleration`, or counted as `readouts`."""

    rate: Annotated[Fraction, Field(gt=0)] | None = None
    readouts: int | None = Field(None, ge=1)
    acceleration: float | None = Field(None, ge=1, exclude_if=operator.not_)

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if [self.rate, self.readouts, self.acceleration].count(None) != 2:
            raise ValueError(
                "give either a rate, such as 0.05, or a number of readouts, or an acceleration."
            )
        return self

    def budget(self, available: Mask) -> int:
        rate = self.rate or 1 / (self.acceleration or 1)
        count = self.readouts or masks.line_budget(rate, available)
        if count > len(available):
            raise InputError(f"the scans have only {len(available)} lines. Give fewer readouts.")
        return count


class Centre(Budgeted):
    """The lines nearest to the centre of k-space."""

    kind: Literal["centre"]

    def draw(self, available: Mask, rng: np.random.Generator) -> Mask:
        return masks.centre(available, self.budget(available))


class Equispaced(Budgeted):
    """Equally spaced lines."""

    kind: Literal["equispaced"]

    def draw(self, available: Mask, rng: np.random.Generator) -> Mask:
        return masks.equispaced(available, self.budget(available))


class Gaussian(Budgeted):
    """A draw of its own for each frame of a cine, densest at the centre."""

    kind: Literal["gaussian"]

    def draw(self, available: Mask, rng: np.random.Generator) -> Mask:
        return masks.gaussian(available, self.budget(available), rng)

    def draw_cine(self, available: Mask, frames: int, rng: np.random.Generator) -> list[Mask]:
        return [self.draw(available, rng) for _ in range(frames)]


class Vista(Budgeted):
    """Lines that are spread evenly over k and time, a little denser at the centre."""

    kind: Literal["vista"]

    def draw(self, available: Mask, rng: np.random.Generator) -> Mask:
        return self.draw_cine(available, 1, rng)[0]

    def draw_cine(self, available: Mask, frames: int, rng: np.random.Generator) -> list[Mask]:
        return vista.vista(available, self.budget(available), frames, rng)


class FromPrior(Budgeted):
    centre_share: Fraction = masks.CENTRE_SHARE

    def draw(self, available: Mask, rng: np.random.Generator) -> Mask:
        count = self.budget(available)
        return masks.random(available, count, self.centre_share, rng)


class Random(FromPrior):
    """One random mask, drawn from the study's seed."""

    kind: Literal["random"]


class Searched(FromPrior):
    """The best of many random masks, for a reader that was trained under such masks."""

    kind: Literal["searched"]
    candidates: int = Field(256, ge=1, le=100_000)
    retrain: bool = False


class Learned(FromPrior):
    """A mask that starts as that prior, and is learned by gradient together with the reader."""

    kind: Literal["learned"]
    learning_rate: float = Field(0.3, gt=0, le=100)


class Loupe(FromPrior):
    """A mask learned for the image, together with a VarNet (Bahadir et al. 2020)."""

    kind: Literal["loupe"]
    centre_share: Fraction = 0
    learning_rate: float = Field(0.03, gt=0, le=100)


_Offsets = Annotated[tuple[int, ...], Field(min_length=1)]


class Lines(Cartesian):
    """The user's own mask, or a list of masks that a cine's frames take in turn."""

    kind: Literal["lines"]
    lines: _Offsets | Annotated[tuple[_Offsets, ...], Field(min_length=1)]

    @field_validator("lines", mode="before")
    @classmethod
    def _as_offsets(cls, given: Any) -> Any:
        """Take arrays too, and masks that have a flag for each line, with DC at `len // 2`."""
        given = given.tolist() if hasattr(given, "tolist") else given
        if not isinstance(given, list | tuple | range):
            return given
        if all(np.ndim(own) for own in given):
            listed = [cls._as_offsets(own) for own in given]
            return listed[0] if listed and listed.count(listed[0]) == len(listed) else listed
        flags = len(given) > 2 and all(own in (0, 1) for own in given)
        return (np.flatnonzero(given) - len(given) // 2).tolist() if flags else list(given)

    def draw(self, available: Mask, rng: np.random.Generator) -> Mask:
        return self.draw_cine(available, 1, rng)[0]

    def draw_cine(self, available: Mask, frames: int, rng: np.random.Generator) -> list[Mask]:
        listed = self.lines if isinstance(self.lines[0], tuple) else [self.lines]
        given = [np.unique(own) for own in listed]
        if len(given) > frames:
            raise InputError(f"it has {len(given)} lists of lines for {frames} frames. Give fewer.")
        if len(outside := np.setdiff1d(np.concatenate(given), available)):
            raise InputError(
                f"line {outside[0]} is not in the scans. Give lines as offsets from the centre, "
                f"from {available[0]} to {available[-1]}."
            )
        return [given[frame % len(given)] for frame in range(frames)]


class Shots(Settings):
    """A trajectory. `design` gives (samples, shots, 2) in cycles/FOV; files lie in `folder`."""

    def design(self, readout: Readout, folder: Path) -> Coordinates:
        raise NotImplementedError


class _Regular(Shots):
    shots: int = Field(16, ge=1, le=2048)
    samples: int | None = Field(None, ge=16, le=16_384)
    extent: Fraction = Field(1.0, gt=0)

    def _count(self, readout: Readout) -> int:
        return trajectories.checked_size(self.samples or 4 * max(readout.matrix), self.shots)


class Radial(_Regular):
    """Spokes through the centre, at equal angles or each a golden angle on from the last."""

    kind: Literal["radial", "golden-angle"]

    def design(self, readout: Readout, folder: Path) -> Coordinates:
        step = np.pi / self.shots if self.kind == "radial" else trajectories.GOLDEN_ANGLE
        spokes = trajectories.spokes(step * np.arange(self.shots), self._count(readout))
        return spokes * self.extent * readout.edge


class Spiral(_Regular):
    """Arms from the centre outwards, with as many turns as are of use and can be played."""

    kind: Literal["spiral", "dense-spiral"]
    density: float = Field(1.0, ge=1, le=4)

    def design(self, readout: Readout, folder: Path) -> Coordinates:
        dense = self.kind == "dense-spiral"
        shape = self.shots, self.extent * readout.edge, self.density, readout, dense
        arms = trajectories.spiral(self._count(readout), *shape)
        if dense and not self.samples:  # it is to leave no gaps along its path either
            step = np.linalg.norm(np.diff(arms, axis=0), axis=2).max()
            samples = 64 * math.ceil(len(arms) * step / 64)
            return trajectories.spiral(trajectories.checked_size(samples, self.shots), *shape)
        return arms


class FromFile(Shots):
    """The user's own coordinates."""

    kind: Literal["coordinates"]
    file: str

    def design(self, readout: Readout, folder: Path) -> Coordinates:
        return trajectories.read_coordinates(folder / expanded(self.file), readout.edge)


_PRESETS: dict[str, dict[str, object]] = {
    "center": {"kind": "centre"},
    "radial-paper": {"kind": "radial", "shots": 16, "samples": 1280},
}


def _with_preset(given: Any) -> Any:
    table = with_kind(given)
    if isinstance(table, dict) and (preset := _PRESETS.get(str(table.get("kind")))):
        return preset | table | {"kind": preset["kind"]}
    return table


Sampling = Annotated[
    Full
    | Centre
    | Equispaced
    | Gaussian
    | Vista
    | Random
    | Searched
    | Learned
    | Loupe
    | Lines
    | Radial
    | Spiral
    | FromFile,
    Field(discriminator="kind"),
    BeforeValidator(_with_preset),
]
