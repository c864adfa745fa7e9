"""Draws the quality gate's plots, and writes its pages."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from scantrial.base.files import write_atomically, write_text
from scantrial.report.page import embed_figure, plot_style, render
from scantrial.report.quality import VERDICTS, Assessment, QualityReport, RaterAgreement

_COLOURS = {"pass": "#009e73", "moderate": "#e69f00", "fail": "#b42318"}
_MAX_PLOTS = 40


def plot_slices(axes: Axes, assessment: Assessment) -> None:
    """Plot each slice's noise score beside the pass mark. A cross marks a slice with motion.

    Args:
        axes: the axes to draw on.
        assessment: the scan's quality.
    """
    slices = assessment.slices
    moderate_band = assessment.fails_below, assessment.passes_from
    axes.axhspan(*moderate_band, color=_COLOURS["moderate"], alpha=0.12, lw=0)
    axes.axhline(assessment.pass_mark, color="red", lw=1.2, label="Pass mark")
    indices = np.array([quality.slice for quality in slices])
    scores = np.array([quality.score for quality in slices])
    colours = np.array([_COLOURS[quality.verdict] for quality in slices])
    has_motion = np.array([quality.motion for quality in slices]) >= assessment.motion_passes_below
    axes.plot(indices, scores, color="#c3c9d4", lw=1, zorder=1)
    for subset, marker in ((~has_motion, "o"), (has_motion, "X")):
        axes.scatter(indices[subset], scores[subset], 40, colours[subset], marker=marker, lw=0)
    if has_motion.any():
        axes.scatter([], [], 40, "#566074", marker="X", lw=0, label="Motion")
    slice_count = len(slices) + len(assessment.left_out)
    axes.set(xlabel="Slice", ylabel="Score", xlim=(-0.7, slice_count - 0.3), ymargin=0.15)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderpad=0)


def plot_verdicts(axes: Axes, assessment: Assessment) -> None:
    """Plot a pie chart of the slices' verdicts, in which blank slices fail.

    Args:
        axes: the axes to draw on.
        assessment: the scan's quality.
    """
    verdicts = [quality.verdict for quality in assessment.slices]
    verdicts += ["fail" for _ in assessment.artefacts.get("blank slices", [])]
    counts = {verdict: verdicts.count(verdict) for verdict in VERDICTS if verdict in verdicts}
    axes.set_axis_off()
    if counts:
        colours = [_COLOURS[verdict] for verdict in counts]
        labels = [f"{count} {verdict}" for verdict, count in counts.items()]
        axes.pie(list(counts.values()), colors=colours, startangle=90)
        axes.legend(labels, loc="center left", bbox_to_anchor=(0.95, 0.5), handlelength=1)


def write_quality_plots(path: Path, assessment: Assessment) -> None:
    """Write the two plots of one scan as a picture.

    Args:
        path: the `.png` file.
        assessment: the scan's quality.
    """
    with plot_style(), write_atomically(path) as scratch:
        _draw_figure(assessment).savefig(scratch, format="png", dpi=120)


def write_quality_page(path: Path, report: QualityReport) -> None:
    """Write a page with a sortable table of scans, worst first, and the plots of the worst 40.

    Args:
        path: the `.html` file.
        report: the result of `score_quality`.
    """
    scans = sorted(report.scans, key=lambda scan: scan.rank)
    with plot_style():
        plots = [embed_figure(_draw_figure(scan)) for scan in scans[:_MAX_PLOTS]]
    # Pages run no script, so each row carries its rank in every order, for the style sheet.
    orders = {
        "verdict": range(len(scans)),
        "file": _rank([scan.file.casefold() for scan in scans]),
        "score": _rank([scan.score for scan in scans]),
        "motion": _rank([-scan.motion for scan in scans]),
    }
    write_text(path, render("quality.html", report=report, scans=scans, plots=plots, orders=orders))


def write_agreement_page(path: Path, agreement: RaterAgreement) -> None:
    """Write a page with each pair of raters' agreement and confusion matrices.

    Args:
        path: the `.html` file.
        agreement: the result of `quality_agreement`.
    """
    write_text(path, render("quality-agreement.html", agreement=agreement))


def _draw_figure(assessment: Assessment) -> Figure:
    """Return the two plots that an operator sees. Call this under `plot_style`."""
    figure = Figure(figsize=(9, 2.6))
    left, right = figure.subplots(1, 2, width_ratios=(3, 1.1))
    plot_slices(left, assessment)
    plot_verdicts(right, assessment)
    return figure


def _rank(keys: Sequence[float] | Sequence[str]) -> list[int]:
    """Return each key's position in ascending order."""
    return np.argsort(np.argsort(keys, kind="stable")).tolist()
