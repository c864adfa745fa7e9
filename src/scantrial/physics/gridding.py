"""Density compensation and gridding reconstruction, for non-Cartesian samples.

Positions are in cycles/FOV, down and across the image. A cell is one step of the Cartesian grid.
"""

import math

import numpy as np
import torch
from scipy import spatial
from torch import Tensor

from scantrial.physics.nufft import Nufft


def density_weights(points: Tensor) -> Tensor:
    """Return density compensation weights, from a Delaunay triangulation of the samples.

    Each triangle gives a third of its area to each corner. Repeated samples divide their area.

    Args:
        points: (points, 2) positions in cycles/FOV, on the CPU.

    Returns:
        (points,) the area of k-space that each sample stands for, in cells.
    """
    unique_points, inverse, repeats = np.unique(
        points.double().numpy().round(4), axis=0, return_inverse=True, return_counts=True
    )
    triangles = spatial.Delaunay(unique_points, qhull_options="QJ").simplices
    thirds = np.abs(np.linalg.det(np.diff(unique_points[triangles], axis=1))) / 6
    areas = np.bincount(triangles.ravel(), thirds.repeat(3), len(unique_points)) / repeats
    return torch.from_numpy(areas[inverse.ravel()]).float()


def _bilinear_weights(points: Tensor, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Return the weights and flat indices, both (2, 2, points), of the cells around each point.

    The grid is periodic, with DC at index 0.
    """
    corner = points.detach().float().floor()
    down, across = (torch.stack([1 - offset, offset]) for offset in (points.float() - corner).T)
    rows, columns = (
        torch.stack([first, first + 1]) % length
        for first, length in zip(corner.long().T, shape, strict=True)
    )
    return down[:, None] * across, rows[:, None] * shape[1] + columns


def sample_density(points: Tensor, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Count the samples per cell, with bilinear weights.

    This is quick, and unlike an area it ignores gaps that are wider than a cell.

    Args:
        points: (points, 2) positions in cycles/FOV.
        shape: The image's (rows, columns).

    Returns:
        The density on the grid (rows, columns), with DC at index 0, and at each point (points,).
    """
    weights, cells = _bilinear_weights(points, shape)
    counts = weights.new_zeros(math.prod(shape)).index_add_(0, cells.flatten(), weights.flatten())
    return counts.view(shape), (counts.take(cells) * weights).sum(dim=(0, 1))


def sample_areas(trajectory: Tensor, shape: tuple[int, int], iterations: int = 4) -> Tensor:
    """Return differentiable density compensation weights, by Pipe and Menon's iteration.

    Each step is w <- w / (w * C), a convolution with a kernel C about a cell wide, on a grid twice
    as fine. No sample stands for more than a strip one cell wide along the trajectory, so the edge
    of k-space and its gaps do not cause ringing.

    Args:
        trajectory: (samples, shots, 2) positions in cycles/FOV.
        shape: The image's (rows, columns).
        iterations: The number of steps.

    Returns:
        (samples, shots) the area of k-space that each sample stands for, in cells.
    """
    points = trajectory.flatten(0, 1)
    # A grid that just holds the points saves a CPU work. A GPU would lose more by reporting it.
    k_max = (points.detach().abs().amax(dim=0) + 3).tolist() if points.is_cpu else shape
    rows, columns = (2 * min(2 * math.ceil(k), n) for k, n in zip(k_max, shape, strict=True))
    weights, cells = _bilinear_weights(2 * points, (rows, columns))
    areas = weights.new_ones(len(points))
    for _ in range(iterations):
        grid = weights.new_zeros(rows * columns)
        grid = grid.index_add(0, cells.flatten(), (weights * areas).flatten()).view(rows, columns)
        for axis in (0, 1):
            grid = grid + (grid.roll(1, axis) + grid.roll(-1, axis)) / 2
        areas = areas / (grid.take(cells) * weights).sum(dim=(0, 1))
    step_lengths = (torch.gradient(trajectory, dim=0)[0].square().sum(dim=2) + 1e-6).sqrt()
    return areas.view_as(step_lengths).minimum(step_lengths.float())


def adjoint_nufft(samples: Tensor, points: Tensor, shape: tuple[int, int]) -> Tensor:
    """Return the adjoint NUFFT (channels, rows, columns) of each channel, with no gradient.

    Args:
        samples: (channels, points), already multiplied by any density compensation.
        points: (points, 2) positions in cycles/FOV.
        shape: The image's (rows, columns).
    """
    plan = Nufft(points, shape)
    apodisation = plan.apodisation.to(torch.complex64).expand(len(samples), 1, -1, -1)
    return plan.spread(samples.T[:, :, None], apodisation)
