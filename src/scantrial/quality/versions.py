"""One slice at several levels of noise: the stuff of training sets and of rulers."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from scantrial.physics.fourier import to_image, to_kspace
from scantrial.quality.distortions import noise_like
from scantrial.quality.tissue import levelled


def noisier(image: Tensor, noise: Sequence[float], seed: int) -> Tensor:
    """(versions, rows, columns) of a magnitude image, with white Gaussian noise added in k-space.

    `noise` is each version's SD in each part of a sample, as a share of the tissue's level.
    """
    sd = levelled(image[None]).level * torch.tensor(noise)
    kspace = to_kspace(image).expand(len(noise), -1, -1)
    added = sd[:, None, None] * noise_like(kspace, np.random.default_rng(seed))
    return to_image(kspace + added).abs()


def noise_to_reach(snr_db: Sequence[float], own_db: float) -> list[float]:
    """What `noisier` must add to an image whose own SNR is `own_db`."""
    return [max(10 ** (-snr / 10) - 10 ** (-own_db / 10), 0) ** 0.5 for snr in snr_db]
