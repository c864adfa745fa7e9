"""A Pulseq file's blocks, as the time and the gradient areas that pass in each."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pypulseq as pp
from scipy.integrate import cumulative_trapezoid

# A moment is a vector of the time in s and the areas of the x, y and z gradients in cycles/m.
TIME, IN_PLANE, Z = 0, slice(1, 3), 3


@dataclass(frozen=True, eq=False)
class Block:
    """One block, with moments counted from its start.

    Attributes:
        rf, adc: pypulseq's events, or None.
        at_end: (4,) the moment at the block's end.
        at_pulse: (4,) that at the centre of the RF pulse.
        at_samples: (samples, 4) those at the ADC's samples.
        slice_hz_m: the z gradient during the RF pulse.
    """

    rf: SimpleNamespace | None
    adc: SimpleNamespace | None
    at_end: np.ndarray
    at_pulse: np.ndarray | None
    at_samples: np.ndarray | None
    slice_hz_m: float


def read_blocks(sequence: pp.Sequence) -> Iterator[tuple[Block, dict[str, int]]]:
    """Yield each block and the labels as they then stand. Equal blocks are one object."""
    blocks, labels = {}, {}
    for number, event_ids in sequence.block_events.items():
        key = (*event_ids[1:6].tolist(), sequence.block_durations[number])
        if key not in blocks:
            blocks[key] = _integrate_block(sequence.get_block(number))
        if event_ids[6]:
            labels = _update_labels(sequence, event_ids[6], labels)
        yield blocks[key], labels


def _update_labels(sequence: pp.Sequence, extension_id: int, labels: dict) -> dict[str, int]:
    """Follow a block's list of extensions, which is much faster than decoding the block."""
    names, settings, increments = pp.get_supported_labels(), {}, {}
    while extension_id:
        kind_id, row_id, extension_id = sequence.extensions_library.data[extension_id]
        kind = sequence.get_extension_type_string(kind_id)
        if kind == "LABELSET":
            value, code = sequence.label_set_library.data[row_id]
            settings[names[int(code) - 1]] = int(value)
        elif kind == "LABELINC":
            value, code = sequence.label_inc_library.data[row_id]
            increments[names[int(code) - 1]] = int(value)
    labels = labels | settings
    return labels | {name: labels.get(name, 0) + step for name, step in increments.items()}


def _integrate_block(events: SimpleNamespace) -> Block:
    rf, adc = events.rf, events.adc
    at_pulse, at_samples, slice_hz_m = None, None, 0.0
    if rf:
        at_pulse = _moments(events, [rf.delay + rf.center])[0]
        steps = np.diff(_moments(events, rf.delay + np.linspace(0, rf.shape_dur, 33)), axis=0)
        hz_m = steps[:, 1:] / steps[:, :1]
        slice_hz_m = round(float(hz_m[:, 2].mean()), 3)
        if np.abs(hz_m - [0, 0, slice_hz_m]).max() > 1 + 1e-3 * abs(slice_hz_m):
            raise NotImplementedError("Only a constant z gradient is simulated during a pulse.")
    if adc:
        at_samples = _moments(events, adc.delay + (np.arange(adc.num_samples) + 0.5) * adc.dwell)
        if np.ptp(at_samples[:, Z]) > 1:
            raise NotImplementedError("A z gradient is not simulated during a readout.")
    at_end = _moments(events, [events.block_duration])[0]
    return Block(rf, adc, at_end, at_pulse, at_samples, slice_hz_m)


def _moments(events: SimpleNamespace, times_s) -> np.ndarray:
    """Return (times, 4) the moments at these times within a block."""
    areas = [_area(gradient, np.asarray(times_s)) for gradient in (events.gx, events.gy, events.gz)]
    return np.column_stack([times_s, *areas])


def _area(gradient: SimpleNamespace | None, times_s: np.ndarray) -> np.ndarray:
    """Return the exact area up to each time of a gradient that is linear between its corners."""
    if gradient is None:
        return np.zeros(len(times_s))
    if gradient.type == "trap":
        corners_s = np.cumsum([0, gradient.rise_time, gradient.flat_time, gradient.fall_time])
        hz_m = gradient.amplitude * np.array([0, 1, 1, 0])
    elif gradient.time_id > 0:  # An extended trapezoid lists its own ends.
        corners_s, hz_m = gradient.tt, gradient.waveform
    else:
        step_s = gradient.tt[0]
        corners_s = np.concatenate([[0], gradient.tt, [gradient.tt[-1] + step_s]])
        hz_m = np.concatenate([[gradient.first], gradient.waveform, [gradient.last]])
    ends_s = np.clip(times_s - gradient.delay, corners_s[0], corners_s[-1])
    grid_s = np.union1d(corners_s, ends_s)
    areas = cumulative_trapezoid(np.interp(grid_s, corners_s, hz_m), grid_s, initial=0)
    return areas[np.searchsorted(grid_s, ends_s)]
