"""Combination, whitening, compression and simulation of receive coils."""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from scantrial.physics import head_array

_NUM_PATCHES = 8  # across the field of view; a coil's sensitivity is nearly constant within each
_MAP_POINTS = 49  # across the field of view, at which simulated maps are computed


def root_sum_of_squares(images: Tensor, dim: int = -3) -> Tensor:
    """Combine coils into the magnitude image sqrt(sum_c |x_c|^2), known as the RSS.

    Args:
        images: (..., coils, rows, columns) complex coil images.
        dim: The coil axis, which the result lacks.
    """
    power = torch.addcmul(images.real.square(), images.imag, images.imag)
    power = power.squeeze(dim) if images.shape[dim] == 1 else power.sum(dim)
    if power.requires_grad:  # the square root has no gradient at 0
        power = power + 1e-12
    return power.sqrt()


def matched_combination(images: Tensor) -> Tensor:
    """Combine any number of coils into one complex image, by Walsh's adaptive filter.

    Each pixel is weighted by the leading eigenvector of the coils' local covariance, which power
    iteration finds. Unlike the RSS, this does not raise the noise floor with each coil.

    Args:
        images: (batch, coils, rows, columns) complex coil images.

    Returns:
        (batch, 1, rows, columns) complex images.
    """
    patch_grid, coarse_grid = (_NUM_PATCHES, _NUM_PATCHES), (4 * _NUM_PATCHES, 4 * _NUM_PATCHES)
    coarse = _resize(images.detach(), coarse_grid)
    maps = _resize(coarse, patch_grid)
    for _ in range(3):
        combined = (coarse * _resize(maps, coarse_grid).conj()).sum(dim=1, keepdim=True)
        maps = _resize(coarse * combined.conj(), patch_grid)
        maps = maps / root_sum_of_squares(maps)[:, None].clamp_min(1e-12)
    maps = _resize(maps, images.shape[2:])
    scale = root_sum_of_squares(maps)[:, None].clamp_min(1e-6)
    return (images * maps.conj()).sum(dim=1, keepdim=True) / scale


def _resize(images: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Interpolate complex `images` (batch, coils, rows, columns) bilinearly to `shape`."""
    antialias = shape[0] < images.shape[2]
    real = functional.interpolate(images.real, shape, mode="bilinear", antialias=antialias)
    imaginary = functional.interpolate(images.imag, shape, mode="bilinear", antialias=antialias)
    return torch.complex(real, imaginary)


def mix_coils(matrix: Tensor, data: Tensor) -> Tensor:
    """Form virtual coils as linear combinations of the physical ones.

    Args:
        matrix: (virtual coils, coils) weights.
        data: (..., coils, rows, columns) images or k-space.

    Returns:
        (..., virtual coils, rows, columns).
    """
    return (matrix.to(data.dtype) @ data.flatten(-2)).unflatten(-1, data.shape[-2:])


def covariance(samples: Tensor) -> Tensor:
    """Return the covariance Y Y^H / n (coils, coils), in double precision.

    Args:
        samples: (coils, n) the zero-mean samples Y.
    """
    samples = samples.to(torch.complex128)
    return samples @ samples.mH / samples.shape[1]


def whitening_matrix(noise_covariance: Tensor) -> Tensor:
    """Return the matrix (coils, coils) that decorrelates the noise and keeps its mean power.

    It is proportional to C^(-1/2), which of all whitening matrices changes each coil least. A dead
    channel is set to zero.

    Args:
        noise_covariance: (coils, coils) the covariance C.
    """
    power, vectors = torch.linalg.eigh(noise_covariance)
    gain = torch.where(power > 1e-8 * power.max(), (power.mean() / power).sqrt(), 0)
    return (vectors * gain) @ vectors.mH


def compression_matrix(samples: Tensor, num_coils: int) -> Tensor:
    """Return the principal components (num_coils, coils) that keep most of the signal's energy.

    Args:
        samples: (coils, n) pixels or k-space samples.
        num_coils: The number of virtual coils.
    """
    _, vectors = torch.linalg.eigh(covariance(samples))
    return vectors.flip(1)[:, :num_coils].mH


def single_coil_weights(pixels: Tensor) -> Tensor:
    """Return the weights w (1, coils) of Tygert and Zbontar's emulated single coil.

    They minimise the Hellinger distance from the RSS, sum (sqrt|w x| - sqrt(RSS))^2, by L-BFGS
    from the least-squares fit.

    Args:
        pixels: (coils, n) the complex pixel values x.
    """
    from scipy import optimize  # it is slow to import, and few commands need it

    design = pixels.numpy().astype(complex).T
    if not design.any():
        return pixels.new_ones(1, len(pixels))
    design /= np.abs(design).max()
    rss = np.linalg.norm(design, axis=1)

    def distance_and_gradient(real_weights: np.ndarray) -> tuple[float, np.ndarray]:
        combined = design @ real_weights.view(complex)
        root = (np.abs(combined) ** 2 + 1e-20) ** 0.25
        error = root - np.sqrt(rss)
        gradient = ((error * combined.conj() / root**3) @ design).conj()
        return error @ error / rss.sum(), gradient.view(float) / rss.sum()

    start = np.linalg.lstsq(design, rss.astype(complex), rcond=None)[0]
    fit = optimize.minimize(distance_and_gradient, start.view(float), jac=True, method="L-BFGS-B")
    return torch.from_numpy(fit.x.view(complex))[None]


@lru_cache(maxsize=4)
def simulated_sensitivities(num_coils: int, rows: int, columns: int, height: float = 0) -> Tensor:
    """Simulate a head array's maps in one transverse slice.

    The maps are those after noise whitening, so equal and independent noise in each channel gives
    the array's true g-factors.

    Args:
        num_coils: The number of loops.
        rows: The height of the maps.
        columns: Their width.
        height: The slice's distance above the array's centre, as a fraction of the field of view.

    Returns:
        (coils, rows, columns) complex maps with an RSS of 1. They are cached: do not change them.
    """
    coarse = _whitened_array_maps(num_coils, height)
    down, across = (2 * (torch.arange(n) - n // 2) / n for n in (rows, columns))
    grid = torch.stack(torch.meshgrid(across, down, indexing="xy"), dim=-1).expand(2, -1, -1, -1)
    parts = torch.stack([coarse.real, coarse.imag])
    maps = torch.complex(*functional.grid_sample(parts, grid, "bicubic", "border", True))
    return maps / root_sum_of_squares(maps)


@lru_cache(maxsize=256)
def _whitened_array_maps(num_coils: int, height: float) -> Tensor:
    """Return (coils, points, points) maps from edge to edge of the field of view."""
    axis = torch.linspace(-0.5, 0.5, _MAP_POINTS)
    points = torch.cartesian_prod(axis, axis, torch.full((1,), float(height)))
    loops = head_array.loop_sensitivities(num_coils, points).unflatten(1, (len(axis), len(axis)))
    maps = mix_coils(whitening_matrix(head_array.noise_covariance(num_coils)), loops)
    return maps / root_sum_of_squares(maps)


@lru_cache(maxsize=4)
def ring_sensitivities(num_coils: int, rows: int, columns: int) -> Tensor:
    """Simulate a wide ring of long loops, the array with which models of format 1 to 3 trained.

    Each loop is two wires along the bore, with opposite currents. With positions in the slice
    written as complex numbers z, the Biot-Savart law gives S(z) = 1 / (z - z1) - 1 / (z - z2).

    Args:
        num_coils: The number of loops.
        rows: The height of the maps.
        columns: Their width.

    Returns:
        (coils, rows, columns) complex maps with an RSS of 1. They are cached: do not change them.
    """
    down, across = (2 * (torch.arange(n) - n // 2) / n for n in (rows, columns))
    position = torch.complex(*torch.meshgrid(down, across, indexing="ij"))
    angles_rad = 2 * math.pi * torch.arange(num_coils).view(-1, 1, 1) / num_coils
    half_width_rad = min(1.2 * math.pi / num_coils, 0.8)
    first_wire = 1.5 * torch.exp(1j * (angles_rad - half_width_rad))
    second_wire = 1.5 * torch.exp(1j * (angles_rad + half_width_rad))
    maps = 1 / (position - first_wire) - 1 / (position - second_wire)
    return maps / root_sum_of_squares(maps)


@lru_cache(maxsize=4)
def emulated_sensitivity(
    num_coils: int,
    rows: int,
    columns: int,
    array: Callable[[int, int, int], Tensor] = simulated_sensitivities,
) -> Tensor:
    """Return the map (1, rows, columns) of a single coil emulated from a simulated array.

    The weights have a norm of 1, so the emulated coil has the noise of one loop.

    Args:
        num_coils: The number of loops in the array.
        rows: The height of the map.
        columns: Its width.
        array: The function that gives the array's maps.
    """
    maps = array(num_coils, 48, 48)
    position = torch.linspace(-1, 1, 48)
    weights = single_coil_weights(maps[:, torch.hypot(position[:, None], position) < 0.8])
    return mix_coils(weights / weights.norm(), array(num_coils, rows, columns))
