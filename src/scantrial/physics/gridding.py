"""How densely samples off the grid lie, and the direct image that follows from that."""

import math

import numpy as np
import torch
from scipy import spatial
from torch import Tensor

from scantrial.physics.nufft import Nufft


def density_weights(points: Tensor) -> Tensor:
    """The area of k-space that each of the samples (n, 2), in cycles/FOV, stands for.

    The plane is tiled with triangles between samples, and each gives a third to each corner.
    """
    places, copy_of, copies = np.unique(
        points.double().numpy().round(4), axis=0, return_inverse=True, return_counts=True
    )
    corners = spatial.Delaunay(places, qhull_options="QJ").simplices
    thirds = np.abs(np.linalg.det(np.diff(places[corners], axis=1))) / 6
    areas = np.bincount(corners.ravel(), thirds.repeat(3), len(places)) / copies
    return torch.from_numpy(areas[copy_of.ravel()]).float()


def _corners(points: Tensor, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Bilinear shares (2, 2, n) of the cells (2, 2, n) round each point, with DC at index 0."""
    corner = points.detach().float().floor()
    down, across = (torch.stack([1 - part, part]) for part in (points.float() - corner).T)
    rows, columns = (
        torch.stack([first, first + 1]) % length
        for first, length in zip(corner.long().T, shape, strict=True)
    )
    return down[:, None] * across, rows[:, None] * shape[1] + columns


def sample_density(points: Tensor, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Samples per cell: on the Cartesian grid (DC at index 0), and around each of `points` (n, 2).

    A count under bilinear weights: quick, and unlike an area it ignores gaps wider than a cell.
    """
    shares, cells = _corners(points, shape)
    counts = shares.new_zeros(shape[0] * shape[1]).index_add_(0, cells.flatten(), shares.flatten())
    return counts.view(shape), (counts.take(cells) * shares).sum(dim=(0, 1))


def sample_areas(trajectory: Tensor, shape: tuple[int, int], rounds: int = 4) -> Tensor:
    """(samples, shots) the cells of k-space that each sample stands for, differentiably.

    Pipe and Menon's iteration, under a kernel of about a cell on a grid twice as fine. No sample
    stands for more than a strip of one cell along its path, so the rim and gaps do not ring.
    """
    points = trajectory.flatten(0, 1)
    # A grid that just holds them spares a CPU work. A GPU would lose more in saying its size.
    reach = (points.detach().abs().amax(dim=0) + 3).tolist() if points.is_cpu else shape
    rows, columns = (2 * min(2 * math.ceil(k), n) for k, n in zip(reach, shape, strict=True))
    shares, cells = _corners(2 * points, (rows, columns))
    areas = shares.new_ones(len(points))
    for _ in range(rounds):
        grid = shares.new_zeros(rows * columns).index_add(
            0, cells.flatten(), (shares * areas).flatten()
        )
        grid = grid.view(rows, columns)
        for axis in (0, 1):
            grid = grid + (grid.roll(1, axis) + grid.roll(-1, axis)) / 2
        areas = areas / (grid.take(cells) * shares).sum(dim=(0, 1))
    strips = (torch.gradient(trajectory, dim=0)[0].square().sum(dim=2) + 1e-6).sqrt()
    return areas.view_as(strips).minimum(strips.float())


def gridded(samples: Tensor, points: Tensor, shape: tuple[int, int]) -> Tensor:
    """The adjoint transform (channels, rows, columns) of `samples` (channels, n) at `points`."""
    plan = Nufft(points, shape)
    taper = plan.taper.to(torch.complex64).expand(len(samples), 1, -1, -1)
    return plan.spread(samples.T[:, :, None], taper)
