"""Where a stack of thick slices lies among thin ones, and how much of each it takes."""

import math

import numpy as np
import scipy  # which loads each of its parts on first use
from numpy.typing import NDArray

# Slices that are no thicker than this, beside the source's, stay as they are.
SAME_SIZE_RATIO = 1.05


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
) -> NDArray[np.float64]:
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
        return sd * (z * scipy.special.ndtr(z) + np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi))

    half = max(thickness, 1e-3) / 2
    weights = np.diff(edge_integral(borders + half) - edge_integral(borders - half), axis=1).clip(0)
    return weights / weights.sum(axis=1, keepdims=True)
