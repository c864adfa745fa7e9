"""Forest plots: each arm's difference from the reference, against the margin."""

from collections.abc import Mapping

from matplotlib.figure import Figure

from scantrial.report.plots.style import GREY, RED, VERDICT_COLOURS, WIDTH_IN
from scantrial.report.results import Results
from scantrial.stats.accuracy import Outcome
from scantrial.stats.image_quality import ImageOutcome


def plot_auroc_differences(results: Results) -> Figure:
    names_targets = len(results.cohort.targets) > 1
    rows = {
        f"{arm}, {target}" if names_targets else arm: outcome
        for arm, outcomes in results.findings.items()
        for target, outcome in outcomes.items()
        if arm != results.reference
    }
    return _plot_forest(rows, results.margin, f"AUROC minus that of {results.reference}")


def plot_psnr_differences(results: Results) -> Figure:
    rows = {arm: outcome for arm, outcome in results.images.items() if arm != results.reference}
    return _plot_forest(rows, results.margin_db, f"PSNR in dB minus that of {results.reference}")


def _plot_forest(rows: Mapping[str, Outcome | ImageOutcome], margin: float, label: str) -> Figure:
    figure = Figure(figsize=(WIDTH_IN, 1 + 0.36 * len(rows)))
    axes = figure.subplots()
    for row, outcome in enumerate(rows.values()):
        assert outcome.verdict and outcome.difference_ci and outcome.difference is not None
        colour = VERDICT_COLOURS[outcome.verdict]
        axes.plot(outcome.difference_ci, [row, row], color=colour, linewidth=2)
        axes.plot(outcome.difference, row, "o", color=colour)
        is_superior = isinstance(outcome, ImageOutcome) and outcome.superior
        verdict = "better" if is_superior else outcome.verdict
        axes.text(1.02, row, verdict, c=colour, va="center", transform=axes.get_yaxis_transform())
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.axvline(-margin, color=RED, linestyle="--", linewidth=1)
    left, right = axes.get_xlim()
    left = min(left, -1.3 * margin)
    axes.axvspan(left, -margin, color="#fdf0ee", zorder=0)
    axes.text(-margin, 1.02, "margin", c=GREY, ha="center", transform=axes.get_xaxis_transform())
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set(xlim=(left, right), ylim=(len(rows) - 0.4, -0.6), xlabel=f"{label}, with 95% interval")
    return figure
