"""The stages that make a reader: its training, the sampling that it chooses, and its pooling."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch

from scantrial.acquisition import masks
from scantrial.acquisition.protocol import Acquisition
from scantrial.acquisition.sampling import FromPrior, Learned, Searched
from scantrial.base.files import SCRATCH
from scantrial.data.scan import Scan
from scantrial.data.store import StoredScan, open_scan, store_scan
from scantrial.learning import search, volumes
from scantrial.learning.device import seeded
from scantrial.learning.examples import Examples, Scans
from scantrial.learning.imaging import for_reader
from scantrial.learning.loop import weights_of
from scantrial.learning.masks import DiagnosisMask
from scantrial.learning.samplers import Learner, Sampler
from scantrial.learning.structures import Outlines
from scantrial.learning.supervised import BANK, train_reader, training_steps
from scantrial.learning.task import Head, Task
from scantrial.learning.variation import Variation
from scantrial.readers.base import Reader
from scantrial.readers.classifier import Classifier, NetworkSettings
from scantrial.readers.pretrainable import Pretrainable, PretrainableSettings, Pretraining
from scantrial.trial.imaging import Imaging
from scantrial.trial.measures import structures_of
from scantrial.trial.plan import reader_shape
from scantrial.trial.pretraining import pretrain
from scantrial.trial.stage import Chain, Stage, Tensors, sampling_tensors

SEARCH_COST = 0.27  # for one slice, relative to a training step's
POOLING = "/pooling"


class Reading:
    """Adds its stages to a chain: those that settle the sampling at once, and the rest after the
    images' stages. `earlier` is the reading that this one's reader starts from."""

    def __init__(self, chain: Chain, earlier: "Reading | None") -> None:
        self.chain, self._earlier, arm, plan = chain, earlier, chain.arm, chain.plan
        assert arm.reader is not None
        self.settings = arm.reader.model_copy(update={"weights": None})  # a path stays out
        self.shape = reader_shape(plan.study, arm, chain.start)
        self.context = arm.reader.context if isinstance(arm.reader, NetworkSettings) else 0
        coils = chain.grid.check(plan.cohort.scan(chain.train[0]))
        self.pixels = math.prod(chain.grid.matrix) * self.shape.frames * arm.reader.work(coils)
        self.structures = structures_of(plan.study.outlines * arm.outlines)
        self.outlines = Outlines(plan.cohort, chain.grid, self.structures)
        pretrained = plan.pretrained[chain.name]
        parts = [part.model_dump(mode="json") for part in (self.settings, arm.training)]
        self._common: list[object] = [
            [*parts, chain.grid.signature()],
            earlier.last.name if earlier else pretrained and pretrained.fingerprint,
            chain.seed,
            plan.fingerprint(chain.train),
        ]
        if plan.study.measures or self.structures:
            self._common.append([self.shape, self.structures, arm.pooling == "volumes"])
        self._common.append(plan.networks.get(chain.name))
        count = len(self.examples(chain.train))
        self._work = training_steps(count, arm.training) * arm.training.batch_size * self.pixels
        if isinstance(self.settings, PretrainableSettings):
            if self.settings.frozen and not self.structures:
                self._work = SEARCH_COST * BANK * count * self.pixels
            if (own := self.settings.pretraining).steps and not earlier:
                form = self.settings.model_dump(exclude={"frozen"}), chain.grid.signature()
                rest = *self._common[1:4], plan.fingerprint(chain.validation)
                work = own.steps * own.batch_size * self.pixels
                chain.add("pretrain", [form, rest], work, partial(self._pretrain, own))
        key: object = None
        if arm.train_rates:  # arms that differ only in their own lines share this stage
            key = [arm.train_rates, self._centre_share]
        elif isinstance(arm.sampling, Searched):
            key = arm.sampling.model_dump(
                include={"rate", "readouts", "acceleration", "centre_share"}, exclude_none=True
            )
        elif arm.learns_with_reader:
            key = [
                arm.model_dump(include={"sampling", "learn"}),
                chain.path_signature,
                chain.least_centre,
            ]
        if key:
            chain.add("train", [self._common, key], self._work, self._train_first)
        if isinstance(arm.sampling, Searched):
            candidates, slices = arm.sampling.candidates, len(chain.examples(chain.validation))
            lines = [len(chain.start.lines)] if arm.train_rates else []
            chain.add(
                "search",
                [candidates, plan.fingerprint(chain.validation), *lines],
                SEARCH_COST * self.pixels * search.evaluations(candidates, slices),
                partial(self._search, candidates),
            )

    def add_stages(self, imaging: Imaging) -> None:
        chain, arm, start = self.chain, self.chain.arm, self.chain.start
        self.imaging = imaging
        self.imaging_work = imaging.work(arm.reconstruction) if arm.reconstruction else 0
        reconstructing = self.imaging_work * chain.slices(chain.train)
        work, through = self._work + reconstructing, [imaging.signature] * bool(arm.reconstruction)
        if "train" not in chain.stages:
            sampled: object = start.trajectory.data if start.trajectory else start.lines
            sampled = [sampled, [own.lines for own in start.others]] if start.cine else sampled
            chain.add("train", [self._common, sampled, *through], work, self._train_as_deployed)
        elif arm.reconstruction or (isinstance(arm.sampling, Searched) and arm.sampling.retrain):
            chain.add("retrain", through, work, self._train_as_deployed)
        if arm.pooling == "learned":
            work = volumes.SHARE_OF_EPOCHS * self._work + reconstructing
            chain.add("pool", start.lines, work, self._pool)

    @property
    def last(self) -> Stage:
        """The stage whose reader is deployed."""
        stages = self.chain.stages
        return stages.get("pool") or stages.get("retrain") or stages["train"]

    @cached_property
    def task(self) -> Task:
        """A number is standardised by the training patients' mean and SD."""
        study, heads = self.chain.plan.study, []
        truth = np.concatenate([self.chain.plan.truth[index] for index in self.chain.train])
        for measure, own in zip(study.measures, truth.T[len(study.findings) :], strict=False):
            if measure.classes:
                heads.append(Head(kind="class", width=len(measure.classes)))
            else:
                heads.append(Head(kind="number", mean=np.nanmean(own), sd=np.nanstd(own) or 1))
        return Task(len(study.findings), heads)

    def examples(
        self, members: list[int], scans: Scans | None = None, grid: Acquisition | None = None
    ) -> Examples:
        """What the network itself learns from: nothing that is to come from volumes."""
        chain, columns = self.chain, self.task.columns
        unused = (
            np.array(chain.plan.levels) == "patient" if chain.arm.pooling == "volumes" else False
        )
        kept = None if self.structures else columns
        truth = {i: np.where(unused, np.nan, chain.plan.truth[i])[:, :kept] for i in members}
        examples = Examples.of(scans or chain.scans, truth)
        zoom = not np.isfinite(examples.truth[:, :columns]).any()
        variation = Variation((grid or chain.grid).full, bool(chain.arm.training.flip), zoom)
        return replace(
            examples,
            outlines=self.outlines if self.structures else None,
            variation=None if self.settings.varies_images else variation,
        )

    @property
    def inherited(self) -> tuple[str, ...]:
        """The fingerprints of the scans that its starting weights saw."""
        if self._earlier:
            return self._earlier.inherited
        pretrained = self.chain.plan.pretrained[self.chain.name]
        return pretrained.seen if pretrained else ()

    def untrained(self) -> Reader:
        with seeded(self.chain.seed):
            reader = self.settings.build(self.shape)
        if pretrained := self.chain.plan.pretrained[self.chain.name]:
            reader.start_from(pretrained.path)
        return reader

    def trained(self, stage: Stage | None = None) -> Reader:
        """As that stage left it, or else as it is deployed."""
        with seeded(0):
            return (stage or self.last).loaded(self.settings.build(self.shape))

    def sampler(self) -> Sampler:
        """What measures the batches of the first training."""
        arm, start = self.chain.arm, self.chain.start
        if isinstance(arm.sampling, Learned):
            return DiagnosisMask(start, arm.sampling, self.chain.least_centre)
        if arm.learn and arm.learns_with_reader:
            return arm.learn.learner(start)
        return Sampler(self._at_any_rate if arm.train_rates else self.chain.draw)

    def input(
        self, member: int, indices: Sequence[int] | None = None, under: Acquisition | None = None
    ) -> tuple[Scan, Acquisition]:
        """What the reader is to measure of a member, and how."""
        scan, acquisition = self.chain.scans.scan(member), under or self.chain.acquisition
        return for_reader(scan, acquisition, self.imaging.reconstruction, indices, self.context)

    @property
    def _centre_share(self) -> float:
        sampling = self.chain.arm.sampling
        return sampling.centre_share if isinstance(sampling, FromPrior) else masks.CENTRE_SHARE

    def _at_any_rate(self, rng: np.random.Generator) -> Acquisition:
        grid, rates = self.chain.grid, self.chain.arm.train_rates
        assert rates is not None
        rate = np.exp(rng.uniform(*np.log(sorted(rates))))
        count = masks.line_budget(rate, grid.available_lines)
        return grid.with_lines(masks.random(grid.available_lines, count, self._centre_share, rng))

    def _pretrain(self, settings: Pretraining, stage: Stage) -> Tensors:
        reader = self.untrained()
        assert isinstance(reader, Pretrainable)
        return pretrain(reader.core.requires_grad_(), settings, self.chain, stage)

    def _train_first(self, stage: Stage) -> Tensors:
        sampler = self.sampler()
        weights = self._train(self.examples(self.chain.train), sampler, stage)
        return weights | (sampling_tensors(sampler.settled) if isinstance(sampler, Learner) else {})

    def _train_as_deployed(self, stage: Stage) -> Tensors:
        with self._as_deployed(stage) as (scans, acquisition):
            examples = self.examples(self.chain.train, scans, acquisition)
            return self._train(examples, Sampler(lambda _: acquisition), stage)

    def _train(self, examples: Examples, sampler: Sampler, stage: Stage) -> Tensors:
        chain, reader = self.chain, self.untrained()
        if self._earlier:
            self._earlier.last.loaded(reader)
        elif "pretrain" in chain.stages and isinstance(reader, Pretrainable):
            chain.stages["pretrain"].loaded(reader.core)
        step_work = self._work / training_steps(len(examples), chain.arm.training)
        train_reader(
            reader,
            examples,
            sampler,
            task=self.task,
            settings=chain.arm.training,
            seed=chain.seed,
            checkpoint=stage.checkpoint,
            after_step=lambda steps: stage.progress.advance(steps * step_work),
        )
        return weights_of(reader)

    def _pool(self, stage: Stage) -> Tensors:
        chain, work = self.chain, volumes.SHARE_OF_EPOCHS * self._work
        reader = self.trained(chain.stages.get("retrain") or chain.stages["train"])
        assert isinstance(reader, Classifier)
        binary = self.task.binary
        with self._as_deployed(stage) as (scans, acquisition):
            pooling = volumes.train_on_volumes(
                reader,
                scans,
                {index: chain.plan.truth[index][:, :binary] for index in chain.train},
                chain.plan.levels[:binary],
                acquisition,
                settings=chain.arm.training,
                seed=chain.seed,
                checkpoint=stage.checkpoint,
                after_share=lambda share: stage.progress.advance(share * work),
            )
        return weights_of(reader) | {POOLING: pooling}

    @contextmanager
    def _as_deployed(self, stage: Stage) -> Iterator[tuple[Scans, Acquisition]]:
        """The training scans as the reader will meet them. Each is reconstructed only once."""
        chain = self.chain
        if chain.arm.reconstruction is None:
            yield chain.scans, chain.acquisition
            return
        chain.folder.mkdir(parents=True, exist_ok=True)  # a system's own may be held in memory
        with tempfile.TemporaryDirectory(prefix=SCRATCH, dir=chain.folder) as folder:
            images = _Stored(Path(folder))
            for index in chain.train:
                scan, whole = self.input(index)
                images.keep(index, scan)
                stage.progress.advance(self.imaging_work * scan.slices)
            yield images, whole

    def _search(self, candidates: int, stage: Stage) -> Tensors:
        chain = self.chain
        rng = np.random.default_rng([chain.seed, 0, 1])
        drawn = [np.array(chain.draw(rng).lines) for _ in range(candidates)]
        reader = self.trained(chain.stages["train"])
        examples = chain.examples(chain.validation)

        def after(pairs: int) -> None:
            stage.progress.advance(SEARCH_COST * self.pixels * pairs)

        best = search.search_mask(reader, examples, chain.grid, drawn, self.task, after)
        return {"lines": torch.from_numpy(best)}


class _Stored:
    """Scans kept on disk by member, so that memory does not grow with the cohort."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stored: dict[int, StoredScan] = {}

    def keep(self, index: int, scan: Scan) -> None:
        self._stored[index] = store_scan(self._folder / str(index), scan, None)

    def scan(self, index: int) -> Scan:
        return open_scan(self._folder / str(index), self._stored[index])
