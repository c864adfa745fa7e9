"""Pictures of one scan."""

import math
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from scantrial.base.files import write_atomically
from scantrial.data.scan import Scan
from scantrial.report.page import plot_style

_MAX_MONTAGE_SLICES, _DPI = 36, 100


def find_white(image: NDArray[np.float32]) -> float:
    """Return the magnitude to show as white, so that a few bright pixels darken no others."""
    return float(np.percentile(image, 99.8) or image.max() or 1)


def show_image(axes: Axes, image: NDArray[np.float32], aspect: float) -> None:
    """Show (rows, columns) magnitudes. `aspect` is a pixel's height over its width."""
    axes.imshow(image, cmap="gray", vmin=0, vmax=find_white(image), aspect=aspect)
    axes.set_axis_off()


def write_image_and_kspace(path: Path, scan: Scan) -> None:
    """Write the middle slice's image beside its k-space, for the first contrast and frame."""
    middle = scan.slices // 2
    with plot_style():
        figure = Figure(figsize=(10, 5.6))
        left, right = figure.subplots(1, 2)
        show_image(left, scan.image([middle])[0, 0, 0], scan.pixel_aspect)
        left.set_title(f"Slice {middle} of 0 to {scan.slices - 1}, root sum of squares")
        _show_kspace(right, scan, middle)
        _write_png(path, figure)


def _show_kspace(axes: Axes, scan: Scan, index: int) -> None:
    magnitude = np.hypot.reduce(np.abs(scan.kspace[index, 0, 0]), axis=0)  # over the coils
    log_magnitude = np.log10(np.maximum(magnitude / (magnitude.max() or 1), 1e-5))
    if scan.trajectory is None:
        rows, columns = scan.matrix
        left, right = -(columns // 2) - 0.5, (columns - 1) // 2 + 0.5
        top, bottom = -(rows // 2) - 0.5, (rows - 1) // 2 + 0.5
        axes.imshow(log_magnitude, cmap="magma", extent=(left, right, bottom, top), aspect="auto")
    else:
        k_rows, k_columns = scan.trajectory[index, 0, 0].reshape(-1, 2).T
        axes.scatter(k_columns, k_rows, c=log_magnitude.ravel(), s=1, cmap="magma", linewidths=0)
        axes.set(facecolor="black")
        axes.invert_yaxis()
    axes.set(title="K-space, log magnitude", xlabel="Phase, cycles/FOV", ylabel="Readout")
    axes.set_box_aspect(1)


def write_montage(path: Path, image: NDArray[np.float32], aspect: float) -> None:
    """Tile up to 36 slices of (slices, contrasts, frames, rows, columns).

    Only the first contrast and frame are shown. `aspect` is a pixel's height over its width.
    """
    slices = image[:: math.ceil(len(image) / _MAX_MONTAGE_SLICES), 0, 0]
    tile_columns = math.ceil(math.sqrt(len(slices)))
    tile_rows = math.ceil(len(slices) / tile_columns)
    tiles = np.zeros((tile_rows * tile_columns, *slices.shape[1:]), np.float32)
    tiles[: len(slices)] = slices
    montage = np.vstack([np.hstack(list(row)) for row in np.split(tiles, tile_rows)])
    height_px, width_px = montage.shape[0] * aspect, montage.shape[1]
    figure = Figure(figsize=(width_px / _DPI, height_px / _DPI))
    show_image(figure.add_axes((0, 0, 1, 1)), montage, aspect)
    _write_png(path, figure)


def _write_png(path: Path, figure: Figure) -> None:
    with write_atomically(path) as scratch:
        figure.savefig(scratch, format="png", dpi=_DPI)
