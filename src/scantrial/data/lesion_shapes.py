"""Real lesions' shapes, cut out of masks, for virtual patients to carry."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from scantrial.base.errors import InputError
from scantrial.data.formats import nifti, reading


class LesionShape(NamedTuple):
    """One connected lesion's binary mask (slices, rows, columns), with a margin of one voxel."""

    mask: NDArray[np.float32]
    spacing_mm: tuple[float, ...]


def list_nifti_files(folder: Path) -> list[Path]:
    return sorted(
        path for path in folder.rglob("*") if path.name.lower().endswith((".nii", ".nii.gz"))
    )


def read_shapes(folder: Path, diameter_mm: tuple[float, float]) -> list[LesionShape]:
    """Read a folder's binary masks, and return the lesions as large as spheres of this size."""
    shapes = []
    for path in list_nifti_files(folder):
        with reading(path):
            volume, affine, _ = nifti.read_volume(path)
        volume = volume[..., 0].transpose(2, 0, 1)
        if ((volume != 0) & (volume != volume.max())).any():
            continue  # an image beside the masks
        spacing_mm = tuple(np.linalg.norm(affine[:3, [2, 0, 1]], axis=0).tolist())
        components, _ = ndimage.label(volume > 0, np.ones((3, 3, 3)))
        for number, box in enumerate(ndimage.find_objects(components), start=1):
            mask = components[box] == number
            diameter = (6 / np.pi * mask.sum() * np.prod(spacing_mm)) ** (1 / 3)
            if diameter_mm[0] <= diameter <= diameter_mm[1]:
                shapes.append(LesionShape(np.pad(mask, 1).astype(np.float32), spacing_mm))
    if not shapes:
        raise InputError(
            f"{folder} has no binary NIfTI mask with a lesion of {diameter_mm[0]:g} to "
            f"{diameter_mm[1]:g} mm. Give another folder, or widen the range."
        )
    return shapes
