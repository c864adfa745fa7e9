"""The problems on which solvers are timed, and the conjugate gradients that the peers use."""

import bisect
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from scantrial.physics.coils import simulated_sensitivities
from scantrial.physics.encoding import Encoding
from scantrial.protocol.trajectories import spokes
from scantrial.recon.krylov import solve

# These weights are for an orthonormal transform. The NUFFTs of mirtorch and torchkbnufft are half
# as large, so those get a quarter of each.
TIKHONOV, SPARSITY = 4e-3, 8e-3
CG_STEPS, FISTA_STEPS, MAX_PEER_STEPS = 20, 40, 128
TIE_FACTOR = 1.001  # Errors within it count as equal, as happens once both solvers have converged.


@dataclass
class Workload:
    """A phantom of ellipses with a smooth phase, and its noiseless samples.

    Attributes:
        sampling: "radial", "spiral", or Cartesian "lines" or "points".
        phantom: complex (1, size, size).
        maps: complex (1, coils, size, size).
        trajectory: (samples, shots, 2) in cycles/FOV, if the sampling is not Cartesian.
        mask: (size, size), if it is.
    """

    size: int = 320
    coils: int = 8
    sampling: str = "radial"
    device: torch.device | str = "cpu"

    def __post_init__(self):
        rng = np.random.default_rng(0)
        self.phantom = _draw_phantom(self.size, rng).to(self.device)
        self.maps = simulated_sensitivities(self.coils, self.size, self.size)[None].to(self.device)
        self.trajectory = self.mask = None
        if self.sampling in ("radial", "spiral"):
            self.trajectory = _make_trajectory(self.sampling, self.size).to(self.device)
        else:
            self.mask = _draw_mask(self.sampling, self.size, rng).to(self.device)
        self.samples = self.encoding().forward(self.phantom).contiguous()

    def encoding(self):
        """Return a new operator, so that its set-up counts in the time of whoever asks."""
        return Encoding.of(self.maps, trajectory=self.trajectory, mask=self.mask)

    def nrmse(self, image):
        """Return the error at the best scale, since BART's NUFFT has a scale of its own."""
        image, phantom = torch.as_tensor(image).detach().flatten().cfloat(), self.phantom.flatten()
        scaled = image * torch.vdot(image, phantom) / torch.vdot(image, image)
        return float((scaled - phantom).norm() / phantom.norm())

    def trajectory_gradient(self, steps, precondition=True):
        """Differentiate the squared error of scantrial's CG-SENSE by the trajectory.

        Returns:
            The image's NRMSE, and the flattened gradient with respect to `radians`.
        """
        trajectory = self.trajectory.clone().requires_grad_()
        encoding = Encoding.of(self.maps, trajectory=trajectory)
        rhs = encoding.normal(self.phantom)
        image = solve(encoding, rhs, steps, TIKHONOV, precondition=precondition)
        (image - self.phantom).abs().square().sum().backward()
        gradient = trajectory.grad.permute(2, 1, 0).flatten() * self.size / (2 * np.pi)
        return self.nrmse(image), gradient

    @cached_property
    def lipschitz_bound(self):
        """The norm of A^H A by power iteration, with a margin of 5%."""
        encoding, image = self.encoding(), self.phantom
        for _ in range(20):
            image = encoding.normal(image / image.norm())
        return 1.05 * float(image.norm())

    @cached_property
    def radians(self):
        """The trajectory as the peers take it: (1, 2, points) in radians per pixel."""
        return self.trajectory.permute(2, 1, 0).reshape(1, 2, -1) * (2 * np.pi / self.size)


def _draw_phantom(size, rng):
    y, x = np.meshgrid(*[np.linspace(-1, 1, size, endpoint=False)] * 2, indexing="ij")
    image = np.zeros((size, size))
    image[np.hypot(y / 0.9, x / 0.7) < 1] = 1
    image[np.hypot(y / 0.84, x / 0.65) < 1] = 0.4
    for _ in range(25):
        centre, radii = rng.uniform(-0.4, 0.4, 2), rng.uniform(0.03, 0.22, 2)
        is_inside = np.hypot((y - centre[0]) / radii[0], (x - centre[1]) / radii[1]) < 1
        image[is_inside] += rng.uniform(-0.15, 0.25)
    return torch.from_numpy(image * np.exp(0.8j * y + 0.5j * x**2))[None].cfloat()


def _make_trajectory(kind, size):
    """Return 16 spokes, or 32 spiral arms at Nyquist's pitch."""
    if kind == "radial":
        return torch.from_numpy(spokes(np.arange(16) * np.pi / 16, 4 * size) * size / 2).float()
    radius = np.sqrt(np.linspace(0, 1, 4096, endpoint=False))[:, None]
    arms = size / 2 * radius * np.exp(2j * np.pi * (radius * size / 64 + np.arange(32) / 32))
    return torch.view_as_real(torch.from_numpy(arms)).float()


def _draw_mask(kind, size, rng):
    """Return the centre of k-space, and 22% of the other lines or points."""
    distance = np.abs(np.arange(size) - size // 2)
    if kind == "points":
        distance = np.maximum.outer(distance, distance)
    is_measured = (rng.random(distance.shape) < 0.22) | (distance < 12)
    return torch.from_numpy(is_measured).expand(size, size)


def fewest_steps(errors_after, goal):
    """Return the fewest steps after which a peer's errors reach `goal`, up to `MAX_PEER_STEPS`."""

    def is_enough(steps):
        return np.all(errors_after(steps) <= TIE_FACTOR * goal)

    # Most peers need few steps, so the search doubles before it bisects.
    most = next((steps for steps in (8, 16, 32, 64) if is_enough(steps)), MAX_PEER_STEPS)
    return bisect.bisect_left(range(most), True, lo=most // 2, key=is_enough)


def plain_cg(normal, rhs, shift, steps=CG_STEPS, reorthogonalise=False):
    """Solve (normal + shift I) x = rhs by textbook conjugate gradients.

    The peers use it because mirtorch's own is slower, and has no gradient for the trajectory.

    Args:
        reorthogonalise: keep the residuals orthogonal, without which that gradient is wrong.
    """
    solution, residual, direction, basis = 0, rhs, rhs, []
    power = _inner(rhs, rhs).real
    for _ in range(steps):
        if reorthogonalise:
            basis.append(residual / power.sqrt())
        mapped = normal(direction) + shift * direction
        step = power / _inner(direction, mapped).real
        solution, residual = solution + step * direction, residual - step * mapped
        for unit in basis:
            residual = residual - _inner(unit, residual) * unit
        power, previous_power = _inner(residual, residual).real, power
        direction = residual + power / previous_power * direction
    return solution


def _inner(first, second):
    return torch.vdot(first.flatten(), second.flatten())
