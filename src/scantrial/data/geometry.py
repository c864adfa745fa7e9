"""Bringing volumes of any orientation into one standard view.

An affine maps (row, column, slice) to RAS coordinates in mm. Slices keep their source's order, and
each is oriented as radiologists view it, so that the way a file was saved changes nothing.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from nibabel import orientations
from numpy.typing import NDArray

from scantrial.base.errors import InputError

Affine = NDArray[np.float64]
RAS_TO_LPS = np.diag([-1.0, -1, 1, 1])  # and back, as it is its own inverse
# The directions in which the row and column indices grow, in sagittal, coronal and axial slices.
_VIEWS = (("I", "P"), ("I", "L"), ("P", "L"))


def centred_affine(
    steps_lps: NDArray[np.float64], position_lps: NDArray[np.float64], index: Sequence[int]
) -> Affine:
    """Return the (4, 4) RAS affine of a grid that is given in LPS, as scanners and DICOM give it.

    Args:
        steps_lps: (3, 3) the step in mm from one row, column and slice to the next.
        position_lps: (3,) the position in mm of the voxel at `index`.
    """
    affine = np.eye(4)
    affine[:3, :3] = steps_lps.T
    affine[:3, 3] = position_lps - steps_lps.T @ index
    return RAS_TO_LPS @ affine


def to_radiological_view(
    volume: NDArray[Any], affine: Affine, slice_axis: int
) -> tuple[NDArray[Any], Affine]:
    """Reorient a volume (x, y, z, ...) and its affine to (rows, columns, slices, ...)."""
    normal = int(_read_orientation(affine)[slice_axis, 0])
    codes = (*_VIEWS[normal], orientations.aff2axcodes(affine)[slice_axis])
    return _reorient(volume, affine, orientations.axcodes2ornt(codes))


def to_file_orientation(
    volume: NDArray[Any], affine: Affine, file_affine: Affine
) -> tuple[NDArray[Any], Affine]:
    """Reorient a volume (rows, columns, slices, ...) and its affine to a file's axis order."""
    return _reorient(volume, affine, _read_orientation(file_affine))


def align_to_grid(
    volume: NDArray[Any], affine: Affine, grid: Affine, shape: tuple[int, ...]
) -> NDArray[Any]:
    """Reorient a volume (x, y, z, ...) onto a grid, or refuse it if their voxels do not coincide.

    Args:
        grid: the affine of the image that the volume belongs to.
        shape: that image's rows, columns and slices.
    """
    volume, affine = _reorient(volume, affine, _read_orientation(grid))
    remedy = "Resample it onto its image."
    if volume.shape[:3] != shape:
        raise InputError(f"it has {volume.shape[:3]} voxels and its image has {shape}. {remedy}")
    ends = [(0, length - 1) for length in shape]
    corners = np.array([(*corner, 1) for corner in product(*ends)]).T
    offset_voxels = np.abs(np.linalg.solve(grid, affine @ corners) - corners).max()
    if offset_voxels > 0.25:
        raise InputError(f"it lies up to {offset_voxels:.1f} voxels away from its image. {remedy}")
    return volume


def _read_orientation(affine: Affine) -> NDArray[np.float64]:
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise InputError("its header gives no usable voxel size or direction. Repair the header.")
    return orientations.io_orientation(affine)


def _reorient(
    volume: NDArray[Any], affine: Affine, orientation: NDArray[np.float64]
) -> tuple[NDArray[Any], Affine]:
    transform = orientations.ornt_transform(_read_orientation(affine), orientation)
    new_affine = affine @ orientations.inv_ornt_aff(transform, volume.shape[:3])
    return orientations.apply_orientation(volume, transform), new_affine
