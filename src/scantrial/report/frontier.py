"""The report's figures of how accuracy falls as the scan shortens, and as the scanner worsens."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from scantrial.protocol.imperfections import Factor, Imperfections
from scantrial.report.plots import COLOURS, GREY, arm_colours
from scantrial.report.results import Results
from scantrial.stats.accuracy import Accuracy


def frontier_figure(results: Results, target: str) -> Figure:
    """AUROC against scan time for each scanner: on all lesions, and on the small ones."""
    every = {arm: outcomes[target] for arm, outcomes in results.findings.items()}
    small = {arm: own.small_lesions for arm, own in every.items() if own.small_lesions}
    figure = Figure(figsize=(9, 3.9))
    panels = figure.subplots(1, 2 if len(small) == len(every) else 1, squeeze=False)[0]
    _against_time(panels[0], results, dict(every))
    level = every[results.reference].auc - results.margin
    panels[0].axhline(level, color=GREY, linestyle="--", linewidth=1, label="margin")
    panels[0].set(title="All" if len(panels) > 1 else "", ylabel="AUROC, with 95% interval")
    figure.legend(loc="outside lower center", ncols=6, fontsize=9)  # before a panel repeats them
    if len(panels) > 1:
        _against_time(panels[1], results, dict(small))
        panels[1].set_title(f"Lesions under {results.small_lesion_mm2:g} mm²")
    return figure


def _against_time(axes: Axes, results: Results, accuracy: dict[str, Accuracy]) -> None:
    series = [(results.reference, [results.reference], "#111111")]
    for index, (scanner, frontier) in enumerate(results.frontiers.items()):
        series.append((scanner, frontier.order, COLOURS[index % len(COLOURS)]))
    plotted = [arm for _, arms, _ in series for arm in arms]
    if results.shortest and results.shortest not in plotted:
        colour = COLOURS[len(results.frontiers) % len(COLOURS)]
        series.append((results.shortest, [results.shortest], colour))
    taken: list[float] = []
    for label, arms, colour in series:
        places = []
        for arm in reversed(arms):
            time, own = results.cost[arm].scan_time_s or 0, accuracy[arm]
            places.append(time * 1.08 ** taken.count(time))  # equally long scans stand side by side
            taken.append(time)
            passed = arm == results.reference or arm in results.passed
            axes.plot([places[-1]] * 2, own.auc_ci, color=colour, linewidth=1)
            face = colour if passed else "white"
            axes.plot(places[-1], own.auc, "o", color=colour, markerfacecolor=face, zorder=3)
            averages = results.protocols[arm].sequence.averages
            words = f"{results.cost[arm].lines}" + (f"x{averages}" if averages > 1 else "")
            axes.annotate(words, (places[-1], own.auc), (5, 5), textcoords="offset points", size=8)
        axes.plot(places, [accuracy[arm].auc for arm in reversed(arms)], color=colour, label=label)
    axes.set(xscale="log", xlabel="Scan time, s", xlim=(min(taken) / 1.4, max(taken) * 1.6))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())


def robustness_figure(results: Results, target: str) -> Figure:
    """Each arm's AUROC as one imperfection at a time grows."""
    curves = {arm: own.get(target, {}) for arm, own in results.robustness.items()}
    factors = list(dict.fromkeys(factor for own in curves.values() for factor in own))
    figure, colours = Figure(figsize=(9, 3.4)), arm_colours(results)
    panels = figure.subplots(1, max(len(factors), 1), sharey=True, squeeze=False)[0]
    for axes, factor in zip(panels, factors, strict=False):
        arms = [arm for arm in curves if factor in curves[arm]]
        for arm in arms:
            times, areas = zip(*((p.times, p.auc) for p in curves[arm][factor]), strict=True)
            axes.plot(times, areas, "o-", color=colours[arm], markersize=3, label=arm)
        stated = {results.protocols[arm].imperfections for arm in arms}
        axes.set(title=factor.capitalize(), xticks=times, xlabel="Times what each arm states")
        if len(stated) == 1 and (common := stated.pop()):
            sizes = [_size(common.scaled(factor, own), factor) for own in times]
            axes.set_xticks(times, [size for size, _ in sizes], size=8)
            axes.set_xlabel(sizes[0][1])
    low, high = panels[0].get_ylim()
    # At least the margin's height, so that a flat curve looks flat.
    panels[0].set(ylabel="AUROC", ylim=(min(low, high - 2 * results.margin), high))
    lines = {line.get_label(): line for axes in panels for line in axes.lines}
    figure.legend(lines.values(), map(str, lines), loc="outside lower center", ncols=6, fontsize=9)
    return figure


def _size(own: Imperfections, factor: Factor) -> tuple[str, str]:
    """A tick's label, and its axis's."""
    moved = own.move_in_testing
    return {
        "off-resonance": (f"{own.off_resonance_hz:g}", "Hz"),
        "decay": (f"{own.t2_star_ms:.3g}" if own.t2_star_ms else "∞", "T2*, ms"),
        "gradient delay": (f"{own.gradient_delay_us:g}", "µs"),
        "head position": (f"{moved * own.shift_mm:g}\n{moved * own.turn_deg:g}", "mm, and degrees"),
    }[factor]
