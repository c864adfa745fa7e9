"""A direct image from samples off the grid: their density-weighted adjoint DFT, done exactly."""

import math

import numpy as np
import torch
from scipy import spatial
from torch import Tensor


def density_weights(trajectory: Tensor) -> Tensor:
    """The area of k-space that each of the samples (n, 2), in cycles/FOV, stands for.

    The plane is tiled with triangles between samples, and each gives a third to each corner.
    """
    places, copy_of, copies = np.unique(
        trajectory.double().numpy().round(4), axis=0, return_inverse=True, return_counts=True
    )
    corners = spatial.Delaunay(places, qhull_options="QJ").simplices
    thirds = np.abs(np.linalg.det(np.diff(places[corners], axis=1))) / 6
    areas = np.bincount(corners.ravel(), thirds.repeat(3), len(places)) / copies
    return torch.from_numpy(areas[copy_of.ravel()]).float()


def adjoint_dft(samples: Tensor, trajectory: Tensor, shape: tuple[int, int]) -> Tensor:
    """Images (coils, rows, columns) from `samples` (coils, n) at `trajectory` (n, 2) in cycles/FOV.

    On the points of the grid this equals `to_image`, scale included.
    """
    images = samples.new_zeros(len(samples), *shape)
    for values, places in zip(samples.split(4096, 1), trajectory.split(4096), strict=True):
        down, across = (
            torch.exp(2j * math.pi / n * torch.outer(k, torch.arange(n) - n // 2))
            for k, n in zip(places.T, shape, strict=True)
        )
        for image, coil in zip(images, values, strict=True):
            image.addmm_(down.T * coil, across)
    return images / math.sqrt(math.prod(shape))
