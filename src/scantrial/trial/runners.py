"""Ways to run jobs on this machine: in turn, or in several processes."""

import typing
from collections.abc import Callable
from concurrent import futures

import loky

from scantrial.base.processes import start_worker
from scantrial.trial.job import Job

_POLL_S = 0.5


class Runner(typing.Protocol):
    def start(self, job: Job) -> None: ...

    def wait(self) -> list[Job]:
        """Wait a little, and return the jobs that have ended since the last call, well or badly."""

    def close(self) -> None:
        """Stop every job."""


class SerialRunner:
    """Runs each job in this process, and calls `after_note` whenever the job has reported."""

    def __init__(self, after_note: Callable[[], None]) -> None:
        self._after_note = after_note
        self._started: list[Job] = []

    def start(self, job: Job) -> None:
        self._started.append(job)

    def wait(self) -> list[Job]:
        job = self._started.pop()
        job.run(self._after_note)
        return [job]

    def close(self) -> None:
        pass


class ProcessRunner:
    """Has a worker for each slot, which starts when first needed and then runs job after job."""

    def __init__(self, slots: int) -> None:
        self._free_slots = list(range(slots))
        self._workers: dict[int, loky.ProcessPoolExecutor] = {}
        self._running: dict[futures.Future[None], tuple[int, Job]] = {}

    def start(self, job: Job) -> None:
        slot = self._free_slots.pop(0)
        if slot not in self._workers:
            self._workers[slot] = start_worker(job.resources.variables(slot))
        try:
            self._running[self._workers[slot].submit(job.run)] = slot, job
        except futures.BrokenExecutor:  # The slot's worker has been killed.
            self._workers[slot] = start_worker(job.resources.variables(slot))
            self._running[self._workers[slot].submit(job.run)] = slot, job

    def wait(self) -> list[Job]:
        ended = []
        for future in futures.wait(self._running, _POLL_S, futures.FIRST_COMPLETED).done:
            slot, job = self._running.pop(future)
            if not isinstance(future.exception(), futures.BrokenExecutor):
                future.result()  # This raises if the job could not be sent to the worker.
            self._free_slots.insert(0, slot)
            ended.append(job)
        return ended

    def close(self) -> None:
        for worker in self._workers.values():
            worker.shutdown(kill_workers=True)
