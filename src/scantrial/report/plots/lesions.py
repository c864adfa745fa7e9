"""Figures of one target's lesions: the FROC curves, and the sensitivity at each size."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scantrial.report.plots.style import add_legend, arm_colours, new_panel, use_log_x_axis
from scantrial.report.results import Results
from scantrial.stats.froc import FROC_RATES
from scantrial.stats.lesion_accuracy import LesionOutcome

_GROUP_WIDTH = 0.5  # over which the arms stand side by side, in steps between two sizes


def plot_froc(results: Results, target: str) -> list[Figure]:
    """Plot each arm's FROC curve, and its sensitivity for each size of lesion."""
    panels = [new_panel(len(results.lesions[target])) for _ in range(2)]
    (_, curves), (_, by_size) = panels
    outcomes = results.lesions[target]
    colours = {arm: colour for arm, colour in arm_colours(results).items() if arm in outcomes}
    for number, (arm, colour) in enumerate(colours.items()):
        points = outcomes[arm].froc
        percents = [100 * point.sensitivity for point in points]
        curves.plot(FROC_RATES, percents, "o-", color=colour, markersize=4, label=arm)
        if number == 0:
            low, high = 100 * np.transpose([point.sensitivity_ci for point in points])
            curves.fill_between(FROC_RATES, low, high, color=colour, alpha=0.1, linewidth=0)
        offset = _GROUP_WIDTH * ((number + 0.5) / len(colours) - 0.5)
        _draw_sizes(by_size, outcomes[arm], offset, colour)
        by_size.plot([], [], "o", color=colour, markersize=4, label=arm)
    use_log_x_axis(curves)
    curves.set_xticks(FROC_RATES)
    curves.set(xlabel="False positives per scan")
    for figure, axes in panels:
        axes.set(ylabel="Lesions found, %", ylim=(-3, 103))
        add_legend(figure)
    return [figure for figure, _ in panels]


def _draw_sizes(axes: Axes, outcome: LesionOutcome, offset: float, colour: str) -> None:
    for place, accuracy in enumerate(outcome.by_size.values()):
        if accuracy.sensitivity is not None and accuracy.sensitivity_ci:
            x = place + offset
            axes.plot([x, x], 100 * np.array(accuracy.sensitivity_ci), color=colour, linewidth=1)
            axes.plot(x, 100 * accuracy.sensitivity, "o", color=colour, markersize=4)
    labels = [f"{size}\n({accuracy.count})" for size, accuracy in outcome.by_size.items()]
    axes.set_xticks(range(len(labels)), labels, size=9)
    axes.set(xlabel="Diameter (number of lesions)", xlim=(-0.5, len(labels) - 0.5))
