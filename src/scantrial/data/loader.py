"""Reading slices from disk into tensors, for training and for testing."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scantrial.data.measurement import Masks, Measurement
from scantrial.data.scan import Scan
from scantrial.data.source import ScanNoise, SliceInfo, Source
from scantrial.data.store import fetch_lines
from scantrial.device import to_device


@dataclass(frozen=True)
class PreparedScan:
    """A scan that is ready to be sampled under one protocol.

    Attributes:
        contrasts, frames: where the protocol's contrasts and frames are in `scan`.
        scanner_slices: (slices,) the simulated scanner's slice that each of the scan's lies in.
        heights_mm: (slices,) the distance of that slice from the magnet's centre.
        as_acquired: whether the scan is a real short one, on which nothing is to be simulated.
        tissues: (slices, tissues, *matrix) the amount of each, in units of the tissue level.
        air_field_ppm: (slices, rows, columns) on a coarse grid, the field of the air cavities.
        measured: a protocol, its test measurement of every slice, and which slices hold signal.
    """

    scan: Scan
    contrasts: Sequence[int]
    frames: Sequence[int]
    scanner_slices: NDArray[np.int64]
    heights_mm: NDArray[np.float64]
    noise: ScanNoise | None = None
    as_acquired: bool = False
    tissues: NDArray[np.float16] | None = None
    air_field_ppm: NDArray[np.float32] | None = None
    measured: tuple[object, Measurement, Tensor] | None = None

    def slices(self, indices: Sequence[int] | None = None) -> "Slices":
        """Return these slices, or all of them, as the loading functions take them."""
        return [
            (self, index) for index in (range(self.scan.slices) if indices is None else indices)
        ]


Slices = list[tuple[PreparedScan, int]]


def with_neighbours(slices: Slices, context: int) -> Slices:
    """Put each slice between `context` neighbours on either side. A stack's end slices repeat."""
    return [
        (prepared, min(max(index + offset, 0), prepared.scan.slices - 1))
        for prepared, index in slices
        for offset in range(-context, context + 1)
    ]


def evenly_spaced(count: int, max_count: int | None) -> list[int]:
    """Return at most `max_count` of the indices below `count`, spread evenly."""
    chosen_count = min(max_count or count, count)
    return ((np.arange(chosen_count) + 0.5) * count / chosen_count).astype(int).tolist()


def load_source(
    slices: Slices,
    matrix: tuple[int, int],
    lines: NDArray[np.int64] | None = None,
    slices_per_example: int = 1,
) -> Source:
    """Read slices of full scans, touching no other line on disk.

    Args:
        matrix: the grid to which each scan's k-space is cropped or zero-padded.
        lines: (lines,) sorted offsets from the centre of k-space. By default all are read.
    """
    lines = np.arange(matrix[1]) - matrix[1] // 2 if lines is None else lines
    infos = tuple(
        SliceInfo(
            coils=prepared.scan.coils,
            is_magnitude=prepared.scan.simulated,
            scanner_slice=int(prepared.scanner_slices[index]),
            height_mm=float(prepared.heights_mm[index]),
            noise=prepared.noise,
            air_field_ppm=None if prepared.air_field_ppm is None else prepared.air_field_ppm[index],
        )
        for prepared, index in slices
    )
    kspace = _read_lines(slices, lines, matrix[0])
    return Source(kspace, lines, matrix, infos, slices_per_example, tissues=_read_tissues(slices))


def load_measurement(
    slices: Slices,
    matrix: tuple[int, int],
    masks: Masks,
    trajectory: NDArray[np.floating] | None,
    device: torch.device,
) -> Measurement:
    """Read slices of a real short scan, which holds these masks or else this trajectory."""
    if trajectory is None:
        lines = np.unique(np.concatenate([mask for frames in masks for mask in frames]))
        kspace = to_device(_read_lines(slices, lines, matrix[0]), device)
        return Measurement.of_lines(kspace, lines, masks, matrix)
    samples = np.stack(
        [
            prepared.scan.kspace[index][np.ix_(prepared.contrasts, prepared.frames)]
            for prepared, index in slices
        ]
    )
    return Measurement(to_device(samples, device), matrix, trajectory=to_device(trajectory, device))


def _read_tissues(slices: Slices) -> Tensor | None:
    """Return (slices, tissues, rows, columns) in the units of each scan, if the scans have them."""
    amounts, levels = [], []
    for prepared, index in slices:
        if prepared.tissues is None or prepared.noise is None:
            return None
        amounts.append(prepared.tissues[index])
        levels.append(float(prepared.noise.level[0, 0]))
    return torch.from_numpy(np.stack(amounts)).float().mul_(torch.tensor(levels).view(-1, 1, 1, 1))


def _read_lines(slices: Slices, lines: NDArray[np.int64], readout: int) -> Tensor:
    """Return (slices, contrasts, frames, coils, readout, lines). What a scan lacks is zero."""
    contrasts, frames = len(slices[0][0].contrasts), len(slices[0][0].frames)
    coils = max(prepared.scan.coils for prepared, _ in slices)
    kspace = np.zeros((len(slices), contrasts, frames, coils, len(lines), readout), np.complex64)
    requests = []
    # Every line is asked for before any is copied, so that the disk can fetch them together.
    for row, contrast, frame in np.ndindex(kspace.shape[:3]):
        prepared, index = slices[row]
        stored = prepared.scan.kspace[index, prepared.contrasts[contrast], prepared.frames[frame]]
        by_line = stored.transpose(2, 0, 1)
        columns = lines + len(by_line) // 2
        held = slice(*np.searchsorted(columns, (0, len(by_line))))
        fetch_lines(by_line, columns[held])
        requests.append((kspace[row, contrast, frame, :, held], by_line, columns[held]))
    for destination, by_line, columns in requests:
        scan_coils, scan_readout = by_line.shape[1:]
        length = min(readout, scan_readout)
        start, scan_start = readout // 2 - length // 2, scan_readout // 2 - length // 2
        samples = by_line[columns, :, scan_start : scan_start + length]
        destination[:scan_coils, :, start : start + length] = samples.swapaxes(0, 1)
    return torch.from_numpy(kspace).mT
