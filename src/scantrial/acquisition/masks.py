"""Cartesian masks. A mask is the sorted lines to measure, as offsets from DC.

Each function picks exactly `count` of the `available` lines, which are consecutive.
"""

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.int64]


def line_budget(rate: float, available: Mask) -> int:
    """The whole number of lines nearest to this share of those available, and at least one."""
    return max(int(rate * len(available) + 0.5), 1)


def centre(available: Mask, count: int) -> Mask:
    """The lines nearest to DC."""
    return np.sort(available[np.argsort(np.abs(available), kind="stable")[:count]])


def equispaced(available: Mask, count: int) -> Mask:
    """Lines through DC at the widest equal spacing that fits."""
    return centre(available[available % (len(available) // count) == 0], count)


def random(available: Mask, count: int, centre_share: float, rng: np.random.Generator) -> Mask:
    """A central block, and the rest drawn with a chance that falls linearly to the edge."""
    block = centre(available, int(centre_share * count + 0.5))
    if len(block) == count:
        return block
    others = np.setdiff1d(available, block, assume_unique=True)
    weights = np.abs(available).max() + 1.0 - np.abs(others)
    drawn = rng.choice(others, count - len(block), replace=False, p=weights / weights.sum())
    return np.sort(np.concatenate([block, drawn]))
