"""Writing a protocol as a Pulseq file."""

import math
from collections.abc import Hashable
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pypulseq as pp

from scantrial.base.errors import InputError
from scantrial.base.files import write_atomically
from scantrial.physics.constants import RASTER_S
from scantrial.protocol.blocks import RF_DEAD_POINTS, Adc, Block, Lobe, TimedBlocks
from scantrial.protocol.labels import ReadoutLabels
from scantrial.protocol.protocol import Protocol
from scantrial.protocol.pulseq_check import PulseqSummary, system_of, verify
from scantrial.protocol.pulses import Pulse
from scantrial.protocol.schedule import Slot
from scantrial.protocol.vendors import VENDORS

CAUTION = (
    "This file has not been run on a scanner. Its nerve stimulation and RF power are estimates, "
    "so it needs your site's own safety checks before it is played."
)
MAX_READOUTS = 200_000
_RF_SPOILING_DEG = 117
_RF_DWELL_S = 4e-6
_PLACEHOLDER_HZ_M = 0.1  # GE's segments must hold every gradient, even where it encodes nothing.


def write_pulseq(path: Path, protocol: Protocol, orientation: str = "") -> PulseqSummary:
    """Write a protocol's scan and verify the file. A file that fails is not kept.

    Args:
        orientation: a sentence on how to prescribe it, for the file's definitions.
    """
    schedule = protocol.schedule()
    readouts = schedule.slices * schedule.repetitions * schedule.trains.echoes
    if readouts > MAX_READOUTS:
        raise InputError(
            f"its {readouts:,} readouts are over the limit of {MAX_READOUTS:,}. Export its "
            "sampling as .csv."
        )
    sequence = _SequenceBuilder(protocol).build()
    if orientation:
        sequence.set_definition("Orientation", orientation)
    with write_atomically(path) as scratch:
        with_suffix = scratch.with_suffix(".seq")  # pypulseq would add it to any other name.
        sequence.write(str(with_suffix), check_timing=False)
        with_suffix.replace(scratch)
        return verify(scratch, protocol)


class _SequenceBuilder:
    """Turns a schedule into blocks. Each shape is registered once, as that step is slow."""

    def __init__(self, protocol: Protocol) -> None:
        self.protocol, self.schedule = protocol, protocol.schedule()
        self.labels, self.system = ReadoutLabels(protocol), system_of(protocol)
        self.vendor = VENDORS[protocol.scanner.vendor or "siemens"]
        self.samples = len(self.schedule.trains.encodings.shots)
        self.sequence = pp.Sequence(self.system)
        self._segments: dict[Hashable, int] = {}
        self._current_labels: dict[str, int] = {}
        self._pending_labels: list[SimpleNamespace] = []
        self._trapezoid = cache(self._register_trapezoid)
        self._pulse_shape = cache(self._register_pulse_shape)
        self._pulse = cache(self._register_pulse)
        self._shot_gradients = cache(self._register_shot_gradients)

    def build(self) -> pp.Sequence:
        self._add_noise_scan()
        now = self.schedule.noise_scan
        for slot, blocks in self.schedule.blocks():
            self._add_wait(slot.start - now, is_segment=True)
            now = slot.start + self._add_slot(slot, blocks)
        self._add_wait(self.schedule.length - now, is_segment=True)
        self._add_definitions()
        return self.sequence

    def _add_noise_scan(self) -> None:
        """Open the ADC once with no signal, so that the coils' noise can be whitened."""
        self._start_segment("noise")
        adc = self._make_adc(RF_DEAD_POINTS, phase=0)
        delay = pp.make_delay(self.schedule.noise_scan * RASTER_S)
        self._add_block(adc, delay, labels={"NOISE": 1})
        self._set_labels({"NOISE": 0})

    def _add_slot(self, slot: Slot, blocks: TimedBlocks) -> int:
        """Add one inversion or train, and return its length."""
        if self.vendor.needs_trid:
            self._start_segment(self._structure(slot, blocks))
        now = 0
        for start, block in blocks:
            self._add_wait(start - now)
            events = [self._trapezoid(lobe) for lobe in block.lobes]
            labels = None
            if block.pulse:
                events.append(self._pulse(block, slot.slice, self._phase(slot, block.pulse)))
            if block.adc and block.plays_shot:
                events += self._shot_gradients(block.adc)
            if block.adc and slot.average is not None:
                events.append(self._make_adc(block.adc.start, self._phase(slot)))
                labels = self.labels(slot, block.adc)
            if not (block.lobes or block.plays_shot):
                events.append(pp.make_delay(block.length * RASTER_S))
            self._add_block(*events, labels=labels)
            now = start + block.length
        return now

    def _structure(self, slot: Slot, blocks: TimedBlocks) -> Hashable:
        """Return what must be equal in two slots for GE to play them as one segment."""
        has_shapes = self.protocol.trajectory is not None
        timing = [(start, has_shapes and block.adc and block.adc.shot) for start, block in blocks]
        return slot.train is None, slot.average is None, *timing

    def _start_segment(self, structure: Hashable) -> None:
        if self.vendor.needs_trid:
            number = self._segments.setdefault(structure, len(self._segments) + 1)
            self._pending_labels.append(pp.make_label("TRID", "SET", number))

    def _set_labels(self, labels: dict[str, int]) -> None:
        """A label keeps its value until it is set again, so only changes are written."""
        for name, value in labels.items():
            if self._current_labels.get(name) != value:
                self._pending_labels.append(pp.make_label(name, "SET", value))
        self._current_labels |= labels

    def _add_block(self, *events: SimpleNamespace, labels: dict[str, int] | None = None) -> None:
        self._set_labels(labels or {})
        self.sequence.add_block(*events, *self._pending_labels)
        self._pending_labels = []

    def _add_wait(self, points: int, is_segment: bool = False) -> None:
        assert points >= 0, "Blocks overlap."
        if points:
            if is_segment:
                self._start_segment("wait")
            self._add_block(pp.make_delay(points * RASTER_S))

    def _phase(self, slot: Slot, pulse: Pulse | None = None) -> float:
        """Return the phase of a pulse, or of the receiver. A gradient echo is RF-spoiled."""
        if pulse and pulse.use == "refocusing":  # CPMG refocuses at a right angle.
            return math.pi / 2
        if self.protocol.sequence.family != "gradient-echo":
            return 0
        return math.radians(_RF_SPOILING_DEG * math.comb(slot.repetition + 1, 2) % 360)

    def _make_adc(self, start: float, phase: float) -> SimpleNamespace:
        return pp.make_adc(
            self.samples,
            dwell=self.schedule.trains.dwell_s,
            delay=round(start * RASTER_S, 6),
            phase_offset=phase,
            system=self.system,
        )

    def _register_trapezoid(self, lobe: Lobe) -> SimpleNamespace:
        gradient = pp.make_trapezoid(
            "xyz"[lobe.axis],
            amplitude=lobe.hz_m or _PLACEHOLDER_HZ_M,
            rise_time=lobe.ramp * RASTER_S,
            flat_time=lobe.top * RASTER_S,
            delay=lobe.delay * RASTER_S,
            system=self.system,
        )
        gradient.id = self.sequence.register_grad_event(gradient)
        return gradient

    def _register_pulse_shape(self, block: Block) -> SimpleNamespace:
        assert block.pulse is not None
        pulse = block.pulse
        shape = pp.make_arbitrary_rf(
            pulse.waveform_hz(round(pulse.duration_s / _RF_DWELL_S)),
            math.radians(pulse.flip_deg),
            no_signal_scaling=True,
            delay=(block.length - pulse.points) // 2 * RASTER_S,
            dwell=_RF_DWELL_S,
            center=pulse.duration_s / 2,
            use=pulse.use,
            system=self.system,
        )
        shape.shape_IDs = self.sequence.register_rf_event(shape)[1]
        return shape

    def _register_pulse(self, block: Block, slice_index: int, phase: float) -> SimpleNamespace:
        assert block.pulse is not None
        pulse = SimpleNamespace(**vars(self._pulse_shape(block)))
        slice_hz = block.slice_hz_m * self.schedule.height_m(slice_index)
        pulse.freq_offset = block.pulse.offset_hz + slice_hz
        # The offset turns the phase from the pulse's start; undo what it has turned by the centre.
        pulse.phase_offset = (phase - 2 * math.pi * pulse.freq_offset * pulse.center) % math.tau
        pulse.id = self.sequence.register_rf_event(pulse)[0]
        return pulse

    def _register_shot_gradients(self, adc: Adc) -> list[SimpleNamespace]:
        trains, gradients = self.schedule.trains, []
        waveforms = trains.shot_gradients(adc)
        for axis, waveform in enumerate(waveforms.T):
            if axis and np.abs(waveform).max() < 1e-3:  # It encodes the central line or partition.
                if not self.vendor.needs_trid:
                    continue
                waveform = trains.shot_gradients(Adc(adc.start, 0))[:, axis]
                if np.abs(waveform).max() < 1e-3:
                    continue
                waveform = waveform * (_PLACEHOLDER_HZ_M / np.abs(waveform).max())
            gradients.append(self._register_waveform("xyz"[axis], waveform))
        return gradients

    def _register_waveform(self, channel: str, waveform: np.ndarray) -> SimpleNamespace:
        steps = round(len(waveform) * RASTER_S / self.system.grad_raster_time)
        if steps != len(waveform):
            points = (np.arange(steps) + 0.5) * len(waveform) / steps - 0.5
            waveform = np.interp(points, np.arange(len(waveform)), waveform)
        gradient = pp.make_arbitrary_grad(channel, waveform, 0, 0, system=self.system)
        gradient.id = self.sequence.register_grad_event(gradient)[0]
        return gradient

    def _add_definitions(self) -> None:
        schedule, stated = self.schedule, self.protocol.sequence
        assert stated.fov_mm and stated.slice_mm
        definitions = {
            "Name": "scantrial",
            "Caution": CAUTION,
            "FOV": [length / 1000 for length in (*stated.fov_mm, stated.stack_mm)],
            "Matrix": [*self.protocol.matrix, stated.partitions],
            "SliceThickness": stated.slice_mm / 1000,
            "SliceGap": stated.gap_mm / 1000,
            "SlicePositions": [schedule.height_m(index) for index in range(schedule.slices)],
            "TR": schedule.tr * RASTER_S,
            "TE": schedule.trains.te * RASTER_S,
            "TI": stated.ti_ms and stated.ti_ms / 1000,
            "kSpaceCenterLine": self.labels.centre_line,
        }
        if self.samples > (self.vendor.max_adc_samples or math.inf):
            _, definitions["MaxAdcSegmentLength"] = pp.calc_adc_segments(
                self.samples, schedule.trains.dwell_s, self.system
            )
        for name, value in definitions.items():
            if value is not None:
                self.sequence.set_definition(name, value)
