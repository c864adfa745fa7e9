"""A run's stages, gathered into jobs that any process can do."""

import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from scantrial.base.errors import InputError
from scantrial.base.files import is_disk_full
from scantrial.base.progress import Progress
from scantrial.learning.device import threads
from scantrial.readers.custom import CustomSettings, register_network, registered_networks
from scantrial.trial.fit import Fit, pending
from scantrial.trial.plan import Plan
from scantrial.trial.resources import Resources
from scantrial.trial.stage import Stage
from scantrial.trial.status import JOBS, STAGES, Note
from scantrial.trial.team import SHARED_KINDS, train_together

_DOING = {
    "pretrain": "pre-training",
    "train": "training",
    "search": "searching masks",
    "retrain": "retraining",
    "pool": "training on volumes",
    "familiar": "learning what is familiar",
    "stress": "testing robustness",
    "grade": "scoring quality",
    "design": "learning the sampling",
    "network": "training the reconstruction",
    "tune": "tuning the reconstruction",
    "quality": "rating images",
}
_NOTE_EVERY_S = 1.0


@dataclass(eq=False)
class Job:
    """Stages in a row of one fit. Only the first waits for other jobs, which give its `needs`."""

    arm: str
    split: int
    repeat: int
    title: str
    needs: list[str]
    stages: dict[str, str] = field(default_factory=dict)  # by kind, their names
    work: float = 0

    @property
    def name(self) -> str:
        return list(self.stages.values())[-1]


def jobs_of(fits: list[Fit]) -> list[Job]:
    """What is left to do, in an order that can be followed. A job ends where work branches."""
    todo = pending(fits)
    users = Counter(need for *_, stage in todo for need in stage.needs)
    missing = {stage.name for *_, stage in todo}
    jobs: list[Job] = []
    for fit, kind, stage in todo:
        needs = [name for name in stage.needs if name in missing]
        title, last = _title(fit), jobs[-1] if jobs else None
        if not (last and last.title == title and needs == [last.name] and users[last.name] == 1):
            jobs.append(Job(fit.name, fit.plan.splits.index(fit.split), fit.repeat, title, needs))
        jobs[-1].stages[kind] = stage.name
        jobs[-1].work += stage.work
    return jobs


def _title(fit: Fit) -> str:
    name = "last fit" if fit.split.fold is None else f"fold {fit.split.fold}"
    return f"{fit.name}, {name}" + (f", repeat {fit.repeat}" if fit.repeat else "")


class Order:
    """All that another process needs to do a run's jobs, the user's own networks included."""

    def __init__(self, plan: Plan, folder: Path, resources: Resources) -> None:
        self.plan, self.folder, self.resources = plan, folder, resources
        readers = (arm.reader for arm in plan.study.arms.values())
        used = {own.network for own in readers if isinstance(own, CustomSettings)}
        self._networks = {name: own for name, own in registered_networks().items() if name in used}

    def perform(self, job: Job, noted: Callable[[], None] | None = None) -> None:
        """Do a job in this process. How it goes, and any error, is left in its note."""
        log = Path(JOBS, f"{job.name}.log")
        try:
            with threads(self.resources.threads):
                fit = self._fit(job)
                for kind, name in job.stages.items():
                    stage = fit.stages[kind]
                    if stage.name != name:
                        raise InputError("scantrial changed while the study ran. Run it again.")
                    note = Note(
                        stage=name, doing=f"{job.title}: {_DOING.get(kind.split()[-1], 'scoring')}"
                    )
                    stage.progress = _Noting(note, self.folder, job, noted)
                    shared = self.resources.devices > 1 and kind in SHARED_KINDS
                    if shared and not stage.stored:
                        remake = partial(self._stage, job, kind)
                        train_together(stage, remake, self.resources, self.folder / log)
                    stage.result()
        except Exception as error:
            self._leave(error, job, log)

    def _leave(self, error: Exception, job: Job, log: Path) -> None:
        note = Note(error=str(error), cause="disk" if is_disk_full(error) else "mistake")
        if note.cause != "disk" and not isinstance(error, InputError):
            first = str(error).partition("\n")[0].rstrip(".")
            note = Note(error=f"{type(error).__name__}: {first}. See {log} in the run's folder.")
            with suppress(OSError):
                (self.folder / log).write_text(traceback.format_exc(), encoding="utf-8")
        with suppress(OSError):  # without a note, it counts as killed
            note.write(self.folder, job.name)

    def _fit(self, job: Job) -> Fit:
        for name, build in self._networks.items():
            register_network(name, build)
        return Fit(self.plan, job.arm, job.split, job.repeat, self.folder / STAGES)

    def _stage(self, job: Job, kind: str) -> Stage:
        return self._fit(job).stages[kind]


class _Noting(Progress):
    """Keeps a job's note up to date."""

    def __init__(self, note: Note, folder: Path, job: Job, noted: Callable[[], None] | None):
        super().__init__()
        self._note, self._folder, self._job, self._noted = note, folder, job, noted
        self.advance(0)

    def advance(self, work: float = 1) -> None:
        self._note.done += work
        if time.time() - self._note.written >= _NOTE_EVERY_S:
            self._note.write(self._folder, self._job.name)
            if self._noted:
                self._noted()
