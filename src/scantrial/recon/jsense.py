"""Coil maps from samples with no fully sampled centre, by JSENSE (Ying and Sheng 2007).

At low resolution, the image x and polynomial maps S_c take turns to minimise the sum over coils of
|F S_c x - y_c|^2.
"""

from functools import cache

import numpy as np
import torch
from numpy.polynomial import legendre
from torch import Tensor

from scantrial.physics.coils import root_sum_of_squares
from scantrial.physics.encoding import TrajectoryEncoding
from scantrial.recon.krylov import solve

_MAX_FREQUENCY = 14  # in cycles/FOV along each axis: samples further out are not used
_FIT_SHAPE = (32, 32)
_POLYNOMIAL_DEGREE = 7
_ITERATIONS = 3
_RIDGE_WEIGHT = 1e-4
_INITIAL_WINDOW_SD = 4.0  # in cycles/FOV: the first maps come from coil images this coarse


@torch.no_grad()
def jsense(samples: Tensor, points: Tensor, shape: tuple[int, int]) -> Tensor:
    """Estimate coil maps jointly with the image.

    Args:
        samples: (batch, coils, points) measured k-space.
        points: (points, 2) positions in cycles/FOV, down and across the image.
        shape: The (rows, columns) of the maps.

    Returns:
        (batch, coils, rows, columns) maps with a root sum of squares of 1, and no gradient.
    """
    is_central = (points.abs() < _MAX_FREQUENCY).all(dim=1)
    points, samples = points[is_central], samples[:, :, is_central, None]
    samples = samples / samples.abs().amax(dim=(1, 2, 3), keepdim=True).clamp_min(1e-30)
    batch, coils = samples.shape[:2]
    basis, degrees = _polynomial_basis(_FIT_SHAPE, samples.device)

    # With uniform maps, these two transform each coil image, and each basis image, separately.
    coil_nufft = TrajectoryEncoding(
        samples.new_ones(batch * coils, 1, *_FIT_SHAPE), points[:, None]
    )
    basis_nufft = coil_nufft.with_maps(samples.new_ones(len(basis), 1, *_FIT_SHAPE))

    by_coil = samples.flatten(0, 1)[:, None]
    coil_images = coil_nufft.adjoint(by_coil).unflatten(0, (batch, coils))
    window = torch.exp(-points.square().sum(dim=1, keepdim=True) / (2 * _INITIAL_WINDOW_SD**2))
    maps = coil_nufft.adjoint(by_coil * (window / coil_nufft.density)).view_as(coil_images)
    for _ in range(_ITERATIONS):
        maps = _normalise(maps)
        adjoint_images = (maps.conj() * coil_images).sum(dim=1)
        images = solve(coil_nufft.with_maps(maps), adjoint_images, steps=6, shift=1e-3)
        coefficients = torch.stack(
            [
                _fit_coefficients(basis_nufft, images[item] * basis, coil_images[item], degrees)
                for item in range(batch)
            ]
        )
        maps = _evaluate_maps(coefficients, _FIT_SHAPE)
    return _normalise(_evaluate_maps(coefficients, shape))


@cache
def _polynomial_basis(shape: tuple[int, int], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return products of Legendre polynomials (terms, rows, columns), and their total degrees."""
    down, across = (
        legendre.legvander(2 * (np.arange(n) - n // 2) / n, _POLYNOMIAL_DEGREE).T for n in shape
    )
    degrees = np.arange(_POLYNOMIAL_DEGREE + 1)
    degree_down, degree_across = np.nonzero(np.add.outer(degrees, degrees) <= _POLYNOMIAL_DEGREE)
    basis = torch.tensor(down[degree_down, :, None] * across[degree_across, None], device=device)
    return basis.float(), torch.tensor(degree_down + degree_across, device=device)


def _fit_coefficients(
    nufft: TrajectoryEncoding, design: Tensor, coil_images: Tensor, degrees: Tensor
) -> Tensor:
    """Fit each coil's polynomial by ridge regression, which penalises high degrees most.

    Args:
        nufft: The transform F of each of the `design` images.
        design: (terms, rows, columns) the current image times each basis polynomial.
        coil_images: (coils, rows, columns) F^H y_c.
        degrees: (terms,) the total degree of each polynomial.

    Returns:
        (coils, terms) coefficients.
    """
    conjugate_design = design.flatten(1).conj()
    gram = (conjugate_design @ nufft.normal(design).flatten(1).T).to(torch.complex128)
    ridge = _RIDGE_WEIGHT * gram[0, 0].real * (0.1 + degrees) ** 2 / _POLYNOMIAL_DEGREE**2 + 1e-30
    rhs = (conjugate_design @ coil_images.flatten(1).T).to(gram.dtype)
    return torch.linalg.solve(gram + ridge.diag(), rhs).T.to(design.dtype)


def _evaluate_maps(coefficients: Tensor, shape: tuple[int, int]) -> Tensor:
    """Turn `coefficients` (batch, coils, terms) into maps (batch, coils, *shape)."""
    basis = _polynomial_basis(shape, coefficients.device)[0].flatten(1)
    with torch.autocast(coefficients.device.type, enabled=False):
        maps = torch.complex(coefficients.real @ basis, coefficients.imag @ basis)
    return maps.unflatten(2, shape)


def _normalise(maps: Tensor) -> Tensor:
    return maps * root_sum_of_squares(maps)[:, None].clamp_min(1e-20).reciprocal()
