"""Pairing the readouts of raw data with the ADCs of the sequence that was played."""

from typing import NamedTuple

import numpy as np

from scantrial.base.errors import InputError
from scantrial.data.formats.played import PlayedReadouts
from scantrial.data.formats.readouts import Ints, Samples
from scantrial.data.formats.records import DUMMY, NOISE, Records


class MatchedAdcs(NamedTuple):
    """The readouts of each ADC. A scanner splits a long ADC into several.

    Attributes:
        adcs: the indices of the sequence's ADCs that the raw data hold.
        rows: by ADC, the indices of its readouts among the records.
    """

    records: Records
    adcs: Ints
    rows: dict[int, list[int]]

    def read_adc(self, adc: int) -> Samples:
        """Return an ADC's (coils, samples)."""
        return np.hstack([self.records.read_samples(row) for row in self.rows[adc]])

    def first_rows(self, adcs: Ints) -> Ints:
        """Return the index among the records of each ADC's first readout."""
        return np.array([self.rows[adc][0] for adc in adcs.tolist()], np.int64)


def match_adcs(records: Records, played: PlayedReadouts) -> MatchedAdcs:
    """Pair readouts and ADCs in order, or raise an `InputError` that says how they differ.

    The raw data may lack the sequence's noise ADCs, and may hold the scanner's own noise scan.
    """
    flags, lengths = records.head["flags"], records.head["number_of_samples"].astype(np.int64)
    all_rows, signal_rows = np.arange(len(flags)), np.flatnonzero((flags & (NOISE | DUMMY)) == 0)
    adc_lengths = played.lengths
    all_adcs, signal_adcs = np.arange(len(adc_lengths)), np.flatnonzero(played.label("NOISE") == 0)
    for rows, adcs in [(signal_rows, signal_adcs), (all_rows, all_adcs), (signal_rows, all_adcs)]:
        row_ends, adc_ends = np.cumsum(lengths[rows]), np.cumsum(adc_lengths[adcs])
        if not len(rows) or not len(adcs) or row_ends[-1] != adc_ends[-1]:
            continue
        stops = (np.searchsorted(row_ends, adc_ends) + 1).tolist()
        if np.isin(adc_ends, row_ends).all() and _could_be_segments(lengths[rows], stops):
            row_list, starts = rows.tolist(), [0, *stops[:-1]]
            spans = zip(adcs.tolist(), starts, stops, strict=True)
            return MatchedAdcs(records, adcs, {adc: row_list[a:b] for adc, a, b in spans})
    is_flagged = len(signal_rows) < len(all_rows)
    rows, adcs = (signal_rows, signal_adcs) if is_flagged else (all_rows, all_adcs)
    raise InputError(
        f"it has {_describe(lengths[rows], 'readouts')}, and the sequence plays "
        f"{_describe(adc_lengths[adcs], 'ADCs')}. Check that the scan is complete, and give --seq "
        "the very file that was played."
    )


def _could_be_segments(lengths: Ints, stops: list[int]) -> bool:
    """Return whether no ADC is split into pieces too short to be a scanner's segments."""
    min_segment = 128
    pieces = np.diff([0, *stops])
    return bool((lengths[np.repeat(pieces > 1, pieces)] >= min_segment).all())


def _describe(lengths: Ints, noun: str) -> str:
    if not len(lengths):
        return f"no {noun}"
    span = f"{lengths.min():,} to {lengths.max():,}" if np.ptp(lengths) else f"{lengths[0]:,}"
    return f"{len(lengths):,} {noun} of {span} samples"
