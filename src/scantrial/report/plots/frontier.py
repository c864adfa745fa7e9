"""Figures of how accuracy falls with a shorter scan, a weaker scanner or its imperfections."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scantrial.protocol.imperfections import ImperfectionKind, Imperfections
from scantrial.report.plots.style import (
    BLACK,
    GREY,
    add_legend,
    arm_colours,
    draw_arm,
    draw_margin,
    new_panel,
    spread_apart,
    use_log_x_axis,
)
from scantrial.report.results import Results
from scantrial.report.search import Sweep
from scantrial.stats.accuracy import AUROC
from scantrial.stats.lesion_accuracy import EndpointValue

_FACTOR_UNITS: dict[ImperfectionKind, str] = {
    "off-resonance": "Hz",
    "decay": "T2*, ms",
    "gradient delay": "µs",
    "head position": "Shift in mm, above rotation in degrees",
}


def plot_frontier(results: Results, target: str) -> list[Figure]:
    """Plot the endpoint against scan time, and for an AUROC that of small lesions on that scale."""
    arms = [arm for arm in arm_colours(results) if arm not in results.swept_arms]
    outcomes = {arm: results.findings[arm][target] for arm in arms}
    small = {arm: o.small_lesions.auroc for arm, o in outcomes.items() if o.small_lesions}
    figure, axes = _plot_by_time(results, {arm: o.endpoint for arm, o in outcomes.items()}, True)
    draw_margin(axes, results, target)
    add_legend(figure)
    if len(small) < len(outcomes) or outcomes[results.reference].endpoint.name != AUROC:
        return [figure]
    small_figure, small_axes = _plot_by_time(results, small, False)
    add_legend(small_figure)
    limits = [*axes.get_ylim(), *small_axes.get_ylim()]
    axes.set(title="All lesions", ylim=(min(limits), max(limits)))
    title = f"Lesions under {results.small_lesion_mm2:g} mm² (no verdict)"
    small_axes.set(title=title, ylim=axes.get_ylim(), ylabel=axes.get_ylabel())
    return [figure, small_figure]


def _plot_by_time(
    results: Results, endpoints: Mapping[str, EndpointValue], is_tested: bool
) -> tuple[Figure, Axes]:
    figure, axes = new_panel(len(endpoints) + 1)
    times_s = spread_apart({arm: results.cost[arm].scan_time_s or 0 for arm in endpoints})
    for arm, endpoint in endpoints.items():
        draw_arm(axes, results, arm, times_s[arm], endpoint, is_tested)
    for frontier in results.frontiers.values():
        if frontier.order[0] not in results.finalists:  # A search's arms are of two kinds.
            points = [(times_s[arm], endpoints[arm].value) for arm in frontier.order]
            axes.plot(*zip(*points, strict=True), color=GREY, linewidth=0.6, zorder=1)
    use_log_x_axis(axes)
    limits_s = min(times_s.values()) / 1.4, max(times_s.values()) * 1.4
    axes.set(xlabel="Scan time, s", xlim=limits_s)
    return figure, axes


def plot_sweeps(results: Results, target: str, sweeps: Sequence[Sweep]) -> list[Figure]:
    """Plot the endpoint against each swept property, weakest scanner first, on one scale."""
    panels = []
    for sweep in sweeps:
        figure, axes = new_panel(2)
        arms = list(reversed(sweep.values))
        for place, arm in enumerate(arms):
            draw_arm(axes, results, arm, place, results.findings[arm][target].endpoint, label=False)
        level = results.findings[results.reference][target].endpoint.value
        axes.axhline(level, color=BLACK, linewidth=1, label=results.reference)
        draw_margin(axes, results, target)
        labels = [sweep.axis.format(sweep.values[arm]) for arm in arms]
        axes.set_xticks(range(len(arms)), labels, size=9, rotation=45 if len(arms) > 5 else 0)
        axes.set(xlabel=sweep.axis.title, xlim=(-0.5, len(arms) - 0.5))
        add_legend(figure)
        panels.append((figure, axes))
    limits = [limit for _, axes in panels for limit in axes.get_ylim()]
    for _, axes in panels:
        axes.set_ylim(min(limits), max(limits))
    return [figure for figure, _ in panels]


def plot_robustness(results: Results, target: str) -> list[Figure]:
    """Plot each arm's AUROC as one imperfection at a time grows."""
    curves = {arm: by_target.get(target, {}) for arm, by_target in results.robustness.items()}
    factors = list(dict.fromkeys(factor for by_factor in curves.values() for factor in by_factor))
    panels, colours = [new_panel(len(curves)) for _ in factors], arm_colours(results)
    for (_, axes), factor in zip(panels, factors, strict=True):
        arms = [arm for arm in curves if factor in curves[arm]]
        for arm in arms:
            multiples = [point.times for point in curves[arm][factor]]
            areas = [point.auc for point in curves[arm][factor]]
            axes.plot(multiples, areas, "o-", color=colours[arm], markersize=3, label=arm)
        axes.set(title=factor.capitalize(), xticks=multiples, xlabel="Multiple of the stated size")
        stated = {results.protocols[arm].imperfections for arm in arms}
        if len(stated) == 1 and (common := stated.pop()):  # Then the axis can have units.
            sizes = [_format_size(common.scaled(factor, times), factor) for times in multiples]
            axes.set_xticks(multiples, sizes)
            axes.set_xlabel(_FACTOR_UNITS[factor])
    limits = [limit for _, axes in panels for limit in axes.get_ylim()]
    # The axis spans at least twice the margin, so that a flat curve looks flat.
    bottom, top = min(*limits, max(limits) - 2 * results.margin), max(limits)
    for figure, axes in panels:
        axes.set(ylabel="AUROC", ylim=(bottom, top))
        add_legend(figure)
    return [figure for figure, _ in panels]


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
