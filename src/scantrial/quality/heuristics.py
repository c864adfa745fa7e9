"""General estimates of an image's noise, which give a training set its first scores.

The three that are not learned take square patches (patches, side * side) and return the noise's
SD. Only patches within the anatomy are used, since a zeroed background would read as free of noise.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy import fft
from torch import Tensor

from scantrial.device import seeded
from scantrial.networks.gdn import Meon, output_to_db
from scantrial.quality.model import SHIPPED, read_weights
from scantrial.quality.tissue import BLOCK_SIZE, normalise

Patches = NDArray[np.float64]
MEON_WEIGHTS_FILE = "meon.safetensors"
MEON_DISTORTIONS = ("white noise", "filtered noise", "motion")
_MAX_SNR_DB = 50.0
_MAX_PATCHES = 10_000
_ITERATIONS = 3
_MAX_WEAK_TEXTURE = 81.82  # the gradient energy, over the variance, that noise alone stays under
_CHI_SQUARED_MEDIAN = 0.4549  # for one degree of freedom
_QUIET_FREQUENCIES = 16


def estimate_sd_chen(patches: Patches) -> float:
    """Estimate the noise's SD by the method of Chen, Zhu and Heng (2015).

    The largest eigenvalues of the patches' covariance are dropped until as many lie above their
    mean as below it. That mean is the noise's variance.

    Args:
        patches: (patches, 64) pixels of 8 x 8 patches.
    """
    eigenvalues = np.linalg.eigvalsh(np.cov(patches, rowvar=False))
    while len(eigenvalues) > 1:
        mean = eigenvalues.mean()
        if (eigenvalues > mean).sum() >= (eigenvalues < mean).sum():
            break
        eigenvalues = eigenvalues[:-1]
    return float(np.sqrt(max(eigenvalues.mean(), 0)))


def estimate_sd_weak_texture(patches: Patches) -> float:
    """Estimate the noise's SD by the method of Liu, Tanaka and Okutomi (2012).

    The variance is the smallest eigenvalue of the covariance of the patches whose gradients noise
    alone could explain.

    Args:
        patches: (patches, 49) pixels of 7 x 7 patches.
    """
    squares = patches.reshape(-1, 7, 7)
    differences = squares[:, 2:] - squares[:, :-2], squares[:, :, 2:] - squares[:, :, :-2]
    texture = sum(np.square(difference / 2).sum(axis=(1, 2)) for difference in differences)
    weak_patches, variance = patches, 0.0
    for _ in range(_ITERATIONS):
        if len(weak_patches) <= patches.shape[1]:
            break
        variance = max(np.linalg.eigvalsh(np.cov(weak_patches, rowvar=False))[0], 0)
        weak_patches = patches[texture < _MAX_WEAK_TEXTURE * variance]
    return float(np.sqrt(variance))


def estimate_sd_block_dct(patches: Patches) -> float:
    """Estimate the noise's SD after Ponomarenko et al. (2017).

    The variance is a robust one at the DCT's frequencies of least energy, in the blocks that are
    not outliers at the other frequencies.

    Args:
        patches: (patches, 64) pixels of 8 x 8 patches.
    """
    coefficients = fft.dctn(patches.reshape(-1, 8, 8), axes=(1, 2), norm="ortho")
    power = coefficients.reshape(-1, 64)[:, 1:] ** 2
    inliers, variance = power, 0.0
    for _ in range(_ITERATIONS):
        quiet, loud = np.split(np.argsort(inliers.mean(axis=0)), [_QUIET_FREQUENCIES])
        variance = np.median(inliers[:, quiet]) / _CHI_SQUARED_MEDIAN
        energy = power[:, loud].mean(axis=1)
        inliers = power[energy <= max(1.5 * variance, np.quantile(energy, 0.2))]
    return float(np.sqrt(variance))


def _score_by_patches(estimate_sd: Callable[[Patches], float], side: int, images: Tensor) -> Tensor:
    """Return (slices,) the SNR in dB, from each slice's patches of `side` x `side` pixels."""
    normalised, scores = normalise(images), []
    tissue_masks = normalised.tissue_mask.numpy()
    for image, blocks, intensity in zip(images, tissue_masks, normalised.intensity, strict=True):
        tissue = blocks.repeat(BLOCK_SIZE, 0).repeat(BLOCK_SIZE, 1)
        tissue = tissue[: image.shape[0], : image.shape[1]]
        coverage = sliding_window_view(tissue, side, 0).mean(-1)
        coverage = sliding_window_view(coverage, side, 1).mean(-1)
        # Patches lie wholly in tissue, unless the anatomy is too thin to give enough of those.
        min_coverage = np.sort(coverage, axis=None)[-min(4 * side**2, coverage.size)]
        rows, columns = np.nonzero(coverage >= min_coverage)
        stride = len(rows) // _MAX_PATCHES + 1
        patches = sliding_window_view((image / intensity).double().numpy(), (side, side))
        sd = estimate_sd(patches[rows[::stride], columns[::stride]].reshape(-1, side**2))
        scores.append(min(-20 * np.log10(sd + 1e-9), _MAX_SNR_DB))
    return torch.tensor(scores, dtype=torch.float32)


@cache
def _load_meon() -> Meon:
    with seeded(0):
        network = Meon(len(MEON_DISTORTIONS))
    read_weights(SHIPPED / MEON_WEIGHTS_FILE, network)
    return network.eval().requires_grad_(False)


def _score_by_meon(images: Tensor) -> Tensor:
    normalised = normalise(images)
    quality, _ = _load_meon()(normalised.images, normalised.tissue_mask)
    return output_to_db(quality)


# Each takes magnitudes (slices, rows, columns) and returns (slices,) the SNR in dB.
HEURISTICS: dict[str, Callable[[Tensor], Tensor]] = {
    "chen": partial(_score_by_patches, estimate_sd_chen, 8),
    "weak-texture": partial(_score_by_patches, estimate_sd_weak_texture, 7),
    "block-dct": partial(_score_by_patches, estimate_sd_block_dct, 8),
    "meon": _score_by_meon,
}
