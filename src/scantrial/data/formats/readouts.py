"""From a scanner's stream of readouts to a Scan. ISMRMRD and twix both come through here."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from scantrial.base.errors import InputError, suggest
from scantrial.data.formats.encoding import Encoding
from scantrial.data.geometry import Affine, centred_affine
from scantrial.data.scan import Scan, check_finite
from scantrial.physics.coils import covariance
from scantrial.physics.fourier import crop_field_of_view, crop_image, to_image

Ints = NDArray[np.int64]
Samples = NDArray[np.complex64]  # (coils, samples)
_CHUNK_SAMPLES = 2**17  # transformed at a time, which keeps the work in cache


@dataclass(frozen=True)
class Readouts:
    """The image readouts of one scan. Each array has a row for each.

    Attributes:
        samples: reads one of them.
        contrast, frame, repeat: columns of counters. `repeat` tells a line's averages apart.
        discard: samples to ignore at the start and the end.
        position, directions: of the slice's centre and its readout, phase and normal, in LPS mm.
        trajectory: reads one's (samples, 2 or more) coordinates, if the file has any.
        finished: by slice counter, the k-space of slices that were each assembled as they arrived,
            from the same lines.
    """

    samples: Callable[[int], Samples]
    coils: Ints
    length: Ints
    centre: Ints
    discard: Ints
    backwards: NDArray[np.bool_]
    line: Ints
    partition: Ints
    slice: Ints
    contrast: Ints
    frame: Ints
    repeat: Ints
    position: NDArray[np.float64]
    directions: NDArray[np.float64]
    noise: Sequence[Samples]
    trajectory: Callable[[int], NDArray[np.float32]] | None = None
    finished: Mapping[int, Samples] | None = None


def assemble(readouts: Readouts, encoding: Encoding, trajectory_units: str | None = None) -> Scan:
    """Sort readouts by their counters; end flags are too often missing to be of use."""
    coils = int(readouts.coils[0])
    if (readouts.coils != coils).any():
        raise InputError("its readouts come from different numbers of coils. Export one scan.")
    slices, centres = slice_order(readouts.slice, readouts.position, readouts.directions)
    planes = np.stack([slices, ranks(readouts.contrast), ranks(readouts.frame)], axis=1)
    if encoding.trajectory == "cartesian" and not _oblique(readouts):
        scan = _cartesian(readouts, encoding, planes, centres)
    elif readouts.trajectory is None:
        raise InputError(
            f"its trajectory is '{encoding.trajectory}', and the file does not hold it. The "
            "sequence's coordinates are needed: convert it to ISMRMRD with them stored."
        )
    else:
        units = trajectory_units or encoding.trajectory_units
        scan = _non_cartesian(readouts, encoding, planes, centres, units)
    if not readouts.finished:
        check_finite(scan.kspace)
    if len(encoding.contrasts) == scan.kspace.shape[1]:
        scan = replace(scan, contrasts=encoding.contrasts)
    noise = [samples for samples in readouts.noise if len(samples) == coils]
    if coils == 1 or sum(samples.shape[1] for samples in noise) < 4 * coils:
        return scan
    matrix = covariance(torch.from_numpy(np.concatenate(noise, axis=1))).numpy()
    return replace(scan, noise=matrix) if 0 < matrix.trace().real < math.inf else scan


def with_calibration(scan: Scan, readouts: Readouts, encoding: Encoding) -> Scan:
    """An accelerated scan with its reference lines, if they lie on its own slices and coils."""
    slices, centres = slice_order(readouts.slice, readouts.position, readouts.directions)
    if scan.trajectory is not None or not np.ptp(readouts.line):
        return scan
    # A reference scan may number its lines from zero. It always lies around the centre.
    middle = [(int(c.min()) + int(c.max()) + 1) // 2 for c in (readouts.line, readouts.partition)]
    planes = np.stack([slices, ranks(readouts.contrast), np.zeros_like(slices)], axis=1)
    averaged = replace(readouts, repeat=np.column_stack([readouts.repeat, readouts.frame]))
    centred = replace(encoding, centre=(middle[0], middle[1]))
    lines = _cartesian(averaged, centred, planes, centres).kspace[:, 0, 0]
    fits = lines.shape == scan.kspace[:, 0, 0].shape and np.isfinite(lines).all()
    return replace(scan, calibration=lines) if fits else scan


def _oblique(readouts: Readouts) -> bool:
    """Whether a stored trajectory leaves the lines that a header left at its default promises."""
    if readouts.trajectory is None:
        return False
    some = np.linspace(0, len(readouts.line) - 1, 8).astype(int).tolist()
    spans = np.max([np.ptp(readouts.trajectory(index)[:, :2], axis=0) for index in some], axis=0)
    return bool(spans.min() > 0.2 * spans.max())


def ranks(counters: Ints) -> Ints:
    """Number the distinct rows of counters from 0, in order."""
    columns = counters.reshape(len(counters), -1).T
    key = np.ravel_multi_index(tuple(columns), tuple(columns.max(axis=1) + 1))
    return np.unique(key, return_inverse=True)[1]


def slice_order(
    counters: Ints, position: NDArray[np.float64], directions: NDArray[np.float64]
) -> tuple[Ints, NDArray[np.float64] | None]:
    """Each readout's slice, and the slices' centres if they are a parallel stack.

    A scanner counts slices as it acquires them, often interleaved, so they are sorted by place.
    """
    _, first, slices = np.unique(counters, return_index=True, return_inverse=True)
    directions, centres = directions[first], position[first]
    parallel = np.allclose(directions, directions[0], atol=1e-3)
    if not parallel or not abs(np.linalg.det(directions[0])) > 0.9:
        return slices, None
    heights = centres @ directions[0, 2]
    if (np.diff(np.sort(heights)) < 1e-3).any():
        return slices, None
    if (np.diff(heights) < 0).all():
        return slices, centres
    order = np.argsort(heights)
    return np.argsort(order)[slices], centres[order]


def _placed(counters: Ints, centre: int | None, encoded: int) -> tuple[Ints, int]:
    """Offsets from DC for line or partition counters, and the length of their axis."""
    first, last = int(counters.min()), int(counters.max())
    length = max(encoded, last - first + 1)
    shift = length // 2 - centre if centre else 0  # a centre of 0 is one never filled in
    return counters + np.clip(shift, -first, length - 1 - last) - length // 2, length


def _cartesian(
    readouts: Readouts, encoding: Encoding, planes: Ints, centres: NDArray[np.float64] | None
) -> Scan:
    lines, width = _placed(readouts.line, encoding.centre[0], encoding.encoded[1])
    partitions, depth = np.zeros_like(lines), 1
    if np.ptp(readouts.partition):
        partitions, depth = _placed(readouts.partition, encoding.centre[1], encoding.encoded[2])
    distinct = ranks(np.column_stack([planes, readouts.line, readouts.partition]))
    repeats = np.bincount(ranks(np.column_stack([distinct, readouts.repeat])))
    if not np.ptp(readouts.line) or np.median(repeats) > 2:
        raise InputError(
            "its readouts have no line counters, so where they lie in k-space is known only to "
            "its sequence (EPI or Pulseq?). Convert it to ISMRMRD with that trajectory stored."
        )
    if repeats.max() > 1 and np.ptp(readouts.position[planes[:, 0] == 0], axis=0).max() > 1:
        raise InputError("readouts at several positions share a slice counter. Number the slices.")
    # Readouts longer than the header says are oversampled beyond its field of view.
    length = max(int((readouts.length - readouts.discard.sum(axis=1)).max()), encoding.encoded[0])
    read_mm, *others_mm = encoding.encoded_mm
    encoding = replace(
        encoding,
        encoded=(length, width, depth),
        encoded_mm=(read_mm * length / encoding.encoded[0], *others_mm),  # type: ignore[arg-type]
    )
    padded = [encoding.padded(0), encoding.padded(1), encoding.padded(2) if depth > 1 else 1]
    rows, columns, thick = (min(pair) for pair in zip(encoding.shown, padded, strict=True))
    outer = (*(planes.max(axis=0) + 1).tolist(), padded[2], padded[1])
    coils = int(readouts.coils[0])
    encoding.check_size((*outer, coils, padded[0]))
    cells = np.ravel_multi_index(
        (*planes.T, partitions + padded[2] // 2, lines + padded[1] // 2), outer
    )
    counts = np.bincount(cells, minlength=math.prod(outer))
    if readouts.finished:
        counters = readouts.slice[np.unique(planes[:, 0], return_index=True)[1]].tolist()
        kspace = torch.from_numpy(np.concatenate([readouts.finished[n] for n in counters]))
    else:
        by_line = _averaged_lines(readouts, cells, counts, length, padded[0], rows)
        kspace = by_line.view(*outer, coils, rows)
        if depth > 1:  # a 3-D scan's partitions become its slices
            kspace = crop_image(to_image(kspace, (3,)), thick, 3)
        kspace = kspace.movedim(3, 1).flatten(0, 1).movedim(3, -1)
    filled = counts.reshape(outer)[:, :, :, partitions.min() + padded[2] // 2 :] > 0
    filled = filled[:, :, :, : np.ptp(partitions) + 1]
    acquired = np.asarray(filled[filled.any(axis=(3, 4))].all(axis=(0, 1)))
    grid = _geometry(readouts, encoding, centres, padded, (rows, columns, thick))
    return Scan(kspace.numpy(), acquired, *grid, image_matrix=(rows, columns))


def _averaged_lines(
    readouts: Readouts, cells: Ints, counts: Ints, encoded: int, padded: int, rows: int
) -> torch.Tensor:
    """(cells, coils, rows): each line centred, without its oversampling, and averaged."""
    coils, lengths = int(readouts.coils[0]), readouts.length
    # A reversed readout is turned round, and then has the centre of its forward twins.
    forward = ~readouts.backwards
    forward_centre = dict(zip(lengths[forward], readouts.centre[forward], strict=True))
    by_line = torch.from_numpy(np.zeros((len(counts), coils, rows), np.complex64))
    step, once = max(_CHUNK_SAMPLES // (coils * padded), 1), counts.max() == 1
    for first in range(0, len(cells), step):
        chunk = cells[first : first + step]
        block = np.zeros((len(chunk), coils, padded), np.complex64)
        for index, into in enumerate(block, start=first):
            samples, (before, after) = readouts.samples(index), readouts.discard[index].tolist()
            length, centre = int(lengths[index]), int(readouts.centre[index])
            samples = samples[:, before : length - after]
            if not forward[index]:
                samples, centre = samples[:, ::-1], forward_centre.get(length, centre)
            start = encoded // 2 - ((centre or length // 2) - before)
            start = min(max(start, 0), encoded - samples.shape[1]) + padded // 2 - encoded // 2
            into[:, start : start + samples.shape[1]] = samples
        lines, at = crop_field_of_view(torch.from_numpy(block), rows, -1), torch.from_numpy(chunk)
        if once:
            by_line[at] = lines
        else:
            by_line.index_add_(0, at, lines / torch.from_numpy(counts[chunk]).view(-1, 1, 1))
    return by_line


def _geometry(
    readouts: Readouts,
    encoding: Encoding,
    centres: NDArray[np.float64] | None,
    padded: Sequence[int],
    shown: Sequence[int],
) -> tuple[Affine | None, bool]:
    """The image's affine, and whether that places it in the patient or only gives voxel sizes."""
    voxel_mm = np.divide(encoding.encoded_mm, padded)
    if not (voxel_mm[:2] > 0).all():
        return None, False
    voxel_mm[2] = voxel_mm[2] or 1
    if centres is None or (len(centres) > 1 and shown[2] > 1):
        return np.diag([*voxel_mm, 1]), False
    steps = readouts.directions[0] * voxel_mm[:, None]
    steps[:2] *= -1 if encoding.mirrored else 1
    if len(centres) > 1:
        steps[2] = (centres[-1] - centres[0]) / (len(centres) - 1)
        if not np.allclose(np.diff(centres, axis=0), steps[2], atol=0.05 * voxel_mm[2]):
            return np.diag([*voxel_mm, 1]), False
    middle = [n // 2 - (n - kept) // 2 for n, kept in zip(padded, shown, strict=True)]
    return centred_affine(steps, centres[0], middle), True


def _non_cartesian(
    readouts: Readouts,
    encoding: Encoding,
    planes: Ints,
    centres: NDArray[np.float64] | None,
    units: str | None,
) -> Scan:
    assert readouts.trajectory is not None
    outer = tuple((planes.max(axis=0) + 1).tolist())
    plane = np.ravel_multi_index(tuple(planes.T), outer)
    shots = np.bincount(plane, minlength=math.prod(outer))
    kept = readouts.length - readouts.discard.sum(axis=1)
    if encoding.encoded[2] > 1 or np.ptp(readouts.partition):
        raise InputError("it is a 3-D non-Cartesian scan, and only 2-D ones can be read.")
    if np.ptp(shots) or np.ptp(kept):
        raise InputError("its shots differ in length, or its frames in shots. Export it again.")
    # The encoded field of view may be oversampled; coordinates count cycles over the one shown.
    rows, columns = encoding.shown[:2]
    encoding.check_size((*outer, shots[0], readouts.coils[0], kept[0]))
    encoding.check_size((*outer, readouts.coils[0], rows, columns))
    order = np.argsort(plane, kind="stable")
    spans = [slice(readouts.discard[i, 0], readouts.discard[i, 0] + kept[0]) for i in order]
    samples = np.array([readouts.samples(i)[:, s] for i, s in zip(order, spans, strict=True)])
    places = np.array([readouts.trajectory(i)[s, :2] for i, s in zip(order, spans, strict=True)])
    check_finite(places)
    if not np.ptp(places, axis=(0, 1)).all():
        raise InputError("its stored trajectory is empty or covers no area. Export it again.")
    places = (places * _cycles_per_fov(places, encoding, units)).astype(np.float32)
    shown = replace(encoding, encoded_mm=encoding.shown_mm)
    return Scan(
        np.moveaxis(samples.reshape(*outer, shots[0], *samples.shape[1:]), 3, -1),
        np.zeros(shots[0], bool),
        *_geometry(readouts, shown, centres, (rows, columns, 1), (rows, columns, 1)),
        image_matrix=(rows, columns),
        trajectory=places.reshape(*outer, shots[0], kept[0], 2).swapaxes(3, 4),
    )


def _cycles_per_fov(
    places: NDArray[np.float32], encoding: Encoding, units: str | None
) -> NDArray[np.float64]:
    """What to multiply stored coordinates by.

    ISMRMRD names no units. They are known if just one convention ends k-space where the header's
    matrix does, or where the trajectory is known to.
    """
    pixels, fov_m = np.array(encoding.shown[:2], float), np.array(encoding.shown_mm[:2]) / 1000
    scales = {
        "cycles/fov": np.ones(2),
        "cycles/pixel": pixels,
        "rad/pixel": pixels / (2 * math.pi),
        "nyquist": pixels / 2,
        "cycles/m": fov_m,
        "rad/m": fov_m / (2 * math.pi),
    }
    if units is not None:
        if units.lower() not in scales:
            raise InputError(f"unknown trajectory units '{units}'. {suggest(units, scales)}")
        return scales[units.lower()]
    reach = np.abs(places).max(axis=(0, 1))
    shares = [(s, (reach * s / (pixels / 2)).max()) for s in scales.values()]
    fitting = [s for s, share in shares if abs(share / encoding.reach - 1) < 0.01]
    if encoding.reach == 1 or not fitting:
        fitting = [s for s, share in shares if 0.8 < share < 1.1]
    if not fitting or not np.allclose(fitting, fitting[0]):
        raise InputError(
            f"its trajectory reaches {reach.max():g}, in units that the header does not settle. "
            f"Name them with --trajectory-units: {', '.join(scales)}."
        )
    return fitting[0]
