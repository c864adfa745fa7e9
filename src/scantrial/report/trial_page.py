"""A trial's report."""

from itertools import cycle

import pandas as pd

from scantrial.report import detection, frontier, imaging, measures, overlays, plots, risks
from scantrial.report.methods import methods
from scantrial.report.page import embedded, plot_style, render
from scantrial.report.results import Figures, OutlineCase, Results
from scantrial.report.wording import percent, seconds
from scantrial.stats.measures import ClassOutcome, NumberOutcome
from scantrial.stats.predictions import arrange

_MOST_COLUMNS, _IMAGE_COLUMNS = 6, 5


def trial_page(results: Results, predictions: pd.DataFrame, exhibits: Figures) -> str:
    """The whole of `report.html`."""
    arms = sorted(results.arms, key=lambda arm: arm != results.reference)
    with plot_style():
        return render(
            "trial.html",
            methods=methods(results),
            results=results,
            study=results.study,
            percent=percent,
            seconds=seconds,
            masks=embedded(plots.masks(results))
            if any(results.cost[arm].fraction < 1 for arm in results.masks)
            else None,
            paths=[(p.arms, embedded(imaging.path_figure(p), True)) for p in exhibits.trajectories],
            frontiers={
                target: embedded(frontier.frontier_figure(results, target))
                for target in results.cohort.targets
                if results.frontiers
            },
            **(_findings(results, arms, predictions, exhibits) if results.cohort.targets else {}),
            **(_measures(results, predictions, exhibits) if results.measures else {}),
            **(_images(results, arms, exhibits) if results.images else {}),
        )


def _in_rows(arms: list[str], length: int) -> list[list[str]]:
    return [arms[start : start + length] for start in range(0, len(arms), length)]


def _findings(
    results: Results, arms: list[str], predictions: pd.DataFrame, exhibits: Figures
) -> dict[str, object]:
    predictions = predictions[predictions["target"].isin(results.cohort.targets)]
    readings = arrange(predictions, "The predictions")
    columns = min(max(len(arms), 4), _MOST_COLUMNS)
    rows = _in_rows(arms, columns)
    targets, slices = results.cohort.targets, exhibits.slice_scores
    scans = predictions if "scan" in predictions else predictions.assign(scan=0)
    return {
        "robustness": {
            target: embedded(frontier.robustness_figure(results, target))
            for target in targets
            if any(target in own for own in results.robustness.values())
        },
        "reliability": {t: embedded(risks.reliability_figure(results, t)) for t in targets},
        "slice_scores": {
            target: embedded(
                risks.slice_score_figure(results, own, scans[scans["target"] == target]), True
            )
            for target, own in ([] if slices is None else slices.groupby("target"))
        },
        "forest": embedded(plots.forest(results)) if len(arms) > 1 else None,
        "curves": {
            target: embedded(
                plots.accuracy_and_roc(results, target, {a: readings[a][target] for a in arms})
            )
            for target in results.cohort.targets
        },
        "sensitivity": {
            target: embedded(
                detection.sensitivity_figure(results, {a: readings[a][target] for a in arms})
            )
            for target in results.cohort.targets
            if any(outcomes[target].detection for outcomes in results.findings.values())
        },
        "activations": [
            embedded(detection.activation_rows(exhibits.cases[0], row, columns), True)
            for row in _in_rows([a for a in arms if a in exhibits.cases[0].activations], columns)
        ],
        "cases": [
            (case, [embedded(plots.case_row(case, row, columns), True) for row in rows])
            for case in exhibits.cases
        ],
    }


def _measures(results: Results, predictions: pd.DataFrame, exhibits: Figures) -> dict[str, object]:
    agreement = {}
    for target, outcomes in results.measures.items():
        if isinstance(outcomes[results.reference], NumberOutcome):
            rows = predictions[predictions["target"] == target]
            agreement[target] = embedded(measures.bland_altman(results, target, rows))
        elif isinstance(outcomes[results.reference], ClassOutcome):
            agreement[target] = embedded(measures.confusions(results, target))

    def panels(case: OutlineCase) -> list[object]:
        named = [("Full scan, true outlines", case.true), *case.arms.items()]
        return [(name, panel, overlays.overlay(panel, case)) for name, panel in named]

    return {
        "overview": embedded(measures.overview(results)),
        "agreement": agreement,
        "structures": list(zip(exhibits.structures, cycle(overlays.COLOURS))),
        "overlays": [(case, panels(case)) for case in exhibits.outlines],
    }


def _images(results: Results, arms: list[str], exhibits: Figures) -> dict[str, object]:
    columns = min(max(len(arms) + 1, 3), _IMAGE_COLUMNS)
    rows = _in_rows(arms, columns - 1)
    return {
        "image_forest": embedded(plots.forest(results, images=True)) if len(arms) > 1 else None,
        "transfer": imaging.transfer_table(results),
        "image_cases": [
            [embedded(imaging.image_row(case, row, columns), True) for row in rows]
            for case in exhibits.images[: 2 if len(rows) < 3 else 1]
        ],
    }
