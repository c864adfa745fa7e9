"""Lists a reader study's volumes, from a table of files or from the arms of a run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from scantrial.base.errors import InputError, prefix_errors, suggest
from scantrial.base.tables import PATIENT_COLUMNS, fold_case, read_table
from scantrial.data.cohort import Cohort
from scantrial.data.formats import read_scan
from scantrial.data.formats.options import ReadOptions
from scantrial.data.identity import was_seen
from scantrial.models.model import Model
from scantrial.rating.reader_study.slices import ArmVolume
from scantrial.recon.base import NetworkMethod
from scantrial.trial.run import Run

_COLUMNS = {
    "patient": PATIENT_COLUMNS,
    "arm": ("arm",),
    "image": ("image", "file", "path", "filename"),
}


@dataclass(frozen=True)
class VolumeSource:
    """One patient in one arm. Only those that are shown are ever loaded."""

    patient: str
    arm: str
    load: Callable[[], ArmVolume]


def list_table_sources(path: Path, options: ReadOptions) -> list[VolumeSource]:
    """Return one for each row. The table is checked now, and no scan is opened."""
    table = read_table(path, _COLUMNS)
    for column in _COLUMNS:
        table.refuse(column, table.unknown(column), f"Give each row its {column}.")
    patients, arms = table.names("patient"), table.names("arm")
    is_repeat = table.cells.assign(patient=patients, arm=arms).duplicated(["patient", "arm"])
    table.refuse("arm", is_repeat, "An earlier row has this patient in this arm. Keep one of them.")
    return [
        VolumeSource(patient, arm, partial(_read_volume, file, options))
        for patient, arm, file in zip(patients, arms, table.paths("image"), strict=True)
    ]


def _read_volume(file: Path, options: ReadOptions) -> ArmVolume:
    scan = read_scan(file, **options)
    notes = []
    if scan.kspace.shape[1:3] != (1, 1):
        notes.append("Where a file has several contrasts or frames, the first is shown.")
    return ArmVolume.on_grid_of(str(file), scan.image()[:, 0, 0], scan, notes)


def find_arms(run: Run, names: Sequence[str]) -> list[str]:
    """Return the run's arms of these names, whatever their letter case."""
    arms = {fold_case(arm): arm for arm in run.results.arms}
    for name in names:
        if fold_case(name) not in arms:
            raise InputError(f"{run.folder} has no arm '{name}'. {suggest(name, arms.values())}")
    return [arms[fold_case(name)] for name in names]


def list_run_sources(run: Run, cohort: Cohort, arms: Sequence[str]) -> list[VolumeSource]:
    """Return each patient's first scan as each of `arms`, or else every arm, would image it."""
    models = {arm: run.model(arm) for arm in find_arms(run, arms) or run.results.arms}
    return [
        VolumeSource(member.patient, arm, partial(_simulate_volume, model, cohort, index))
        for index, member in enumerate(cohort.members)
        if member.visit == 0
        for arm, model in models.items()
    ]


def _simulate_volume(model: Model, cohort: Cohort, index: int) -> ArmVolume:
    scan, arm, notes = cohort.scan(index), model.card.arm, []
    member = cohort.members[index]
    is_learned = isinstance(model.card.reconstruction, NetworkMethod)
    if is_learned and was_seen(member, model.card.seen):
        notes.append(
            f"The reconstruction of '{arm}' was fitted on patients who are shown, which flatters "
            "it. Give a cohort that the run has not seen."
        )
    name = f"{cohort.folder}, patient {member.patient}, arm {arm}"
    with prefix_errors(name):
        return ArmVolume.on_grid_of(name, model.image(scan), scan, notes)
