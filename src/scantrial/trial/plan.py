"""A study checked against a cohort, with every default worked out. Nothing here trains."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

from scantrial.base.errors import InputError, prefix_errors, raise_problems
from scantrial.base.files import PathLike
from scantrial.base.settings import without_absolute_paths
from scantrial.data.cohort import Cohort
from scantrial.data.phase_direction import AnatomicalAxis, with_phase_direction
from scantrial.models.card import ModelCard
from scantrial.models.readers import ReaderSettings
from scantrial.models.readers.dense import DenseSettings, choose_pixel_mm
from scantrial.models.starting_weights import StartingWeights, find_starting_weights
from scantrial.models.targets import AnyTarget, build_targets
from scantrial.models.targets.base import LabelArray
from scantrial.models.targets.binary import BinaryTarget
from scantrial.models.targets.segmentation import SegmentationTarget
from scantrial.protocol.protocol import Protocol
from scantrial.report.results import BY_TIME
from scantrial.simulation.lesions import Fading
from scantrial.trial import arm_checks, defaults, fairness
from scantrial.trial.arm import Arm
from scantrial.trial.arm_protocols import ProtocolPlanner
from scantrial.trial.external_programs import Probe, enable_programs
from scantrial.trial.frontier import longest_first, with_reused_readers
from scantrial.trial.labels import cohort_labels, labelled_members, resolve_targets
from scantrial.trial.network_fingerprint import fingerprint_network
from scantrial.trial.reader_sharing import find_sharers, list_family_arms, shares_reader
from scantrial.trial.search.finalists import Finalist, check_searchable, list_finalists
from scantrial.trial.setup import TypicalScan, feasible_start, with_protocol_file
from scantrial.trial.splits import Split, split_patients
from scantrial.trial.study import Study, open_study
from scantrial.trial.subset import Subset

_EPOCHS_TO_LEARN = 2  # A search learns its samplings while every sharing arm is fine-tuned.


class ArmPlan(NamedTuple):
    """What a plan has worked out for one arm, beside its settings.

    Attributes:
        cards: by split, the model before any training.
        cohort: the scans as they lie under the arm's phase direction.
        coils: the most that any of its scans gives a reader.
        network_fingerprint: of a network of the user's own.
    """

    cards: list[ModelCard]
    cohort: Cohort
    coils: int
    weights: StartingWeights | None
    network_fingerprint: str | None


@dataclass(frozen=True)
class Plan:
    """What a run will do.

    Attributes:
        study: with every arm spelled out, including those of a frontier, a search or a sweep.
        labels: by member of the cohort, (slices, targets).
        matrix: that of the last split's full scan.
        orders: the arms of each frontier, search and sweep, in their order of testing.
        finalists: by name, the arms whose protocols are searched for.
        stated_reference: the reference before its training is raised to match the other arms'.
        states_reader_family: whether the study itself chose the arms that shared readers train on.
    """

    study: Study
    cohort: Cohort
    targets: list[AnyTarget]
    labels: list[LabelArray]
    splits: list[Split]
    matrix: tuple[int, int]
    arms: dict[str, ArmPlan]
    orders: dict[str, list[str]]
    finalists: dict[str, Finalist]
    stated_reference: Arm
    states_reader_family: bool = False
    _subsets: dict[object, Subset] = field(default_factory=dict)  # Fits share their fingerprints.

    @property
    def binary_targets(self) -> list[BinaryTarget]:
        return [target for target in self.targets if isinstance(target, BinaryTarget)]

    def members(self, patients: Collection[str]) -> list[int]:
        """Return the labelled scans of these patients."""
        return labelled_members(self.cohort, self.labels, patients)

    def subset(self, patients: tuple[str, ...], arm: str | None = None) -> Subset:
        """Return the labelled scans of these patients, turned and faded as an arm has them."""
        contrast = self.study.arms[arm].lesion_contrast if arm else 1
        fading = Fading(contrast, self.study.sham_edits) if contrast < 1 else None
        cohort = self.arms[arm].cohort if arm else self.cohort
        if (key := (patients, fading, cohort)) not in self._subsets:
            labels = {index: self.labels[index] for index in self.members(patients)}
            self._subsets[key] = Subset(cohort, labels, self.targets, fading)
        return self._subsets[key]


def make_plan(study: Study | PathLike, cohort: Cohort | PathLike) -> Plan:
    """Check a study against a cohort, and raise any mistake that can be found before training."""
    study, folder, source = open_study(study)
    cohort = cohort if isinstance(cohort, Cohort) else Cohort(cohort)
    refuse_conflicts(cohort)
    study = _with_protocol_files(study, folder, source)
    with prefix_errors(source):
        study = enable_programs(study, folder)
    with prefix_errors(f"{source}: targets"):
        study = resolve_targets(study, cohort)
    targets = build_targets(study.reader_targets, cohort)
    with prefix_errors(source):
        labels = cohort_labels(study, cohort, targets)
        splits = split_patients(study, cohort, targets, labels)
    planner = _ArmPlanner(study, cohort, targets, labels, splits, folder, source)
    for name, arm in study.arms.items():
        with prefix_errors(f"{source}: arms.{name}"):
            planner.add(name, arm)
    budgets: dict[str, list[str]] = {}
    for scanner, name, arm in study.frontier.arms() if study.frontier else ():
        with prefix_errors(f"{source}: frontier: {name}"):
            planner.add(name, arm)
        budgets.setdefault(scanner, []).append(name)
    orders = _order_frontiers(budgets, planner)

    arms = {name: planner.arms[name] for name in study.arms}
    for order in orders.values():
        arms |= {name: planner.arms[name] for name in order}
        if study.frontier and study.frontier.reuse:
            trained = [name for name in order if arms[name].trains_reader]
            unshared = [name for name in trained if not shares_reader(arms[name], study)]
            arms |= with_reused_readers(unshared, arms)
    finalists = _plan_finalists(study, planner, source)
    for finalist in finalists.values():
        arms[finalist.name] = planner.arms[finalist.name]
        orders.setdefault(finalist.order, []).append(finalist.name)
    stated_reference = arms[study.reference]
    trained_arms = {name: arm for name, arm in arms.items() if arm.trains_reader}
    training = stated_reference.training
    if study.reference in trained_arms:
        slices = planner.training_slices
        training = fairness.with_equal_training(study.reference, trained_arms, slices).training
    for name in {study.reference, *find_sharers(study.reference, arms, study)}:
        arms[name] = arms[name].model_copy(update={"training": training})
    with prefix_errors(source):
        spelled_out = _spell_out_study(study, arms)
    return Plan(
        study=without_absolute_paths(spelled_out),
        cohort=cohort,
        targets=targets,
        labels=labels,
        splits=splits,
        matrix=planner.typical_scans(None)[-1].protocol.matrix,
        arms=planner.plans,
        orders=orders,
        finalists=finalists,
        stated_reference=stated_reference,
        states_reader_family=study.reader_family is not None,
    )


def refuse_conflicts(cohort: Cohort) -> None:
    remedy = "Two patients cannot share one. Correct that, and import again with --force."
    raise_problems(cohort.folder, [f"{conflict} {remedy}" for conflict in cohort.conflicts])


def _with_protocol_files(study: Study, folder: Path, source: str) -> Study:
    arms = {}
    for name, arm in study.arms.items():
        with prefix_errors(f"{source}: arms.{name}"):
            arms[name] = with_protocol_file(arm, study, folder)
    return study.model_copy(update={"arms": arms})


def _spell_out_study(study: Study, arms: dict[str, Arm]) -> Study:
    """Return the study with these arms, and with the keys whose defaults follow its readers."""
    blend_slices = study.blend_slices
    if blend_slices is None:
        blend_slices = isinstance(arms[study.reference].reader, DenseSettings)
    study = study.model_copy(update={"arms": arms, "blend_slices": blend_slices})
    if study.search and study.search.learn and not study.fine_tune_epochs:
        study = study.model_copy(update={"fine_tune_epochs": _EPOCHS_TO_LEARN})
    return study.model_copy(update={"reader_family": list_family_arms(study)})


def training_protocol(arm: Arm, protocol: Protocol) -> Protocol:
    """With `train_rates` the arm's own lines play no part, so such arms share a training.

    No reader can learn through an external reconstruction, so it learns from the full images.
    """
    return protocol.fully_sampled() if arm.train_rates or arm.reconstructs_externally else protocol


class _ArmPlanner:
    """Spells out one arm after another, and checks each against the scans and the earlier arms."""

    def __init__(
        self,
        study: Study,
        cohort: Cohort,
        targets: list[AnyTarget],
        labels: list[LabelArray],
        splits: list[Split],
        folder: Path,
        source: str,
    ) -> None:
        self.study, self.cohort, self.targets, self.labels = study, cohort, targets, labels
        self.splits, self.folder = splits, folder
        self.members = self.subset(splits[0].patients).members
        self.arms: dict[str, Arm] = {}
        self.plans: dict[str, ArmPlan] = {}
        self.cohort_along = cache(partial(with_phase_direction, cohort))
        self.typical_scans = cache(self._find_typical_scans)
        self.protocol_planner = ProtocolPlanner(
            study, cohort, self.members, self.typical_scans, folder, source
        )
        most_positive = max(self.members, key=lambda index: (labels[index] == 1).sum())
        self.probe = Probe(cohort.scan(most_positive))
        self.training_slices = min(self.subset(split.train).labelled_slices for split in splits)

    def subset(self, patients: tuple[str, ...]) -> Subset:
        members = labelled_members(self.cohort, self.labels, patients)
        return Subset(self.cohort, {index: self.labels[index] for index in members}, self.targets)

    def _find_typical_scans(self, direction: AnatomicalAxis | None) -> list[TypicalScan]:
        cohort = self.cohort_along(direction)
        with prefix_errors(cohort.folder):
            return [
                TypicalScan.of(cohort, self.subset(patients).members, self.study.matrix)
                for patients in (split.seen or split.test for split in self.splits)
            ]

    def add(self, name: str, stated: Arm) -> None:
        study, folder = self.study, self.folder
        protocols = self.protocol_planner.protocols(stated)
        targets = [
            t for t in self.targets if stated.outlines or not isinstance(t, SegmentationTarget)
        ]
        arm_checks.check_answers(targets, self.targets, is_reference=name == study.reference)
        arm = defaults.spell_out(stated, study, targets, protocols, self.training_slices)
        weights = None
        if arm.reader and not arm.trains_reader:
            arm_checks.check_volume_reader(arm, targets)
        elif arm.reader:
            with prefix_errors("reader.weights"):
                weights = find_starting_weights(arm.reader, folder)
        card = ModelCard(
            protocol=protocols[0],
            reconstruction=arm.reconstruction,
            reader=arm.reader and arm.reader.model_copy(update={"weights": None}),
            targets=[self._with_pooling(target, arm) for target in targets],
            seen=weights.seen if weights else [],
        )
        arm_checks.check_reader(card, min((p.matrix for p in protocols), key=min), weights)
        if study.endpoint:
            arm_checks.check_maps_lesions(card)
        cohort = self.cohort_along(protocols[0].sequence.phase_direction)
        coils = arm_checks.check_scans(arm, protocols, cohort, self.members)
        tested = self.subset(tuple(patient for split in self.splits for patient in split.test))
        arm_checks.check_test_patients_unseen(card, tested)
        if arm.start_from:
            earlier_cards = {earlier: plan.cards[0] for earlier, plan in self.plans.items()}
            arm_checks.check_start_from(arm.start_from, card, earlier_cards)
        card = self.probe.try_programs(card)
        trained = card.model_copy(update={"protocol": training_protocol(arm, card.protocol)})
        network = fingerprint_network(trained, coils)
        cards = [
            card.model_copy(update={"protocol": protocol, "reader": self._fit_reader(card, index)})
            for index, protocol in enumerate(protocols)
        ]
        self.arms[name], self.plans[name] = arm, ArmPlan(cards, cohort, coils, weights, network)

    def _fit_reader(self, card: ModelCard, split_index: int) -> ReaderSettings | None:
        """Give a dense reader the pixel size that one split's training patients' lesions need."""
        if not isinstance(card.reader, DenseSettings) or card.reader.pixel_mm:
            return card.reader
        members = labelled_members(self.cohort, self.labels, self.splits[split_index].train)
        areas_mm2 = [
            area_mm2
            for index, target in product(members, card.mapped_targets)
            for area_mm2 in self.cohort.members[index]
            .largest_lesions_mm2(target.settings.source)
            .values()
        ]
        pixel_mm = choose_pixel_mm(areas_mm2, self.typical_scans(None)[split_index].pixel_mm)
        return card.reader.model_copy(update={"pixel_mm": pixel_mm})

    def _with_pooling(self, target: AnyTarget, arm: Arm) -> AnyTarget:
        if not isinstance(target, BinaryTarget):
            return target
        pooling = None if arm.pooling == "volumes" else arm.pooling
        return target.model_copy(
            update={"pooling": pooling, "window_mm": self.study.patient_window_mm}
        )


def _plan_finalists(study: Study, planner: _ArmPlanner, source: str) -> dict[str, Finalist]:
    reference_s = planner.plans[study.reference].cards[-1].protocol.timing().scan_time_s
    with prefix_errors(f"{source}: sweep"):
        finalists = {one.name: one for one in list_finalists(study, reference_s or 0)}
    for name, finalist in finalists.items():
        with prefix_errors(
            f"{source}: {'search' if finalist.order == BY_TIME else 'sweep'}: {name}"
        ):
            if name.casefold() in map(str.casefold, planner.arms):
                raise InputError("another arm has this name. Rename that one.")
            planner.add(name, finalist.baseline)
            check_searchable(planner.plans[name].cards[0], shares_reader(planner.arms[name], study))
    return finalists


def _order_frontiers(
    budgets: Mapping[str, list[str]], planner: _ArmPlanner
) -> dict[str, list[str]]:
    """Return each scanner's budgets in their order of testing."""
    orders = {}
    for scanner, names in budgets.items():
        protocols = {name: planner.plans[name].cards[-1].protocol for name in names}
        timings = {
            name: feasible_start(planner.arms[name].learn, protocols[name]).timing()
            for name in names
        }
        orders[scanner or protocols[names[0]].scanner.name or "the scanner"] = longest_first(
            timings
        )
    return orders
