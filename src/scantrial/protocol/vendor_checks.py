"""Checking a Pulseq file against the rules of a vendor's interpreter.

A scan repeats a few shapes many times, so each shape is decoded once, and the rules that concern
every block are checked on arrays.
"""

from collections.abc import Hashable, Iterator
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import pypulseq as pp
from numpy.typing import ArrayLike, NDArray

from scantrial.protocol.vendors import Vendor

_CHANNELS = ("rf", "gx", "gy", "gz", "adc")  # columns 1 to 5 of pypulseq's table of blocks
_GRADIENTS = _CHANNELS[1:4]
_TOLERANCE_S = 1e-9
_MAX_SHAPE_ERROR = 1e-4  # of the peak, between shapes that differ only by the file's rounding
_MAX_RESTING_HZ_M = 1.0

_Indices = NDArray[np.intp]
_Breach = tuple[str, ArrayLike]  # a rule as it is broken, and the indices of the blocks that do so


def vendor_problems(sequence: pp.Sequence, vendor: Vendor) -> list[str]:
    """Return a sentence for each of the vendor's rules that a sequence breaks.

    Args:
        sequence: a sequence that was read from its file.
        vendor: one of `VENDORS`.
    """
    problems = list(_check_definitions(sequence, vendor))
    if not sequence.block_events:
        return [*problems, "The sequence has no blocks."]
    blocks = _Blocks(sequence)
    breaches = list(_check_events(blocks, vendor))
    if vendor.needs_trid:
        segments = _Segments(blocks)
        breaches += [*segments.check(), *_check_guards(blocks, vendor, segments.switching_blocks())]
    else:
        breaches += _check_guards(blocks, vendor, np.arange(len(blocks.duration_s)))
    by_rule: dict[str, list[int]] = {}
    for rule, indices in breaches:
        by_rule.setdefault(rule, []).extend(np.ravel(indices).tolist())
    return problems + [
        f"For {vendor.name}, {rule} (first in block {blocks.numbers[min(indices)]})."
        for rule, indices in by_rule.items()
        if indices
    ]


class _Blocks:
    """A sequence's blocks as arrays.

    Attributes:
        numbers: each block's number in the file.
        duration_s: (blocks,).
        edge_s: (blocks + 1,) when each block starts, and when the last one ends.
        examples: for each channel, one event of each shape and timing, and the first block with it.
        example_index: for each channel, (blocks,) indices into its examples, or -1 for no event.
    """

    def __init__(self, sequence: pp.Sequence) -> None:
        self.sequence, self.numbers = sequence, list(sequence.block_events)
        table = np.array(list(sequence.block_events.values()), dtype=np.intp)
        self.event_ids = dict(zip((*_CHANNELS, "extension"), table.T[1:], strict=True))
        self.duration_s = np.array([sequence.block_durations[number] for number in self.numbers])
        # Whole nanoseconds add up without rounding errors.
        self.edge_s = np.cumsum(np.round(np.r_[0, self.duration_s] * 1e9)) / 1e9
        self.examples: dict[str, list[tuple[SimpleNamespace, int]]] = {}
        self.example_index: dict[str, _Indices] = {}
        for channel in _CHANNELS:
            self._find_examples(channel)

    def _find_examples(self, channel: str) -> None:
        event_ids, first_blocks, inverse = np.unique(
            self.event_ids[channel], return_index=True, return_inverse=True
        )
        examples: list[tuple[SimpleNamespace, int]] = []
        index_by_key: dict[Hashable, int] = {}
        indices = np.full(len(event_ids), -1)
        for place in np.argsort(first_blocks):
            if event_ids[place]:
                key, block = self._shape_key(channel, event_ids[place]), int(first_blocks[place])
                if key not in index_by_key:
                    index_by_key[key] = len(examples)
                    event = getattr(self.sequence.get_block(self.numbers[block]), channel)
                    examples.append((event, block))
                indices[place] = index_by_key[key]
        self.examples[channel], self.example_index[channel] = examples, indices[inverse]

    def _shape_key(self, channel: str, event_id: int) -> Hashable:
        """Return an event's row in the file, without its amplitude, frequency and phase."""
        if channel == "rf":
            return tuple(self.sequence.rf_library.data[event_id][1:6])
        if channel == "adc":
            return tuple(self.sequence.adc_library.data[event_id][:3])
        kind, row = self.sequence.grad_library.type[event_id], self.sequence.grad_library.data
        return kind, *row[event_id][1 if kind == "t" else 3 :]


def _is_off_raster(time_s: ArrayLike, raster_s: float) -> NDArray[np.bool_]:
    steps = np.divide(time_s, raster_s)
    return np.abs(steps - np.round(steps)) * raster_s > _TOLERANCE_S / 2


def _format_us(time_s: float) -> str:
    return f"{time_s * 1e6:g} us"


def _check_definitions(sequence: pp.Sequence, vendor: Vendor) -> Iterator[str]:
    for name, stated_s, raster_s in (
        ("GradientRasterTime", sequence.grad_raster_time, vendor.gradient_raster_s),
        ("RadiofrequencyRasterTime", sequence.rf_raster_time, vendor.rf_raster_s),
    ):
        is_coarser = stated_s > raster_s + _TOLERANCE_S
        if _is_off_raster(stated_s, raster_s) or (is_coarser and not vendor.allows_coarser_rasters):
            need = "a multiple of " if vendor.allows_coarser_rasters else ""
            yield (
                f"For {vendor.name}, {name} must be {need}{_format_us(raster_s)}, and it is "
                f"{_format_us(stated_s)}."
            )


def _check_events(blocks: _Blocks, vendor: Vendor) -> Iterator[_Breach]:
    def off_raster(what: str, raster_s: float) -> str:
        return f"{what} is not a multiple of {_format_us(raster_s)}"

    is_off = _is_off_raster(blocks.duration_s, vendor.block_raster_s)
    yield off_raster("a block's duration", vendor.block_raster_s), np.flatnonzero(is_off)
    for channel in _CHANNELS:
        for event, block in blocks.examples[channel]:
            for what, times_s, raster_s in _rastered_times(event, vendor):
                if _is_off_raster(times_s, raster_s).any():
                    yield off_raster(what, raster_s), block
    segment_samples = blocks.sequence.definitions.get("MaxAdcSegmentLength")
    for adc, block in blocks.examples["adc"]:
        for rule in _check_adc_length(adc, segment_samples, vendor):
            yield rule, block


def _rastered_times(event: SimpleNamespace, vendor: Vendor) -> list[tuple[str, ArrayLike, float]]:
    """Return what in an event must lie on a raster: its name, its times, and that raster."""
    if event.type == "adc":
        return [
            ("an ADC's dwell time", event.dwell, vendor.dwell_step_s),
            ("an ADC's delay", event.delay, vendor.adc_raster_s),
        ]
    if event.type == "rf":
        times_s = np.r_[event.delay, np.diff(event.t)]
        return [("an RF pulse's delay or sample spacing", times_s, vendor.rf_raster_s)]
    times_s = np.r_[event.delay, np.diff(_times_and_shape(event)[0])]
    return [("a gradient's delay, ramp, top or sample spacing", times_s, vendor.gradient_raster_s)]


def _check_adc_length(adc: SimpleNamespace, segment_samples: Any, vendor: Vendor) -> Iterator[str]:
    samples = adc.num_samples
    if vendor.max_adc_samples:
        if segment_samples and segment_samples < samples:
            count, remainder = divmod(samples, int(segment_samples))
            samples = int(segment_samples)
            if remainder or count > vendor.max_adc_segments:
                yield (
                    "MaxAdcSegmentLength does not split an ADC into equal segments, "
                    f"{vendor.max_adc_segments} at most"
                )
            if _is_off_raster(samples * adc.dwell, vendor.gradient_raster_s):
                yield "an ADC's segments do not end on the gradient raster"
        if samples > vendor.max_adc_samples:
            yield (
                f"an ADC has over {vendor.max_adc_samples:,} samples in one piece, and needs "
                "MaxAdcSegmentLength to split it"
            )
    if samples % vendor.adc_samples_divisor:
        yield f"an ADC's samples are not a multiple of {vendor.adc_samples_divisor}"


def _check_guards(blocks: _Blocks, vendor: Vendor, switching: _Indices) -> Iterator[_Breach]:
    """Check the times in which the transmitter and the receiver are switched on and off.

    Args:
        switching: the blocks at whose start both must be off.
    """
    rf_spans_s = [
        (rf.delay - vendor.rf_dead_time_s, rf.delay + rf.shape_dur + vendor.rf_ringdown_s)
        for rf, _ in blocks.examples["rf"]
    ]
    adc_spans_s = [
        (
            adc.delay - vendor.adc_dead_time_s,
            adc.delay + adc.num_samples * adc.dwell + vendor.adc_ringdown_s,
        )
        for adc, _ in blocks.examples["adc"]
    ]
    boundaries_s = blocks.edge_s[np.unique(np.r_[0, switching, len(blocks.duration_s)])]
    boundary = "a segment's edge or a varying delay" if vendor.needs_trid else "its block's edge"
    all_spans_s, all_indices = [], []
    for channel, name, example_spans_s, before_s, after_s in (
        ("rf", "an RF pulse", rf_spans_s, vendor.rf_dead_time_s, vendor.rf_ringdown_s),
        ("adc", "an ADC", adc_spans_s, vendor.adc_dead_time_s, vendor.adc_ringdown_s),
    ):
        indices = np.flatnonzero(blocks.event_ids[channel])
        spans_s = np.reshape(example_spans_s, (-1, 2))[blocks.example_index[channel][indices]]
        spans_s = spans_s + blocks.edge_s[indices, None] + [_TOLERANCE_S, -_TOLERANCE_S]
        first, last = np.searchsorted(boundaries_s, spans_s).T
        guards = f"{_format_us(before_s)} before it and {_format_us(after_s)} after it"
        yield f"{name} is too near {boundary}: it needs {guards}", indices[first != last]
        all_spans_s.append(spans_s)
        all_indices.append(indices)
    start_s, end_s = np.concatenate(all_spans_s).T
    order = np.argsort(start_s)
    overlaps = start_s[order[1:]] < end_s[order[:-1]]
    rule = "RF pulses and ADCs overlap, counting their dead times and ringdown"
    yield rule, np.concatenate(all_indices)[order[1:]][overlaps]


class _Segments:
    """The runs of blocks that `TRID` labels begin. The first run of each label defines the rest.

    Attributes:
        starts, lengths: (segments,) in blocks.
        is_whole: (segments,) whether each has as many blocks as its definition.
        defining_block: (blocks,) the block that the interpreter plays in place of each one.
    """

    def __init__(self, blocks: _Blocks) -> None:
        self.blocks, count = blocks, len(blocks.duration_s)
        trids = _read_trids(blocks)
        self.starts = np.flatnonzero(trids > 0)
        self.lengths = np.diff(np.r_[self.starts, count])
        _, first_runs, inverse = np.unique(
            trids[self.starts], return_index=True, return_inverse=True
        )
        definitions = first_runs[inverse]
        self.is_whole = self.lengths == self.lengths[definitions]
        offsets = np.where(self.is_whole, self.starts - self.starts[definitions], 0)
        self.defining_block = np.arange(count)
        self.defining_block[count - self.lengths.sum() :] -= np.repeat(offsets, self.lengths)
        self.is_delay = ~np.any([blocks.event_ids[channel] for channel in _CHANNELS], axis=0)
        change_s = blocks.duration_s - blocks.duration_s[self.defining_block]
        self.changes_duration = np.abs(change_s) > _TOLERANCE_S

    def switching_blocks(self) -> _Indices:
        """Return the blocks that start a segment, or a delay whose duration varies."""
        varying = self.defining_block[self.changes_duration & self.is_delay]
        return np.r_[self.starts, np.flatnonzero(np.isin(self.defining_block, varying))]

    def check(self) -> Iterator[_Breach]:
        if 0 not in self.starts[:1]:
            yield "the sequence does not start with a TRID label of 1 or more", 0
        differs = "a segment differs from the first one with its TRID"
        yield f"{differs} in its number of blocks", self.starts[~self.is_whole]
        is_stretched = self.changes_duration & ~self.is_delay
        yield f"{differs} in the duration of a block with events", np.flatnonzero(is_stretched)
        for channel in _CHANNELS:
            yield f"{differs} in the presence, shape or timing of {channel}", self._changes(channel)
        library = self.blocks.sequence.grad_library
        for channel in _GRADIENTS:
            # Columns 1 and 2 of an arbitrary gradient's row are its first and last value.
            for column, indices in ((1, self.starts), (2, self.starts + self.lengths - 1)):
                event_ids = self.blocks.event_ids[channel][indices]
                unfinished = [
                    event_id
                    for event_id in np.unique(event_ids[event_ids > 0])
                    if library.type[event_id] != "t"
                    and abs(library.data[event_id][column]) > _MAX_RESTING_HZ_M
                ]
                rule = "a gradient is not zero at a segment's edge"
                yield rule, indices[np.isin(event_ids, unfinished)]

    def _changes(self, channel: str) -> list[int]:
        """Return blocks whose event on a channel is not the defining block's, scaled."""
        examples, actual = self.blocks.examples[channel], self.blocks.example_index[channel]
        defined = actual[self.defining_block]
        suspects = np.flatnonzero(actual != defined)
        pairs = np.stack([actual[suspects], defined[suspects]], axis=1)
        pairs, firsts = np.unique(pairs, axis=0, return_index=True)
        return [
            block
            for (one, other), block in zip(pairs, suspects[firsts], strict=True)
            if min(one, other) < 0
            or channel == "adc"
            or not _is_scaled_copy(examples[one][0], examples[other][0])
        ]


def _read_trids(blocks: _Blocks) -> _Indices:
    """Return (blocks,) the value that each block sets `TRID` to, or 0."""
    sequence, trid_code = blocks.sequence, pp.get_supported_labels().index("TRID") + 1

    @cache
    def find_trid(extension_id: int) -> int:
        if not extension_id:
            return 0
        kind, row_id, next_id = map(int, sequence.extensions_library.data[extension_id])
        if sequence.get_extension_type_string(kind) == "LABELSET":
            value, code = sequence.label_set_library.data[row_id]
            if code == trid_code:
                return int(value)
        return find_trid(next_id)

    return np.array([find_trid(each) for each in blocks.event_ids["extension"].tolist()])


def _times_and_shape(event: SimpleNamespace) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the times in s of an RF pulse's or a gradient's points, and their values."""
    if event.type == "trap":
        corners_s = np.cumsum([0, event.rise_time, event.flat_time, event.fall_time])
        return corners_s, np.array([0, 1, 1, 0])
    return (event.t, event.signal) if event.type == "rf" else (event.tt, event.waveform)


def _is_scaled_copy(event: SimpleNamespace, original: SimpleNamespace) -> bool:
    (times_s, shape), (original_times_s, original_shape) = map(_times_and_shape, (event, original))
    if event.type != original.type or len(shape) != len(original_shape):
        return False
    if np.abs(event.delay + times_s - original.delay - original_times_s).max() > _TOLERANCE_S:
        return False
    scale = np.vdot(original_shape, shape) / (np.vdot(original_shape, original_shape) or 1)
    error = np.abs(shape - scale * original_shape).max()
    return bool(error <= _MAX_SHAPE_ERROR * np.abs(shape).max())
