"""Checks that all of a scan arrived. Each raises an `InputError` that says what is missing."""

import math

import numpy as np
from numpy.typing import NDArray

from scantrial.base.errors import InputError
from scantrial.data.formats.encoding import EncodingSpace
from scantrial.data.formats.mrd import COUNTERS
from scantrial.data.formats.readouts import rank_rows
from scantrial.data.formats.records import LINE, PARTITION
from scantrial.data.scan import Scan
from scantrial.serving.header import ScanHeader

_PLURALS = {"phase": "cardiac phases"}


def check_readouts(heads: NDArray[np.void], header: ScanHeader, encoding: EncodingSpace) -> None:
    """Check that each counter takes as many values as the header says, and no readout is missing.

    Which lines are needed depends on what reads them, so that is left to `check_lines` or a model.

    Args:
        heads: (readouts,) the MRD headers of the image readouts.
    """
    counters = heads["idx"]
    for name in COUNTERS:
        check_count(name, len(np.unique(counters[name])), header.count(name))
    slice_span = int(np.ptp(counters["slice"])) + 1
    check_count("slice", len(np.unique(counters["slice"])), slice_span)
    partition_count = len(np.unique(counters[PARTITION]))
    if partition_count > 1 or encoding.encoded[2] > 1:
        check_count("partition", partition_count, _min_encoding_steps(header, PARTITION))
    _check_equal_readout_counts(counters)

    lengths = heads["number_of_samples"].astype(int) - heads["discard_pre"] - heads["discard_post"]
    is_cartesian = not heads["trajectory_dimensions"].any()
    full_length = encoding.encoded[0]
    if is_cartesian and lengths.min() < full_length / 2:  # A partial echo has at least half.
        raise InputError(
            f"The scan is incomplete: a readout has {lengths.min()} of {full_length} samples."
        )


def check_images(scan: Scan, header: ScanHeader) -> None:
    """Check that a scan sent as images has the slices, contrasts and frames of its header."""
    for name, count in zip(("slice", "contrast", "phase"), scan.kspace.shape[:3], strict=True):
        check_count(name, count, header.count(name))


def check_lines(acquired: NDArray[np.bool_] | None, header: ScanHeader) -> None:
    """Check that no line is missing, as a scan needs if no model reads it: gaps would alias.

    Args:
        acquired: (lines,) which arrived. It is None for a non-Cartesian scan or one of images.
    """
    if acquired is None:
        return
    lines = np.flatnonzero(acquired)
    is_contiguous = len(lines) > 0 and lines[-1] - lines[0] + 1 == len(lines)
    if not is_contiguous or header.acceleration[LINE] > 1:
        raise InputError(
            "The scan is undersampled or incomplete: there are gaps between its lines. Send the "
            "scanner's own images, or serve the model that this sampling belongs to."
        )
    check_count("line", len(lines), _min_encoding_steps(header, LINE))


def check_count(name: str, count: int, expected_count: int) -> None:
    """Check that enough slices, lines or the like arrived. `name` is in the singular."""
    if count < expected_count:
        plural = _PLURALS.get(name, f"{name}s")
        raise InputError(
            f"The scan is incomplete: {count} of its {expected_count} {plural} arrived."
        )


def _check_equal_readout_counts(counters: NDArray[np.void]) -> None:
    """Check that every slice, and every average, has as many readouts as the others."""
    axes = (["slice"], ["contrast", "set", "repetition", "phase"], ["average"])
    indices = tuple(
        rank_rows(np.column_stack([counters[name] for name in names]).astype(np.int64))
        for names in axes
    )
    shape = tuple(int(index.max()) + 1 for index in indices)  # (slices, volumes, averages)
    _, counts = np.unique(np.ravel_multi_index(indices, shape), return_counts=True)
    if len(counts) < math.prod(shape) or np.ptp(counts.reshape(shape), axis=0).any():
        raise InputError(
            "The scan is incomplete: some of its slices lack readouts that others have."
        )
    # Averages may take the odd and the even lines in turn, and so differ by one.
    if np.ptp(counts.reshape(shape), axis=2).max() > 1:
        raise InputError("The scan is incomplete: one of its averages lacks readouts.")


def _min_encoding_steps(header: ScanHeader, counter: str) -> int:
    """Return how many lines or partitions must arrive."""
    count = header.count(counter) // header.acceleration[counter]
    # Converters disagree on whether a counter's maximum is acquired, so an odd count may be one
    # too many.
    return count - 1 if count % 2 == 1 and count > 8 else count
