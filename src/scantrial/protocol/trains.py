"""Echo trains: all that one excitation of one slice plays, in points of the gradient raster."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scantrial.base.errors import InputError
from scantrial.physics.constants import RASTER_S
from scantrial.protocol.blocks import SLICE, Adc, Block, TimedBlocks, back_to_back
from scantrial.protocol.gradients import GRID, Coordinates, Floats, Waveforms, round_up, unit_lobe
from scantrial.protocol.sequence import PulseSequence
from scantrial.protocol.slice_pulses import SlicePulses

Indices = NDArray[np.int64]


class Encodings(NamedTuple):
    """The readouts of one slice or slab, in k-space.

    Attributes:
        shots: (samples, lines or shots, 2) in cycles/FOV.
        echo: the sample of a trajectory that falls at the echo, or None for Cartesian lines.
        shot, partition: (readouts,) what each readout encodes, sorted by shot.
    """

    shots: Coordinates
    echo: int | None
    shot: Indices
    partition: Indices

    @property
    def is_cartesian(self) -> bool:
        return self.echo is None

    @property
    def echo_sample(self) -> int:
        return len(self.shots) // 2 if self.echo is None else self.echo


class Placement(NamedTuple):
    """When each readout of `Encodings` is played. Every attribute is (readouts,).

    Attributes:
        spin_echo: the index of the spin echo that it lies around, or 0 in a gradient echo.
        delay_s: of its echo sample after that spin echo, or else after the excitation.
        is_reversed: whether its samples are taken from the last to the first.
    """

    train: Indices
    spin_echo: Indices
    delay_s: Floats
    is_reversed: NDArray[np.bool_]


class Trains:
    """The trains that one slice needs for one average. A subclass times them.

    Attributes:
        count, echoes: how many trains there are, and the readouts in the longest.
        te: the time from the excitation to the centre of k-space.
        spacing: the time from one readout to the next.
        spin_echoes, spin_echo_spacing: the refocusing pulses in a train, and the time between
            the echoes that they make.
        line_step: in EPI, the lines from one readout of a train to the next.
        length: of the longest train, to the end of its spoiler.
    """

    count: int
    echoes: int
    te: int
    spacing: int
    spin_echoes: int
    spin_echo_spacing: int
    length: int
    line_step = 1

    def __init__(self, pulses: SlicePulses, encodings: Encodings) -> None:
        self.pulses, self.encodings = pulses, encodings
        self.dwell_s = pulses.readout.dwell_s(len(encodings.shots))

    def blocks(self, train: int) -> TimedBlocks:
        raise NotImplementedError

    @property
    def placement(self) -> Placement:
        raise NotImplementedError

    def shot_gradients(self, adc: Adc) -> Floats:
        """Return (points, 3) in Hz/m, for a block that plays a designed waveform."""
        raise NotImplementedError

    def gradients(self, block: Block) -> Floats:
        """Return a block's gradients (points, 3) in Hz/m."""
        if block.plays_shot and block.adc:
            return self.shot_gradients(block.adc)
        hz_m = np.zeros((block.length, 3))
        for lobe in block.lobes:
            hz_m[lobe.delay : lobe.delay + lobe.length, lobe.axis] = lobe.waveform()
        return hz_m

    def readout_gradients(self) -> Floats:
        """Return (points, readouts, 3) in Hz/m, of the first train's readouts."""
        blocks = [block for _, block in self.blocks(0) if block.adc]
        return np.stack([self.gradients(block) for block in blocks], axis=1)

    @property
    def energy_ut2_s(self) -> float:
        """The integral of B1 squared over one train."""
        first, later = self.pulses.refocusing
        counts = [(block, 1) for block in self.pulses.opening]
        counts += [(first, min(self.spin_echoes, 1)), (later, max(self.spin_echoes - 1, 0))]
        return sum(count * block.pulse.energy_ut2_s for block, count in counts if block.pulse)


class Shots:
    """Lines or shots that each start and end at the centre of k-space, and are equally long.

    Attributes:
        length, adc_start: of each shot's block, and where its ADC opens.
    """

    def __init__(self, pulses: SlicePulses, encodings: Encodings) -> None:
        self._readout, self._encodings = pulses.readout, encodings
        self._partitions, self._slab_m = pulses.sequence.partitions, pulses.thickness_m
        self._partition_lobe: Floats = np.zeros(0)
        if self._partitions > 1:
            max_area = self._partitions // 2 / self._slab_m
            self._partition_lobe = unit_lobe(max_area, self._readout.lobe_limits)
        # All lines are timed alike, so one waveform will do.
        timed = self._design(encodings.shots[:, :1]) if encodings.is_cartesian else self.waveforms
        self.length, self.adc_start = len(timed.hz_m), timed.adc_start

    @cached_property
    def waveforms(self) -> Waveforms:
        """Every shot's gradients within the slice."""
        return self._design(self._encodings.shots)

    def gradients(self, adc: Adc) -> Floats:
        """Return (points, 3) in Hz/m. A slab's partition is encoded by a lobe at each end."""
        hz_m = np.zeros((self.length, 3))
        hz_m[:, :SLICE] = self.waveforms.hz_m[:, adc.shot]
        lobe = self._partition_lobe * (adc.partition - self._partitions // 2) / self._slab_m
        hz_m[: len(lobe), SLICE] = lobe
        hz_m[self.length - len(lobe) :, SLICE] = -lobe[::-1]
        return hz_m

    def _design(self, shots: Coordinates) -> Waveforms:
        hz_m, adc_start = self._readout.waveforms(shots, self._encodings.is_cartesian)
        room = len(self._partition_lobe)
        return Waveforms(np.pad(hz_m, ((room, room), (0, 0), (0, 0))), adc_start + room)


class ShotTrains(Trains):
    """Trains of gradient echoes or spin echoes, each of which holds one line or shot.

    Args:
        max_echoes: the most readouts in a train. They are shared out evenly among the trains.
    """

    def __init__(
        self, pulses: SlicePulses, encodings: Encodings, shots: Shots, max_echoes: int
    ) -> None:
        super().__init__(pulses, encodings)
        self.shots, sequence = shots, pulses.sequence
        # In a slab, each shot of a trajectory has trains of its own, which hold its partitions.
        is_stack = sequence.slab and not encodings.is_cartesian
        self._groups = encodings.shots.shape[1] if is_stack else 1
        self._group_size = len(encodings.shot) // self._groups
        self._trains_per_group = math.ceil(self._group_size / max_echoes)
        self.count = self._groups * self._trains_per_group
        self.echoes = math.ceil(self._group_size / self._trains_per_group)
        self._all_cross_centre = not (encodings.is_cartesian or sequence.slab)

        to_echo = shots.adc_start + (encodings.echo_sample + 0.5) * self.dwell_s / RASTER_S
        self._to_echo = GRID * round(to_echo / GRID)
        self._echo_error_s = (to_echo - self._to_echo) * RASTER_S
        self._idle_echoes = self._central_echo = 0
        if sequence.family == "gradient-echo":
            self.te = stated_or_shortest(sequence, "te_ms", pulses.until_rephased + self._to_echo)
            self.spacing, self.spin_echoes, self.spin_echo_spacing = shots.length, 0, 0
            self._first_echo = self.te
        else:
            self._time_spin_echoes()
        last_shot = self._shot_start(self.echoes - 1)
        self.length = last_shot + shots.length + pulses.spoiler.length

    def _time_spin_echoes(self) -> None:
        """Space the echoes as closely as they fit, such that one of them falls at TE."""
        pulses = self.pulses
        after_echo = self.shots.length - self._to_echo if self.echoes > 1 else 0
        half_spacing = pulses.half_refocus + max(pulses.until_rephased, self._to_echo, after_echo)
        te = stated_or_shortest(pulses.sequence, "te_ms", 2 * half_spacing)
        echoes_to_te = te // (2 * half_spacing)
        if self._all_cross_centre and self.echoes > 1:
            # Every shot sets the contrast, so they lie around TE, after echoes that are not read.
            self._idle_echoes = max(echoes_to_te - 1 - (self.echoes - 1) // 2, 0)
        else:
            echoes_to_te = min(echoes_to_te, self.echoes)
        self.spacing = self.spin_echo_spacing = 2 * GRID * (te // (2 * GRID * echoes_to_te))
        self.te, self._central_echo = self.spacing * echoes_to_te, echoes_to_te - 1
        self.spin_echoes = self._idle_echoes + self.echoes
        self._first_echo = (self._idle_echoes + 1) * self.spacing

    def _shot_start(self, echo: int) -> int:
        return self.pulses.excited_at + self._first_echo + echo * self.spacing - self._to_echo

    def blocks(self, train: int) -> TimedBlocks:
        pulses, encodings = self.pulses, self.encodings
        blocks = back_to_back(pulses.opening)
        for echo in range(self.spin_echoes):
            refocused_at = pulses.excited_at + (2 * echo + 1) * self.spacing // 2
            blocks += back_to_back(pulses.refocus(echo), refocused_at - pulses.half_refocus)
        trains, echoes = self._trains_and_echoes
        for readout in np.flatnonzero(trains == train):
            shot, partition = int(encodings.shot[readout]), int(encodings.partition[readout])
            adc = Adc(self.shots.adc_start, shot, partition)
            block = Block(self.shots.length, adc=adc, plays_shot=True)
            blocks.append((self._shot_start(int(echoes[readout])), block))
        blocks.append((self.length - pulses.spoiler.length, pulses.spoiler))
        return sorted(blocks, key=lambda timed: timed[0])

    def shot_gradients(self, adc: Adc) -> Floats:
        return self.shots.gradients(adc)

    def readout_gradients(self) -> Floats:
        """Return (points, shots, 2) in Hz/m, of every line or shot."""
        return self.shots.waveforms.hz_m

    @property
    def placement(self) -> Placement:
        trains, echoes = self._trains_and_echoes
        is_reversed = np.zeros(len(trains), bool)
        if self.spin_echoes:
            delay_s = np.full(len(trains), self._echo_error_s)
            return Placement(trains, echoes + self._idle_echoes, delay_s, is_reversed)
        delay_s = (self.te + echoes * self.spacing) * RASTER_S + self._echo_error_s
        return Placement(trains, np.zeros_like(echoes), delay_s, is_reversed)

    @cached_property
    def _trains_and_echoes(self) -> tuple[Indices, Indices]:
        """(readouts,) each one's train, and its place in that train."""
        echoes, trains = np.divmod(np.argsort(self._readout_order()), self._trains_per_group)
        first_trains = self._trains_per_group * np.arange(self._groups)
        return np.add.outer(first_trains, trains).ravel(), np.tile(echoes, self._groups)

    def _readout_order(self) -> list[int]:
        """Return a group's readouts by echo, so that decay varies smoothly over k-space's centre.

        They run straight through the centre for as long after TE as before it. The rest of the
        train goes outwards on both sides after that, or else inwards before it.
        """
        count, trains, encodings = self._group_size, self._trains_per_group, self.encodings
        if self._all_cross_centre:
            return list(range(count))
        across = np.abs(encodings.shots[encodings.echo_sample, encodings.shot[:count], 1])
        partitions = self.pulses.sequence.partitions
        centre = int(np.lexsort((np.abs(encodings.partition[:count] - partitions // 2), across))[0])
        before_centre = min(self._central_echo * trains + trains // 2, count - 1)
        order = np.roll(np.arange(count), before_centre - centre).tolist()
        reach = min(before_centre, count - 1 - before_centre)
        start, stop = before_centre - reach, before_centre + reach + 1
        early = sorted(order[:start], key=lambda readout: -abs(readout - centre))
        late = sorted(order[stop:], key=lambda readout: abs(readout - centre))
        return early + order[start:stop] + late


def stated_or_shortest(sequence: PulseSequence, key: str, shortest: int) -> int:
    """Return one of a sequence's times in points, or raise if it is under the shortest."""
    stated_ms = getattr(sequence, key)
    if stated_ms is None:
        return round_up(shortest)
    stated = GRID * round(stated_ms / 1000 / RASTER_S / GRID)
    if stated < shortest:
        raise InputError(
            f"sequence.{key} is {stated_ms:g}, and this {sequence.family} sequence needs at least "
            f"{shortest * RASTER_S * 1000:.2f}. Raise it, or shorten the readout or the echo train."
        )
    return stated
