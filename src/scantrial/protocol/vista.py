"""VISTA (Ahmad et al. 2015): lines that repel one another in k and in time."""

import numpy as np
from numpy.typing import NDArray

from scantrial.protocol.masks import Mask

_POWER, _CENTRE_FAVOUR, _SWEEPS = 1.4, 0.28, 12


def vista(available: Mask, count: int, frames: int, rng: np.random.Generator) -> list[Mask]:
    """A mask of `count` lines for each frame.

    It minimises the sum over pairs of c(k1) c(k2) / distance^1.4, periodic in both axes, where the
    charge c is least at the centre. Each line in turn moves to its frame's best vacant place.
    """
    width = len(available)
    charge = 1 - _CENTRE_FAVOUR * np.exp(-(available**2) / (2 * (width / 5) ** 2))
    kernel = _repulsion(frames, width, max(width / count / 10 + 0.25, 1.0))
    within = np.array([np.roll(kernel[0], place) for place in range(width)])
    spectrum = np.fft.rfft2(kernel)
    taken = np.array([rng.permutation(width) < count for _ in range(frames)])
    for frame in np.tile(np.arange(frames), _SWEEPS):
        field = np.fft.irfft2(np.fft.rfft2(taken * charge) * spectrum, taken.shape)[frame]
        own = taken[frame]
        for old in rng.permutation(np.flatnonzero(own)):
            own[old] = False
            field -= charge[old] * within[old]
            new = np.where(own, np.inf, charge * field).argmin()
            own[new] = True
            field += charge[new] * within[new]
    _fill_centre(taken, available)
    return [available[own] for own in taken]


def _repulsion(frames: int, width: int, time_scale: float) -> NDArray[np.float64]:
    dt, dk = (np.minimum(np.arange(n), n - np.arange(n)) for n in (frames, width))
    squared = (time_scale * dt[:, None]) ** 2 + dk**2
    squared[0, 0] = np.inf
    return squared ** (-_POWER / 2)


def _fill_centre(taken: NDArray[np.bool_], available: Mask) -> None:
    """From the centre outwards, a line that no frame has takes the nearest spare sample beyond it.
    DC and its neighbours, which coil maps need, take any."""
    distance = np.abs(available)
    for hole in np.argsort(distance, kind="stable"):
        if taken[:, hole].any():
            continue
        beyond = (distance > distance[hole]) & (taken.sum(axis=0) > (distance[hole] > 1))
        if not beyond.any():
            return
        donor = np.where(beyond, np.abs(available - available[hole]), np.inf).argmin()
        frame = taken[:, donor].argmax()
        taken[frame, [donor, hole]] = False, True
