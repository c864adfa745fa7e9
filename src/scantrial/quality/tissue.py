"""Finds the tissue in magnitude images, and normalises them by its mean intensity.

The networks see nothing that is darker than `AIR_THRESHOLD` times that intensity. So neither the
intensity scale nor a background that was set to zero changes a score.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

AIR_THRESHOLD = 0.3  # of the tissue's intensity
BLOCK_SIZE = 4  # pixels a side, over which noise is averaged before tissue is told from air
_TISSUE_THRESHOLD = 0.5  # of the tissue's intensity
_MIN_AREA_FRACTION = 0.15  # of the volume's largest slice
_INTENSITY_ITERATIONS = 6


class NormalisedImages(NamedTuple):
    """The input of the quality networks.

    Attributes:
        images: (slices, rows, columns) max(magnitude / intensity - AIR_THRESHOLD, 0).
        tissue_mask: (slices, block rows, block columns) 1 for a block of tissue, or else 0.
        intensity: (slices,) the mean of each slice's tissue, in the units of the magnitudes.
    """

    images: Tensor
    tissue_mask: Tensor
    intensity: Tensor


def normalise(images: Tensor) -> NormalisedImages:
    """Divide each slice by its tissue's mean intensity, and remove the air. This is differentiable.

    Args:
        images: (slices, rows, columns) magnitudes on any scale.
    """
    peak = images.detach().amax(dim=(1, 2), keepdim=True).clamp_min(1e-30)
    images = images / peak  # Squares of the raw values may not fit in float32.
    rough_intensity = _tissue_intensity(_block_means(images.detach()))
    blocks = _block_means(images * (images > AIR_THRESHOLD * rough_intensity))
    intensity = _tissue_intensity(blocks)
    return NormalisedImages(
        images=(images / intensity - AIR_THRESHOLD).relu(),
        tissue_mask=(blocks > _TISSUE_THRESHOLD * intensity).float(),
        intensity=(intensity * peak).flatten(),
    )


def measure_tissue_area(volume: NormalisedImages) -> Tensor:
    """Count each slice's blocks of tissue.

    Args:
        volume: the slices of one volume.

    Returns:
        (slices,) the counts, with 0 for a slice that has too little anatomy to be judged.
    """
    blocks = (_block_means(volume.images) + AIR_THRESHOLD) * volume.tissue_mask
    blocks = blocks * volume.intensity[:, None, None]
    blocks = blocks / blocks.max().clamp_min(1e-30)
    # The threshold is the whole volume's, since by its own a slice of air is all tissue.
    threshold = _TISSUE_THRESHOLD * _tissue_intensity(blocks.flatten(0, 1)[None])
    areas = (blocks > threshold).sum(dim=(1, 2))
    return torch.where(areas > _MIN_AREA_FRACTION * areas.max(), areas, 0)


def _block_means(images: Tensor) -> Tensor:
    return functional.avg_pool2d(images, BLOCK_SIZE, ceil_mode=True)


def _tissue_intensity(blocks: Tensor) -> Tensor:
    """Return (slices, 1, 1) the mean of the blocks that are over half as bright as that mean."""
    weights = blocks.detach()
    for _ in range(_INTENSITY_ITERATIONS):
        total = weights.sum(dim=(1, 2), keepdim=True).clamp_min(1e-12)
        intensity = ((blocks * weights).sum(dim=(1, 2), keepdim=True) / total).clamp_min(1e-6)
        # The threshold is soft, or one block that crossed it would make the intensity jump.
        weights = ((blocks / intensity - _TISSUE_THRESHOLD) * 5 + 0.5).detach().clamp(0, 1)
    return intensity
