"""When each slice of a scan is inverted and read. Times are in points of the gradient raster.

The scan time, the simulated signal and the exported file all come from here, so they cannot
disagree.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from scantrial.base.errors import InputError
from scantrial.physics.constants import RASTER_S
from scantrial.protocol.blocks import RF_DEAD_POINTS, Block, back_to_back, length_of
from scantrial.protocol.gradients import GRID, round_up
from scantrial.protocol.safety import head_sar_w_kg
from scantrial.protocol.slice_pulses import INVERSION_WIDTH, SlicePulses
from scantrial.protocol.train_design import design_trains
from scantrial.protocol.trains import Encodings, Trains, stated_or_shortest


class Slot(NamedTuple):
    """One inversion of a slice, or one of its echo trains.

    Attributes:
        repetition: counts the TRs of the slice's pass.
        train: None for an inversion.
        average: None during the dummy shots, which are not sampled.
    """

    start: int
    slice: int
    repetition: int
    train: int | None
    average: int | None


class Schedule:
    """The whole scan of one contrast and frame. A slab counts as one slice.

    Slices are interleaved within the TR, and those that do not fit take further passes. Other
    slices are inverted and read while one waits for its inversion time.

    Attributes:
        passes: the groups of slices that are scanned in turn, which consoles call concatenations.
        inversion: the blocks of one inversion, if the sequence has one.
        train_delay: from the start of a slice's inversion to that of its train.
        noise_scan: the length of the readout with no signal that comes first.
    """

    def __init__(self, trains: Trains) -> None:
        self.trains, self.pulses = trains, trains.pulses
        self.sequence, self.readout = trains.pulses.sequence, trains.pulses.readout
        self.slices = self.sequence.excited_slices
        readout_points = len(trains.encodings.shots) * trains.dwell_s / RASTER_S
        self.noise_scan = round_up(readout_points) + 2 * RF_DEAD_POINTS
        if self.sequence.has_inversion and not (self.sequence.ti_ms and self.sequence.tr_ms):
            raise InputError("inversion recovery needs sequence.ti_ms and tr_ms. Give both.")
        for passes in range(self.min_passes, self.slices + 1):
            self.passes = passes
            self._time_slice()
            if offsets := self._place_slices(math.ceil(self.slices / self.passes)):
                self._offsets = offsets
                return
        raise InputError(
            f"its pulses deposit over {self.readout.safety.max_sar_w_kg:g} W/kg in the head. "
            "Lower sequence.refocusing_deg or flip_deg, or lengthen tr_ms."
        )

    @classmethod
    def quickest(cls, pulses: SlicePulses, encodings: Encodings) -> "Schedule":
        """Return the quickest scan whose trains are no longer than the sequence's `echo_train`.

        A shorter train may let the slices fit in fewer passes, so a longer one is never slower.
        """
        candidates = design_trains(pulses, encodings)
        best = cls(next(candidates))
        if pulses.sequence.tr_ms and best.passes == best.min_passes and not best._overhang:
            return best
        for trains in candidates:
            least_repetitions = best.min_passes * _count_repetitions(trains)
            if pulses.sequence.tr_ms and least_repetitions * best.tr >= best.length:
                break
            best = min(best, cls(trains), key=lambda schedule: schedule.length)
        return best

    @property
    def min_passes(self) -> int:
        """As stated, or else so many that no inversion reaches another slice of its pass."""
        sequence = self.sequence
        assert sequence.slice_mm and sequence.spacing_mm
        width = INVERSION_WIDTH * sequence.slice_mm if sequence.has_inversion else sequence.slice_mm
        return min(sequence.passes or math.ceil(width / sequence.spacing_mm), self.slices)

    @property
    def repetitions(self) -> int:
        """The TRs in each pass."""
        return _count_repetitions(self.trains)

    @property
    def length(self) -> int:
        return self.passes * self.repetitions * self.tr + self._overhang

    @property
    def duration_s(self) -> float:
        return round(self.length * RASTER_S, 6)

    @property
    def _overhang(self) -> int:
        """How far the last train reaches beyond a whole number of TRs."""
        last_start = self.noise_scan + self._offsets[self.slices // self.passes - 1]
        return max(last_start + self.train_delay + self.trains.length - self.tr, 0)

    @property
    def b1_rms_ut(self) -> float:
        """The root mean square of the RF field, over a TR of the fullest pass."""
        return math.sqrt(self._energy_ut2_s(len(self._offsets)) / (self.tr * RASTER_S))

    def slots(self) -> list[Slot]:
        """Return every inversion and train, in the order of time."""
        slots, repetitions = [], self.repetitions
        for pass_index in range(self.passes):
            slices = range(pass_index, self.slices, self.passes)
            interleaved = [*slices[::2], *slices[1::2]]
            for repetition in range(repetitions):
                average, train = divmod(repetition - self.sequence.dummy_shots, self.trains.count)
                tr_start = self.noise_scan + (pass_index * repetitions + repetition) * self.tr
                for offset, slice_index in zip(self._offsets, interleaved, strict=False):
                    slot = Slot(tr_start + offset, slice_index, repetition, None, None)
                    slots += [slot] if self.inversion else []
                    sampled_average = average if average >= 0 else None
                    start = slot.start + self.train_delay
                    slots.append(slot._replace(start=start, train=train, average=sampled_average))
        return sorted(slots, key=lambda slot: slot.start)

    def blocks(self) -> Iterator[tuple[Slot, list[tuple[int, Block]]]]:
        """Yield every slot with its blocks, whose starts count from the slot's."""
        blocks_of_train, inversion = cache(self.trains.blocks), back_to_back(self.inversion)
        for slot in self.slots():
            yield slot, inversion if slot.train is None else blocks_of_train(slot.train)

    def height_m(self, slice_index: int) -> float:
        """Return a slice's distance from the middle of the stack."""
        assert self.sequence.spacing_mm
        return (slice_index - (self.slices - 1) / 2) * self.sequence.spacing_mm / 1000

    def _time_slice(self) -> None:
        """Work out one slice's inversion and TR. TI runs from centre to centre of the pulses."""
        self.inversion, self.train_delay = self.pulses.inversion(self.passes), 0
        if self.inversion:
            centres = self.pulses.excited_at - self.inversion[0].length // 2
            shortest_ti = length_of(self.inversion) + centres
            self.train_delay = stated_or_shortest(self.sequence, "ti_ms", shortest_ti) - centres
        if self.sequence.tr_ms:
            shortest = self.train_delay + self.trains.length
        else:
            count = math.ceil(self.slices / self.passes)
            shortest = max(count * self.trains.length, self._coolest_tr(count))
        self.tr = stated_or_shortest(self.sequence, "tr_ms", shortest)

    def _energy_ut2_s(self, count: int) -> float:
        inversion = sum(block.pulse.energy_ut2_s for block in self.inversion if block.pulse)
        return count * (inversion + self.trains.energy_ut2_s)

    def _coolest_tr(self, count: int) -> int:
        """Return the shortest TR in which so many slices keep to the limit on RF power."""
        joules_per_kg = head_sar_w_kg(self._energy_ut2_s(count) ** 0.5, self.pulses.field_t or 0)
        return round_up(joules_per_kg / self.readout.safety.max_sar_w_kg / RASTER_S)

    def _place_slices(self, count: int) -> list[int] | None:
        """Return when each of so many slices starts within the TR, or None if they do not fit."""
        if self._coolest_tr(count) > self.tr:
            return None
        if count == 1:
            return [0]
        if not self.inversion:
            period = GRID * (self.tr // (GRID * count))
            return (
                [index * period for index in range(count)] if period >= self.trains.length else None
            )
        lengths = length_of(self.inversion), self.trains.length
        return _interleave_inversions(count, self.tr, self.train_delay, *lengths, self.noise_scan)


def _count_repetitions(trains: Trains) -> int:
    sequence = trains.pulses.sequence
    return sequence.dummy_shots + trains.count * sequence.averages


def _interleave_inversions(
    count: int, tr: int, delay: int, inversion: int, train: int, spare: int
) -> list[int] | None:
    """Return evenly spaced starts for inversions, such that each train falls between two of them.

    Slices that all end within their TR are preferred. Otherwise the last trains run on into the
    next TR, whose inversions have begun.

    Args:
        delay: from the start of an inversion to that of its train.
        inversion, train: the length of each.
        spare: the time to leave free at the end of the TR, if the slices end within it.
    """

    def has_room(period: float) -> bool:  # The margin allows for starts that are rounded.
        return inversion + GRID <= delay % period <= period - train - GRID

    longest = (tr - spare - delay - train) // (count - 1)
    inversions_first = min(longest, (delay - inversion) // (count - 1))
    periods = [inversions_first] if inversions_first - GRID >= max(inversion, train) else []
    for inversions_between in range(1, delay // (inversion + train) + 1):
        period = min(longest, (delay - inversion - GRID) // inversions_between)
        period -= period % GRID
        periods += [period] if period > 0 and has_room(period) else []
    periods += [longest] if longest - GRID >= delay + train else []
    if periods:
        period = max(periods) - max(periods) % GRID
        return [index * period for index in range(count)]
    for places in range(count, tr // (inversion + train) + 1):
        if has_room(tr / places):
            return [GRID * (index * tr // (GRID * places)) for index in range(count)]
    return None
