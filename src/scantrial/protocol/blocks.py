"""The blocks that a sequence is made of. Times are in points of the gradient raster."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from scantrial.physics.constants import RASTER_S
from scantrial.protocol.gradients import (
    MAX_LOBE_LOAD,
    Floats,
    GradientLimits,
    round_up,
    shortest_trapezoid,
)
from scantrial.protocol.pulses import Pulse

READ, PHASE, SLICE = range(3)  # the logical axes
RF_DEAD_POINTS = 10  # before and after a pulse, which suits every vendor


@dataclass(frozen=True)
class Lobe:
    """A trapezoid on one axis, which starts `delay` points into its block."""

    hz_m: float
    ramp: int
    top: int
    axis: int = SLICE
    delay: int = 0

    @classmethod
    def of_area(cls, cycles_per_m: float, limits: GradientLimits, axis: int = SLICE) -> Self:
        """Return the shortest lobe with this area."""
        ramp, top = shortest_trapezoid(cycles_per_m, limits)
        return cls(cycles_per_m / ((ramp + top) * RASTER_S), ramp, top, axis)

    def with_area(self, cycles_per_m: float, axis: int) -> Self:
        """Return a lobe with the same timing, and an area that must be no larger."""
        return replace(self, hz_m=cycles_per_m / ((self.ramp + self.top) * RASTER_S), axis=axis)

    @property
    def length(self) -> int:
        return 2 * self.ramp + self.top

    @property
    def area(self) -> float:
        """In cycles/m."""
        return self.hz_m * (self.ramp + self.top) * RASTER_S

    def waveform(self) -> Floats:
        """Return (length,) in Hz/m, at the middle of each raster step."""
        points = np.arange(self.length) + 0.5
        return self.hz_m * np.minimum(np.minimum(points, points[::-1]) / self.ramp, 1)


class Adc(NamedTuple):
    """One readout, which opens `start` points into its block.

    Attributes:
        shot: the index of its line or shot. A navigator has none.
    """

    start: float
    shot: int | None
    partition: int = 0
    is_reversed: bool = False


@dataclass(frozen=True)
class Block:
    """Events that are played together. An RF pulse lies in the middle of the block.

    Attributes:
        plays_shot: whether its gradients are the designed waveforms of the ADC's shot.
    """

    length: int
    lobes: tuple[Lobe, ...] = ()
    pulse: Pulse | None = None
    adc: Adc | None = None
    plays_shot: bool = False

    @classmethod
    def of(cls, *lobes: Lobe) -> Self:
        return cls(max(lobe.delay + lobe.length for lobe in lobes), lobes)

    @classmethod
    def of_pulse(
        cls, pulse: Pulse, thickness_m: float | None, limits: GradientLimits, max_b1_ut: float
    ) -> Self:
        """Return a pulse's block, stretched if the gradients or the transmitter need that.

        Args:
            thickness_m: of the slice that it selects, or None if it selects none.
        """
        sum_hz_m = pulse.time_bandwidth / thickness_m / RASTER_S if thickness_m else 0
        stretch = max(pulse.peak_ut / max_b1_ut, 1)
        min_top = max(pulse.points * stretch, sum_hz_m / (MAX_LOBE_LOAD * limits.hz_m))
        top = 2 * round_up(min_top / 2)  # This puts the pulse's middle on the grid.
        ramp = math.ceil(sum_hz_m / top / (MAX_LOBE_LOAD * limits.step_hz_m))
        lobe = Lobe(sum_hz_m / top, round_up(max(ramp, RF_DEAD_POINTS)), top)
        return cls(lobe.length, (lobe,) if thickness_m else (), replace(pulse, points=top))

    @property
    def slice_hz_m(self) -> float:
        """The gradient during its pulse."""
        return self.lobes[0].hz_m if self.lobes else 0


TimedBlocks = list[tuple[int, Block]]  # each block with its start


def back_to_back(blocks: list[Block], start: int = 0) -> TimedBlocks:
    """Return blocks that follow each other with no wait."""
    starts = start + np.cumsum([0, *(block.length for block in blocks)])
    return list(zip(starts.tolist(), blocks, strict=False))


def length_of(blocks: list[Block]) -> int:
    return sum(block.length for block in blocks)
