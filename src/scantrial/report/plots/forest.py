"""Forest plots: each arm's difference from the reference, against the margin."""

import textwrap
from collections.abc import Mapping
from typing import NamedTuple

from matplotlib.figure import Figure

from scantrial.report.plots.style import GREY, MAX_LABEL_LENGTH, PANEL_IN, arm_colours, draw_row
from scantrial.report.results import Results
from scantrial.stats.estimate import Interval


class _Row(NamedTuple):
    """One arm's gain over the reference, in which higher is better."""

    colour: str
    gain: float
    ci: Interval
    verdict: str
    is_superior: bool = False


def plot_endpoint_differences(results: Results) -> list[Figure]:
    """Return a plot for each endpoint that binary targets have: AUROC, or a lesion-level one."""
    names_targets, colours = len(results.cohort.targets) > 1, arm_colours(results)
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
                colours[arm], gain, (low, high), outcome.verdict
            )
    return [_plot_forest(rows, margin, label) for (label, margin), rows in plots.items()]


def plot_psnr_differences(results: Results) -> Figure:
    rows = {
        arm: _Row(
            arm_colours(results)[arm],
            outcome.difference,
            outcome.difference_ci,
            outcome.verdict,
            bool(outcome.superior),
        )
        for arm, outcome in results.images.items()
        if outcome.verdict and outcome.difference_ci and outcome.difference is not None
    }
    return _plot_forest(rows, results.margin_db, f"PSNR in dB minus that of {results.reference}")


def _plot_forest(rows: Mapping[str, _Row], margin: float, label: str) -> Figure:
    width_in = PANEL_IN[0] + 0.07 * max(max(map(len, rows), default=0) - 10, 0)
    figure = Figure(figsize=(width_in, 1.2 + 0.3 * len(rows)))
    axes = figure.subplots()
    for row, outcome in enumerate(rows.values()):
        has_passed = outcome.verdict == "non-inferior"
        draw_row(axes, row, outcome.gain, outcome.ci, outcome.colour, has_passed)
        verdict = "better" if outcome.is_superior else outcome.verdict
        axes.text(1.02, row, verdict, va="center", transform=axes.get_yaxis_transform())
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.axvline(-margin, color=GREY, linestyle="--", linewidth=1)
    left, right = axes.get_xlim()
    left = min(left, -1.3 * margin)
    axes.axvspan(left, -margin, color="#eef0f4", zorder=0)
    axes.text(-margin, 1.02, "margin", c=GREY, ha="center", transform=axes.get_xaxis_transform())
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set(xlim=(left, right), ylim=(len(rows) - 0.4, -0.6))
    axes.locator_params(axis="x", nbins=4)
    figure.supxlabel(textwrap.fill(f"{label}, with 95% interval", MAX_LABEL_LENGTH), size=10)
    return figure
