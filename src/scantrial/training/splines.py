"""Trajectories with parameters to learn, and how they are kept within a scanner's limits."""

import numpy as np
import scipy  # which loads each of its parts on first use
import torch
from torch import Tensor, nn

from scantrial.base.errors import InputError
from scantrial.physics.off_resonance import GAMMA_HZ_T
from scantrial.protocol.gradients import Coordinates, Floats, Readout

_FIT_CYCLES = 0.25  # how near its start a spline must come, where its kernels are not stated


def spline_basis(samples: int, kernels: int) -> Floats:
    """(samples, kernels) quadratic B-splines on equally spaced knots."""
    time = np.linspace(0, kernels - 2, samples)
    return scipy.interpolate.BSpline.design_matrix(time, np.arange(-2.0, kernels + 1), 2).toarray()


class Parametric(nn.Module):
    """Calling it gives (samples, shots, 2) in cycles/FOV. `values` are in cycles/FOV too."""

    def __init__(self, values: Floats, readout: Readout) -> None:
        super().__init__()
        self.values = nn.Parameter(torch.tensor(values, dtype=torch.float32))
        self.readout = readout

    def excess(self, coordinates: Tensor, share: float = 0.97) -> Tensor:
        """The soft penalty: mean squared excess over `share` of the gradient and slew limits, and
        over the edge of k-space. Each is relative to its limit."""
        readout = self.readout
        dwell = readout.dwell_s(len(coordinates))
        tesla_s_m = coordinates / coordinates.new_tensor(readout.fov_mm) * (1e3 / GAMMA_HZ_T)
        gradient = tesla_s_m.diff(dim=0) / dwell
        loads = (
            gradient.norm(dim=2) * (1e3 / readout.limits.gradient_mt_m / share),
            gradient.diff(dim=0).norm(dim=2) / (dwell * readout.limits.slew_t_m_s * share),
            coordinates.abs() / coordinates.new_tensor(readout.edge),
        )
        return torch.stack([(load - 1).relu().square().mean() for load in loads]).sum()

    def playable(self) -> Coordinates:
        """The nearest trajectory that strictly meets the limits. The parameters move to it."""
        self.cpu()
        learned = self.values.detach().clone()
        for share in (0.99, 0.95, 0.9, 0.8, 0.6):
            coordinates = self().detach().numpy()
            if self._loads(coordinates).max() < 1.005:
                break
            self._settle(learned, share)
        coordinates = self.readout.played(self().detach().numpy())
        # Gradient, slew and reach all scale with a shot, so this last step cannot fail. It is
        # judged after rounding, as the model will store it.
        for spare in 1 + 2.0 ** np.arange(-10, 0):
            coordinates = coordinates.astype(np.float32).astype(float)
            if (loads := self._loads(coordinates)).max() <= 1:
                break
            coordinates /= np.where(loads > 1, spare * loads, 1)[:, None]
        return coordinates

    def _loads(self, coordinates: Coordinates) -> Floats:
        reach = (np.abs(coordinates) / self.readout.edge).max(axis=(0, 2))
        return np.maximum(self.readout.load(coordinates), reach)

    def _settle(self, learned: Tensor, share: float) -> None:
        optimiser = torch.optim.LBFGS([self.values], max_iter=150, line_search_fn="strong_wolfe")

        def cost() -> Tensor:
            optimiser.zero_grad()
            total = (self.values - learned).square().mean() + 1e7 * self.excess(self(), share)
            total.backward()
            return total

        optimiser.step(cost)


class Splines(Parametric):
    """Free-form shots. Without `kernels`, the fewest of 40, 80, 160, ... that fit the start.

    `zoom` is the logarithm of a factor c of at least 1. It enlarges the shots c times, and plays
    only the part of them nearest the centre, root c times more slowly. That trades density for
    reach at an unchanged slew, which no small move of the kernels can do along a spiral.
    """

    knots: Tensor
    pace: Tensor

    def __init__(self, start: Coordinates, readout: Readout, kernels: int | None = None) -> None:
        most = len(start) // 2
        if kernels and kernels > most:
            raise InputError(f"{kernels} kernels need {2 * kernels} samples a shot. Give fewer.")
        flat = start.reshape(len(start), -1)
        for count in [kernels] if kernels else sorted({min(40 * 2**n, most) for n in range(5)}):
            basis = spline_basis(len(start), count)
            values = np.linalg.solve(basis.T @ basis, basis.T @ flat)
            if np.abs(basis @ values - flat).max() < _FIT_CYCLES:
                break
        # The centre holds most of the signal, and all that coil maps come from. A step that suits
        # the rim would throw a shot off it for good, so kernels there move more slowly.
        radius = np.linalg.norm(values.reshape(count, -1, 2) / readout.edge, axis=2)
        pace = np.clip(2 * radius, 0.05, 1).repeat(2, axis=1)
        super().__init__(values / pace, readout)
        self.register_buffer("pace", torch.from_numpy(pace), persistent=False)
        knots = torch.linspace(0, count - 2, len(start), dtype=torch.float64)
        self.register_buffer("knots", knots, persistent=False)
        self.echo = int(np.linalg.norm(start, axis=2).mean(axis=1).argmin())
        self.zoom = nn.Parameter(torch.zeros(()), requires_grad=False)

    def forward(self) -> Tensor:
        zoom = (self.zoom + (self.zoom.relu() - self.zoom).detach()).double()
        time = self.knots[self.echo] + (self.knots - self.knots[self.echo]) * (-zoom / 2).exp()
        first = time.detach().long().clamp(0, len(self.values) - 3)
        part, values = (time - first)[:, None], self.values * self.pace
        shares = (1 - part) ** 2 / 2, 0.5 + part - part**2, part**2 / 2
        shots = sum(share * values[first + step] for step, share in enumerate(shares))
        return (zoom.exp() * shots).unflatten(1, (-1, 2))


class Rotations(Parametric):
    """The starting shots, each turned about the centre. A value is the arc at k-space's rim."""

    start: Tensor

    def __init__(self, start: Coordinates, readout: Readout) -> None:
        super().__init__(np.zeros(start.shape[1]), readout)
        self.register_buffer("start", torch.from_numpy(start / readout.edge), persistent=False)

    def forward(self) -> Tensor:
        angles = self.values.double() / self.readout.edge.max()
        turned = torch.view_as_complex(self.start.contiguous()) * torch.exp(1j * angles)
        return torch.view_as_real(turned) * self.start.new_tensor(self.readout.edge)
