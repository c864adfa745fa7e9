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
from scantrial.base.files import replacing
from scantrial.physics.off_resonance import GAMMA_HZ_T
from scantrial.protocol.gradients import RASTER_S, Floats, gradient_and_slew
from scantrial.protocol.schedule import PULSES, RF_DEAD_POINTS, Event, Lobe, Schedule

CAUTION = (
    "This file has not been run on a scanner. It needs your site's own safety checks "
    "(SAR, nerve stimulation, acoustic resonances) before it is played."
)
MOST_ERROR, MOST_READOUTS = 0.01, 200_000  # cycles/FOV; readouts in a file
_SPOILING_DEG = 117


class Verified(BaseModel):
    """What the written file holds, measured on reading it back."""

    duration_s: float
    readouts: int
    gradient_mt_m: float
    slew_t_m_s: float
    error_cycles_fov: float


def write_pulseq(path: Path, schedule: Schedule, numbers: list[int], centre: int) -> Verified:
    """Write the scan. `numbers` labels each shot as a line, of which `centre` is the middle one.

    A file that fails its check is not kept.
    """
    readouts = schedule.slices * schedule.repetitions * schedule.echoes
    if readouts > MOST_READOUTS:
        raise InputError(f"its {readouts:,} readouts are over the limit of {MOST_READOUTS:,}.")
    sequence = _Builder(schedule, numbers).build()
    fov_m = [length / 1000 for length in schedule.readout.fov_mm]
    sequence.set_definition("FOV", [*fov_m, schedule.slices * schedule.slice_m])
    sequence.set_definition("Name", "scantrial")
    sequence.set_definition("SliceThickness", schedule.slice_m / schedule.partitions)
    sequence.set_definition("kSpaceCenterLine", centre)
    sequence.set_definition("Caution", CAUTION)
    with replacing(path) as scratch:
        named = scratch.with_suffix(".seq")  # pypulseq would add this to any other spelling
        sequence.write(str(named), check_timing=False)
        named.replace(scratch)
        return verify(scratch, schedule)


def _system(schedule: Schedule) -> pp.Opts:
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


class _Builder:
    """Turns events into blocks. Each shape is registered once, as that is pypulseq's slow step."""

    def __init__(self, schedule: Schedule, numbers: list[int]) -> None:
        self.schedule, self.numbers, self.system = schedule, numbers, _system(schedule)
        self.sequence = pp.Sequence(self.system)
        self.lobe, self.gradients = cache(self._lobe), cache(self._gradients)
        self.encoder = cache(self._encoder)
        self.shape, self.pulse = cache(self._shape), cache(self._pulse)

    def build(self) -> pp.Sequence:
        now = 0
        for event in self.schedule.events():
            self._wait(event.start - now)
            if isinstance(event.what, Lobe):
                self._add_lobe(event, event.what)
                now = event.start + event.what.length
            else:
                self._add_readout(event, event.what)
                now = event.start + len(self.schedule.waveforms.hz_m)
        self._wait(self.schedule.length - now)
        return self.sequence

    def _wait(self, points: int) -> None:
        assert points >= 0, "events overlap"
        if points:
            self.sequence.add_block(pp.make_delay(points * RASTER_S))

    def _phase(self, event: Event) -> float:
        """Of the excitation and the receiver: RF spoiling for a gradient echo, else constant."""
        if self.schedule.sequence.family != "gradient-echo":
            return 0
        return math.radians(_SPOILING_DEG * math.comb(event.repetition + 1, 2) % 360)

    def _add_lobe(self, event: Event, lobe: Lobe) -> None:
        if lobe.use is None:
            self.sequence.add_block(self.lobe(lobe))
            return
        phase = math.pi / 2 if lobe.use == "refocusing" else self._phase(event)  # as CPMG needs
        self.sequence.add_block(self.lobe(lobe), self.pulse(lobe, event.slice, phase))

    def _add_readout(self, event: Event, shot: int) -> None:
        parts = self.gradients(shot) + self.encoder(event.partition)
        if event.average is not None:
            adc = pp.make_adc(
                len(self.schedule.shots),
                dwell=self.schedule.dwell_s,
                delay=self.schedule.waveforms.adc_start * RASTER_S,
                phase_offset=self._phase(event),
                system=self.system,
            )
            counters = {"LIN": self.numbers[shot], "SLC": event.slice, "AVG": event.average}
            counters |= {"PAR": event.partition} if self.schedule.partitions > 1 else {}
            parts += [adc, *(pp.make_label(name, "SET", n) for name, n in counters.items())]
        self.sequence.add_block(*parts)

    def _lobe(self, lobe: Lobe) -> SimpleNamespace:
        gradient = pp.make_trapezoid(
            "z",
            amplitude=lobe.hz_m,
            rise_time=lobe.ramp * RASTER_S,
            flat_time=lobe.top * RASTER_S,
            system=self.system,
        )
        gradient.id = self.sequence.register_grad_event(gradient)
        return gradient

    def _shape(self, lobe: Lobe) -> SimpleNamespace:
        assert lobe.use is not None
        duration, settings = lobe.top * RASTER_S, self.schedule.sequence
        common = {"duration": duration, "delay": lobe.ramp * RASTER_S, "system": self.system}
        if lobe.use == "inversion":
            pulse = pp.make_adiabatic_pulse("hypsec", beta=8 / duration, mu=4.9, **common)
        else:
            flip = math.radians(180 if lobe.use == "refocusing" else settings.flip)
            product = PULSES[lobe.use][1]
            pulse = pp.make_sinc_pulse(
                flip, apodization=0.46, time_bw_product=product, use=lobe.use, **common
            )
        pulse.shape_IDs = self.sequence.register_rf_event(pulse)[1]
        return pulse

    def _pulse(self, lobe: Lobe, index: int, phase: float) -> SimpleNamespace:
        pulse = SimpleNamespace(**vars(self.shape(lobe)))
        height_m = (index - (self.schedule.slices - 1) / 2) * self.schedule.slice_m
        pulse.freq_offset = lobe.hz_m * height_m
        # The offset turns the phase from the pulse's start; undo what it has turned by the centre.
        pulse.phase_offset = (phase - 2 * math.pi * pulse.freq_offset * pulse.center) % math.tau
        pulse.id = self.sequence.register_rf_event(pulse)[0]
        return pulse

    def _gradients(self, shot: int) -> list[SimpleNamespace]:
        along, across = self.schedule.waveforms.hz_m[:, shot].T
        return self._arbitrary("x", along) + self._arbitrary("y", across)

    def _encoder(self, partition: int) -> list[SimpleNamespace]:
        return self._arbitrary("z", self.schedule.partition_waveform(partition))

    def _arbitrary(self, axis: str, waveform: Floats) -> list[SimpleNamespace]:
        if axis != "x" and np.abs(waveform).max() < 1e-3:
            return []
        gradient = pp.make_arbitrary_grad(axis, waveform, 0, 0, system=self.system)
        gradient.id = self.sequence.register_grad_event(gradient)[0]
        return [gradient]


def verify(path: Path, schedule: Schedule) -> Verified:
    """Read a file, and hold its timing, gradients and k-space against what was meant."""
    sequence = pp.Sequence(_system(schedule))
    sequence.read(str(path))
    meant = (e.what for e in schedule.events() if isinstance(e.what, int) and e.average is not None)
    peaks, error, readouts, seen = np.zeros(2), 0.0, 0, set()
    for index, row in sequence.block_events.items():
        shot = next(meant) if row[5] else None
        readouts += shot is not None
        if (key := (*row[2:5], shot)) in seen:  # a scan repeats a few blocks many times
            continue
        seen.add(key)
        block = sequence.get_block(index)
        time, hz_m = _on_half_raster(block)
        if len(time) > 2:
            gradient, slew = gradient_and_slew(hz_m[:, None])
            peaks = np.maximum(peaks, [gradient.max(), 2 * slew.max()])
        if shot is not None:
            sampled = block.adc.delay + (np.arange(block.adc.num_samples) + 0.5) * block.adc.dwell
            k = _areas(time, hz_m[:, :2], sampled) * schedule.readout.fov_mm / 1000
            error = max(error, np.abs(k - schedule.shots[:, shot]).max())
    duration = math.fsum(sequence.block_durations.values())
    faults = {
        "breaks Pulseq's timing rules": not sequence.check_timing()[0],
        "exceeds the gradient limits": (peaks > schedule.readout.limits).any(),
        f"strays {error:.3f} cycles/FOV from its trajectory": error > MOST_ERROR,
        "has another duration": abs(duration - schedule.length * RASTER_S) > RASTER_S / 2,
        "lacks readouts": next(meant, None) is not None,
    }
    if found := [fault for fault in faults if faults[fault]]:
        raise InputError(
            f"the sequence, read back, {' and '.join(found)}, so it was not kept. A trajectory "
            "must be smooth over the gradients' 10 us raster."
        )
    return Verified(
        duration_s=round(duration, 6),
        readouts=readouts,
        gradient_mt_m=peaks[0],
        slew_t_m_s=peaks[1],
        error_cycles_fov=error,
    )


def _on_half_raster(block: SimpleNamespace) -> tuple[Floats, Floats]:
    """Times, and gradients (times, 3) in Hz/m. Every corner of a waveform is among those times."""
    gradients = [block.gx, block.gy, block.gz]
    end = block.block_duration if any(gradients) else 0
    time = np.arange(2 * round(end / RASTER_S) + 1) * RASTER_S / 2
    hz_m = np.zeros((len(time), 3))
    for column, g in zip(hz_m.T, gradients, strict=True):
        if g is not None and g.type == "trap":
            corners = np.cumsum([g.delay, g.rise_time, g.flat_time, g.fall_time])
            column[:] = np.interp(time, corners, [0, g.amplitude, g.amplitude, 0])
        elif g is not None:
            corners = g.delay + np.array([0, *g.tt, g.shape_dur])
            column[:] = np.interp(time, corners, [g.first, *g.waveform, g.last])
    return time, hz_m


def _areas(time: Floats, hz_m: Floats, until: Floats) -> Floats:
    return make_interp_spline(time, hz_m, k=1).antiderivative()(until)
