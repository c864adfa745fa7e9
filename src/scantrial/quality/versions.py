"""Makes noisier versions of a slice, for training sets and rulers."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from scantrial.physics.fourier import to_image, to_kspace
from scantrial.quality.tissue import normalise


def add_noise(image: Tensor, noise_sds: Sequence[float], seed: int) -> Tensor:
    """Return versions of an image with white Gaussian noise added in k-space.

    Args:
        image: (rows, columns) magnitudes.
        noise_sds: each version's SD in the real and in the imaginary part of a sample, as a
            fraction of the tissue's mean intensity.
        seed: decides the noise.

    Returns:
        (versions, rows, columns) magnitudes.
    """
    sd = normalise(image[None]).intensity * torch.tensor(noise_sds)
    kspace = to_kspace(image).expand(len(noise_sds), -1, -1)
    noise = sd[:, None, None] * draw_noise(kspace, np.random.default_rng(seed))
    return to_image(kspace + noise).abs()


def noise_sds_for_snr(target_snrs_db: Sequence[float], image_snr_db: float) -> list[float]:
    """Return the SDs with which `add_noise` lowers an image's SNR to each target.

    Variances add, so sd^2 = 10^(-target / 10) - 10^(-image / 10). A target above the image's SNR
    gets no noise.

    Args:
        target_snrs_db: the SNR of each version.
        image_snr_db: the SNR of the image as it is.

    Example:
        >>> noise_sds_for_snr([20, 40], image_snr_db=float("inf"))
        [0.1, 0.01]
    """
    image_variance = 10 ** (-image_snr_db / 10)
    return [max(10 ** (-snr_db / 10) - image_variance, 0) ** 0.5 for snr_db in target_snrs_db]


def draw_noise(like: Tensor, rng: np.random.Generator, window: Tensor | None = None) -> Tensor:
    """Draw complex Gaussian noise with an SD of 1 in its real and in its imaginary part.

    Args:
        like: (..., rows, columns) gives the shape.
        rng: draws the noise.
        window: (rows, columns) the k-space filter that colours the noise. By default, it is white.
    """
    parts = torch.from_numpy(rng.standard_normal((*like.shape, 2), np.float32))
    white = torch.view_as_complex(parts)
    if window is None or bool((window == 1).all()):
        return white  # The FFT is orthonormal, so white noise is white in both domains.
    return to_image(white * (window / window.expand(like.shape[-2:]).square().mean().sqrt()))


def apply_window(images: Tensor, window: Tensor) -> Tensor:
    """Return complex images whose k-space is multiplied by a window.

    Args:
        images: (..., rows, columns).
        window: (rows, columns) weights, with the centre of k-space in the middle.
    """
    if bool((window == 1).all()):
        return images.to(torch.complex64)
    return to_image(to_kspace(images) * window)


def draw_window(rows: int, columns: int, rng: np.random.Generator) -> Tensor:
    """Draw a k-space window (rows, columns) of a scanner that may zero-pad, filter or skip lines.

    Args:
        rows, columns: the image's matrix.
        rng: draws the window.
    """
    measured_fraction = 1.0 if rng.random() < 0.6 else rng.uniform(0.28, 1)
    phase_resolution = 1.0 if rng.random() < 0.7 else rng.uniform(0.55, 1)
    # Both coordinates are 1 at the edge of what was measured.
    k_read = (torch.arange(rows) - rows // 2).abs()[:, None] / (measured_fraction * rows / 2)
    k_phase = (torch.arange(columns) - columns // 2).abs()
    k_phase = k_phase / (measured_fraction * phase_resolution * columns / 2)
    radius = torch.hypot(k_read, k_phase)
    if rng.random() < 0.3:  # a Fermi filter
        window = ((1 - radius) / rng.uniform(0.01, 0.08)).sigmoid()
    else:
        window = (torch.maximum(k_read, k_phase) <= 1).float()
    if rng.random() < 0.35:  # Gaussian apodisation
        window = window * (-rng.uniform(0, 1.2) * radius**2).exp()
    if rng.random() < 0.12:  # random or equispaced undersampling, with a full centre
        sampling_rate = rng.uniform(0.15, 0.6)
        is_sampled = rng.random(columns) < sampling_rate
        if rng.random() < 0.3:
            is_sampled = np.arange(columns) % round(1 / sampling_rate) == 0
        window = window * (torch.from_numpy(is_sampled) | (k_phase < rng.uniform(0.06, 0.2)))
    return window
