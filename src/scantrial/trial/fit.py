"""One arm, fitted on one split with one seed: a chain of stages that are each computed once."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pandas as pd

from scantrial.data.identity import identities
from scantrial.learning.loop import weights_of
from scantrial.stats.predictions import ABSTAINED
from scantrial.trial.grading import Grading
from scantrial.trial.imaging import Imaging, gate
from scantrial.trial.model import FAMILIARITY, RECONSTRUCTION, Model, ModelCard
from scantrial.trial.plan import Plan
from scantrial.trial.reading import Reading
from scantrial.trial.robustness import Robustness
from scantrial.trial.scoring import Scoring
from scantrial.trial.stage import Chain, Stage
from scantrial.trial.status import STAGES


class Fit(Chain):
    """Settle the sampling, then the reconstruction, then the reader. Only scoring sees `test`."""

    def __init__(self, plan: Plan, name: str, split: int, repeat: int, folder: Path) -> None:
        super().__init__(plan, name, split, repeat, folder)
        self.reading = self.scoring = self.robustness = None
        if plan.study.asked:
            earlier = self._earlier_fit(split)
            self.reading = Reading(self, earlier.reading if earlier else None)
        self.imaging = Imaging(self)
        if self.reading:
            self.reading.add_stages(self.imaging)
            if earlier and earlier.reading:
                self.stages["train"].needs.append(earlier.reading.last.name)
            self.scoring = Scoring(self.reading)
            stated = self.start.imperfections
            scores = plan.study.findings and self.arm.pooling != "volumes"
            if stated and scores and self.test and not repeat and plan.study.robustness_slices:
                self.robustness = Robustness(self.scoring, stated)
        if plan.study.rates_images:
            self.imaging.add_quality()
        is_deployed = self.split is plan.splits[-1] and not repeat
        self.grading = Grading(self.imaging) if is_deployed else None

    def _earlier_fit(self, split: int) -> "Fit | None":
        """Return the fit whose reader this one starts from.

        The reference trains as long as this arm does in all, so what this arm starts from is the
        reference's reader after the epochs that the study states. That is trained here.
        """
        plan, name = self.plan, self.arm.start_from
        if name != plan.study.reference:
            return Fit(plan, name, split, self.repeat, self.folder) if name else None
        arms = plan.study.arms | {name: plan.stated_reference}
        plan = replace(plan, study=plan.study.model_copy(update={"arms": arms}))
        earlier = Fit(plan, name, split, self.repeat, self.folder)
        for kind, stage in earlier.stages.items():
            self.stages[f"first {kind}"] = stage
            if earlier.reading and stage is earlier.reading.last:
                break
        return earlier

    def model(self) -> Model:
        reading, scans = self.reading, self.plan.cohort.members
        seen = {name for i in self.train + self.validation for name in identities(scans[i])}
        card = ModelCard(
            arm=self.name,
            acquisition=self.acquisition,
            reconstruction=self.imaging.settings,
            reader=reading.settings if reading else None,
            outputs=self.scoring.outputs if self.scoring else [],
            measures=self.scoring.measures if self.scoring else [],
            outlines=self.plan.study.outlines * self.arm.outlines,
            quality=self.grading.expected if self.grading else None,
            quality_edition=gate().edition if self.grading else None,
            sensitivity=self.plan.study.sensitivity,
            training_scans=self.scoring.training_scans if self.scoring else None,
            seen=sorted(seen.union(reading.inherited if reading else ())),
        )
        weights = {}
        if reading and self.scoring:
            weights = weights_of(reading.trained())
            weights |= {
                FAMILIARITY + name: value for name, value in self.scoring.familiarity.items()
            }
        if network := self.imaging.reconstruction:
            weights |= {RECONSTRUCTION + name: own for name, own in weights_of(network).items()}
        return Model(card, weights)

    def predictions(self) -> Iterator[pd.DataFrame]:
        """For each target, the test patients' rows of `predictions.csv`."""
        tables = [*self.scoring.rows(), *self.scoring.measure_rows()] if self.scoring else []
        if self.plan.study.rates_images:  # a model always gives its image
            tables.append(self.imaging.rows().assign(**{ABSTAINED: 0}))
        return map(self._named, tables)

    def patient_calls(self) -> Iterator[pd.DataFrame]:
        """For each finding in slices, the test patients' rows of `patients.csv`."""
        return map(self._named, self.scoring.patient_rows() if self.scoring else [])

    def slice_scores(self) -> Iterator[pd.DataFrame]:
        """For each finding in patients, the test patients' rows of `slices.csv`."""
        return map(self._named, self.scoring.slice_rows() if self.scoring else [])

    def _named(self, rows: pd.DataFrame) -> pd.DataFrame:
        return rows.assign(arm=self.name, fold=self.split.fold, repeat=self.repeat)


def fits_of(plan: Plan, out: Path) -> list[Fit]:
    """Every fit of a run, arm by arm. The last fit on all patients is not repeated."""
    return [
        Fit(plan, name, index, repeat, out / STAGES)
        for name in plan.study.arms
        for index, split in enumerate(plan.splits)
        for repeat in range(1 if split.fold is None else plan.study.repeats)
    ]


def pending(fits: list[Fit]) -> list[tuple[Fit, str, Stage]]:
    """The stages still to compute, in order. One that several fits share is listed once."""
    stages: dict[str, tuple[Fit, str, Stage]] = {}
    for fit in fits:
        for name, stage in fit.stages.items():
            if not stage.stored:
                stages.setdefault(stage.name, (fit, name, stage))
    return list(stages.values())
