"""When each pulse and readout of a scan is played. Times are in points of the gradient raster.

Scan time and the exported file both come from here, so they cannot disagree.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from scantrial.base.errors import InputError
from scantrial.protocol.gradients import (
    MAX_LOBE_LOAD,
    RASTER_S,
    Coordinates,
    Floats,
    GradientLimits,
    Readout,
    Waveforms,
    shortest_trapezoid,
    unit_lobe,
)
from scantrial.protocol.sequence import PulseSequence

PulseUse = Literal["excitation", "refocusing", "inversion"]
SECH_BETA_T, SECH_MU = 8, 4.9  # the shape of the inversion's hyperbolic secant
# Each pulse's duration in ms and its time-bandwidth product. Each peaks at about 13 uT or less.
PULSES: dict[PulseUse, tuple[float, float]] = {
    "excitation": (2.0, 4.0),
    "refocusing": (4.0, 4.0),
    "inversion": (10.0, SECH_BETA_T * SECH_MU / math.pi),
}
RF_DEAD_POINTS = 10
_SPOILING_CYCLES = 4  # across a slice
_RASTER_MS = 1e3 * RASTER_S


@dataclass(frozen=True)
class Lobe:
    """A trapezoid along the slice normal. With a `use`, that RF pulse fills its flat top."""

    hz_m: float
    ramp: int
    top: int
    use: PulseUse | None = None

    @classmethod
    def of_area(cls, cycles_per_m: float, limits: GradientLimits) -> "Lobe":
        ramp, top = shortest_trapezoid(cycles_per_m, limits)
        return cls(cycles_per_m / ((ramp + top) * RASTER_S), ramp, top)

    @property
    def length(self) -> int:
        return 2 * self.ramp + self.top


class SequenceEvent(NamedTuple):
    """One block of a scan.

    Attributes:
        block: a lobe, or the index of the shot that is read out.
        average: None during the dummy shots, which are not sampled.
    """

    start: int
    block: Lobe | int
    slice: int
    average: int | None
    repetition: int
    partition: int = 0


_TimedBlocks = list[tuple[int, Lobe | int]]  # Each start has a lobe, or an echo's index.


class Schedule:
    """The whole scan of one contrast and frame.

    A slab is excited as one slice, and each shot is played once for each of its partitions.

    Args:
        sequence: it must have its geometry filled in.
        shots: (samples, lines or shots, 2) in cycles/FOV.
        echo: the sample of a trajectory that falls at TE, or None for Cartesian lines.

    Attributes:
        trains, echoes: the echo trains of one slice and average, and the length of each.
        passes: the groups of slices that are scanned in turn, as not all may fit in a TR.
        shot_length, adc_start: those of `waveforms`.
    """

    def __init__(
        self, sequence: PulseSequence, readout: Readout, shots: Coordinates, echo: int | None
    ) -> None:
        assert sequence.slices and sequence.slice_mm
        self.sequence, self.readout, self.shots = sequence, readout, shots
        self._is_cartesian = echo is None
        self.partitions = sequence.slices if sequence.slab else 1
        self.slices = sequence.slices // self.partitions
        self.slice_m = self.partitions * sequence.slice_mm / 1000
        self._partition_lobe: Floats = np.zeros(0)
        if self.partitions > 1:
            self._partition_lobe = unit_lobe(self.partitions // 2 / self.slice_m, readout.limits)

        if self._is_cartesian:  # All lines are timed as the outermost is, so one waveform will do.
            outermost = np.abs(shots[0, :, 1]).argmax()
            timed = self._design_waveforms(shots[:, [outermost]])
        else:
            timed = self.waveforms
        self.shot_length, self.adc_start = len(timed.hz_m), timed.adc_start
        self.dwell_s = readout.dwell_s(len(shots))
        echo_sample = len(shots) // 2 if echo is None else echo
        self._shot_to_echo = self.adc_start + round((echo_sample + 0.5) * self.dwell_s / RASTER_S)

        # Lines all share their trains. Each shot of a trajectory may cross the centre, and must do
        # so at TE, so it is a group whose trains hold only its partitions.
        groups, central_shot = shots.shape[1], 0
        if self._is_cartesian:
            groups, central_shot = 1, int(np.linalg.norm(shots[echo_sample], axis=1).argmin())
        self._readouts_per_group = shots.shape[1] * self.partitions // groups
        self._central_readout = central_shot * self.partitions + self.partitions // 2
        self._trains_per_group = math.ceil(self._readouts_per_group / sequence.echo_train)
        self.trains = groups * self._trains_per_group
        self.echoes = math.ceil(self._readouts_per_group / self._trains_per_group)

        self._spoiler = Lobe.of_area(_SPOILING_CYCLES / sequence.slice_mm * 1000, readout.limits)
        self._train, self.te, self._central_echo = self._time_train()
        self._inversion = self._time_inversion()
        # Each slice gets a slot in the TR that its train, and its inversion, fit in.
        spoiler_starts = [blocks[-1][0] for blocks in (self._train, self._inversion) if blocks]
        self._slot = max(spoiler_starts) + self._spoiler.length
        self._train_delay = self._time_recovery() if self._inversion else 0
        self.tr, self.passes = self._time_repetition()

    @property
    def repetitions(self) -> int:
        """The TRs in each pass."""
        return self.sequence.dummy_shots + self.trains * self.sequence.averages

    @property
    def length(self) -> int:
        return self.passes * self.repetitions * self.tr

    @cached_property
    def waveforms(self) -> Waveforms:
        """Every shot's gradients within the slice."""
        return self._design_waveforms(self.shots)

    def partition_waveform(self, partition: int) -> Floats:
        """Return (points,) in Hz/m along the slab's normal: a lobe at each end of the shot."""
        waveform = np.zeros(self.shot_length)
        lobe = self._partition_lobe * (partition - self.partitions // 2) / self.slice_m
        waveform[: len(lobe)] = lobe
        waveform[len(waveform) - len(lobe) :] = -lobe[::-1]
        return waveform

    def events(self) -> Iterator[SequenceEvent]:
        """Yield every event, in the order of time."""
        for pass_index, repetition in np.ndindex(self.passes, self.repetitions):
            slices = range(pass_index, self.slices, self.passes)
            interleaved = [*slices[::2], *slices[1::2]]
            average, train = divmod(repetition - self.sequence.dummy_shots, self.trains)
            sampled_average = average if average >= 0 else None
            tr_start = (pass_index * self.repetitions + repetition) * self.tr
            for start, block, slice_index in self._blocks_of_tr(interleaved):
                event = SequenceEvent(
                    tr_start + start, block, slice_index, sampled_average, repetition
                )
                if isinstance(block, Lobe):
                    yield event
                elif (readout := self._readout_at(train, echo=block)) is not None:
                    shot, partition = divmod(readout, self.partitions)
                    yield event._replace(block=shot, partition=partition)

    def _blocks_of_tr(self, slices: list[int]) -> Iterator[tuple[int, Lobe | int, int]]:
        """Yield each start, block and slice. A TR inverts all of its slices, then reads them."""
        for delay, blocks in ((0, self._inversion), (self._train_delay, self._train)):
            for slot, slice_index in enumerate(slices):
                for start, block in blocks:
                    yield delay + slot * self._slot + start, block, slice_index

    def _design_waveforms(self, shots: Coordinates) -> Waveforms:
        """Return the waveforms, with room at both ends for a slab's partition encoding."""
        hz_m, adc_start = self.readout.waveforms(shots, self._is_cartesian)
        room = len(self._partition_lobe)
        padding = np.zeros((room, *hz_m.shape[1:]))
        return Waveforms(np.concatenate([padding, hz_m, padding]), adc_start + room)

    def _readout_at(self, train: int, echo: int) -> int | None:
        """Return shot * partitions + partition, or None for an unused echo at a train's end."""
        group, train_in_group = divmod(train, self._trains_per_group)
        rank = echo * self._trains_per_group + train_in_group
        if rank >= self._readouts_per_group:
            return None
        return group * self._readouts_per_group + self._readout_order[rank]

    @cached_property
    def _readout_order(self) -> list[int]:
        """A group's readouts by echo, so that decay varies smoothly over the centre of k-space.

        They run straight through the centre for as long after TE as before it, and then outwards
        on both sides. With the shortest TE that is centre-out.
        """
        centre, count = self._central_readout, self._readouts_per_group
        trains = self._trains_per_group
        before_centre = min(self._central_echo * trains + trains // 2, count - 1)
        order = np.roll(np.arange(count), before_centre - centre).tolist()
        linear, outer = order[: 2 * before_centre + 1], order[2 * before_centre + 1 :]
        return linear + sorted(outer, key=lambda readout: abs(readout - centre))

    def _selective_pulse(self, use: PulseUse) -> Lobe:
        """Return a pulse's lobe, stretched if the slice is too thin for the gradients."""
        duration_ms, time_bandwidth = PULSES[use]
        limits, sum_hz_m = self.readout.limits, time_bandwidth / self.slice_m / RASTER_S
        min_top = max(round(duration_ms / _RASTER_MS), sum_hz_m / (MAX_LOBE_LOAD * limits.hz_m))
        top = 2 * math.ceil(min_top / 2)  # This puts the pulse's centre on the raster.
        ramp = math.ceil(sum_hz_m / top / (MAX_LOBE_LOAD * limits.step_hz_m))
        return Lobe(sum_hz_m / top, max(ramp, RF_DEAD_POINTS), top, use)

    def _time_train(self) -> tuple[_TimedBlocks, int, int]:
        """Return one slice's blocks from excitation to spoiler, TE, and the echo that is at TE."""
        excitation = self._selective_pulse("excitation")
        half_area = excitation.hz_m * (excitation.top + excitation.ramp) / 2 * RASTER_S
        rephaser = Lobe.of_area(-half_area, self.readout.limits)
        blocks: _TimedBlocks = [(0, excitation), (excitation.length, rephaser)]
        excited_at = excitation.length // 2
        until_rephased = excitation.length + rephaser.length - excited_at
        if self.sequence.family == "gradient-echo":
            te = self._stated_or_shortest("te_ms", until_rephased + self._shot_to_echo)
            first_shot, central_echo = excited_at + te - self._shot_to_echo, 0
            blocks += [(first_shot + echo * self.shot_length, echo) for echo in range(self.echoes)]
        else:
            refocusing, crusher = self._selective_pulse("refocusing"), self._spoiler
            half_pulse = refocusing.length // 2
            after_echo = self.shot_length - self._shot_to_echo if self.echoes > 1 else 0
            readout_room = max(until_rephased, self._shot_to_echo, after_echo)
            min_spacing = 2 * (half_pulse + crusher.length + readout_room)
            te = self._stated_or_shortest("te_ms", min_spacing)
            echoes_to_te = min(te // min_spacing, self.echoes)
            half_spacing = te // (2 * echoes_to_te)
            te, central_echo = 2 * half_spacing * echoes_to_te, echoes_to_te - 1
            for echo in range(self.echoes):
                refocused_at = excited_at + (2 * echo + 1) * half_spacing
                blocks += [
                    (refocused_at - half_pulse - crusher.length, crusher),
                    (refocused_at - half_pulse, refocusing),
                    (refocused_at + half_pulse, crusher),
                    (refocused_at + half_spacing - self._shot_to_echo, echo),
                ]
        blocks.append((blocks[-1][0] + self.shot_length, self._spoiler))
        return blocks, te, central_echo

    def _time_inversion(self) -> _TimedBlocks:
        """Return one slice's inversion pulse and spoiler, if the sequence has them."""
        if self.sequence.family != "inversion-recovery":
            return []
        if not (self.sequence.ti_ms and self.sequence.tr_ms):
            raise InputError("inversion recovery needs sequence.ti_ms and tr_ms. Give both.")
        inversion = self._selective_pulse("inversion")
        return [(0, inversion), (inversion.length, self._spoiler)]

    def _time_recovery(self) -> int:
        """Return the time from an inversion's start to its train's. TI runs centre to centre."""
        inversion = self._selective_pulse("inversion")
        excitation = self._selective_pulse("excitation")
        centre_offset = (inversion.length - excitation.length) // 2
        return self._stated_or_shortest("ti_ms", self._slot - centre_offset) + centre_offset

    def _time_repetition(self) -> tuple[int, int]:
        """Return TR, and the passes that the slices need."""
        if self.sequence.tr_ms is None:
            return self.slices * self._slot, 1
        tr = self._stated_or_shortest("tr_ms", self._train_delay + self._slot)
        room = min(tr - self._train_delay, self._train_delay) if self._inversion else tr
        return tr, math.ceil(self.slices / (room // self._slot))

    def _stated_or_shortest(self, key: str, shortest: int) -> int:
        stated_ms = getattr(self.sequence, key)
        if stated_ms is None:
            return shortest
        if round(stated_ms / _RASTER_MS) < shortest:
            raise InputError(
                f"sequence.{key} is {stated_ms:g}, and this {self.sequence.family} sequence needs "
                f"at least {shortest * _RASTER_MS:.2f}. Raise it, or shorten the readout or the "
                "echo train."
            )
        return round(stated_ms / _RASTER_MS)
