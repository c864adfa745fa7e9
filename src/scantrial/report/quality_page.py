"""Draws the quality gate's plots, and writes its pages."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from scantrial.base.files import write_atomically, write_text
from scantrial.data.scan import Scan
from scantrial.report.page import data_url, embed_figure, plot_style, render
from scantrial.report.quality import (
    VERDICTS,
    Assessment,
    QualityReport,
    RaterAgreement,
    ScoredFile,
    SliceQuality,
)
from scantrial.report.quality_rules import explain_verdict, find_worst_slice
from scantrial.report.slice_pictures import encode_slice

_COLOURS = {"pass": "#009e73", "moderate": "#e69f00", "fail": "#b42318"}
_MAX_PLOTS = 40
_MAX_CONTRASTS_SHOWN = 4


class _Row(NamedTuple):
    """What the page shows of one scan.

    Attributes:
        worst: the worst slice's quality, or None if that slice was left out.
        pictures: data URLs of the worst slice, in each contrast.
        plots: a data URL of the scan's plots, if it is among the worst scans.
    """

    scan: ScoredFile
    explanation: str
    failing_count: int
    judged_count: int
    unjudged_count: int
    worst_index: int
    worst: SliceQuality | None
    pictures: Sequence[str]
    plots: str | None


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
    axes.set(xlabel="Slice", ylabel="Noise score", xlim=(-0.7, slice_count - 0.3), ymargin=0.15)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderpad=0)


def plot_verdicts(axes: Axes, assessment: Assessment) -> None:
    """Plot a pie chart of the slices' verdicts, in which blank slices fail.

    Args:
        axes: the axes to draw on.
        assessment: the scan's quality.
    """
    verdicts = list(_verdict_by_slice(assessment).values())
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


def draw_worst_slice(scan: Scan, assessment: Assessment) -> list[str]:
    """Return data URLs of a scan's worst slice: its first frame, in each of the first contrasts."""
    images = scan.image([find_worst_slice(assessment)])[0, :_MAX_CONTRASTS_SHOWN, 0]
    return [
        data_url(encode_slice(image, scan.affine, oriented=scan.oriented), "jpeg")
        for image in images
    ]


def write_quality_page(
    path: Path, report: QualityReport, worst_slices: Mapping[str, Sequence[str]]
) -> None:
    """Write a page with a sortable table of scans, worst first, and the plots of the worst 40.

    Args:
        path: the `.html` file.
        report: the result of `score_quality`.
        worst_slices: by file, the pictures from `draw_worst_slice`. It may be empty.
    """
    scans = sorted(report.scans, key=lambda scan: scan.rank)
    with plot_style():
        rows = [
            _make_row(scan, worst_slices.get(scan.file, ()), has_plots=place < _MAX_PLOTS)
            for place, scan in enumerate(scans)
        ]
    counts = dict.fromkeys(VERDICTS, 0) | Counter(scan.verdict for scan in scans)
    write_text(path, render("quality.html", report=report, rows=rows, counts=counts))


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


def _make_row(scan: ScoredFile, pictures: Sequence[str], has_plots: bool) -> _Row:
    verdicts, worst_index = _verdict_by_slice(scan), find_worst_slice(scan)
    plots = None
    if has_plots:  # One is above the other, so that they stay legible on a phone.
        figure = Figure(figsize=(4.6, 4))
        upper, lower = figure.subplots(2, 1, height_ratios=(2.4, 1))
        plot_slices(upper, scan)
        plot_verdicts(lower, scan)
        plots = embed_figure(figure)
    return _Row(
        scan=scan,
        explanation=explain_verdict(scan),
        failing_count=list(verdicts.values()).count("fail"),
        judged_count=len(verdicts),
        unjudged_count=len(set(scan.left_out) - set(verdicts)),
        worst_index=worst_index,
        worst=next((quality for quality in scan.slices if quality.slice == worst_index), None),
        pictures=pictures,
        plots=plots,
    )


def _verdict_by_slice(assessment: Assessment) -> dict[int, str]:
    """Return each judged slice's verdict. One with an artefact fails, even if it has no score."""
    unscored = {index: "fail" for indices in assessment.artefacts.values() for index in indices}
    return unscored | {quality.slice: quality.verdict for quality in assessment.slices}
