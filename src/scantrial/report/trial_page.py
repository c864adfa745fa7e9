"""A trial's report: the figures of each section, filled into the templates."""

from functools import partial
from itertools import cycle

import pandas as pd

from scantrial.report.methods import describe_methods
from scantrial.report.page import embed_figure, plot_style, render
from scantrial.report.plots import (
    accuracy,
    cases,
    forest,
    frontier,
    lesions,
    measures,
    overlays,
    sampling,
)
from scantrial.report.plots.tiles import encode_slice
from scantrial.report.protocol_card import card_notes, card_sections, summarise_card
from scantrial.report.reconstruction_table import tabulate_reconstructions
from scantrial.report.results import BY_TIME, Figures, Results
from scantrial.report.scanners import describe_scanner, name_order
from scantrial.report.search import (
    list_other_choices,
    list_shortest_scans,
    list_sweeps,
    name_smallest_found,
)
from scantrial.report.wording import describe_misses, format_percent, format_seconds
from scantrial.stats.measures import ClassOutcome, NumberOutcome
from scantrial.stats.predictions import arrange

_MAX_CASE_COLUMNS, _MAX_IMAGE_COLUMNS = 6, 5

Context = dict[str, object]  # the variables of a template


def render_trial_page(results: Results, predictions: pd.DataFrame, figures: Figures) -> str:
    """Return the whole of `report.html`, given the table of `predictions.csv`."""
    arms = sorted(results.arms, key=lambda arm: arm != results.reference)
    with plot_style():
        context = _draw_sampling(results, figures)
        if results.cohort.targets:
            context |= _draw_binary_targets(results, predictions, figures)
            context |= _draw_cases(arms, figures)
        if results.measures:
            context |= _draw_measures(results, predictions, figures)
        if results.images:
            context |= _draw_image_quality(results, arms, figures)
    return render(
        "trial.html",
        results=results,
        study=results.study,
        cohort=results.cohort,
        methods=describe_methods(results),
        shortest_scans=list_shortest_scans(results) if BY_TIME in results.frontiers else [],
        sweeps=list_sweeps(results),
        card_sections=card_sections,
        card_notes=card_notes,
        summarise_card=summarise_card,
        describe_scanner=describe_scanner,
        describe_misses=partial(describe_misses, results),
        name_order=partial(name_order, results),
        other_choices=partial(list_other_choices, results),
        smallest_found=partial(name_smallest_found, results),
        percent=format_percent,
        seconds=format_seconds,
        **context,
    )


def _draw_sampling(results: Results, figures: Figures) -> Context:
    is_undersampled = any(results.cost[arm].fraction < 1 for arm in results.masks)
    return {
        "masks": embed_figure(sampling.plot_masks(results)) if is_undersampled else None,
        "trajectories": [
            (trajectory.arms, embed_figure(sampling.plot_trajectory(trajectory), photographic=True))
            for trajectory in figures.trajectories
        ],
    }


def _draw_binary_targets(results: Results, predictions: pd.DataFrame, figures: Figures) -> Context:
    predictions = predictions[predictions["target"].isin(results.cohort.targets)]
    if "scan" not in predictions:
        predictions = predictions.assign(scan=0)
    readings = arrange(predictions, "The predictions")
    frontiers, roc_curves, reliability, robustness, sensitivity, slice_scores = (
        {},
        {},
        {},
        {},
        {},
        {},
    )
    sweeps, swept = list_sweeps(results), {}
    for target in results.cohort.targets:
        by_arm = {arm: readings[arm][target] for arm in results.arms}
        roc_curves[target] = embed_figure(accuracy.plot_cost_and_roc(results, target, by_arm))
        reliability[target] = embed_figure(accuracy.plot_reliability(results, target))
        if len(results.frontiers) > len(sweeps):
            frontiers[target] = list(map(embed_figure, frontier.plot_frontier(results, target)))
        swept[target] = list(map(embed_figure, frontier.plot_sweeps(results, target, sweeps)))
        if any(target in by_target for by_target in results.robustness.values()):
            robustness[target] = embed_figure(frontier.plot_robustness(results, target))
        if any(outcomes[target].detection for outcomes in results.findings.values()):
            sensitivity[target] = embed_figure(accuracy.plot_sensitivity(results, by_arm))
    if figures.slice_scores is not None:
        for target, slices in figures.slice_scores.groupby("target"):
            scans = predictions[predictions["target"] == target]
            score_map = accuracy.plot_slice_scores(results, slices, scans)
            slice_scores[target] = embed_figure(score_map, photographic=True)
    return {
        "forests": list(map(embed_figure, forest.plot_endpoint_differences(results))),
        "frocs": {
            target: embed_figure(lesions.plot_froc(results, target)) for target in results.lesions
        },
        "frontiers": frontiers,
        "swept": swept,
        "roc_curves": roc_curves,
        "reliability": reliability,
        "robustness": robustness,
        "sensitivity": sensitivity,
        "slice_scores": slice_scores,
    }


def _draw_cases(arms: list[str], figures: Figures) -> Context:
    columns, first_case = min(max(len(arms), 4), _MAX_CASE_COLUMNS), figures.cases[0]
    calls = []
    for case in figures.cases:
        rows = (cases.plot_calls(case, row, columns) for row in _split_into_rows(arms, columns))
        calls.append((case, [embed_figure(row, photographic=True) for row in rows]))
    arms_with_maps = [arm for arm in arms if arm in first_case.activations]
    activations = [
        embed_figure(cases.plot_activations(first_case, row, columns), photographic=True)
        for row in _split_into_rows(arms_with_maps, columns)
    ]
    tiles = [
        {arm: encode_slice(image, case.aspect) for arm, image in case.images.items()}
        for case in figures.cases[:3]
    ]
    return {"cases": calls, "activations": activations, "tiles": tiles}


def _draw_measures(results: Results, predictions: pd.DataFrame, figures: Figures) -> Context:
    agreement = {}
    for target, outcomes in results.measures.items():
        if isinstance(outcomes[results.reference], NumberOutcome):
            agreement[target] = embed_figure(
                measures.plot_bland_altman(results, target, predictions)
            )
        elif isinstance(outcomes[results.reference], ClassOutcome):
            agreement[target] = embed_figure(measures.plot_confusion_matrices(results, target))
    return {
        "overview": embed_figure(measures.plot_overview(results)),
        "agreement": agreement,
        "structures": list(zip(figures.structures, cycle(overlays.STRUCTURE_COLOURS))),
        "segmentations": [(case.title, overlays.draw_overlays(case)) for case in figures.outlines],
    }


def _draw_image_quality(results: Results, arms: list[str], figures: Figures) -> Context:
    columns = min(max(len(arms) + 1, 3), _MAX_IMAGE_COLUMNS)
    rows = _split_into_rows(arms, columns - 1)  # The full scan takes the first column.
    examples = figures.images[: 2 if len(rows) < 3 else 1]
    return {
        "psnr_forest": embed_figure(forest.plot_psnr_differences(results))
        if len(arms) > 1
        else None,
        "reconstruction_table": tabulate_reconstructions(results),
        "example_images": [
            [embed_figure(cases.plot_reconstructions(case, row, columns), True) for row in rows]
            for case in examples
        ],
    }


def _split_into_rows(arms: list[str], row_length: int) -> list[list[str]]:
    return [arms[start : start + row_length] for start in range(0, len(arms), row_length)]
