"""Trajectories to use or to start from, and how one is stored."""

import base64
import math
from itertools import product
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from pydantic import BaseModel, model_validator

from scantrial.base.errors import InputError, about
from scantrial.base.tables import read_table
from scantrial.protocol.gradients import Coordinates, Floats, Readout

GOLDEN_ANGLE = math.pi * (math.sqrt(5) - 1) / 2
MOST_SAMPLES = 2**21


class Trajectory(BaseModel, frozen=True):
    """A trajectory in a model's JSON.

    Attributes:
        data: little-endian float32 (samples, shots, 2) in cycles/FOV, in base 64.
        echo: the sample at TE: where the shots came nearest to the centre before any learning.
    """

    samples: int
    shots: int
    echo: int
    data: str

    @classmethod
    def of(cls, coordinates: Coordinates, echo: int | None = None) -> Self:
        if echo is None:
            echo = int(np.linalg.norm(coordinates, axis=2).mean(axis=1).argmin())
        data = base64.b64encode(coordinates.astype("<f4").tobytes()).decode()
        return cls(samples=len(coordinates), shots=coordinates.shape[1], echo=echo, data=data)

    @property
    def coordinates(self) -> Coordinates:
        values = np.frombuffer(base64.b64decode(self.data), "<f4")
        return values.reshape(self.samples, self.shots, 2).astype(float)

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if not np.isfinite(self.coordinates).all():
            raise ValueError("the coordinates are not all finite")
        return self


def checked_size(samples: int, shots: int) -> int:
    """`samples`, if a trajectory may have so many in each shot."""
    if samples < 16 or samples * shots > MOST_SAMPLES:
        raise InputError(
            f"it has {shots} shots of {samples} samples. Give 16 samples or more in each, and at "
            f"most {MOST_SAMPLES:,} in all."
        )
    return samples


def _pairs(path: np.ndarray) -> Coordinates:
    return np.stack([path.real, path.imag], axis=-1)


def spokes(angles: Floats, samples: int) -> Coordinates:
    """Diameters of the unit circle. Sample `samples // 2` of each is at the centre."""
    radius = (np.arange(samples) - samples // 2) / (samples / 2)
    return _pairs(np.outer(radius, np.exp(1j * angles)))


def spiral(
    samples: int, shots: int, edge: Floats, density: float, readout: Readout, dense: bool = False
) -> Coordinates:
    """Arms towards `edge`, their radius growing as the angle to the power `density`.

    They have the turns that Nyquist asks for at the rim. If those cannot be played, they reach the
    edge with fewer; or if `dense`, they keep their spacing and stop short.
    """
    time, needed = np.linspace(0, 1, samples), density * edge.max() / shots

    def arms(turns: float, pace: Floats, count: int) -> Coordinates:
        angles = 2 * math.pi * (turns * pace[:, None] + np.arange(count) / shots)
        reach = edge * (turns / needed if dense else 1)
        return _pairs(pace[:, None] ** density * np.exp(1j * angles)) * reach

    # Held by slew, the angle grows as time to the 2/3; held by gradient, to the 1/2. An offset
    # softens the start. One arm tells the load of all, unless pixels are oblong.
    tried = 1 if np.ptp(edge / readout.fov_mm) == 0 else shots
    best, best_pace = 0.0, time
    for power, offset in product((0.5, 2 / 3, 1), (0.003, 0.03, 0.3)):
        pace = (time + offset) ** power - offset**power
        pace /= pace[-1]
        low, high = best, needed
        for turns in (high, *[None] * 10):
            middle = turns or (low + high) / 2
            playable = readout.load(arms(middle, pace, min(tried, 8))).max() < 0.98
            low, high = (middle, high) if playable else (low, middle)
        if low > best:
            best, best_pace = low, pace
    return arms(best, best_pace, shots)


def coordinates_table(coordinates: Coordinates) -> pd.DataFrame:
    """A row for each sample, as `read_coordinates` takes it."""
    shot, sample = np.indices(coordinates.shape[1::-1]).reshape(2, -1)
    kx, ky = coordinates.transpose(2, 1, 0).reshape(2, -1).astype(np.float32)
    return pd.DataFrame({"shot": shot, "sample": sample, "kx": kx, "ky": ky})


def read_coordinates(path: Path, edge: Floats) -> Coordinates:
    """From a `.npy` of (shots, samples, 2), or a table of `shot`, `kx` and `ky`, in cycles/FOV."""
    by_shot = _array(path) if path.suffix.lower() == ".npy" else _table(path)
    with about(path):
        checked_size(by_shot.shape[1], len(by_shot))
        if not np.isfinite(by_shot).all():
            raise InputError("some coordinates are missing or not finite. Fill them in.")
        reach = np.abs(by_shot).max(axis=(0, 1))
        if (reach > edge + 0.5).any() or reach.max() < 3.2:  # pi would be radians per pixel
            raise InputError(
                f"it reaches {reach[0]:.4g} and {reach[1]:.4g}, and the scans' k-space ends at "
                f"{edge[0]:g} and {edge[1]:g}. Give coordinates in cycles/FOV, within that."
            )
    return by_shot.swapaxes(0, 1)


def _array(path: Path) -> Floats:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError, EOFError):
        raise InputError(f"{path} is missing, or is not a NumPy array. Check it.") from None
    if array.ndim != 3 or array.shape[2] != 2 or array.dtype.kind not in "fiu":
        raise InputError(f"{path} has the shape {array.shape}. Save real (shots, samples, 2).")
    with about(path):
        checked_size(array.shape[1], len(array))
    array = np.array(array, float)
    if (
        len(array) > 2
        and np.abs(np.diff(array, axis=1)).mean() > 4 * np.abs(np.diff(array, axis=0)).mean()
    ):
        raise InputError(f"{path} seems to be (samples, shots, 2). Swap its first two axes.")
    return array


def _table(path: Path) -> Floats:
    table = read_table(path, {"shot": ["shot"], "kx": ["kx"], "ky": ["ky"]})
    given = [column for column in ("shot", "sample", "kx", "ky") if column in table]
    rows = pd.DataFrame({column: table.numbers(column) for column in given}, table.cells.index)
    for column in given:
        table.refuse(column, rows[column].isna(), "Fill it in.")
    if "sample" in rows:
        table.refuse("sample", rows.duplicated(["shot", "sample"]), "Give each sample once.")
    rows = rows.sort_values(given[:-2], kind="stable")
    lengths = rows["shot"].value_counts()
    if lengths.nunique() != 1:
        raise InputError(f"{path} has shots of different lengths. Give each the same samples.")
    return rows[["kx", "ky"]].to_numpy(float).reshape(len(lengths), -1, 2)
