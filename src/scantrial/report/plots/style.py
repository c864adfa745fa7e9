"""The colours and axes that a trial's figures have in common."""

import textwrap
from collections.abc import Callable, Sequence
from itertools import cycle

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from scantrial.report.results import Results

WIDTH_IN = 9
_MAX_LABEL_LENGTH = 42
# Okabe and Ito's palette, which colour-blind readers can tell apart.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9")
BLUE, ORANGE, SKY_BLUE = PALETTE[0], PALETTE[1], PALETTE[5]
BLACK, GREY, RED = "#111111", "#667085", "#b42318"
VERDICT_COLOURS = {"non-inferior": "#1a7f4b", "inconclusive": "#946200", "inferior": RED}


def arm_colours(results: Results) -> dict[str, str]:
    """Return each arm's colour. The reference comes first, and is black."""
    others = [arm for arm in results.arms if arm != results.reference]
    return {results.reference: BLACK} | dict(zip(others, cycle(PALETTE)))


def draw_margin(axes: Axes, results: Results, target: str) -> None:
    """Draw the line that an arm's endpoint on a binary target must stay clear of."""
    endpoint, margin = (
        results.findings[results.reference][target].endpoint,
        results.margin_of(target),
    )
    level = endpoint.value + (margin if endpoint.lower_is_better else -margin)
    label = f"reference {'plus' if endpoint.lower_is_better else 'minus'} margin"
    axes.axhline(level, color=GREY, linestyle="--", linewidth=1, label=label)
    axes.set_ylabel(textwrap.fill(f"{endpoint.title}, with 95% interval", _MAX_LABEL_LENGTH))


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
