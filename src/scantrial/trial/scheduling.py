"""Seeing a run's jobs through: what to start next, what to try again, and what to give up."""

import errno
import shutil
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from scantrial.base.files import remove_scratch
from scantrial.base.progress import Progress
from scantrial.trial.fit import Fit
from scantrial.trial.jobs import Job, Order, jobs_of
from scantrial.trial.plan import Plan
from scantrial.trial.resources import Resources
from scantrial.trial.runners import InTurn, Processes, Runner
from scantrial.trial.status import JOBS, STAGES, Ledger, Note

TRIES = 3  # in a row that get no further
_KILLED = (
    f"Its job was ended {TRIES} times without getting further. Give it more memory or time, or run "
    f"fewer jobs at once. Slurm's logs, if any, are in {JOBS}/slurm in the run's folder."
)


def path_lengths(jobs: list[Job], costs: Mapping[Job, float]) -> dict[Job, float]:
    """For each job, its cost and that of the longest chain of jobs that waits for it."""
    after: dict[str, float] = {}
    lengths = {}
    for job in reversed(jobs):
        lengths[job] = costs[job] + after.get(job.name, 0)
        after |= {need: max(after.get(need, 0), lengths[job]) for need in job.needs}
    return lengths


class Schedule:
    """The work that these fits have left. The caller holds the run's folder."""

    def __init__(self, plan: Plan, fits: list[Fit], folder: Path, resources: Resources) -> None:
        self._plan, self._folder, self._resources = plan, folder, resources
        self._stages = {stage.name: stage for fit in fits for stage in fit.stages.values()}
        self._fits: dict[str, list[list[str]]] = {name: [] for name in plan.study.arms}
        for fit in fits:
            self._fits[fit.name].append([stage.name for stage in fit.stages.values()])
        self._jobs = jobs_of(fits)
        self._work = sum(job.work for job in self._jobs)
        self._slots = min(resources.slots(plan, self._work), max(len(self._jobs), 1))
        self._waiting = list(self._jobs)
        if self._slots > 1:  # the longest chains first, so that none is left to run alone
            lengths = path_lengths(self._jobs, {job: job.work for job in self._jobs})
            self._waiting.sort(key=lengths.__getitem__, reverse=True)
        self._running: dict[Job, object] = {}  # and how far each had come at its start
        self._finished: set[str] = set()
        self._tries: Counter[Job] = Counter()
        self._shown: dict[str, float] = {}
        self._failed: dict[str, str] = {}

    def complete(self, shown: bool) -> dict[str, str]:
        """Do all that can be done, and give the reason for each arm that failed."""
        self._open_ledger()
        self._bar = Progress(self._work, shown)
        with self._bar.showing(), closing(self._runner()) as runner:
            while True:
                self._start_ready(runner)
                if not self._running:
                    return {arm: self._failed[arm] for arm in self._fits if arm in self._failed}
                ended = runner.ended()
                self._show()
                for job in ended:
                    self._judge(job)

    def tidy(self) -> None:
        """Remove what only an unfinished run needs. A failure's logs stay."""
        remove_scratch(self._folder / STAGES)
        if not self._failed:
            shutil.rmtree(self._folder / JOBS, ignore_errors=True)

    def _open_ledger(self) -> None:
        if not (self._folder / JOBS / "slurm").exists():  # whose jobs may still be writing
            remove_scratch(self._folder / STAGES)
        work = {name: stage.work for name, stage in self._stages.items()}
        notes = {job: Note.read(self._folder, job.name) for job in self._jobs}
        for job in (job for job, note in notes.items() if note.error):
            Note().write(self._folder, job.name)
        Ledger(
            fits=self._fits,
            work=work,
            jobs={job.name: list(job.stages.values()) for job in self._jobs},
            slurm=self._resources.slurm,
            started=time.time(),
            work_before=sum(work.values()) - self._work + sum(n.done for n in notes.values()),
        ).write(self._folder / JOBS)

    def _runner(self) -> Runner:
        order = Order(self._plan, self._folder, self._resources)
        if self._resources.slurm:
            from scantrial.trial.slurm import Slurm

            return Slurm(order)
        if self._slots > 1:
            return Processes(order, self._slots)
        return InTurn(order, self._show)

    def _start_ready(self, runner: Runner) -> None:
        ready = [job for job in self._waiting if self._finished.issuperset(job.needs)]
        for job in ready[: self._slots - len(self._running)]:
            self._waiting.remove(job)
            self._running[job] = self._furthest(job)
            Note().write(self._folder, job.name)
            runner.start(job)

    def _furthest(self, job: Job) -> object:
        """Changes whenever the job stores a result or a checkpoint."""
        stages = [self._stages[name] for name in job.stages.values()]
        return [(own.stored, _modified(own.checkpoint)) for own in stages]

    def _judge(self, job: Job) -> None:
        before, note = self._running.pop(job), Note.read(self._folder, job.name)
        if all(self._stages[name].stored for name in job.stages.values()):
            self._finished.update(job.stages.values())
            for name in job.stages.values():
                self._count(name, self._stages[name].work)
            return
        if note.cause == "disk":
            raise OSError(errno.ENOSPC, note.error)
        self._tries[job] = self._tries[job] + 1 if self._furthest(job) == before else 0
        if note.cause == "crash" and self._tries[job] < TRIES:
            self._bar.begin(f"{job.title}: ended early, and will resume")
            self._waiting.insert(0, job)
        else:
            self._give_up(job, f"{job.title}: {note.error or _KILLED}")

    def _give_up(self, job: Job, reason: str) -> None:
        """An arm without all its fits has no result, so none of its other jobs is worth doing."""
        self._bar.begin(f"Failed: {reason}")
        lost = {name for name in job.stages.values() if not self._stages[name].stored}
        for other in self._jobs:
            if other is job or lost.intersection(other.needs):
                lost.update(other.stages.values() if other is not job else ())
                Note(error=reason, cause="mistake").write(self._folder, other.name)
        wanted = set()
        for arm, fits in self._fits.items():
            own = {name for fit in fits for name in fit}
            if own & lost:
                self._failed.setdefault(arm, reason)
            elif arm not in self._failed:
                wanted |= own
        for other in reversed(self._jobs):  # an arm may start from one fit of a failed arm
            if wanted.intersection(other.stages.values()):
                wanted.update(other.needs)
        self._waiting = [own for own in self._waiting if wanted.intersection(own.stages.values())]

    def _show(self) -> None:
        for job in self._running:
            note = Note.read(self._folder, job.name)
            if note.stage in (names := list(job.stages.values())):
                for name in names[: names.index(note.stage)]:
                    self._count(name, self._stages[name].work)
                if note.stage not in self._shown:
                    self._bar.begin(note.doing)
                self._count(note.stage, note.done)

    def _count(self, stage: str, done: float) -> None:
        before = self._shown.get(stage, 0)
        self._shown[stage] = max(done, before)
        self._bar.advance(self._shown[stage] - before)


def _modified(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return 0
