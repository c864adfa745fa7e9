"""From a scanner's stream of readouts to a Scan. ISMRMRD and twix both come through here."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from scantrial.base.errors import InputError
from scantrial.data.formats.encoding import EncodingSpace
from scantrial.data.geometry import Affine, centred_affine
from scantrial.data.scan import Scan, check_finite
from scantrial.physics.coils import covariance
from scantrial.physics.fourier import crop_field_of_view, crop_image, to_image

Ints = NDArray[np.int64]
Samples = NDArray[np.complex64]  # (coils, samples)
_CHUNK_SAMPLES = 2**16  # transformed at a time, which keeps the work in cache


@dataclass(frozen=True)
class Readouts:
    """The image readouts of one scan. Each array has a row for each.

    Attributes:
        samples: reads one of them.
        contrast, frame, repeat: columns of counters. `repeat` tells a line's averages apart.
        discard: samples to ignore at the start and the end.
        position, directions: of the slice's centre and its readout, phase and normal, in LPS mm.
        trajectory: reads one's (samples, 2 or more) coordinates, if the file has any.
        joined: reads the samples of those from one index up to another, end to end, in one copy.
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
    joined: Callable[[int, int], NDArray[np.complex64]] | None = None


def assemble(
    readouts: Readouts, encoding: EncodingSpace, trajectory_units: str | None = None
) -> Scan:
    """Sort readouts by their counters; end flags are too often missing to be of use."""
    coils, (planes, centres) = int(readouts.coils[0]), planes_of(readouts)
    if is_cartesian(readouts, encoding):
        scan = LineGrid(readouts, encoding, planes, centres).scan()
    elif readouts.trajectory is None:
        raise InputError(
            f"its trajectory is '{encoding.trajectory:.20}', and the file does not hold it. The "
            "sequence's coordinates are needed: convert it to ISMRMRD with them stored."
        )
    else:
        units = trajectory_units or encoding.trajectory_units
        scan = _non_cartesian(readouts, encoding, planes, centres, units)
    check_finite(scan.kspace)
    if len(encoding.contrasts) == scan.kspace.shape[1]:
        scan = replace(scan, contrasts=encoding.contrasts)
    noise = [samples for samples in readouts.noise if len(samples) == coils]
    if coils == 1 or sum(samples.shape[1] for samples in noise) < 4 * coils:
        return scan
    matrix = covariance(torch.from_numpy(np.concatenate(noise, axis=1))).numpy()
    return replace(scan, noise=matrix) if 0 < matrix.trace().real < math.inf else scan


def with_calibration(scan: Scan, readouts: Readouts, encoding: EncodingSpace) -> Scan:
    """An accelerated scan with its reference lines, if they lie on its own slices and coils."""
    slices, centres = slice_order(readouts.slice, readouts.position, readouts.directions)
    if scan.trajectory is not None or not np.ptp(readouts.line):
        return scan
    # A reference scan may number its lines from zero. It always lies around the centre.
    middle = [(int(c.min()) + int(c.max()) + 1) // 2 for c in (readouts.line, readouts.partition)]
    planes = np.stack([slices, ranks(readouts.contrast), np.zeros_like(slices)], axis=1)
    averaged = replace(readouts, repeat=np.column_stack([readouts.repeat, readouts.frame]))
    centred = replace(encoding, centre=(middle[0], middle[1]))
    lines = LineGrid(averaged, centred, planes, centres).scan().kspace[:, 0, 0]
    fits = lines.shape == scan.kspace[:, 0, 0].shape and np.isfinite(lines).all()
    return replace(scan, calibration=lines) if fits else scan


def planes_of(readouts: Readouts) -> tuple[Ints, NDArray[np.float64] | None]:
    """Each readout's slice, contrast and frame, and the centres from `slice_order`."""
    if np.ptp(readouts.coils):
        raise InputError("its readouts come from different numbers of coils. Export one scan.")
    slices, centres = slice_order(readouts.slice, readouts.position, readouts.directions)
    return np.stack([slices, ranks(readouts.contrast), ranks(readouts.frame)], axis=1), centres


def is_cartesian(readouts: Readouts, encoding: EncodingSpace) -> bool:
    """A stored trajectory may leave the lines that a header left at its default promises."""
    if encoding.trajectory != "cartesian" or readouts.trajectory is None:
        return encoding.trajectory == "cartesian"
    some = np.linspace(0, len(readouts.line) - 1, 8).astype(int).tolist()
    spans = np.max([np.ptp(readouts.trajectory(index)[:, :2], axis=0) for index in some], axis=0)
    return not spans.min() > 0.2 * spans.max()


def ranks(counters: Ints) -> Ints:
    """Number the distinct rows of counters from 0, in order."""
    if not counters.any():
        return np.zeros(len(counters), np.int64)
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
    parallel = np.abs(directions - directions[0]).max() <= 1e-3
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


class LineGrid:
    """Where each Cartesian readout belongs, from the headers alone.

    Attributes:
        outer: slices, contrasts, frames, partitions and lines, which `cells` numbers in turn.
        length, padded: samples along the readout as encoded, and once zero-padded.
        shown: the image's rows, columns and partitions.
        acquired, affine, oriented: as in a Scan.
    """

    def __init__(
        self,
        readouts: Readouts,
        encoding: EncodingSpace,
        planes: Ints,
        centres: NDArray[np.float64] | None,
    ) -> None:
        lines, width = _placed(readouts.line, encoding.centre[0], encoding.encoded[1])
        partitions, depth = np.zeros_like(lines), 1
        if np.ptp(readouts.partition):
            partitions, depth = _placed(readouts.partition, encoding.centre[1], encoding.encoded[2])
        # Readouts longer than the header says are oversampled beyond its field of view.
        kept = readouts.length - readouts.discard.sum(axis=1)
        self.length = max(int(kept.max()), encoding.encoded[0])
        read_mm, phase_mm, slab_mm = encoding.encoded_mm
        encoding = replace(
            encoding,
            encoded=(self.length, width, depth),
            encoded_mm=(read_mm * self.length / encoding.encoded[0], phase_mm, slab_mm),
        )
        padded = [encoding.padded(0), encoding.padded(1), encoding.padded(2) if depth > 1 else 1]
        self.shown = [min(pair) for pair in zip(encoding.shown, padded, strict=True)]
        self.outer = (*(planes.max(axis=0) + 1).tolist(), padded[2], padded[1])
        self.readouts, self.coils, self.padded = readouts, int(readouts.coils[0]), padded[0]
        encoding.check_size((*self.outer, self.coils, self.padded))
        self.cells = np.ravel_multi_index(
            (*planes.T, partitions + padded[2] // 2, lines + padded[1] // 2), self.outer
        )
        self.counts = np.bincount(self.cells, minlength=math.prod(self.outer))
        _check_counters(readouts, planes, self.counts.max() > 1)
        filled = self.counts.reshape(self.outer)[:, :, :, partitions.min() + padded[2] // 2 :] > 0
        filled = filled[:, :, :, : np.ptp(partitions) + 1]
        self.acquired = np.asarray(filled[filled.any(axis=(3, 4))].all(axis=(0, 1)))
        self.affine, self.oriented = _geometry(readouts, encoding, centres, padded, self.shown)

    def scan(self) -> Scan:
        rows, columns, thick = self.shown
        kspace = self.averaged(lambda block: [crop_field_of_view(block, rows, -1)])
        if self.outer[3] > 1:  # a 3-D scan's partitions become its slices
            kspace = crop_image(to_image(kspace, (3,)), thick, 3)
        samples = kspace.movedim(3, 1).flatten(0, 1).movedim(3, -1).numpy()
        return Scan(
            samples, self.acquired, self.affine, self.oriented, image_matrix=(rows, columns)
        )

    def averaged(
        self, cropped: Callable[[torch.Tensor], Sequence[torch.Tensor]], spare: int = 0
    ) -> torch.Tensor:
        """(*outer, coils, rows): each line centred, `cropped` of its oversampling, and averaged.

        `cropped` gives a line in pieces, since joining them first would be one more copy. Each row
        is followed in memory by `spare` samples.
        """
        rows, counts = self.shown[0], self.counts
        blank, once = np.empty if (counts == 1).all() else np.zeros, counts.max() == 1
        by_line = blank((len(counts), self.coils, rows + spare), np.complex64)[..., :rows]
        for cells, block in self._blocks():
            start = 0
            for piece in cropped(torch.from_numpy(block)):
                into = by_line[..., start : start + piece.shape[-1]]
                start += piece.shape[-1]
                if once:
                    into[cells] = piece.numpy()
                else:
                    shares = piece / torch.from_numpy(counts[cells]).view(-1, 1, 1)
                    torch.from_numpy(into).index_add_(0, torch.from_numpy(cells), shares)
        return torch.from_numpy(by_line).unflatten(0, self.outer)

    def _blocks(self) -> Iterator[tuple[Ints, Samples]]:
        """A few readouts at a time: their cells, and their samples (readouts, coils, padded)."""
        readouts, (before, after) = self.readouts, self.readouts.discard.T
        lengths, centres, forward = readouts.length, readouts.centre, ~readouts.backwards
        if not forward.all():  # a reversed readout, once turned, has its forward twins' centre
            twins = dict(zip(lengths[forward], centres[forward], strict=True))
            turned = [twins.get(*pair) for pair in zip(lengths, centres, strict=True)]
            centres = np.where(forward, centres, turned)
        kept = np.maximum(lengths - after - before, 0)
        starts = self.length // 2 - (np.where(centres, centres, lengths // 2) - before)
        starts = starts.clip(0, self.length - kept) + self.padded // 2 - self.length // 2
        spans = np.column_stack([starts, before, kept, np.where(forward, 1, -1)])
        step = max(_CHUNK_SAMPLES // (self.coils * self.padded), 1)
        blank = np.empty if (kept == self.padded).all() else np.zeros
        as_stored = (spans == (0, 0, self.padded, 1)).all() and not after.any()
        for first in range(0, len(spans), step):
            cells = self.cells[first : first + step]
            if as_stored and readouts.joined:
                yield (
                    cells,
                    readouts.joined(first, first + step).reshape(
                        len(cells), self.coils, self.padded
                    ),
                )
                continue
            block = blank((len(cells), self.coils, self.padded), np.complex64)
            for index, into in enumerate(block, start=first):
                start, skipped, count, way = spans[index].tolist()
                samples = readouts.samples(index)[:, skipped : skipped + count]
                into[:, start : start + count] = samples[:, ::way]
            yield cells, block


def _check_counters(readouts: Readouts, planes: Ints, repeated: bool) -> None:
    if np.ptp(readouts.line) and not repeated:
        return
    distinct = ranks(np.column_stack([planes, readouts.line, readouts.partition]))
    repeats = np.bincount(ranks(np.column_stack([distinct, readouts.repeat])))
    if not np.ptp(readouts.line) or np.median(repeats) > 2:
        raise InputError(
            "its readouts have no line counters, so where they lie in k-space is known only to "
            "its sequence (EPI or Pulseq?). Convert it to ISMRMRD with that trajectory stored."
        )
    if repeats.max() > 1 and np.ptp(readouts.position[planes[:, 0] == 0], axis=0).max() > 1:
        raise InputError("readouts at several positions share a slice counter. Number the slices.")


def _geometry(
    readouts: Readouts,
    encoding: EncodingSpace,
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
    encoding: EncodingSpace,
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
    places = (places * encoding.cycles_per_fov(places, units)).astype(np.float32)
    shown = replace(encoding, encoded_mm=encoding.shown_mm)
    return Scan(
        np.moveaxis(samples.reshape(*outer, shots[0], *samples.shape[1:]), 3, -1),
        np.zeros(shots[0], bool),
        *_geometry(readouts, shown, centres, (rows, columns, 1), (rows, columns, 1)),
        image_matrix=(rows, columns),
        trajectory=places.reshape(*outer, shots[0], kept[0], 2).swapaxes(3, 4),
    )
