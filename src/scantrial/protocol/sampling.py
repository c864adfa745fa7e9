"""The samplings that a study can name: masks of lines, and trajectories.

To add one, write a subclass of `Undersampled` with `draw`, or of `NonCartesian` with `design`, give
it a `kind`, and add it to the union at the end of this file.
"""

import math
import operator
from functools import lru_cache, partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, field_validator, model_validator

from scantrial.base.errors import InputError
from scantrial.base.files import expand_home
from scantrial.base.settings import Fraction, Settings, expand_kind
from scantrial.protocol import masks, trajectories
from scantrial.protocol.gradients import Coordinates, Readout
from scantrial.protocol.masks import Mask
from scantrial.protocol.protocol import Protocol, adc_length

MAX_GRAPPA = 4  # Its kernel reaches two lines to either side.


class Cartesian(Settings):
    """A sampling of whole lines."""

    def draw(self, available: Mask, rng: np.random.Generator) -> Mask:
        """Return the sorted lines to measure, out of those that the scans hold."""
        raise NotImplementedError

    def draw_cine(self, available: Mask, frames: int, rng: np.random.Generator) -> list[Mask]:
        """Return a mask for each frame. Unless the kind says otherwise, they are all the same."""
        return [self.draw(available, rng)] * frames

    def draw_slab(
        self, available: Mask, partitions: int, rng: np.random.Generator
    ) -> NDArray[np.bool_] | None:
        """Return (available, partitions) a slab's ky-kz mask, or None if each line has them all."""
        return None


class Full(Cartesian):
    """Every line that holds signal.

    Attributes:
        kind: every line that holds signal.
    """

    kind: Literal["full"]

    def draw(self, available: Mask, rng: np.random.Generator) -> Mask:
        return available


class Console(Cartesian):
    """The lines that a stock scanner measures, as its console states them.

    Attributes:
        kind: the lines of a stock scanner, as its console states them.
        acceleration: the step between lines, up to 4, or with compressed sensing any mean step.
        reference_lines: the fully sampled centre of an accelerated scan.
        phase_resolution: the fraction of k-space's width that is covered.
        partial_fourier: the fraction of that width that is measured, such as "6/8". The early lines
            are left out.
        compressed_sensing: whether the lines are random, or in a slab a Poisson disc in ky and kz.
        elliptical: whether a slab leaves out the corners of ky-kz space.
    """

    kind: Literal["cartesian"]
    acceleration: float = Field(1, ge=1, le=32)
    reference_lines: int = Field(24, ge=6, le=256)
    phase_resolution: Fraction = Field(1, gt=0)
    partial_fourier: Fraction = Field(1, gt=0.5)
    compressed_sensing: bool = False
    elliptical: bool = False

    @field_validator("partial_fourier", mode="before")
    @classmethod
    def _read_eighths(cls, value: Any) -> Any:
        numerator, slash, denominator = str(value).partition("/")
        return float(numerator) / max(float(denominator), 1e-9) if slash else value

    @model_validator(mode="after")
    def _check_acceleration(self) -> Self:
        if not self.compressed_sensing and self.acceleration not in range(1, MAX_GRAPPA + 1):
            raise ValueError(
                f"parallel imaging takes a whole acceleration of up to {MAX_GRAPPA}. For another, "
                "set compressed_sensing = true."
            )
        return self

    @property
    def is_parallel(self) -> bool:
        return self.acceleration > 1 and not self.compressed_sensing

    def draw(self, available: Mask, rng: np.random.Generator) -> Mask:
        covered = self._covered(available)
        if not self.compressed_sensing:
            return masks.regular(covered, int(self.acceleration), self.reference_lines)
        count = masks.line_budget(1 / self.acceleration, covered)
        return masks.random(covered, count, min(self.reference_lines / count, 0.75), rng)

    def draw_slab(
        self, available: Mask, partitions: int, rng: np.random.Generator
    ) -> NDArray[np.bool_] | None:
        if not (self.elliptical or self.compressed_sensing):
            return None
        width = masks.centre(available, masks.line_budget(self.phase_resolution, available))
        radius = masks.ellipse_radius((len(width), partitions))
        is_sampled = radius <= 1
        if self.compressed_sensing:
            is_centre = radius <= min(self.reference_lines / len(width), 1)
            is_sampled = masks.poisson_disc(is_centre, round(radius.size / self.acceleration), rng)
        lines = self._covered(available) if self.compressed_sensing else self.draw(available, rng)
        mask = np.zeros((len(available), partitions), bool)
        mask[np.isin(available, width)] = is_sampled & np.isin(width, lines)[:, None]
        return mask

    def _covered(self, available: Mask) -> Mask:
        width = masks.centre(available, masks.line_budget(self.phase_resolution, available))
        return width[-math.ceil(self.partial_fourier * len(width)) :]


class Undersampled(Cartesian):
    """A mask whose size is stated as a `rate`, an `acceleration` or a count of `readouts`.

    Attributes:
        rate: the fraction of the lines with signal that are measured, rounded to whole lines.
        readouts: in place of that, their number.
        acceleration: in place of that, the rate's inverse.
    """

    rate: Annotated[Fraction, Field(gt=0)] | None = None
    readouts: int | None = Field(None, ge=1)
    acceleration: float | None = Field(None, ge=1, exclude_if=operator.not_)

    @model_validator(mode="after")
    def _check_budget(self) -> Self:
        if [self.rate, self.readouts, self.acceleration].count(None) != 2:
            raise ValueError(
                "give either a rate, such as 0.05, or a number of readouts, or an acceleration."
            )
        return self

    def budget(self, available: Mask) -> int:
        """Return how many lines to measure."""
        rate = self.rate or 1 / (self.acceleration or 1)
        count = self.readouts or masks.line_budget(rate, available)
        if count > len(available):
            raise InputError(f"the scans have only {len(available)} lines. Give fewer readouts.")
        return count


class Centre(Undersampled):
    """The lines nearest to the centre of k-space.

    Attributes:
        kind: the lines nearest to the centre.
    """

    kind: Literal["centre"]

    def draw(self, available: Mask, rng: np.random.Generator) -> Mask:
        return masks.centre(available, self.budget(available))


class Equispaced(Undersampled):
    """Equally spaced lines.

    Attributes:
        kind: equally spaced lines.
    """

    kind: Literal["equispaced"]

    def draw(self, available: Mask, rng: np.random.Generator) -> Mask:
        return masks.equispaced(available, self.budget(available))


class Gaussian(Undersampled):
    """Random lines, densest at the centre. Each frame of a cine gets a new draw.

    Attributes:
        kind: random lines, densest at the centre, and others for each frame.
    """

    kind: Literal["gaussian"]

    def draw(self, available: Mask, rng: np.random.Generator) -> Mask:
        return masks.gaussian(available, self.budget(available), rng)

    def draw_cine(self, available: Mask, frames: int, rng: np.random.Generator) -> list[Mask]:
        return [self.draw(available, rng) for _ in range(frames)]


class Vista(Undersampled):
    """Lines that are spread evenly over k and time, a little denser at the centre.

    Attributes:
        kind: lines that are spread evenly over k and time.
    """

    kind: Literal["vista"]

    def draw(self, available: Mask, rng: np.random.Generator) -> Mask:
        return self.draw_cine(available, 1, rng)[0]

    def draw_cine(self, available: Mask, frames: int, rng: np.random.Generator) -> list[Mask]:
        return masks.vista(available, self.budget(available), frames, rng)


class RandomPrior(Undersampled):
    """A mask that is, or starts as, a random one with `centre_share` of its lines in a block.

    Attributes:
        centre_share: the fraction of a random mask's lines that lie in a central block.
    """

    centre_share: Fraction = masks.CENTRE_FRACTION

    def draw(self, available: Mask, rng: np.random.Generator) -> Mask:
        count = self.budget(available)
        return masks.random(available, count, self.centre_share, rng)


class Random(RandomPrior):
    """One random mask, drawn from the study's seed.

    Attributes:
        kind: one random mask.
    """

    kind: Literal["random"]


class Searched(RandomPrior):
    """The best of many random masks, for a reader that was trained under such masks.

    Attributes:
        kind: the best of many random masks.
        candidates: how many are tried.
        retrain: whether the reader is then trained afresh on the chosen one.
    """

    kind: Literal["searched"]
    candidates: int = Field(256, ge=1, le=100_000)
    retrain: bool = False


class Learned(RandomPrior):
    """A mask that starts as a random one, and is learned by gradient together with the reader.

    Attributes:
        kind: a mask that is learned together with the reader.
        learning_rate: that of the lines' scores.
    """

    kind: Literal["learned"]
    learning_rate: float = Field(0.3, gt=0, le=100)


class Loupe(RandomPrior):
    """A mask learned for the image, together with a VarNet (Bahadir et al. 2020).

    Attributes:
        kind: a mask that is learned for the image, together with a VarNet.
        learning_rate: that of the lines' scores.
    """

    kind: Literal["loupe"]
    centre_share: Fraction = 0
    learning_rate: float = Field(0.03, gt=0, le=100)


_Offsets = Annotated[tuple[int, ...], Field(min_length=1)]


class Lines(Cartesian):
    """The user's own mask, or a list of masks that a cine's frames take in turn.

    Attributes:
        kind: a mask of your own.
        lines: offsets from the centre, or a flag for each line of the matrix. A list of such lists
            gives a cine's frames in turn.
    """

    kind: Literal["lines"]
    lines: _Offsets | Annotated[tuple[_Offsets, ...], Field(min_length=1)]

    @field_validator("lines", mode="before")
    @classmethod
    def _as_offsets(cls, value: Any) -> Any:
        """Accept arrays too, and masks that have a flag for each line, with DC at `len // 2`."""
        value = value.tolist() if hasattr(value, "tolist") else value
        if not isinstance(value, list | tuple | range):
            return value
        if all(np.ndim(item) for item in value):
            by_frame = [cls._as_offsets(mask) for mask in value]
            is_repeated = by_frame and all(mask == by_frame[0] for mask in by_frame)
            return by_frame[0] if is_repeated else by_frame
        is_flags = len(value) > 2 and all(item in (0, 1) for item in value)
        return (np.flatnonzero(value) - len(value) // 2).tolist() if is_flags else list(value)

    def draw(self, available: Mask, rng: np.random.Generator) -> Mask:
        return self.draw_cine(available, 1, rng)[0]

    def draw_cine(self, available: Mask, frames: int, rng: np.random.Generator) -> list[Mask]:
        line_lists = self.lines if isinstance(self.lines[0], tuple) else [self.lines]
        by_frame = [np.unique(lines) for lines in line_lists]
        if len(by_frame) > frames:
            raise InputError(
                f"it has {len(by_frame)} lists of lines for {frames} frames. Give fewer."
            )
        if len(missing := np.setdiff1d(np.concatenate(by_frame), available)):
            raise InputError(
                f"line {missing[0]} is not in the scans. Give lines as offsets from the centre, "
                f"from {available[0]} to {available[-1]}."
            )
        return [by_frame[frame % len(by_frame)] for frame in range(frames)]


class NonCartesian(Settings):
    """A sampling along a non-Cartesian trajectory."""

    def design(self, readout: Readout, folder: Path) -> Coordinates:
        """Return (samples, shots, 2) in cycles/FOV. A file's name is relative to `folder`."""
        raise NotImplementedError


class _RotatedShots(NonCartesian):
    """Copies of one shot, which reach the fraction `extent` of k-space's radius.

    Attributes:
        shots: the spokes or arms of one slice.
        samples: those of one shot. By default they are four times the matrix, or for a dense spiral
            enough to leave no gaps.
        extent: the fraction of k-space's radius that is reached.
    """

    shots: int = Field(16, ge=1, le=2048)
    samples: int | None = Field(None, ge=16, le=16_384)
    extent: Fraction = Field(1.0, gt=0)

    def _sample_count(self, readout: Readout) -> int:
        samples = self.samples or 4 * max(readout.matrix)
        trajectories.check_size(samples, self.shots)
        return samples


class Radial(_RotatedShots):
    """Spokes through the centre, at equal angles or each a golden angle on from the last.

    Attributes:
        kind: spokes through the centre.
    """

    kind: Literal["radial", "golden-angle"]

    def design(self, readout: Readout, folder: Path) -> Coordinates:
        step = np.pi / self.shots if self.kind == "radial" else trajectories.GOLDEN_ANGLE
        spokes = trajectories.spokes(step * np.arange(self.shots), self._sample_count(readout))
        return spokes * self.extent * readout.edge


class Spiral(_RotatedShots):
    """Arms from the centre outwards, with as many turns as are of use and feasible.

    Attributes:
        kind: arms from the centre outwards.
        density: values above 1 crowd the turns at the centre.
    """

    kind: Literal["spiral", "dense-spiral"]
    density: float = Field(1.0, ge=1, le=4)

    def design(self, readout: Readout, folder: Path) -> Coordinates:
        return _design_spiral(self, readout, self._sample_count(readout)).copy()


@lru_cache(maxsize=256)  # It is slow, and a run's splits and a search's candidates repeat it.
def _design_spiral(spiral: Spiral, readout: Readout, samples: int) -> Coordinates:
    is_dense = spiral.kind == "dense-spiral"
    design_arms = partial(
        trajectories.spiral,
        shots=spiral.shots,
        edge=spiral.extent * readout.edge,
        density=spiral.density,
        readout=readout,
        keeps_spacing=is_dense,
    )
    arms = design_arms(samples)
    if is_dense and not spiral.samples:  # It is to leave no gaps along an arm either.
        max_step_cycles = np.linalg.norm(np.diff(arms, axis=0), axis=2).max()
        needed = 64 * math.ceil(samples * max_step_cycles / 64)
        return arms if needed == samples else design_arms(needed)
    return arms


class FromFile(NonCartesian):
    """The user's own coordinates.

    Attributes:
        kind: a trajectory of your own.
        file: a `.npy` of (shots, samples, 2), or a table of `shot`, `kx`, `ky` and perhaps
            `sample`, in cycles per field of view.
    """

    kind: Literal["coordinates"]
    file: str

    def design(self, readout: Readout, folder: Path) -> Coordinates:
        from scantrial.protocol.trajectory_files import read_coordinates  # pandas is slow to load

        return read_coordinates(folder / expand_home(self.file), readout.edge)


_PRESETS: dict[str, dict[str, object]] = {
    "center": {"kind": "centre"},
    "radial-paper": {"kind": "radial", "shots": 16, "samples": 1280},
}


def _expand_preset(value: Any) -> Any:
    table = expand_kind(value)
    if isinstance(table, dict) and (preset := _PRESETS.get(str(table.get("kind")))):
        return preset | table | {"kind": preset["kind"]}
    return table


SamplingSettings = Annotated[
    Full
    | Console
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
    BeforeValidator(_expand_preset),
]


def with_sampling(
    protocol: Protocol, sampling: SamplingSettings, folder: Path, rng: np.random.Generator
) -> Protocol:
    """Return a full protocol with a sampling's first lines, ky-kz mask or trajectory."""
    if isinstance(sampling, NonCartesian):
        coordinates = sampling.design(protocol.readout, folder)
        if adc_length(len(coordinates), protocol.scanner) != len(coordinates):
            raise InputError(
                f"its shots have {len(coordinates)} samples, which this vendor's scanners cannot "
                "take. Give a multiple of 4."
            )
        return protocol.with_trajectory(coordinates)
    available, sequence = protocol.available_lines, protocol.sequence
    if sequence.slab and len(protocol.masks) == 1:
        slab_mask = sampling.draw_slab(available, sequence.partitions, rng)
        if slab_mask is not None:
            return protocol.with_slab_mask(slab_mask)
    return protocol.with_masks(sampling.draw_cine(available, protocol.frames, rng))
