"""Where the image of raw data lies in the patient, and the size of its voxels."""

from collections.abc import Sequence

import numpy as np

from scantrial.data.formats.encoding import EncodingSpace
from scantrial.data.formats.readouts import Ints, Readouts, sort_slices
from scantrial.data.geometry import Affine, centred_affine


def compute_affine(
    readouts: Readouts,
    encoding: EncodingSpace,
    slices: Ints,
    padded: Sequence[int],
    image_shape: Sequence[int],
) -> tuple[Affine | None, bool]:
    """Return the image's affine, and whether it is oriented or only gives voxel sizes.

    Args:
        slices: (readouts,) each one's slice or slab, in the image's order.
        padded, image_shape: rows, columns and partitions, before and after the image is cropped.
    """
    voxel_mm = np.divide(encoding.encoded_mm, padded)
    if not (voxel_mm[:2] > 0).all():
        return None, False
    first_readouts = np.unique(slices, return_index=True)[1]
    is_3d = padded[2] > 1
    if not is_3d:
        voxel_mm[2] = encoding.slice_thickness_mm(len(first_readouts))
    voxel_mm[2] = voxel_mm[2] or 1
    centres = readouts.position[first_readouts]
    gaps_mm = np.linalg.norm(np.diff(centres, axis=0), axis=1)
    if encoding.is_in_metres and (gaps_mm < 0.01 * voxel_mm[2]).all() and np.abs(centres).max() < 1:
        centres, gaps_mm = 1000 * centres, 1000 * gaps_mm

    steps = readouts.directions[0] * voxel_mm[:, None]
    if encoding.mirrored:  # Every axis that a Fourier transform resolves is mirrored.
        steps[: 3 if is_3d else 2] *= -1
    is_stack = sort_slices(slices, readouts.position, readouts.directions)[1] is not None
    if len(centres) > 1:
        if not is_3d:
            steps[2] = (centres[-1] - centres[0]) / (len(centres) - 1)
        errors_mm = np.diff(centres, axis=0) - image_shape[2] * steps[2]
        is_stack &= bool(np.abs(errors_mm).max() <= 0.05 * voxel_mm[2])
        if not is_3d and gaps_mm.min() > 0.01 * voxel_mm[2]:
            is_parallel = np.ptp(readouts.directions[first_readouts], axis=0).max() <= 1e-3
            voxel_mm[2] = np.median(gaps_mm) if is_parallel else voxel_mm[2]
    if not is_stack:
        return np.diag([*voxel_mm, 1]), False
    middle = [
        length // 2 - (length - cropped) // 2
        for length, cropped in zip(padded, image_shape, strict=True)
    ]
    return centred_affine(steps, centres[0], middle), True
