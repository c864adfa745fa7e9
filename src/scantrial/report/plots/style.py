"""The colours and axes that a trial's figures have in common."""

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from scantrial.report.results import Results
from scantrial.stats.estimate import Interval
from scantrial.stats.lesion_accuracy import EndpointValue

WIDTH_IN = 9
PANEL_IN = (4.5, 3.4)  # A page sets two side by side, and a phone shows one at nearly full size.
MAX_LABEL_LENGTH = 42
_NUDGE = 1.05  # Arms that cost about the same stand side by side, this factor apart.
# Okabe and Ito's palette and then Tol's muted one, which colour-blind readers can tell apart.
PALETTE: tuple[str, ...] = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9")
PALETTE += ("#332288", "#999933", "#882255", "#44AA99", "#AA4499", "#117733")
SKY_BLUE = PALETTE[5]
BLACK, GREY = "#111111", "#667085"


def arm_colours(results: Results) -> dict[str, str]:
    """Return each arm's colour. The reference comes first, and is black.

    In every figure of a trial a colour stands for an arm, and never for its verdict.
    """
    others = [arm for arm in results.arms if arm != results.reference]
    return {results.reference: BLACK} | dict(zip(others, cycle(PALETTE)))


def new_panel(legend_entries: int = 0) -> tuple[Figure, Axes]:
    """Return a figure of one panel, with room below it for a legend of two columns."""
    width_in, height_in = PANEL_IN
    figure = Figure(figsize=(width_in, height_in + 0.2 * math.ceil(legend_entries / 2)))
    return figure, figure.subplots()


def add_legend(figure: Figure) -> None:
    figure.legend(loc="outside lower center", ncols=2, fontsize=9, columnspacing=1)


def spread_apart(costs: Mapping[str, float]) -> dict[str, float]:
    """Return places on a logarithmic axis, each moved right if it would hide the one before."""
    places, last = {}, 0.0
    for arm in sorted(costs, key=costs.__getitem__):
        places[arm] = last = max(costs[arm], _NUDGE * last)
    return places


def draw_arm(
    axes: Axes,
    results: Results,
    arm: str,
    x: float,
    endpoint: EndpointValue,
    is_tested: bool = True,
    label: bool = True,
) -> None:
    """Draw a figure with its interval. Only an arm that passed on that figure has a filled dot."""
    colour = arm_colours(results)[arm]
    marker = "s" if arm == results.reference else "o" if is_tested else "x"
    fill = colour if arm in (results.reference, *results.passed) else "white"
    axes.plot([x, x], endpoint.ci, color=colour, linewidth=1.2)
    axes.plot(x, endpoint.value, marker, color=colour, mfc=fill, label=arm if label else None)


def draw_row(
    axes: Axes, row: int, value: float, ci: Interval, colour: str, is_filled: bool
) -> None:
    """Draw one row of a forest plot."""
    axes.plot(ci, [row, row], color=colour, linewidth=2)
    axes.plot(value, row, "o", color=colour, mfc=colour if is_filled else "white")


def draw_margin(axes: Axes, results: Results, target: str) -> None:
    """Draw the line that an arm's endpoint on a binary target must stay clear of."""
    endpoint, margin = (
        results.findings[results.reference][target].endpoint,
        results.margin_of(target),
    )
    level = endpoint.value + (margin if endpoint.lower_is_better else -margin)
    label = f"reference {'plus' if endpoint.lower_is_better else 'minus'} the margin"
    axes.axhline(level, color=GREY, linestyle="--", linewidth=1, label=label)
    axes.set_ylabel(textwrap.fill(f"{endpoint.title}, with 95% interval", MAX_LABEL_LENGTH))


def use_log_x_axis(
    axes: Axes,
    format_tick: Callable[[float], str] = "{:g}".format,
    ticks_per_decade: Sequence[int] = (1, 2, 5),
) -> None:
    """Make the x axis logarithmic, with plain numbers in place of powers of ten."""
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=ticks_per_decade))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: format_tick(value)))
    axes.xaxis.set_minor_formatter(NullFormatter())
