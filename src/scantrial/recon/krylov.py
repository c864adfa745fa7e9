"""Conjugate gradients (CG), with the exact gradient of its n-step result.

Plain CG loses the orthogonality of its directions within twenty steps, even in double precision.
It then converges more slowly, and its unrolled gradient points away from the true one. This module
runs CG in Lanczos's form, x = Q c, and reorthogonalises the basis Q at each step. The gradient
comes from a backward recurrence over that basis, so no step is stored for autograd.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from scantrial.physics.encoding import Encoding, TrajectoryEncoding

HermitianOperator = Callable[[Tensor], Tensor]  # on complex images (batch, rows, columns)

# A new direction that is this short, relative to the operator's norm, is only rounding error.
_BREAKDOWN_TOLERANCE = 3e-6
# A solve has converged once its residual is this small, relative to the right-hand side.
_CONVERGENCE_TOLERANCE = 1e-6


def solve(
    encoding: Encoding,
    rhs: Tensor,
    steps: int,
    shift: Tensor | float = 0.0,
    penalty: HermitianOperator | None = None,
    precondition: bool = True,
) -> Tensor:
    """Solve (A^H A + penalty + shift I) x = rhs by CG from zero, separately for each image.

    The result is differentiable in `rhs`, `shift`, and the encoding's trajectory or line weights.

    Args:
        encoding: The operator A. Its coil maps must not need a gradient.
        rhs: (batch, rows, columns) the right-hand side, usually A^H y.
        steps: The number of CG iterations.
        shift: The scalar weight of Tikhonov regularisation.
        penalty: A further positive semi-definite operator, with no parameters to learn.
        precondition: Whether to use a trajectory's preconditioner. It only speeds the way to the
            same solution, and counts as a constant in the gradient.

    Returns:
        (batch, rows, columns) complex images.
    """
    if encoding.maps.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "The CG solver has no gradient for the coil maps. Build the encoding from "
            "maps.detach()."
        )
    shift = torch.as_tensor(shift, device=rhs.device)
    system = _NormalEquations(encoding, shift, penalty, precondition)
    rhs = system.from_image(rhs.to(torch.complex64))
    solution = _ConjugateGradients.apply(rhs, shift, system.learned_sampling, system, steps)
    return system.to_image(solution)


def largest_eigenvalue(operator: HermitianOperator, start: Tensor, steps: int) -> Tensor:
    """Estimate an operator's largest eigenvalue from below, by Lanczos's method.

    Args:
        operator: The Hermitian operator.
        start: (batch, rows, columns) complex images to start from, such as noise.
        steps: The number of iterations. A few bring the estimate within some percent.

    Returns:
        (batch,) estimates, with no gradient.
    """
    with torch.no_grad():
        return torch.linalg.eigvalsh(_lanczos(operator, start, steps).tridiagonal)[:, -1].float()


@dataclass(frozen=True)
class _LanczosBasis:
    """An orthonormal basis q of the Krylov space of an operator T, in which T is tridiagonal:

    T q[j] = beta[j] q[j - 1] + alpha[j] q[j] + beta[j + 1] q[j + 1]
    """

    vectors: Tensor  # (batch, steps + 1, rows, columns); zero once the solution is exact
    alpha: Tensor  # (batch, steps)
    beta: Tensor  # (batch, steps + 1); the first is the norm of the right-hand side

    @property
    def tridiagonal(self) -> Tensor:
        """(batch, steps, steps) the matrix Q^H T Q, in double precision."""
        upper = torch.diag_embed(self.beta[:, 1:-1].double(), offset=1)
        return torch.diag_embed(self.alpha.double()) + upper + upper.mT


def _per_image(values: Tensor) -> Tensor:
    """Reshape `values` (batch,) to broadcast over images."""
    return values.view(-1, 1, 1)


def _as_real(images: Tensor) -> Tensor:
    """View complex images as flat real vectors, on which torch's kernels are faster."""
    return torch.view_as_real(images).flatten(-3)


def _inner_product(first: Tensor, second: Tensor) -> Tensor:
    """Return Re <first, second> (batch,). A plain sum is cascaded, so it beats BLAS's accuracy."""
    return (_as_real(first) * _as_real(second)).sum(dim=1)


def _reciprocal_or_zero(norms: Tensor) -> Tensor:
    return torch.where(norms > 0, 1 / norms, 0)


def _add_scaled(images: Tensor, others: Tensor, scales: Tensor) -> None:
    """Add `others` times the real `scales` (batch,) to `images`, in place."""
    _as_real(images).addcmul_(_as_real(others), scales[:, None])


def _linear_combination(vectors: Tensor, coefficients: Tensor) -> Tensor:
    """Sum `vectors` (batch, n, rows, columns), weighted by `coefficients` (batch, n)."""
    return (coefficients.to(vectors.dtype)[:, None] @ vectors.flatten(2)).view_as(vectors[:, 0])


def _project_out(images: Tensor, vectors: Tensor) -> Tensor:
    """Make `images` orthogonal to the orthonormal `vectors` (batch, n, rows, columns), in place.

    Returns:
        (batch, n) the coefficients of the components that were removed.
    """
    if not images.is_cpu or images[0].numel() < 2**15:
        coefficients = (images.flatten(1)[:, None].conj() @ vectors.flatten(2).mT)[:, 0].conj()
        images -= _linear_combination(vectors, coefficients)
        return coefficients.resolve_conj()
    coefficients = images.new_empty(vectors.shape[:2])
    # Large vectors go one at a time, so that each is still in the cache when it is subtracted.
    for image, basis, row in zip(images.flatten(1), vectors.flatten(2), coefficients, strict=True):
        for vector, coefficient in zip(basis, row, strict=True):
            image.addcmul_(vector, torch.vdot(vector, image, out=coefficient), value=-1)
    return coefficients


def _lanczos(operator: HermitianOperator, rhs: Tensor, steps: int) -> _LanczosBasis:
    """Run Lanczos's iteration from `rhs` (batch, rows, columns), with full reorthogonalisation."""
    batch = len(rhs)
    vectors = rhs.new_empty(batch, steps + 1, *rhs.shape[1:])
    alpha, beta = rhs.real.new_zeros(batch, steps), rhs.real.new_zeros(batch, steps + 1)
    # The peak is divided out first, because the squares of raw values may not fit in float32.
    peak = _as_real(rhs.resolve_conj().contiguous()).abs().amax(dim=1)
    direction = (rhs * _per_image(_reciprocal_or_zero(peak))).contiguous()
    for step in range(steps + 1):
        norm = _inner_product(direction, direction).sqrt()
        norm.masked_fill_(norm <= _BREAKDOWN_TOLERANCE * alpha.abs().amax(dim=1), 0)
        beta[:, step] = norm
        current = vectors[:, step]
        torch.mul(_as_real(direction), _reciprocal_or_zero(norm)[:, None], out=_as_real(current))
        if step == steps:
            break
        direction = operator(current).contiguous()
        if step > 0:
            _add_scaled(direction, vectors[:, step - 1], -norm)
        alpha[:, step] = _inner_product(current, direction)
        _add_scaled(direction, current, -alpha[:, step])
        _project_out(direction, vectors[:, : step + 1])
    beta[:, 0] *= peak
    return _LanczosBasis(vectors, alpha, beta)


class _TapeEntry(NamedTuple):
    """What one application of the normal equations must keep for their parameters' gradients."""

    image: Tensor | None  # if the shift needs a gradient
    record: list[Tensor] | None  # from `Encoding.record`, if the sampling needs a gradient


class _NormalEquations:
    """The operator T = A^H A + penalty + shift I.

    It acts on filtered spectra if there is a preconditioner, and otherwise on images. Each call
    leaves an entry on `tape`, for the backward pass.
    """

    def __init__(
        self,
        encoding: Encoding,
        shift: Tensor,
        penalty: HermitianOperator | None,
        precondition: bool,
    ) -> None:
        self.encoding, self.shift, self.penalty = encoding, shift, penalty
        self.preconditioner = None
        if precondition and isinstance(encoding, TrajectoryEncoding):
            self.preconditioner = encoding.preconditioner
        self.learned_sampling = encoding.learned_sampling if torch.is_grad_enabled() else None
        self.learns_shift = torch.is_grad_enabled() and shift.requires_grad
        self.tape: list[_TapeEntry] = []

    @property
    def learns_line_weights(self) -> bool:
        return self.learned_sampling is not None and self.encoding.line_weights is not None

    def to_image(self, vector: Tensor) -> Tensor:
        if self.preconditioner is None:
            return vector
        return torch.fft.ifft2(vector * self.preconditioner, norm="ortho")

    def from_image(self, image: Tensor) -> Tensor:
        """Apply the adjoint of `to_image`."""
        if self.preconditioner is None:
            return image
        return torch.fft.fft2(image, norm="ortho") * self.preconditioner

    def tape_entry(self, image: Tensor) -> _TapeEntry:
        record = None if self.learned_sampling is None else self.encoding.record(image)
        return _TapeEntry(image if self.learns_shift else None, record)

    def __call__(self, vector: Tensor) -> Tensor:
        image = self.to_image(vector)
        entry = self.tape_entry(image)
        self.tape.append(entry)
        if entry.record is None:
            result = self.encoding.normal(image)
        else:
            result = self.encoding.normal_from_record(entry.record)
        _as_real(result).addcmul_(_as_real(image), self.shift)
        if self.penalty is not None:
            result.add_(self.penalty(image))
        return self.from_image(result)

    def gradients(self, left: _TapeEntry, right: _TapeEntry) -> tuple[Tensor | int, Tensor | int]:
        """Differentiate Re <left, T right> by the shift and by the sampling. A constant gets 0."""
        grad_shift: Tensor | int = 0
        grad_sampling: Tensor | int = 0
        if left.image is not None and right.image is not None:
            grad_shift = _inner_product(left.image, right.image).sum()
        if left.record is not None and right.record is not None:
            grad_sampling = self.encoding.normal_gradient(left.record, right.record)
        return grad_shift, grad_sampling


def _split_off_converged(
    system: _NormalEquations, grad_output: Tensor, beta: Tensor, coefficients: Tensor
) -> tuple[Tensor, Tensor | int]:
    """Differentiate the images whose solve has converged implicitly, as x = T^-1 rhs.

    With one coil and weights of 0 and 1, CG is exact after a single step. Any change of a weight
    would make it use its remaining steps, so the basis that it did build says nothing about the
    gradient for that weight. The exact solution's gradient is then the right one.

    Returns:
        `grad_output` with the converged images zeroed, and T^-1 `grad_output` for those images.
    """
    residual_norm = (beta[:, -1] * coefficients[:, -1]).abs()
    has_converged = _per_image(residual_norm <= _CONVERGENCE_TOLERANCE * beta[:, 0])
    if has_converged.is_cpu and not has_converged.any():  # asking a GPU would make the host wait
        return grad_output, 0
    steps = coefficients.shape[1]
    basis = _lanczos(system, grad_output.where(has_converged, 0), steps)
    del system.tape[-steps:]
    # Without regularisation T may be singular, so this takes the solution of least norm.
    inverse = torch.linalg.pinv(basis.tridiagonal, rtol=_BREAKDOWN_TOLERANCE, hermitian=True)
    dual = _linear_combination(basis.vectors[:, :-1], inverse[:, :, 0] * basis.beta[:, :1])
    return grad_output.masked_fill(has_converged, 0), dual


class _ConjugateGradients(torch.autograd.Function):
    """The n-step solution x = Q (Q^H T Q)^-1 Q^H rhs, for the Lanczos basis Q.

    `shift` and `sampling` are already part of `system`. They are arguments so that autograd
    routes their gradients.
    """

    @staticmethod
    def forward(
        ctx: Any,
        rhs: Tensor,
        shift: Tensor,
        sampling: Tensor | None,
        system: _NormalEquations,
        steps: int,
    ) -> Tensor:
        basis = _lanczos(system, rhs, steps)
        # Steps after an exact solution leave empty rows, which get a 1 to stay invertible.
        padding = torch.diag_embed(basis.beta[:, :-1] == 0).double()
        ctx.system, ctx.inverse = system, torch.linalg.inv(basis.tridiagonal + padding)
        ctx.coefficients = (ctx.inverse[:, :, 0] * basis.beta[:, :1]).float()
        solution = _linear_combination(basis.vectors[:, :-1], ctx.coefficients)
        ctx.save_for_backward(solution, basis.vectors, basis.alpha, basis.beta)
        return solution

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | int | None, ...]:
        system, coefficients = ctx.system, ctx.coefficients
        solution, vectors, alpha, beta = ctx.saved_tensors
        steps, last_vector = alpha.shape[1], vectors[:, -1]
        if len(system.tape) != steps:
            raise RuntimeError(
                "The gradient of a CG solve can be taken only once. Sum the losses before calling "
                "backward(), or solve again."
            )
        if system.learns_line_weights:
            grad_output, implicit_dual = _split_off_converged(
                system, grad_output, beta, coefficients
            )

        # The residual is orthogonal to the basis. Differentiating that condition gives one term as
        # if the basis were fixed (`dual`), and one for each basis vector's change (`cotangent`).
        dual_residual = grad_output.resolve_conj().clone(memory_format=torch.contiguous_format)
        projection = _project_out(dual_residual, vectors[:, :-1]).to(torch.complex128)
        dual_coefficients = (ctx.inverse.to(projection.dtype) @ projection[:, :, None])[:, :, 0]
        dual_coefficients = dual_coefficients.to(vectors.dtype)
        dual = _linear_combination(vectors[:, :-1], dual_coefficients)
        if system.learns_line_weights:
            dual += implicit_dual
        dual_residual.addcmul_(last_vector, _per_image(-beta[:, -1] * dual_coefficients[:, -1]))
        residual_terms = -beta[:, -1:] * coefficients[:, -1:] * dual_coefficients.conj()

        system.tape.pop()  # the last basis vector has no cotangent to be paired with
        grad_shift, grad_sampling = system.gradients(
            system.tape_entry(system.to_image(-dual)), system.tape_entry(system.to_image(solution))
        )
        previous: list[Tensor] = []  # the two cotangents that were computed last
        for step in reversed(range(steps)):
            if previous:
                cotangent = system(previous[-1])
                # That call's entry now lies on top of the entry for this step's basis vector.
                shift_term, sampling_term = system.gradients(system.tape.pop(), system.tape.pop())
                grad_shift, grad_sampling = grad_shift + shift_term, grad_sampling + sampling_term
            else:
                cotangent = torch.zeros_like(dual_residual)
            _add_scaled(cotangent, dual_residual, coefficients[:, step])
            cotangent.addcmul_(last_vector, _per_image(residual_terms[:, step]))
            if previous:
                _add_scaled(cotangent, previous[-1], -alpha[:, step])
            if len(previous) > 1:
                _add_scaled(cotangent, previous[-2], -beta[:, step + 1])
            _project_out(cotangent, vectors[:, : step + 1])
            _as_real(cotangent).mul_(_reciprocal_or_zero(beta[:, step, None]))
            previous = [*previous[-1:], cotangent]
        return (
            dual + previous[-1],
            grad_shift if ctx.needs_input_grad[1] else None,
            grad_sampling if ctx.needs_input_grad[2] else None,
            None,
            None,
        )
