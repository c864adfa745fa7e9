"""Sorting the shots of a 2-D trajectory, or of a stack of them, into a Scan."""

import math
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from scantrial.base.errors import InputError
from scantrial.data.formats.encoding import EncodingSpace
from scantrial.data.formats.raw_geometry import compute_affine
from scantrial.data.formats.readouts import Ints, Readouts, count_earlier, rank_rows
from scantrial.data.scan import Scan, check_finite
from scantrial.physics.fourier import crop_image, to_image

_SAME_SHOT_FRACTION = 1e-3  # of the trajectory's reach, within which two shots are one


def assemble_shots(
    readouts: Readouts, encoding: EncodingSpace, planes: Ints, units: str | None
) -> Scan:
    """Sort shots by their line counter, average them, and turn a stack's partitions into slices.

    Args:
        planes: (readouts, 3) each one's slice, contrast and frame.
        units: those of the stored coordinates, if they are stated.
    """
    samples, coordinates = _read_shots(readouts, encoding)
    partitions, depth = _place_partitions(readouts, encoding)
    plane_shape = tuple((planes.max(axis=0) + 1).tolist())
    plane_indices = np.ravel_multi_index(tuple(planes.T), plane_shape)
    shots = _number_shots(readouts, plane_indices * depth + partitions, coordinates)
    shot_count = int(shots.max()) + 1
    cells = (plane_indices, partitions, shots)
    encoding.check_size((*plane_shape, depth, shot_count, *samples.shape[1:]))
    counts = np.zeros((math.prod(plane_shape), depth, shot_count), np.float32)
    np.add.at(counts, cells, 1)
    if not counts[:, np.unique(partitions)].all():
        raise InputError("its slices or frames differ in their shots. Export the whole scan.")

    trajectory = np.empty((len(counts), shot_count, *coordinates.shape[1:]), np.float32)
    trajectory[plane_indices, shots] = coordinates
    if not _are_same_shots(trajectory[plane_indices, shots], coordinates):
        raise InputError("its partitions follow different trajectories, and must share one.")
    kspace = torch.zeros(counts.size, *samples.shape[1:], dtype=torch.complex64)
    weighted = torch.from_numpy(samples / counts[cells][:, None, None])
    kspace.index_add_(0, torch.from_numpy(np.ravel_multi_index(cells, counts.shape)), weighted)
    kspace = kspace.view(*plane_shape, depth, shot_count, *samples.shape[1:])
    slab_slices = min(encoding.recon[2], depth)
    if depth > 1:
        kspace = crop_image(to_image(kspace, (3,)), slab_slices, 3)

    scale, (rows, columns) = encoding.fit_trajectory(trajectory, units)
    encoding.check_size((*plane_shape, slab_slices, samples.shape[1], rows, columns))
    trajectory = (trajectory * scale).astype(np.float32).swapaxes(1, 2)
    in_plane = replace(encoding, encoded_mm=(*encoding.recon_mm[:2], encoding.encoded_mm[2]))
    affine, oriented = compute_affine(
        readouts, in_plane, planes[:, 0], (rows, columns, depth), (rows, columns, slab_slices)
    )
    return Scan(
        kspace=kspace.movedim(3, 1).flatten(0, 1).movedim(3, -1).numpy(),
        acquired=np.zeros(shot_count, bool),
        affine=affine,
        oriented=oriented,
        image_matrix=(rows, columns),
        trajectory=trajectory.reshape(*plane_shape, *trajectory.shape[1:]).repeat(slab_slices, 0),
    )


def _read_shots(
    readouts: Readouts, encoding: EncodingSpace
) -> tuple[NDArray[np.complex64], NDArray[np.float32]]:
    """Return the samples (readouts, coils, samples) and coordinates (readouts, samples, 2)."""
    assert readouts.read_trajectory is not None
    usable_samples = readouts.length - readouts.discard.sum(axis=1)
    if np.ptp(usable_samples):
        raise InputError("its shots differ in length. Export it again.")
    samples, coordinates = [], []
    for index, start in enumerate(readouts.discard[:, 0].tolist()):
        usable = slice(start, start + usable_samples[0])
        samples.append(readouts.read_samples(index)[:, usable])
        coordinates.append(readouts.read_trajectory(index)[usable, :3])
    stored = np.array(coordinates)
    check_finite(stored)
    spans = np.ptp(stored, axis=(0, 1))
    if not spans[:2].all():
        raise InputError(
            "its stored trajectory is empty or covers no area. Give the Pulseq file that was "
            "played with --seq."
        )
    if len(spans) > 2 and encoding.encoded[2] > 1:  # Otherwise a third column holds weights.
        moves_in_shot = np.ptp(stored[..., 2], axis=1).max() > 0.1 * spans[:2].min()
        has_both_signs = stored[..., 2].min() < 0 < stored[..., 2].max()
        if has_both_signs and (moves_in_shot or not np.ptp(readouts.partition)):
            raise InputError(
                "it is a 3-D non-Cartesian scan, and only 2-D ones and stacks of them with "
                "partition counters can be read."
            )
    return np.array(samples), stored[..., :2]


def _place_partitions(readouts: Readouts, encoding: EncodingSpace) -> tuple[Ints, int]:
    """Return (readouts,) each one's index along kz, with DC at depth // 2, and that depth."""
    counters = readouts.partition
    if not np.ptp(counters):
        return np.zeros_like(counters), 1
    depth = max(encoding.encoded[2], int(np.ptp(counters)) + 1)
    depth = replace(encoding, encoded=(*encoding.encoded[:2], depth)).padded_length(2)
    centre = encoding.centre[1] or (int(counters.min()) + int(counters.max()) + 1) // 2
    return (counters - centre + depth // 2) % depth, depth


def _number_shots(readouts: Readouts, planes: Ints, coordinates: NDArray[np.float32]) -> Ints:
    """Return (readouts,) each one's place in its plane. Averages of a shot have the same."""
    for average in (readouts.repeat[:, 0], np.zeros_like(planes)):
        repeats = count_earlier(rank_rows(np.column_stack([planes, readouts.line, average])))
        cells = rank_rows(np.column_stack([planes, readouts.line, repeats]))
        first = np.unique(cells, return_index=True)[1]
        if _are_same_shots(coordinates[first[cells]], coordinates):
            break  # Otherwise each average has shots of its own.
    return count_earlier(planes[first])[cells]


def _are_same_shots(first: NDArray[np.float32], second: NDArray[np.float32]) -> bool:
    return bool(np.abs(first - second).max() <= _SAME_SHOT_FRACTION * np.abs(second).max())
