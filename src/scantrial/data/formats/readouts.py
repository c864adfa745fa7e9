"""The image readouts of raw data, and the slices, contrasts and frames that they belong to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from scantrial.base.errors import InputError
from scantrial.data.formats.encoding import MULTIBAND_REFUSAL, EncodingSpace

Ints = NDArray[np.int64]
Samples = NDArray[np.complex64]  # (coils, samples)
UNLABELLED_REFUSAL = (
    "its counters do not say where its readouts lie in k-space, which is known only to its "
    "sequence. Give the Pulseq file that was played with --seq."
)


@dataclass(frozen=True)
class Readouts:
    """The image readouts of one scan. Each array has a row for each readout.

    Attributes:
        read_samples: returns a readout's (coils, samples), given its index.
        length, centre: its number of samples, and which of them is at the centre of k-space.
        discard: (readouts, 2) the samples to ignore at its start and end.
        contrast, frame, repeat: (readouts, counters). `repeat` tells a line's averages apart.
        position: (readouts, 3) the centre of its slice, in LPS mm.
        directions: (readouts, 3, 3) the LPS directions of its readout, phase encoding and normal.
        noise: the samples of the scan's noise readouts.
        read_trajectory: returns a readout's coordinates (samples, 2 or more), if any are stored.
        read_joined: returns the samples of a range of readouts end to end, with a single copy.
        centre_counters: the central line and partition, where a Siemens scanner would state them.
    """

    read_samples: Callable[[int], Samples]
    coils: Ints
    length: Ints
    centre: Ints
    discard: Ints
    is_reversed: NDArray[np.bool_]
    line: Ints
    partition: Ints
    slice: Ints
    contrast: Ints
    frame: Ints
    repeat: Ints
    position: NDArray[np.float64]
    directions: NDArray[np.float64]
    noise: Sequence[Samples]
    read_trajectory: Callable[[int], NDArray[np.float32]] | None = None
    read_joined: Callable[[int, int], NDArray[np.complex64]] | None = None
    centre_counters: Sequence[int] = (0, 0)

    @property
    def counts_readouts(self) -> bool:
        """Whether the line counter rises by one with every readout."""
        return bool((np.diff(self.line) == 1).all())


def assign_planes(readouts: Readouts, encoding: EncodingSpace) -> Ints:
    """Return (readouts, 3) each one's slice or slab, contrast and frame."""
    if encoding.is_multiband:
        raise InputError(MULTIBAND_REFUSAL)
    if np.ptp(readouts.coils):
        raise InputError("its readouts come from different numbers of coils. Export one scan.")
    slices, centres = sort_slices(readouts.slice, readouts.position, readouts.directions)
    if centres is not None and np.ptp(readouts.partition):
        # Slabs must follow each other in the direction in which their partitions run.
        rises = (centres[-1] - centres[0]) @ readouts.directions[0, 2] > 0
        if rises == encoding.mirrored:
            slices = slices.max() - slices
    return np.stack([slices, rank_rows(readouts.contrast), rank_rows(readouts.frame)], axis=1)


def is_cartesian(readouts: Readouts, encoding: EncodingSpace) -> bool:
    """Return whether the readouts are parallel lines.

    A header often says "cartesian" only by default, so a stored trajectory has the last word.
    """
    if encoding.trajectory != "cartesian" or readouts.read_trajectory is None:
        return encoding.trajectory == "cartesian"
    indices = np.linspace(0, len(readouts.line) - 1, 8).astype(int).tolist()
    shots = [readouts.read_trajectory(index)[:, :2] for index in indices]
    spans = np.max([np.ptp(shot, axis=0) for shot in shots], axis=0)
    return not spans.min() > 0.2 * spans.max()


def lacks_line_counters(readouts: Readouts, encoding: EncodingSpace) -> bool:
    """Return whether the line counters are constant, or do no more than count the readouts.

    Siemens' Pulseq interpreter counts the readouts there if the sequence has no labels.
    """
    if not np.ptp(readouts.line):
        return True
    if readouts.counts_readouts and encoding.mirrored and not readouts.centre_counters[0]:
        return encoding.is_pulseq or len(readouts.line) > 1.25 * encoding.encoded[1]
    counters = (readouts.slice, readouts.contrast, readouts.frame, readouts.partition)
    distinct = rank_rows(np.column_stack([*counters, readouts.line]))
    return bool(np.median(np.bincount(rank_rows(np.column_stack([distinct, readouts.repeat])))) > 2)


def rank_rows(counters: Ints) -> Ints:
    """Number the distinct rows of (readouts, counters) from 0, in order."""
    if not counters.any():
        return np.zeros(len(counters), np.int64)
    columns = counters.reshape(len(counters), -1).T
    columns = columns - columns.min(axis=1, keepdims=True)
    key = np.ravel_multi_index(tuple(columns), tuple(columns.max(axis=1) + 1))
    return np.unique(key, return_inverse=True)[1]


def count_earlier(keys: Ints) -> Ints:
    """Return (items,) how many earlier items have the same key as each."""
    order = np.argsort(keys, kind="stable")
    return (np.arange(len(keys)) - np.searchsorted(keys[order], keys[order]))[np.argsort(order)]


def sort_slices(
    counters: Ints, position: NDArray[np.float64], directions: NDArray[np.float64]
) -> tuple[Ints, NDArray[np.float64] | None]:
    """Number the slices by position. A scanner counts them as acquired, often interleaved.

    Returns:
        (readouts,) each one's slice, and (slices, 3) the slices' centres in LPS mm. The centres
        are None unless the slices form a parallel stack.
    """
    _, first, slices = np.unique(counters, return_index=True, return_inverse=True)
    directions, centres = directions[first], position[first]
    if not np.abs(directions - directions[0]).max() <= 1e-3:
        return slices, None
    is_oriented = abs(np.linalg.det(directions[0])) > 0.9
    normal = directions[0, 2] if is_oriented else np.eye(3)[np.ptp(centres, axis=0).argmax()]
    heights = centres @ normal
    if (np.diff(np.sort(heights)) < 1e-5).any():
        return slices, None
    order = np.arange(len(heights)) if (np.diff(heights) < 0).all() else np.argsort(heights)
    return np.argsort(order)[slices], centres[order] if is_oriented else None
