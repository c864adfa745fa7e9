"""Finding the centre of Cartesian k-space: where the header says, unless the data plainly disagree.

A wrong centre leaves the magnitude image as it is, but every mask would then miss the middle.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import median_filter

from scantrial.base.errors import InputError
from scantrial.data.formats.encoding import EncodingSpace
from scantrial.data.formats.readouts import UNLABELLED_REFUSAL, Ints, Readouts, rank_rows

MAX_OVERHANG = 2  # steps by which k-space may pass its grid's edge, and wrap around
_MIN_PEAK_RATIO = 3  # of the peak's amplitude to that at the stated centre, for the data to win
# How far an echo may lie from the stated centre, as a fraction of the axis. Gradient delays and
# uneven fields move it by several steps. An axis that is filled about its middle is trusted most.
_TOLERANCE, _TOLERANCE_IF_FILLED, _MIN_TOLERANCE_STEPS = 0.04, 0.1, 3


class Centres(NamedTuple):
    """Where DC lies.

    Attributes:
        line, partition: the counters that pass through it.
        sample: (readouts,) its index among each one's usable samples, once they are in order.
    """

    line: int
    partition: int
    sample: Ints


def find_centres(readouts: Readouts, encoding: EncodingSpace, planes: Ints) -> Centres:
    """Return the centre of k-space along each axis, checked on the middle slice.

    Args:
        planes: (readouts, 3) each one's slice, contrast and frame.
    """
    stated = list(encoding.centre)
    if encoding.mirrored:  # Siemens' readouts are right where a converter's header may not be.
        stated = [a or b for a, b in zip(readouts.centre_counters, stated, strict=True)]
    if encoding.played:
        return Centres(stated[0] or 0, stated[1] or 0, readouts.centre)

    @cache
    def read_amplitudes(index: int) -> NDArray[np.float32]:
        """Return a readout's largest magnitude over the coils, for its usable samples in order."""
        before, after = readouts.discard[index]
        samples = readouts.read_samples(index)[:, before : readouts.length[index] - after]
        return np.abs(samples).max(axis=0)[:: -1 if readouts.is_reversed[index] else 1]

    def locate(counters: Ints, rows: Ints, centre: int | None, encoded: int) -> int:
        positions, first = np.unique(counters[rows], return_index=True)
        low, high = int(counters.min()), int(counters.max())
        length = max(encoded, high - low + 1)
        fitting = int(np.clip(centre or length // 2, high - (length - 1) // 2, low + length // 2))
        candidates = [fitting]  # A centre of 0 is one never filled in.
        if centre and abs(centre - fitting) < length / 2:
            is_far = abs(centre - fitting) > MAX_OVERHANG
            candidates = [centre, fitting] if is_far else [fitting, centre]
        return _choose_centre(
            positions,
            lambda index: float(read_amplitudes(int(rows[first[index]])).max(initial=0)),
            candidates,
            length,
            is_filled=high - low + 1 == length and candidates[0] == fitting,
        )

    def nearest(counters: Ints, rows: Ints, target: int) -> Ints:
        distances = np.abs(counters[rows] - target)
        return rows[distances == distances.min()]

    in_slice = np.flatnonzero(planes[:, 0] == (planes[:, 0].max() + 1) // 2)
    in_image = in_slice[(planes[in_slice] == planes[in_slice[0]]).all(axis=1)]
    partition = stated[1] or int(np.median(readouts.partition))
    in_plane = nearest(readouts.partition, in_image, partition)
    _check_lines_are_cartesian(readouts, encoding, in_plane, read_amplitudes)
    line = locate(readouts.line, in_plane, stated[0], encoding.encoded[1])
    if np.ptp(readouts.partition):
        in_row = nearest(readouts.line, in_image, line)
        partition = locate(readouts.partition, in_row, stated[1], encoding.encoded[2])
    by_distance = np.hypot(readouts.line - line, readouts.partition - partition)[in_slice].argsort()
    samples = _find_echoes(readouts, encoding, in_slice[by_distance], read_amplitudes)
    return Centres(line, partition, samples)


def _find_echoes(
    readouts: Readouts,
    encoding: EncodingSpace,
    central_rows: Ints,
    read_amplitudes: Callable[[int], NDArray[np.float32]],
) -> Ints:
    """Return `Centres.sample`, from the most central readouts of each length and direction."""
    before, after = readouts.discard.T
    stated = np.where(readouts.centre, readouts.centre, readouts.length // 2)
    usable = np.maximum(readouts.length - before - after, 0)
    encoded = max(encoding.encoded[0], int(usable.max()))
    # A reversed readout's centre counts its samples as stored, but some count them once flipped.
    as_stored = np.where(
        readouts.is_reversed, readouts.length - 1 - after - stated, stated - before
    )
    columns = [usable, as_stored, stated - before, readouts.is_reversed]
    kinds = rank_rows(np.column_stack(columns))
    echoes = as_stored.copy()
    for kind in np.unique(kinds[central_rows]):
        rows = central_rows[kinds[central_rows] == kind][:3].tolist()
        length, echo, flipped_echo, _ = (int(column[rows[0]]) for column in columns)
        if not length:
            continue
        candidates = [echo, flipped_echo]
        if length == encoded:
            is_near_middle = abs(echo - length // 2) <= MAX_OVERHANG
            candidates.insert(0 if is_near_middle else 2, length // 2)
        profile = np.median([read_amplitudes(row) for row in rows], axis=0).tolist()
        is_filled = length == encoded and candidates[0] == length // 2
        echoes[kinds == kind] = _choose_centre(
            np.arange(length), profile.__getitem__, candidates, encoded, is_filled
        )
    return echoes


def _choose_centre(
    positions: Ints,
    amplitude: Callable[[int], float],
    candidates: Sequence[int],
    length: int,
    is_filled: bool,
) -> int:
    """Return the candidate that the data favour, or their peak if that is plainly elsewhere.

    Args:
        positions: the sorted steps that were measured along an axis of this `length`.
        amplitude: returns the signal at an index of `positions`. It is called sparingly.
        candidates: what the header may mean, the likeliest first.
    """
    indices = {position: index for index, position in enumerate(positions.tolist())}
    centre = candidates[0]
    for other in candidates[1:]:
        if {centre, other} <= indices.keys() and (
            amplitude(indices[other]) > 1.2 * amplitude(indices[centre])
        ):
            centre = other
    tolerance = max(
        length * (_TOLERANCE_IF_FILLED if is_filled else _TOLERANCE), _MIN_TOLERANCE_STEPS
    )
    level = max(map(amplitude, np.abs(positions - centre).argsort()[:3].tolist()))
    spread_out = np.unique(positions // int(tolerance), return_index=True)[1]
    if max(map(amplitude, spread_out.tolist())) <= level:
        return centre
    profile = np.array([amplitude(index) for index in range(len(positions))])
    without_spikes = median_filter(profile, 3, mode="constant")
    is_near_peak = np.abs(np.arange(len(profile)) - without_spikes.argmax()) <= 2
    peak = int(positions[(profile * is_near_peak).argmax()])
    is_elsewhere = abs(peak - centre) > tolerance and without_spikes.max() > _MIN_PEAK_RATIO * level
    return peak if is_elsewhere else centre


def _check_lines_are_cartesian(
    readouts: Readouts,
    encoding: EncodingSpace,
    rows: Ints,
    read_amplitudes: Callable[[int], NDArray[np.float32]],
) -> None:
    """Refuse spokes, spirals and unsorted lines that a header calls Cartesian by default."""
    rows = rows[np.unique(readouts.line[rows], return_index=True)[1]]
    spread_out = rows[np.unique(np.linspace(0, len(rows) - 1, 9).astype(int))]
    profiles = [read_amplitudes(row) for row in spread_out.tolist()]
    if len({len(profile) for profile in profiles}) > 1 or len(profiles[0]) < 16:
        return
    peaks, profile = np.max(profiles, axis=1), np.median(profiles, axis=0)
    if peaks.min() > 0.6 * peaks.max() and len(rows) > 1:  # Every readout meets the centre.
        echo_width = np.mean(profile > 0.5 * profile.max())
        line_span = min(np.ptp(readouts.line[rows]) / max(encoding.encoded[1], 1), 1)
        is_at_an_end = not 0.02 < profile.argmax() / (len(profile) - 1) < 0.98
        if echo_width < (0.1 if is_at_an_end else 0.15 * line_span):
            raise InputError(UNLABELLED_REFUSAL)
    if readouts.counts_readouts and encoding.mirrored and not readouts.centre_counters[0]:
        # In order, the lines beside the strongest are strong too.
        peaks = np.array([read_amplitudes(row).max() for row in rows.tolist()])
        distances = np.abs(np.arange(len(peaks)) - peaks.argmax())
        others = peaks[distances > 1].max(initial=0)
        if others > 0.1 * peaks.max() and peaks[distances == 1].max(initial=0) < 0.15 * others:
            raise InputError(UNLABELLED_REFUSAL)
