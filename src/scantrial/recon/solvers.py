"""Regularised reconstructions, which turn an encoding A and its samples y into complex images.

All are differentiable in the samples, in a trajectory and in line weights. None depends on the
scale of the data: the quadratic penalties by their form, and the L1 penalty because its weight is
relative to the image's intensity.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from scantrial.physics.coils import root_sum_of_squares
from scantrial.physics.encoding import Encoding, TrajectoryEncoding
from scantrial.physics.wavelets import from_wavelets, to_wavelets
from scantrial.recon.krylov import largest_eigenvalue, solve

REGULARISATION = 0.01
_ProximalOperator = Callable[[Tensor, float, int], Tensor]  # of images, step size and iteration


def cg_sense(
    encoding: Encoding,
    samples: Tensor,
    regularisation: float = REGULARISATION,
    iterations: int = 20,
) -> Tensor:
    """Reconstruct by CG-SENSE, which minimises |A x - y|^2 + lambda |x|^2.

    Args:
        encoding: The operator A.
        samples: The measured y, in the shape that `encoding.forward` returns.
        regularisation: The weight lambda.
        iterations: The number of conjugate gradient steps.

    Returns:
        (batch, rows, columns) complex images.

    Example:
        >>> encoding = Encoding.of(torch.ones(1, 1, 8, 8), lines=torch.arange(-2, 2))
        >>> samples = encoding.forward(torch.ones(1, 8, 8))
        >>> cg_sense(encoding, samples, regularisation=0.25).abs().mean()  # 1 / (1 + lambda)
        tensor(0.8000)
    """
    return solve(encoding, encoding.adjoint(samples), iterations, regularisation)


def qpls(
    encoding: Encoding,
    samples: Tensor,
    regularisation: float = REGULARISATION,
    iterations: int = 20,
) -> Tensor:
    """Reconstruct by quadratically penalised least squares: minimise |A x - y|^2 + lambda |D x|^2.

    D takes the differences between neighbouring pixels, down and across, with periodic edges.

    Args:
        encoding: The operator A.
        samples: The measured y, in the shape that `encoding.forward` returns.
        regularisation: The weight lambda.
        iterations: The number of conjugate gradient steps.

    Returns:
        (batch, rows, columns) complex images.

    Example:
        >>> encoding = Encoding.of(torch.ones(1, 1, 8, 8), lines=torch.arange(-2, 2))
        >>> samples = encoding.forward(torch.ones(1, 8, 8))
        >>> qpls(encoding, samples).abs().mean().round(decimals=3)  # a flat image has no penalty
        tensor(1.)
    """

    def apply_roughness_penalty(images: Tensor) -> Tensor:
        """Return lambda D^H D x, which is a negative Laplacian."""
        result = images * (4 * regularisation)
        for axis, offset in ((1, 1), (1, -1), (2, 1), (2, -1)):
            result.sub_(images.roll(offset, axis), alpha=regularisation)
        return result

    return solve(encoding, encoding.adjoint(samples), iterations, penalty=apply_roughness_penalty)


def l1_wavelet(
    encoding: Encoding,
    samples: Tensor,
    regularisation: float = REGULARISATION,
    iterations: int | None = None,
    spin: bool = True,
) -> Tensor:
    """Reconstruct by compressed sensing: minimise |A x - y|^2 / 2 + lambda level |W x|_1.

    W is an orthonormal wavelet transform, and the level is that of `image_level`.

    Args:
        encoding: The operator A.
        samples: The measured y, in the shape that `encoding.forward` returns.
        regularisation: The weight lambda.
        iterations: The default is 20 primal-dual steps along a trajectory, and 50 of the cheaper
            FISTA steps for Cartesian sampling.
        spin: Whether to shift the wavelets' grid at each step (cycle spinning), which removes
            blocking artefacts.

    Returns:
        (batch, rows, columns) complex images.

    Example:
        >>> encoding = Encoding.of(torch.ones(1, 1, 16, 16), lines=torch.arange(-4, 4))
        >>> l1_wavelet(encoding, encoding.forward(torch.rand(1, 16, 16))).shape
        torch.Size([1, 16, 16])
    """

    def prox(images: Tensor, step_size: float, iteration: int) -> Tensor:
        shift = (5 * iteration % 16, 7 * iteration // 2 % 16) if spin else (0, 0)
        return _soft_threshold(images, step_size * regularisation, shift)

    adjoint_image = encoding.adjoint(samples)
    level = image_level(encoding, adjoint_image)
    if not isinstance(encoding, TrajectoryEncoding):
        return _fista(encoding, adjoint_image / level, prox, iterations or 50) * level
    step_size = min(max(0.03 / (regularisation or 1e-9), 1), 20)  # a light penalty needs long steps
    samples = samples / level[:, None]
    return _primal_dual(encoding, samples, prox, step_size, iterations or 20) * level


def image_level(encoding: Encoding, adjoint_image: Tensor) -> Tensor:
    """Estimate the typical magnitude of tissue, from one step of CG.

    Args:
        encoding: The operator A.
        adjoint_image: (batch, rows, columns) A^H y.

    Returns:
        (batch, 1, 1) levels, with no gradient. An empty image has the level 1.
    """
    with torch.no_grad():
        magnitude = solve(encoding, adjoint_image, 1).abs()
        peak = magnitude.amax(dim=(1, 2), keepdim=True)
        magnitude = magnitude / peak  # the squares of raw values may not fit in float32
        # The mean is weighted by brightness, so that an empty background does not lower it.
        level = peak * magnitude.square().sum((1, 2), True) / magnitude.sum((1, 2), True)
        return level.nan_to_num(1)


def _fista(
    encoding: Encoding, adjoint_image: Tensor, prox: _ProximalOperator, iterations: int
) -> Tensor:
    """Run FISTA (Beck and Teboulle 2009) from zero."""
    step_size, momentum = 1 / _lipschitz_bound(encoding), 1.0
    image = extrapolated = prox(step_size * adjoint_image, step_size, 0)
    for iteration in range(1, iterations):
        gradient = encoding.normal(extrapolated) - adjoint_image
        previous_image, previous_momentum = image, momentum
        image = prox(extrapolated.sub(gradient, alpha=step_size), step_size, iteration)
        momentum = (1 + math.sqrt(1 + 4 * momentum**2)) / 2
        extrapolated = torch.lerp(image, previous_image, (1 - previous_momentum) / momentum)
    return image


def _primal_dual(
    encoding: TrajectoryEncoding,
    samples: Tensor,
    prox: _ProximalOperator,
    step_size: float,
    iterations: int,
) -> Tensor:
    """Run Chambolle and Pock's method, with k-space preconditioning (Ong, Uecker and Lustig).

    Each sample has a dual step sigma that falls with the density around it. The minimum is the
    same as FISTA's, but a crowded centre of k-space does not limit the step size.
    """
    sigma = _dual_step(encoding) / step_size
    dual_decay = (1 / (1 + sigma)).to(torch.complex64)
    residual_gain = (sigma / (1 + sigma)).to(torch.complex64)
    # The samples are put in the memory order that the operator works in.
    samples = samples.permute(3, 2, 0, 1).contiguous().permute(2, 3, 1, 0)
    dual = samples * -residual_gain
    image = samples.new_zeros(len(samples), *encoding.shape)
    for iteration in range(1, iterations + 1):
        previous_image = image
        image = prox(image.sub(encoding.adjoint(dual), alpha=step_size), step_size, iteration)
        if iteration < iterations:
            residual = encoding.forward(torch.lerp(previous_image, image, 2)) - samples
            dual = torch.addcmul(dual * dual_decay, residual, residual_gain)
    return image


def _lipschitz_bound(encoding: Encoding) -> float:
    """Bound the norm of A^H A for Cartesian sampling: (max RSS of the maps x max weight)^2."""
    norm = float(root_sum_of_squares(encoding.maps.detach()).max())
    if encoding.line_weights is not None:
        norm *= float(encoding.line_weights.detach().abs().max())
    return norm**2 or 1


@torch.no_grad()
def _dual_step(encoding: TrajectoryEncoding) -> Tensor:
    """Return weights P (samples, shots), scaled so that the norm of A^H P A is about 1."""
    # The norm is at most the maps' bound times the norm for one uniform coil, which is cheap.
    uniform_coil = encoding.with_maps(torch.ones_like(encoding.maps[:1, :1]))
    weights = 1 / encoding.density
    start = torch.randn(1, *encoding.shape, 2, generator=torch.Generator().manual_seed(0))
    norm = largest_eigenvalue(
        lambda image: uniform_coil.adjoint(weights * uniform_coil.forward(image)),
        torch.view_as_complex(start).to(weights.device),
        steps=4,
    )
    return weights / (_lipschitz_bound(encoding) * norm)


def _soft_threshold(images: Tensor, threshold: float, shift: tuple[int, int]) -> Tensor:
    """Shrink each wavelet coefficient c to c max(1 - threshold / |c|, 0), on a shifted grid."""
    coefficients = to_wavelets(images.roll(shift, (1, 2)) if any(shift) else images)
    real, imaginary = torch.view_as_real(coefficients).unbind(-1)
    power = torch.addcmul(real * real, imaginary, imaginary).clamp_min(threshold**2 + 1e-30)
    images = from_wavelets(coefficients * (1 - threshold * power.rsqrt()))
    return images.roll((-shift[0], -shift[1]), (1, 2)) if any(shift) else images
