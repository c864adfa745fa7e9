"""Receive coils: combining, whitening, compressing and simulating them."""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_PATCHES = 8  # across the field of view, over each of which a coil's sensitivity is nearly even


def root_sum_of_squares(images: Tensor, dim: int = -3) -> Tensor:
    """The magnitude image from complex coil images (..., coils, rows, columns)."""
    power = torch.addcmul(images.real.square(), images.imag, images.imag)
    power = power.squeeze(dim) if images.shape[dim] == 1 else power.sum(dim)
    return (power + 1e-12 if power.requires_grad else power).sqrt()  # at 0 it has no slope


def matched_combination(images: Tensor) -> Tensor:
    """One complex image (batch, 1, rows, columns) from coil images in any number and order.

    Walsh's adaptive filter: each place is weighted by the leading eigenvector of the coils' local
    covariance, found by power iteration. Unlike the RSS, it adds no floor of noise for each coil.
    """
    coarse = _resized(images.detach(), 4 * _PATCHES)
    maps = _resized(coarse, _PATCHES)
    for _ in range(3):
        combined = (coarse * _resized(maps, 4 * _PATCHES).conj()).sum(dim=1, keepdim=True)
        maps = _resized(coarse * combined.conj(), _PATCHES)
        maps = maps / root_sum_of_squares(maps)[:, None].clamp_min(1e-12)
    maps = _resized(maps, *images.shape[2:])
    scale = root_sum_of_squares(maps)[:, None].clamp_min(1e-6)
    return (images * maps.conj()).sum(dim=1, keepdim=True) / scale


def _resized(images: Tensor, rows: int, columns: int | None = None) -> Tensor:
    size = rows, columns or rows
    parts = (
        functional.interpolate(part, size, mode="bilinear", antialias=rows < images.shape[2])
        for part in (images.real, images.imag)
    )
    return torch.complex(*parts)


def mix_coils(matrix: Tensor, data: Tensor) -> Tensor:
    """Apply (new coils, coils) to images or k-space (..., coils, rows, columns)."""
    return (matrix.to(data.dtype) @ data.flatten(-2)).unflatten(-1, data.shape[-2:])


def covariance(samples: Tensor) -> Tensor:
    """(coils, coils) in double precision, from zero-mean samples (coils, n)."""
    wide = samples.to(torch.complex128)
    return wide @ wide.mH / wide.shape[1]


def whitening_matrix(noise: Tensor) -> Tensor:
    """The mix that makes noise of this covariance independent and equal, at the same mean power.

    Of all such mixes this symmetric one changes each coil least. A dead channel is dropped.
    """
    power, vectors = torch.linalg.eigh(noise)
    gain = torch.where(power > 1e-8 * power.max(), (power.mean() / power).sqrt(), 0)
    return (vectors * gain) @ vectors.mH


def compression_matrix(samples: Tensor, count: int) -> Tensor:
    """The `count` virtual coils (count, coils) that keep most of the energy of (coils, n)."""
    return torch.linalg.eigh(covariance(samples))[1].flip(1)[:, :count].mH


def single_coil_weights(pixels: Tensor) -> Tensor:
    """(1, coils) whose mix of `pixels` (coils, n) is nearest in magnitude to their RSS.

    Tygert and Zbontar's emulated single coil: the Hellinger distance, minimised by L-BFGS from the
    least-squares fit.
    """
    coils = pixels.numpy().astype(complex).T
    if not coils.any():
        return pixels.new_ones(1, len(pixels))
    coils /= np.abs(coils).max()
    rss = np.linalg.norm(coils, axis=1)

    def distance(parts: np.ndarray) -> tuple[float, np.ndarray]:
        mixed = coils @ parts.view(complex)
        root = (np.abs(mixed) ** 2 + 1e-20) ** 0.25
        error = root - np.sqrt(rss)
        gradient = ((error * mixed.conj() / root**3) @ coils).conj()
        return error @ error / rss.sum(), gradient.view(float) / rss.sum()

    start = np.linalg.lstsq(coils, rss.astype(complex), rcond=None)[0]
    from scipy import optimize  # slow to import, and few commands come here

    best = optimize.minimize(distance, start.view(float), jac=True, method="L-BFGS-B")
    return torch.from_numpy(best.x.view(complex))[None]


@lru_cache(maxsize=4)
def simulated_sensitivities(count: int, rows: int, columns: int) -> Tensor:
    """Maps (count, rows, columns) of loops in a ring round the field of view, with an RSS of 1.

    Each loop's field is that of two opposite wires along the bore, by the law of Biot and Savart.
    """
    down, across = (2 * (torch.arange(n) - n // 2) / n for n in (rows, columns))
    place = torch.complex(*torch.meshgrid(down, across, indexing="ij"))
    angles = 2 * math.pi * torch.arange(count).view(-1, 1, 1) / count
    half_width = min(1.2 * math.pi / count, 0.8)
    first, second = (1.5 * torch.exp(1j * (angles + side * half_width)) for side in (-1, 1))
    maps = 1 / (place - first) - 1 / (place - second)
    return maps / root_sum_of_squares(maps)


@lru_cache(maxsize=4)
def emulated_sensitivity(count: int, rows: int, columns: int) -> Tensor:
    """(1, rows, columns) the single coil emulated from that ring, with one loop's noise."""
    maps = simulated_sensitivities(count, 48, 48)
    place = torch.linspace(-1, 1, 48)
    weights = single_coil_weights(maps[:, torch.hypot(place[:, None], place) < 0.8])
    return mix_coils(weights / weights.norm(), simulated_sensitivities(count, rows, columns))
