"""A study checked against a cohort, with every default worked out. Nothing here trains."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median_high

import numpy as np
from numpy.typing import NDArray

from scantrial.acquisition.prepared import outlined
from scantrial.acquisition.protocol import Acquisition
from scantrial.acquisition.remaking import NOMINAL_VOXEL_MM, typical_geometry
from scantrial.acquisition.sequence import Cost
from scantrial.base.errors import InputError, about, raise_problems, suggest
from scantrial.base.files import PathLike, digest
from scantrial.base.settings import without_folders
from scantrial.data.cohort import Cohort, Member
from scantrial.data.identity import was_seen
from scantrial.data.scan import Scan
from scantrial.data.targets import Level
from scantrial.learning.device import seeded, threads
from scantrial.learning.examples import Truth, is_usable
from scantrial.networks import LAYOUTS
from scantrial.networks.pretrained import find_weights
from scantrial.readers.base import Shape
from scantrial.readers.classifier import NetworkSettings
from scantrial.readers.custom import CustomSettings
from scantrial.trial import splits
from scantrial.trial.arm import Arm
from scantrial.trial.defaults import check_scans, setup_of, spelled_out, start
from scantrial.trial.fairness import SourceScans, check_nothing_is_free, with_equal_training
from scantrial.trial.frontier import longest_first, reusing
from scantrial.trial.measures import structures_of
from scantrial.trial.model import ModelCard
from scantrial.trial.splits import Split
from scantrial.trial.study import Study

_OF_OUTLINES = {"lesion", "lesion_areas_mm2"}


@dataclass(frozen=True)
class Pretrained:
    """A file of starting weights, a name for its content, and the fingerprints of scans it saw."""

    path: Path
    fingerprint: str
    seen: tuple[str, ...] = ()


@dataclass(frozen=True)
class Plan:
    """What a run will do. In `study`, every arm is spelled out in full."""

    study: Study
    cohort: Cohort
    levels: list[Level]  # by target, as `study.asked` lists them
    truth: list[Truth]  # by member
    splits: list[Split]
    grids: list[Acquisition]  # by split: the full scan, as its non-test patients have it
    starts: dict[str, list[Acquisition]]  # by arm and split: the sampling before any learning
    pretrained: dict[str, Pretrained | None]  # by arm
    orders: dict[str, list[str]]  # by scanner: the frontier's arms, in the order of testing
    # The reference as the study states it, for arms that start from it. It may itself train longer.
    stated_reference: Arm
    networks: dict[str, str]  # by arm: the fingerprint of a network of the user's own
    _fingerprints: dict[tuple[int, ...], str] = field(default_factory=dict)  # fits share them

    def members(self, patients: Collection[str]) -> list[int]:
        """The labelled scans of these patients."""
        return _members(self.cohort, self.truth, patients)

    def fingerprint(self, members: Collection[int]) -> str:
        """Changes if any of these scans, their geometry or their labels does."""
        if (key := tuple(members)) not in self._fingerprints:
            scans = self.cohort.members
            outlines = [self.cohort.outline_fingerprint(i) for i in members if self.study.outlines]
            labelled = [
                (
                    scans[i].scan.model_dump(mode="json", exclude=_OF_OUTLINES),
                    self.truth[i].tolist(),
                )
                for i in members
            ]
            self._fingerprints[key] = digest([*labelled, *outlines])
        return self._fingerprints[key]


def make_plan(study: Study | PathLike, cohort: Cohort | PathLike) -> Plan:
    """Raise any mistake that can be found before training."""
    source, folder = "The study", Path()
    if not isinstance(study, Study):
        source, folder, study = str(study), Path(study).parent, Study.read(study)
    cohort = cohort if isinstance(cohort, Cohort) else Cohort(cohort)
    remedy = "Two patients cannot share one. Correct that, and import again with --force."
    raise_problems(cohort.folder, [f"{conflict} {remedy}" for conflict in cohort.conflicts])
    with about(f"{source}: targets"):
        study = _with_kinds(study, cohort)
    levels = [finding.level_in(cohort) for finding in study.asked]
    truth = [_truth(study, member) for member in cohort.members]
    by_slice = np.array([level == "slice" for level in levels], bool)
    for index, labels in enumerate(truth):  # An empty slice would be an easy negative for any arm.
        labels[np.ix_(_empty_slices(cohort.scan(index)), by_slice)] = np.nan
    if study.homogeneous_share < 1:
        with about(f"{source}: homogeneous_share"):
            for index in _uneven(cohort, study):
                truth[index] = np.full_like(truth[index], np.nan)
    counts = splits.count_classes(cohort, splits.strata(truth, study.asked))
    division = "split" if study.split else "test_share" if study.test_share else "folds"
    with about(f"{source}: {division}"):
        share, seed = study.validation_share, study.seed
        if study.split:
            divided = [splits.given_split(cohort, study.split, counts, share, seed)]
        elif study.test_share:
            divided = [splits.held_out(counts, study.test_share, share, seed)]
        else:
            divided = splits.cross_validation(counts, study.folds, share, seed)
        splits.check_classes(divided, counts, [finding.name for finding in study.findings])
        for column, target in list(enumerate(study.asked))[len(study.findings) :]:
            known = [
                m
                for m, own in zip(cohort.members, truth, strict=True)
                if np.isfinite(own[:, column]).any()
            ]
            splits.check_known(divided, {member.patient for member in known}, target.name)
    seen = [_members(cohort, truth, split.train + split.validation) for split in divided]
    with about(cohort.folder):
        grids = [Acquisition.full_scan(map(cohort.scan, own), study.matrix) for own in seen]
    geometries = [typical_geometry(map(cohort.scan, own)) for own in seen]
    frames = [median_high(cohort.members[index].scan.shape[2] for index in own) for own in seen]
    used = _members(cohort, truth, divided[0].patients)

    reference = next(name for name in study.arms if name.casefold() == study.reference.casefold())
    with about(f"{source}: arms.{reference}"):
        reference_setup = setup_of(study.arms[reference], study, folder)
    source_scans = _source_scans(cohort, used)

    arms, starts, pretrained, networks = {}, {}, {}, {}
    budgets = list(study.frontier.arms()) if study.frontier else []
    for name, given in [*study.arms.items(), *((name, arm) for _, name, arm in budgets)]:
        with about(f"{source}: {'arms.' if name in study.arms else 'frontier: '}{name}"):
            check_nothing_is_free(setup_of(given, study, folder), reference_setup, source_scans)
            starts[name] = [
                start(given, study, *own, folder)
                for own in zip(grids, geometries, frames, strict=True)
            ]
            arms[name] = arm = spelled_out(given, study, starts[name], "patient" in levels)
            shape = reader_shape(study, arm, starts[name][0])
            if arm.reader:
                _check_answers(study, name, arm, shape)
                arm.reader.check(shape, min(min(begun.matrix) for begun in starts[name]))
            if isinstance(arm.reader, CustomSettings):
                with seeded(0), threads(1):
                    networks[name] = arm.reader.fingerprint(shape, starts[name][0].matrix)
            check_scans(arm, cohort, used, starts[name])
            pretrained[name] = weights = _pretrained(arm, shape, folder)
            for split, begun in zip(divided, starts[name], strict=True):
                tested = [cohort.members[i] for i in _members(cohort, truth, split.test)]
                saw = {"scanner": begun.scanner.seen, "weights' model": weights and weights.seen}
                leaks = (part for part in saw if any(was_seen(m, saw[part] or ()) for m in tested))
                if part := next(leaks, None):
                    raise InputError(
                        f"its {part} was fitted to scans of patients whom this study tests. Fit it "
                        "to other patients, or leave those out of the cohort."
                    )
            if arm.start_from:
                _check_earlier(name, arms, study, starts)
    orders = {}
    for scanner in dict.fromkeys(scanner for scanner, *_ in budgets):
        costs = {n: _cost(arms[n], starts[n][-1]) for own, n, _ in budgets if own == scanner}
        order = longest_first(costs)
        orders[scanner or starts[order[0]][0].scanner.name or "the scanner"] = order
        arms |= {name: arms.pop(name) for name in order}
        if study.frontier and study.frontier.reuse:
            arms |= reusing(order, arms)
    stated_reference = arms[reference]
    slices = min(
        sum(int(is_usable(truth[i]).sum()) for i in _members(cohort, truth, split.train))
        for split in divided
    )
    arms[reference] = with_equal_training(reference, arms, slices)
    study = without_folders(study.model_copy(update={"arms": arms, "reference": reference}))
    return Plan(
        study,
        cohort,
        levels,
        truth,
        divided,
        grids,
        starts,
        pretrained,
        orders,
        without_folders(stated_reference),
        networks,
    )


def _source_scans(cohort: Cohort, members: list[int]) -> SourceScans:
    voxels = [cohort.voxel_mm(index) or NOMINAL_VOXEL_MM for index in members]
    tissues = [cohort.members[index].scan.tissues for index in members]
    mapped = frozenset(name for names in tissues for name in names) if all(tissues) else frozenset()
    return SourceScans(np.median(voxels, axis=0).tolist(), mapped)


def reader_shape(study: Study, arm: Arm, start: Acquisition) -> Shape:
    logits = len(study.findings) + sum(len(own.classes) or 1 for own in study.measures)
    structures = len(structures_of(study.outlines)) * arm.outlines
    return Shape(logits, structures, len(arm.contrasts), start.phases or 1)


def _with_kinds(study: Study, cohort: Cohort) -> Study:
    targets = [
        own
        for given in study.targets
        for own in (given.resolved(cohort) if given in study.asked else [given])
    ]
    if len({target.name for target in targets}) < len(targets):
        raise InputError("a label's target has the name of another. Rename that one.")
    return study.model_copy(update={"targets": tuple(targets)})


def _check_answers(study: Study, name: str, arm: Arm, shape: Shape) -> None:
    is_reference = name.casefold() == study.reference.casefold()
    if study.outlines and not arm.outlines and (is_reference or not shape.logits):
        raise InputError(
            "the reference must answer every target, and any arm one. Leave out outlines = false."
        )


def _cost(arm: Arm, start: Acquisition) -> Cost:
    if arm.learn:  # whose start need not be playable
        start = arm.learn.learner(start).settled
    return start.cost()


def _check_earlier(
    name: str, arms: dict[str, Arm], study: Study, starts: dict[str, list[Acquisition]]
) -> None:
    arm, earlier = arms[name], [own for own in arms if own != name]
    if arm.start_from not in earlier:
        hint = suggest(str(arm.start_from), earlier) if earlier else ""
        raise InputError(f"start_from: no arm '{arm.start_from}' stands above this one. {hint}")

    def shapes(own: str) -> object:
        reader = arms[own].reader
        assert reader is not None
        with seeded(0):
            state = reader.build(reader_shape(study, arms[own], starts[own][0])).state_dict()
        return {key: value.shape for key, value in state.items()}

    if shapes(name) != shapes(arm.start_from):
        raise InputError(f"start_from: '{arm.start_from}' has another kind of reader. Match them.")


def _members(cohort: Cohort, truth: list[Truth], patients: Collection[str]) -> list[int]:
    wanted = set(patients)
    return [
        index
        for index, member in enumerate(cohort.members)
        if member.patient in wanted and is_usable(truth[index]).any()
    ]


def _truth(study: Study, member: Member) -> Truth:
    columns = np.array([finding.truth(member) for finding in study.asked], np.float32)
    return columns.reshape(-1, member.scan.shape[0]).T.copy()


def _empty_slices(scan: Scan) -> NDArray[np.bool_]:
    """(slices,) which hold no signal. The central line tells, so no more of the scan is read."""
    central_line = scan.kspace[..., scan.kspace.shape[-1] // 2]
    empty = np.count_nonzero(central_line.reshape(scan.slices, -1), axis=1) == 0
    empty[empty] = [not scan.kspace[index].any() for index in np.flatnonzero(empty)]
    return empty


def _uneven(cohort: Cohort, study: Study) -> list[int]:
    """The members whose lesions are not among the study's share of the most homogeneous."""
    arm = next(iter(study.arms.values()))
    grid = Acquisition.full_scan(map(cohort.scan, range(len(cohort))))
    grid = grid.model_copy(update={"contrast": arm.contrasts[0], "frame": arm.frame})
    affected = [i for i, member in enumerate(cohort.members) if any(member.scan.lesion or [])]
    evenness = {i: own.homogeneity() for i in affected if (own := outlined(cohort, i, grid))}
    if not evenness or not study.findings:
        raise InputError("it needs a finding, and a cohort with outlines. Leave it out.")
    ranked = sorted(evenness, key=evenness.__getitem__, reverse=True)
    return ranked[round(study.homogeneous_share * len(ranked)) :]


def _pretrained(arm: Arm, shape: Shape, folder: Path) -> Pretrained | None:
    if arm.reader is None or arm.reader.weights in (None, "none"):
        return None
    layout = LAYOUTS[arm.reader.backbone] if isinstance(arm.reader, NetworkSettings) else None
    with about("reader.weights"), seeded(0):
        path = find_weights(str(arm.reader.weights), layout.imagenet if layout else None, folder)
        assert path is not None
        arm.reader.build(shape).start_from(path)
        seen = () if layout else tuple(ModelCard.read(path.parent).seen)
    with path.open("rb") as file:
        return Pretrained(path, hashlib.file_digest(file, "sha256").hexdigest(), seen)
