"""Non-Cartesian trajectories: designing spokes and spirals, and storing one in a model.

Coordinates are (samples, shots, 2) in cycles/FOV, down and across the image.
"""

import base64
import math
from itertools import product
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, model_validator

from scantrial.base.errors import InputError
from scantrial.protocol.gradients import Coordinates, Floats, Readout

GOLDEN_ANGLE = math.pi * (math.sqrt(5) - 1) / 2
MIN_SHOT_SAMPLES, MAX_TRAJECTORY_SAMPLES = 16, 2**21
_MAX_SPIRAL_LOAD = 0.98  # of the limits on gradient, slew and nerve stimulation
_BISECTION_STEPS = 10


class Trajectory(BaseModel, frozen=True):
    """A trajectory as a model's JSON holds it.

    Attributes:
        echo: the sample at TE, which is where the shots came nearest to the centre of k-space
            before any learning.
        data: the coordinates as little-endian float32, in base 64.
    """

    samples: int
    shots: int
    echo: int
    data: str

    @classmethod
    def of(cls, coordinates: Coordinates, echo: int | None = None) -> Self:
        echo = central_sample(coordinates) if echo is None else echo
        data = base64.b64encode(coordinates.astype("<f4").tobytes()).decode()
        return cls(samples=len(coordinates), shots=coordinates.shape[1], echo=echo, data=data)

    @property
    def coordinates(self) -> Coordinates:
        values = np.frombuffer(base64.b64decode(self.data), "<f4")
        return values.reshape(self.samples, self.shots, 2).astype(float)

    @model_validator(mode="after")
    def _check_finite(self) -> Self:
        if not np.isfinite(self.coordinates).all():
            raise ValueError("the coordinates are not all finite")
        return self


def central_sample(coordinates: Coordinates) -> int:
    """Return the sample at which the shots are, on average, nearest to the centre of k-space."""
    return int(np.linalg.norm(coordinates, axis=2).mean(axis=1).argmin())


def check_size(samples: int, shots: int) -> None:
    """Refuse a trajectory with too few samples in a shot, or too many in all."""
    if samples < MIN_SHOT_SAMPLES or samples * shots > MAX_TRAJECTORY_SAMPLES:
        raise InputError(
            f"it has {shots} shots of {samples} samples. Give {MIN_SHOT_SAMPLES} samples or more "
            f"in each, and at most {MAX_TRAJECTORY_SAMPLES:,} in all."
        )


def spokes(angles: Floats, samples: int) -> Coordinates:
    """Return diameters of the unit circle, at angles in radians, with `samples // 2` at zero."""
    radius = (np.arange(samples) - samples // 2) / (samples / 2)
    return _as_coordinates(np.outer(radius, np.exp(1j * angles)))


def spiral(
    samples: int,
    shots: int,
    edge: Floats,
    density: float,
    readout: Readout,
    keeps_spacing: bool = False,
) -> Coordinates:
    """Return spiral arms, k = edge u^density exp(2 pi i turns u), as u runs from 0 to 1.

    They have the turns that Nyquist asks for at the rim, or else the most that are feasible.

    Args:
        edge: (2,) how far the arms reach, in cycles/FOV.
        keeps_spacing: whether arms with fewer turns stop short of the edge, in place of leaving
            gaps between them.
    """
    check_size(samples, shots)
    time, nyquist_turns = np.linspace(0, 1, samples), density * edge.max() / shots
    # A few arms stand for all. Their loads repeat every quarter turn, or half if pixels are oblong.
    rotations = np.arange(shots) / shots
    checked = np.arange(3) / 12 if np.ptp(edge / readout.fov_mm) == 0 else np.arange(6) / 12

    def arms(turns: float, progress: Floats, rotations: Floats) -> Coordinates:
        angles = 2 * math.pi * (turns * progress[:, None] + rotations)
        reach = edge * (turns / nyquist_turns if keeps_spacing else 1)
        return _as_coordinates(progress[:, None] ** density * np.exp(1j * angles)) * reach

    def is_feasible(turns: float, progress: Floats) -> bool:
        return bool(readout.load(arms(turns, progress, checked)).max() < _MAX_SPIRAL_LOAD)

    # The angle grows as time^(2/3) where the slew limits it, and as time^(1/2) where the gradient
    # does. An offset softens the start.
    best_turns, best_progress = 0.0, time
    for power, offset in product((0.5, 2 / 3, 1), (0.003, 0.03, 0.3)):
        progress = (time + offset) ** power - offset**power
        progress /= progress[-1]
        if is_feasible(nyquist_turns, progress):
            return arms(nyquist_turns, progress, rotations)
        low, high = best_turns, nyquist_turns
        for _ in range(_BISECTION_STEPS):
            middle = (low + high) / 2
            low, high = (middle, high) if is_feasible(middle, progress) else (low, middle)
        if low > best_turns:
            best_turns, best_progress = low, progress
    return arms(best_turns, best_progress, rotations)


def _as_coordinates(points: NDArray[np.complex128]) -> Coordinates:
    return np.stack([points.real, points.imag], axis=-1)
