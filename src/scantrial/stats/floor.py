"""The floor: what a slice's position gives away before anything is measured."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

_BINS = 100


def score_by_position(
    known_position: NDArray[np.float64],
    known_truth: NDArray[np.float64],
    position: NDArray[np.float64],
) -> NDArray[np.float64]:
    """The smoothed share of positives among known slices at each `position` (0 to 1)."""
    positives, slices = (
        ndimage.gaussian_filter1d(np.histogram(known_position, _BINS, (0, 1), weights=w)[0], 5)
        for w in (known_truth, np.ones_like(known_truth))
    )
    share = (positives + 1e-6 * known_truth.mean()) / (slices + 1e-6)
    return np.interp(position, (np.arange(_BINS) + 0.5) / _BINS, share)
