"""Figures of one binary target: its ROC curves, the lesions detected, and the calibration."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scantrial.report.plots.style import (
    GREY,
    PANEL_IN,
    WIDTH_IN,
    add_legend,
    arm_colours,
    draw_arm,
    draw_margin,
    new_panel,
    spread_apart,
    use_log_x_axis,
)
from scantrial.report.results import Results
from scantrial.report.wording import format_percent
from scantrial.stats.accuracy import AUROC
from scantrial.stats.detection import RELIABLE_SENSITIVITY, diameter_mm
from scantrial.stats.predictions import Readings
from scantrial.stats.roc import roc_curve

_MAX_ROC_POINTS = 1500
_MAX_LESION_GROUPS, _MIN_SLICES_PER_GROUP = 7, 12
_MAX_SCORE_MAPS, _MAX_SCORE_MAP_SCANS, _SCORE_MAP_COLUMNS = 4, 120, 200


def plot_roc(results: Results, target: str, readings: Mapping[str, Readings]) -> Figure:
    """Plot the ROC curves, with each arm's operating point. `readings` are by arm."""
    figure, axes = new_panel(len(readings))
    for arm, colour in arm_colours(results).items():
        truth, scores = readings[arm].truth, readings[arm].score
        curve = np.array(roc_curve(np.tile(truth, len(scores)), scores.ravel()))
        points = np.unique(np.linspace(0, curve.shape[1] - 1, _MAX_ROC_POINTS).astype(int))
        outcome = results.findings[arm][target]
        axes.plot(*curve[:, points], color=colour, label=f"{arm} ({outcome.auc:.3f})")
        if (point := outcome.operating_point) and point.sensitivity and point.specificity:
            axes.plot(1 - point.specificity.value, point.sensitivity.value, "D", color=colour, ms=5)
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.6, linestyle=":")
    axes.set(xlabel="1 - specificity", ylabel="Sensitivity")
    add_legend(figure)
    return figure


def plot_cost(results: Results, target: str) -> Figure:
    """Plot the endpoint against the fraction of k-space that is measured, or the scan time."""
    figure, axes = new_panel(len(results.arms) + 2)
    # A fraction of the readouts means nothing between sequences, so then the cost is the time.
    if len({protocol.sequence for protocol in results.protocols.values()}) > 1:
        costs = {arm: cost.scan_time_s or 0 for arm, cost in results.cost.items()}
        use_log_x_axis(axes)
        axes.set_xlabel("Scan time, s")
    else:
        costs = {arm: cost.fraction for arm, cost in results.cost.items()}
        use_log_x_axis(axes, format_percent)
        axes.set_xlabel("Readouts, as a fraction of the full scan's")
    places = spread_apart(costs)
    for arm in arm_colours(results):
        endpoint = results.findings[arm][target].endpoint
        draw_arm(axes, results, arm, places[arm], endpoint)
    draw_margin(axes, results, target)
    if endpoint.name == AUROC and (floor := results.floor.get(target)):
        axes.axhline(floor.auc, c=GREY, linestyle=":", linewidth=1, label="slice position alone")
    axes.set(xlim=(min(places.values()) / 1.5, max(places.values()) * 1.3))
    add_legend(figure)
    return figure


def plot_sensitivity(results: Results, readings: Mapping[str, Readings]) -> list[Figure]:
    """Plot sensitivity against lesion size, and against any brightness. `readings` are by arm."""
    panels = [new_panel(len(readings)) for _ in range(2)]
    (_, by_size), (_, by_brightness) = panels
    for arm, colour in arm_colours(results).items():
        slices = readings[arm]
        assert slices.area_mm2 is not None
        _draw_sensitivity(by_size, slices, diameter_mm(slices.area_mm2), arm, colour)
        if slices.intensity is not None:
            _draw_sensitivity(by_brightness, slices, slices.intensity, arm, colour)
    use_log_x_axis(by_size, ticks_per_decade=(1, 2, 3, 5, 7))
    by_size.set(xlabel="Diameter of the slice's largest lesion, mm")
    by_brightness.set(xlabel="Brightness relative to tissue, in the source scan")
    panels = [(figure, axes) for figure, axes in panels if axes.has_data()]
    for figure, axes in panels:
        axes.axhline(100 * RELIABLE_SENSITIVITY, color=GREY, linestyle=":", linewidth=1)
        axes.set(ylabel="Sensitivity, %", ylim=(0, 103))
        add_legend(figure)
    return [figure for figure, _ in panels]


def _draw_sensitivity(
    axes: Axes, slices: Readings, values: np.ndarray, arm: str, colour: str
) -> None:
    """Draw the sensitivity in equal groups of positive slices, sorted by (rows,) values."""
    assert slices.call is not None
    rows = np.flatnonzero(slices.truth & (values > 0))
    if not len(rows):
        return
    group_count = np.clip(len(rows) // _MIN_SLICES_PER_GROUP, 1, _MAX_LESION_GROUPS)
    groups = np.array_split(rows[np.argsort(values[rows])], group_count)
    medians = [np.median(values[group]) for group in groups]
    sensitivities = [100 * slices.call[:, group].mean() for group in groups]
    axes.plot(medians, sensitivities, "o-", color=colour, label=arm, markersize=4)


def plot_reliability(results: Results, target: str) -> Figure:
    """Plot the fraction of positives against the predicted risk, and the cases at each risk."""
    figure = Figure(figsize=(PANEL_IN[0], 4.2 + 0.1 * len(results.arms)))
    curves, histogram = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    for arm, colour in arm_colours(results).items():
        calibration = results.findings[arm][target].calibration
        if calibration is None:
            continue
        risks = [risk_bin.risk for risk_bin in calibration.bins]
        observed = [risk_bin.observed for risk_bin in calibration.bins]
        counts = [risk_bin.count for risk_bin in calibration.bins]
        curves.plot(risks, [rate.value for rate in observed], "o-", color=colour, markersize=4)
        if arm == results.reference:
            low, high = zip(*(rate.ci for rate in observed), strict=True)
            curves.fill_between(risks, low, high, color=colour, alpha=0.1, linewidth=0)
        histogram.plot(risks, counts, "o-", color=colour, markersize=4, label=arm)
    curves.plot([0, 1], [0, 1], color=GREY, linewidth=0.8, linestyle=":")
    curves.set(ylabel="Fraction that was positive")
    histogram.set(xlabel="Predicted risk", ylabel="Test cases", ylim=(0, None))
    add_legend(figure)
    return figure


def plot_slice_scores(results: Results, slices: pd.DataFrame, predictions: pd.DataFrame) -> Figure:
    """Map the slices' scores for a patient-level target, with a row for each test scan.

    Args:
        slices, predictions: that target's rows of `slices.csv` and `predictions.csv`.
    """
    arms, scan_key = list(arm_colours(results))[:_MAX_SCORE_MAPS], ["patient", "scan"]
    scans = predictions[predictions["arm"] == results.reference].drop_duplicates(scan_key)
    scans = scans.sort_values(["truth", "score"], ascending=False, kind="stable")
    scans = scans.iloc[:: math.ceil(len(scans) / _MAX_SCORE_MAP_SCANS)]
    affected = int((scans["truth"] == 1).sum())
    figure = Figure(figsize=(WIDTH_IN, 3.8))
    panels = figure.subplots(1, len(arms), sharey=True, squeeze=False)[0]
    for axes, arm in zip(panels, arms, strict=True):
        arm_slices = slices[slices["arm"] == arm].drop_duplicates([*scan_key, "slice"])
        by_scan = arm_slices.groupby(scan_key)["score"]
        stacks = [by_scan.get_group(scan).to_numpy() for scan in scans.set_index(scan_key).index]
        # Stacks differ in length, so each is stretched to the same number of columns.
        columns = np.arange(_SCORE_MAP_COLUMNS)
        score_map = axes.imshow(
            [stack[columns * len(stack) // len(columns)] for stack in stacks],
            cmap="magma",
            vmin=0,
            vmax=1,
            aspect="auto",
            extent=(0, 1, len(scans), 0),
            interpolation="nearest",
        )
        axes.axhline(affected, color="white", linewidth=1.5)
        axes.set(title=arm, xlabel="Position in the stack", xticks=[0, 0.5, 1])
    panels[0].set_yticks([affected / 2, (affected + len(scans)) / 2], ["positive", "negative"])
    figure.colorbar(score_map, ax=panels, label="Slice score")
    return figure
