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
    RASTER_S,
    Coordinates,
    Floats,
    Limits,
    Readout,
    Waveforms,
    trapezoid,
    unit_lobe,
)
from scantrial.protocol.sequence import PulseSequence

Use = Literal["excitation", "refocusing", "inversion"]
# Length in ms and time-bandwidth product. Each peaks at about 13 uT or less.
PULSES: dict[Use, tuple[float, float]] = {
    "excitation": (2.0, 4.0),
    "refocusing": (4.0, 4.0),
    "inversion": (10.0, 8 * 4.9 / math.pi),  # a hyperbolic secant, beta T = 8 and mu = 4.9
}
RF_DEAD_POINTS = 10
_SPOILING_CYCLES = 4  # across a slice
_MS = 1e3 * RASTER_S


@dataclass(frozen=True)
class Lobe:
    """A trapezoid along the slice normal. With a `use`, that RF pulse fills its top."""

    hz_m: float
    ramp: int
    top: int
    use: Use | None = None

    @property
    def length(self) -> int:
        return 2 * self.ramp + self.top


class Event(NamedTuple):
    """A lobe, or the readout of a shot. `average` is None while the steady state is awaited."""

    start: int
    what: Lobe | int
    slice: int
    average: int | None
    repetition: int
    partition: int = 0


class Schedule:
    """A whole scan of these shots. The sequence must have its geometry filled in.

    `echo` is the sample of a trajectory that TE is timed for, and None for Cartesian lines.
    """

    def __init__(
        self, sequence: PulseSequence, readout: Readout, shots: Coordinates, echo: int | None
    ) -> None:
        assert sequence.slices and sequence.slice_mm
        self.sequence, self.readout, self.shots = sequence, readout, shots
        # A slab is excited as one slice, and each shot is played once for each of its partitions.
        self.partitions = sequence.slices if sequence.slab else 1
        self.slices = sequence.slices // self.partitions
        self.slice_m = self.partitions * sequence.slice_mm / 1000
        self.waveforms = readout.waveforms(shots, cartesian=echo is None)
        self._encoder: Floats = np.zeros(0)
        if self.partitions > 1:
            self._make_room_for_partitions()
        self.dwell_s = readout.dwell_s(len(shots))
        sample = len(shots) // 2 if echo is None else echo
        self._to_echo = self.waveforms.adc_start + round((sample + 0.5) * self.dwell_s / RASTER_S)
        # Each shot of a trajectory may cross the centre, and must do so at TE. So it has trains of
        # its own, which hold only its partitions. Lines all share theirs.
        groups = 1 if echo is None else shots.shape[1]
        self._count = shots.shape[1] * self.partitions // groups
        central = int(np.linalg.norm(shots[sample], axis=1).argmin()) if echo is None else 0
        self._central_shot = central * self.partitions + self.partitions // 2
        self._group_trains = math.ceil(self._count / sequence.echo_train)
        self.trains = groups * self._group_trains
        self.echoes = math.ceil(self._count / self._group_trains)
        self._spoiler = _lobe(_SPOILING_CYCLES / sequence.slice_mm * 1000, readout.limits)
        self._train, self.te, self._central_echo = self._one_train()
        self._slot = self._train[-1][0] + self._spoiler.length
        self._inversion, self._wait = self._preparation()
        self.tr, self.passes = self._repetition()

    @property
    def repetitions(self) -> int:
        """TRs in each pass."""
        return self.sequence.dummy_shots + self.trains * self.sequence.averages

    @property
    def length(self) -> int:
        return self.passes * self.repetitions * self.tr

    def events(self) -> Iterator[Event]:
        """Every event, in the order of time."""
        for turn, repetition in np.ndindex(self.passes, self.repetitions):
            own = range(turn, self.slices, self.passes)
            average, train = divmod(repetition - self.sequence.dummy_shots, self.trains)
            counted = average if average >= 0 else None
            start = (turn * self.repetitions + repetition) * self.tr
            for wait, parts in ((0, self._inversion), (self._wait, self._train)):
                for place, index in enumerate([*own[::2], *own[1::2]]):  # neighbours far apart
                    for offset, what in parts:
                        event = Event(
                            start + wait + place * self._slot + offset,
                            what,
                            index,
                            counted,
                            repetition,
                        )
                        if isinstance(what, Lobe):
                            yield event
                        elif (number := self._shot(train, what)) is not None:
                            shot, partition = divmod(number, self.partitions)
                            yield event._replace(what=shot, partition=partition)

    def partition_waveform(self, partition: int) -> Floats:
        """(points,) in Hz/m along the slab's normal: a lobe before the shot, and one after it."""
        waveform = np.zeros(len(self.waveforms.hz_m))
        lobe = self._encoder * (partition - self.partitions // 2) / self.slice_m
        waveform[: len(lobe)] = lobe
        waveform[len(waveform) - len(lobe) :] = -lobe[::-1]
        return waveform

    def _make_room_for_partitions(self) -> None:
        self._encoder = unit_lobe(self.partitions // 2 / self.slice_m, self.readout.limits)
        room = len(self._encoder)
        padded = np.pad(self.waveforms.hz_m, ((room, room), (0, 0), (0, 0)))
        self.waveforms = Waveforms(padded, self.waveforms.adc_start + room)

    def _shot(self, train: int, echo: int) -> int | None:
        group, own = divmod(train, self._group_trains)
        rank = echo * self._group_trains + own
        return group * self._count + self._order[rank] if rank < self._count else None

    @cached_property
    def _order(self) -> list[int]:
        """The shots by echo, such that decay varies smoothly over the centre, which falls at TE.

        They run straight through the centre for as long after TE as before it, and then outwards
        on both sides. With the shortest TE that is centre-out.
        """
        centre = self._central_shot
        trains = self._group_trains
        early = min(self._central_echo * trains + trains // 2, self._count - 1)
        ring = np.roll(np.arange(self._count), early - centre).tolist()
        straight = 2 * early + 1
        return ring[:straight] + sorted(ring[straight:], key=lambda shot: abs(shot - centre))

    def _pulse(self, use: Use) -> Lobe:
        """A selective pulse, stretched if the slice is too thin for the gradients."""
        duration_ms, product = PULSES[use]
        limits, area = self.readout.limits, product / self.slice_m / RASTER_S
        top = 2 * math.ceil(max(round(duration_ms / _MS), area / (0.98 * limits.hz_m)) / 2)
        ramp = max(math.ceil(area / top / (0.98 * limits.step_hz_m)), RF_DEAD_POINTS)
        return Lobe(area / top, ramp, top, use)

    def _one_train(self) -> tuple[list[tuple[int, Lobe | int]], int, int]:
        """One slice's lobes and echoes with their starts, then TE and the echo that falls at it."""
        excite, limits = self._pulse("excitation"), self.readout.limits
        rephase = _lobe(-excite.hz_m * (excite.top + excite.ramp) / 2 * RASTER_S, limits)
        parts: list[tuple[int, Lobe | int]] = [(0, excite), (excite.length, rephase)]
        centre, length = excite.length // 2, len(self.waveforms.hz_m)
        ready = excite.length + rephase.length - centre
        if self.sequence.family == "gradient-echo":
            te, central = self._at_least("te_ms", ready + self._to_echo), 0
            parts += [(centre + te - self._to_echo + n * length, n) for n in range(self.echoes)]
        else:
            refocus, crusher = self._pulse("refocusing"), self._spoiler
            reach = refocus.length // 2 + crusher.length
            tail = length - self._to_echo if self.echoes > 1 else 0
            least = reach + max(ready, self._to_echo, tail)
            te = self._at_least("te_ms", 2 * least)
            count = min(te // (2 * least), self.echoes)
            half = te // (2 * count)
            te, central = 2 * half * count, count - 1
            for echo in range(self.echoes):
                middle = centre + (2 * echo + 1) * half
                parts += [(middle - reach, crusher), (middle - refocus.length // 2, refocus)]
                parts += [(middle + refocus.length // 2, crusher)]
                parts += [(middle + half - self._to_echo, echo)]
        return [*parts, (parts[-1][0] + length, self._spoiler)], te, central

    def _preparation(self) -> tuple[list[tuple[int, Lobe | int]], int]:
        """One slice's inversion, and the time from its start to that of the slice's train."""
        if self.sequence.family != "inversion-recovery":
            return [], 0
        if not (self.sequence.ti_ms and self.sequence.tr_ms):
            raise InputError("inversion recovery needs sequence.ti_ms and tr_ms. Give both.")
        invert = self._pulse("inversion")
        self._slot = max(self._slot, invert.length + self._spoiler.length)
        lead = (invert.length - self._pulse("excitation").length) // 2
        wait = self._at_least("ti_ms", self._slot - lead) + lead
        return [(0, invert), (invert.length, self._spoiler)], wait

    def _repetition(self) -> tuple[int, int]:
        """TR, and the passes that the slices need. A TR inverts all its slices, then reads."""
        if self.sequence.tr_ms is None:
            return self.slices * self._slot, 1
        tr = self._at_least("tr_ms", self._wait + self._slot)
        room = min(tr - self._wait, self._wait or tr) // self._slot
        return tr, math.ceil(self.slices / room)

    def _at_least(self, key: str, least: int) -> int:
        stated = getattr(self.sequence, key)
        if stated is not None and round(stated / _MS) < least:
            raise InputError(
                f"sequence.{key} is {stated:g}, and this {self.sequence.family} sequence needs at "
                f"least {least * _MS:.2f}. Raise it, or shorten the readout or the echo train."
            )
        return least if stated is None else round(stated / _MS)


def _lobe(area: float, limits: Limits) -> Lobe:
    ramp, top = trapezoid(area, limits)
    return Lobe(area / ((ramp + top) * RASTER_S), ramp, top)
