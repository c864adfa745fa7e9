"""A fit: one arm on one split with one seed, as the steps that make and test its model.

    design -> reconstruction -> reader -> search -> retraining -> pooling -> calibration -> test
                  pre-training -^

An arm has only the steps that it needs. Arms whose steps have the same arguments share them. A
shared reader takes the place of the reader, and rests on every reconstruction of its family. A
protocol that is searched for has these steps before its calibration:

    listing -> shared reader -> ranking -> the winner
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from scantrial.base.files import digest
from scantrial.models.card import ModelCard
from scantrial.models.readers.hotelling import HotellingSettings
from scantrial.models.readers.pretrainable import PretrainableSettings
from scantrial.models.starting_weights import StartingWeights
from scantrial.protocol.sampling import Learned, Loupe, Random, Searched
from scantrial.recon.base import NetworkMethod
from scantrial.training import pooling, reconstructions, search
from scantrial.training.learned_masks import GumbelTopK, LoupeMask
from scantrial.training.learned_trajectories import LearnedTrajectory
from scantrial.training.loop import Training
from scantrial.training.samplings import RandomMasks, RandomRates, Sampling
from scantrial.trial.arm import Arm
from scantrial.trial.plan import Plan, training_protocol
from scantrial.trial.reader_sharing import find_family, find_sharers
from scantrial.trial.splits import Split
from scantrial.trial.step import Step
from scantrial.trial.steps import calibrate, evaluate, shared_reader, train, volume_readers
from scantrial.trial.steps import search as protocol_search

_READING_COST = 1 / 3  # of a slice, beside that of training on it
_TUNING_TRIES = 5
_LISTING_SLICES, _RANKING_SLICES = 300, 2000  # what takes about as long, to train on and to read
_FINE_TUNING_RATE_FRACTION = 0.25
_FIXED = partial(Sampling)


@dataclass(frozen=True)
class Fit:
    """The steps of one fit. The last fit of a cross-validation tests nobody.

    Attributes:
        name: of its arm.
        card: the model before any training.
        model: the step that gives the deployable model.
        rankings: the steps that chose its protocol, if that was searched for.
    """

    name: str
    split: Split
    repeat: int
    card: ModelCard
    model: Step
    evaluation: Step | None
    rankings: list[Step]

    @cached_property
    def steps(self) -> list[Step]:
        """Each step once, in an order that they can be run in."""
        last = self.evaluation or self.model
        return list({step.key: step for step in last.with_ancestors()}.values())

    @property
    def title(self) -> str:
        fold = "last fit" if self.split.fold is None else f"fold {self.split.fold}"
        return f"{self.name}, {fold}" + (f", repeat {self.repeat}" if self.repeat else "")


def plan_fits(plan: Plan) -> list[Fit]:
    """Return every fit of a run, arm by arm. The last fit, on all patients, is not repeated."""
    return [
        plan_fit(plan, name, index, repeat)
        for name in plan.study.arms
        for index, split in enumerate(plan.splits)
        for repeat in range(1 if split.fold is None else plan.study.repeats)
    ]


def plan_fit(plan: Plan, name: str, split_index: int = 0, repeat: int = 0) -> Fit:
    builder = _StepBuilder(plan, name, plan.study.arms[name], split_index, repeat)
    model = builder.calibration(builder.trained_model())
    evaluation = builder.evaluation(model) if builder.split.test else None
    return Fit(name, builder.split, repeat, builder.card, model, evaluation, builder.rankings)


def plan_test(plan: Plan, name: str, model: Step) -> Fit:
    """Return a fit that only tests a finished model."""
    builder = _StepBuilder(plan, name, plan.study.arms[name], 0, 0)
    return Fit(name, builder.split, 0, builder.card, model, builder.evaluation(model), [])


class _StepBuilder:
    """Has a method for each step of a fit, which gives that step just the arguments it rests on."""

    def __init__(self, plan: Plan, name: str, arm: Arm, split_index: int, repeat: int) -> None:
        self.plan, self.name, self.arm, self.repeat = plan, name, arm, repeat
        self.split_index, self.split = split_index, plan.splits[split_index]
        self.card, self.finalist = plan.arms[name].cards[split_index], plan.finalists.get(name)
        self.training_protocol = training_protocol(arm, self.card.protocol)
        reconstruction = None if arm.reconstructs_externally else self.card.reconstruction
        self.training_card = self.card.model_copy(
            update={"protocol": self.training_protocol, "reconstruction": reconstruction}
        )
        self.train, self.validation, self.test = (
            plan.subset(patients, name)
            for patients in (self.split.train, self.split.validation, self.split.test)
        )
        # The seed ignores the arm, so that arms differ by their design and not by their luck.
        self.seed = int(digest(plan.study.seed, self.split.fold, repeat)[:12], 16)
        self.from_volumes = arm.pooling == "volumes"

    def trained_model(self) -> Step:
        """Return the last step that trains or chooses anything."""
        arm, imaging = self.arm, self.imaging()
        if arm.reader is None:
            assert imaging is not None
            return imaging
        if not arm.trains_reader:
            return self.volume_reader(imaging)
        model = self.trained_reader()
        return self.apply_reader(imaging, model) if arm.reconstructs_externally else model

    def trained_reader(self) -> Step:
        arm, imaging = self.arm, self.training_imaging()
        if find_family(self.name, self.plan.study):
            return self.shared_model(imaging)
        model = self.reader(imaging, self.reader_sampling())
        if isinstance(arm.sampling, Searched):
            model = self.mask_search(model, arm.sampling)
            model = self.reader(model, _FIXED, "retraining") if arm.sampling.retrain else model
        elif arm.train_rates:
            protocol = self.card.protocol
            model = self.step(
                train.use_protocol, "setting the mask", 0, model=model, protocol=protocol
            )
        return self.pooling(model) if arm.pooling == "learned" else model

    def shared_model(self, imaging: Step | None) -> Step:
        """Return the step that gives this arm the shared reader, fine-tuned if the study asks."""
        epochs, settings = self.plan.study.fine_tune_epochs, self.arm.training
        if not epochs:
            return self.apply_reader(imaging, self.shared_reader)
        rate = _FINE_TUNING_RATE_FRACTION * settings.learning_rate
        settings = settings.model_copy(update={"epochs": epochs, "learning_rate": rate})
        learns = self.finalist and self.finalist.learns
        make_sampling = partial(protocol_search.learn_sampling) if learns else _FIXED
        return self.reader(imaging, make_sampling, "fine-tuning", self.shared_reader, settings)

    @cached_property
    def shared_reader(self) -> Step:
        """The step that trains one reader over this arm's family, and any search's candidates."""
        study, settings = self.plan.study, self.arm.training
        members = [
            _StepBuilder(self.plan, name, study.arms[name], self.split_index, self.repeat)
            for name in find_family(self.name, study)
        ]
        fixed = [member for member in members if not member.finalist]
        lists = {step.key: step for member in members for step in member.candidate_lists}
        # Its work is counted on the first member's matrix, so that it is the same for every arm.
        return members[0].step(
            shared_reader.train_shared_reader,
            "training the shared reader" if len(members) > 1 else "training",
            settings.steps(self.train.labelled_slices) * settings.batch_size,
            is_distributed=True,
            card=members[0].training_card.model_copy(update={"reconstruction": None}),
            family=[member.training_imaging() or member.training_protocol for member in fixed],
            searched=list(lists.values()),
            initial=self.plan.arms[self.name].weights,
            train=self.train,
            settings=settings,
            seed=self.seed,
        )

    @cached_property
    def candidate_lists(self) -> list[Step]:
        """The steps that list what this arm's protocol is chosen from, if it is searched for."""
        return [
            self.step(
                protocol_search.list_candidates,
                "listing protocols",
                _LISTING_SLICES,
                baseline=self.card.protocol,
                space=space,
            )
            for space in (self.finalist.spaces if self.finalist else ())
        ]

    @cached_property
    def rankings(self) -> list[Step]:
        return [
            self.step(
                protocol_search.rank_candidates,
                "ranking protocols",
                _READING_COST * (_RANKING_SLICES + 4 * self.validation.labelled_slices),
                shared=self.shared_reader,
                listed=listed,
                validation=self.validation,
            )
            for listed in self.candidate_lists
        ]

    def apply_reader(self, imaging: Step | None, trained: Step) -> Step:
        return self.step(
            shared_reader.apply_reader,
            "taking the trained reader",
            0,
            card=self.card,
            imaging=imaging or self.card.protocol,
            shared=trained,
        )

    def volume_reader(self, imaging: Step | None) -> Step:
        """Return the step that sets up an external reader, or fits the Hotelling observer."""
        arguments: dict[str, Any] = {"card": self.card, "imaging": imaging}
        if isinstance(self.card.reader, HotellingSettings):
            slices, function = _READING_COST * self.train.slices, volume_readers.fit_observer
            return self.step(
                function, "fitting the observer", slices, train=self.train, **arguments
            )
        return self.step(
            volume_readers.adopt_external_reader,
            "taking the external reader",
            0,
            threshold=self.plan.study.threshold,
            **arguments,
        )

    def training_imaging(self) -> Step | None:
        """Return the `imaging` that a reader is trained through, which no external one is."""
        return None if self.arm.reconstructs_externally else self.imaging()

    def imaging(self) -> Step | None:
        """Return the step that settles the reconstruction, and a protocol that is chosen first."""
        arm, design, settings = self.arm, None, self.arm.reconstruction
        if self.finalist:
            return self.step(protocol_search.take_winner, "choosing", 0, rankings=self.rankings)
        if arm.learns_for_image:
            learned_for = arm.design_reconstruction
            budget = arm.learn or learned_for
            design = self.reconstruction(learned_for, None, self.learned_sampling(), budget)
            if learned_for == settings and isinstance(settings, NetworkMethod):
                return design
        if isinstance(settings, NetworkMethod):
            return self.reconstruction(settings, design, self.random_sampling() or _FIXED, settings)
        if arm.reader and not (design or settings):
            return None
        return self.step(
            train.tune_reconstruction,
            "tuning the reconstruction",
            _TUNING_TRIES * reconstructions.TUNING_SLICES,
            card=ModelCard(protocol=self.card.protocol, reconstruction=settings),
            design=design,
            validation=self.validation,
        )

    def reconstruction(
        self, settings: Any, design: Step | None, make_sampling: train.MakeSampling, budget: Any
    ) -> Step:
        is_design = self.arm.learns_for_image and design is None
        return self.step(
            train.train_reconstruction,
            "learning the sampling" if is_design else "training the reconstruction",
            budget.steps * budget.batch_size,
            is_distributed=True,
            card=ModelCard(protocol=self.training_protocol, reconstruction=settings),
            design=design,
            make_sampling=make_sampling,
            train=self.train,
            steps=budget.steps,
            batch_size=budget.batch_size,
            seed=self.seed,
        )

    def reader(
        self,
        imaging: Step | None,
        make_sampling: train.MakeSampling,
        activity: str = "training",
        initial: Step | None = None,
        settings: Training | None = None,
    ) -> Step:
        settings = settings or self.arm.training
        return self.step(
            train.train_reader,
            activity,
            settings.steps(self.train.labelled_slices) * settings.batch_size,
            is_distributed=True,
            card=self.training_card,
            imaging=imaging,
            initial=initial or self.initial_reader(),
            make_sampling=make_sampling,
            train=self.train,
            settings=settings,
            from_volumes=self.from_volumes,
            seed=self.seed,
        )

    def initial_reader(self) -> Step | StartingWeights | None:
        plan, reader, weights = self.plan, self.card.reader, self.plan.arms[self.name].weights
        if earlier := self.arm.start_from:
            # The reference trains as long as this arm does in all. So this arm starts from the
            # reference's reader after the epochs that the study states.
            study, arm = plan.study, plan.study.arms[earlier]
            if earlier in (study.reference, *find_sharers(study.reference, study.arms, study)):
                arm = arm.model_copy(update={"training": plan.stated_reference.training})
            return _StepBuilder(plan, earlier, arm, self.split_index, self.repeat).trained_model()
        if not (isinstance(reader, PretrainableSettings) and reader.pretraining.steps):
            return weights
        return self.step(
            train.pretrain_reader,
            "pre-training",
            reader.pretraining.steps * reader.pretraining.batch_size,
            is_distributed=True,
            card=ModelCard(
                protocol=self.card.protocol.fully_sampled(),
                reader=reader.model_copy(update={"frozen": False}),
                seen=self.card.seen,
            ),
            weights=weights,
            settings=reader.pretraining,
            train=self.train,
            validation=self.validation,
            seed=self.seed,
        )

    def mask_search(self, model: Step, settings: Searched) -> Step:
        pairs = search.count_evaluations(settings.candidates, self.validation.labelled_slices)
        return self.step(
            train.search_mask,
            "searching masks",
            _READING_COST * pairs,
            model=model,
            settings=settings.model_copy(update={"retrain": False}),
            validation=self.validation,
            from_volumes=self.from_volumes,
            seed=self.seed,
        )

    def pooling(self, model: Step) -> Step:
        slices = pooling.EPOCH_FRACTION * self.arm.training.epochs * self.train.slices
        return self.step(
            train.train_pooling,
            "training on volumes",
            slices,
            model=model,
            train=self.train,
            settings=self.arm.training,
            seed=self.seed,
        )

    def calibration(self, model: Step) -> Step:
        scans = len(self.train.members) + len(self.validation.members)
        slices = calibrate.MAX_EMBEDDED_SLICES * min(scans, calibrate.MAX_SURVEYED_SCANS)
        slices += self.validation.slices + (self.train.slices if self.from_volumes else 0)
        return self.step(
            calibrate.calibrate,
            "calibrating",
            _READING_COST * slices,
            model=model,
            train=self.train,
            validation=self.validation,
            rules=self.plan.study.decision_rules,
            from_volumes=self.from_volumes,
            rates_quality=self.split is self.plan.splits[-1] and scans > 0 and not self.repeat,
        )

    def evaluation(self, model: Step) -> Step:
        study, stated = self.plan.study, self.card.protocol.imperfections
        robustness_slices, slices = 0, self.test.slices
        reads_slices = self.arm.trains_reader and not self.arm.reconstructs_externally
        if (
            stated
            and study.binary_targets
            and reads_slices
            and not (self.from_volumes or self.repeat)
        ):
            robustness_slices = study.robustness_slices
            conditions = len(set(evaluate.robustness_conditions(stated).values()))
            slices += conditions * robustness_slices * len(self.test.members)
        return self.step(
            evaluate.evaluate,
            "testing",
            _READING_COST * slices,
            model=model,
            test=self.test,
            rates_images=study.rates_images,
            image_slices=study.image_slices,
            robustness_slices=robustness_slices,
        )

    def reader_sampling(self) -> train.MakeSampling:
        if self.arm.learns_with_reader:
            return self.learned_sampling()
        return self.random_sampling() or _FIXED

    def learned_sampling(self) -> train.MakeSampling:
        arm, sampling = self.arm, self.arm.sampling
        if arm.learn:
            return partial(LearnedTrajectory, settings=arm.learn)
        # Coil maps come from the centre of k-space, which takes three lines.
        reconstructs = arm.reconstruction or arm.learns_for_image
        central_lines = 3 if reconstructs and self.plan.arms[self.name].coils > 1 else 1
        if isinstance(sampling, Loupe):
            return partial(LoupeMask, settings=sampling, central_lines=central_lines)
        assert isinstance(sampling, Learned)
        return partial(GumbelTopK, settings=sampling, central_lines=central_lines)

    def random_sampling(self) -> train.MakeSampling | None:
        """Return the masks that a network trains under while the arm's own is yet to be chosen."""
        sampling, rates = self.arm.sampling, self.arm.train_rates
        if rates:
            return partial(RandomRates, rates=rates, centre_share=self.arm.centre_share)
        if not isinstance(sampling, Searched | Learned):
            return None
        prior = sampling.model_dump(include={"rate", "readouts", "acceleration", "centre_share"})
        return partial(RandomMasks, settings=Random(kind="random", **prior))

    def step(
        self,
        function: Callable[..., Any],
        activity: str,
        slices: float,
        is_distributed: bool = False,
        **arguments: Any,
    ) -> Step:
        pixels = math.prod(self.card.protocol.matrix) * len(self.card.protocol.masks)
        network = self.plan.arms[self.name].network_fingerprint
        network = network if function is train.train_reader else None
        return Step(function, arguments, activity, slices * pixels, is_distributed, network)
