"""A trial's report."""

from collections.abc import Sequence

import pandas as pd

from scantrial.report import plots
from scantrial.report.page import embedded, plot_style, render
from scantrial.report.results import Case, Results
from scantrial.report.wording import percent
from scantrial.stats.predictions import arrange

_MOST_COLUMNS = 6


def trial_page(results: Results, predictions: pd.DataFrame, cases: Sequence[Case]) -> str:
    """The whole of `report.html`."""
    readings = arrange(predictions, "The predictions")
    arms = sorted(results.arms, key=lambda arm: arm != results.reference)
    columns = min(max(len(arms), 4), _MOST_COLUMNS)
    rows = [arms[start : start + columns] for start in range(0, len(arms), columns)]
    with plot_style():
        return render(
            "trial.html",
            results=results,
            study=results.study,
            percent=percent,
            forest=embedded(plots.forest(results)) if len(arms) > 1 else None,
            curves={
                target: embedded(
                    plots.accuracy_and_roc(results, target, {a: readings[a][target] for a in arms})
                )
                for target in results.cohort.targets
            },
            masks=embedded(plots.masks(results)),
            cases=[
                (case, [embedded(plots.case_row(case, row, columns), True) for row in rows])
                for case in cases
            ],
        )
