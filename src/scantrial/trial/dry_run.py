"""Checking a study, and estimating its time, memory and disk, without running it."""

import heapq
import math
import shutil
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from importlib import import_module
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from pydantic import BaseModel

from scantrial.base.files import PathLike
from scantrial.data.cohort import Cohort
from scantrial.device import best_device, thread_limit
from scantrial.models.model import Model
from scantrial.protocol.protocol import Protocol
from scantrial.training.loop import Monitor
from scantrial.trial.executor import longest_chain_first, pending_steps
from scantrial.trial.fit import Fit, plan_fit, plan_fits
from scantrial.trial.inserted_lesions import cohort_to_read
from scantrial.trial.plan import Plan, make_plan
from scantrial.trial.resources import Resources
from scantrial.trial.run import keep_reader_family, refuse_change
from scantrial.trial.run_folder import check_free
from scantrial.trial.search.listing import CandidateList, list_candidates
from scantrial.trial.search.ranking import Ranking, Scored
from scantrial.trial.search.settings import SearchSpace
from scantrial.trial.status import STAGES
from scantrial.trial.step import Step, StepContext
from scantrial.trial.steps import search
from scantrial.trial.steps.shared_reader import train_shared_reader
from scantrial.trial.study import Study

_MIN_REPORTS, _MAX_REPORTS, _TIMING_S = 6, 40, 1.5  # for which a step is timed
_MIN_PATIENTS = 3  # of each role in the miniature
_REPORT_S, _REPORT_S_PER_RESULT = 1.5, 0.3
_CHECKPOINT_COPIES = 3  # of the weights, with the optimiser's two moments


class DryRun(BaseModel):
    """What is left of a run, and about what that would take on this machine.

    Attributes:
        seconds: by the clock, with this many `jobs` at once.
        seconds_by_arm: of each arm's steps in turn.
        memory_gb: of all the jobs together.
        disk_gb: the most that the run's folder grows by.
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


class _Timing(NamedTuple):
    """A step takes `setup_s`, and then `seconds_per_work` for each unit of its work."""

    setup_s: float
    seconds_per_work: float
    memory_bytes: int


class _ArmTiming(NamedTuple):
    """Each of a fit's steps in order, and the cost of preparing one slice for the whole run."""

    steps: list[_Timing]
    preparation_s: float
    prepared_bytes: float
    weight_bytes: int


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
    """Check a study against a cohort, time the start of each step of each arm, and multiply.

    The arguments are those of `run`. Nothing is written to `out`, and nothing is sent to a cluster.
    """
    resources = Resources.of(jobs, threads, devices, slurm)
    with tempfile.TemporaryDirectory() as scratch:
        plan = make_plan(study, cohort_to_read(study, cohort, Path(scratch), force, progress=False))
        return _estimate(plan, Path(out), resources, force)


def _estimate(plan: Plan, folder: Path, resources: Resources, force: bool) -> DryRun:
    threads, devices = resources.threads, resources.devices
    resources.check(plan)
    check_free(folder, plan.study.arms)
    plan = plan if force else keep_reader_family(plan, folder)
    fits = plan_fits(plan)
    if not force:
        refuse_change(plan, fits, folder)
    pending, idle_bytes = pending_steps(fits, folder), psutil.Process().memory_info().rss
    slots = min(resources.slots(plan, sum(step.work for step in pending)), max(len(pending), 1))
    start = time.perf_counter()
    import_module("torch._dynamo")  # A process's first optimiser imports this.
    start_up_s = (time.perf_counter() - start) * (1 if slots == 1 else 2)
    with tempfile.TemporaryDirectory() as scratch, thread_limit(threads):
        arms = dict.fromkeys(fit.name for fit in pending.values())
        timings = {arm: _time_arm(plan, arm, Path(scratch)) for arm in arms}

    seconds, disk_bytes = {}, 0.0
    for step, fit in pending.items():
        timing = timings[fit.name].steps[[other.key for other in fit.steps].index(step.key)]
        sharing = devices if step.is_distributed else 1
        seconds[step] = timing.setup_s + timing.seconds_per_work * step.work / sharing
        disk_bytes += timings[fit.name].weight_bytes
    for arm, slices in _slices_to_prepare(plan, list(pending.values()), folder).items():
        first_steps = [step for step, fit in pending.items() if fit.name == arm][:slots]
        for step in first_steps:  # Whichever step meets a scan first prepares it.
            seconds[step] += slices * timings[arm].preparation_s / len(first_steps)
        disk_bytes += slices * timings[arm].prepared_bytes
    largest_weights = max((timing.weight_bytes for timing in timings.values()), default=0)
    job_bytes = max((s.memory_bytes for t in timings.values() for s in t.steps), default=idle_bytes)
    report_s = _REPORT_S + _REPORT_S_PER_RESULT * len(plan.study.arms) * len(plan.study.targets)
    existing = next(
        path for path in (folder.absolute(), *folder.absolute().parents) if path.exists()
    )
    on_gpu = best_device().type == "cuda"
    return DryRun(
        device=best_device().type,
        patients=len(plan.splits[0].patients),
        fits=len(fits),
        stages_left=len(pending),
        jobs=slots,
        seconds=start_up_s + _makespan(seconds, slots) + report_s,
        seconds_by_arm={
            arm: sum(seconds[step] for step, fit in pending.items() if fit.name == arm)
            for arm in plan.study.arms
        },
        memory_gb=(job_bytes * slots * devices + (idle_bytes if slots > 1 else 0)) / 1e9,
        job_memory_gb=job_bytes * devices / 1e9,
        job_gpu_memory_gb=torch.cuda.max_memory_reserved() / 1e9 if on_gpu else None,
        disk_gb=(disk_bytes + _CHECKPOINT_COPIES * slots * largest_weights) / 1e9,
        free_disk_gb=shutil.disk_usage(existing).free / 1e9,
    )


def _time_arm(plan: Plan, arm: str, scratch: Path) -> _ArmTiming:
    miniature = _miniature(plan, arm)
    fit = plan_fit(miniature, arm)
    subset = miniature.subset(fit.split.patients, arm)
    cache = Path(tempfile.mkdtemp(dir=scratch))
    scans, start = StepContext(cache).scans(subset, fit.card.protocol), time.perf_counter()
    for member in subset.members:
        scans[member]
    preparation_s = time.perf_counter() - start
    prepared_bytes = sum(file.stat().st_size for file in cache.rglob("*.npy"))
    return _ArmTiming(
        [_time_step(step, fit, cache) for step in fit.steps],
        preparation_s / subset.slices,
        prepared_bytes / subset.slices,
        sum(tensor.nbytes for tensor in Model(fit.card).weights.values()),
    )


def _miniature(plan: Plan, arm: str) -> Plan:
    """Return the plan of the first split alone, with just enough patients to time an arm."""
    split, settings = plan.splits[0], plan.study.arms[arm]

    def with_most_labels(patients: tuple[str, ...], slices_needed: int = 0) -> tuple[str, ...]:
        slices = {name: plan.subset((name,), arm).labelled_slices for name in patients}
        ranked = sorted(patients, key=slices.__getitem__, reverse=True)
        count = 1 + sum(
            total < slices_needed for total in accumulate(map(slices.__getitem__, ranked))
        )
        return tuple(ranked[: max(count, _MIN_PATIENTS)])

    training = settings.training
    train = with_most_labels(
        split.train, training.batch_size * math.ceil(2 * _MIN_REPORTS / training.epochs)
    )
    validation, test = with_most_labels(split.validation), with_most_labels(split.test)
    return replace(plan, splits=[replace(split, train=train, validation=validation, test=test)])


class _TimedEnough(Exception):
    pass


def _time_step(step: Step, fit: Fit, cache: Path) -> _Timing:
    """Run the start of a step. An untrained model stands in for the results of its inputs."""
    times, fractions, memory = [time.perf_counter()], [0.0], [psutil.Process().memory_info().rss]

    def report(fraction: float) -> None:
        if best_device().type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter())
        fractions.append(fraction)
        memory.append(psutil.Process().memory_info().rss)
        has_run_long = len(times) > _MIN_REPORTS and times[-1] - times[2] > _TIMING_S
        if has_run_long or len(times) > _MAX_REPORTS or fraction >= 1:
            raise _TimedEnough

    arguments = step.resolve_arguments(lambda earlier: _stand_in(earlier, step, fit))
    times[0] = time.perf_counter()
    with suppress(_TimedEnough):
        step.function(StepContext(cache, Monitor(report)), **arguments)
        report(1)
    warm = min(2, len(times) - 2)  # The first reports include work that is done only once.
    seconds_per_whole = (times[-1] - times[warm]) / max(fractions[-1] - fractions[warm], 1e-9)
    setup_s = max(times[warm] - times[0] - seconds_per_whole * fractions[warm], 0)
    return _Timing(setup_s, seconds_per_whole / max(step.work, 1), max(memory))


def _stand_in(earlier: Step, step: Step, fit: Fit) -> object:
    """Return something like the result of one of a step's inputs, at little cost."""
    if earlier.function is search.list_candidates:  # How many there are decides the ranking's time.
        return _list_candidates(**earlier.arguments)
    if earlier.function is search.rank_candidates:
        listed = _list_candidates(**earlier.arguments["listed"].arguments)
        best = [Scored(candidate=one, loss=0, auc=None) for one in listed.candidates[:1]]
        return Ranking(baseline=listed.baseline, best=best)
    if fit.rankings and step.function is not train_shared_reader:  # A middling one stands in.
        lists = [_list_candidates(**one.arguments["listed"].arguments) for one in fit.rankings]
        for listed in (listed for listed in lists if listed.candidates):
            imaging = listed.candidates[len(listed.candidates) // 2].imaging(listed.baseline)
            return Model(fit.card).with_imaging(Model(imaging))
    # A shared reader also rests on other arms' reconstructions, which have their own cards.
    return Model(earlier.arguments["card"] if step.function is train_shared_reader else fit.card)


@lru_cache(maxsize=64)
def _list_candidates(baseline: Protocol, space: SearchSpace) -> CandidateList:
    return list_candidates(baseline, space, lambda fraction: None)


def _slices_to_prepare(plan: Plan, fits: list[Fit], folder: Path) -> dict[str, int]:
    """Return, by arm, the slices that it would be the first to prepare."""
    slices: dict[str, int] = {}
    counted: set[Path | None] = set()
    for fit in {fit.name: fit for fit in fits}.values():
        subset = plan.subset(fit.split.patients, fit.name)
        scans = StepContext(folder / STAGES).scans(subset, fit.card.protocol)
        for member, labels in subset.labels.items():
            stored = scans.folder_of(member)
            if stored is None or not (stored in counted or stored.exists()):
                slices[fit.name] = slices.get(fit.name, 0) + len(labels)
            counted.add(stored)
    return slices


def _makespan(seconds: Mapping[Step, float], slots: int) -> float:
    """Return when the last step would end, if they were started as a run starts them."""
    waiting, unfinished = longest_chain_first(list(seconds)), {step.key for step in seconds}
    running: list[tuple[float, str]] = []
    now = 0.0
    while unfinished:
        ready = [step for step in waiting if unfinished.isdisjoint(s.key for s in step.inputs)]
        for step in ready[: slots - len(running)]:
            waiting.remove(step)
            heapq.heappush(running, (now + seconds[step], step.key))
        now, key = heapq.heappop(running)
        unfinished.remove(key)
    return now
