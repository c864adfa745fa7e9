"""Making realistic k-space from magnitude images, which lack a phase."""

import hashlib
import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from scantrial.physics.fourier import to_kspace


def simulate_kspace(images: NDArray[np.float32 | np.complex64]) -> NDArray[np.complex64]:
    """Return k-space of the images' shape. Magnitudes get a smooth phase, seeded by each slice.

    Args:
        images: (slices, contrasts, frames, rows, columns).
    """
    rows, columns = images.shape[-2:]
    kspace = torch.empty(images.shape, dtype=torch.complex64)
    for index, planes in enumerate(torch.from_numpy(images)):
        if not planes.is_complex():
            rng = np.random.default_rng(content_seed(planes[0, 0]))
            phase = smooth_phase(rows, columns, rng)
            planes = torch.complex(planes * phase.cos(), planes * phase.sin())
        kspace[index] = to_kspace(planes)
    return kspace.numpy()


def content_seed(image: Tensor) -> int:
    """Derive a random seed from the coarse appearance of an image, whatever its intensity scale.

    Args:
        image: (rows, columns) magnitudes.
    """
    blocks = functional.adaptive_avg_pool2d(image[None].double(), 16)
    # The factor is not 1, because every block of a flat image would then tie with the mean.
    is_bright = (blocks > 1.0137 * blocks.mean()).numpy()
    return int.from_bytes(hashlib.sha256(np.packbits(is_bright).tobytes()).digest()[:8])


def smooth_phase(rows: int, columns: int, rng: np.random.Generator) -> Tensor:
    """Draw a phase map (rows, columns) in radians, like that from shim errors and a receive coil.

    Without a phase, k-space would be conjugate-symmetric, and half of its lines would come free.
    The map is a constant plus cosines of up to three half-cycles across the field of view.

    Args:
        rows: The height of the map.
        columns: Its width.
        rng: The source of randomness.
    """
    order = np.arange(4)
    weights = rng.standard_normal((4, 4)) * 1.2 / (1 + order[:, None] + order)
    weights[0, 0] = rng.uniform(-math.pi, math.pi)
    return smooth_fields(torch.from_numpy(weights), rows, columns).float()


def smooth_fields(weights: Tensor, rows: int, columns: int) -> Tensor:
    """Return the fields (..., rows, columns) sum_mn weights[m, n] cos(pi m u) cos(pi n v).

    The positions u and v run from 0 to 1, down and across the field of view.

    Args:
        weights: (..., 4, 4) real coefficients.
        rows: The height of each field.
        columns: Its width.
    """
    down, across = (
        torch.from_numpy(np.cos(math.pi * np.outer((np.arange(n) + 0.5) / n, np.arange(4))))
        for n in (rows, columns)
    )
    with torch.autocast("cpu", enabled=False):
        return down.to(weights) @ weights @ across.to(weights).T
