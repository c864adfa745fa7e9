"""Spin-echo EPI: trains of lines that are read back and forth around one spin echo."""

import math
from dataclasses import replace

import numpy as np

from scantrial.base.errors import InputError
from scantrial.physics.constants import RASTER_S
from scantrial.protocol.blocks import (
    PHASE,
    READ,
    SLICE,
    Adc,
    Block,
    Lobe,
    TimedBlocks,
    back_to_back,
    length_of,
)
from scantrial.protocol.gradients import GRID, MAX_LOBE_LOAD, round_up
from scantrial.protocol.slice_pulses import SlicePulses
from scantrial.protocol.trains import Encodings, Indices, Placement, Trains, stated_or_shortest

_NAVIGATORS = 3  # echoes without phase encoding, from which the Nyquist ghost is corrected
# The blip plays during a ramp of the readout, so the two share the slew rate: 0.9^2 + 0.43^2 < 1.
_RAMP_SLEW, _BLIP_SLEW = 0.9, 0.43


class EchoPlanarTrains(Trains):
    """Interleaved trains, each of which takes every `line_step`-th line of one partition.

    The ADC is open on the flat top. Each train is delayed so that time rises evenly across
    k-space, and passes its centre at the spin echo.
    """

    def __init__(self, pulses: SlicePulses, encodings: Encodings) -> None:
        super().__init__(pulses, encodings)
        if not encodings.is_cartesian:
            raise InputError('an echo-planar sequence reads lines. Give it sampling = "cartesian".')
        self._lines = encodings.shots[0, encodings.shot, 1].astype(int)
        max_echoes = pulses.sequence.echo_train
        self.line_step, self._readouts = _interleave(
            self._lines, encodings.partition, max_echoes if max_echoes > 1 else len(self._lines)
        )
        self.count, self.echoes = len(self._readouts), max(map(len, self._readouts))
        self._design_gradients()

        until_navigated = pulses.until_rephased + length_of(self._navigators)
        # A train's first line is centred this long before the spin echo.
        self._leads = [
            GRID * round(-self._lines[readouts[0]] / self.line_step * self.spacing / GRID)
            for readouts in self._readouts
        ]
        before_echo = max(self._leads) + self.spacing // 2 + self._mover.length
        half_te = pulses.half_refocus + max(until_navigated, before_echo)
        te = stated_or_shortest(pulses.sequence, "te_ms", 2 * round_up(half_te))
        self.te = self.spin_echo_spacing = te - te % (2 * GRID)
        self.spin_echoes = 1
        self.length = pulses.spoiler.length + max(
            self._start(train) + len(readouts) * self.spacing + 2 * self._mover.length
            for train, readouts in enumerate(self._readouts)
        )

    def _design_gradients(self) -> None:
        """Design a line's trapezoid, the blip, the moves through k-space and the navigators."""
        readout, samples = self.pulses.readout, len(self.encodings.shots)
        limits, self._fov_m = readout.lobe_limits, np.divide(readout.fov_mm, 1000)
        hz_m = 1 / (self._fov_m[READ] * self.dwell_s)
        blip_limits = limits._replace(slew_t_m_s=_BLIP_SLEW * limits.slew_t_m_s)
        blip = Lobe.of_area(self.line_step / self._fov_m[PHASE], blip_limits, PHASE)
        if math.hypot(hz_m, blip.hz_m) > MAX_LOBE_LOAD * limits.hz_m:
            raise InputError(
                f"its readout needs {limits.gradient_mt_m * hz_m / limits.hz_m:.3g} mT/m, and the "
                f"scanner gives {limits.gradient_mt_m:g}. Lower the bandwidth or the resolution."
            )
        ramp = max(hz_m / (_RAMP_SLEW * MAX_LOBE_LOAD * limits.step_hz_m), blip.length)
        top = 2 * round_up(samples * self.dwell_s / RASTER_S / 2)
        self._line = Lobe(hz_m, round_up(ramp), top, READ)
        self._blip = replace(blip, delay=self._line.length - blip.length)
        self.spacing = self._line.length
        # Reversed lines pass through the same points only if the ADC is centred on the flat top.
        self._adc_start = (self.spacing - samples * self.dwell_s / RASTER_S) / 2
        # The samples run from -n/2 to n/2 - 1, so the middle of a line is not at zero.
        middle = self.encodings.shots[:, 0, READ].mean() / self._fov_m[READ]
        self._edges = middle - self._line.area / 2, middle + self._line.area / 2
        reach = [abs(self._edges[0]), np.abs(self._lines).max() / self._fov_m[PHASE]]
        reach.append(self.pulses.sequence.partitions // 2 / self.pulses.thickness_m)
        self._mover = Lobe.of_area(math.hypot(*reach), limits)
        self._navigators = [
            self._move(self._edges[0]),
            *(
                self._read(Adc(self._adc_start, None, 0, echo % 2 == 1))
                for echo in range(_NAVIGATORS)
            ),
            self._move(-self._edges[_NAVIGATORS % 2]),
        ]

    def _move(self, along_read: float, lines: int = 0, partitions: int = 0) -> Block:
        """Return the block that moves through k-space by so many cycles/m, lines and partitions."""
        areas = {READ: along_read, PHASE: lines / self._fov_m[PHASE]}
        if self.pulses.sequence.slab:
            areas[SLICE] = partitions / self.pulses.thickness_m
        return Block.of(*(self._mover.with_area(area, axis) for axis, area in areas.items()))

    def _read(self, adc: Adc, has_blip: bool = False) -> Block:
        line = replace(self._line, hz_m=-self._line.hz_m) if adc.is_reversed else self._line
        return Block(self.spacing, (line, self._blip) if has_blip else (line,), adc=adc)

    def _start(self, train: int) -> int:
        """Return when a train's prephaser starts."""
        first_line = self.pulses.excited_at + self.te - self._leads[train] - self.spacing // 2
        return first_line - self._mover.length

    def blocks(self, train: int) -> TimedBlocks:
        pulses, readouts = self.pulses, self._readouts[train]
        partition = int(self.encodings.partition[readouts[0]])
        offset = partition - pulses.sequence.partitions // 2
        lines = [
            self._read(
                Adc(self._adc_start, int(self.encodings.shot[readout]), partition, echo % 2 == 1),
                has_blip=echo < len(readouts) - 1,
            )
            for echo, readout in enumerate(readouts)
        ]
        prephaser = self._move(self._edges[0], self._lines[readouts[0]], offset)
        rewinder = self._move(-self._edges[len(readouts) % 2], -self._lines[readouts[-1]], -offset)
        refocused_at = pulses.excited_at + self.te // 2
        return [
            *back_to_back([*pulses.opening, *self._navigators]),
            *back_to_back(pulses.refocus(0), refocused_at - pulses.half_refocus),
            *back_to_back([prephaser, *lines, rewinder, pulses.spoiler], self._start(train)),
        ]

    @property
    def placement(self) -> Placement:
        trains, echoes = np.zeros((2, len(self._lines)), np.int64)
        for train, readouts in enumerate(self._readouts):
            trains[readouts], echoes[readouts] = train, np.arange(len(readouts))
        delay_s = (echoes * self.spacing - np.array(self._leads)[trains]) * RASTER_S
        return Placement(trains, np.zeros_like(trains), delay_s, echoes % 2 == 1)


def _interleave(lines: Indices, partitions: Indices, max_echoes: int) -> tuple[int, list[Indices]]:
    """Return the least step at which the lines fall into gapless trains, and each one's readouts.

    Reference lines between those of an accelerated scan thus get short trains of their own.
    """
    for step in range(1, len(np.unique(lines)) + 1):
        keys = partitions * step + lines % step
        trains = [np.flatnonzero(keys == key) for key in np.unique(keys)]
        is_gapless = all((np.diff(lines[train]) == step).all() for train in trains)
        if is_gapless and max(map(len, trains)) <= max_echoes:
            return step, trains
    raise InputError(
        'an echo-planar sequence needs evenly spaced lines. Give it sampling = "cartesian", '
        "without compressed sensing."
    )
