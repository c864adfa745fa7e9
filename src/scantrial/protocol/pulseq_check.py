"""Reading an exported Pulseq file back, and checking it against its protocol."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pypulseq as pp
from pydantic import BaseModel
from scipy.interpolate import make_interp_spline

from scantrial.base.errors import InputError
from scantrial.physics.constants import GAMMA_HZ_T, RASTER_S
from scantrial.protocol.blocks import Adc
from scantrial.protocol.gradients import Floats
from scantrial.protocol.protocol import Protocol
from scantrial.protocol.schedule import Schedule
from scantrial.protocol.train_design import peak_stimulation_percent
from scantrial.protocol.vendor_checks import vendor_problems
from scantrial.protocol.vendors import VENDORS

MAX_ERROR_CYCLES = 0.01  # between the file's k-space and the protocol's, in cycles/FOV


class PulseqSummary(BaseModel):
    """What the written file holds. All but the nerve stimulation is measured on reading it back."""

    duration_s: float
    readouts: int
    gradient_mt_m: float
    slew_t_m_s: float
    error_cycles_fov: float
    pns_percent: float


def system_of(protocol: Protocol) -> pp.Opts:
    """Return the scanner's limits and rasters. With no vendor, those are Pulseq's usual ones."""
    scanner = protocol.scanner
    vendor = VENDORS[scanner.vendor or "siemens"]
    vendor = vendor if scanner.vendor else replace(vendor, adc_samples_divisor=1)
    return pp.Opts(
        max_grad=scanner.gradient_mt_m,
        grad_unit="mT/m",
        max_slew=scanner.slew_t_m_s,
        slew_unit="T/m/s",
        gamma=GAMMA_HZ_T,
        **vendor.pulseq_options(),
    )


def verify(path: Path, protocol: Protocol) -> PulseqSummary:
    """Read a file, and refuse it unless its timing, gradients and k-space are the protocol's."""
    schedule, sequence = protocol.schedule(), pp.Sequence(system_of(protocol))
    sequence.read(str(path))
    expected_adcs, fov_m = _sampled_adcs(schedule), np.divide(schedule.readout.fov_mm, 1000)
    traces: dict[tuple[int, ...], _Trace] = {}  # A scan repeats a few blocks many times.
    errors: dict[tuple[object, ...], float] = {}
    k, readouts = np.zeros(2), 0
    for index, event_ids in list(sequence.block_events.items())[1:]:  # The first is the noise scan.
        has_pulse, has_adc = bool(event_ids[1]), bool(event_ids[5])
        if (key := (*event_ids[2:5], has_adc)) not in traces:
            traces[key] = _Trace(sequence.get_block(index), sequence.grad_raster_time)
        if has_adc:
            adc, readouts = next(expected_adcs), readouts + 1
            if adc.shot is not None and (key, adc) not in errors:
                expected = schedule.trains.encodings.shots[
                    :: -1 if adc.is_reversed else 1, adc.shot
                ]
                errors[key, adc] = np.abs((k + traces[key].at_samples) * fov_m - expected).max()
        # Every train is back at the centre of k-space before each of its pulses.
        k = np.zeros(2) if has_pulse else k + traces[key].area
    peaks = np.max([trace.peaks for trace in traces.values()], axis=0)
    duration_s, error_cycles = math.fsum(sequence.block_durations.values()), max(errors.values())
    pns_percent = peak_stimulation_percent(schedule.trains)
    checks = {
        "breaks Pulseq's timing rules": not sequence.check_timing()[0],
        "exceeds the gradient limits": (peaks > schedule.readout.limits).any(),
        "exceeds the nerve limit": pns_percent > protocol.scanner.safety.max_pns_percent,
        f"strays {error_cycles:.3f} cycles/FOV from its trajectory": error_cycles
        > MAX_ERROR_CYCLES,
        "has another duration": abs(duration_s - schedule.duration_s) > RASTER_S / 2,
        "lacks readouts": next(expected_adcs, None) is not None,
    }
    if faults := [fault for fault, is_present in checks.items() if is_present]:
        raise InputError(
            f"the sequence, read back, {' and '.join(faults)}, so it was not kept. A trajectory "
            "must be smooth over the gradients' 10 us raster."
        )
    vendor = protocol.scanner.vendor
    if vendor and (problems := vendor_problems(sequence, VENDORS[vendor])):
        raise InputError(f"the sequence was not kept. {' '.join(problems)}")
    return PulseqSummary(
        duration_s=round(duration_s, 6),
        readouts=readouts,
        gradient_mt_m=peaks[0],
        slew_t_m_s=peaks[1],
        error_cycles_fov=error_cycles,
        pns_percent=pns_percent,
    )


def _sampled_adcs(schedule: Schedule) -> Iterator[Adc]:
    for slot, blocks in schedule.blocks():
        if slot.average is not None:
            yield from (block.adc for _, block in blocks if block.adc)


class _Trace:
    """One block's gradients, as the file gives them.

    Attributes:
        peaks: the largest gradient in mT/m, and the largest slew rate in T/m/s.
        area, at_samples: in cycles/m, (2,) by the block's end, and (samples, 2) by each sample.
    """

    def __init__(self, block: SimpleNamespace, raster_s: float) -> None:
        gradients = [block.gx, block.gy, block.gz]
        end_s = block.block_duration if any(gradients) else raster_s
        # Half the raster includes every corner, of trapezoids and of sampled waveforms.
        time_s = np.arange(2 * round(end_s / raster_s) + 1) * raster_s / 2
        hz_m = np.stack([_sample_gradient(gradient, time_s) for gradient in gradients], axis=1)
        tesla_m = hz_m / GAMMA_HZ_T
        slew = np.linalg.norm(np.diff(tesla_m, axis=0), axis=1) / (raster_s / 2)
        self.peaks = 1000 * np.linalg.norm(tesla_m, axis=1).max(), slew.max()
        area = make_interp_spline(time_s, hz_m[:, :2], k=1).antiderivative()
        self.area = area(end_s)
        if adc := block.adc:
            self.at_samples = area(adc.delay + (np.arange(adc.num_samples) + 0.5) * adc.dwell)


def _sample_gradient(gradient: SimpleNamespace | None, time_s: Floats) -> Floats:
    if gradient is None:
        return np.zeros_like(time_s)
    if gradient.type == "trap":
        corners_s = np.cumsum([0, gradient.rise_time, gradient.flat_time, gradient.fall_time])
        values = [0, gradient.amplitude, gradient.amplitude, 0]
    else:
        corners_s = np.array([0, *gradient.tt, gradient.shape_dur])
        values = [gradient.first, *gradient.waveform, gradient.last]
    return np.interp(time_s, gradient.delay + corners_s, values)
