"""Where a reader study's volumes come from: a table of files, or the arms of a run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from scantrial.base.errors import InputError, about, suggest
from scantrial.base.tables import PATIENT, folded, read_table
from scantrial.data.cohort import Cohort
from scantrial.data.formats import read_scan
from scantrial.data.formats.options import ReadOptions
from scantrial.data.identity import was_seen
from scantrial.models.model import Model
from scantrial.rating.reader_study.slices import Volume
from scantrial.recon.base import NetworkMethod
from scantrial.trial.run import Run

_COLUMNS = {"patient": PATIENT, "arm": ("arm",), "image": ("image", "file", "path", "filename")}


@dataclass(frozen=True)
class Source:
    """One patient in one arm. Only those that are shown are ever loaded."""

    patient: str
    arm: str
    load: Callable[[], Volume]


def table_sources(path: Path, options: ReadOptions) -> list[Source]:
    """One for each row. Every mistake that needs no scan to be opened is raised here."""
    table = read_table(path, _COLUMNS)
    for column in _COLUMNS:
        table.refuse(column, table.unknown(column), f"Give each row its {column}.")
    patients, arms = table.names("patient"), table.names("arm")
    twice = table.cells.assign(patient=patients, arm=arms).duplicated(["patient", "arm"])
    table.refuse("arm", twice, "An earlier row has this patient in this arm. Keep one of them.")
    return [
        Source(patient, arm, partial(_file_volume, file, options))
        for patient, arm, file in zip(patients, arms, table.paths("image"), strict=True)
    ]


def _file_volume(file: Path, options: ReadOptions) -> Volume:
    scan = read_scan(file, **options)
    several = scan.kspace.shape[1:3] != (1, 1)
    notes = ["Where a file has several contrasts or frames, the first is shown."] if several else []
    return Volume.of(str(file), scan.image()[:, 0, 0], scan, notes)


def run_sources(run: Run, cohort: Cohort, arms: Sequence[str]) -> list[Source]:
    """Each patient's first scan, as each of `arms` (or else every arm) would have made it."""
    known = {folded(arm): arm for arm in run.results.arms}
    for arm in arms:
        if folded(arm) not in known:
            raise InputError(f"{run.folder} has no arm '{arm}'. {suggest(arm, known.values())}")
    chosen = [known[folded(arm)] for arm in arms] or known.values()
    models = {arm: run.model(arm) for arm in chosen}
    return [
        Source(member.patient, arm, partial(_model_volume, model, cohort, index))
        for index, member in enumerate(cohort.members)
        if member.visit == 0
        for arm, model in models.items()
    ]


def _model_volume(model: Model, cohort: Cohort, index: int) -> Volume:
    scan, arm, notes = cohort.scan(index), model.card.arm, []
    member = cohort.members[index]
    learned = isinstance(model.card.reconstruction, NetworkMethod)
    if learned and was_seen(member, model.card.seen):
        notes.append(
            f"The reconstruction of '{arm}' was fitted on patients who are shown, which flatters "
            "it. Give a cohort that the run has not seen."
        )
    name = f"{cohort.folder}, patient {member.patient}, arm {arm}"
    with about(name):
        return Volume.of(name, model.image(scan), scan, notes)
