"""Figures of the targets that are numbers, classes or segmentations."""

import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scantrial.report.plots.style import GREY, PANEL_IN, WIDTH_IN, arm_colours, draw_row
from scantrial.report.results import Results
from scantrial.stats.measures import ClassOutcome, NumberOutcome

_MAX_POINTS, _MAX_CLASSES_WITH_COUNTS, _MAX_NAME_LENGTH = 2000, 10, 14


def plot_means(results: Results, target: str) -> Figure:
    """Plot every arm's error, accuracy or Dice, against the margin."""
    outcomes, colours = results.measures[target], arm_colours(results)
    figure = Figure(figsize=(PANEL_IN[0], 0.8 + 0.3 * len(outcomes)))
    axes = figure.subplots()
    for row, (arm, outcome) in enumerate(outcomes.items()):
        _, value, interval = outcome.figure
        draw_row(axes, row, value, interval, colours[arm], outcome.non_inferior is not False)
    reference = outcomes[results.reference]
    metric, value, _ = reference.figure
    worsening = reference.margin if isinstance(reference, NumberOutcome) else -reference.margin
    axes.axvline(value + worsening, color=GREY, linestyle="--", linewidth=1)
    axes.set_yticks(range(len(outcomes)), list(outcomes))
    axes.set(xlabel=metric.capitalize(), ylim=(len(outcomes) - 0.4, -0.6))
    axes.locator_params(axis="x", nbins=5)
    return figure


def plot_bland_altman(results: Results, target: str, predictions: pd.DataFrame) -> Figure:
    """Plot each arm's errors against the mean of its estimate and the true value."""
    outcomes, colours = results.measures[target], arm_colours(results)
    figure, panels = _lay_out(len(outcomes), 4, 2.6, sharex=True, sharey=True)
    for axes, (arm, outcome) in zip(panels, outcomes.items(), strict=True):
        assert isinstance(outcome, NumberOutcome)
        rows = predictions[(predictions["target"] == target) & (predictions["arm"] == arm)]
        rows = rows.iloc[:: math.ceil(len(rows) / _MAX_POINTS)]
        truth, estimate = rows[["truth", "score"]].to_numpy(float).T
        axes.plot((truth + estimate) / 2, estimate - truth, ".", color=colours[arm], alpha=0.7)
        axes.axhline(outcome.bias, color=GREY, linewidth=1)
        for limit in outcome.limits_of_agreement:
            axes.axhline(limit, color=GREY, linewidth=1, linestyle="--")
        axes.set_title(arm)
    figure.supxlabel("Mean of estimate and true value", size=10)
    figure.supylabel("Estimate minus true value", size=10)
    return figure


def plot_confusion_matrices(results: Results, target: str) -> Figure:
    outcomes = results.measures[target]
    figure, panels = _lay_out(len(outcomes), 3, 3)
    for axes, (arm, outcome) in zip(panels, outcomes.items(), strict=True):
        assert isinstance(outcome, ClassOutcome)
        counts = np.array(outcome.confusion)
        axes.imshow(counts, cmap="Greys", vmin=0)
        if len(counts) <= _MAX_CLASSES_WITH_COUNTS:
            for (row, column), count in np.ndenumerate(counts):
                colour = "white" if count > 0.6 * counts.max() else "black"
                axes.text(column, row, str(count), ha="center", va="center", color=colour, size=9)
        names = [name[:_MAX_NAME_LENGTH] for name in outcome.classes]
        axes.set_xticks(range(len(names)), names, rotation=40, ha="right", size=8)
        axes.set_yticks(range(len(names)), names, size=8)
        axes.set_title(arm)
    figure.supxlabel("Predicted class", size=10)
    figure.supylabel("True class", size=10)
    return figure


def _lay_out(
    count: int, max_columns: int, row_height_in: float, sharex: bool = False, sharey: bool = False
) -> tuple[Figure, list[Axes]]:
    """Return a figure with this many panels, spread evenly over as few rows as will hold them."""
    rows = math.ceil(count / max_columns)
    columns = max(math.ceil(count / rows), 2)
    figure = Figure(figsize=(WIDTH_IN, row_height_in * rows))
    panels = list(figure.subplots(rows, columns, squeeze=False, sharex=sharex, sharey=sharey).flat)
    for axes in panels[count:]:
        axes.set_visible(False)
    return figure, panels[:count]
