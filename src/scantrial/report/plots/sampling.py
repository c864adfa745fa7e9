"""Figures of what each arm measures: its Cartesian lines, or its trajectory."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scantrial.protocol.gradients import Coordinates, Floats
from scantrial.report.plots.style import GREY, WIDTH_IN, arm_colours
from scantrial.report.results import Masks, Results, TrajectoryFigure

_MAX_SHOTS_DRAWN = 128


def plot_masks(results: Results) -> Figure:
    """Plot the lines that are measured, with a row for each arm and contrast.

    A cine's frames run down its row. Otherwise, if the folds chose other lines than the saved
    model, theirs lie in pale strips below it.
    """
    rows: dict[tuple[str, str | None], list[Masks]] = {}
    for arm, masks in results.masks.items():
        for part in (masks, *masks.others):
            rows.setdefault((arm, part.contrast), []).append(part)
    row_height_in = 0.8 if any(len(frames) > 1 for frames in rows.values()) else 0.5
    figure = Figure(figsize=(WIDTH_IN, 0.7 + row_height_in * len(rows)))
    axes, colours = figure.subplots(), arm_colours(results)
    for row, ((arm, _), frames) in enumerate(rows.items()):
        deployed, folds = [frame.deployed for frame in frames], frames[0].folds
        if len(frames) == 1 and set(folds) != set(deployed):
            _draw_strips(axes, deployed, row - 0.4, row, colours[arm])
            _draw_strips(axes, folds, row + 0.04, row + 0.4, colours[arm], alpha=0.45)
        else:
            _draw_strips(axes, deployed, row - 0.4, row + 0.4, colours[arm])
    labels = [arm if contrast is None else f"{arm}, contrast {contrast}" for arm, contrast in rows]
    axes.set_yticks(range(len(rows)), labels)
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel="Phase-encoding line, from the centre")
    edges = [line for frames in rows.values() for line in frames[0].available]
    axes.set_xlim(min(edges) - 1, max(edges) + 1)
    return figure


def _draw_strips(
    axes: Axes,
    masks: Sequence[Sequence[int]],
    top: float,
    bottom: float,
    colour: str,
    alpha: float = 1,
) -> None:
    """Draw masks one under another, with a bar for each line."""
    for index, lines in enumerate(masks):
        height = (bottom - top) / len(masks)
        bars = [(line - 0.42, 0.84) for line in lines]
        axes.broken_barh(bars, (top + index * height, height), facecolor=colour, alpha=alpha)


def plot_trajectory(trajectory: TrajectoryFigure, colour: str) -> Figure:
    """Plot a trajectory before and after learning, its point spread, its gradient and its slew."""
    figure = Figure(figsize=(WIDTH_IN, 5))
    above, below = figure.subfigures(2, 1, squeeze=False, height_ratios=(3, 2))[:, 0]
    stages = {"Trajectory": trajectory.coordinates}
    if trajectory.start is not None:
        stages = {"Before learning": trajectory.start, "After learning": trajectory.coordinates}
    *panels, spread_axes = above.subplots(1, len(stages) + 1)
    k_max = max(np.abs(coordinates).max() for coordinates in stages.values())
    for axes, (title, coordinates) in zip(panels, stages.items(), strict=True):
        _draw_shots(axes, coordinates, trajectory.matrix, k_max, colour)
        axes.set_title(title)
    spread_db = 20 * np.log10(np.maximum(trajectory.point_spread, 1e-6))
    image = spread_axes.imshow(spread_db, cmap="magma", vmin=-50, vmax=0, aspect="auto")
    spread_axes.set(title="Point spread, dB", xticks=[], yticks=[], box_aspect=1)
    above.colorbar(image, ax=spread_axes, shrink=0.8)
    waveforms = {"Gradient, mT/m": trajectory.gradient_mt_m, "Slew, T/m/s": trajectory.slew_t_m_s}
    for axes, label, limit in zip(below.subplots(1, 2), waveforms, trajectory.limits, strict=True):
        _draw_waveform(axes, trajectory.time_ms, waveforms[label], limit, colour)
        axes.set_ylabel(label)
    return figure


def _draw_shots(
    axes: Axes, coordinates: Coordinates, matrix: tuple[int, int], k_max: float, colour: str
) -> None:
    """Draw (samples, shots, 2) in cycles/FOV, zoomed in if `k_max` is short of k-space's edge."""
    shots = coordinates[:, :: math.ceil(coordinates.shape[1] / _MAX_SHOTS_DRAWN)]
    k_rows, k_columns = shots[..., 0], shots[..., 1]
    axes.plot(k_columns, k_rows, color=GREY, linewidth=0.4, rasterized=True)
    axes.plot(k_columns[:, 0], k_rows[:, 0], color=colour, linewidth=1.2)
    visible_fraction = min(2.2 * k_max / max(matrix), 1)
    half_height, half_width = np.multiply(matrix, 0.52 * visible_fraction)
    axes.set(xlim=(-half_width, half_width), ylim=(half_height, -half_height))
    axes.set(xlabel="Cycles/FOV", box_aspect=1)


def _draw_waveform(
    axes: Axes, time_ms: Floats, magnitudes: Floats, limit: float, colour: str
) -> None:
    """Draw the first shot of (times, shots), over the range of them all."""
    time_ms = time_ms[: len(magnitudes)]
    lowest, highest = magnitudes.min(axis=1), magnitudes.max(axis=1)
    axes.fill_between(time_ms, lowest, highest, color=GREY, alpha=0.3, linewidth=0, rasterized=True)
    axes.plot(time_ms, magnitudes[:, 0], color=colour, linewidth=1)
    axes.axhline(limit, color=GREY, linestyle="--", linewidth=1)
    axes.set(xlabel="Time from the first sample, ms", ylim=(0, 1.08 * limit))
