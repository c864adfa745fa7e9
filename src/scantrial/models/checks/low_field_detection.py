"""Telling a real low-field scan from one that a model's scanner has yet to be simulated on."""

import numpy as np
import torch
from numpy.typing import NDArray

from scantrial.data.formats.sequence_settings import HeaderSettings
from scantrial.data.scan import Scan
from scantrial.models.checks.training_scans import TrainingScans
from scantrial.physics.fourier import fourier_resample
from scantrial.physics.noise import Images, noise_sd, tissue_level
from scantrial.protocol.compatibility import locate_images
from scantrial.protocol.protocol import Protocol
from scantrial.protocol.scanner import Scanner

LOW_FIELD_T = 1.0
_SAME_SIZE_RATIO = 1.1
_CLINICAL_PIXEL_MM = 1.1  # high-field scans seldom have coarser pixels


def middle_slices(scan: Scan) -> list[int]:
    """Return up to five slices from the middle half of the stack."""
    return np.unique(np.linspace(0.25, 0.75, 5) * scan.slices // 1).astype(int).tolist()


def measure_noise(images: Images, matrix: tuple[int, int]) -> NDArray[np.float64]:
    """Return (2,) the noise in tissue and the level of air, both relative to the tissue's signal.

    Args:
        images: (slices, rows, columns) magnitudes.
        matrix: the model's. Noise is measured there, because interpolation would hide it.
    """
    coarse = fourier_resample(torch.from_numpy(images), matrix).abs().numpy()
    return np.array([noise_sd(coarse), np.percentile(coarse, 15)]) / (tissue_level(coarse) or 1)


def source_noise(scan: Scan, protocol: Protocol) -> NDArray[np.float64]:
    """Return `measure_noise` of the contrast and frame that the model reads of a full scan."""
    contrasts, frames = locate_images(protocol, scan)
    images = scan.image(middle_slices(scan))[:, contrasts[0], frames[0]]
    return measure_noise(images, protocol.matrix)


def noise_limits(
    sources: NDArray[np.float64], simulated: NDArray[np.float64]
) -> list[float | None]:
    """Return the levels that part (scans, 2) `measure_noise` before and after the simulation."""
    noisiest, typical = sources.max(axis=0), np.median(simulated, axis=0)
    return [
        (before + after) / 2 if after > 1.3 * before else None
        for before, after in zip(noisiest.tolist(), typical.tolist(), strict=True)
    ]


def is_low_field(
    scan: Scan, protocol: Protocol, training: TrainingScans | None, header: HeaderSettings
) -> bool:
    """Return whether a full scan already comes from a scanner like the one that is simulated.

    The header's field decides, if it states one. Otherwise the scan must have the scanner's
    coarse voxels, or be noisier than any of the source scans.
    """
    scanner = protocol.scanner
    if not scanner.simulates_low_field:  # it then adds only the noise that a scan lacks
        return False
    if fields_t := header.get("field_t"):
        return fields_t[0] < min(LOW_FIELD_T, 2 * (scanner.field_t or LOW_FIELD_T))
    if (scanner.field_t or 0) >= LOW_FIELD_T:
        return False
    if _has_coarse_voxels(scan, scanner, training):
        return True
    if training is None or not any(training.low_field_noise):
        return False
    levels = zip(source_noise(scan, protocol), training.low_field_noise, strict=True)
    return any(limit is not None and level > limit for level, limit in levels)


def _has_coarse_voxels(scan: Scan, scanner: Scanner, training: TrainingScans | None) -> bool:
    """Return whether its pixels are as coarse as the scanner's, and no source scan's were."""
    if scan.voxel_mm is None or scanner.voxel_mm is None:
        return False
    pixel_mm, ratios = max(scan.voxel_mm[:2]), np.divide(scan.voxel_mm, scanner.voxel_mm)
    if training and (source_pixel_mm := training.geometry.max_pixel_mm):
        is_as_coarse = ratios[:2].min() > 1 / _SAME_SIZE_RATIO
        return bool(is_as_coarse and pixel_mm > _SAME_SIZE_RATIO * source_pixel_mm)
    # With no record of the source scans, only the scanner's very voxels tell.
    is_same = np.abs(np.log(ratios)).max() < np.log(_SAME_SIZE_RATIO)
    return bool(is_same and pixel_mm > _CLINICAL_PIXEL_MM)
