"""Shows scans and images side by side, in a notebook or as a figure to save."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike, NDArray

from scantrial.base.errors import InputError
from scantrial.data.scan import Scan
from scantrial.report.page import plot_style
from scantrial.report.pictures import show_image

_PANEL_INCHES = 3.2
# By an array's number of axes, where its first contrast and frame lie.
_FIRST_IMAGE = {2: np.s_[None], 3: np.s_[:], 5: np.s_[:, 0, 0]}


class _NotebookFigure(Figure):
    """A figure that a notebook shows although pyplot does not know of it."""

    def _repr_png_(self) -> bytes:
        content = io.BytesIO()
        self.savefig(content, format="png")
        return content.getvalue()


def plot(*images: Scan | ArrayLike, titles: Sequence[str] = (), position: float = 0.5) -> Figure:
    """Return a figure with one slice of each scan or image, at its first contrast and frame.

    Args:
        images: a scan is shown zero-filled. An array is (rows, columns), (slices, rows, columns),
            or (slices, contrasts, frames, rows, columns) as `reconstruct` returns it. It is drawn
            with the proportions of the last scan before it, or else with square pixels.
        titles: one for each, in order.
        position: where the slice lies in its stack, from 0 to 1. It is no index, since protocols
            differ in their number of slices.

    Example:
        >>> plot(scan, reconstruct(short), titles=["Full", "Short"])  # doctest: +SKIP
    """
    if not images or len(titles) not in (0, len(images)):
        raise InputError("Give at least one scan or image, and either no titles or one for each.")
    if not 0 <= position <= 1:
        raise InputError(f"position is a fraction of the stack, from 0 to 1, and not {position}.")
    with plot_style():
        figure = _NotebookFigure(figsize=(_PANEL_INCHES * len(images), _PANEL_INCHES + 0.3))
        height_over_width = None
        for index, image in enumerate(images):
            magnitudes = _take_slice(image, position)
            rows, columns = magnitudes.shape
            if isinstance(image, Scan):
                height_over_width = image.pixel_aspect * rows / columns
            axes = figure.add_subplot(1, len(images), index + 1)
            aspect = height_over_width * columns / rows if height_over_width else 1
            show_image(axes, magnitudes, aspect)
            axes.set_title(titles[index] if titles else "")
    return figure


def _take_slice(image: Scan | ArrayLike, position: float) -> NDArray[np.float32]:
    def index_in(slices: int) -> int:
        return min(int(position * slices), slices - 1)

    if isinstance(image, Scan):
        return image.image([index_in(image.slices)])[0, 0, 0]
    array = np.asarray(image)
    if array.ndim not in _FIRST_IMAGE:
        raise InputError(
            f"An image of shape {array.shape} cannot be shown. Give a scan from read_scan, or an "
            "array of 2, 3 or 5 axes that ends with its rows and columns."
        )
    stack = array[_FIRST_IMAGE[array.ndim]]
    return np.abs(stack[index_in(len(stack))]).astype(np.float32)
