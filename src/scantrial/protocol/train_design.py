"""Designing echo trains within the limits on nerve stimulation and acoustic resonance."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np

from scantrial.base.errors import InputError
from scantrial.protocol.blocks import TimedBlocks
from scantrial.protocol.echo_planar import EchoPlanarTrains
from scantrial.protocol.gradients import Coordinates, Floats, Readout
from scantrial.protocol.safety import forbidden_band, stimulation_percent
from scantrial.protocol.slice_pulses import SlicePulses
from scantrial.protocol.trains import Encodings, Shots, ShotTrains, Trains

_SLEW_STEP, _MAX_SLEW_STEPS = 0.88, 24
_PNS_MARGIN = 0.985  # The limit is checked on a few trains, which stand for all.
_MAX_CHECKED_SHOTS, _CHECKED_ECHOES = 32, 4
_SETTLING_POINTS = 600  # After so long a wait, little stimulation is left.


def design_trains(pulses: SlicePulses, encodings: Encodings) -> Iterator[Trains]:
    """Yield the safe ways to play these readouts: the longest trains first, then shorter ones."""
    if pulses.sequence.family == "echo-planar":
        yield _slow_until_safe(pulses, encodings)
        return
    if encodings.is_cartesian:  # Any mask gets the timing of the outermost line.
        pulses = replace(pulses, readout=_safe_readout_for_lines(_one_train(pulses)))
    else:
        pulses = _slow_until_safe(pulses, _hardest_shots(pulses, encodings)).pulses
    shots, max_echoes = Shots(pulses, encodings), pulses.sequence.echo_train
    while max_echoes:
        trains = ShotTrains(pulses, encodings, shots, max_echoes)
        yield trains
        max_echoes = trains.echoes - 1


def peak_stimulation_percent(trains: Trains) -> float:
    """Return the most nerve stimulation in any train, for the worst orientation of the slice."""
    limits, encodings = trains.pulses.readout.safety, trains.encodings
    checked = np.arange(trains.count)
    if trains.count > _MAX_CHECKED_SHOTS:
        # The outermost lines, partitions or most demanding shots have the strongest gradients.
        demand = _demand(trains.pulses, encodings)
        checked = np.unique(trains.placement.train[demand.argsort()[-_MAX_CHECKED_SHOTS:]])
    return max(
        float(stimulation_percent(_waveform(trains, trains.blocks(train)), limits).max())
        for train in checked.tolist()
    )


def _demand(pulses: SlicePulses, encodings: Encodings) -> Floats:
    """Return (readouts,) numbers that rise with the nerve stimulation of each."""
    offsets = np.abs(encodings.partition - pulses.sequence.partitions // 2)
    if encodings.is_cartesian:
        return np.abs(encodings.shots[0, encodings.shot, 1]) + offsets
    return pulses.readout.load(encodings.shots)[encodings.shot] + offsets


def _hardest_shots(pulses: SlicePulses, encodings: Encodings) -> Encodings:
    """Return the most demanding shots, in the outermost partitions."""
    hardest = np.sort(pulses.readout.load(encodings.shots).argsort()[-_MAX_CHECKED_SHOTS:])
    return _at_both_ends(pulses, encodings.shots[:, hardest], encodings.echo)


def _at_both_ends(pulses: SlicePulses, shots: Coordinates, echo: int | None) -> Encodings:
    """A partition's lobe adds to a crusher or takes from it, so the first and last are checked."""
    needs_two = pulses.sequence.slab or echo is None  # Two lines alone would not fill a train.
    ends = [0, pulses.sequence.partitions - 1] if needs_two else [0]
    count = shots.shape[1]
    return Encodings(shots, echo, np.arange(count).repeat(len(ends)), np.tile(ends, count))


def _one_train(pulses: SlicePulses) -> SlicePulses:
    """Leave out what changes no gradient, so that a search's candidates share their design."""
    echoes = min(pulses.sequence.echo_train, _CHECKED_ECHOES)
    keys: dict[str, object] = {
        "tr_ms": None,
        "ti_ms": None,
        "te_ms": None,
        "averages": 1,
        "dummy_shots": 0,
    }
    keys |= {"echo_train": echoes, "kind": pulses.sequence.family}
    return replace(pulses, sequence=pulses.sequence.model_copy(update=keys))


@lru_cache(maxsize=1024)
def _safe_readout_for_lines(pulses: SlicePulses) -> Readout:
    samples, lines = pulses.readout.matrix
    grids = np.meshgrid(
        np.arange(samples) - samples // 2, [-(lines // 2), lines // 2], indexing="ij"
    )
    encodings = _at_both_ends(pulses, np.stack(grids, axis=2).astype(float), None)
    return _slow_until_safe(pulses, encodings).pulses.readout


def _slow_until_safe(pulses: SlicePulses, encodings: Encodings) -> Trains:
    """Lower the slew rate of the ramps and lobes until the trains keep to the limits."""
    safety, sequence = pulses.readout.safety, pulses.sequence
    problem = ""
    for step in range(_MAX_SLEW_STEPS):
        slowed = replace(pulses, readout=replace(pulses.readout, lobe_slew=_SLEW_STEP**step))
        # The shortest TE packs the gradients most closely, and can be met at any slew rate.
        packed = replace(slowed, sequence=sequence.model_copy(update={"te_ms": None}))
        trains = _trains_to_check(packed, encodings)
        percent = peak_stimulation_percent(trains)
        if percent > _PNS_MARGIN * safety.max_pns_percent:
            problem = (
                f"stimulates nerves to {percent:.0f}% of their threshold, and the limit is "
                f"{safety.max_pns_percent:g}%"
            )
        elif safety.forbidden_bands_hz and (
            band := forbidden_band(_waveform(trains, trains.blocks(0)), safety)
        ):
            problem = f"drives the gradient coil's resonance at {band[0]:g} Hz"
        else:
            return _trains_to_check(slowed, encodings)
    raise InputError(f"its readout {problem}. Lengthen the readout, or choose a slower trajectory.")


def _trains_to_check(pulses: SlicePulses, encodings: Encodings) -> Trains:
    if pulses.sequence.family == "echo-planar":
        return EchoPlanarTrains(pulses, encodings)
    echoes = min(pulses.sequence.echo_train, _CHECKED_ECHOES)
    return ShotTrains(pulses, encodings, Shots(pulses, encodings), echoes)


def _waveform(trains: Trains, blocks: TimedBlocks) -> Floats:
    """Return a train's gradients (points, 1, 3), and those of the next slice's opening.

    Long waits are cut short, which can only raise the estimate of stimulation.
    """
    parts, now = [], 0
    for start, block in blocks:
        parts += [np.zeros((min(start - now, _SETTLING_POINTS), 3)), trains.gradients(block)]
        now = start + block.length
    parts += map(trains.gradients, trains.pulses.opening)
    return np.concatenate(parts)[:, None]
