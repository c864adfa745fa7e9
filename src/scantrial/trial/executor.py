"""Seeing a run's steps through: what to start next, what to try again, and what to give up."""

import errno
import shutil
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from functools import cache
from pathlib import Path

from scantrial.base.files import remove_scratch
from scantrial.base.progress import Progress
from scantrial.external.program import find_programs
from scantrial.external.settings import ExternalOptions
from scantrial.models.readers.custom import CustomSettings, registered_networks
from scantrial.trial.fit import Fit
from scantrial.trial.job import Job
from scantrial.trial.plan import Plan
from scantrial.trial.resources import Resources
from scantrial.trial.runners import ProcessRunner, Runner, SerialRunner
from scantrial.trial.slurm import SlurmRunner
from scantrial.trial.status import JOBS, STAGES, Ledger, Note
from scantrial.trial.step import PREPARED_SCANS, Step

MAX_TRIES = 3  # in a row that get no further
_KILLED = (
    f"Its job was ended {MAX_TRIES} times without getting further. Give it more memory or time, or "
    f"run fewer jobs at once. Slurm's logs, if any, are in {JOBS}/slurm in the run's folder."
)


def pending_steps(fits: Sequence[Fit], folder: Path) -> dict[Step, Fit]:
    """Return the steps left to compute, in a runnable order, with the first fit to need each."""
    steps: dict[str, tuple[Step, Fit]] = {}
    for fit in fits:
        for step in fit.steps:
            steps.setdefault(step.key, (step, fit))
    return {step: fit for step, fit in steps.values() if not step.is_stored(folder / STAGES)}


def longest_chain_first(steps: Sequence[Step]) -> list[Step]:
    """Order steps by the most work that waits for each, so that no long chain ends up alone."""
    work_after: Counter[str] = Counter()
    for step in reversed(steps):
        for earlier in step.inputs:
            work_after[earlier.key] = max(
                work_after[earlier.key], work_after[step.key] + round(step.work)
            )
    return sorted(steps, key=lambda step: step.work + work_after[step.key], reverse=True)


class Executor:
    """Runs what these fits have left to do. The caller holds the run's folder."""

    def __init__(self, plan: Plan, fits: Sequence[Fit], folder: Path, resources: Resources) -> None:
        self._fits, self._folder, self._resources = fits, folder, resources
        pending = pending_steps(fits, folder)
        self._work = sum(step.work for step in pending)
        self._slots = min(resources.slots(plan, self._work), max(len(pending), 1))
        readers = (arm.reader for arm in plan.study.arms.values())
        names = {reader.network for reader in readers if isinstance(reader, CustomSettings)}
        networks = {name: build for name, build in registered_networks().items() if name in names}
        parts = (part for fit in fits for part in (fit.card.reader, fit.card.reconstruction))
        programs = find_programs(part for part in parts if isinstance(part, ExternalOptions))
        loader_workers = resources.loader_workers(plan)
        self._waiting = [
            Job(step, pending[step].title, folder, resources, networks, loader_workers, programs)
            for step in (longest_chain_first(list(pending)) if self._slots > 1 else pending)
        ]
        self._unfinished = {job.name for job in self._waiting}
        self._running: dict[Job, int] = {}  # with the time of each one's checkpoint at its start
        self._finished: dict[str, Step] = {}  # by content key
        self._content_key = cache(lambda job: job.step.content_key(job.cache))
        self._tries: Counter[Job] = Counter()
        self._work_shown: dict[Job, float] = {}
        self._failures: dict[str, str] = {}  # by arm

    def run(self, shows_progress: bool) -> dict[str, str]:
        """Do all that can be done, and return the reason for each arm that failed."""
        self._write_ledger()
        self._progress = Progress(self._work, shows_progress)
        with self._progress.showing(), closing(self._make_runner()) as runner:
            while self._start_ready_jobs(runner):
                ended = runner.wait()
                self._show_progress()
                for job in ended:
                    self._handle_end(job)
        arms = dict.fromkeys(fit.name for fit in self._fits)
        return {arm: self._failures[arm] for arm in arms if arm in self._failures}

    def clean_up(self) -> None:
        """Remove what only an unfinished run needs. A failure's logs stay."""
        remove_scratch(self._folder / STAGES)
        if any(fit.rankings for fit in self._fits):  # A search prepares each scan in many ways.
            shutil.rmtree(self._folder / STAGES / PREPARED_SCANS, ignore_errors=True)
        if not self._failures:
            shutil.rmtree(self._folder / JOBS, ignore_errors=True)

    def _write_ledger(self) -> None:
        if not (self._folder / JOBS / "slurm").exists():  # Slurm's jobs may still be writing.
            remove_scratch(self._folder / STAGES)
        work = {step.key: step.work for fit in self._fits for step in fit.steps}
        notes = {name: Note.read(self._folder, name) for name in self._unfinished}
        for name in (name for name, note in notes.items() if note.error):
            Note().write(self._folder, name)
        fits: dict[str, list[list[str]]] = {}
        for fit in self._fits:
            fits.setdefault(fit.name, []).append([step.key for step in fit.steps])
        Ledger(
            fits=fits,
            work=work,
            slurm=self._resources.slurm,
            started=time.time(),
            work_before=sum(work.values()) - self._work + sum(note.done for note in notes.values()),
        ).write(self._folder / JOBS)

    def _make_runner(self) -> Runner:
        if self._resources.slurm:
            return SlurmRunner(self._folder, self._resources)
        return ProcessRunner(self._slots) if self._slots > 1 else SerialRunner(self._show_progress)

    def _start_ready_jobs(self, runner: Runner) -> bool:
        """Fill the free slots, and return whether any job is running."""
        while len(self._running) < self._slots and (job := self._find_ready_job()):
            self._waiting.remove(job)
            if twin := self._finished.get(self._content_key(job)):
                job.step.copy_result(twin, job.cache)
                self._finish(job)
            else:
                self._running[job] = _checkpoint_time(job)
                Note().write(self._folder, job.name)
                runner.start(job)
        return bool(self._running)

    def _find_ready_job(self) -> Job | None:
        """Return the first job whose inputs are stored, and whose result no running job gives."""
        under_way = set(map(self._content_key, self._running))
        for job in self._waiting:
            has_inputs = self._unfinished.isdisjoint(step.key for step in job.step.inputs)
            if has_inputs and self._content_key(job) not in under_way:
                return job
        return None

    def _finish(self, job: Job) -> None:
        self._unfinished.remove(job.name)
        self._finished[self._content_key(job)] = job.step
        self._count_work(job, job.step.work)

    def _handle_end(self, job: Job) -> None:
        started_from, note = self._running.pop(job), Note.read(self._folder, job.name)
        if job.step.is_stored(job.cache):
            self._finish(job)
            return
        if note.cause == "disk":
            raise OSError(errno.ENOSPC, note.error)
        self._tries[job] = self._tries[job] + 1 if _checkpoint_time(job) == started_from else 0
        if note.cause == "crash" and self._tries[job] < MAX_TRIES:
            self._progress.begin(f"{job.title}: ended early, and will resume")
            self._waiting.insert(0, job)
        else:
            self._give_up(job, f"{job.title}: {note.error or _KILLED}")

    def _give_up(self, job: Job, reason: str) -> None:
        """An arm without all its fits has no result, so its other steps are not run."""
        self._progress.begin(f"Failed: {reason}")
        Note(error=reason, cause="mistake").write(self._folder, job.name)
        for fit in self._fits:
            if any(step.key == job.name for step in fit.steps):
                self._failures.setdefault(fit.name, reason)
        surviving = [fit for fit in self._fits if fit.name not in self._failures]
        needed = {step.key for fit in surviving for step in fit.steps}
        self._waiting = [other for other in self._waiting if other.name in needed]

    def _show_progress(self) -> None:
        for job in self._running:
            note = Note.read(self._folder, job.name)
            if note.doing:
                if job not in self._work_shown:
                    self._progress.begin(note.doing)
                self._count_work(job, note.done)

    def _count_work(self, job: Job, done: float) -> None:
        shown = self._work_shown.get(job, 0)
        self._work_shown[job] = max(done, shown)
        self._progress.advance(self._work_shown[job] - shown)


def _checkpoint_time(job: Job) -> int:
    try:
        return job.step.checkpoint(job.cache).stat().st_mtime_ns
    except FileNotFoundError:
        return 0
