"""Writing images for other programs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from numpy.typing import NDArray

from scantrial.base.files import write_atomically
from scantrial.data.formats import provenance
from scantrial.data.formats.nifti import COMMENT
from scantrial.data.geometry import Affine, reorient_like
from scantrial.data.scan import Scan
from scantrial.data.targets import Segmentation


def write_npy(path: Path, array: NDArray[Any], origins: Sequence[str] = ()) -> None:
    """Write an array without its axes of length one.

    A simulated scan's `origins` follow as a second array, which `numpy.load` passes over.
    """
    with write_atomically(path) as scratch, scratch.open("wb") as file:
        np.save(file, array.squeeze())
        if origins:
            np.save(file, np.array(provenance.to_record(origins)))


def write_nifti(path: Path, image: NDArray[Any], scan: Scan) -> None:
    """Write (slices, contrasts, frames, rows, columns) with the scan's geometry.

    The fourth axis runs through each contrast's frames. If the scan does not say where it lies in
    the patient, neither does the file: it has voxel sizes, and orientation codes of 0.
    """
    volume = image.transpose(3, 4, 0, 1, 2).reshape(*image.shape[3:], len(image), -1)
    affine = scan.affine if scan.oriented else None
    _write_volume(path, volume, affine, scan.voxel_mm, readout_first=True, origins=scan.origins)


def write_segmentation(path: Path, segmentation: Segmentation, scan: Scan) -> None:
    """Write (slices, frames, rows, columns). For a NIfTI scan, voxels are in its file's order."""
    if scan.file_affine is None or scan.affine is None:
        write_nifti(path, segmentation[:, None], scan)
        return
    volume, affine = reorient_like(
        segmentation.transpose(2, 3, 0, 1), scan.affine, scan.file_affine
    )
    voxel_mm = tuple(np.linalg.norm(affine[:3, :3], axis=0))
    file_affine = scan.file_affine if scan.oriented else None
    _write_volume(path, volume, file_affine, voxel_mm, readout_first=False)


def _write_volume(
    path: Path,
    volume: NDArray[Any],
    affine: Affine | None,
    voxel_mm: tuple[float, ...] | None,
    readout_first: bool,
    origins: Sequence[str] = (),
) -> None:
    nifti = nibabel.Nifti1Image(volume[..., 0] if volume.shape[3] == 1 else volume, affine)
    if affine is not None:
        nifti.set_sform(affine, "scanner")
        nifti.set_qform(affine, "scanner")
    if voxel_mm:
        nifti.header.set_zooms((*voxel_mm, 1)[: nifti.ndim])
        nifti.header.set_xyzt_units("mm")
    if readout_first:
        nifti.header.set_dim_info(freq=0, phase=1, slice=2)
    if origins:
        record = nibabel.nifti1.Nifti1Extension(COMMENT, provenance.to_record(origins))
        nifti.header.extensions.append(record)
    with write_atomically(path) as scratch:
        nibabel.save(nifti, scratch)
