"""Working out from a Pulseq file the k-space, slice and labels of each ADC that it plays.

A scan repeats a few events many times, so each is integrated once, and blocks only look them up.
"""

from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.spatial.transform import Rotation

from scantrial.base.errors import InputError
from scantrial.base.files import PathLike
from scantrial.data.formats import naming_file_in_errors
from scantrial.data.formats.played import PlayedReadouts
from scantrial.data.formats.pulseq_file import Floats, PulseqFile

Ints = NDArray[np.int64]
_RF, _GRADIENTS, _ADC, _EXTENSIONS = 0, slice(1, 4), 4, 5  # the columns of a block
_MAX_EXCITATION_DEG = 91  # a larger pulse refocuses, if the file does not state its use
_MAX_FOV_M = 5  # files older than format 1.4 may give their field of view in mm
_MAX_PATH_SAMPLES = 50_000_000
_MAX_EXTENSIONS_IN_BLOCK = 100


def read_played_readouts(path: PathLike) -> PlayedReadouts:
    """Return the readouts that a Pulseq file plays.

    Args:
        path: the `.seq` file, which must define its `FOV`.
    """
    with naming_file_in_errors(Path(path)):
        return _trace_readouts(PulseqFile(Path(path)))


class _Waveform(NamedTuple):
    """A gradient that runs straight between its corners, and is zero outside them."""

    time_s: Floats
    hz_m: Floats

    def area_until(self, time_s: ArrayLike) -> Floats:
        """Return its integral in 1/m, from the start of its block to each time."""
        corners_s, hz_m = self
        areas = np.cumsum(np.append(0, np.diff(corners_s) * (hz_m[1:] + hz_m[:-1]) / 2))
        clipped_s = np.clip(time_s, corners_s[0], corners_s[-1])
        last = np.searchsorted(corners_s, clipped_s, side="right") - 1
        mean_hz_m = (hz_m[last] + np.interp(clipped_s, corners_s, hz_m)) / 2
        return areas[last] + mean_hz_m * (clipped_s - corners_s[last])


class _Pulse(NamedTuple):
    """An RF pulse. `use` is "e" for an excitation and "r" for a refocusing pulse."""

    use: str
    centre_s: float
    frequency_hz: float


def _trace_readouts(file: PulseqFile) -> PlayedReadouts:
    fov_mm = _read_fov_mm(file)
    blocks = file.blocks()
    adc_blocks = np.flatnonzero(blocks[:, _ADC])
    if not len(adc_blocks):
        raise InputError("it plays no ADC. Give the .seq file of the scan itself.")
    extensions = _read_extensions(file, blocks[:, _EXTENSIONS])
    rotations, rotation_index = _read_rotations(file, extensions, blocks[:, _EXTENSIONS])
    gradients = _read_gradients(file)

    gradient_ids = np.array(sorted(gradients))
    if not np.isin(blocks[:, _GRADIENTS], gradient_ids).all():
        raise InputError("its blocks name gradients that it lacks. Copy it again.")
    areas = np.array([gradients[number].area_until(np.inf) for number in gradient_ids.tolist()])
    block_areas = areas[np.searchsorted(gradient_ids, blocks[:, _GRADIENTS])]
    block_areas = np.einsum("bij,bj->bi", rotations[rotation_index], block_areas)
    area_before = np.cumsum(block_areas, axis=0) - block_areas

    pulse_blocks, origins, excitations, positions_m = _follow_pulses(
        file, blocks, gradients, area_before, rotations, rotation_index
    )
    last_pulse = np.searchsorted(pulse_blocks, adc_blocks, side="right") - 1
    paths, path_index = _trace_paths(
        file, blocks[adc_blocks], gradients, rotations, rotation_index[adc_blocks]
    )
    labels = _follow_labels(file, extensions, blocks[:, _EXTENSIONS], adc_blocks)
    if (is_unexcited := excitations[last_pulse] < 0).any():
        labels["NOISE"] = np.maximum(labels.get("NOISE", 0), is_unexcited).astype(np.int64)
    if max(file.numbers("MultibandFactor"), default=1) > 1:
        labels["SMS"] = np.ones_like(adc_blocks)

    fov_m = np.divide(fov_mm, 1000)
    matrix = [int(size) for size in file.numbers("Matrix")]
    return PlayedReadouts(
        paths=[path * fov_m for path in paths],
        path_index=path_index,
        offsets=(area_before[adc_blocks] - origins[last_pulse]) * fov_m,
        slice_position_mm=1000 * positions_m[last_pulse],
        fov_mm=fov_mm,
        labels=labels,
        slice_mm=next((1000 * metres for metres in file.numbers("SliceThickness")), None),
        excitation=excitations[last_pulse],
        matrix=(matrix[0], matrix[1]) if len(matrix) > 1 else None,
        settings={
            f"{name.lower()}_ms": [1000 * seconds for seconds in file.numbers(name) if seconds > 0]
            for name in ("TR", "TE", "TI")
        },
        has_default_axes=file.definitions.get("OrientationMapping", ["TRA"]) == ["TRA"],
    )


def _read_fov_mm(file: PulseqFile) -> tuple[float, float, float]:
    fov = np.array(file.numbers("FOV"))
    if len(fov) not in (2, 3) or not np.isfinite(fov).all() or fov[:2].min() <= 0:
        raise InputError(
            "it does not define its field of view. Under [DEFINITIONS], add a line such as "
            "'FOV 0.24 0.24 0.005', in metres."
        )
    x, y, z = np.append(fov * (1000 if fov.max() < _MAX_FOV_M else 1), 0)[:3].tolist()
    return x, y, z or 1


def _read_gradients(file: PulseqFile) -> dict[int, _Waveform]:
    """Return every gradient by its ID. 0 is no gradient."""
    gradients = {0: _Waveform(np.zeros(2), np.zeros(2))}
    for number, event in file.events("TRAP").items():
        durations_us = [float(event[name]) for name in ("delay", "rise", "flat", "fall")]
        hz_m = float(event["amplitude"]) * np.array([0.0, 1, 1, 0])
        gradients[number] = _Waveform(np.cumsum(durations_us) * 1e-6, hz_m)
    raster_s = next(iter(file.numbers("GradientRasterTime")), 1e-5)
    for number, event in file.events("GRADIENTS").items():
        hz_m = float(event["amplitude"]) * file.shape(int(event["shape_id"]))
        time_id = int(event.get("time_id", 0))
        if time_id > 0:
            steps = file.shape(time_id)
        else:  # The samples lie within the raster's steps, at two to a step if the ID is -1.
            inner = np.arange(len(hz_m)) * (0.5 if time_id else 1) + 0.5
            steps = np.concatenate([[0], inner, [inner[-1] + 0.5]])
            ends = [float(event.get("first", hz_m[0])), float(event.get("last", hz_m[-1]))]
            hz_m = np.concatenate([ends[:1], hz_m, ends[1:]])
        gradients[number] = _Waveform(float(event["delay"]) * 1e-6 + steps * raster_s, hz_m)
    return gradients


def _read_pulses(file: PulseqFile) -> dict[int, _Pulse]:
    raster_s = next(iter(file.numbers("RadiofrequencyRasterTime")), 1e-6)

    @cache
    def measure_shape(magnitude_id: int, phase_id: int, time_id: int) -> tuple[float, float]:
        """Return the time of a shape's peak, and the size of its integral, both in s."""
        magnitude = file.shape(magnitude_id)
        time_s = raster_s * (file.shape(time_id) if time_id else np.arange(len(magnitude)) + 0.5)
        peak_s = time_s[np.abs(magnitude) >= 0.99999 * np.abs(magnitude).max()]
        signal = magnitude * np.exp(2j * np.pi * file.shape(phase_id))
        return (peak_s[0] + peak_s[-1]) / 2, float(np.abs(np.trapezoid(signal, time_s)))

    pulses = {}
    for number, event in file.events("RF").items():
        shape_ids = (int(event.get(name, 0)) for name in ("magnitude_id", "phase_id", "time_id"))
        peak_s, integral_s = measure_shape(*shape_ids)
        use = event.get("use", "u")
        if use == "u":
            flip_deg = 360 * abs(float(event["amplitude"])) * integral_s
            use = "e" if flip_deg < _MAX_EXCITATION_DEG else "r"
        centre_s = float(event["centre"]) * 1e-6 if "centre" in event else peak_s
        pulses[number] = _Pulse(
            use, float(event["delay"]) * 1e-6 + centre_s, float(event["frequency"])
        )
    return pulses


def _follow_pulses(
    file: PulseqFile,
    blocks: Ints,
    gradients: dict[int, _Waveform],
    area_before: Floats,
    rotations: Floats,
    rotation_index: Ints,
) -> tuple[Ints, Floats, Ints, Floats]:
    """Return the state after each pulse. The first row stands for the time before any.

    Returns:
        (pulses,) its block; (pulses, 3) the gradients' running integral at which k is 0, in 1/m;
        (pulses,) the number of the last excitation; and (pulses,) that one's slice position in m.
    """

    @cache
    def sample_gradients(centre_s: float, rotation: int, *numbers: int) -> tuple[Floats, float]:
        """Return the area up to a pulse's centre, and the slice-selecting gradient there."""
        waveforms = [gradients[number] for number in numbers]
        area = rotations[rotation] @ [waveform.area_until(centre_s) for waveform in waveforms]
        hz_m = rotations[rotation] @ [np.interp(centre_s, *each, 0, 0) for each in waveforms]
        return area, float(np.linalg.norm(hz_m) * np.sign(max(hz_m, key=abs)))

    pulses = _read_pulses(file)
    origin, excitation, position_m = np.zeros(3), -1, 0.0
    states = [(-1, origin, excitation, position_m)]
    indices = np.flatnonzero(blocks[:, _RF])
    rows = np.column_stack([indices, rotation_index[indices], blocks[indices, :_ADC]])
    for index, rotation, pulse_id, *gradient_ids in rows.tolist():
        pulse = pulses[pulse_id]
        area, selection_hz_m = sample_gradients(pulse.centre_s, rotation, *gradient_ids)
        if pulse.use == "e":
            origin, excitation = area_before[index] + area, excitation + 1
            position_m = pulse.frequency_hz / selection_hz_m if selection_hz_m else 0
        elif pulse.use == "r":  # It takes k to -k.
            origin = 2 * (area_before[index] + area) - origin
        states.append((index, origin, excitation, position_m))
    pulse_blocks, origins, excitations, positions_m = map(np.array, zip(*states, strict=True))
    return pulse_blocks, origins, excitations, positions_m


def _trace_paths(
    file: PulseqFile,
    blocks: Ints,
    gradients: dict[int, _Waveform],
    rotations: Floats,
    rotation_index: Ints,
) -> tuple[list[Floats], Ints]:
    """Return the distinct paths (samples, 3) of some ADC blocks in 1/m, and each block's index."""
    timings = {
        number: (int(event["samples"]), float(event["dwell"]) * 1e-9, float(event["delay"]) * 1e-6)
        for number, event in file.events("ADC").items()
    }
    indices: dict[tuple[tuple[int, float, float], int, tuple[int, ...]], int] = {}
    rows = np.column_stack([blocks[:, _ADC], rotation_index, blocks[:, _GRADIENTS]]).tolist()
    path_index = [  # ADCs that differ only in their phase, as for RF spoiling, share a path.
        indices.setdefault((timings[adc], rotation, tuple(gradient_ids)), len(indices))
        for adc, rotation, *gradient_ids in rows
    ]
    if sum(samples for (samples, _, _), _, _ in indices) > _MAX_PATH_SAMPLES:
        raise InputError(
            f"its distinct readouts are over the limit of {_MAX_PATH_SAMPLES:,} samples."
        )

    @cache
    def sample_area(number: int, samples: int, dwell_s: float, delay_s: float) -> Floats:
        return gradients[number].area_until(delay_s + (np.arange(samples) + 0.5) * dwell_s)

    paths = [
        np.column_stack([sample_area(number, *timing) for number in numbers]) @ rotations[turn].T
        for timing, turn, numbers in indices
    ]
    return paths, np.array(path_index)


def _read_extensions(file: PulseqFile, list_ids: Ints) -> dict[int, list[tuple[int, int]]]:
    """Return, by kind of extension, the (list, reference) pairs of the lists that blocks name."""
    links = {int(row[0]): tuple(map(int, row[1:])) for row in file.rows("EXTENSIONS")}
    by_kind = defaultdict(list)
    for list_id in np.unique(list_ids[list_ids > 0]).tolist():
        link = list_id
        for _ in range(_MAX_EXTENSIONS_IN_BLOCK):
            kind, reference, link = links[link]
            by_kind[kind].append((list_id, reference))
            if not link:
                break
        else:
            raise InputError("one of its lists of extensions has no end. Write it again.")
    return by_kind


def _read_rotations(
    file: PulseqFile, extensions: dict[int, list[tuple[int, int]]], list_ids: Ints
) -> tuple[Floats, Ints]:
    """Return the gradients' rotations (rotations, 3, 3), and each block's. The first is none."""
    rows = list(file.rows("extension ROTATIONS"))
    quaternions = [[1.0, 0, 0, 0], *([float(word) for word in row[1:]] for row in rows)]
    indices = {int(row[0]): index for index, row in enumerate(rows, start=1)}
    by_list = {
        list_id: indices[reference]
        for list_id, reference in extensions.get(file.extension_ids.get("ROTATIONS", -1), [])
    }
    matrices = Rotation.from_quat(np.roll(quaternions, -1, axis=1)).as_matrix()
    return matrices, np.array([by_list.get(list_id, 0) for list_id in list_ids.tolist()])


def _follow_labels(
    file: PulseqFile, extensions: dict[int, list[tuple[int, int]]], list_ids: Ints, adc_blocks: Ints
) -> dict[str, Ints]:
    """Return each label's value at each ADC. A block sets labels, increments them, then reads."""
    distinct_ids, list_index = np.unique(list_ids, return_inverse=True)
    positions = {list_id: index for index, list_id in enumerate(distinct_ids.tolist())}
    # For each list: whether it sets the label, to which value, and by how much it increments it.
    changes: dict[str, Ints] = defaultdict(lambda: np.zeros((len(positions), 3), np.int64))
    for kind in ("LABELSET", "LABELINC"):
        table = {int(row[0]): (int(row[1]), row[2]) for row in file.rows(f"extension {kind}")}
        for list_id, reference in extensions.get(file.extension_ids.get(kind, -1), []):
            value, name = table[reference]
            if kind == "LABELSET":
                changes[name][positions[list_id], :2] = 1, value
            else:
                changes[name][positions[list_id], 2] += value
    labels = {}
    for name, by_list in changes.items():
        is_set, value, increment = by_list[list_index].T
        total = np.cumsum(increment)
        last_set = np.maximum.accumulate(np.where(is_set, np.arange(len(total)), 0))
        labels[name] = (total + (value - total + increment)[last_set])[adc_blocks]
    return labels
