"""Figures of how accuracy falls as the scan shortens, and as the scanner's imperfections grow."""

from collections.abc import Mapping
from itertools import cycle

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scantrial.protocol.imperfections import ImperfectionKind, Imperfections
from scantrial.report.plots.style import (
    BLACK,
    PALETTE,
    WIDTH_IN,
    arm_colours,
    draw_margin,
    use_log_x_axis,
)
from scantrial.report.results import Results
from scantrial.stats.accuracy import AUROC
from scantrial.stats.lesion_accuracy import EndpointValue

_NUDGE = 1.08  # Scans that take equally long stand side by side, this factor apart.
_FACTOR_UNITS: dict[ImperfectionKind, str] = {
    "off-resonance": "Hz",
    "decay": "T2*, ms",
    "gradient delay": "µs",
    "head position": "Shift in mm, above rotation in degrees",
}


def plot_frontier(results: Results, target: str) -> Figure:
    """Plot the endpoint against scan time for each scanner. An AUROC has small lesions apart."""
    outcomes = {arm: by_target[target] for arm, by_target in results.findings.items()}
    small = {arm: o.small_lesions.auroc for arm, o in outcomes.items() if o.small_lesions}
    shows_small = len(small) == len(outcomes) and outcomes[results.reference].endpoint.name == AUROC
    figure = Figure(figsize=(WIDTH_IN, 3.9))
    panels = figure.subplots(1, 2 if shows_small else 1, squeeze=False)[0]
    _draw_by_time(panels[0], results, {arm: o.endpoint for arm, o in outcomes.items()})
    draw_margin(panels[0], results, target)
    # The legend comes before the second panel, which would repeat its entries.
    figure.legend(loc="outside lower center", ncols=6, fontsize=9)
    if shows_small:
        _draw_by_time(panels[1], results, small)
        panels[0].set_title("All lesions")
        panels[1].set_title(f"Lesions under {results.small_lesion_mm2:g} mm²")
    return figure


def _draw_by_time(axes: Axes, results: Results, endpoints: Mapping[str, EndpointValue]) -> None:
    curves = [(scanner, frontier.order) for scanner, frontier in results.frontiers.items()]
    if results.shortest and not any(results.shortest in arms for _, arms in curves):
        curves.append((results.shortest, [results.shortest]))
    coloured = [((results.reference, [results.reference]), BLACK), *zip(curves, cycle(PALETTE))]
    times_s: list[float] = []
    for (label, arms), colour in coloured:
        points = []
        for arm in reversed(arms):
            time_s = results.cost[arm].scan_time_s or 0
            x, value = time_s * _NUDGE ** times_s.count(time_s), endpoints[arm].value
            times_s.append(time_s)
            points.append((x, value))
            fill = colour if arm == results.reference or arm in results.passed else "white"
            axes.plot([x, x], endpoints[arm].ci, color=colour, linewidth=1)
            axes.plot(x, value, "o", color=colour, markerfacecolor=fill, zorder=3)
            averages = results.protocols[arm].sequence.averages
            readouts = f"{results.cost[arm].lines}" + (f"x{averages}" if averages > 1 else "")
            axes.annotate(readouts, (x, value), (5, 5), textcoords="offset points", size=8)
        axes.plot(*zip(*points, strict=True), color=colour, label=label)
    use_log_x_axis(axes)
    axes.set(xlabel="Scan time, s", xlim=(min(times_s) / 1.4, max(times_s) * 1.6))


def plot_robustness(results: Results, target: str) -> Figure:
    """Plot each arm's AUROC as one imperfection at a time grows."""
    curves = {arm: by_target.get(target, {}) for arm, by_target in results.robustness.items()}
    factors = list(dict.fromkeys(factor for by_factor in curves.values() for factor in by_factor))
    figure, colours = Figure(figsize=(WIDTH_IN, 3.4)), arm_colours(results)
    panels = figure.subplots(1, len(factors), sharey=True, squeeze=False)[0]
    for axes, factor in zip(panels, factors, strict=True):
        arms = [arm for arm in curves if factor in curves[arm]]
        for arm in arms:
            multiples = [point.times for point in curves[arm][factor]]
            areas = [point.auc for point in curves[arm][factor]]
            axes.plot(multiples, areas, "o-", color=colours[arm], markersize=3, label=arm)
        axes.set(title=factor.capitalize(), xticks=multiples, xlabel="Multiple of the stated size")
        stated = {results.protocols[arm].imperfections for arm in arms}
        if len(stated) == 1 and (common := stated.pop()):  # Then the axis can have units.
            sizes = [_format_size(common.scaled(factor, times), factor) for times in multiples]
            axes.set_xticks(multiples, sizes, size=8)
            axes.set_xlabel(_FACTOR_UNITS[factor])
    bottom, top = panels[0].get_ylim()
    # The axis spans at least twice the margin, so that a flat curve looks flat.
    panels[0].set(ylabel="AUROC", ylim=(min(bottom, top - 2 * results.margin), top))
    lines = {str(line.get_label()): line for axes in panels for line in axes.lines}
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=6, fontsize=9)
    return figure


def _format_size(imperfections: Imperfections, factor: ImperfectionKind) -> str:
    match factor:
        case "off-resonance":
            return f"{imperfections.off_resonance_hz:g}"
        case "decay":
            return f"{imperfections.t2_star_ms:.3g}" if imperfections.t2_star_ms else "∞"
        case "gradient delay":
            return f"{imperfections.gradient_delay_us:g}"
    if not imperfections.move_in_testing:
        return "0\n0"
    return f"{imperfections.shift_mm:g}\n{imperfections.turn_deg:g}"
