"""Checking a study, and estimating its time, without running it."""

import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from scantrial.base.files import PathLike
from scantrial.data.cohort import Cohort
from scantrial.learning.device import best_device
from scantrial.learning.imaging import reconstructed
from scantrial.learning.supervised import train_reader
from scantrial.readers.pretrainable import Pretrainable
from scantrial.trial.fit import Fit, fits_of, pending
from scantrial.trial.plan import make_plan
from scantrial.trial.reading import Reading
from scantrial.trial.running import refuse_change
from scantrial.trial.study import Study

_READER_STAGES = ("pretrain", "train", "search", "retrain", "pool", "familiar", "score", "stress")


class DryRun(BaseModel):
    """What is left of a run, and about how long that would take on this machine."""

    device: str
    patients: int
    fits: int
    stages_left: int
    seconds: float
    seconds_by_arm: dict[str, float]


def dry_run(
    study: Study | PathLike, cohort: Cohort | PathLike, out: PathLike, *, force: bool = False
) -> DryRun:
    """Check a study against a cohort, and time a few real steps of each arm. Writes nothing."""
    plan = make_plan(study, cohort)
    if not force:
        refuse_change(plan, Path(out))
    fits = fits_of(plan, Path(out))
    todo = pending(fits)
    seconds = dict.fromkeys(plan.study.arms, 0.0)
    with tempfile.TemporaryDirectory() as scratch:

        @cache
        def trial_fit(name: str) -> Fit:
            fit = Fit(plan, name, 0, 0, Path(scratch))
            few = fit.train[:3]
            preparing = _timed(lambda: [fit.scans.scan(index) for index in few]) / len(few)
            seconds[name] += preparing * len(fit.train + fit.validation + fit.test)
            return fit

        @cache
        def rate(name: str, reads: bool) -> float:
            fit = trial_fit(name)
            return _reading_rate(fit.reading) if reads and fit.reading else _imaging_rate(fit)

        for fit, kind, stage in todo:
            needed = stage.work * rate(fit.name, kind in _READER_STAGES)
            seconds[fit.name] += needed
    return DryRun(
        device=best_device().type,
        patients=len(plan.splits[0].patients),
        fits=len(fits),
        stages_left=len(todo),
        seconds=sum(seconds.values()),
        seconds_by_arm=seconds,
    )


def _timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _reading_rate(reading: Reading, warm_up: int = 2, timed: int = 4) -> float:
    """Seconds for each unit of work."""
    chain = reading.chain
    ends: list[float] = []
    reader, examples = reading.untrained(), reading.examples(chain.train)
    if isinstance(reader, Pretrainable):  # a unit of work is that of the whole network
        reader.requires_grad_().only_heads_learn = False
    train_reader(
        reader,
        reading.examples(np.unique(examples.member)[:3].tolist()),
        reading.sampler(),
        task=reading.task,
        settings=chain.arm.training,
        seed=0,
        steps=warm_up + timed,
        after_step=lambda _: ends.append(time.perf_counter()),
    )
    return (ends[-1] - ends[-1 - timed]) / timed / (chain.arm.training.batch_size * reading.pixels)


def _imaging_rate(fit: Fit) -> float:
    settings = fit.arm.reconstruction or (fit.arm.learn.reconstruction if fit.arm.learn else None)
    network, scan = (
        fit.imaging.untrained(settings) if settings else None,
        fit.scans.scan(fit.train[0]),
    )
    middle = [scan.slices // 2] * 2
    times = [_timed(lambda: reconstructed(scan, fit.start, network, middle)) for _ in range(2)]
    return min(times) / len(middle) / fit.imaging.work(settings)
