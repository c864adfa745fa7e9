"""Sorting Cartesian readouts into k-space."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from scantrial.base.errors import InputError
from scantrial.data.formats.encoding import EncodingSpace
from scantrial.data.formats.kspace_centre import MAX_OVERHANG, find_centres
from scantrial.data.formats.raw_geometry import compute_affine
from scantrial.data.formats.readouts import (
    UNLABELLED_REFUSAL,
    Ints,
    Readouts,
    Samples,
    lacks_line_counters,
    rank_rows,
)
from scantrial.data.scan import Scan
from scantrial.physics.fourier import crop_field_of_view, crop_image, to_image

_CHUNK_SAMPLES = 2**16  # transformed at a time, which keeps the work in cache


class GridShape(NamedTuple):
    """The axes along which Cartesian readouts are sorted, once zero-padded."""

    slices: int
    contrasts: int
    frames: int
    partitions: int
    lines: int


class LineGrid:
    """Where each Cartesian readout belongs in k-space.

    Args:
        planes: (readouts, 3) each one's slice, contrast and frame.

    Attributes:
        cells: (readouts,) each one's flat index into a grid of `shape`.
        counts: how many readouts each cell of the flattened grid has.
        padded_samples: a line's length once zero-padded.
        image_shape: the image's rows, columns and partitions.
        skips_partitions: whether a 3-D scan is undersampled across its slab.
        acquired, affine, oriented: as in a Scan.
    """

    def __init__(self, readouts: Readouts, encoding: EncodingSpace, planes: Ints) -> None:
        if not encoding.played and lacks_line_counters(readouts, encoding):
            raise InputError(UNLABELLED_REFUSAL)
        self.readouts = readouts
        self.coils = int(readouts.coils[0])
        self._usable_samples = np.maximum(readouts.length - readouts.discard.sum(axis=1), 0)
        is_3d = bool(np.ptp(readouts.partition))
        centres = find_centres(readouts, encoding, planes)
        lines = readouts.line - centres.line
        partitions = readouts.partition - centres.partition if is_3d else np.zeros_like(lines)
        ends = np.append(-centres.sample, self._usable_samples - 1 - centres.sample)

        # Readouts longer than the header says are oversampled beyond its field of view.
        samples = max(int(self._usable_samples.max()), encoding.encoded[0])
        read_mm, phase_mm, slab_mm = encoding.encoded_mm
        encoding = replace(
            encoding,
            encoded=(
                samples,
                max(encoding.encoded[1], int(np.ptp(lines)) + 1),
                max(encoding.encoded[2], int(np.ptp(partitions)) + 1) if is_3d else 1,
            ),
            encoded_mm=(read_mm * samples / encoding.encoded[0], phase_mm, slab_mm),
        )
        axes = [_fit_axis(encoding, 0, ends), _fit_axis(encoding, 1, lines)]
        axes.append(_fit_axis(encoding, 2, partitions) if is_3d else (1, 1))
        padded = [length for length, _ in axes]
        self.image_shape = [size for _, size in axes]
        self.padded_samples, padded_lines, padded_partitions = padded
        slices, contrasts, frames = (planes.max(axis=0) + 1).tolist()
        self.shape = GridShape(slices, contrasts, frames, padded_partitions, padded_lines)
        encoding.check_size((*self.shape, self.coils, self.padded_samples))

        self._starts = self.padded_samples // 2 - centres.sample
        partition_indices = (partitions + padded_partitions // 2) % padded_partitions
        line_indices = (lines + padded_lines // 2) % padded_lines
        self.cells = np.ravel_multi_index((*planes.T, partition_indices, line_indices), self.shape)
        self.counts = np.bincount(self.cells, minlength=math.prod(self.shape))
        if self.counts.max() > 1:
            _check_slice_counters(readouts, planes)
        self.acquired, self.skips_partitions = self._find_acquired(lines, partitions)
        self.affine, self.oriented = compute_affine(
            readouts, encoding, planes[:, 0], padded, self.image_shape
        )

    def _find_acquired(self, lines: Ints, partitions: Ints) -> tuple[NDArray[np.bool_], bool]:
        """Return `acquired` and `skips_partitions`, from each readout's offsets from DC.

        A line is acquired if every plane that holds anything has it, in every measured partition.
        """
        depth, width = self.shape[3:]
        line_span = np.arange(lines.min(), lines.max() + 1)
        partition_span = np.arange(partitions.min(), partitions.max() + 1)
        line_indices = (line_span + width // 2) % width
        planes = self.counts.reshape(-1, depth, width) > 0
        planes = planes[planes.any(axis=(1, 2))]
        planes = planes[:, (partition_span[:, None] + depth // 2) % depth, line_indices]
        if depth > 1 and _is_elliptical(planes, partition_span, line_span):
            planes = np.asarray(planes.any(axis=1, keepdims=True))
        acquired = np.zeros(width, bool)
        acquired[line_indices] = planes.all(axis=(0, 1))
        if len(line_span) < width - MAX_OVERHANG:  # A line that wrapped around stands alone.
            acquired[line_indices[line_indices != line_span + width // 2]] = False
        return acquired, bool((planes.any(axis=1) != planes.all(axis=1)).any())

    def to_scan(self, keeps_kz: bool = False) -> Scan:
        """Return the scan. With `keeps_kz` it has `across_readout` even if it skips nothing."""
        rows, columns, partitions = self.image_shape
        kspace = self.average_lines(lambda block: [crop_field_of_view(block, rows, -1)])
        across_readout = None
        if self.skips_partitions or keeps_kz:
            planes = to_image(kspace, (-1,)).permute(0, 6, 1, 2, 5, 3, 4).flatten(0, 1).numpy()
            across_readout = Scan(planes, self.acquired, image_matrix=(partitions, columns))
        if self.shape.partitions > 1:  # a 3-D scan's partitions become its slices
            kspace = crop_image(to_image(kspace, (3,)), partitions, 3)
        return Scan(
            kspace.movedim(3, 1).flatten(0, 1).movedim(3, -1).numpy(),
            self.acquired,
            self.affine,
            self.oriented,
            image_matrix=(rows, columns),
            across_readout=across_readout,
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
        steps = np.where(readouts.is_reversed, -1, 1)
        spans = np.column_stack([self._starts, discard_before, self._usable_samples, steps])
        fill_their_lines = (spans == (0, 0, padded, 1)).all() and not discard_after.any()
        allocate = np.empty if (self._usable_samples == padded).all() else np.zeros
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
                if 0 <= start <= padded - count:
                    line[:, start : start + count] = samples[:, ::step]
                else:
                    line[:, np.arange(start, start + count) % padded] = samples[:, ::step]
            yield cells, block


def _fit_axis(encoding: EncodingSpace, axis: int, offsets: Ints) -> tuple[int, int]:
    """Return an axis's length in k-space and in the image, to hold these offsets from DC.

    K-space is periodic on the image's grid, so a step or two past one edge go to the other. A
    header whose matrix counts only the measured part of partial Fourier gets a finer grid.
    """
    padded = encoding.padded_length(axis)
    size = min(encoding.recon[axis], padded)
    low, high = int(offsets.min()), int(offsets.max())
    if max(-low - padded // 2, high - (padded - 1) // 2) <= MAX_OVERHANG and high - low < padded:
        return padded, size
    widened = 2 * max(-low, high + 1)
    return widened, round(size * widened / padded)


def _is_elliptical(planes: NDArray[np.bool_], partitions: Ints, lines: Ints) -> bool:
    """Return whether a 3-D scan skips the corners of ky-kz, and otherwise only whole lines.

    Args:
        planes: (images, partitions, lines) which were measured, at these offsets from DC.
    """
    # Scanners round the ellipse in different ways, so a step at its edge may go either way.
    kz, ky = np.abs(partitions)[:, None], np.abs(lines)
    is_inside = np.hypot((kz + 1) / kz.max(), (ky + 1) / ky.max()) < 0.95
    is_outside = np.hypot((kz - 1).clip(0) / kz.max(), (ky - 1).clip(0) / ky.max()) > 1.05
    is_measured_line = planes.any(axis=1, keepdims=True)
    has_gaps = (is_inside & is_measured_line & ~planes).any() or not planes.any(axis=2).all()
    return not has_gaps and not (planes & is_outside).any()


def _check_slice_counters(readouts: Readouts, planes: Ints) -> None:
    """Refuse repeated lines that are really those of different slices."""
    counters = np.column_stack([planes, readouts.line, readouts.partition])
    repeats = np.bincount(rank_rows(np.column_stack([rank_rows(counters), readouts.repeat])))
    if repeats.max() > 1 and np.ptp(readouts.position[planes[:, 0] == 0], axis=0).max() > 1:
        raise InputError("readouts at several positions share a slice counter. Number the slices.")
