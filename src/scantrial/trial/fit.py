"""One arm, fitted on one split with one seed: a chain of stages that are each computed once."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from scantrial.acquisition.prepared import PreparedScans
from scantrial.acquisition.protocol import Acquisition
from scantrial.acquisition.sampling import Searched
from scantrial.base.files import digest, replacing
from scantrial.base.progress import Progress
from scantrial.learning import search
from scantrial.learning.classification import (
    for_inference,
    slice_logits,
    train_reader,
    training_steps,
)
from scantrial.learning.device import seeded
from scantrial.learning.examples import Examples
from scantrial.learning.loop import weights_of
from scantrial.networks.pretrained import load_weights
from scantrial.readers.base import Reader
from scantrial.stats.operating_point import threshold_for
from scantrial.stats.predictions import AREA
from scantrial.trial.model import Model, ModelCard, Output, scores_at
from scantrial.trial.plan import Plan

Tensors = dict[str, torch.Tensor]
STAGE_VERSION = 1  # raise it when a stage would give another result from the same settings
# Time for one slice, relative to a training step's, for the progress bar and the estimate.
SEARCH_COST, SCORE_COST = 0.27, 0.6


class Stage:
    """Work whose result is stored under a name made of everything that it depends on."""

    def __init__(
        self, folder: Path, key: object, work: float, compute: Callable[["Stage"], Tensors]
    ) -> None:
        self.name = digest(STAGE_VERSION, key)
        self.path = folder / f"{self.name}.safetensors"
        self.checkpoint = folder / f"{self.name}-checkpoint.safetensors"
        self.work = work
        self.progress = Progress()
        self._compute = compute

    def result(self) -> Tensors:
        try:
            return load_file(self.path)
        except (FileNotFoundError, SafetensorError):
            pass
        result = self._compute(self)
        with replacing(self.path) as scratch:
            save_file(result, scratch)
        self.checkpoint.unlink(missing_ok=True)
        return result


class Fit:
    """Train, perhaps search for a mask and train again, then score. Only scoring sees `test`."""

    def __init__(self, plan: Plan, name: str, split: int, repeat: int, folder: Path) -> None:
        self.plan, self.name, self.repeat = plan, name, repeat
        self.arm = arm = plan.study.arms[name]
        assert arm.reader is not None and arm.reader.downsample is not None
        self.settings = arm.reader.model_copy(update={"weights": None})  # a path stays out
        self.split = plan.splits[split]
        self.grid = arm.on(plan.grids[split])
        self.scans = PreparedScans(plan.cohort, self.grid, folder / "scans")
        # The seed ignores the arm, so that arms differ by their design and not by their luck.
        self.seed = int(digest(plan.study.seed, self.split.fold, repeat)[:12], 16)
        self.train, self.validation, self.test = (
            plan.members(patients)
            for patients in (self.split.train, self.split.validation, self.split.test)
        )
        self.pixels = self.grid.matrix[0] * self.grid.matrix[1] / arm.reader.downsample**2
        self.stages = self._chain(folder)

    def examples(self, members: list[int]) -> Examples:
        return Examples.of(self.scans, {index: self.plan.truth[index] for index in members})

    def untrained_reader(self) -> Reader:
        with seeded(self.seed):
            reader = self.settings.build(len(self.plan.levels))
        if pretrained := self.plan.pretrained[self.name]:
            load_weights(reader.backbone, pretrained.path)
        return reader

    def draw(self, rng: np.random.Generator) -> Acquisition:
        """A mask of this arm's sampling."""
        return self.grid.with_lines(self.arm.sampling.draw(self.grid.available_lines, rng))

    @cached_property
    def acquisition(self) -> Acquisition:
        """The one mask that this fit is tested and deployed with."""
        if "search" in self.stages:
            return self.grid.with_lines(self.stages["search"].result()["lines"].numpy())
        return self.draw(np.random.default_rng(self.plan.study.seed))

    def model(self) -> Model:
        study, scans = self.plan.study, self.plan.cohort.members
        card = ModelCard(
            arm=self.name,
            acquisition=self.acquisition,
            reader=self.settings,
            outputs=[
                Output(finding=finding, level=level, threshold=threshold)
                for finding, level, threshold in zip(
                    study.targets, self.plan.levels, self._thresholds, strict=True
                )
            ],
            sensitivity=study.sensitivity,
            seen=sorted(scans[index].scan.fingerprint for index in self.train + self.validation),
        )
        return Model(card, self._final_weights.result())

    def predictions(self) -> Iterator[pd.DataFrame]:
        """For each target, the test patients' rows of `predictions.csv`."""
        for target, finding in enumerate(self.plan.study.targets):
            rows = self._rows(self.test, target)
            rows.insert(0, "arm", self.name)
            rows.insert(3, "target", finding.name)
            yield rows.assign(
                threshold=self._thresholds[target], fold=self.split.fold, repeat=self.repeat
            )

    def _chain(self, folder: Path) -> dict[str, Stage]:
        plan, arm = self.plan, self.arm
        pretrained = plan.pretrained[self.name]
        settings = [
            part.model_dump(mode="json") for part in (self.settings, arm.training, self.grid)
        ]
        common = [settings, pretrained and pretrained.fingerprint, self.seed]
        common.append(plan.fingerprint(self.train))
        steps = training_steps(len(self.examples(self.train)), arm.training)
        training = steps * arm.training.batch_size * self.pixels
        stages: dict[str, Stage] = {}

        def add(name: str, key: object, work: float, compute: Callable[[Stage], Tensors]) -> None:
            earlier = [stage.name for stage in stages.values()]
            stages[name] = Stage(folder, [name, earlier, key], work, compute)

        on_fixed_mask = partial(self._train, lambda _: self.acquisition)
        if isinstance(arm.sampling, Searched):
            prior = arm.sampling.model_dump(include={"rate", "centre_share"})
            add("train", [common, prior], training, partial(self._train, self.draw))
            candidates, slices = arm.sampling.candidates, len(self.examples(self.validation))
            add(
                "search",
                [candidates, plan.fingerprint(self.validation)],
                SEARCH_COST * self.pixels * search.evaluations(candidates, slices),
                partial(self._search, candidates),
            )
            if arm.sampling.retrain:
                add("retrain", [], training, on_fixed_mask)
        else:
            lines = self.draw(np.random.default_rng(plan.study.seed)).lines
            add("train", [common, lines], training, on_fixed_mask)
        scored = self.validation + self.test
        slices = sum(len(plan.truth[index]) for index in scored)
        add("score", plan.fingerprint(scored), SCORE_COST * self.pixels * slices, self._score)
        return stages

    @property
    def _final_weights(self) -> Stage:
        return self.stages.get("retrain", self.stages["train"])

    def _reader_from(self, stage: Stage) -> Reader:
        reader = self.untrained_reader()
        reader.load_state_dict(stage.result())
        return reader

    def _train(
        self, acquire: Callable[[np.random.Generator], Acquisition], stage: Stage
    ) -> Tensors:
        reader, step_work = self.untrained_reader(), self.arm.training.batch_size * self.pixels
        train_reader(
            reader,
            self.examples(self.train),
            acquire,
            settings=self.arm.training,
            seed=self.seed,
            checkpoint=stage.checkpoint,
            after_step=lambda steps: stage.progress.advance(steps * step_work),
        )
        return weights_of(reader)

    def _search(self, candidates: int, stage: Stage) -> Tensors:
        rng = np.random.default_rng([self.seed, 0, 1])
        masks = [np.array(self.draw(rng).lines) for _ in range(candidates)]
        reader, examples = self._reader_from(self.stages["train"]), self.examples(self.validation)
        best = search.search_mask(reader, examples, self.grid, masks)
        stage.progress.advance(stage.work)
        return {"lines": torch.from_numpy(best)}

    def _score(self, stage: Stage) -> Tensors:
        reader = for_inference(self._reader_from(self._final_weights))
        logits = []
        for index in self.validation + self.test:
            logits.append(slice_logits(reader, self.scans.scan(index), self.acquisition)[0])
            stage.progress.advance(SCORE_COST * self.pixels * len(logits[-1]))
        return {"logits": torch.from_numpy(np.concatenate(logits))}

    @cached_property
    def _logits(self) -> dict[int, NDArray[np.float32]]:
        """By member, (slices, targets)."""
        members = self.validation + self.test
        lengths = [len(self.plan.truth[index]) for index in members]
        parts = self.stages["score"].result()["logits"].split(lengths)
        return {index: part.numpy() for index, part in zip(members, parts, strict=True)}

    @cached_property
    def _thresholds(self) -> list[float]:
        tables = (self._rows(self.validation, target) for target in range(len(self.plan.levels)))
        sensitivity = self.plan.study.sensitivity
        return [
            threshold_for(rows["truth"].to_numpy(bool), rows["score"].to_numpy(), sensitivity)
            for rows in tables
        ]

    def _rows(self, members: list[int], target: int) -> pd.DataFrame:
        """Scores beside the truth, wherever that is known."""
        level = self.plan.levels[target]
        rows = []
        for index in members:
            member, truth = self.plan.cohort.members[index], self.plan.truth[index][:, target]
            areas = member.largest_lesions_mm2(self.plan.study.targets[target].source)
            for place, score in enumerate(scores_at(level, self._logits[index][:, target])):
                if not np.isnan(truth[place]):
                    area = areas.get(place, np.nan)
                    number = place if level == "slice" else None
                    rows.append((member.patient, number, truth[place], score, member.visit, area))
        table = pd.DataFrame(rows, columns=["patient", "slice", "truth", "score", "scan", AREA])
        return table.astype({"slice": "Int64", "truth": int, "score": float, AREA: float})


def fits_of(plan: Plan, out: Path) -> list[Fit]:
    """Every fit of a run, arm by arm. The last fit on all patients is not repeated."""
    return [
        Fit(plan, name, index, repeat, out / "stages")
        for name in plan.study.arms
        for index, split in enumerate(plan.splits)
        for repeat in range(1 if split.fold is None else plan.study.repeats)
    ]


def pending(fits: list[Fit]) -> list[tuple[Fit, str, Stage]]:
    """The stages still to compute, in order. One that several fits share is listed once."""
    stages: dict[str, tuple[Fit, str, Stage]] = {}
    for fit in fits:
        for name, stage in fit.stages.items():
            if not stage.path.exists():
                stages.setdefault(stage.name, (fit, name, stage))
    return list(stages.values())
