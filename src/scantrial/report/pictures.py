"""Pictures of one scan."""

import math
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from scantrial.base.files import replacing
from scantrial.data.scan import Scan
from scantrial.report.page import plot_style

_MOST_SLICES = 36


def show_image(axes: Axes, image: NDArray[np.float32], aspect: float) -> None:
    """A magnitude image, windowed so that a few bright pixels do not darken the rest."""
    top = float(np.percentile(image, 99.8) or image.max() or 1)
    axes.imshow(image, cmap="gray", vmin=0, vmax=top, aspect=aspect)
    axes.set_axis_off()


def write_image_and_kspace(path: Path, scan: Scan) -> None:
    """The middle slice's first contrast and frame: its RSS image beside its k-space."""
    middle = scan.slices // 2
    size = np.hypot.reduce(np.abs(scan.kspace[middle, 0, 0]), axis=0)
    level = np.log10(np.maximum(size / (size.max() or 1), 1e-5))
    with plot_style():
        figure = Figure(figsize=(10, 5.6))
        left, right = figure.subplots(1, 2)
        show_image(left, scan.image([middle])[0, 0, 0], scan.pixel_aspect)
        left.set_title(f"Slice {middle} of 0 to {scan.slices - 1}, root sum of squares")
        rows, columns = scan.matrix
        if scan.trajectory is None:
            edges = (-(columns // 2) - 0.5, (columns - 1) // 2 + 0.5)
            edges_down = ((rows - 1) // 2 + 0.5, -(rows // 2) - 0.5)
            right.imshow(level, cmap="magma", extent=(*edges, *edges_down), aspect="auto")
        else:
            down, across = scan.trajectory[middle, 0, 0].reshape(-1, 2).T
            right.scatter(across, down, c=level.ravel(), s=1, cmap="magma", linewidths=0)
            right.set(facecolor="black")
            right.invert_yaxis()
        right.set(title="K-space, log magnitude", xlabel="Phase, cycles/FOV", ylabel="Readout")
        right.set_box_aspect(1)
        _save(figure, path)


def write_montage(path: Path, image: NDArray[np.float32], aspect: float) -> None:
    """Up to 36 slices of (slices, contrasts, frames, rows, columns), first contrast and frame."""
    planes = image[:: math.ceil(len(image) / _MOST_SLICES), 0, 0]
    across = math.ceil(math.sqrt(len(planes)))
    tiles = np.zeros((math.ceil(len(planes) / across) * across, *planes.shape[1:]), np.float32)
    tiles[: len(planes)] = planes
    montage = np.vstack([np.hstack(list(row)) for row in np.split(tiles, len(tiles) // across)])
    height, width = montage.shape[0] * aspect, montage.shape[1]
    figure = Figure(figsize=(width / 100, height / 100))
    show_image(figure.add_axes((0, 0, 1, 1)), montage, aspect)
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with replacing(path) as scratch:
        figure.savefig(scratch, format="png", dpi=100)
