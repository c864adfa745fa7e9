"""Where a run's jobs run. None of it is part of a study, or of a stage's name."""

import math
import os
import re
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import psutil
import torch

from scantrial.base.errors import InputError
from scantrial.device import best_device
from scantrial.trial.plan import Plan

_MAX_JOBS, _QUEUED_JOBS = 1024, 64
_LOADER_WORKERS = 2
_WORTH_PROCESSES = 5e7  # less work than this is done before new processes have earned their start
# By default glibc maps each large tensor afresh, and the page faults take a third of a simulation.
_KEEP_FREED_MEMORY = dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(2**30))
_RESERVED_SBATCH = ("job-name", "output", "error", "array", "wrap", "nodes", "ntasks", "chdir")


@dataclass(frozen=True)
class Resources:
    """How many `jobs` run at once, and the `devices` and `threads` that each has.

    The order of a sum depends on the number of threads, so that is never taken from the machine:
    it is what lets a laptop and a cluster reach the same result.
    """

    jobs: int | None = None
    threads: int = 1
    devices: int = 1
    slurm: bool = False
    sbatch: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(
        cls, jobs: int | None, threads: int, devices: int, slurm: bool | Mapping[str, object]
    ) -> Self:
        """From the options of `run`, checked."""
        for name, count in {"jobs": jobs, "threads": threads, "devices": devices}.items():
            if count is not None and not 1 <= count <= _MAX_JOBS:
                raise InputError(f"{name} is {count}. Give a number from 1 to {_MAX_JOBS}.")
        options = slurm.items() if isinstance(slurm, Mapping) else ()
        sbatch = {key.strip("- ").replace("_", "-"): str(value).strip() for key, value in options}
        for key, value in sbatch.items():
            if not re.fullmatch(r"[a-z][a-z-]+", key) or not value.isprintable():
                raise InputError(
                    f"{key!r} = {value!r} is no option of sbatch. Give its long name and one line, "
                    "as in partition=gpu."
                )
            if key in _RESERVED_SBATCH:
                raise InputError(f"scantrial sets sbatch's {key} itself. Leave it out.")
        if slurm is not False and not all(map(shutil.which, ("sbatch", "squeue", "srun"))):
            raise InputError(
                "Slurm's commands were not found. Run this on a cluster's login node, or leave "
                "out --slurm."
            )
        if slurm is False and devices > (visible := len(visible_gpus())) > 0:
            raise InputError(f"devices is {devices}, and {visible} GPUs are visible. Lower it.")
        return cls(jobs, threads, devices, slurm is not False, sbatch)

    def check(self, plan: Plan) -> None:
        """Devices take equal shares of a batch."""
        for name, arm in plan.study.arms.items():
            if arm.reader and arm.training.batch_size % self.devices:
                raise InputError(
                    f"arms.{name}: {self.devices} devices cannot share a batch_size of "
                    f"{arm.training.batch_size} equally. Change one of the two."
                )

    def slots(self, plan: Plan, work: float) -> int:
        """How many jobs to run at once: by default, what the GPUs or cores and memory allow."""
        if self.jobs or self.slurm:
            return self.jobs or _QUEUED_JOBS
        if work < _WORTH_PROCESSES:
            return 1
        units = len(visible_gpus()) or torch.get_num_threads() // self.threads
        room = psutil.virtual_memory().available // _likely_bytes(plan)
        return max(min(units, room) // self.devices, 1)

    def loader_workers(self, plan: Plan) -> int:
        """How many processes read batches ahead: enough that no device waits for the disk.

        A CPU that trains on a cohort in the page cache would gain nothing from any.
        """
        if sys.platform != "linux":  # Elsewhere a worker would run the user's script again.
            return 0
        if self.slurm or visible_gpus():
            return _LOADER_WORKERS
        cohort_bytes = sum(8 * math.prod(member.scan.shape) for member in plan.cohort.members)
        return int(cohort_bytes > psutil.virtual_memory().available / 2)

    @property
    def thread_variables(self) -> dict[str, str]:
        return {"OMP_NUM_THREADS": str(self.threads), "MKL_NUM_THREADS": str(self.threads)}

    def variables(self, slot: int = 0) -> dict[str, str]:
        """The environment of the process in this slot. With more jobs than GPUs, they share."""
        variables = self.thread_variables | _KEEP_FREED_MEMORY
        if visible := visible_gpus():
            first = slot % (len(visible) // self.devices) * self.devices
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(visible[first : first + self.devices])
        return variables


def visible_gpus() -> list[str]:
    """The visible GPUs, as CUDA_VISIBLE_DEVICES names them."""
    count = torch.cuda.device_count() if best_device().type == "cuda" else 0
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(number) for number in range(count)]


def _likely_bytes(plan: Plan) -> int:
    """A generous guess at a job's memory: PyTorch, a batch's k-space, and its activations."""
    coils = max(member.scan.shape[3] for member in plan.cohort.members)
    pixels = max(
        arm.training.batch_size * math.prod(card.protocol.matrix) * len(card.protocol.masks)
        for name, arm in plan.study.arms.items()
        for card in plan.arms[name].cards
    )
    return int(1e9 + pixels * (600 + 48 * coils))
