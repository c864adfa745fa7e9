"""An arm's real stages on a few patients, for a few steps, to learn what the whole would take."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import torch

from scantrial.acquisition.sampling import Searched
from scantrial.base.progress import Progress
from scantrial.learning.device import best_device
from scantrial.learning.loop import stopping_early
from scantrial.trial.fit import Fit
from scantrial.trial.plan import Plan
from scantrial.trial.stage import Stage

_WARM_UP, _LEAST_STEPS, _MOST_STEPS, _ENOUGH_S = 2, 6, 40, 1.5
_PATIENTS, _CANDIDATES = 2, 16


@dataclass(frozen=True)
class Pace:
    """A stage takes `fixed_s`, and more for each unit of its work and for each training slice.

    `slice_work` is the part of its work, for each training slice, that `slice_s` accounts for.
    """

    fixed_s: float
    work_s: float
    stored_bytes: int
    slice_s: float = 0
    slice_work: float = 0

    def seconds(self, work: float, slices: int) -> float:
        stepped = max(work - self.slice_work * slices, 0)
        return self.fixed_s + self.work_s * stepped + self.slice_s * slices


@dataclass(frozen=True)
class Rehearsed:
    """An arm's pace by kind of stage. For each slice, preparing it (once for the run) takes time
    and disk, and opening it (once for each job) takes time."""

    paces: dict[str, Pace]
    preparing_s: float
    prepared_bytes: float
    opening_s: float


class Rehearsal:
    """Works in `scratch`. Arms that share a stage share its timing."""

    def __init__(self, plan: Plan, scratch: Path) -> None:
        self._plan, self._scratch = _miniature(plan), scratch
        self._arms: dict[str, Rehearsed] = {}
        self._paces: dict[str, Pace] = {}
        self._prepared: dict[Path | None, tuple[float, float]] = {None: (0, 0)}

    def of(self, arm: str) -> Rehearsed:
        if arm not in self._arms:
            if earlier := self._plan.study.arms[arm].start_from:
                self.of(earlier)
            first, fit = (Fit(self._plan, arm, 0, 0, self._scratch) for _ in range(2))
            members = fit.train + fit.validation + fit.test
            whole, opening = _opening_s(first, members), _opening_s(fit, members)
            if (folder := fit.scans.folder_of(members[0])) not in self._prepared and folder:
                size = sum(file.stat().st_size for file in folder.iterdir())
                self._prepared[folder] = max(whole - opening, 0), size / fit.slices(members[:1])
            for stage in fit.stages.values():
                if stage.name not in self._paces:
                    self._paces[stage.name] = _pace(fit, stage)
            paces = {kind: self._paces[stage.name] for kind, stage in fit.stages.items()}
            self._arms[arm] = Rehearsed(paces, *self._prepared[folder], opening)
        return self._arms[arm]


def _miniature(plan: Plan) -> Plan:
    """The first split, with the few best-labelled patients that give every arm enough steps."""
    split, arms = plan.splits[0], {}
    slices = dict.fromkeys(split.patients, 0)
    known = dict.fromkeys(split.patients, 0.0)
    for index in plan.members(split.patients):
        patient, truth = plan.cohort.members[index].patient, plan.truth[index]
        slices[patient] += len(truth)
        known[patient] = max(known[patient], np.isfinite(truth).any(axis=0).sum())
    for name, arm in plan.study.arms.items():
        if isinstance(arm.sampling, Searched) and arm.sampling.candidates > _CANDIDATES:
            fewer = arm.sampling.model_copy(update={"candidates": _CANDIDATES})
            arm = arm.model_copy(update={"sampling": fewer})
        arms[name] = arm
    needed = max(
        arm.training.batch_size * math.ceil(2 * _LEAST_STEPS / arm.training.epochs)
        for arm in arms.values()
    )
    train, validation, test = (
        tuple(sorted(own, key=known.__getitem__, reverse=True))
        for own in (split.train, split.validation, split.test)
    )
    count = 1 + sum(total < needed for total in accumulate(slices[own] for own in train))
    few = replace(
        split,
        train=train[: max(count, _PATIENTS)],
        validation=validation[:_PATIENTS],
        test=test[:_PATIENTS],
    )
    return replace(plan, study=plan.study.model_copy(update={"arms": arms}), splits=[few])


class _Recording(Progress):
    def __init__(self) -> None:
        super().__init__()
        self.times: list[float] = []
        self.works: list[float] = []

    def advance(self, work: float = 1) -> None:
        if best_device().type == "cuda":
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())
        self.works.append(work)

    def has_enough(self) -> bool:
        """Of a training, which says that it has done nothing just before its first step."""
        steps = self.times[self.works.index(0) + 1 :] if 0 in self.works else []
        long = len(steps) >= _LEAST_STEPS and steps[-1] - steps[_WARM_UP - 1] > _ENOUGH_S
        return long or len(steps) >= _MOST_STEPS


def _pace(fit: Fit, stage: Stage) -> Pace:
    stage.progress = record = _Recording()
    start = time.perf_counter()
    with stopping_early(record.has_enough):
        stage.result()
    total, size = time.perf_counter() - start, stage.path.stat().st_size
    times, works = record.times, record.works
    if 0 not in works[:-1]:  # no training. The time to its first report includes setting up
        rate = (times[-1] - times[0]) / sum(works[1:]) if sum(works[1:]) else total / stage.work
        return Pace(max(total - rate * stage.work, 0), rate, size)
    begun = works.index(0)
    steps = [later - earlier for earlier, later in pairwise(times[begun:])]
    rate = _typical(steps[_WARM_UP:] or steps) / works[-1]
    before, after = times[begun] - start, start + total - times[-1]
    if begun or (fit.reading and getattr(fit.reading.settings, "frozen", False)):
        slices = fit.slices(fit.train)  # each was reconstructed, or encoded, beforehand
        return Pace(after, rate, size, before / slices, sum(works[:begun]) / slices)
    return Pace(before + after, rate, size)


def _typical(seconds: Sequence[float]) -> float:
    """The mean, since steps differ in kind, but without the slowest, which may be a hiccup."""
    return statistics.fmean(sorted(seconds)[: max(len(seconds) - 1, 1)])


def _opening_s(fit: Fit, members: list[int]) -> float:
    """For each slice."""
    start = time.perf_counter()
    for index in members:
        fit.scans.scan(index)
    return (time.perf_counter() - start) / fit.slices(members)
