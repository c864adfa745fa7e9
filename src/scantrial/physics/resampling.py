"""Linear changes to a volume's grid and resolution, each written as a matrix along one axis."""

import math
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

Matrix = NDArray[np.float64]  # (new length, old length)


def apply_along_axes(volume: Tensor, slices: Matrix, rows: Matrix, columns: Matrix) -> Tensor:
    """Apply a matrix to each axis of a volume.

    Args:
        volume: (slices, rows, columns).
        slices: (new slices, slices).
        rows: (new rows, rows).
        columns: (new columns, columns).
    """
    through, down, across = (
        torch.from_numpy(matrix).to(volume.dtype) for matrix in (slices, rows, columns)
    )
    if not torch.equal(through, torch.eye(len(through))):
        volume = (through @ volume.flatten(1)).unflatten(1, volume.shape[1:])
    return down @ (volume @ across.T)


@lru_cache(maxsize=64)
def sinc_matrix(old_size: int, new_size: int, max_frequencies: float = math.inf) -> Matrix:
    """Return the matrix (new_size, old_size) of sinc interpolation over the same field of view.

    Intensities are unchanged, and so is the position of pixel n // 2.

    Args:
        old_size: The number of pixels before.
        new_size: The number of pixels after.
        max_frequencies: The width of the central part of k-space to keep, in samples.
    """
    if old_size == new_size <= max_frequencies:
        return np.eye(old_size)
    size = min(old_size, new_size)
    frequencies = np.arange(size) - size // 2
    window = np.clip(max_frequencies / 2 + 0.5 - np.abs(frequencies), 0, 1)
    new_basis, old_basis = (
        np.exp(2j * math.pi / n * np.outer(np.arange(n) - n // 2, frequencies))
        for n in (new_size, old_size)
    )
    return np.ascontiguousarray(((new_basis * window) @ old_basis.conj().T).real) / old_size


@lru_cache(maxsize=64)
def gaussian_matrix(length: int, sd: float) -> Matrix:
    """Return the matrix (length, length) of Gaussian smoothing, with the edge pixels repeated.

    Args:
        length: The number of pixels.
        sd: The Gaussian's standard deviation, in pixels.
    """
    if sd < 0.05:
        return np.eye(length)
    return ndimage.gaussian_filter1d(np.eye(length), sd, axis=0, mode="nearest")
