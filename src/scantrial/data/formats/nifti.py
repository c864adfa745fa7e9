"""NIfTI images and outlines, in any orientation. A fourth axis is frames."""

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
from scantrial.data.geometry import Affine, as_viewed, onto_grid
from scantrial.data.masks import to_labels
from scantrial.data.scan import Scan, check_size
from scantrial.data.targets import Segmentation

COMMENT = 6  # the code of a header extension that holds text
_BEST_GZIP = 1100  # no file unzips to more times its size
_MM = {"meter": 1000.0, "micron": 0.001}


def read(path: Path, options: ReadOptions) -> Scan:
    """Simulate k-space from a NIfTI image."""
    volume, affine, resliced = read_volume(path)
    scan = Scan.from_image(volume.transpose(2, 3, 0, 1)[:, None], affine)
    stated = affine_of(path, as_stated=True)
    return replace(
        scan, format="nifti", resliced=resliced, file_affine=stated, origins=read_origins(path)
    )


def read_origins(path: Path) -> tuple[str, ...]:
    """Return the identities of the scans that `simulate` made this file from, if it did."""
    header: Any = nibabel.load(path).header
    comments = (extension for extension in header.extensions if extension.get_code() == COMMENT)
    return tuple(
        origin for comment in comments for origin in provenance.from_record(comment.get_content())
    )


def read_volume(path: Path) -> tuple[NDArray[Any], Affine, bool]:
    """The image as (rows, columns, slices, frames), its affine, and whether it was resliced."""
    volume, affine = load(path)
    own_axis = _slice_axis(volume.shape[:3], affine)
    axial = int(np.abs(affine[2, :3]).argmax())
    volume, affine = as_viewed(volume, affine, axial if own_axis is None else own_axis)
    if min(volume.shape[:2]) < 4:
        raise InputError(f"its slices are only {volume.shape[:2]} pixels. Is it an image?")
    return volume, affine, own_axis is None and axial != 2


def read_segmentation(path: Path, scan: Scan, affine: Affine | None = None) -> Segmentation:
    """Outlines on the grid of the scan's image. `affine` overrides the file's own."""
    volume, own_affine = load(path)
    affine, shape = own_affine if affine is None else affine, (*scan.image_shape, scan.slices)
    if scan.affine is not None and scan.oriented:
        volume = onto_grid(volume, affine, scan.affine, shape)
    else:
        # It was drawn on what `recon` wrote. An editor may have turned it from the grid that such
        # a file implies; one that made up its own geometry has left the voxels as they were.
        implied = nibabel.volumeutils.shape_zoom_affine(shape, scan.voxel_mm or (1, 1, 1))
        try:
            volume = onto_grid(volume, affine, implied, shape)
        except InputError:
            volume = onto_grid(volume, implied, implied, shape)
    outlines = to_labels(volume).transpose(2, 3, 0, 1)
    frames = scan.kspace.shape[2]
    if outlines.shape[1] not in (1, frames):
        raise InputError(f"it has {outlines.shape[1]} frames and its image {frames}. Match them.")
    if outlines.shape[1] > 1 and outlines.any():
        outlines[:, ~outlines.any(axis=(0, 2, 3))] = -1  # a cine is outlined on some frames only
    return np.ascontiguousarray(outlines)


def load(path: Path) -> tuple[NDArray[Any], Affine]:
    """The volume (x, y, z, frames), and its affine in mm."""
    image = nibabel.load(path)
    if not isinstance(image, nibabel.Nifti1Pair):
        raise InputError("it is not NIfTI. Convert it.")
    check_size(image.shape)
    if len(image.shape) < 2 or sum(length > 1 for length in image.shape[3:]) > 1:
        raise InputError(f"its shape is {image.shape}. Save it with two to four axes.")
    if image.get_data_dtype().names:
        raise InputError("it is a colour picture. Save the grey image.")
    if math.prod(image.shape) * image.get_data_dtype().itemsize > _BEST_GZIP * path.stat().st_size:
        raise InputError("it is cut short: its header promises far more data. Copy it again.")
    volume = np.asarray(image.dataobj).reshape(*(*image.shape, 1)[:3], -1)
    if volume.dtype.kind == "f":
        volume = np.where(np.isnan(volume), 0, volume)  # NaN is how some tools write background
    return volume, affine_of(path)


def affine_of(path: Path, as_stated: bool = False) -> Affine:
    """A file's affine in mm. Unless `as_stated`, one that lacks the voxels' size gets it."""
    header: Any = nibabel.load(path).header
    affine = np.array(header.get_best_affine(), dtype=float)
    voxel = np.array((*header.get_zooms(), 1)[:3], dtype=float)
    unsized = np.allclose(np.linalg.norm(affine[:3, :3], axis=0), 1) and (voxel > 0).all()
    if unsized and not as_stated:
        affine[:3, :3] *= voxel  # ACDC's affines give directions only
    affine[:3] *= _MM.get(header.get_xyzt_units()[0], 1)
    return affine


def _slice_axis(shape: tuple[int, ...], affine: Affine) -> int | None:
    """The axis that is the coarsest or much the shortest, if there is one."""
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    if min(shape) > 1 and spacing.max() > 1.15 * np.median(spacing):
        return int(spacing.argmax())
    return int(np.argmin(shape)) if 2 * min(shape) < np.median(shape) else None
