"""Each tissue's signal at each echo of a schedule.

Spins across the slice are followed through the real pulses, so slice profiles, stimulated echoes
and fat's displaced slice are all included. The crushers are taken to dephase them fully, as in an
extended phase graph. A train then changes the longitudinal magnetisation by a linear map, so the
whole scan can be followed cheaply, with the pulses of neighbouring slices. Magnetisation transfer,
flow, diffusion and an uneven transmit field are left out.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from scantrial.physics.constants import GAMMA_HZ_T, RASTER_S
from scantrial.protocol.blocks import Block
from scantrial.protocol.gradients import Floats
from scantrial.protocol.pulses import Complexes
from scantrial.protocol.schedule import Schedule
from scantrial.protocol.tissues import TissueProperties

# Positions across the slice, in units of its thickness. Every pulse of a train ends within them.
_STEP = 1 / 16
_POSITIONS = np.arange(-2, 2 + _STEP / 2, _STEP)
_MAX_CRUSHER_PHASES = 49
_MAX_NEIGHBOUR_DISTANCE = 4


class _Spins(NamedTuple):
    """The tissues on one scanner, across a slice of this thickness."""

    tissues: tuple[TissueProperties, ...]
    field_t: float
    thickness_m: float

    def column(self, name: str) -> Floats:
        """Return (tissues, 1) one of their properties."""
        return np.array([[getattr(tissue, name)] for tissue in self.tissues], float)

    def rotation(self, block: Block, distance: float = 0) -> tuple[Complexes, Complexes]:
        """Return a and b (tissues, positions) of a pulse for a slice so many thicknesses away."""
        assert block.pulse is not None
        shift_hz = self.column("shift_ppm") * 1e-6 * GAMMA_HZ_T * self.field_t
        height_m = (_POSITIONS - distance) * self.thickness_m
        return block.pulse.rotation(block.slice_hz_m * height_m + shift_hz)

    def surviving_mz(self, block: Block, distance: float = 0) -> Floats:
        """Return (tissues, positions) the factor on Mz, for a pulse that a spoiler follows."""
        return 1 - 2 * np.abs(self.rotation(block, distance)[1]) ** 2


class _TrainResponse(NamedTuple):
    """What a train does with the Mz that it finds. The last axes are (tissues, positions).

    Attributes:
        echoes: (spin echoes, ...) the transverse magnetisation, for an Mz of 1. A gradient echo
            has one entry, just after the excitation.
        gain, offset: Mz at the last echo is `gain` times that before the excitation, plus `offset`.
    """

    echoes: Complexes
    gain: Floats
    offset: Floats


def echo_signals(
    schedule: Schedule, tissues: tuple[TissueProperties, ...], field_t: float
) -> Complexes:
    """Return (passes, tissues, trains, spin echoes) the signal of each pass's middle slice.

    It is 1 for an ideal 90 degree pulse on fully relaxed tissue of density 1. A gradient echo has
    one entry on the last axis, which is its signal just after the excitation.
    """
    pulses, trains = schedule.pulses, schedule.trains
    spins = _Spins(tissues, field_t, pulses.thickness_m)
    response = _follow_train(
        spins, pulses.excitation, pulses.refocusing, trains.spin_echoes, trains.spin_echo_spacing
    )
    # A slab's partitions are taken to lie where its profile is flat.
    weights = (_POSITIONS == 0) * 1.0 if schedule.sequence.slab else _STEP
    echoes = response.echoes * weights * spins.column("density")
    signals = []
    for pass_index in range(schedule.passes):
        slices = range(pass_index, schedule.slices, schedule.passes)
        middle = min(slices, key=lambda index: abs(schedule.height_m(index)))
        mz = _follow_mz(schedule, spins, response, middle)
        signals.append(np.einsum("rtz,etz->tre", mz, echoes))
    return np.array(signals)


@lru_cache(maxsize=512)
def _follow_train(
    spins: _Spins, excitation: Block, refocusing: tuple[Block, Block], count: int, spacing: int
) -> _TrainResponse:
    """Follow spins with every phase that a crusher gives, through `count` spin echoes."""
    a, b = spins.rotation(excitation)
    # The factor makes a small tip real and positive, and the conjugate suits exp(-2 pi i k r).
    tipped, gain = 2j * a.conj() * b, spins.surviving_mz(excitation)
    if not count:
        return _TrainResponse(tipped.conj()[None], gain, np.zeros_like(gain))
    phases = min(2 * count + 1, _MAX_CRUSHER_PHASES)
    half_ms = spacing / 2 * RASTER_S * 1000
    crusher = np.exp(2j * math.pi * np.arange(phases) / phases)
    dephase = (np.exp(-half_ms / spins.column("t2_ms"))[..., None] * crusher).astype(np.complex64)
    e1 = np.exp(-half_ms / spins.column("t1_ms"))[..., None].astype(np.float32)
    # The first axis holds what an Mz of 1 becomes, and what grows back on its own.
    recovery = np.array([0, 1], np.float32).reshape(2, 1, 1, 1) * (1 - e1)
    mxy, mz = (np.stack([start, 0 * start])[..., None] for start in (tipped, gain))
    mxy, mz = mxy.astype(np.complex64), mz.astype(np.float32)
    rotations = [_rotation_terms(*spins.rotation(block)) for block in refocusing]
    echoes = []
    for echo in range(count):
        keep, mirror, tip, store, survive = rotations[min(echo, 1)]
        mxy, mz = mxy * dephase, mz * e1 + recovery
        mxy, mz = keep * mxy + mirror * mxy.conj() + tip * mz, survive * mz + (store * mxy).real
        mxy, mz = mxy * dephase, mz * e1 + recovery
        echoes.append(mxy[0].mean(axis=2))
    gain, offset = mz.mean(axis=3)
    return _TrainResponse(np.conj(echoes), gain, offset)


def _rotation_terms(a: Complexes, b: Complexes) -> list[np.ndarray]:
    """Return the five terms of a rotation about the axis along which the excited spins lie."""
    terms = [a.conj() ** 2, -(b**2), 2 * a.conj() * b, -2 * (a * b).conj(), 1 - 2 * np.abs(b) ** 2]
    return [
        term[..., None].astype(np.complex64 if np.iscomplexobj(term) else "f4") for term in terms
    ]


def _follow_mz(schedule: Schedule, spins: _Spins, response: _TrainResponse, target: int) -> Floats:
    """Return (trains, tissues, positions) the Mz that one slice's trains find, on average."""
    r1_per_point = RASTER_S * 1000 / spins.column("t1_ms")
    mz, now = np.ones_like(response.gain, float), 0
    before_trains = np.zeros((schedule.trains.count, *mz.shape))
    for start, end, gain, offset, train in _mz_events(schedule, spins, response, target):
        mz = 1 + (mz - 1) * np.exp((now - start) * r1_per_point)
        if train is not None:
            before_trains[train] += mz / schedule.sequence.averages
        mz, now = gain * mz + offset, end
    return before_trains


def _mz_events(
    schedule: Schedule, spins: _Spins, response: _TrainResponse, target: int
) -> Iterator[tuple[int, int, Floats, Floats | float, int | None]]:
    """Yield the start, end, gain and offset of all that acts on a slice, and any train it reads."""
    pulses, trains = schedule.pulses, schedule.trains
    inversions, responses = {}, {}
    for index in range(schedule.slices):
        distance = (schedule.height_m(index) - schedule.height_m(target)) / spins.thickness_m
        if abs(distance) <= _MAX_NEIGHBOUR_DISTANCE:
            # Beyond the positions, the outermost one's free relaxation holds.
            responses[index] = [
                np.array([np.interp(_POSITIONS - distance, _POSITIONS, row) for row in rows])
                for rows in (response.gain, response.offset)
            ]
            if schedule.inversion:
                inversions[index] = spins.surviving_mz(schedule.inversion[0], distance)
    saturation = spins.surviving_mz(pulses.saturation[0]) if pulses.saturation else None
    for slot in schedule.slots():
        if slot.train is None:
            if slot.slice in inversions:
                at = slot.start + schedule.inversion[0].length // 2
                yield at, at, inversions[slot.slice], 0, None
            continue
        if saturation is not None:
            at = slot.start + pulses.saturation[0].length // 2
            yield at, at, saturation, 0, None
        if slot.slice in responses:
            at, (gain, offset) = slot.start + pulses.excited_at, responses[slot.slice]
            is_read = slot.slice == target and slot.average is not None
            end = at + trains.spin_echoes * trains.spin_echo_spacing
            yield at, end, gain, offset, slot.train if is_read else None
