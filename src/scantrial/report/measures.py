"""The report's figures of numbers and classes."""

import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scantrial.report.plots import GREY, VERDICT_COLOURS, arm_colours
from scantrial.report.results import Results
from scantrial.stats.measures import ClassOutcome, NumberOutcome

_MOST_POINTS = 2000


def _panels(
    count: int, most_across: int, height: float, **sharing: bool
) -> tuple[Figure, list[Axes]]:
    down = math.ceil(count / most_across)
    figure = Figure(figsize=(9, height * down))
    across = max(math.ceil(count / down), 2)
    panels = list(figure.subplots(down, across, squeeze=False, **sharing).flat)  # type: ignore[call-overload]
    for axes in panels[count:]:
        axes.set_visible(False)
    return figure, panels[:count]


def overview(results: Results) -> Figure:
    """For each target, every arm's figure beside the reference's and the margin."""
    arms = list(arm_colours(results))
    figure, panels = _panels(len(results.measures), 3, 1 + 0.24 * len(arms), sharey=True)
    for axes, (target, outcomes) in zip(panels, results.measures.items(), strict=True):
        for arm, own in outcomes.items():
            colour = VERDICT_COLOURS[own.verdict] if own.verdict else "#111111"
            axes.plot(own.figure[2], [arms.index(arm)] * 2, color=colour, linewidth=2)
            axes.plot(own.figure[1], arms.index(arm), "o", color=colour)
        base = outcomes[results.reference]
        name, value, _ = base.figure
        worse = base.margin if isinstance(base, NumberOutcome) else -base.margin
        axes.axvline(value + worse, color=VERDICT_COLOURS["inferior"], linestyle="--", linewidth=1)
        axes.set_yticks(range(len(arms)), arms)
        axes.set(title=target, xlabel=name[0].upper() + name[1:], ylim=(len(arms) - 0.4, -0.6))
        axes.locator_params(axis="x", nbins=5)
    return figure


def bland_altman(results: Results, target: str, rows: pd.DataFrame) -> Figure:
    """Each arm's errors against the mean of its estimate and the truth."""
    outcomes, colours = results.measures[target], arm_colours(results)
    figure, panels = _panels(len(outcomes), 4, 2.6, sharex=True, sharey=True)
    for axes, (arm, outcome) in zip(panels, outcomes.items(), strict=True):
        assert isinstance(outcome, NumberOutcome)
        own = rows.loc[rows["arm"] == arm, ["truth", "score"]].to_numpy(float)
        truth, score = own[:: math.ceil(len(own) / _MOST_POINTS)].T
        axes.plot((truth + score) / 2, score - truth, ".", color=colours[arm], alpha=0.7)
        axes.axhline(outcome.bias, color=GREY, linewidth=1)
        for limit in outcome.limits_of_agreement:
            axes.axhline(limit, color=GREY, linewidth=1, linestyle="--")
        axes.set_title(arm)
    figure.supxlabel("Mean of estimate and truth", size=10)
    figure.supylabel("Estimate minus truth", size=10)
    return figure


def confusions(results: Results, target: str) -> Figure:
    """How often each true class was called each class."""
    outcomes = results.measures[target]
    figure, panels = _panels(len(outcomes), 3, 3)
    for axes, (arm, own) in zip(panels, outcomes.items(), strict=True):
        assert isinstance(own, ClassOutcome)
        counts, names = np.array(own.confusion), [name[:14] for name in own.classes]
        axes.imshow(counts, cmap="Blues", vmin=0)
        for (row, column), count in np.ndenumerate(counts) if len(counts) <= 10 else []:
            colour = "white" if count > 0.6 * counts.max() else "black"
            axes.text(column, row, str(count), ha="center", va="center", color=colour, size=9)
        axes.set_xticks(range(len(names)), names, rotation=40, ha="right", size=8)
        axes.set_yticks(range(len(names)), names, size=8)
        axes.set_title(arm)
    figure.supxlabel("Called", size=10)
    figure.supylabel("True", size=10)
    return figure
