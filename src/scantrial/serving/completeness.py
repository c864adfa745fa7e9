"""Whether all of a scan arrived. Each check raises with what is missing."""

import math

import numpy as np
from numpy.typing import NDArray

from scantrial.base.errors import InputError
from scantrial.data.formats.encoding import EncodingSpace
from scantrial.data.formats.mrd import COUNTERS, LINE, PARTITION
from scantrial.data.formats.readouts import ranks
from scantrial.data.scan import Scan
from scantrial.serving.facts import Facts

_PLURALS = {"phase": "cardiac phases"}


def check_readouts(heads: NDArray[np.void], facts: Facts, encoding: EncodingSpace) -> None:
    """Every counter takes each value promised, and every slice has as many readouts as the rest.

    Which lines are needed depends on who reads them: see `check_lines`.
    """
    idx = heads["idx"]
    for name in COUNTERS:
        _check_count(name, len(np.unique(idx[name])), facts.count(name))
    _check_count("slice", len(np.unique(idx["slice"])), int(np.ptp(idx["slice"])) + 1)
    if (partitions := len(np.unique(idx[PARTITION]))) > 1 or encoding.encoded[2] > 1:
        _check_count("partition", partitions, _least(facts, PARTITION))
    slices, volumes, averages = (
        ranks(np.column_stack([idx[name] for name in names]).astype(np.int64))
        for names in (["slice"], ["contrast", "set", "repetition", "phase"], ["average"])
    )
    shape = tuple(int(own.max()) + 1 for own in (slices, volumes, averages))
    counts = np.unique(np.ravel_multi_index((slices, volumes, averages), shape), return_counts=True)
    if len(counts[0]) < math.prod(shape) or np.ptp(table := counts[1].reshape(shape), axis=0).any():
        raise InputError("it is incomplete: some of its slices lack readouts that others have.")
    if np.ptp(table, axis=2).max() > 1:  # averages may take odd and even lines in turn
        raise InputError("it is incomplete: one of its averages lacks readouts.")
    kept = heads["number_of_samples"].astype(int) - heads["discard_pre"] - heads["discard_post"]
    if not heads["trajectory_dimensions"].any() and kept.min() < encoding.encoded[0] / 2:
        raise InputError(
            f"it is incomplete: a readout has {kept.min()} of {encoding.encoded[0]} samples."
        )


def check_images(scan: Scan, facts: Facts) -> None:
    _check_count("slice", scan.slices, facts.count("slice"))
    _check_count("contrast", scan.kspace.shape[1], facts.count("contrast"))
    _check_count("phase", scan.kspace.shape[2], facts.count("phase"))


def check_lines(acquired: NDArray[np.bool_] | None, facts: Facts) -> None:
    """With no model to say which lines are needed, they all are: gaps would fold the image."""
    if acquired is None:
        return
    lines = np.flatnonzero(acquired)
    if not len(lines) or lines[-1] - lines[0] >= len(lines) or facts.acceleration[1] > 1:
        raise InputError(
            "it is undersampled or incomplete: there are gaps between its lines. Send the "
            "scanner's own images, or serve the model that this sampling belongs to."
        )
    _check_count("line", len(lines), _least(facts, LINE))


def _least(facts: Facts, counter: str) -> int:
    """Converters differ by one on whether a limit's maximum is acquired."""
    promised = facts.count(counter) // facts.acceleration[counter == PARTITION]
    return promised - (promised % 2 and promised > 8)


def _check_count(name: str, arrived: int, promised: int) -> None:
    if arrived < promised:
        plural = _PLURALS.get(name, f"{name}s")
        raise InputError(f"it is incomplete: {arrived} of its {promised} {plural} arrived.")
