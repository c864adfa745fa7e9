"""Linear changes to a volume's grid and resolution, each written as a matrix along one axis."""

import math
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage, special
from torch import Tensor

Matrix = NDArray[np.float64]  # (new length, old length)
SAME_SIZE_RATIO = (
    1.05  # Slices that are no thicker than this, beside the source's, stay as they are.
)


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


def slice_centres(num_slices: int, ratio: float) -> NDArray[np.float64]:
    """Return the centres of a stack of thicker slices, as positions among the thin ones.

    The two stacks have the same middle. Slices cannot be made thinner than they are.

    Args:
        num_slices: The number of thin slices.
        ratio: The spacing of the thick slices, divided by that of the thin ones.
    """
    if ratio <= SAME_SIZE_RATIO:
        return np.arange(num_slices, dtype=float)
    num_thick = max(round(num_slices / ratio), 1)
    return (num_slices - 1) / 2 + ratio * (np.arange(num_thick) - (num_thick - 1) / 2)


def nearest_thick_slice(num_slices: int, centres: NDArray[np.float64]) -> NDArray[np.int64]:
    """Return (num_slices,) the index of the thick slice that is nearest to each thin one.

    Args:
        num_slices: The number of thin slices.
        centres: (thick slices,) from `slice_centres`.
    """
    return np.searchsorted((centres[1:] + centres[:-1]) / 2, np.arange(num_slices))


def slice_profile(
    num_slices: int, centres: NDArray[np.float64], thickness: float, edge_sd: float
) -> Matrix:
    """Return the weights (thick slices, num_slices) that average thin slices into thick ones.

    The profile is a rectangle convolved with a Gaussian. Each thin slice is taken as uniform.

    Args:
        num_slices: The number of thin slices.
        centres: (thick slices,) from `slice_centres`.
        thickness: The width of the rectangle, in thin slices.
        edge_sd: The Gaussian's standard deviation, in thin slices.
    """
    borders = np.arange(num_slices + 1) - 0.5 - centres[:, None]
    sd = max(edge_sd, 1e-6)

    def edge_integral(position: NDArray[np.float64]) -> NDArray[np.float64]:
        """Integrate a Gaussian-smoothed step up to `position`."""
        z = position / sd
        return sd * (z * special.ndtr(z) + np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi))

    half = max(thickness, 1e-3) / 2
    weights = np.diff(edge_integral(borders + half) - edge_integral(borders - half), axis=1).clip(0)
    return weights / weights.sum(axis=1, keepdims=True)
