"""A trajectory as a table or an array, in cycles/FOV: the user's own, or one that is exported."""

from pathlib import Path

import numpy as np
import pandas as pd

from scantrial.base.errors import InputError, prefix_errors
from scantrial.base.tables import read_table
from scantrial.protocol.gradients import Coordinates, Floats
from scantrial.protocol.trajectories import check_size

_MIN_REACH_CYCLES = 3.2  # Coordinates that end at pi or less are in other units than cycles/FOV.


def coordinates_table(coordinates: Coordinates) -> pd.DataFrame:
    """Return a row for each sample, as `read_coordinates` takes it."""
    samples, shots, _ = coordinates.shape
    shot, sample = np.indices((shots, samples)).reshape(2, -1)
    kx, ky = coordinates[sample, shot].T.astype(np.float32)
    return pd.DataFrame({"shot": shot, "sample": sample, "kx": kx, "ky": ky})


def read_coordinates(path: Path, edge: Floats) -> Coordinates:
    """Read a `.npy` of (shots, samples, 2), or a table of `shot`, `kx` and `ky`, in cycles/FOV.

    Args:
        edge: (2,) where the scans' k-space ends.
    """
    by_shot = _read_array(path) if path.suffix.lower() == ".npy" else _read_table(path)
    with prefix_errors(path):
        check_size(by_shot.shape[1], len(by_shot))
        if not np.isfinite(by_shot).all():
            raise InputError("some coordinates are missing or not finite. Fill them in.")
        reach = np.abs(by_shot).max(axis=(0, 1))
        if (reach > edge + 0.5).any() or reach.max() < _MIN_REACH_CYCLES:
            raise InputError(
                f"it reaches {reach[0]:.4g} and {reach[1]:.4g}, and the scans' k-space ends at "
                f"{edge[0]:g} and {edge[1]:g}. Give coordinates in cycles/FOV, within that."
            )
    return by_shot.swapaxes(0, 1)


def _read_array(path: Path) -> Floats:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError, EOFError):
        raise InputError(f"{path} is missing, or is not a NumPy array. Check it.") from None
    if array.ndim != 3 or array.shape[2] != 2 or array.dtype.kind not in "fiu":
        raise InputError(f"{path} has the shape {array.shape}. Save real (shots, samples, 2).")
    with prefix_errors(path):  # This comes before a huge file is read into memory.
        check_size(array.shape[1], len(array))
    array = np.array(array, float)
    if len(array) > 2:
        shot_step, sample_step = (np.abs(np.diff(array, axis=axis)).mean() for axis in (0, 1))
        if sample_step > 4 * shot_step:
            raise InputError(f"{path} seems to be (samples, shots, 2). Swap its first two axes.")
    return array


def _read_table(path: Path) -> Floats:
    table = read_table(path, {"shot": ["shot"], "kx": ["kx"], "ky": ["ky"]})
    index_columns = ["shot", "sample"] if "sample" in table else ["shot"]
    columns = [*index_columns, "kx", "ky"]
    rows = pd.DataFrame({column: table.numbers(column) for column in columns}, table.cells.index)
    for column in columns:
        table.refuse(column, rows[column].isna(), "Fill it in.")
    if "sample" in rows:
        table.refuse("sample", rows.duplicated(index_columns), "Give each sample once.")
    rows = rows.sort_values(index_columns, kind="stable")
    shot_lengths = rows["shot"].value_counts()
    if shot_lengths.nunique() != 1:
        raise InputError(f"{path} has shots of different lengths. Give each the same samples.")
    return rows[["kx", "ky"]].to_numpy(float).reshape(len(shot_lengths), -1, 2)
