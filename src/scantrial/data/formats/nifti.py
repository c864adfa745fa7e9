"""NIfTI images and masks, in any orientation. A fourth axis is frames."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from numpy.typing import NDArray

from scantrial.base.errors import InputError
from scantrial.data.formats import provenance
from scantrial.data.formats.options import ReadOptions
from scantrial.data.geometry import Affine, align_to_grid, to_radiological_view
from scantrial.data.masks import to_labels
from scantrial.data.scan import Scan, check_size
from scantrial.data.targets import Segmentation

COMMENT = 6  # the code of a header extension that holds text
_MAX_GZIP_RATIO = 1100  # no file unzips to more than this many times its size
_MM_PER_UNIT = {"meter": 1000.0, "micron": 0.001}


def read(path: Path, options: ReadOptions) -> Scan:
    """Simulate k-space from a NIfTI image."""
    volume, affine, resliced = read_volume(path)
    scan = Scan.from_image(volume.transpose(2, 3, 0, 1)[:, None], affine)
    file_affine = affine_of(path, as_stated=True)
    return replace(
        scan, format="nifti", resliced=resliced, file_affine=file_affine, origins=read_origins(path)
    )


def read_origins(path: Path) -> tuple[str, ...]:
    """Return the identities of the scans that `simulate` made this file from, if it did."""
    header: Any = nibabel.load(path).header
    comments = (extension for extension in header.extensions if extension.get_code() == COMMENT)
    return tuple(
        origin for comment in comments for origin in provenance.from_record(comment.get_content())
    )


def read_volume(path: Path) -> tuple[NDArray[Any], Affine, bool]:
    """Return the image (rows, columns, slices, frames), its affine and whether it was resliced."""
    volume, affine = load(path)
    slice_axis = _find_slice_axis(volume.shape[:3], affine)
    axial = int(np.abs(affine[2, :3]).argmax())
    volume, affine = to_radiological_view(
        volume, affine, axial if slice_axis is None else slice_axis
    )
    if min(volume.shape[:2]) < 4:
        raise InputError(f"its slices are only {volume.shape[:2]} pixels. Is it an image?")
    return volume, affine, slice_axis is None and axial != 2


def read_segmentation(path: Path, scan: Scan, affine: Affine | None = None) -> Segmentation:
    """Read a label map (slices, frames, rows, columns) onto the grid of the scan's image.

    Args:
        affine: an affine to use in place of the file's.
    """
    volume, file_affine = load(path)
    if affine is None:
        affine = file_affine
    shape = (*scan.image_shape, scan.slices)
    if scan.affine is not None and scan.oriented:
        volume = align_to_grid(volume, affine, scan.affine, shape)
    else:
        # It was drawn on what `recon` wrote. An editor may have reoriented it from the grid that
        # such a file implies; one that invented a geometry has left the voxels as they were.
        implied = nibabel.volumeutils.shape_zoom_affine(shape, scan.voxel_mm or (1, 1, 1))
        try:
            volume = align_to_grid(volume, affine, implied, shape)
        except InputError:
            volume = align_to_grid(volume, implied, implied, shape)
    labels = to_labels(volume).transpose(2, 3, 0, 1)
    frames = scan.kspace.shape[2]
    if labels.shape[1] not in (1, frames):
        raise InputError(f"it has {labels.shape[1]} frames and its image {frames}. Match them.")
    if labels.shape[1] > 1 and labels.any():
        labels[:, ~labels.any(axis=(0, 2, 3))] = -1  # a cine is segmented on some frames only
    return np.ascontiguousarray(labels)


def load(path: Path) -> tuple[NDArray[Any], Affine]:
    """Return the volume as stored, (x, y, z, frames), and its affine in mm."""
    image = nibabel.load(path)
    if not isinstance(image, nibabel.Nifti1Pair):
        raise InputError("it is not NIfTI. Convert it.")
    check_size(image.shape)
    if len(image.shape) < 2 or sum(length > 1 for length in image.shape[3:]) > 1:
        raise InputError(f"its shape is {image.shape}. Save it with two to four axes.")
    if image.get_data_dtype().names:
        raise InputError("it is a colour picture. Save the grey image.")
    if (
        math.prod(image.shape) * image.get_data_dtype().itemsize
        > _MAX_GZIP_RATIO * path.stat().st_size
    ):
        raise InputError("it is cut short: its header promises far more data. Copy it again.")
    spatial_shape = (*image.shape, 1)[:3]
    volume = np.asarray(image.dataobj).reshape(*spatial_shape, -1)
    if volume.dtype.kind == "f":
        volume = np.where(np.isnan(volume), 0, volume)  # NaN is how some tools write background
    return volume, affine_of(path)


def affine_of(path: Path, as_stated: bool = False) -> Affine:
    """Return a file's affine in mm. Unless `as_stated`, one with unit steps gets the voxel size."""
    header: Any = nibabel.load(path).header
    affine = np.array(header.get_best_affine(), dtype=float)
    voxel = np.array((*header.get_zooms(), 1)[:3], dtype=float)
    lacks_voxel_size = np.allclose(np.linalg.norm(affine[:3, :3], axis=0), 1) and (voxel > 0).all()
    if lacks_voxel_size and not as_stated:
        affine[:3, :3] *= voxel  # ACDC's affines give directions only
    affine[:3] *= _MM_PER_UNIT.get(header.get_xyzt_units()[0], 1)
    return affine


def _find_slice_axis(shape: tuple[int, ...], affine: Affine) -> int | None:
    """Return the axis that is the coarsest or much the shortest, if there is one."""
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    if min(shape) > 1 and spacing.max() > 1.15 * np.median(spacing):
        return int(spacing.argmax())
    return int(np.argmin(shape)) if 2 * min(shape) < np.median(shape) else None
