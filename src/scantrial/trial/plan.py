"""A study checked against a cohort, with every default worked out. Nothing here trains."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from scantrial.acquisition.protocol import Acquisition
from scantrial.base.errors import InputError, about, raise_problems
from scantrial.base.files import PathLike, digest
from scantrial.base.settings import Settings
from scantrial.data.cohort import Cohort
from scantrial.data.targets import Level
from scantrial.learning.device import seeded
from scantrial.learning.examples import Truth
from scantrial.networks.pretrained import find_weights, load_weights
from scantrial.networks.resnet import LAYOUTS
from scantrial.readers import ReaderSettings
from scantrial.trial import splits
from scantrial.trial.splits import Split
from scantrial.trial.study import Arm, Study

_READER: TypeAdapter[ReaderSettings] = TypeAdapter(ReaderSettings)


@dataclass(frozen=True)
class Pretrained:
    """A file of starting weights, and a name for its content."""

    path: Path
    fingerprint: str


@dataclass(frozen=True)
class Plan:
    """What a run will do. In `study`, every arm is spelled out in full."""

    study: Study
    cohort: Cohort
    levels: list[Level]  # by target
    truth: list[Truth]  # by member
    splits: list[Split]
    grids: list[Acquisition]  # by split: the full scan, as its non-test patients have it
    pretrained: dict[str, Pretrained | None]  # by arm

    def members(self, patients: Collection[str]) -> list[int]:
        """The labelled scans of these patients."""
        return _members(self.cohort, self.truth, patients)

    def fingerprint(self, members: Collection[int]) -> str:
        """Changes if any of these scans or their labels does."""
        scans = self.cohort.members
        return digest([(scans[i].scan.fingerprint, self.truth[i].tolist()) for i in members])


def make_plan(study: Study | PathLike, cohort: Cohort | PathLike) -> Plan:
    """Raise any mistake that can be found before training."""
    source, folder = "The study", Path()
    if not isinstance(study, Study):
        source, folder, study = str(study), Path(study).parent, Study.read(study)
    cohort = cohort if isinstance(cohort, Cohort) else Cohort(cohort)
    remedy = "Two patients cannot share one. Correct that, and import again with --force."
    raise_problems(cohort.folder, [f"{conflict} {remedy}" for conflict in cohort.conflicts])
    with about(f"{source}: targets"):
        levels = [finding.level_in(cohort) for finding in study.targets]
    truth = [np.stack([f.truth(member) for f in study.targets], 1) for member in cohort.members]
    counts = splits.count_classes(cohort, truth)
    with about(f"{source}: {'split' if study.split else 'folds'}"):
        share, seed = study.validation_share, study.seed
        if study.split:
            divided = [splits.given_split(cohort, study.split, counts, share, seed)]
        else:
            divided = splits.cross_validation(counts, study.folds, share, seed)
        splits.check_classes(divided, counts, [finding.name for finding in study.targets])
    with about(cohort.folder):
        grids = [
            Acquisition.full_scan(
                map(cohort.scan, _members(cohort, truth, split.train + split.validation)),
                study.matrix,
            )
            for split in divided
        ]
    used = _members(cohort, truth, divided[0].patients)

    arms, pretrained = {}, {}
    for name, given in study.arms.items():
        with about(f"{source}: arms.{name}"):
            arms[name] = arm = _spelled_out(given, study, grids, "patient" in levels)
            _check_scans(arm, cohort, used, grids)
            pretrained[name] = _pretrained(arm, folder)
    reference = next(name for name in arms if name.casefold() == study.reference.casefold())
    study = study.model_copy(update={"arms": arms, "reference": reference})
    return Plan(study, cohort, levels, truth, divided, grids, pretrained)


def _members(cohort: Cohort, truth: list[Truth], patients: Collection[str]) -> list[int]:
    wanted = set(patients)
    return [
        index
        for index, member in enumerate(cohort.members)
        if member.patient in wanted and np.isfinite(truth[index]).any()
    ]


def _given(settings: Settings | None) -> dict[str, object]:
    return settings.model_dump(exclude_unset=True, exclude_none=True) if settings else {}


def _spelled_out(arm: Arm, study: Study, grids: list[Acquisition], by_patient: bool) -> Arm:
    rate = max(
        len(arm.sampling.draw(grid.available_lines, np.random.default_rng(0)))
        / len(grid.available_lines)
        for grid in grids
    )
    reader = _READER.validate_python({"kind": "image"} | _given(study.reader) | _given(arm.reader))
    defaults = {
        "weights": "imagenet" if LAYOUTS[reader.backbone].imagenet else "none",
        # So few lines hold no detail that halving would lose. A full scan is read as it is.
        "downsample": 2 if rate <= 0.25 and min(grids[0].matrix) >= 192 else 1,
    }
    # A patient-level target may be a side of the body, which mirroring would scramble.
    training = {"flip": not by_patient} | _given(study.training) | _given(arm.training)
    return arm.model_copy(
        update={
            "reader": reader.model_copy(update=defaults | _given(reader)),
            "training": study.training.model_copy(update=training),
        }
    )


def _check_scans(arm: Arm, cohort: Cohort, used: list[int], grids: list[Acquisition]) -> None:
    assert arm.reader is not None
    arm.reader.check_matrix(min(min(grid.matrix) for grid in grids))
    acquisitions = {arm.on(grid) for grid in grids}
    for index in used:
        scan = cohort.scan(index)
        with about(f"the scan from {cohort.members[index].source}"):
            if isinstance(arm.contrast, str) and not scan.contrasts:
                raise InputError(f"it has no contrast named '{arm.contrast}'. Give an index.")
            for acquisition in acquisitions:
                arm.reader.check_coils(acquisition.check(scan))


def _pretrained(arm: Arm, folder: Path) -> Pretrained | None:
    assert arm.reader is not None and arm.reader.weights is not None
    with about("reader.weights"):
        path = find_weights(arm.reader.weights, LAYOUTS[arm.reader.backbone], folder)
        if path is None:
            return None
        with seeded(0):
            load_weights(arm.reader.build(1).backbone, path)
    with path.open("rb") as file:
        return Pretrained(path, hashlib.file_digest(file, "sha256").hexdigest())
