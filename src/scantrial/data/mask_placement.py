"""Bringing a mask onto its scan's grid, or refusing it if its place is in doubt."""

import numpy as np
import scipy  # which loads each of its parts on first use
from nibabel.affines import apply_affine
from numpy.typing import NDArray

from scantrial.base.errors import InputError
from scantrial.data.geometry import (
    Affine,
    Grid,
    lie_on_one_grid,
    measure_offset_voxels,
    reorient_like,
    resample,
)
from scantrial.data.masks import to_labels
from scantrial.data.scan import Scan
from scantrial.data.targets import Segmentation
from scantrial.data.volume import Volume, nominal_affine, provenance_of

_MIN_INSIDE = 0.5  # the fraction of a mask's foreground that must lie within its scan
_REMEDY = "Save it with its image's geometry, or resample it onto that image."


def grid_of(scan: Scan) -> Grid:
    """Return the grid (rows, columns, slices) of a scan's image, as a mask's editor saw it."""
    shape = (*scan.image_shape, scan.slices)
    if scan.affine is not None and (scan.oriented or scan.file_affine is not None):
        return Grid(scan.affine, shape)
    return Grid(nominal_affine(shape, scan.voxel_mm or (1, 1, 1)), shape)  # of what `recon` wrote


def place_mask(mask: Volume, scan: Scan) -> Segmentation:
    """Return a mask as a label map (slices, frames, rows, columns) on the scan's grid."""
    grid, affine = grid_of(scan), mask.affine
    is_scan_oriented = scan.affine is not None and scan.oriented
    if not lie_on_one_grid(mask.grid, grid) and not (is_scan_oriented and _has_geometry(mask)):
        # Whoever invented or dropped a geometry has left the voxels in the order of the image's
        # file. A DICOM series has no one order.
        stored = grid.affine if scan.file_affine is None else scan.file_affine
        has_order = scan.file_affine is not None or not is_scan_oriented
        if not (has_order and lie_on_one_grid(Grid(stored, mask.grid.shape), grid)):
            raise InputError(
                f"it has {mask.grid.shape} voxels and its image has {grid.shape}, and their "
                f"headers do not say how they overlap. {_REMEDY}"
            )
        affine = stored
    voxels, affine = reorient_like(mask.voxels[:, :, :, 0], affine, grid.affine)
    labels = to_labels(voxels)
    if labels.shape[3] not in (1, scan.frames):
        raise InputError(
            f"it has {labels.shape[3]} frames and its image {scan.frames}. Match them."
        )
    if not lie_on_one_grid(Grid(affine, labels.shape[:3]), grid):
        _refuse_doubtful_geometry(mask, scan, grid)
        frames = np.moveaxis(labels, 3, 0)
        labels = np.stack([_resample_labels(frame, affine, grid) for frame in frames], axis=3)
    labels = labels.transpose(2, 3, 0, 1)
    if labels.shape[1] > 1 and labels.any():
        labels[:, ~labels.any(axis=(0, 2, 3))] = -1  # a cine is segmented on some frames only
    return np.ascontiguousarray(labels)


def _refuse_doubtful_geometry(mask: Volume, scan: Scan, grid: Grid) -> None:
    """Refuse a mask off its image's grid, if a lost or wrong header is the likelier cause."""
    is_drawn_on_a_contrast = any(
        lie_on_one_grid(mask.grid, other) for other in provenance_of(scan).grids
    )
    if mask.format == "dicom" or is_drawn_on_a_contrast:
        return
    offset_voxels = measure_offset_voxels(mask.grid, grid)
    if np.isfinite(offset_voxels):
        raise InputError(f"it lies up to {offset_voxels:.1f} voxels away from its image. {_REMEDY}")
    if sorted(mask.grid.shape) == sorted(grid.shape):
        raise InputError(f"it has its image's size, with the axes in another order. {_REMEDY}")


def _has_geometry(mask: Volume) -> bool:
    """Return whether a mask says where it lies, and has not just its writer's default affine."""
    is_default = np.allclose(np.abs(mask.affine), np.eye(4)) and mask.format != "dicom"
    return mask.oriented and not is_default


def _resample_labels(labels: NDArray[np.int16], affine: Affine, grid: Grid) -> NDArray[np.int16]:
    """Take each voxel's nearest label, and keep a lesion that would fall between the voxels."""
    is_foreground = labels > 0
    indices = apply_affine(np.linalg.solve(grid.affine, affine), np.argwhere(is_foreground))
    nearest = np.rint(indices).astype(int)
    is_inside = ((nearest >= 0) & (nearest < grid.shape)).all(axis=1)
    if is_inside.sum() < _MIN_INSIDE * len(is_inside):
        raise InputError("most of what it marks lies outside its image. Is it another scan's mask?")
    resampled = resample(labels, affine, grid)
    lesions, _ = scipy.ndimage.label(is_foreground, np.ones((3, 3, 3)))
    surviving = np.unique(resample(lesions, affine, grid))
    is_lost = is_inside & ~np.isin(lesions[is_foreground], surviving)
    resampled[*nearest[is_lost].T] = labels[is_foreground][is_lost]
    return resampled
