"""Writing a scan as a Pulseq file, and checking the file as it reads back."""

import math
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pypulseq as pp
from pydantic import BaseModel
from scipy.interpolate import make_interp_spline

from scantrial.base.errors import InputError
from scantrial.base.files import write_atomically
from scantrial.physics.off_resonance import GAMMA_HZ_T
from scantrial.protocol.gradients import RASTER_S, Floats, gradient_and_slew
from scantrial.protocol.schedule import (
    PULSES,
    RF_DEAD_POINTS,
    SECH_BETA_T,
    SECH_MU,
    Lobe,
    Schedule,
    SequenceEvent,
)

CAUTION = (
    "This file has not been run on a scanner. It needs your site's own safety checks "
    "(SAR, nerve stimulation, acoustic resonances) before it is played."
)
MAX_ERROR_CYCLES = 0.01  # between the file's k-space and the protocol's, in cycles/FOV
MAX_READOUTS = 200_000
_RF_SPOILING_DEG = 117


class PulseqSummary(BaseModel):
    """What the written file holds, measured on reading it back."""

    duration_s: float
    readouts: int
    gradient_mt_m: float
    slew_t_m_s: float
    error_cycles_fov: float


def write_pulseq(
    path: Path, schedule: Schedule, line_labels: list[int], centre_label: int
) -> PulseqSummary:
    """Write a scan and verify the file. A file that fails is not kept.

    Args:
        line_labels: each shot's `LIN` label.
        centre_label: the label of the centre of k-space.
    """
    readouts = schedule.slices * schedule.repetitions * schedule.echoes
    if readouts > MAX_READOUTS:
        raise InputError(
            f"its {readouts:,} readouts are over the limit of {MAX_READOUTS:,}. Export its "
            "sampling as .csv."
        )
    sequence = _SequenceBuilder(schedule, line_labels).build()
    fov_m = [length / 1000 for length in schedule.readout.fov_mm]
    sequence.set_definition("FOV", [*fov_m, schedule.slices * schedule.slice_m])
    sequence.set_definition("Name", "scantrial")
    sequence.set_definition("SliceThickness", schedule.slice_m / schedule.partitions)
    sequence.set_definition("kSpaceCenterLine", centre_label)
    sequence.set_definition("Caution", CAUTION)
    with write_atomically(path) as scratch:
        with_suffix = scratch.with_suffix(".seq")  # pypulseq would add it to any other name.
        sequence.write(str(with_suffix), check_timing=False)
        with_suffix.replace(scratch)
        return verify(scratch, schedule)


def _system_limits(schedule: Schedule) -> pp.Opts:
    gradient, slew = schedule.readout.limits
    return pp.Opts(
        max_grad=gradient,
        grad_unit="mT/m",
        max_slew=slew,
        slew_unit="T/m/s",
        gamma=GAMMA_HZ_T,
        rf_dead_time=RF_DEAD_POINTS * RASTER_S,
        rf_ringdown_time=60e-6,
        adc_dead_time=RASTER_S,
    )


class _SequenceBuilder:
    """Turns events into blocks. Each shape is registered once, as that is pypulseq's slow step."""

    def __init__(self, schedule: Schedule, line_labels: list[int]) -> None:
        self.schedule, self.line_labels, self.system = (
            schedule,
            line_labels,
            _system_limits(schedule),
        )
        self.sequence = pp.Sequence(self.system)
        self._trapezoid = cache(self._register_trapezoid)
        self._pulse_shape = cache(self._register_pulse_shape)
        self._pulse = cache(self._register_pulse)
        self._shot_gradients = cache(self._register_shot_gradients)
        self._partition_gradient = cache(self._register_partition_gradient)

    def build(self) -> pp.Sequence:
        now = 0
        for event in self.schedule.events():
            self._wait(event.start - now)
            if isinstance(event.block, Lobe):
                self._add_lobe(event, event.block)
                now = event.start + event.block.length
            else:
                self._add_readout(event, event.block)
                now = event.start + self.schedule.shot_length
        self._wait(self.schedule.length - now)
        return self.sequence

    def _wait(self, points: int) -> None:
        assert points >= 0, "events overlap"
        if points:
            self.sequence.add_block(pp.make_delay(points * RASTER_S))

    def _phase(self, event: SequenceEvent) -> float:
        """Return the phase of the excitation and the receiver. A gradient echo is RF-spoiled."""
        if self.schedule.sequence.family != "gradient-echo":
            return 0
        return math.radians(_RF_SPOILING_DEG * math.comb(event.repetition + 1, 2) % 360)

    def _add_lobe(self, event: SequenceEvent, lobe: Lobe) -> None:
        if lobe.use is None:
            self.sequence.add_block(self._trapezoid(lobe))
            return
        # CPMG refocuses at a right angle to the excitation.
        phase = math.pi / 2 if lobe.use == "refocusing" else self._phase(event)
        self.sequence.add_block(self._trapezoid(lobe), self._pulse(lobe, event.slice, phase))

    def _add_readout(self, event: SequenceEvent, shot: int) -> None:
        events = self._shot_gradients(shot) + self._partition_gradient(event.partition)
        if event.average is not None:
            adc = pp.make_adc(
                len(self.schedule.shots),
                dwell=self.schedule.dwell_s,
                delay=self.schedule.adc_start * RASTER_S,
                phase_offset=self._phase(event),
                system=self.system,
            )
            counters = {"LIN": self.line_labels[shot], "SLC": event.slice, "AVG": event.average}
            if self.schedule.partitions > 1:
                counters["PAR"] = event.partition
            events += [adc, *(pp.make_label(name, "SET", n) for name, n in counters.items())]
        self.sequence.add_block(*events)

    def _register_trapezoid(self, lobe: Lobe) -> SimpleNamespace:
        gradient = pp.make_trapezoid(
            "z",
            amplitude=lobe.hz_m,
            rise_time=lobe.ramp * RASTER_S,
            flat_time=lobe.top * RASTER_S,
            system=self.system,
        )
        gradient.id = self.sequence.register_grad_event(gradient)
        return gradient

    def _register_pulse_shape(self, lobe: Lobe) -> SimpleNamespace:
        assert lobe.use is not None
        duration, settings = lobe.top * RASTER_S, self.schedule.sequence
        common = {"duration": duration, "delay": lobe.ramp * RASTER_S, "system": self.system}
        if lobe.use == "inversion":
            pulse = pp.make_adiabatic_pulse(
                "hypsec", beta=SECH_BETA_T / duration, mu=SECH_MU, **common
            )
        else:
            flip = math.radians(180 if lobe.use == "refocusing" else settings.flip)
            _, time_bandwidth = PULSES[lobe.use]
            pulse = pp.make_sinc_pulse(
                flip, apodization=0.46, time_bw_product=time_bandwidth, use=lobe.use, **common
            )
        pulse.shape_IDs = self.sequence.register_rf_event(pulse)[1]
        return pulse

    def _register_pulse(self, lobe: Lobe, slice_index: int, phase: float) -> SimpleNamespace:
        pulse = SimpleNamespace(**vars(self._pulse_shape(lobe)))
        height_m = (slice_index - (self.schedule.slices - 1) / 2) * self.schedule.slice_m
        pulse.freq_offset = lobe.hz_m * height_m
        # The offset turns the phase from the pulse's start; undo what it has turned by the centre.
        pulse.phase_offset = (phase - 2 * math.pi * pulse.freq_offset * pulse.center) % math.tau
        pulse.id = self.sequence.register_rf_event(pulse)[0]
        return pulse

    def _register_shot_gradients(self, shot: int) -> list[SimpleNamespace]:
        along, across = self.schedule.waveforms.hz_m[:, shot].T
        return self._register_waveform("x", along) + self._register_waveform("y", across)

    def _register_partition_gradient(self, partition: int) -> list[SimpleNamespace]:
        return self._register_waveform("z", self.schedule.partition_waveform(partition))

    def _register_waveform(self, axis: str, waveform: Floats) -> list[SimpleNamespace]:
        """Return the gradient in a list, which is empty for a phase encoding of zero."""
        if axis != "x" and np.abs(waveform).max() < 1e-3:
            return []
        gradient = pp.make_arbitrary_grad(axis, waveform, 0, 0, system=self.system)
        gradient.id = self.sequence.register_grad_event(gradient)[0]
        return [gradient]


def verify(path: Path, schedule: Schedule) -> PulseqSummary:
    """Read a file, and refuse it unless its timing, gradients and k-space are the schedule's."""
    sequence = pp.Sequence(_system_limits(schedule))
    sequence.read(str(path))
    expected_shots = (
        event.block
        for event in schedule.events()
        if isinstance(event.block, int) and event.average is not None
    )
    peaks, error_cycles, readouts = np.zeros(2), 0.0, 0
    checked_blocks = set()  # A scan repeats a few blocks many times.
    for index, event_ids in sequence.block_events.items():
        gradient_ids, adc_id = event_ids[2:5], event_ids[5]
        shot = None
        if adc_id:
            shot, readouts = next(expected_shots), readouts + 1
        if (key := (*gradient_ids, shot)) in checked_blocks:
            continue
        checked_blocks.add(key)
        block = sequence.get_block(index)
        time_s, hz_m = _gradients_on_half_raster(block)
        if len(time_s) > 2:
            gradient, half_slew = gradient_and_slew(hz_m[:, None])
            peaks = np.maximum(peaks, [gradient.max(), 2 * half_slew.max()])
        if shot is not None:
            adc = block.adc
            sample_times_s = adc.delay + (np.arange(adc.num_samples) + 0.5) * adc.dwell
            area = make_interp_spline(time_s, hz_m[:, :2], k=1).antiderivative()
            coordinates = area(sample_times_s) * schedule.readout.fov_mm / 1000
            error_cycles = max(error_cycles, np.abs(coordinates - schedule.shots[:, shot]).max())
    duration_s = math.fsum(sequence.block_durations.values())
    checks = {
        "breaks Pulseq's timing rules": not sequence.check_timing()[0],
        "exceeds the gradient limits": (peaks > schedule.readout.limits).any(),
        f"strays {error_cycles:.3f} cycles/FOV from its trajectory": error_cycles
        > MAX_ERROR_CYCLES,
        "has another duration": abs(duration_s - schedule.length * RASTER_S) > RASTER_S / 2,
        "lacks readouts": next(expected_shots, None) is not None,
    }
    if faults := [fault for fault, is_present in checks.items() if is_present]:
        raise InputError(
            f"the sequence, read back, {' and '.join(faults)}, so it was not kept. A trajectory "
            "must be smooth over the gradients' 10 us raster."
        )
    return PulseqSummary(
        duration_s=round(duration_s, 6),
        readouts=readouts,
        gradient_mt_m=peaks[0],
        slew_t_m_s=peaks[1],
        error_cycles_fov=error_cycles,
    )


def _gradients_on_half_raster(block: SimpleNamespace) -> tuple[Floats, Floats]:
    """Return times in s, which include every corner, and the gradients (times, 3) in Hz/m."""
    gradients = [block.gx, block.gy, block.gz]
    end_s = block.block_duration if any(gradients) else 0
    time_s = np.arange(2 * round(end_s / RASTER_S) + 1) * RASTER_S / 2
    hz_m = np.zeros((len(time_s), 3))
    for axis, gradient in enumerate(gradients):
        if gradient is None:
            continue
        if gradient.type == "trap":
            corners_s = np.cumsum([0, gradient.rise_time, gradient.flat_time, gradient.fall_time])
            values = [0, gradient.amplitude, gradient.amplitude, 0]
        else:
            corners_s = np.array([0, *gradient.tt, gradient.shape_dur])
            values = [gradient.first, *gradient.waveform, gradient.last]
        hz_m[:, axis] = np.interp(time_s, gradient.delay + corners_s, values)
    return time_s, hz_m
