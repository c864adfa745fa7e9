"""Checking a study, and estimating its time, memory and disk, without running it."""

import heapq
import math
import shutil
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import psutil
import torch
from pydantic import BaseModel

from scantrial.base.files import PathLike
from scantrial.data.cohort import Cohort
from scantrial.learning import device
from scantrial.trial.fit import Fit, fits_of, pending
from scantrial.trial.jobs import Job, jobs_of
from scantrial.trial.plan import Plan, make_plan
from scantrial.trial.rehearsal import Rehearsal
from scantrial.trial.resources import Resources
from scantrial.trial.running import refuse_change
from scantrial.trial.scheduling import path_lengths
from scantrial.trial.study import Study
from scantrial.trial.team import SHARED_KINDS

_REPORT_S, _REPORT_ARM_S, _REPORT_BYTES, _ROW_BYTES = 1.5, 0.3, 5e5, 100
_CHECKPOINT = 3  # times the weights, with the optimiser's two moments


class DryRun(BaseModel):
    """What is left of a run, and about what that would take on this machine.

    `seconds` is with so many `jobs` at once, and `seconds_by_arm` of the arms' jobs in turn.
    `memory_gb` is that of all jobs together, and `disk_gb` the most that the run's folder grows by.
    """

    device: str
    patients: int
    fits: int
    stages_left: int
    jobs: int
    seconds: float
    seconds_by_arm: dict[str, float]
    memory_gb: float
    job_memory_gb: float
    job_gpu_memory_gb: float | None
    disk_gb: float
    free_disk_gb: float


def dry_run(
    study: Study | PathLike,
    cohort: Cohort | PathLike,
    out: PathLike,
    *,
    force: bool = False,
    jobs: int | None = None,
    threads: int = 1,
    devices: int = 1,
    slurm: bool | Mapping[str, object] = False,
) -> DryRun:
    """Check a study against a cohort, and time a few real steps of each stage of each arm.

    The options are those of `run`. Nothing is written to `out`, and nothing is sent to a cluster.
    """
    resources = Resources.of(jobs, threads, devices, slurm)
    plan, folder = make_plan(study, cohort), Path(out)
    resources.check(plan)
    fits = fits_of(plan, folder)
    if not force:
        refuse_change(plan, fits, folder)
    todo, own_bytes = jobs_of(fits), psutil.Process().memory_info().rss
    slots = min(resources.slots(plan, sum(job.work for job in todo)), max(len(todo), 1))
    start = time.perf_counter()
    import_module("torch._dynamo")  # as a process's first optimiser does
    starting = (time.perf_counter() - start) * (1 if slots == 1 else 2)
    with tempfile.TemporaryDirectory() as scratch, device.threads(threads), _peak() as peak:
        rehearsal = Rehearsal(plan, Path(scratch))
        seconds, disk = _costs(plan, fits, todo, rehearsal, resources.devices, slots)
    reporting = _REPORT_S + _REPORT_ARM_S * len(plan.study.arms) * len(plan.study.targets)
    on_gpu = device.best_device().type == "cuda"
    existing = next(own for own in (folder.absolute(), *folder.absolute().parents) if own.exists())
    return DryRun(
        device=device.best_device().type,
        patients=len(plan.splits[0].patients),
        fits=len(fits),
        stages_left=len(pending(fits)),
        jobs=slots,
        seconds=starting + _makespan(todo, seconds, slots) + reporting,
        seconds_by_arm={
            name: sum(seconds[job] for job in todo if job.arm == name) for name in plan.study.arms
        },
        memory_gb=(peak[0] * slots * devices + own_bytes * (slots > 1)) / 1e9,
        job_memory_gb=peak[0] * devices / 1e9,
        job_gpu_memory_gb=torch.cuda.max_memory_reserved() / 1e9 if on_gpu else None,
        disk_gb=disk / 1e9,
        free_disk_gb=shutil.disk_usage(existing).free / 1e9,
    )


def _costs(
    plan: Plan, fits: list[Fit], jobs: list[Job], rehearsal: Rehearsal, devices: int, slots: int
) -> tuple[dict[Job, float], float]:
    """Each job's seconds, and the bytes of disk that they all need."""
    owners = {stage.name: (fit, stage) for fit, _, stage in pending(fits)}
    seconds, passing = {}, []
    prepared: set[Path] = set()
    preparing: Counter[str] = Counter()
    kept = _REPORT_BYTES
    for job in jobs:
        fit, found = owners[job.name][0], rehearsal.of(job.arm)
        members, slices = fit.train + fit.validation + fit.test, fit.slices(fit.train)
        seconds[job] = found.opening_s * fit.slices(members)
        for index in members:
            if (own := fit.scans.folder_of(index)) and own not in prepared and not own.exists():
                prepared.add(own)
                preparing[job.arm] += fit.slices([index])
        for kind, name in job.stages.items():
            pace = found.paces[kind]
            sharing = devices if kind in SHARED_KINDS else 1
            seconds[job] += pace.seconds(owners[name][1].work, slices) / sharing
            kept += pace.stored_bytes
            images = 8 * math.prod(fit.grid.matrix) * (fit.grid.phases or 1) * bool(pace.slice_work)
            passing.append(_CHECKPOINT * pace.stored_bytes + images * slices)
    models = 0
    for fit in (fit for fit in fits if any(own.name in owners for own in fit.stages.values())):
        paces = rehearsal.of(fit.name).paces
        kinds = {"train", "network" if "network" in paces else "design"} & paces.keys()
        models += sum(paces[kind].stored_bytes for kind in kinds)
        models += _ROW_BYTES * fit.slices(fit.test) * len(plan.study.targets)
    for arm, count in preparing.items():  # whichever of its jobs meets a scan first prepares it
        own_jobs = [job for job in jobs if job.arm == arm]
        for job in own_jobs:
            seconds[job] += count * rehearsal.of(arm).preparing_s / len(own_jobs)
        kept += count * rehearsal.of(arm).prepared_bytes
    return seconds, kept + max(models, sum(heapq.nlargest(slots, passing)))


def _makespan(jobs: list[Job], seconds: Mapping[Job, float], slots: int) -> float:
    """When the last job would end, if they were started as a run starts them."""
    lengths = path_lengths(jobs, {job: job.work for job in jobs})
    waiting, now = sorted(jobs, key=lengths.__getitem__, reverse=True), 0.0
    running: list[tuple[float, str]] = []
    finished: set[str] = set()
    while waiting or running:
        ready = [job for job in waiting if finished.issuperset(job.needs)]
        for job in ready[: slots - len(running)]:
            waiting.remove(job)
            heapq.heappush(running, (now + seconds[job], job.name))
        now, name = heapq.heappop(running)
        finished.add(name)
    return now


@contextmanager
def _peak() -> Iterator[list[int]]:
    """A list whose one item is the most bytes that this process has held within the block."""
    process, over = psutil.Process(), threading.Event()
    peak = [process.memory_info().rss]

    def watch() -> None:
        while not over.wait(0.01):
            peak[0] = max(peak[0], process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peak
    finally:
        over.set()
