"""General estimates of noise, which give a training set its first scores.

The three that do not learn take the pixels of square patches (patches, side * side). Only patches
within the anatomy are used, since a zeroed background would read as free of noise.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy import fft
from torch import Tensor

from scantrial.learning.device import seeded
from scantrial.networks.gdn import Meon, decibels
from scantrial.quality.model import SHIPPED, read_weights
from scantrial.quality.pretraining import MEON_KINDS
from scantrial.quality.tissue import BLOCK, levelled

Patches = NDArray[np.float64]
MEON_WEIGHTS = "meon.safetensors"
_MOST_DB = 50.0
_MOST_PATCHES = 10_000
_ROUNDS = 3
_WEAK_TEXTURE = 81.82  # the gradient energy, over the variance, that noise alone stays under


def chen(patches: Patches) -> float:
    """Chen, Zhu and Heng (2015): drop the covariance's largest eigenvalues until as many lie above
    their mean as below."""
    values = np.linalg.eigvalsh(np.cov(patches, rowvar=False))
    while len(values) > 1 and (values > values.mean()).sum() < (values < values.mean()).sum():
        values = values[:-1]
    return float(np.sqrt(max(values.mean(), 0)))


def weak_texture(patches: Patches) -> float:
    """Liu, Tanaka and Okutomi (2012): the smallest eigenvalue, of the 7 x 7 patches whose gradients
    noise could explain."""
    squares = patches.reshape(-1, 7, 7)
    slopes = squares[:, 2:] - squares[:, :-2], squares[:, :, 2:] - squares[:, :, :-2]
    texture = sum(np.square(slope / 2).sum(axis=(1, 2)) for slope in slopes)
    chosen, variance = patches, 0.0
    for _ in range(_ROUNDS):
        if len(chosen) <= patches.shape[1]:
            break
        variance = max(np.linalg.eigvalsh(np.cov(chosen, rowvar=False))[0], 0)
        chosen = patches[texture < _WEAK_TEXTURE * variance]
    return float(np.sqrt(variance))


def block_dct(patches: Patches) -> float:
    """After Ponomarenko et al. (2017): a robust variance at the 8 x 8 DCT's frequencies of least
    energy, in the blocks that are not outliers at the others."""
    power = (
        fft.dctn(patches.reshape(-1, 8, 8), axes=(1, 2), norm="ortho").reshape(-1, 64)[:, 1:] ** 2
    )
    chosen, variance = power, 0.0
    for _ in range(_ROUNDS):
        quiet, others = np.split(np.argsort(chosen.mean(axis=0)), [16])
        variance = np.median(chosen[:, quiet]) / 0.4549  # the median of a chi-squared variable
        energy = power[:, others].mean(axis=1)
        chosen = power[energy <= max(1.5 * variance, np.quantile(energy, 0.2))]
    return float(np.sqrt(variance))


def _snr_db(estimate: Callable[[Patches], float], side: int, images: Tensor) -> Tensor:
    seen, scores = levelled(images), []
    for image, tissue, level in zip(images, seen.tissue.numpy(), seen.level, strict=True):
        inside = tissue.repeat(BLOCK, 0).repeat(BLOCK, 1)[: image.shape[0], : image.shape[1]]
        shares = sliding_window_view(inside, side, 0).mean(-1)
        shares = sliding_window_view(shares, side, 1).mean(-1)
        # Wholly inside, unless the anatomy is too thin to give enough such patches.
        least = np.sort(shares, axis=None)[-min(4 * side**2, shares.size)]
        rows, columns = np.nonzero(shares >= least)
        step = len(rows) // _MOST_PATCHES + 1
        squares = sliding_window_view((image / level).double().numpy(), (side, side))
        sd = estimate(squares[rows[::step], columns[::step]].reshape(-1, side**2))
        scores.append(min(-20 * np.log10(sd + 1e-9), _MOST_DB))
    return torch.tensor(scores, dtype=torch.float32)


@cache
def _meon() -> Meon:
    with seeded(0):
        network = Meon(len(MEON_KINDS))
    read_weights(SHIPPED / MEON_WEIGHTS, network)
    return network.eval().requires_grad_(False)


def _meon_db(images: Tensor) -> Tensor:
    seen = levelled(images)
    return decibels(_meon()(seen.images, seen.tissue)[0])


# From magnitudes (slices, rows, columns) to (slices,) the SNR in dB, so that higher is better.
HEURISTICS: dict[str, Callable[[Tensor], Tensor]] = {
    "chen": partial(_snr_db, chen, 8),
    "weak-texture": partial(_snr_db, weak_texture, 7),
    "block-dct": partial(_snr_db, block_dct, 8),
    "meon": _meon_db,
}
