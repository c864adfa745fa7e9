"""Bringing volumes of any orientation into one standard view.

An affine maps (row, column, slice) to RAS coordinates in mm. Slices keep their source's order, and
each is oriented as radiologists view it, so that the way a file was saved changes nothing.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import scipy  # which loads each of its parts on first use
from nibabel import orientations
from numpy.typing import NDArray

from scantrial.base.errors import InputError

Affine = NDArray[np.float64]
RAS_TO_LPS = np.diag([-1.0, -1, 1, 1])  # and back, as it is its own inverse
# The directions in which the row and column indices grow, in sagittal, coronal and axial slices.
_VIEWS = (("I", "P"), ("I", "L"), ("P", "L"))
_OPPOSITES = {"P": "A", "L": "R"}
_MAX_OFFSET_VOXELS = 0.25  # between two grids that count as one
# A voxel's longest side over its middle one: a cube's at most, and a thick slice's at least.
_CUBIC_RATIO, _THICK_RATIO = 1.15, 1.5


class Grid(NamedTuple):
    """Where a volume's voxels lie: its (4, 4) affine to RAS in mm, and its three lengths."""

    affine: Affine
    shape: tuple[int, ...]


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


def is_turned_view(codes: str) -> bool:
    """Return whether these axis codes are those of a radiological view, turned by a quarter."""
    return any((_OPPOSITES[columns], rows) == tuple(codes[:2]) for rows, columns in _VIEWS)


def reorient_like(
    volume: NDArray[Any], affine: Affine, other: Affine
) -> tuple[NDArray[Any], Affine]:
    """Swap and flip the axes of a volume (x, y, z, ...) and its affine to run as another's do."""
    return _reorient(volume, affine, _read_orientation(other))


def lie_on_one_grid(grid: Grid, other: Grid) -> bool:
    """Return whether two grids' voxels coincide, whatever the order and direction of their axes."""
    return measure_offset_voxels(grid, other) <= _MAX_OFFSET_VOXELS


def measure_offset_voxels(grid: Grid, other: Grid) -> float:
    """Return how far a grid's voxels lie from another's at most, or infinity if shapes differ."""
    blank, affine = reorient_like(np.broadcast_to(0, grid.shape), grid.affine, other.affine)
    if blank.shape != other.shape:
        return math.inf
    ends = [(0, length - 1) for length in other.shape]
    corners = np.array([(*corner, 1) for corner in product(*ends)]).T
    return float(np.abs(np.linalg.solve(other.affine, affine @ corners) - corners).max())


def resample(volume: NDArray[Any], affine: Affine, grid: Grid, order: int = 0) -> NDArray[Any]:
    """Return a volume (x, y, z) on another grid.

    Args:
        order: 0 takes the nearest voxel, and gives 0 outside the volume. 1 interpolates linearly,
            after smoothing away what the grid is too coarse for, and repeats the volume's edge.
    """
    to_volume = np.linalg.solve(affine, grid.affine)
    if order:
        # The variance of a box as wide as a new voxel, less that of the old voxel's.
        widths = np.linalg.norm(to_volume[:3, :3], axis=1)
        volume = scipy.ndimage.gaussian_filter(volume, np.sqrt((widths**2 - 1).clip(0) / 12))
    mode = "nearest" if order else "grid-constant"
    return scipy.ndimage.affine_transform(
        volume, to_volume, output_shape=grid.shape, order=order, mode=mode
    )


def find_slice_axis(grid: Grid, stated_axis: int | None, oriented: bool) -> tuple[int, bool]:
    """Return the axis along which a volume's slices lie, and whether anyone would slice it so.

    Thick pixels alone do not make a slice axis, as phase encoding is often coarse too: a stack also
    has fewer slices than lines. Cubic voxels are read in axial slices.

    Args:
        stated_axis: the header's, which holds unless the geometry plainly contradicts it. Programs
            that reorient a file may leave it as it was.
    """
    shape, spacing = np.array(grid.shape), np.linalg.norm(grid.affine[:3, :3], axis=0)
    coarsest, shortest = int(spacing.argmax()), int(shape.argmin())
    coarseness = spacing.max() / np.median(spacing) if shape.min() > 1 else 1
    is_thick_stack = coarseness >= _THICK_RATIO and shape[coarsest] == shape.min()
    if is_thick_stack:
        return coarsest, True
    is_short_stack = 2 * shape.min() < np.median(shape)
    if stated_axis is not None:
        return stated_axis, bool(is_short_stack and stated_axis == shortest)
    is_coarse = coarseness > _CUBIC_RATIO
    if is_coarse and coarsest == 2:
        return 2, True
    if is_short_stack:
        return shortest, True
    if is_coarse:
        return (coarsest if shape[coarsest] < shape[2] else 2), False
    return (int(np.abs(grid.affine[2, :3]).argmax()) if oriented else 2), False


def plane_of_normal(normal: NDArray[np.float64]) -> str:
    """Return "sagittal", "coronal" or "axial" for a slice's normal, in LPS or RAS."""
    return ("sagittal", "coronal", "axial")[int(np.abs(normal).argmax())]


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
