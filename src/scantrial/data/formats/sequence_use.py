"""Deciding which account of its k-space raw data are read by: their own, or a sequence's."""

from dataclasses import replace

import numpy as np

from scantrial.base.errors import InputError
from scantrial.data.formats.adc_matching import MatchedAdcs, match_adcs
from scantrial.data.formats.encoding import EncodingSpace
from scantrial.data.formats.ghosts import correct_labelled_epi
from scantrial.data.formats.options import SequenceSource
from scantrial.data.formats.played import ExpectedSequence, PlayedReadouts
from scantrial.data.formats.played_lines import snap_to_grid
from scantrial.data.formats.pulseq import read_played_readouts
from scantrial.data.formats.readouts import is_cartesian, lacks_line_counters
from scantrial.data.formats.records import LINE, PHASE_CORRECTION, REVERSE, Records, select_readouts
from scantrial.data.formats.relabelling import relabel
from scantrial.data.scan import check_finite


def apply_sequence(
    records: Records, encoding: EncodingSpace, seq: SequenceSource | None
) -> tuple[Records, EncodingSpace]:
    """Return raw data as their sequence describes them, or as they are if they need none.

    Args:
        seq: a sequence that was played, which always applies, or one that is only expected.
    """
    if seq is not None and not isinstance(seq, ExpectedSequence):
        played = seq if isinstance(seq, PlayedReadouts) else read_played_readouts(seq)
        return relabel(match_adcs(records, played), played, encoding)
    if not records.is_image.any():
        return records, encoding
    readouts = select_readouts(records, records.is_image)
    is_unlabelled = lacks_line_counters(readouts, encoding)
    if _has_trajectory(records):
        if is_unlabelled and is_cartesian(readouts, encoding):
            return _label_by_coordinates(records, encoding)
        return records, encoding
    needs_sequence = is_unlabelled or encoding.trajectory != "cartesian"
    is_epi = (records.head["flags"] & PHASE_CORRECTION).any() or readouts.is_reversed.any()
    # Siemens' header may not say that it played Pulseq, whose axes run the other way.
    may_be_pulseq = encoding.is_pulseq or encoding.mirrored
    if seq and (needs_sequence or seq.has_trajectory or may_be_pulseq or is_epi):
        try:
            played = seq.load()
            matched = match_adcs(records, played)
        except InputError as error:
            if needs_sequence:
                raise InputError(
                    f"it needs its sequence, and the model's own does not fit: {error}"
                ) from None
        else:
            if needs_sequence or _has_same_lines(matched, played):
                return relabel(matched, played, encoding)
    return correct_labelled_epi(records) if is_epi else records, encoding


def _label_by_coordinates(
    records: Records, encoding: EncodingSpace
) -> tuple[Records, EncodingSpace]:
    """Number straight lines by their stored coordinates. If they miss the grid, keep those."""
    as_trajectory = records, replace(encoding, trajectory="other")
    rows = np.flatnonzero(records.is_image)
    head = records.head.copy()
    if np.ptp(head["number_of_samples"][rows]) or head["number_of_samples"][rows[0]] < 2:
        return as_trajectory
    stored = np.array([records.read_trajectory(row)[:, :2] for row in rows.tolist()])
    check_finite(stored)
    scale, _ = encoding.fit_trajectory(stored[None], encoding.trajectory_units)
    oversampling = (
        np.divide(encoding.encoded_mm[:2], encoding.recon_mm[:2])
        if all(encoding.recon_mm[:2])
        else 1
    )
    kx, ky = np.moveaxis(stored * scale * oversampling, -1, 0)
    grid = snap_to_grid(ky[:, 0], step=1)
    if (
        grid is None
        or np.ptp(ky, axis=1).max() > 0.1
        or np.abs(np.abs(np.diff(kx)) - 1).max() > 0.01
    ):
        return as_trajectory
    centre = max(encoding.encoded[1] // 2, -int(grid[0].min()))
    head["idx"][LINE][rows] = grid[0] + centre
    head["center_sample"][rows] = np.abs(kx).argmin(axis=1)
    is_reversed = kx[:, 1] < kx[:, 0]
    head["flags"][rows] &= ~np.uint64(REVERSE)
    head["flags"][rows[is_reversed]] |= np.uint64(REVERSE)
    return records._replace(head=head), replace(encoding, centre=(centre, encoding.centre[1]))


def _has_trajectory(records: Records) -> bool:
    """Return whether the image readouts hold coordinates, and not only room for them."""
    rows = np.flatnonzero(records.is_image)
    if records.head["trajectory_dimensions"][rows].min() < 2:
        return False
    sampled = rows[np.linspace(0, len(rows) - 1, 8).astype(int)]
    return any(records.read_trajectory(row)[:, :2].any() for row in sampled.tolist())


def _has_same_lines(matched: MatchedAdcs, played: PlayedReadouts) -> bool:
    """Return whether the raw data's line counters are the sequence's labels."""
    adcs = matched.adcs[(played.label("NOISE") | played.label("NAV"))[matched.adcs] == 0]
    counters = matched.records.head["idx"][LINE][matched.first_rows(adcs)]
    return not np.ptp(counters - played.label("LIN")[adcs])
