"""The field that air in the sinuses and ears makes within a head.

No scan of one contrast tells air from bone, so the cavities are generic: three spheres, placed by
the outline of the head. A sphere of radius a adds (chi / 3) (a / r)^3 (3 cos^2 theta - 1) at the
distance r from its centre and the angle theta from the main field.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from scantrial.data.scan import Scan
from scantrial.physics.noise import Images, foreground_level
from scantrial.simulation.image_formation import NOMINAL_VOXEL_MM

MAX_AIR_FIELD_PPM = 1.0  # Bone lies where the field would be stronger.
_AIR_PPM = 9.4  # the susceptibility of air, beside that of tissue
_GRID = 32
# Each cavity's radius, and its centre to the right, front and top of the head's widest part, in mm.
_CAVITIES = ((16, (0, 45, -42)), (11, (-52, -5, -48)), (11, (52, -5, -48)))
# The rows of a scan that does not say how it lies are taken to run back, and its slices up.
_USUAL_AXES = np.array([[0, -1, 0], [-1, 0, 0], [0, 0, 1]])


def air_field_ppm(scan: Scan, images: Images) -> NDArray[np.float32]:
    """Return (slices, 32, 32) the field over the scan's whole field of view.

    Args:
        images: (slices, rows, columns) its magnitudes, on any matrix.
    """
    coarse = functional.adaptive_avg_pool2d(torch.from_numpy(images), _GRID).numpy()
    is_head = coarse > foreground_level(coarse) / 2
    if not is_head.any():
        return np.zeros_like(coarse)
    axes = _USUAL_AXES * (scan.voxel_mm or NOMINAL_VOXEL_MM)
    if scan.affine is not None and scan.oriented:
        axes = scan.affine[:3, :3]
    slices, rows, columns = np.indices(coarse.shape)
    indices = [rows * scan.matrix[0] / _GRID, columns * scan.matrix[1] / _GRID, slices]
    position_mm = np.tensordot(axes, indices, 1)
    # The head's widest part is found as the centre of its largest cross-sections.
    weights = is_head * is_head.mean(axis=(1, 2), keepdims=True) ** 8
    widest_mm = np.average(position_mm.reshape(3, -1), axis=1, weights=weights.ravel())
    field = np.zeros_like(coarse)
    for radius_mm, centre_mm in _CAVITIES:
        offset_mm = position_mm - (widest_mm + centre_mm).reshape(3, 1, 1, 1)
        distance_mm = np.maximum(np.linalg.norm(offset_mm, axis=0), radius_mm)
        cosine = offset_mm[2] / distance_mm
        field += _AIR_PPM / 3 * (radius_mm / distance_mm) ** 3 * (3 * cosine**2 - 1)
    return field.clip(-MAX_AIR_FIELD_PPM, MAX_AIR_FIELD_PPM)
