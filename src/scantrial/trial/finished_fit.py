"""A fit whose steps are all stored, as the tables, the summary and the figures read it."""

from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from scantrial.models.card import ModelCard
from scantrial.models.model import Model
from scantrial.simulation.preparation import PreparedCohort
from scantrial.trial.fit import Fit
from scantrial.trial.plan import Plan
from scantrial.trial.search.ranking import Ranking
from scantrial.trial.step import StepContext
from scantrial.trial.steps.evaluate import Evaluation, TableName


class FinishedFit:
    """Opens a fit's results from the run's cache. Its weights are loaded only when asked for."""

    def __init__(self, fit: Fit, plan: Plan, cache: Path) -> None:
        self.fit, self.name, self.split, self.repeat = fit, fit.name, fit.split, fit.repeat
        self.arm = plan.study.arms[fit.name]
        self.everyone = plan.subset(fit.split.patients, fit.name)
        self._cache = cache

    @cached_property
    def card(self) -> ModelCard:
        return ModelCard.read(self._cache / self.fit.model.key)

    @cached_property
    def evaluation(self) -> Evaluation:
        assert self.fit.evaluation is not None
        return self.fit.evaluation.load(self._cache)

    @cached_property
    def rankings(self) -> list[Ranking]:
        """The searches that chose its protocol, if any did."""
        return [step.load(self._cache) for step in self.fit.rankings]

    @cached_property
    def scans(self) -> PreparedCohort:
        return StepContext(self._cache).scans(self.everyone, self.card.protocol)

    def load_model(self) -> Model:
        model: Model = self.fit.model.load(self._cache)
        model.card = model.card.model_copy(update={"arm": self.name})
        return model

    def table(self, name: TableName) -> pd.DataFrame:
        """Return one of the evaluation's tables, with the arm, fold and repeat in each row."""
        rows = self.evaluation.table(name)
        # With no fold, the statistics add no variation between fits.
        fold = self.split.fold if self.split.seen else np.nan
        return rows.assign(arm=self.name, fold=fold, repeat=self.repeat)

    def hardware(self, key: str) -> set[str]:
        """Return each `device` or `precision` that its steps were computed with."""
        return {step.record(self._cache)[key] for step in self.fit.steps}


def deployed_fits(fits: list[FinishedFit]) -> dict[str, FinishedFit]:
    """Return, by arm, the fit whose model is deployed: the last split's, with the first seed."""
    return {fit.name: fit for fit in fits if fit.repeat == 0}
