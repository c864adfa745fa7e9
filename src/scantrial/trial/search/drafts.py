"""The grid of settings that a search goes through, before any is checked against the scanner.

A scan lasts passes x repetitions x TR. So each draft starts from a number of repetitions that
fills the budget, and takes the shortest echo train that fits its lines into them.
"""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np

from scantrial.protocol.protocol import Protocol
from scantrial.protocol.sampling import Console, Spiral
from scantrial.protocol.sequence import PulseSequence
from scantrial.trial.search.candidate import Candidate
from scantrial.trial.search.settings import Family, SearchSpace

Voxel = tuple[float, float, float]

_RESOLUTIONS = (0.25, 0.375, 0.5, 0.75, 1)  # fractions of the baseline's base resolution
_MATRIX_STEP, _MIN_MATRIX = 8, 24
_THICKNESSES = (1, 1.5)  # multiples of the baseline's slice spacing
_TR_FRACTIONS = (1, 0.65, 0.45)
_ACCELERATIONS, _PHASE_RESOLUTIONS, _PARTIAL_FOURIERS = (1, 2, 3), (1, 0.5), (1, 0.625)
_MAX_REFERENCE_LINES, _MIN_REFERENCE_LINES, _MIN_LINES = 24, 12, 16
_MAX_ECHO_TRAIN, _MAX_AVERAGES = 128, 64
# A train of over twice the baseline's echoes is read faster, and refocused more gently.
_LONG_TRAIN_BANDWIDTH_HZ, _LONG_TRAIN_REFOCUSING_DEG = 700, 120
_EPI_BANDWIDTHS_HZ = (1750, 1100)  # The second is for gradients that cannot play the first.
_SPIRAL_READOUTS_MS, _SPIRAL_ECHO_TRAINS, _MAX_SPIRAL_SHOTS = (6, 14), (1, 4), 64


def list_voxels(baseline: Protocol, space: SearchSpace) -> list[Voxel]:
    """Return the voxel sizes to try, the coarsest pixels first. None is finer than the baseline."""
    read_mm, samples = baseline.readout.fov_mm[0], baseline.matrix[0]
    wanted = [read_mm / space.pixel_mm] if space.pixel_mm else np.multiply(_RESOLUTIONS, samples)
    rounded = (max(_MATRIX_STEP * round(count / _MATRIX_STEP), _MIN_MATRIX) for count in wanted)
    counts = dict.fromkeys(min(count, samples) for count in rounded)
    spacing_mm = baseline.sequence.spacing_mm or 1
    thicknesses = _THICKNESSES if (baseline.sequence.slices or 1) > 1 else (1,)
    return [
        (read_mm / count, read_mm / count, thickness * spacing_mm)
        for count, thickness in product(counts, thicknesses)
    ]


def list_drafts(
    baseline: Protocol, family: Family, voxel_mm: Voxel, seconds: float
) -> Iterator[Candidate]:
    """Yield one family's drafts for one voxel size. Each still has the baseline's TI."""
    base = baseline.sequence
    has_trains = base.family != "gradient-echo"
    if family == "epi" and not has_trains:  # A spin echo cannot give a gradient echo's contrast.
        return
    sequence = _start_sequence(base, family)
    for tr_ms, dummy_shots, repetitions in _list_timings(baseline, sequence, seconds):
        timed = sequence.model_copy(update={"tr_ms": tr_ms, "dummy_shots": dummy_shots})
        draft = Candidate(
            family=family, voxel_mm=voxel_mm, sequence=timed, sampling=Console(kind="cartesian")
        )
        if family == "spiral":
            yield from _spiral_drafts(draft, repetitions, has_trains)
        else:
            yield from _cartesian_drafts(draft, baseline, repetitions, has_trains)


def _start_sequence(base: PulseSequence, family: Family) -> PulseSequence:
    spin_echo = "inversion-recovery" if base.has_inversion else "spin-echo"
    kind = "gradient-echo" if base.family == "gradient-echo" else spin_echo
    keys: dict[str, object] = {"kind": "echo-planar" if family == "epi" else kind, "averages": 1}
    if family in ("epi", "spiral"):  # Their long readouts would smear fat across the image.
        keys |= {"fat_saturation": True, "refocusing_deg": 180}
    if (is_slab := family == "3d") != base.slab:
        keys |= {"slab": is_slab, "passes": None, "slice_mm": base.spacing_mm, "gap_mm": 0}
    return base.model_copy(update=keys)


def _list_timings(
    baseline: Protocol, sequence: PulseSequence, seconds: float
) -> Iterator[tuple[float, int, int]]:
    """Yield each TR in ms, with the dummy shots and sampled repetitions that fill the budget."""
    timing, dummy_shots = baseline.timing(), sequence.dummy_shots
    assert timing.tr_ms and timing.passes
    passes = 1 if sequence.slab else sequence.passes or (2 if sequence.has_inversion else 1)
    fractions: tuple[float, ...] = _TR_FRACTIONS
    if sequence.family == "gradient-echo":  # Its TR is short already, and sets its contrast.
        fractions, passes = (1,), 1 if sequence.slab else timing.passes
    pass_ms = 1000 * seconds / passes
    counts = {math.floor(pass_ms / (fraction * timing.tr_ms) + 1e-9) for fraction in fractions}
    dummy_shots = max(dummy_shots, 1) if sequence.has_inversion else dummy_shots
    for count in sorted(count for count in counts if count > dummy_shots):
        yield min(timing.tr_ms, pass_ms / count), dummy_shots, count - dummy_shots
    if dummy_shots and max(counts):  # A single shot of relaxed tissue needs no steady state.
        yield min(timing.tr_ms, pass_ms), 0, 1


def _cartesian_drafts(
    draft: Candidate, baseline: Protocol, repetitions: int, has_trains: bool
) -> Iterator[Candidate]:
    full, base = draft.protocol(baseline), baseline.sequence
    has_array = baseline.simulates_coils and baseline.coils and baseline.coils.channels > 1
    max_train = _MAX_ECHO_TRAIN if has_trains else 1
    for sampling in _list_samplings(len(full.available_lines), bool(has_array), draft.family):
        lines = len(sampling.draw(full.available_lines, np.random.default_rng(0)))
        readouts = lines * full.sequence.partitions
        usual_train = lines if draft.family == "epi" else base.echo_train
        filling = repetitions // math.ceil(readouts / usual_train)
        for averages in {1, 2, 4, min(max(filling, 1), _MAX_AVERAGES)}:
            echoes = math.ceil(readouts / (repetitions // averages or 1))
            if averages <= repetitions and echoes <= max_train:
                for keys in _list_readouts(draft.family, base, echoes):
                    sequence = draft.sequence.model_copy(update=keys | {"averages": averages})
                    yield draft.model_copy(update={"sequence": sequence, "sampling": sampling})


def _list_samplings(lines: int, has_array: bool, family: Family) -> Iterator[Console]:
    accelerations = _ACCELERATIONS if has_array else (1,)
    for keys in product(accelerations, _PHASE_RESOLUTIONS, _PARTIAL_FOURIERS):
        acceleration, phase_resolution, partial_fourier = keys
        width = lines * phase_resolution
        # The reference lines must lie within the side of k-space that partial Fourier cuts short.
        room = min(width / 4, 2 * (partial_fourier - 0.5) * width)
        reference_lines = min(2 * int(room / 2), _MAX_REFERENCE_LINES)
        if acceleration > 1 and (reference_lines < _MIN_REFERENCE_LINES or family == "epi"):
            continue
        if width * partial_fourier >= _MIN_LINES or keys == (1, 1, 1):
            yield Console(
                kind="cartesian",
                acceleration=acceleration,
                reference_lines=max(reference_lines, _MIN_REFERENCE_LINES),
                phase_resolution=phase_resolution,
                partial_fourier=partial_fourier,
            )


def _list_readouts(family: Family, base: PulseSequence, echoes: int) -> list[dict[str, float]]:
    """Return the train's keys, and those to fall back on."""
    if family == "epi":
        return [
            {"echo_train": max(echoes, 2), "readout_ms": 1000 / hz} for hz in _EPI_BANDWIDTHS_HZ
        ]
    if echoes <= max(2 * base.echo_train, 16):
        return [{"echo_train": echoes}]
    readout_ms = min(base.readout_ms, 1000 / _LONG_TRAIN_BANDWIDTH_HZ)
    refocusing_deg = min(base.refocusing_deg, _LONG_TRAIN_REFOCUSING_DEG)
    return [{"echo_train": echoes, "readout_ms": readout_ms, "refocusing_deg": refocusing_deg}]


def _spiral_drafts(draft: Candidate, repetitions: int, has_trains: bool) -> Iterator[Candidate]:
    for readout_ms, echoes in product(_SPIRAL_READOUTS_MS, _SPIRAL_ECHO_TRAINS):
        if echoes == 1 or has_trains:
            trains = min(repetitions, _MAX_SPIRAL_SHOTS // echoes)
            averages = min(repetitions // trains, _MAX_AVERAGES)
            keys = {"readout_ms": readout_ms, "echo_train": echoes, "averages": averages}
            update = {
                "sequence": draft.sequence.model_copy(update=keys),
                "sampling": Spiral(kind="dense-spiral", shots=trains * echoes),
            }
            yield draft.model_copy(update=update)
