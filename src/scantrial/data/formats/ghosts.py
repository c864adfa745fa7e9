"""Removing the Nyquist ghost from each slice of a scan, by its navigators or by its own lines."""

import numpy as np
from numpy.typing import NDArray

from scantrial.data.formats import epi
from scantrial.data.formats.records import (
    IMAGE_COUNTERS,
    LINE,
    PARTITION,
    PHASE_CORRECTION,
    REVERSE,
    Records,
    is_image,
    rank_counters,
)

_MIN_DIRECTION_CHANGES = 8  # across an image's lines, for them to be an EPI train


def correct_labelled_epi(records: Records) -> Records:
    """Return records with their ghost removed if they hold navigators in both directions."""
    flags = records.head["flags"]
    is_navigator, is_reversed = (flags & PHASE_CORRECTION) > 0, (flags & REVERSE) > 0
    rows = np.flatnonzero(is_navigator | records.is_image | records.is_calibration)
    heads = records.head[rows]
    is_uniform = all(
        not np.ptp(heads[name]) for name in ("number_of_samples", "active_channels")
    ) and not (heads["discard_pre"].any() or heads["discard_post"].any())
    if len(np.unique(is_reversed[is_navigator])) < 2 or not is_uniform:
        return records
    steps = np.where(is_reversed, -1, 1)
    samples = np.array([records.read_samples(row)[:, :: steps[row]] for row in rows.tolist()])
    correct_ghosts(samples, heads, is_reversed[rows])
    head, data = records.head.copy(), list(records.data)
    head["flags"][rows] &= ~np.uint64(REVERSE)
    head["center_sample"][rows] = heads["center_sample"][is_reversed[rows].argmin()]
    for row, line in zip(rows.tolist(), samples, strict=True):
        data[row] = line
    return Records(head, data, records.traj)


def correct_ghosts(
    samples: epi.Lines, heads: NDArray[np.void], is_reversed: NDArray[np.bool_]
) -> None:
    """Correct, in place, each slice whose images have lines in both directions.

    Args:
        samples: the lines, with the reversed ones flipped.
        heads: (lines,) their MRD headers.
    """
    in_image, counters = is_image(heads["flags"], 0), heads["idx"]
    is_navigator = (heads["flags"] & PHASE_CORRECTION) > 0
    starts_pair = is_navigator[:-1] & is_navigator[1:] & (is_reversed[:-1] != is_reversed[1:])
    starts_pair &= counters["slice"][:-1] == counters["slice"][1:]
    images = rank_counters(heads, *IMAGE_COUNTERS)
    mixed = np.intersect1d(images[in_image & is_reversed], images[in_image & ~is_reversed])
    in_mixed = in_image & np.isin(images, mixed)
    for number in np.unique(counters["slice"][in_mixed]):
        in_slice = counters["slice"] == number
        if len(pairs := np.flatnonzero(starts_pair & in_slice[:-1])):
            backward = np.where(is_reversed[pairs], pairs, pairs + 1)
            phase = epi.navigator_phase(samples[2 * pairs + 1 - backward], samples[backward])
        else:
            first = np.flatnonzero(in_mixed & (images == images[in_mixed & in_slice][0]))
            strongest = first[np.abs(samples[first]).max(axis=(1, 2)).argmax()]
            plane = first[counters[PARTITION][first] == counters[PARTITION][strongest]]
            plane = plane[np.unique(counters[LINE][plane], return_index=True)[1]]
            if np.count_nonzero(np.diff(is_reversed[plane])) < _MIN_DIRECTION_CHANGES:
                continue
            line_index = counters[LINE][plane].astype(np.int64)
            phase = epi.ghost_phase(samples[plane], line_index, is_reversed[plane])
        samples[in_slice] = epi.remove_phase(samples[in_slice], is_reversed[in_slice], phase)
