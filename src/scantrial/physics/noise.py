"""Estimates of the signal and noise levels of magnitude images, in the images' units."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy import special

Images = NDArray[np.float32]  # (slices, rows, columns)

_HALF_NORMAL_MEDIAN = 0.6745  # the median of |x|, for normal x with a standard deviation of 1


def foreground_level(images: Images) -> float:
    """Return the threshold between tissue and air, which lies halfway between their means.

    Args:
        images: (slices, rows, columns) magnitudes.
    """
    values = _subsample(images)
    # Clipping keeps a bright lesion or a rim of fat from becoming the upper class.
    values = np.minimum(values, np.percentile(values, 95) or values.max())
    threshold = values.mean()
    for _ in range(8):
        is_above = values > threshold
        if is_above.all() or not is_above.any():
            break
        threshold = (values[is_above].mean() + values[~is_above].mean()) / 2
    return float(threshold)


def tissue_level(images: Images) -> float:
    """Return the median of the foreground. In a brain, that is about the level of white matter.

    Args:
        images: (slices, rows, columns) magnitudes.
    """
    values = _subsample(images)
    return float(np.median(values[values >= min(foreground_level(images), values.max())]))


def _subsample(images: Images) -> NDArray[np.float64]:
    """Take about 100,000 voxels, at a stride that has no factor in common with a row's length."""
    stride = max(images.size // 100_000, 1)
    while math.gcd(stride, images.shape[-1]) > 1:
        stride += 1
    return images.flat[::stride].astype(float)


def noise_sd(images: Images) -> float:
    """Estimate the standard deviation of the noise within tissue.

    The estimate comes from the finest diagonal Haar wavelet, (a - b - c + d) / 2 over each 2 x 2
    pixels, in the patches where anatomy adds least to it. Air may have been zeroed, so it only sets
    a ceiling. Noise that has been smoothed is underestimated.

    Args:
        images: (slices, rows, columns) magnitudes.

    Returns:
        The standard deviation, or 0 if no patch of 6 x 6 pixels lies within tissue.
    """
    rows, columns = (length // 6 * 6 for length in images.shape[1:])
    a, b, c, d = (images[:, i:rows:2, j:columns:2].astype(float) for i, j in np.ndindex(2, 2))
    by_patch = (len(images), rows // 6, 3, columns // 6, 3)
    threshold = foreground_level(images)
    is_tissue = (a + b + c + d > 4 * threshold).reshape(by_patch).all(axis=(2, 4))
    power = ((a - b - c + d) ** 2 / 4).reshape(by_patch).mean(axis=(2, 4))[is_tissue]
    if not len(power):
        return 0.0
    # For pure noise, a patch's power is sd^2 times a chi-squared of 9 degrees of freedom, over 9.
    sd = math.sqrt(np.quantile(power, 0.2) / (special.chdtri(9, 0.8) / 9))
    is_air = images < threshold
    air_level = np.median(images[is_air]) if is_air.any() else 0
    return min(sd, float(air_level) / _HALF_NORMAL_MEDIAN) if air_level > 0.02 * sd else sd
