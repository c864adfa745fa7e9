"""Figures of one test slice as several arms saw it.

Each has room for `columns` images, so that a last row with fewer arms keeps the size of the others.
"""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from scantrial.report.pictures import show_image
from scantrial.report.plots.style import GREY, SKY_BLUE, WIDTH_IN
from scantrial.report.results import ClassificationCase, ImageCase

_ERROR_GAIN = 3


def plot_activations(case: ClassificationCase, arms: Sequence[str], columns: int) -> Figure:
    """Plot each arm's activation map of its reader's first stage, and below that of its last."""
    figure, panels = _blank_grid(2, columns, 2 * WIDTH_IN / columns + 0.6)
    for column, arm in zip(panels.T, arms, strict=False):
        titles = f"{arm}\nfirst stage", "last stage"
        for axes, title, heat in zip(column, titles, case.activations[arm], strict=True):
            show_image(axes, case.images[arm], case.aspect)
            axes.imshow(heat, cmap="inferno", vmin=0, vmax=1, alpha=0.75 * heat, aspect=case.aspect)
            if case.outline is not None and case.outline.any():
                axes.contour(case.outline, [0.5], colors=SKY_BLUE, linewidths=0.7)
            axes.set_title(title)
    return figure


def plot_reconstructions(case: ImageCase, arms: Sequence[str], columns: int) -> Figure:
    """Plot the full scan's slice, and then each arm's image above its error."""
    figure, panels = _blank_grid(2, columns, 2 * WIDTH_IN / columns * min(case.shape, 2) + 0.4)
    style = {"cmap": "gray", "vmin": 0, "extent": (0, 1, 0, case.shape)}
    panels[0, 0].imshow(case.full, vmax=1, **style)
    panels[0, 0].set_title("Full scan", color=GREY)
    for (image_axes, error_axes), arm in zip(panels.T[1:], arms, strict=False):
        image_axes.imshow(case.images[arm], vmax=1, **style)
        image_axes.set_title(arm.replace("+", "\n+"))
        error_axes.imshow(case.errors[arm], vmax=1 / _ERROR_GAIN, **style)
    return figure


def _blank_grid(rows: int, columns: int, height_in: float) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(WIDTH_IN, height_in))
    panels = figure.subplots(rows, columns, squeeze=False)
    for axes in panels.flat:
        axes.set_axis_off()
    return figure, panels
