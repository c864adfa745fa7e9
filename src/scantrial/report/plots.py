"""The figures of a trial's report."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from scantrial.report.pictures import show_image
from scantrial.report.results import Case, Results
from scantrial.report.wording import percent
from scantrial.stats.accuracy import Outcome
from scantrial.stats.image_quality import ImageOutcome
from scantrial.stats.predictions import Readings
from scantrial.stats.roc import roc_curve

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9")
VERDICT_COLOURS = {"non-inferior": "#1a7f4b", "inconclusive": "#946200", "inferior": "#b42318"}
GREY = "#667085"


def arm_colours(results: Results) -> dict[str, str]:
    others = [arm for arm in results.arms if arm != results.reference]
    return {results.reference: "#111111"} | {
        arm: COLOURS[index % len(COLOURS)] for index, arm in enumerate(others)
    }


def forest(results: Results, images: bool = False) -> Figure:
    """Each arm's difference from the reference in AUROC, or in PSNR, against the margin."""
    several = len(results.cohort.targets) > 1
    rows: list[tuple[str, Outcome | ImageOutcome]] = [
        (f"{arm}, {target}" if several and not images else arm, outcome)
        for arm, outcomes in results.arms.items()
        for target, outcome in outcomes.items()
        if isinstance(outcome, Outcome | ImageOutcome)
        and isinstance(outcome, ImageOutcome) == images
        and arm != results.reference
    ]
    margin, measure = (results.margin_db, "PSNR in dB") if images else (results.margin, "AUROC")
    figure = Figure(figsize=(9, 1 + 0.36 * len(rows)))
    axes = figure.subplots()
    for place, (_, outcome) in enumerate(rows):
        assert outcome.verdict and outcome.difference_ci and outcome.difference is not None
        colour = VERDICT_COLOURS[outcome.verdict]
        axes.plot(outcome.difference_ci, [place, place], color=colour, linewidth=2)
        axes.plot(outcome.difference, place, "o", color=colour)
        beside = axes.get_yaxis_transform()
        words = "better" if getattr(outcome, "superior", False) else outcome.verdict
        axes.text(1.02, place, words, color=colour, va="center", transform=beside)
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.axvline(-margin, color=VERDICT_COLOURS["inferior"], linestyle="--", linewidth=1)
    low, high = axes.get_xlim()
    low = min(low, -1.3 * margin)
    axes.axvspan(low, -margin, color="#fdf0ee", zorder=0)
    above = axes.get_xaxis_transform()
    axes.text(-margin, 1.02, "margin", ha="center", color=GREY, transform=above)
    axes.set_yticks(range(len(rows)), [label for label, _ in rows])
    axes.set(xlim=(low, high), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlabel(f"{measure} minus that of {results.reference}, with 95% interval")
    return figure


def accuracy_and_roc(results: Results, target: str, readings: Mapping[str, Readings]) -> Figure:
    """AUROC against cost, beside the ROC curves."""
    figure = Figure(figsize=(9, 3.9))
    by_cost, curves = figure.subplots(1, 2, width_ratios=(1.25, 1))
    _accuracy_by_cost(by_cost, results, target)
    for arm, colour in arm_colours(results).items():
        own, outcome = readings[arm], results.findings[arm][target]
        false, true = roc_curve(np.tile(own.truth, len(own.score)), own.score.ravel())
        kept = np.unique(np.linspace(0, len(false) - 1, 1500).astype(int))
        curves.plot(false[kept], true[kept], color=colour, label=f"{arm} ({outcome.auc:.3f})")
        if (point := outcome.operating_point) and point.sensitivity and point.specificity:
            curves.plot(1 - point.specificity.value, point.sensitivity.value, "o", color=colour)
    curves.plot([0, 1], [0, 1], color=GREY, linewidth=0.6, linestyle=":")
    curves.set(xlabel="1 - specificity", ylabel="Sensitivity", aspect="equal")
    curves.legend(loc="lower right", fontsize=9)
    return figure


def _accuracy_by_cost(axes: Axes, results: Results, target: str) -> None:
    # A share of readouts means nothing between scanners or sequences, so then time is the cost.
    timed = len({own.sequence for own in results.protocols.values()}) > 1
    costs = {
        arm: (own.scan_time_s or 0) if timed else own.fraction for arm, own in results.cost.items()
    }
    fractions = list(costs.values())
    for arm, colour in arm_colours(results).items():
        outcome, fraction = results.findings[arm][target], costs[arm]
        earlier = fractions[: list(results.arms).index(arm)].count(fraction)
        place = fraction * 1.06**earlier  # arms of one cost stand side by side
        axes.plot([place, place], outcome.auc_ci, color=colour)
        axes.plot(place, outcome.auc, "o", color=colour)
    levels = {"margin": results.findings[results.reference][target].auc - results.margin}
    if target in results.floor:
        levels["slice position alone"] = results.floor[target].auc
    for (label, level), style in zip(levels.items(), ("--", ":"), strict=False):
        axes.axhline(level, color=GREY, linestyle=style, linewidth=1, label=label)
    axes.set(
        xscale="log",
        xlabel="Scan time, s" if timed else "Readouts, against the full scan",
        ylabel="AUROC, with 95% interval",
    )
    axes.set_xlim(
        min(fractions) / 1.5, (1.5 * max(fractions) if timed else 1.06 ** fractions.count(1) * 1.23)
    )
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(
        FuncFormatter(lambda value, _: f"{value:g}" if timed else percent(value))
    )
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.legend(loc="center right", fontsize=9)


def masks(results: Results) -> Figure:
    """Each arm's lines. Where folds chose differently, theirs lie under the model's. A cine's
    frames run down its row."""
    rows = [
        (arm, own)
        for arm, first in results.masks.items()
        for own in (first, *first.others)
        if not own.frame
    ]
    figure = Figure(figsize=(9, 0.7 + (0.5 if rows[0][1].frame is None else 0.8) * len(rows)))
    axes = figure.subplots()
    colours = arm_colours(results)
    for place, (arm, own) in enumerate(rows):
        folds = own.folds if set(own.folds) != {own.deployed} and own.frame is None else []
        frames = [own] if own.frame is None else [own, *own.others]
        height = (0.4 if folds else 0.8) / len(frames)
        strips = [(f.deployed, place - 0.4 + n * height, height, 1.0) for n, f in enumerate(frames)]
        for index, lines in enumerate(folds):
            strips.append(
                (lines, place + 0.04 + 0.36 * index / len(folds), 0.36 / len(folds), 0.45)
            )
        for lines, top, height, alpha in strips:
            bars = [(line - 0.42, 0.84) for line in lines]
            axes.broken_barh(bars, (top, height), facecolor=colours[arm], alpha=alpha)
    labels = [f"{arm}, {own.contrast}" if own.contrast else arm for arm, own in rows]
    axes.set_yticks(range(len(rows)), labels)
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel="Phase-encoding line, from the centre")
    axes.margins(x=0.01)
    return figure


def case_row(case: Case, arms: Sequence[str], columns: int) -> Figure:
    """One slice as these arms saw it, outlined on the first."""
    figure = Figure(figsize=(9, 9 / columns + 0.45))
    panels = figure.subplots(1, columns, squeeze=False)[0]
    for axes in panels:
        axes.set_axis_off()
    for axes, arm in zip(panels, arms, strict=False):
        show_image(axes, case.images[arm], case.aspect)
        if axes is panels[0] and case.outline.any():
            axes.contour(case.outline, [0.5], colors="#ffd23f", linewidths=0.7)
        call = "positive" if case.calls[arm] else "negative"
        colour = "#111111" if case.calls[arm] == case.truth else VERDICT_COLOURS["inferior"]
        axes.set_title(f"{arm}\n{case.scores[arm]:.2f}, {call}", color=colour)
    return figure
