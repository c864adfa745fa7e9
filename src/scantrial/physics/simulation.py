"""What magnitude images need to become realistic k-space: a phase, and their true resolution."""

import hashlib
import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_MIN_CLIFF_DB = 6  # a smaller drop in the spectrum may come from the anatomy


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


def signal_extent(images: Tensor) -> int:
    """Return the outermost line of k-space that holds signal, as an offset from DC.

    Scanners interpolate by zero-padding, and a sampling rate that counts the padding flatters a
    short scan. Taking the magnitude smears the edge of the padding, but leaves a cliff in the
    spectrum that is far steeper than the anatomy's decay. If there is no cliff, every line counts.

    Args:
        images: (..., slices, rows, columns) magnitudes.
    """
    columns = images.shape[-1]
    window = columns // 32
    if window < 2:
        return columns // 2
    planes = images.flatten(0, -3)
    planes = planes[:: max(len(planes) // 16, 1)]
    power = torch.fft.rfft(planes).abs().square().mean((0, 1)).double().numpy()
    power_db = 10 * np.log10(power + 1e-9 * power.max() + 1e-300)
    candidates = np.arange(columns // 8, int(0.4 * columns))
    drops_db = [
        power_db[line - window : line].min() - power_db[line + window // 2 :].max()
        for line in candidates
    ]
    if max(drops_db) < _MIN_CLIFF_DB:
        return columns // 2
    cliff = int(candidates[np.argmax(drops_db)])
    near_cliff_db = power_db[cliff - 1 : cliff + window // 2 + 1]
    return cliff - 1 + int(np.argmin(np.diff(near_cliff_db)))
