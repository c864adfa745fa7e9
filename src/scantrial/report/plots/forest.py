"""Forest plots: each arm's difference from the reference, against the margin."""

from collections.abc import Mapping
from typing import NamedTuple

from matplotlib.figure import Figure

from scantrial.report.plots.style import GREY, RED, VERDICT_COLOURS, WIDTH_IN
from scantrial.report.results import Results
from scantrial.stats.estimate import Interval


class _Row(NamedTuple):
    """One arm's gain over the reference, in which higher is better."""

    gain: float
    ci: Interval
    verdict: str
    is_superior: bool = False


def plot_endpoint_differences(results: Results) -> list[Figure]:
    """Return a plot for each endpoint that binary targets have: AUROC, or a lesion-level one."""
    names_targets = len(results.cohort.targets) > 1
    plots: dict[tuple[str, float], dict[str, _Row]] = {}
    for arm, outcomes in results.findings.items():
        for target, outcome in outcomes.items():
            endpoint = outcome.endpoint
            if not (outcome.verdict and endpoint.difference_ci and endpoint.difference is not None):
                continue
            gain, (low, high) = endpoint.difference, endpoint.difference_ci
            label = f"{endpoint.title}: the arm's minus {results.reference}'s"
            if endpoint.lower_is_better:
                gain, low, high = -gain, -high, -low
                label = f"{endpoint.title}: {results.reference}'s minus the arm's"
            rows = plots.setdefault((label, results.margin_of(target)), {})
            rows[f"{arm}, {target}" if names_targets else arm] = _Row(
                gain, (low, high), outcome.verdict
            )
    return [_plot_forest(rows, margin, label) for (label, margin), rows in plots.items()]


def plot_psnr_differences(results: Results) -> Figure:
    rows = {
        arm: _Row(
            outcome.difference, outcome.difference_ci, outcome.verdict, bool(outcome.superior)
        )
        for arm, outcome in results.images.items()
        if outcome.verdict and outcome.difference_ci and outcome.difference is not None
    }
    return _plot_forest(rows, results.margin_db, f"PSNR in dB minus that of {results.reference}")


def _plot_forest(rows: Mapping[str, _Row], margin: float, label: str) -> Figure:
    figure = Figure(figsize=(WIDTH_IN, 1 + 0.36 * len(rows)))
    axes = figure.subplots()
    for row, outcome in enumerate(rows.values()):
        colour = VERDICT_COLOURS[outcome.verdict]
        axes.plot(outcome.ci, [row, row], color=colour, linewidth=2)
        axes.plot(outcome.gain, row, "o", color=colour)
        verdict = "better" if outcome.is_superior else outcome.verdict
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
