"""The quality gate's plots and pages."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from scantrial.base.files import replacing, write_text
from scantrial.report.page import embedded, plot_style, render
from scantrial.report.quality import VERDICTS, Agreement, Assessment, QualityReport

COLOURS = {"pass": "#009e73", "moderate": "#e69f00", "fail": "#b42318"}
MOST_PLOTS = 40


def plot_slices(axes: Axes, found: Assessment) -> None:
    """Each slice's score beside the pass mark. A cross is a slice with motion."""
    axes.axhspan(found.fails_below, found.passes_from, color=COLOURS["moderate"], alpha=0.12, lw=0)
    axes.axhline(found.pass_mark, color="red", lw=1.2, label="Pass mark")
    numbers, scores = np.array([(own.slice, own.score) for own in found.slices]).reshape(-1, 2).T
    colours = np.array([COLOURS[own.verdict] for own in found.slices])
    moved = np.array([own.motion >= found.motion_passes_below for own in found.slices], bool)
    axes.plot(numbers, scores, color="#c3c9d4", lw=1, zorder=1)
    for chosen, marker in ((~moved, "o"), (moved, "X")):
        axes.scatter(numbers[chosen], scores[chosen], 40, colours[chosen], marker=marker, lw=0)
    if moved.any():
        axes.scatter([], [], 40, "#566074", marker="X", lw=0, label="Motion")
    count = len(found.slices) + len(found.left_out)
    axes.set(xlabel="Slice", ylabel="Score", xlim=(-0.7, count - 0.3), ymargin=0.15)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderpad=0)


def plot_verdicts(axes: Axes, found: Assessment) -> None:
    """A pie of the slices' verdicts."""
    verdicts = [own.verdict for own in found.slices]
    shown = [verdict for verdict in VERDICTS if verdict in verdicts]
    axes.set_axis_off()
    if shown:
        counts = [verdicts.count(verdict) for verdict in shown]
        labels = [f"{count} {verdict}" for count, verdict in zip(counts, shown, strict=True)]
        axes.pie(counts, colors=[COLOURS[verdict] for verdict in shown], startangle=90)
        axes.legend(labels, loc="center left", bbox_to_anchor=(0.95, 0.5), handlelength=1)


def quality_figure(found: Assessment) -> Figure:
    """The two plots that an operator sees. Draw or save it under `plot_style`."""
    figure = Figure(figsize=(9, 2.6))
    left, right = figure.subplots(1, 2, width_ratios=(3, 1.1))
    plot_slices(left, found)
    plot_verdicts(right, found)
    return figure


def write_quality_plots(path: Path, found: Assessment) -> None:
    with plot_style(), replacing(path) as scratch:
        quality_figure(found).savefig(scratch, format="png", dpi=120)


def write_quality_page(path: Path, report: QualityReport) -> None:
    """A table that sorts by any column, worst first, and the plots of the worst scans."""
    scans = sorted(report.scans, key=lambda scan: scan.rank)
    with plot_style():
        plots = [embedded(quality_figure(scan)) for scan in scans[:MOST_PLOTS]]
    # Pages run no script, so each row carries its place in every order, for the style sheet.
    orders = {
        "verdict": range(len(scans)),
        "file": _places([scan.file.casefold() for scan in scans]),
        "score": _places([scan.score for scan in scans]),
        "motion": _places([-scan.motion for scan in scans]),
    }
    write_text(path, render("quality.html", report=report, scans=scans, plots=plots, orders=orders))


def _places(keys: Sequence[float] | Sequence[str]) -> list[int]:
    return np.argsort(np.argsort(keys, kind="stable")).tolist()


def write_agreement_page(path: Path, agreement: Agreement) -> None:
    write_text(path, render("quality-agreement.html", found=agreement))
