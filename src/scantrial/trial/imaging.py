"""The stages that lead to images: a sampling, a reconstruction, and their quality."""

from functools import cache, cached_property

import numpy as np
import pandas as pd
import torch
from pydantic import TypeAdapter

from scantrial.acquisition.sampling import Loupe
from scantrial.data.scan import Scan
from scantrial.learning.device import seeded
from scantrial.learning.imaging import (
    TUNING_SLICES,
    Learning,
    reconstructed,
    spread_over,
    train_imaging,
    tuned_regularisation,
)
from scantrial.learning.loop import weights_of
from scantrial.learning.masks import LoupeMask
from scantrial.learning.samplers import Learner, Sampler
from scantrial.physics.similarity import Similarity, similarity
from scantrial.quality.model import QualityModel
from scantrial.recon import ReconstructionSettings
from scantrial.recon.base import NetworkMethod, Reconstruction
from scantrial.recon.regularised import SolverSettings
from scantrial.recon.varnet import VarNetSettings
from scantrial.stats.image_quality import IMAGE
from scantrial.trial.stage import Chain, Stage, Tensors, sampling_tensors

_TRAINING_COST, _WEIGHTS_TRIED = 2.5, 5  # a step beside a reconstruction; tries in a tuning


@cache
def gate() -> QualityModel:
    return QualityModel.load()


class Imaging:
    """Adds its stages to a chain. Only `quality` sees test patients."""

    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        self._common = [chain.start.signature(), chain.seed]
        given = chain.arm.reconstruction
        if chain.arm.learns_for_image:
            key = [chain.arm.model_dump(include={"sampling", "learn"}), chain.path_signature]
            key.append(self._learned_for.model_dump())
            work = self._training_work(self._learned_for, self._budget)
            chain.add("design", self._trained(key), work, self._learn)
        trained_already = chain.arm.learns_for_image and self._learned_for == given
        if isinstance(given, NetworkMethod) and not trained_already:
            work = self._training_work(given, given)
            chain.add("network", self._trained(given.model_dump()), work, self._train)
        if isinstance(given, SolverSettings) and given.regularisation is None:
            key = [self._common, given.model_dump(), chain.plan.fingerprint(chain.validation)]
            chain.add("tune", key, _WEIGHTS_TRIED * TUNING_SLICES * self.work(given), self._tune)

    def add_quality(self) -> None:
        chain, most = self.chain, self.chain.plan.study.image_slices
        if chain.test:
            slices = sum(len(spread_over(chain.slices([index]), most)) for index in chain.test)
            key = [self._common, self.signature, most, chain.plan.fingerprint(chain.test)]
            chain.add("quality", key, slices * self.work(chain.arm.reconstruction), self._quality)

    @property
    def signature(self) -> object:
        """The reconstruction as the study states it."""
        return self.chain.arm.model_dump(include={"reconstruction"})

    def work(self, settings: ReconstructionSettings | None) -> float:
        """For one slice."""
        rows, columns = self.chain.grid.matrix
        coils = self.chain.grid.check(self.chain.plan.cohort.scan(self.chain.train[0]))
        return (
            rows
            * columns
            * (self.chain.grid.phases or 1)
            * (settings.work(coils) if settings else 1)
        )

    @cached_property
    def settings(self) -> ReconstructionSettings | None:
        """The reconstruction, with the regularisation that tuning found."""
        given = self.chain.arm.reconstruction
        if given is None or "tune" not in self.chain.stages:
            return given
        weight = float(self.chain.stages["tune"].result()["regularisation"])
        return given.model_copy(update={"regularisation": weight})

    @cached_property
    def reconstruction(self) -> Reconstruction | None:
        if self.settings is None:
            return None
        network = self.untrained(self.settings)
        if isinstance(self.settings, NetworkMethod):
            (self.chain.stages.get("network") or self.chain.stages["design"]).loaded(network)
        return network.eval()

    def untrained(self, settings: ReconstructionSettings) -> Reconstruction:
        with seeded(self.chain.seed):
            return settings.build()

    def images(self, scan: Scan, indices: list[int] | None = None) -> torch.Tensor:
        """(slices, frames, rows, columns) that this arm makes of a prepared scan."""
        return reconstructed(scan, self.chain.acquisition.still, self.reconstruction, indices)

    def rows(self) -> pd.DataFrame:
        """The test scans' rows of `predictions.csv`."""
        members = [self.chain.plan.cohort.members[index] for index in self.chain.test]
        values = self.chain.stages["quality"].result()["similarity"].numpy()
        return pd.DataFrame(values, columns=Similarity._fields).assign(
            target=IMAGE, patient=[m.patient for m in members], scan=[m.visit for m in members]
        )

    def _trained(self, key: object) -> object:
        return [self._common, key, self.chain.plan.fingerprint(self.chain.train)]

    @cached_property
    def _learned_for(self) -> ReconstructionSettings:
        """The reconstruction that the sampling is learned with. LOUPE's is always a VarNet."""
        arm = self.chain.arm
        if arm.learn and arm.learn.reconstruction:
            return arm.learn.reconstruction
        if isinstance(arm.reconstruction, VarNetSettings):
            return arm.reconstruction
        return TypeAdapter(ReconstructionSettings).validate_python("varnet-small")

    @property
    def _budget(self) -> Learning | NetworkMethod:
        budget = self.chain.arm.learn or self._learned_for
        assert isinstance(budget, Learning | NetworkMethod)
        return budget

    def _training_work(
        self, settings: ReconstructionSettings, budget: Learning | NetworkMethod
    ) -> float:
        return _TRAINING_COST * budget.steps * budget.batch_size * self.work(settings)

    def _learn(self, stage: Stage) -> Tensors:
        chain, arm = self.chain, self.chain.arm
        if isinstance(arm.sampling, Loupe):
            learner: Learner = LoupeMask(chain.start.still, arm.sampling, chain.least_centre)
        else:
            assert arm.learn is not None
            learner = arm.learn.learner(chain.start.still)
        weights = self._fitted(stage, self._learned_for, self._budget, learner)
        return weights | sampling_tensors(learner.settled)

    def _train(self, stage: Stage) -> Tensors:
        settings = self.chain.arm.reconstruction
        assert isinstance(settings, NetworkMethod)
        acquisition = self.chain.acquisition.still
        return self._fitted(stage, settings, settings, Sampler(lambda _: acquisition))

    def _fitted(
        self,
        stage: Stage,
        settings: ReconstructionSettings,
        budget: Learning | NetworkMethod,
        sampler: Sampler,
    ) -> Tensors:
        chain = self.chain
        if isinstance(settings, SolverSettings) and settings.regularisation is None:
            weight = tuned_regularisation(settings, chain.examples(chain.train), chain.start.still)
            settings = settings.model_copy(update={"regularisation": weight})
        network = self.untrained(settings)
        reward = settings.quality_weight if isinstance(settings, NetworkMethod) else 0
        train_imaging(
            network,
            chain.examples(chain.train),
            chain.grid,
            sampler,
            steps=budget.steps,
            batch_size=budget.batch_size,
            learning_rate=settings.learning_rate if isinstance(settings, NetworkMethod) else 1,
            seed=chain.seed,
            penalty=(lambda *both: reward * gate().loss(*both)) if reward else None,
            checkpoint=stage.checkpoint,
            after_step=lambda steps: stage.progress.advance(stage.work * steps / budget.steps),
        )
        return weights_of(network)

    def _tune(self, stage: Stage) -> Tensors:
        chain, settings = self.chain, self.chain.arm.reconstruction
        assert isinstance(settings, SolverSettings)
        examples = chain.examples(chain.validation)
        weight = tuned_regularisation(settings, examples, chain.acquisition.still)
        stage.progress.advance(stage.work)
        return {"regularisation": torch.tensor(weight, dtype=torch.float64)}

    def _quality(self, stage: Stage) -> Tensors:
        chain, rows = self.chain, []
        for index in chain.test:
            scan = chain.scans.scan(index)
            chosen = spread_over(scan.slices, chain.plan.study.image_slices).tolist()
            reference = torch.cat([chain.grid.references([(scan, own)]) for own in chosen])
            rows.append(
                similarity(self.images(scan, chosen).flatten(0, 1), reference.flatten(0, 1))
            )
            stage.progress.advance(stage.work / len(chain.test))
        return {"similarity": torch.from_numpy(np.array(rows))}
