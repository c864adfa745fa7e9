"""Sorting a scanner's stream of readouts into a Scan, for both ISMRMRD and twix."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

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
    """The image readouts of one scan. Each array has a row for each readout.

    Attributes:
        read_samples: returns a readout's (coils, samples), given its index.
        length, centre: its number of samples, and which of them is at the centre of k-space.
        discard: (readouts, 2) the samples to ignore at its start and end.
        contrast, frame, repeat: (readouts, counters). `repeat` tells a line's averages apart.
        position: (readouts, 3) the centre of its slice, in LPS mm.
        directions: (readouts, 3, 3) the LPS directions of its readout, phase encoding and normal.
        noise: the samples of the scan's noise readouts.
        read_trajectory: returns a readout's coordinates (samples, 2 or more), if any are stored.
        read_joined: returns the samples of a range of readouts end to end, with a single copy.
    """

    read_samples: Callable[[int], Samples]
    coils: Ints
    length: Ints
    centre: Ints
    discard: Ints
    is_reversed: NDArray[np.bool_]
    line: Ints
    partition: Ints
    slice: Ints
    contrast: Ints
    frame: Ints
    repeat: Ints
    position: NDArray[np.float64]
    directions: NDArray[np.float64]
    noise: Sequence[Samples]
    read_trajectory: Callable[[int], NDArray[np.float32]] | None = None
    read_joined: Callable[[int, int], NDArray[np.complex64]] | None = None


def assemble(
    readouts: Readouts, encoding: EncodingSpace, trajectory_units: str | None = None
) -> Scan:
    """Sort readouts into a scan by their counters. End flags are too often missing to be of use."""
    coils = int(readouts.coils[0])
    planes, centres = assign_planes(readouts)
    if is_cartesian(readouts, encoding):
        scan = LineGrid(readouts, encoding, planes, centres).to_scan()
    elif readouts.read_trajectory is None:
        raise InputError(
            f"its trajectory is '{encoding.trajectory:.20}', and the file does not hold it. The "
            "sequence's coordinates are needed: convert it to ISMRMRD with them stored."
        )
    else:
        units = trajectory_units or encoding.trajectory_units
        scan = _assemble_non_cartesian(readouts, encoding, planes, centres, units)
    check_finite(scan.kspace)
    if len(encoding.contrasts) == scan.kspace.shape[1]:
        scan = replace(scan, contrasts=encoding.contrasts)
    noise = [samples for samples in readouts.noise if len(samples) == coils]
    if coils == 1 or sum(samples.shape[1] for samples in noise) < 4 * coils:
        return scan
    noise_covariance = covariance(torch.from_numpy(np.concatenate(noise, axis=1))).numpy()
    is_usable = 0 < noise_covariance.trace().real < math.inf
    return replace(scan, noise=noise_covariance) if is_usable else scan


def with_calibration(scan: Scan, readouts: Readouts, encoding: EncodingSpace) -> Scan:
    """Return an accelerated scan with its reference lines, if they match its slices and coils."""
    slices, centres = sort_slices(readouts.slice, readouts.position, readouts.directions)
    if scan.trajectory is not None or not np.ptp(readouts.line):
        return scan
    # A reference scan may number its lines from zero. It always lies around the centre.
    middle = [
        (int(counters.min()) + int(counters.max()) + 1) // 2
        for counters in (readouts.line, readouts.partition)
    ]
    planes = np.stack([slices, rank_rows(readouts.contrast), np.zeros_like(slices)], axis=1)
    averaged = replace(readouts, repeat=np.column_stack([readouts.repeat, readouts.frame]))
    centred = replace(encoding, centre=(middle[0], middle[1]))
    lines = LineGrid(averaged, centred, planes, centres).to_scan().kspace[:, 0, 0]
    fits = lines.shape == scan.kspace[:, 0, 0].shape and np.isfinite(lines).all()
    return replace(scan, calibration=lines) if fits else scan


def assign_planes(readouts: Readouts) -> tuple[Ints, NDArray[np.float64] | None]:
    """Return (readouts, 3) each one's slice, contrast and frame, and `sort_slices`' centres."""
    if np.ptp(readouts.coils):
        raise InputError("its readouts come from different numbers of coils. Export one scan.")
    slices, centres = sort_slices(readouts.slice, readouts.position, readouts.directions)
    return np.stack(
        [slices, rank_rows(readouts.contrast), rank_rows(readouts.frame)], axis=1
    ), centres


def is_cartesian(readouts: Readouts, encoding: EncodingSpace) -> bool:
    """Return whether the readouts are parallel lines.

    A header often says "cartesian" only by default, so a stored trajectory has the last word.
    """
    if encoding.trajectory != "cartesian" or readouts.read_trajectory is None:
        return encoding.trajectory == "cartesian"
    indices = np.linspace(0, len(readouts.line) - 1, 8).astype(int).tolist()
    shots = [readouts.read_trajectory(index)[:, :2] for index in indices]
    spans = np.max([np.ptp(shot, axis=0) for shot in shots], axis=0)
    return not spans.min() > 0.2 * spans.max()


def rank_rows(counters: Ints) -> Ints:
    """Number the distinct rows of (readouts, counters) from 0, in order."""
    if not counters.any():
        return np.zeros(len(counters), np.int64)
    columns = counters.reshape(len(counters), -1).T
    key = np.ravel_multi_index(tuple(columns), tuple(columns.max(axis=1) + 1))
    return np.unique(key, return_inverse=True)[1]


def sort_slices(
    counters: Ints, position: NDArray[np.float64], directions: NDArray[np.float64]
) -> tuple[Ints, NDArray[np.float64] | None]:
    """Number the slices by position. A scanner counts them as acquired, often interleaved.

    Returns:
        (readouts,) each one's slice, and (slices, 3) the slices' centres in LPS mm. The centres
        are None unless the slices form a parallel stack.
    """
    _, first, slices = np.unique(counters, return_index=True, return_inverse=True)
    directions, centres = directions[first], position[first]
    are_parallel = np.abs(directions - directions[0]).max() <= 1e-3
    if not are_parallel or not abs(np.linalg.det(directions[0])) > 0.9:
        return slices, None
    heights = centres @ directions[0, 2]
    if (np.diff(np.sort(heights)) < 1e-3).any():
        return slices, None
    if (np.diff(heights) < 0).all():
        return slices, centres
    order = np.argsort(heights)
    return np.argsort(order)[slices], centres[order]


def _centre_counters(counters: Ints, centre: int | None, encoded: int) -> tuple[Ints, int]:
    """Return line or partition counters as offsets from DC, and the length of their axis."""
    first, last = int(counters.min()), int(counters.max())
    length = max(encoded, last - first + 1)
    shift = length // 2 - centre if centre else 0  # a centre of 0 is one never filled in
    return counters + np.clip(shift, -first, length - 1 - last) - length // 2, length


class GridShape(NamedTuple):
    """The axes along which Cartesian readouts are sorted, once zero-padded."""

    slices: int
    contrasts: int
    frames: int
    partitions: int
    lines: int


class LineGrid:
    """Where each Cartesian readout belongs in k-space, worked out from the headers alone.

    Attributes:
        cells: (readouts,) each one's flat index into a grid of `shape`.
        counts: how many readouts each cell of the flattened grid has.
        encoded_samples, padded_samples: a line's length as encoded, and once zero-padded.
        image_shape: the image's rows, columns and partitions.
        acquired, affine, oriented: as in a Scan.
    """

    def __init__(
        self,
        readouts: Readouts,
        encoding: EncodingSpace,
        planes: Ints,
        centres: NDArray[np.float64] | None,
    ) -> None:
        self.readouts = readouts
        self.coils = int(readouts.coils[0])
        lines, width = _centre_counters(readouts.line, encoding.centre[0], encoding.encoded[1])
        partitions, depth = np.zeros_like(lines), 1
        if np.ptp(readouts.partition):
            partitions, depth = _centre_counters(
                readouts.partition, encoding.centre[1], encoding.encoded[2]
            )
        # Readouts longer than the header says are oversampled beyond its field of view.
        usable_samples = readouts.length - readouts.discard.sum(axis=1)
        self.encoded_samples = max(int(usable_samples.max()), encoding.encoded[0])
        read_mm, phase_mm, slab_mm = encoding.encoded_mm
        encoding = replace(
            encoding,
            encoded=(self.encoded_samples, width, depth),
            encoded_mm=(read_mm * self.encoded_samples / encoding.encoded[0], phase_mm, slab_mm),
        )
        self.padded_samples, padded_lines = encoding.padded_length(0), encoding.padded_length(1)
        padded_partitions = encoding.padded_length(2) if depth > 1 else 1
        padded = (self.padded_samples, padded_lines, padded_partitions)
        self.image_shape = [min(pair) for pair in zip(encoding.recon, padded, strict=True)]
        slices, contrasts, frames = (planes.max(axis=0) + 1).tolist()
        self.shape = GridShape(slices, contrasts, frames, padded_partitions, padded_lines)
        encoding.check_size((*self.shape, self.coils, self.padded_samples))

        partition_indices = partitions + padded_partitions // 2
        line_indices = lines + padded_lines // 2
        self.cells = np.ravel_multi_index((*planes.T, partition_indices, line_indices), self.shape)
        self.counts = np.bincount(self.cells, minlength=math.prod(self.shape))
        _check_counters(readouts, planes, has_repeats=self.counts.max() > 1)
        # A line is acquired if every plane that holds anything has it, in every measured partition.
        measured_partitions = slice(partition_indices.min(), partition_indices.max() + 1)
        is_filled = self.counts.reshape(self.shape)[:, :, :, measured_partitions] > 0
        self.acquired = np.asarray(is_filled[is_filled.any(axis=(3, 4))].all(axis=(0, 1)))
        self.affine, self.oriented = _compute_affine(
            readouts, encoding, centres, padded, self.image_shape
        )

    def to_scan(self) -> Scan:
        rows, columns, partitions = self.image_shape
        kspace = self.average_lines(lambda block: [crop_field_of_view(block, rows, -1)])
        if self.shape.partitions > 1:  # a 3-D scan's partitions become its slices
            kspace = crop_image(to_image(kspace, (3,)), partitions, 3)
        samples = kspace.movedim(3, 1).flatten(0, 1).movedim(3, -1).numpy()
        return Scan(
            samples, self.acquired, self.affine, self.oriented, image_matrix=(rows, columns)
        )

    def average_lines(
        self, crop: Callable[[torch.Tensor], Sequence[torch.Tensor]], padding: int = 0
    ) -> torch.Tensor:
        """Return complex (*shape, coils, rows): each line centred, cropped and averaged.

        Args:
            crop: removes the oversampling from (readouts, coils, padded_samples). It returns the
                result in pieces along the last axis, since joining them would be one more copy.
            padding: unused samples that follow each row in memory.
        """
        rows, counts = self.image_shape[0], self.counts
        has_repeats = counts.max() > 1
        allocate = np.empty if (counts == 1).all() else np.zeros
        by_line = allocate((len(counts), self.coils, rows + padding), np.complex64)[..., :rows]
        for cells, block in self._read_blocks():
            start = 0
            for piece in crop(torch.from_numpy(block)):
                destination = by_line[..., start : start + piece.shape[-1]]
                start += piece.shape[-1]
                if has_repeats:
                    weighted = piece / torch.from_numpy(counts[cells]).view(-1, 1, 1)
                    torch.from_numpy(destination).index_add_(0, torch.from_numpy(cells), weighted)
                else:
                    destination[cells] = piece.numpy()
        return torch.from_numpy(by_line).unflatten(0, self.shape)

    def _read_blocks(self) -> Iterator[tuple[Ints, Samples]]:
        """Yield a few readouts at a time: their cells, and (readouts, coils, padded_samples)."""
        readouts, padded = self.readouts, self.padded_samples
        discard_before, discard_after = readouts.discard.T
        usable_samples = np.maximum(readouts.length - discard_after - discard_before, 0)
        starts = self.encoded_samples // 2 - (_find_echo_centres(readouts) - discard_before)
        starts = starts.clip(0, self.encoded_samples - usable_samples)
        starts += padded // 2 - self.encoded_samples // 2
        steps = np.where(readouts.is_reversed, -1, 1)
        spans = np.column_stack([starts, discard_before, usable_samples, steps])
        fill_their_lines = (spans == (0, 0, padded, 1)).all() and not discard_after.any()
        allocate = np.empty if (usable_samples == padded).all() else np.zeros
        block_size = max(_CHUNK_SAMPLES // (self.coils * padded), 1)
        for first in range(0, len(spans), block_size):
            cells = self.cells[first : first + block_size]
            block_shape = (len(cells), self.coils, padded)
            if fill_their_lines and readouts.read_joined:
                yield cells, readouts.read_joined(first, first + block_size).reshape(block_shape)
                continue
            block = allocate(block_shape, np.complex64)
            for index, line in enumerate(block, start=first):
                start, discarded, count, step = spans[index].tolist()
                samples = readouts.read_samples(index)[:, discarded : discarded + count]
                line[:, start : start + count] = samples[:, ::step]
            yield cells, block


def _find_echo_centres(readouts: Readouts) -> Ints:
    """Return (readouts,) the index of the sample at DC, once reversed readouts are flipped."""
    lengths, centres, is_forward = readouts.length, readouts.centre, ~readouts.is_reversed
    if not is_forward.all():  # a flipped readout has the centre of the forward ones of its length
        by_length = dict(zip(lengths[is_forward], centres[is_forward], strict=True))
        flipped = [
            by_length.get(length, centre) for length, centre in zip(lengths, centres, strict=True)
        ]
        centres = np.where(is_forward, centres, flipped)
    return np.where(centres, centres, lengths // 2)  # a centre of 0 was never filled in


def _check_counters(readouts: Readouts, planes: Ints, has_repeats: bool) -> None:
    """Refuse readouts whose counters do not say which line or which slice each one is."""
    if np.ptp(readouts.line) and not has_repeats:
        return
    distinct = rank_rows(np.column_stack([planes, readouts.line, readouts.partition]))
    repeats = np.bincount(rank_rows(np.column_stack([distinct, readouts.repeat])))
    if not np.ptp(readouts.line) or np.median(repeats) > 2:
        raise InputError(
            "its readouts have no line counters, so where they lie in k-space is known only to "
            "its sequence (EPI or Pulseq?). Convert it to ISMRMRD with that trajectory stored."
        )
    if repeats.max() > 1 and np.ptp(readouts.position[planes[:, 0] == 0], axis=0).max() > 1:
        raise InputError("readouts at several positions share a slice counter. Number the slices.")


def _compute_affine(
    readouts: Readouts,
    encoding: EncodingSpace,
    centres: NDArray[np.float64] | None,
    padded: Sequence[int],
    image_shape: Sequence[int],
) -> tuple[Affine | None, bool]:
    """Return the image's affine, and whether it is oriented or only gives voxel sizes.

    Args:
        centres: (slices, 3) in LPS mm, or None if the slices are not a parallel stack.
        padded, image_shape: rows, columns and partitions, before and after the image is cropped.
    """
    voxel_mm = np.divide(encoding.encoded_mm, padded)
    if not (voxel_mm[:2] > 0).all():
        return None, False
    voxel_mm[2] = voxel_mm[2] or 1
    if centres is None or (len(centres) > 1 and image_shape[2] > 1):
        return np.diag([*voxel_mm, 1]), False
    steps = readouts.directions[0] * voxel_mm[:, None]
    if encoding.mirrored:
        steps[:2] *= -1
    if len(centres) > 1:
        steps[2] = (centres[-1] - centres[0]) / (len(centres) - 1)
        if not np.allclose(np.diff(centres, axis=0), steps[2], atol=0.05 * voxel_mm[2]):
            return np.diag([*voxel_mm, 1]), False
    middle = [
        length // 2 - (length - cropped) // 2
        for length, cropped in zip(padded, image_shape, strict=True)
    ]
    return centred_affine(steps, centres[0], middle), True


def _assemble_non_cartesian(
    readouts: Readouts,
    encoding: EncodingSpace,
    planes: Ints,
    centres: NDArray[np.float64] | None,
    units: str | None,
) -> Scan:
    """Sort the shots of a 2-D scan into planes, keeping their order within each."""
    assert readouts.read_trajectory is not None
    plane_shape = tuple((planes.max(axis=0) + 1).tolist())
    plane_indices = np.ravel_multi_index(tuple(planes.T), plane_shape)
    shot_counts = np.bincount(plane_indices, minlength=math.prod(plane_shape))
    usable_samples = readouts.length - readouts.discard.sum(axis=1)
    if encoding.encoded[2] > 1 or np.ptp(readouts.partition):
        raise InputError("it is a 3-D non-Cartesian scan, and only 2-D ones can be read.")
    if np.ptp(shot_counts) or np.ptp(usable_samples):
        raise InputError("its shots differ in length, or its frames in shots. Export it again.")
    shots, coils, length = shot_counts[0], readouts.coils[0], usable_samples[0]
    # The encoded field of view may be oversampled; coordinates count cycles over the image's.
    rows, columns = encoding.recon[:2]
    encoding.check_size((*plane_shape, shots, coils, length))
    encoding.check_size((*plane_shape, coils, rows, columns))

    shot_samples, shot_coordinates = [], []
    for index in np.argsort(plane_indices, kind="stable"):
        start = readouts.discard[index, 0]
        shot_samples.append(readouts.read_samples(index)[:, start : start + length])
        shot_coordinates.append(readouts.read_trajectory(index)[start : start + length, :2])
    samples, trajectory = np.array(shot_samples), np.array(shot_coordinates)
    check_finite(trajectory)
    if not np.ptp(trajectory, axis=(0, 1)).all():
        raise InputError("its stored trajectory is empty or covers no area. Export it again.")
    scale = encoding.scale_to_cycles_per_fov(trajectory, units)
    trajectory = (trajectory * scale).astype(np.float32)
    image_shape = (rows, columns, 1)
    affine, oriented = _compute_affine(
        readouts, replace(encoding, encoded_mm=encoding.recon_mm), centres, image_shape, image_shape
    )
    return Scan(
        kspace=np.moveaxis(samples.reshape(*plane_shape, shots, *samples.shape[1:]), 3, -1),
        acquired=np.zeros(shots, bool),
        affine=affine,
        oriented=oriented,
        image_matrix=(rows, columns),
        trajectory=trajectory.reshape(*plane_shape, shots, length, 2).swapaxes(3, 4),
    )
