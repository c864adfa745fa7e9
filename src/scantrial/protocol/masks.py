"""Cartesian masks. A mask is the sorted lines to measure, as offsets from the centre of k-space.

Each mask has exactly `count` of the `available` lines, which are consecutive.
"""

import numpy as np
import scipy  # which loads each of its parts on first use
from numpy.typing import NDArray

Mask = NDArray[np.int64]
CENTRE_FRACTION = 0.5  # the fraction of a random mask's lines that lie in its central block
_GAUSSIAN_CENTRE_LINES = 4
_VISTA_EXPONENT, _VISTA_CENTRE_DISCOUNT, _VISTA_SWEEPS = 1.4, 0.28, 12


def line_budget(rate: float, available: Mask) -> int:
    """Return the count nearest to this fraction of the available lines, and at least one."""
    return max(int(rate * len(available) + 0.5), 1)


def block_size(count: int, centre_fraction: float) -> int:
    """Return how many of a random mask's `count` lines lie in its central block."""
    return int(centre_fraction * count + 0.5)


def centre(available: Mask, count: int) -> Mask:
    """Return the lines nearest to the centre of k-space."""
    nearest_first = np.argsort(np.abs(available), kind="stable")
    return np.sort(available[nearest_first[:count]])


def equispaced(available: Mask, count: int) -> Mask:
    """Return lines at the widest equal spacing that fits. The central line is one of them."""
    spacing = len(available) // count
    return centre(available[available % spacing == 0], count)


def regular(available: Mask, acceleration: int, reference_lines: int) -> Mask:
    """Return every `acceleration`-th line, and a fully sampled centre for parallel imaging."""
    is_reference = (-(reference_lines // 2) <= available) & (available < (reference_lines + 1) // 2)
    return available[(available % acceleration == 0) | is_reference]


def poisson_disc(
    is_certain: NDArray[np.bool_], count: int, rng: np.random.Generator
) -> NDArray[np.bool_]:
    """Return `count` points of the ellipse within a grid, which keep apart more so towards its rim.

    Each next point is the one farthest from all so far, in units of the spacing wanted there.

    Args:
        is_certain: (lines, partitions) the points to start from.
    """
    shape = is_certain.shape
    (down, across), radius = np.indices(shape), ellipse_radius(shape)
    weight = np.where(radius <= 1, rng.uniform(0.8, 1, shape) / (1 + 1.5 * radius), 0)
    is_sampled = is_certain.copy()
    distance = scipy.ndimage.distance_transform_edt(~is_sampled)
    for _ in range(min(count, np.count_nonzero(weight)) - is_sampled.sum()):
        point = np.unravel_index((distance * weight).argmax(), shape)
        is_sampled[point] = True
        np.minimum(distance, np.hypot(down - point[0], across - point[1]), out=distance)
    return is_sampled


def ellipse_radius(shape: tuple[int, ...]) -> NDArray[np.float64]:
    """Return each point's distance from k-space's centre, which is 1 on the inscribed ellipse."""
    down, across = ((np.arange(length) - length // 2) / max(length / 2, 1) for length in shape)
    return np.hypot(down[:, None], across)


def prior_weights(available: Mask) -> NDArray[np.float64]:
    """Return each line's weight in a random mask, which falls linearly to the edge of k-space."""
    return np.abs(available).max() + 1.0 - np.abs(available)


def random(available: Mask, count: int, centre_fraction: float, rng: np.random.Generator) -> Mask:
    """Return a central block, and other lines at a density that falls linearly outwards."""
    central_count = block_size(count, centre_fraction)
    return _draw_around_centre(available, count, central_count, prior_weights(available), rng)


def gaussian(available: Mask, count: int, rng: np.random.Generator) -> Mask:
    """Return K-GIN's mask: four central lines, and others at a Gaussian density plus a constant."""
    weights = _gaussian_profile(available) + count / (2 * len(available))
    return _draw_around_centre(available, count, min(count, _GAUSSIAN_CENTRE_LINES), weights, rng)


def vista(available: Mask, count: int, frames: int, rng: np.random.Generator) -> list[Mask]:
    """Return a mask for each frame, by VISTA (Ahmad et al. 2015): lines repel in k and in time.

    It minimises the sum over pairs of c(k1) c(k2) / distance^1.4, periodic in both axes, where the
    charge c is least at the centre. Each line in turn moves to its frame's best vacant place.
    """
    width = len(available)
    charge = 1 - _VISTA_CENTRE_DISCOUNT * _gaussian_profile(available)
    kernel = _repulsion_kernel(frames, width, time_scale=max(width / count / 10 + 0.25, 1.0))
    kernel_within_frame = np.array([np.roll(kernel[0], line) for line in range(width)])
    kernel_spectrum = np.fft.rfft2(kernel)
    is_sampled = np.array([rng.permutation(width) < count for _ in range(frames)])
    for frame in np.tile(np.arange(frames), _VISTA_SWEEPS):
        spectrum = np.fft.rfft2(is_sampled * charge) * kernel_spectrum
        potential = np.fft.irfft2(spectrum, is_sampled.shape)[frame]
        for old_line in rng.permutation(np.flatnonzero(is_sampled[frame])):
            is_sampled[frame, old_line] = False
            potential -= charge[old_line] * kernel_within_frame[old_line]
            new_line = np.where(is_sampled[frame], np.inf, charge * potential).argmin()
            is_sampled[frame, new_line] = True
            potential += charge[new_line] * kernel_within_frame[new_line]
    _fill_central_holes(is_sampled, available)
    return [available[row] for row in is_sampled]


def _gaussian_profile(available: Mask) -> NDArray[np.float64]:
    return np.exp(-(available**2) / (2 * (len(available) / 5) ** 2))


def _draw_around_centre(
    available: Mask,
    count: int,
    central_count: int,
    weights: NDArray[np.float64],
    rng: np.random.Generator,
) -> Mask:
    block = centre(available, central_count)
    if len(block) == count:
        return block
    is_outer = ~np.isin(available, block)
    probabilities = weights[is_outer] / weights[is_outer].sum()
    outer = rng.choice(available[is_outer], count - len(block), replace=False, p=probabilities)
    return np.sort(np.concatenate([block, outer]))


def _repulsion_kernel(frames: int, width: int, time_scale: float) -> NDArray[np.float64]:
    """Return (frames, lines): the potential of a unit charge at index (0, 0)."""
    frames_apart, lines_apart = (
        np.minimum(np.arange(n), n - np.arange(n)) for n in (frames, width)
    )
    squared_distance = (time_scale * frames_apart[:, None]) ** 2 + lines_apart**2
    squared_distance[0, 0] = np.inf
    return squared_distance ** (-_VISTA_EXPONENT / 2)


def _fill_central_holes(is_sampled: NDArray[np.bool_], available: Mask) -> None:
    """Move outer samples of (frames, lines) to the lines that no frame has, from the centre out.

    A line gives up a sample only if another frame has it too. The three central lines are the
    exception: coil maps need them, so they may take a line's last sample.
    """
    distance = np.abs(available)
    for hole in np.argsort(distance, kind="stable"):
        if is_sampled[:, hole].any():
            continue
        min_samples = 2 if distance[hole] > 1 else 1
        can_donate = (distance > distance[hole]) & (is_sampled.sum(axis=0) >= min_samples)
        if not can_donate.any():
            return
        donor = np.where(can_donate, np.abs(available - available[hole]), np.inf).argmin()
        frame = is_sampled[:, donor].argmax()
        is_sampled[frame, [donor, hole]] = False, True
