"""Finding the Cartesian lines in a sequence's k-space, and putting their samples on the grid."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scantrial.data.formats.encoding import check_shape_fits
from scantrial.data.formats.epi import GRID_TOLERANCE, Floats, Lines, regridding_matrix
from scantrial.data.formats.played import PlayedReadouts
from scantrial.data.formats.readouts import Ints, Samples

# In cycles/FOV: how far the middle of a line may stray from its row of k-space, and its ends,
# where an EPI blip begins.
_MAX_STRAY, _MAX_STRAY_AT_ENDS = 0.1, 0.25
_MIN_STEP = 0.3  # cycles/FOV between lines, which is more than any phase oversampling
_MAX_REGRIDDED_SAMPLES = 4096


class Sweep(NamedTuple):
    """A straight run along x within a path: its samples' indices, their kx, and its ky and kz."""

    samples: Ints
    kx: Floats
    ky: float
    kz: float


class PlayedLines(NamedTuple):
    """The lines of some ADCs, in the order of playing. One ADC may hold a whole EPI train.

    Attributes:
        adc: (lines,) the ADC that each is part of.
        sweeps: each one's sweep, which `offsets` (lines, 3) moves to its place.
    """

    adc: Ints
    sweeps: list[Sweep]
    offsets: Floats

    @property
    def ky(self) -> Floats:
        return self.offsets[:, 1] + [sweep.ky for sweep in self.sweeps]

    @property
    def kz(self) -> Floats:
        return self.offsets[:, 2] + [sweep.kz for sweep in self.sweeps]

    @property
    def kx_ends(self) -> Floats:
        """(lines, 2) kx at each one's first and last sample."""
        return self.offsets[:, :1] + [(sweep.kx[0], sweep.kx[-1]) for sweep in self.sweeps]


def find_lines(
    played: PlayedReadouts, adcs: Ints, is_image: NDArray[np.bool_]
) -> PlayedLines | None:
    """Return the straight lines along x of some ADCs, or None if an image's ADC has none.

    Args:
        is_image: whether each ADC of the sequence belongs in the image.
    """
    by_path: dict[int, list[Sweep]] = {}
    owners, sweeps = [], []
    for adc, path in zip(adcs.tolist(), played.path_index[adcs].tolist(), strict=True):
        if path not in by_path:
            by_path[path] = _split_into_sweeps(played.paths[path])
        if is_image[adc] and not by_path[path]:
            return None
        owners += [adc] * len(by_path[path])
        sweeps += by_path[path]
    return PlayedLines(np.array(owners), sweeps, played.offsets[owners])


def _split_into_sweeps(path: Floats) -> list[Sweep]:
    """Cut a path where kx turns. Return nothing unless all its long pieces are straight."""
    steps = np.diff(path[:, 0])
    moving = np.flatnonzero(np.abs(steps) > 1e-4)
    if len(moving) < 3 or np.abs(steps).max() > 1 + GRID_TOLERANCE:
        return []
    turns = moving[1:][np.diff(np.sign(steps[moving])) != 0]
    sweeps = []
    for first, last in pairwise([moving[0], *turns, moving[-1] + 1]):
        piece = path[first : last + 1]
        length = abs(piece[-1, 0] - piece[0, 0])
        if length < 0.25 * np.ptp(path[:, 0]):  # It is the end of a prephaser or of a ramp.
            continue
        from_middle = np.abs(piece[:, 0] - (piece[0, 0] + piece[-1, 0]) / 2)
        _, ky, kz = piece[from_middle.argmin()].tolist()
        stray = np.abs(piece[:, 1:] - (ky, kz)).max(axis=1)
        if stray[from_middle <= 0.4 * length].max() > _MAX_STRAY:
            return []
        samples = first + np.flatnonzero(stray < _MAX_STRAY_AT_ENDS)
        sweeps.append(Sweep(samples, path[samples, 0], ky, kz))
    is_mostly_lines = 2 * sum(len(sweep.samples) for sweep in sweeps) > len(moving)
    return sweeps if is_mostly_lines else []


def snap_to_grid(k: Floats, step: float | None = None) -> tuple[Ints, float] | None:
    """Return phase encodings as whole steps from DC and the step, or None if they lie on no grid.

    Args:
        k: (lines,) in cycles/FOV. They may all be half a step off, which only tilts the phase.
        step: in cycles/FOV. By default it is 1, or less if the field of view is oversampled.
    """
    if step is None:
        gaps = np.diff(np.sort(k))
        gaps = gaps[gaps > 2 * _MAX_STRAY]
        step = 1.0
        if len(gaps) and _MIN_STEP < gaps.min() < 1 - GRID_TOLERANCE:
            step = float(
                gaps.sum() / np.rint(gaps / np.median(gaps[gaps < 1.5 * gaps.min()])).sum()
            )
    shift = np.angle(np.exp(2j * np.pi * k / step).mean()) / (2 * np.pi)
    indices = k / step - (shift + 1 if shift < -0.4 else shift)
    if np.abs(indices - np.rint(indices)).max() > _MAX_STRAY:
        return None
    return np.rint(indices).astype(np.int64), step


def size_to_hold(k: NDArray[np.float64] | Ints) -> int:
    """Return the length of the grid that just holds these offsets from DC."""
    low, high = float(k.min()), float(k.max())
    is_symmetric = max(abs(low + high), abs(high - round(high))) < GRID_TOLERANCE
    return 2 * math.ceil(max(-low, high) - GRID_TOLERANCE) + (1 if is_symmetric else 0)


def grid_lines(
    lines: PlayedLines, read_adc: Callable[[int], Samples], rows: int, max_samples: int
) -> Lines:
    """Return (lines, coils, rows): every line on the grid, with kx rising and no oversampling."""
    shape = (len(lines.adc), len(read_adc(int(lines.adc[0]))), rows)
    check_shape_fits(shape, max_samples)
    gridded = np.zeros(shape, np.complex64)
    # Lines differ in their phase encoding, but have only a few sets of kx between them.
    known: list[tuple[Floats, Callable[[Samples], Samples]]] = []
    regridders = {}
    shifts = lines.offsets[:, 0].tolist()
    for line, adc, sweep, shift in zip(gridded, lines.adc, lines.sweeps, shifts, strict=True):
        if (key := (id(sweep), round(shift, 2))) not in regridders:
            regridders[key] = _find_regridder(sweep.kx + shift, rows, known)
        line[:] = regridders[key](read_adc(adc)[:, sweep.samples])
    return gridded


def _find_regridder(
    kx: Floats, rows: int, known: list[tuple[Floats, Callable[[Samples], Samples]]]
) -> Callable[[Samples], Samples]:
    """Return what puts samples at `kx` on the grid, from `known` or else added to it."""
    for other_kx, regridder in known:
        if len(other_kx) == len(kx) and np.abs(other_kx - kx).max() < GRID_TOLERANCE:
            return regridder
    indices = np.rint(kx).astype(int)
    if np.abs(kx - indices).max() < GRID_TOLERANCE and (np.abs(np.diff(indices)) == 1).all():
        if indices.min() > -(rows // 2):  # On a periodic grid, kx = rows / 2 is -rows / 2.
            indices[2 * indices == rows] *= -1
        is_inside = (indices >= -(rows // 2)) & (indices < rows - rows // 2)

        def regrid(samples: Samples) -> Samples:
            line = np.zeros((len(samples), rows), np.complex64)
            line[:, indices[is_inside] + rows // 2] = samples[:, is_inside]
            return line
    else:
        check_shape_fits((len(kx), rows), _MAX_REGRIDDED_SAMPLES**2)
        matrix = regridding_matrix(kx, rows)

        def regrid(samples: Samples) -> Samples:
            return samples @ matrix

    known.append((kx, regrid))
    return regrid
