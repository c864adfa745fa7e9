"""Putting volumes of any orientation into one.

An affine maps (row, column, slice) to RAS in mm. Slices keep their source's order, and each is
turned as radiologists view it, so that the way a file was saved changes nothing.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from nibabel import orientations
from numpy.typing import NDArray

from scantrial.base.errors import InputError

Affine = NDArray[np.float64]
# By the slices' normal (sagittal, coronal, axial): the way that rows and columns run.
_VIEWS = (("I", "P"), ("I", "L"), ("P", "L"))


def centred_affine(
    steps_lps: NDArray[np.float64], place_lps: NDArray[np.float64], index: Sequence[int]
) -> Affine:
    """The affine that puts voxel `index` at a place, from the steps along rows, columns and slices.

    Scanners and DICOM count towards the patient's left, back and top.
    """
    affine = np.eye(4)
    affine[:3, :3] = steps_lps.T
    affine[:3, 3] = place_lps - steps_lps.T @ index
    return np.diag([-1.0, -1, 1, 1]) @ affine


def as_viewed(volume: NDArray[Any], affine: Affine, slice_axis: int) -> tuple[NDArray[Any], Affine]:
    """Turn a volume (x, y, z, ...) into (rows, columns, slices, ...)."""
    normal = int(_orientation(affine)[slice_axis, 0])
    codes = (*_VIEWS[normal], orientations.aff2axcodes(affine)[slice_axis])
    return _turn(volume, affine, orientations.axcodes2ornt(codes))


def as_stored(volume: NDArray[Any], affine: Affine, stored: Affine) -> tuple[NDArray[Any], Affine]:
    """Turn a volume (rows, columns, slices, ...) back to the order of a file's `stored` affine."""
    return _turn(volume, affine, _orientation(stored))


def onto_grid(
    volume: NDArray[Any], affine: Affine, grid: Affine, shape: tuple[int, ...]
) -> NDArray[Any]:
    """Turn a volume (x, y, z, ...) to lie on a grid that must have the same voxels."""
    volume, affine = _turn(volume, affine, _orientation(grid))
    remedy = "Resample it onto its image."
    if volume.shape[:3] != shape:
        raise InputError(f"it has {volume.shape[:3]} voxels and its image has {shape}. {remedy}")
    corners = np.array([(*corner, 1) for corner in product(*((0, n - 1) for n in shape))]).T
    apart = np.abs(np.linalg.solve(grid, affine @ corners) - corners).max()
    if apart > 0.25:
        raise InputError(f"it lies up to {apart:.1f} voxels away from its image. {remedy}")
    return volume


def _orientation(affine: Affine) -> NDArray[np.float64]:
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise InputError("its header gives no usable voxel size or direction. Repair the header.")
    return orientations.io_orientation(affine)


def _turn(
    volume: NDArray[Any], affine: Affine, wanted: NDArray[np.float64]
) -> tuple[NDArray[Any], Affine]:
    turn = orientations.ornt_transform(_orientation(affine), wanted)
    turned_affine = affine @ orientations.inv_ornt_aff(turn, volume.shape[:3])
    return orientations.apply_orientation(volume, turn), turned_affine
