"""Drawing the figures of a trial's report. Each is saved for a paper, and returned for the page."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

import pandas as pd
from matplotlib.figure import Figure

from scantrial.report.page import plot_style
from scantrial.report.paper_files import PaperFiles
from scantrial.report.plots import (
    accuracy,
    cases,
    flow,
    forest,
    frontier,
    lesions,
    measures,
    sampling,
)
from scantrial.report.plots.style import arm_colours
from scantrial.report.results import Figures, Results
from scantrial.report.search import list_sweeps
from scantrial.stats.measures import ClassOutcome, NumberOutcome
from scantrial.stats.predictions import arrange

_MAX_CASE_COLUMNS, _MAX_IMAGE_COLUMNS = 6, 5
_OF_PATIENTS = ("activations", "reconstructions")

Panels = Iterator[tuple[str, str, list[Figure]]]  # a kind of figure, its subject, and its panels


def draw_figures(
    results: Results, predictions: pd.DataFrame, figures: Figures, files: PaperFiles
) -> dict[str, dict[str, list[str]]]:
    """Return the panels' data URLs, by kind of figure and by subject, such as a target.

    A kind that the trial lacks has no subjects, and a kind that occurs once has the subject "".
    """
    urls: dict[str, dict[str, list[str]]] = defaultdict(dict)
    with plot_style():
        for kind, subject, panels in chain(
            _draw_design(results, figures),
            _draw_binary_targets(results, predictions, figures),
            _draw_measures(results, predictions),
            _draw_image_quality(results, figures),
        ):
            for panel in panels:
                url = files.save_figure(f"{kind} {subject}", panel, kind in _OF_PATIENTS)
                urls[kind].setdefault(subject, []).append(url)
    return urls


def _draw_design(results: Results, figures: Figures) -> Panels:
    yield "patient-flow", "", [flow.plot_patient_flow(results)]
    if any(results.cost[arm].fraction < 1 for arm in results.masks):
        yield "masks", "", [sampling.plot_masks(results)]
    for trajectory in figures.trajectories:
        colour = arm_colours(results)[trajectory.arms[0]]
        yield (
            "trajectory",
            ", ".join(trajectory.arms),
            [sampling.plot_trajectory(trajectory, colour)],
        )


def _draw_binary_targets(results: Results, predictions: pd.DataFrame, figures: Figures) -> Panels:
    if not results.cohort.targets:
        return
    predictions = predictions[predictions["target"].isin(results.cohort.targets)]
    if "scan" not in predictions:
        predictions = predictions.assign(scan=0)
    readings, sweeps = arrange(predictions, "The predictions"), list_sweeps(results)
    yield "differences", "", forest.plot_endpoint_differences(results)
    for target in results.cohort.targets:
        by_arm = {arm: readings[arm][target] for arm in results.arms}
        yield "roc", target, [accuracy.plot_roc(results, target, by_arm)]
        yield "calibration", target, [accuracy.plot_reliability(results, target)]
        yield "sweep", target, frontier.plot_sweeps(results, target, sweeps)
        if len(results.frontiers) > len(sweeps):
            yield "scan-time", target, frontier.plot_frontier(results, target)
        else:
            yield "cost", target, [accuracy.plot_cost(results, target)]
        if any(target in by_target for by_target in results.robustness.values()):
            yield "imperfections", target, frontier.plot_robustness(results, target)
        if any(outcomes[target].detection for outcomes in results.findings.values()):
            yield "sensitivity", target, accuracy.plot_sensitivity(results, by_arm)
        if target in results.lesions:
            yield "froc", target, lesions.plot_froc(results, target)
    if figures.slice_scores is not None:
        for name, slices in figures.slice_scores.groupby("target"):
            scans = predictions[predictions["target"] == name]
            yield "slice-scores", str(name), [accuracy.plot_slice_scores(results, slices, scans)]
    for case in figures.cases[:1]:
        arms = [arm for arm in arm_colours(results) if arm in case.activations]
        columns = min(max(len(arms), 4), _MAX_CASE_COLUMNS)
        rows = _split_into_rows(arms, columns)
        yield "activations", "", [cases.plot_activations(case, row, columns) for row in rows]


def _draw_measures(results: Results, predictions: pd.DataFrame) -> Panels:
    for target, outcomes in results.measures.items():
        yield "means", target, [measures.plot_means(results, target)]
        if isinstance(outcomes[results.reference], NumberOutcome):
            yield "agreement", target, [measures.plot_bland_altman(results, target, predictions)]
        elif isinstance(outcomes[results.reference], ClassOutcome):
            yield "agreement", target, [measures.plot_confusion_matrices(results, target)]


def _draw_image_quality(results: Results, figures: Figures) -> Panels:
    if not results.images:
        return
    arms = list(arm_colours(results))
    if len(arms) > 1:
        yield "psnr-differences", "", [forest.plot_psnr_differences(results)]
    columns = min(max(len(arms) + 1, 3), _MAX_IMAGE_COLUMNS)
    rows = _split_into_rows(arms, columns - 1)  # The full scan takes the first column.
    for number, case in enumerate(figures.images[: 2 if len(rows) < 3 else 1], 1):
        panels = [cases.plot_reconstructions(case, row, columns) for row in rows]
        yield "reconstructions", f"case {number}", panels


def _split_into_rows(arms: list[str], row_length: int) -> list[list[str]]:
    return [arms[start : start + row_length] for start in range(0, len(arms), row_length)]
