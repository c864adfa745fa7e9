"""A protocol's images as whole volumes, with the geometry and the intensities of their scan."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scantrial.data.geometry import Affine
from scantrial.data.scan import Scan
from scantrial.external.volume import Volume
from scantrial.physics.fourier import fourier_resample
from scantrial.physics.noise import tissue_level
from scantrial.protocol.compatibility import locate_images
from scantrial.protocol.protocol import Protocol
from scantrial.simulation.grids import to_scan_grid
from scantrial.simulation.image_formation import NOMINAL_VOXEL_MM


def affine_or_nominal(scan: Scan) -> Affine:
    """Return a scan's affine. Without one, it is taken for axial, with the nominal voxel size."""
    if scan.affine is not None:
        return scan.affine
    return np.diag([-1, -1, 1, 1])[[1, 0, 2, 3]] * [*NOMINAL_VOXEL_MM, 1]


def to_scan_images(images: Tensor, protocol: Protocol, scan: Scan) -> NDArray[np.float32]:
    """Return magnitudes (slices, contrasts, frames, *matrix) on a scan's grid, and in its units."""
    on_grid = to_scan_grid(images, protocol, scan).numpy()
    if not protocol.scanner.simulates_low_field:
        return on_grid
    # Another scanner has units of its own, so its tissue is given the level that the scan's has.
    contrasts, frames = locate_images(protocol, scan)
    originals = scan.image()[:, contrasts, frames[0]]
    gains = [
        tissue_level(originals[:, index]) / (tissue_level(on_grid[:, index, 0]) or 1)
        for index in range(len(contrasts))
    ]
    return on_grid * np.reshape(gains, (-1, 1, 1, 1)).astype(np.float32)


def to_volumes(images: NDArray[np.float32], scan: Scan) -> list[Volume]:
    """Return a volume for each frame of a scan's (slices, contrasts, frames, rows, columns)."""
    affine = affine_or_nominal(scan)
    return [Volume.of(frame, affine, scan.file_affine) for frame in np.moveaxis(images, 2, 0)]


def to_protocol_images(
    frames: Sequence[NDArray[np.float32]], protocol: Protocol, scan: Scan
) -> Tensor:
    """Return (slices, contrasts, frames, *matrix), and so undo `to_scan_grid`.

    Args:
        frames: each (slices, contrasts, rows, columns), on the grid of the scan's image.
    """
    images = torch.from_numpy(np.stack(frames, axis=2))
    with_oversampling = images.new_zeros(*images.shape[:3], *scan.matrix)
    scan.cropped(with_oversampling).copy_(images)
    return fourier_resample(with_oversampling, protocol.matrix).abs()
