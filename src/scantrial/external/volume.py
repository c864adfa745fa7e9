"""A whole image as other programs expect it: in its file's voxel order, with a true affine."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import nibabel
import numpy as np
from numpy.typing import NDArray

from scantrial.base.files import write_atomically
from scantrial.data.geometry import Affine, reorient_like

Voxels = NDArray[np.float32]  # (channels, x, y, z)


@dataclass(frozen=True)
class Grid:
    """Where a volume's voxels lie.

    Attributes:
        shape: the voxels along x, y and z.
        affine: (4, 4) from (x, y, z) to RAS in mm.
        scan_affine: (4, 4) from the scan's (row, column, slice) to RAS in mm.
    """

    shape: tuple[int, ...]
    affine: Affine
    scan_affine: Affine

    @property
    def scan_axes(self) -> list[int]:
        """Which of x, y and z the scan's rows, columns and slices run along."""
        to_volume = np.linalg.solve(self.affine[:3, :3], self.scan_affine[:3, :3])
        return np.abs(to_volume).argmax(axis=0).tolist()

    @property
    def scan_shape(self) -> tuple[int, ...]:
        """The scan's rows, columns and slices."""
        return tuple(self.shape[axis] for axis in self.scan_axes)

    @property
    def scan_voxel_mm(self) -> NDArray[np.float64]:
        """(3,) the spacing of the scan's rows, columns and slices."""
        return np.linalg.norm(self.scan_affine[:3, :3], axis=0)

    def to_scan_order(self, voxels: Voxels) -> NDArray[np.float32]:
        """Return (slices, channels, rows, columns) from (channels, x, y, z)."""
        channels_last = np.moveaxis(voxels, 0, -1)
        aligned, _ = reorient_like(channels_last, self.affine, self.scan_affine)
        return np.ascontiguousarray(aligned.transpose(2, 3, 0, 1))


@dataclass(frozen=True)
class Volume:
    """Magnitudes (contrasts, x, y, z) in the scan's own units, and their grid."""

    voxels: Voxels
    grid: Grid

    @classmethod
    def of(cls, images: NDArray[Any], affine: Affine, file_affine: Affine | None) -> Self:
        """Wrap a scan's images.

        Args:
            images: (slices, contrasts, rows, columns).
            affine: (4, 4) from (row, column, slice) to RAS in mm.
            file_affine: that of the scan's NIfTI file, if it has one. Programs that ignore the
                affine were trained on files in that voxel order, so the volume takes it.
        """
        order = affine if file_affine is None else file_affine
        voxels, ordered_affine = reorient_like(images.transpose(2, 3, 0, 1), affine, order)
        grid = Grid(voxels.shape[:3], ordered_affine, affine)
        return cls(np.ascontiguousarray(np.moveaxis(voxels, -1, 0)), grid)

    def in_scan_order(self) -> NDArray[np.float32]:
        """Return (slices, contrasts, rows, columns)."""
        return self.grid.to_scan_order(self.voxels)

    def write(self, folder: Path, name: str) -> list[Path]:
        """Write each contrast as nnU-Net names them, NAME_0000.nii.gz and so on."""
        paths = [folder / f"{name}_{number:04d}.nii.gz" for number in range(len(self.voxels))]
        for path, voxels in zip(paths, self.voxels, strict=True):
            write_voxels(path, voxels, self.grid.affine)
        return paths


def write_voxels(path: Path, voxels: NDArray[Any], affine: Affine) -> None:
    """Write (x, y, z) or (x, y, z, frames) as NIfTI, with the affine in both of its places."""
    image = nibabel.Nifti1Image(voxels, affine)
    image.set_sform(affine, "scanner")
    image.set_qform(affine, "scanner")
    image.header.set_xyzt_units("mm")
    with write_atomically(path) as scratch:
        nibabel.save(image, scratch)
