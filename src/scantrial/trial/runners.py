"""Ways to run jobs on this machine: in turn, or in several processes."""

from collections.abc import Callable
from concurrent import futures
from functools import partial
from typing import Protocol

from scantrial.base.worker import Worker
from scantrial.trial.jobs import Job, Order


class Runner(Protocol):
    def start(self, job: Job) -> None: ...

    def ended(self) -> list[Job]:
        """Wait a little, and give the jobs that have ended since last asked, well or badly."""

    def close(self) -> None:
        """Stop every job."""


class InTurn:
    """In this process, which calls `noted` now and then."""

    def __init__(self, order: Order, noted: Callable[[], None]) -> None:
        self._perform = partial(order.perform, noted=noted)
        self._started: list[Job] = []

    def start(self, job: Job) -> None:
        self._started.append(job)

    def ended(self) -> list[Job]:
        job = self._started.pop()
        self._perform(job)
        return [job]

    def close(self) -> None:
        pass


class Processes:
    """A process for each slot, which starts when first needed and then does job after job."""

    def __init__(self, order: Order, slots: int) -> None:
        self._order, self._slots = order, slots
        self._workers: dict[int, Worker] = {}
        self._running: dict[futures.Future[None], tuple[int, Job]] = {}
        self._waiters = futures.ThreadPoolExecutor(slots)

    def start(self, job: Job) -> None:
        slot = min(set(range(self._slots)) - {slot for slot, _ in self._running.values()})
        if slot in self._workers and not self._workers[slot].alive:
            self._workers.pop(slot).close()
        if slot not in self._workers:
            self._workers[slot] = Worker(self._order.resources.variables(slot))
        self._running[self._waiters.submit(self._call, self._workers[slot], job)] = slot, job

    def _call(self, worker: Worker, job: Job) -> None:
        worker.send(partial(self._order.perform, job))
        worker.wait()

    def ended(self) -> list[Job]:
        done, _ = futures.wait(self._running, 0.5, futures.FIRST_COMPLETED)
        for future in done:
            future.result()
        return [self._running.pop(future)[1] for future in done]

    def close(self) -> None:
        for worker in self._workers.values():
            worker.kill()
        self._waiters.shutdown()
        for worker in self._workers.values():
            worker.close()
