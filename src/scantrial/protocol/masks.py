"""Cartesian masks. A mask is the sorted lines to measure, as offsets from DC.

Each function picks exactly `count` of the `available` lines, which are consecutive.
"""

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.int64]
CENTRE_SHARE = 0.5  # of a random mask's lines, in its central block


def line_budget(rate: float, available: Mask) -> int:
    """The whole number of lines nearest to this share of those available, and at least one."""
    return max(int(rate * len(available) + 0.5), 1)


def centre(available: Mask, count: int) -> Mask:
    """The lines nearest to DC."""
    return np.sort(available[np.argsort(np.abs(available), kind="stable")[:count]])


def equispaced(available: Mask, count: int) -> Mask:
    """Lines through DC at the widest equal spacing that fits."""
    return centre(available[available % (len(available) // count) == 0], count)


def block_size(count: int, centre_share: float) -> int:
    return int(centre_share * count + 0.5)


def chances(available: Mask) -> NDArray[np.float64]:
    """Each line's weight in a random draw, which falls linearly to the edge."""
    return np.abs(available).max() + 1.0 - np.abs(available)


def random(available: Mask, count: int, centre_share: float, rng: np.random.Generator) -> Mask:
    """A central block, and the rest drawn by their `chances`."""
    return _drawn(available, count, block_size(count, centre_share), chances(available), rng)


def _drawn(
    available: Mask,
    count: int,
    central: int,
    weights: NDArray[np.float64],
    rng: np.random.Generator,
) -> Mask:
    block = centre(available, central)
    if len(block) == count:
        return block
    outside = ~np.isin(available, block)
    weights = weights[outside]
    drawn = rng.choice(available[outside], count - len(block), False, weights / weights.sum())
    return np.sort(np.concatenate([block, drawn]))


def gaussian(available: Mask, count: int, rng: np.random.Generator) -> Mask:
    """K-GIN's draw: four central lines, and the rest by a Gaussian that stands on a floor."""
    width = len(available)
    weights = np.exp(-(available**2) / (2 * (width / 5) ** 2)) + count / (2 * width)
    return _drawn(available, count, min(count, 4), weights, rng)
