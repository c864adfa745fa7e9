"""Trajectories with parameters to learn, and how they are kept within a scanner's limits."""

import numpy as np
import scipy  # which loads each of its parts on first use
import torch
from torch import Tensor, nn
from torch.nn import functional

from scantrial.base.errors import InputError
from scantrial.physics.constants import GAMMA_HZ_T, RASTER_S
from scantrial.protocol.gradients import READOUT_PNS_SHARE, Coordinates, Floats, Readout
from scantrial.protocol.safety.differentiable import differentiable_stimulation_percent
from scantrial.protocol.trajectories import central_sample

_MAX_FIT_ERROR_CYCLES = 0.25  # between a spline and its start, if its kernels are not stated
_CONSTRAINT_WEIGHT = 1e7  # of the penalty, when a learned trajectory is made feasible


def spline_basis(samples: int, kernels: int) -> Floats:
    """Return (samples, kernels) quadratic B-splines on equally spaced knots."""
    time = np.linspace(0, kernels - 2, samples)
    return scipy.interpolate.BSpline.design_matrix(time, np.arange(-2.0, kernels + 1), 2).toarray()


class ParametricTrajectory(nn.Module):
    """A trajectory whose parameters, `values`, are in cycles/FOV.

    Calling it gives the coordinates (samples, shots, 2), in cycles/FOV too.
    """

    def __init__(self, values: Floats, readout: Readout) -> None:
        super().__init__()
        self.values = nn.Parameter(torch.tensor(values, dtype=torch.float32))
        self.readout = readout

    def excess(self, coordinates: Tensor, fraction: float = 0.97) -> Tensor:
        """Return the soft penalty: the mean of relu(load - 1)^2 for each of the limits.

        They are those on gradient, slew, nerve stimulation and reach.

        Args:
            fraction: the part of the scanner's limits that counts as a load of 1. For the
                reach, that is the edge of k-space.
        """
        readout = self.readout
        dwell_s = readout.dwell_s(len(coordinates))
        tesla_s_m = coordinates / coordinates.new_tensor(readout.fov_mm) * (1e3 / GAMMA_HZ_T)
        gradient = tesla_s_m.diff(dim=0) / dwell_s
        loads = (
            gradient.norm(dim=2) * (1e3 / readout.limits.gradient_mt_m / fraction),
            gradient.diff(dim=0).norm(dim=2) / (dwell_s * readout.limits.slew_t_m_s * fraction),
            self._stimulation(gradient, dwell_s) / fraction,
            coordinates.abs() / coordinates.new_tensor(readout.edge),
        )
        return torch.stack([(load - 1).relu().square().mean() for load in loads]).sum()

    def _stimulation(self, tesla_m: Tensor, dwell_s: float) -> Tensor:
        """Return the nerve stimulation over its limit, for gradients (samples, shots, 2)."""
        points = max(round(len(tesla_m) * dwell_s / RASTER_S), 2)
        by_axis = (tesla_m - tesla_m[:1]).permute(1, 2, 0)
        on_raster = functional.interpolate(by_axis, points, mode="linear").permute(2, 0, 1)
        safety = self.readout.safety
        percent = differentiable_stimulation_percent(
            functional.pad(GAMMA_HZ_T * on_raster, (0, 1)), safety
        )
        return percent / (READOUT_PNS_SHARE * safety.max_pns_percent)

    def playable(self) -> Coordinates:
        """Return the nearest trajectory that strictly meets the limits, and move to it."""
        self.cpu()
        learned = self.values.detach().clone()
        for fraction in (0.99, 0.95, 0.9, 0.8, 0.6):
            coordinates = self().detach().numpy()
            if self._loads(coordinates).max() < 1.005:
                break
            self._project(learned, fraction)
        coordinates = self.readout.rasterise(self().detach().numpy())
        # The loads all scale with a shot, so this last step cannot fail. It is
        # judged after rounding, as the model will store it.
        for margin in 1 + 2.0 ** np.arange(-10, 0):
            coordinates = coordinates.astype(np.float32).astype(float)
            if (loads := self._loads(coordinates)).max() <= 1:
                break
            coordinates /= np.where(loads > 1, margin * loads, 1)[:, None]
        return coordinates

    def _loads(self, coordinates: Coordinates) -> Floats:
        """Return (shots,) the largest of the loads on the scanner and the reach."""
        reach = (np.abs(coordinates) / self.readout.edge).max(axis=(0, 2))
        return np.maximum(self.readout.load(coordinates), reach)

    def _project(self, learned: Tensor, fraction: float) -> None:
        """Move the values to the nearest to `learned` that keep within a fraction of the limits."""
        optimiser = torch.optim.LBFGS([self.values], max_iter=150, line_search_fn="strong_wolfe")

        def cost() -> Tensor:
            optimiser.zero_grad()
            distance = (self.values - learned).square().mean()
            total = distance + _CONSTRAINT_WEIGHT * self.excess(self(), fraction)
            total.backward()
            return total

        optimiser.step(cost)


class Splines(ParametricTrajectory):
    """Shots of any shape, each a sum of quadratic B-splines.

    By default a shot has the fewest of 40, 80, 160, ... kernels that fit the start.

    `zoom` is the logarithm of a factor c of at least 1. It enlarges the shots c times, and plays
    only the part of them nearest the centre, root c times more slowly. That trades density for
    reach at an unchanged slew, which no small move of the kernels can do along a spiral.
    """

    knots: Tensor
    step_scale: Tensor

    def __init__(self, start: Coordinates, readout: Readout, kernels: int | None = None) -> None:
        max_kernels = len(start) // 2
        if kernels and kernels > max_kernels:
            raise InputError(f"{kernels} kernels need {2 * kernels} samples a shot. Give fewer.")
        flat = start.reshape(len(start), -1)
        default_counts = sorted({min(40 * 2**doublings, max_kernels) for doublings in range(5)})
        for count in [kernels] if kernels else default_counts:
            basis = spline_basis(len(start), count)
            values = np.linalg.solve(basis.T @ basis, basis.T @ flat)
            if np.abs(basis @ values - flat).max() < _MAX_FIT_ERROR_CYCLES:
                break
        # The centre holds most of the signal, and all that coil maps come from. A step that suits
        # the rim would throw a shot off it for good, so kernels there move more slowly.
        radius = np.linalg.norm(values.reshape(count, -1, 2) / readout.edge, axis=2)
        step_scale = np.clip(2 * radius, 0.05, 1).repeat(2, axis=1)
        super().__init__(values / step_scale, readout)
        self.register_buffer("step_scale", torch.from_numpy(step_scale), persistent=False)
        knots = torch.linspace(0, count - 2, len(start), dtype=torch.float64)
        self.register_buffer("knots", knots, persistent=False)
        self.echo = central_sample(start)
        self.zoom = nn.Parameter(torch.zeros(()), requires_grad=False)

    def forward(self) -> Tensor:
        # The zoom stops at zero, but its gradient passes as if it did not.
        zoom = (self.zoom + (self.zoom.relu() - self.zoom).detach()).double()
        time = self.knots[self.echo] + (self.knots - self.knots[self.echo]) * (-zoom / 2).exp()
        first_kernel = time.detach().long().clamp(0, len(self.values) - 3)
        offset, values = (time - first_kernel)[:, None], self.values * self.step_scale
        weights = (1 - offset) ** 2 / 2, 0.5 + offset - offset**2, offset**2 / 2
        shots = sum(weight * values[first_kernel + step] for step, weight in enumerate(weights))
        return (zoom.exp() * shots).unflatten(1, (-1, 2))


class Rotations(ParametricTrajectory):
    """The starting shots, each rotated about the centre. A value is the arc at k-space's rim."""

    start: Tensor

    def __init__(self, start: Coordinates, readout: Readout) -> None:
        super().__init__(np.zeros(start.shape[1]), readout)
        self.register_buffer("start", torch.from_numpy(start / readout.edge), persistent=False)

    def forward(self) -> Tensor:
        angles = self.values.double() / self.readout.edge.max()
        rotated = torch.view_as_complex(self.start.contiguous()) * torch.exp(1j * angles)
        return torch.view_as_real(rotated) * self.start.new_tensor(self.readout.edge)
