"""The report's figures and tables of trajectories and reconstructed images."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scantrial.base.files import digest
from scantrial.protocol.gradients import Coordinates
from scantrial.report.plots import GREY, VERDICT_COLOURS
from scantrial.report.results import ImageCase, Results, TrajectoryFigure

_SHOTS, _FIRST = "#0072B2", "#E69F00"
_MOST_SHOTS_DRAWN = 128


def path_figure(path: TrajectoryFigure) -> Figure:
    """A trajectory before and after learning, its point spread, and its gradient and slew."""
    figure = Figure(figsize=(9, 5))
    above, below = figure.subfigures(2, 1, squeeze=False, height_ratios=(3, 2))[:, 0]
    paths = [("Trajectory", path.coordinates)]
    if path.start is not None:
        paths = [("Before learning", path.start), ("After learning", path.coordinates)]
    *panels, spread = above.subplots(1, len(paths) + 1)
    for axes, (title, coordinates) in zip(panels, paths, strict=True):
        _draw_path(axes, coordinates, path.matrix, max(np.abs(own).max() for _, own in paths))
        axes.set_title(title)
    decibels = 20 * np.log10(np.maximum(path.point_spread, 1e-6))
    shown = spread.imshow(decibels, cmap="magma", vmin=-50, vmax=0, aspect="auto")
    spread.set(title="Point spread, dB", xticks=[], yticks=[], box_aspect=1)
    above.colorbar(shown, ax=spread, shrink=0.8)
    sizes = {"Gradient, mT/m": path.gradient_mt_m, "Slew, T/m/s": path.slew_t_m_s}
    for axes, label, limit in zip(below.subplots(1, 2), sizes, path.limits, strict=True):
        size, time = sizes[label], path.time_ms[: len(sizes[label])]
        axes.fill_between(time, size.min(axis=1), size.max(axis=1), color=_SHOTS, alpha=0.3, lw=0)
        axes.plot(time, size[:, 0], color=_FIRST, linewidth=1)
        axes.axhline(limit, color=VERDICT_COLOURS["inferior"], linestyle="--", linewidth=1)
        axes.set(xlabel="Time from the first sample, ms", ylabel=label, ylim=(0, 1.08 * limit))
    return figure


def _draw_path(axes: Axes, coordinates: Coordinates, matrix: tuple[int, int], reach: float) -> None:
    down, across = coordinates[:, :: -(-coordinates.shape[1] // _MOST_SHOTS_DRAWN)].transpose(
        2, 0, 1
    )
    axes.plot(across, down, color=_SHOTS, linewidth=0.5)
    axes.plot(across[:, 0], down[:, 0], color=_FIRST, linewidth=1.2)
    rows, columns = np.multiply(matrix, 0.52 * min(2.2 * reach / max(matrix), 1))
    axes.set(xlim=(-columns, columns), ylim=(rows, -rows), xlabel="Cycles/FOV", box_aspect=1)


def image_row(case: ImageCase, arms: Sequence[str], columns: int) -> Figure:
    """The full scan's slice, then these arms' images over their errors."""
    figure = Figure(figsize=(9, 2 * 9 / columns * min(case.shape, 2) + 0.4))
    panels = figure.subplots(2, columns, squeeze=False)
    for axes in panels.flat:
        axes.set_axis_off()
    style = {"vmin": 0, "extent": (0, 1, 0, case.shape)}
    images = [case.full, *(case.images[arm] for arm in arms)]
    for axes, title, image in zip(panels[0], ["Full scan", *arms], images, strict=False):
        axes.imshow(image, cmap="gray", vmax=1, **style)
        axes.set_title(title.replace("+", "\n+"), color=GREY if image is case.full else "black")
    for axes, arm in zip(panels[1, 1:], arms, strict=False):
        axes.imshow(case.errors[arm], cmap="gray", vmax=1 / 3, **style)
    return figure


class Cell(NamedTuple):
    psnr: float
    ssim: float
    matched: bool
    best: bool


class Transfer(NamedTuple):
    methods: list[str]
    rows: list[tuple[str, list[Cell | None]]]


def transfer_table(results: Results) -> Transfer | None:
    """Arms that differ only in their reconstruction share a row. None if no two do."""
    arms, outcomes = results.study["arms"], results.images
    groups: dict[str, dict[str, str]] = {}
    for name in outcomes:
        method = (arms[name]["reconstruction"] or {"kind": "rss"})["kind"]
        rest = digest(arms[name] | {"reconstruction": None})
        groups.setdefault(name if method in groups.get(rest, {}) else rest, {})[method] = name
    if len(groups) < 2 or max(map(len, groups.values())) < 2:
        return None
    methods = list(dict.fromkeys(method for group in groups.values() for method in group))

    def cell(name: str, method: str) -> Cell:
        best = max(outcomes[group[method]].psnr for group in groups.values() if method in group)
        learn, own = arms[name]["learn"], outcomes[name]
        matched = bool(learn) and (learn["reconstruction"] or {}).get("kind") == method
        return Cell(own.psnr, own.ssim, matched, own.psnr == best)

    rows = [
        (
            ", ".join(dict.fromkeys(name.removesuffix(f"+{own}") for own, name in group.items())),
            [cell(group[method], method) if method in group else None for method in methods],
        )
        for group in groups.values()
    ]
    return Transfer(methods, rows)
