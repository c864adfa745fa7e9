"""An image's true resolution, where a scanner has interpolated it by zero-padding k-space."""

import numpy as np
from numpy.typing import NDArray

_MIN_CLIFF_DB = 6  # a smaller drop in the spectrum may come from the anatomy


def signal_extent(images: NDArray[np.floating]) -> int:
    """Return the outermost line of k-space that holds signal, as an offset from DC.

    Scanners interpolate by zero-padding, and a sampling rate that counts the padding flatters a
    short scan. Taking the magnitude smears the edge of the padding, but leaves a cliff in the
    spectrum that is far steeper than the anatomy's decay. If there is no cliff, every line counts.

    Args:
        images: (..., slices, rows, columns) magnitudes.
    """
    columns = images.shape[-1]
    window = columns // 32
    if window < 2:
        return columns // 2
    planes = images.reshape(-1, *images.shape[-2:])
    planes = planes[:: max(len(planes) // 16, 1)]
    power = np.mean(np.abs(np.fft.rfft(planes)) ** 2, axis=(0, 1), dtype=float)
    power_db = 10 * np.log10(power + 1e-9 * power.max() + 1e-300)
    candidates = np.arange(columns // 8, int(0.4 * columns))
    drops_db = [
        power_db[line - window : line].min() - power_db[line + window // 2 :].max()
        for line in candidates
    ]
    if max(drops_db) < _MIN_CLIFF_DB:
        return columns // 2
    cliff = int(candidates[np.argmax(drops_db)])
    near_cliff_db = power_db[cliff - 1 : cliff + window // 2 + 1]
    return cliff - 1 + int(np.argmin(np.diff(near_cliff_db)))
