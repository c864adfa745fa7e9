"""A job: one step, with all that another process needs to run it."""

import os
import socket
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from scantrial.base.errors import InputError
from scantrial.base.files import is_disk_full
from scantrial.base.processes import start_worker
from scantrial.base.version import code_fingerprint
from scantrial.device import thread_limit
from scantrial.external.program import Program, adopt_programs
from scantrial.models.readers.custom import Builder, register_network
from scantrial.training.distributed import process_group
from scantrial.training.loop import Monitor
from scantrial.trial.resources import Resources, visible_gpus
from scantrial.trial.status import JOBS, STAGES, Note
from scantrial.trial.step import Step, StepContext

_NOTE_EVERY_S = 1.0


@dataclass(frozen=True, eq=False)
class Job:
    """How it goes, and any error, is left in a note in the run's folder.

    Attributes:
        title: names the first fit that needs the step.
        networks: the user's own, which another process has not registered.
        programs: the study's external readers and reconstructions, likewise.
        loader_workers: how many processes read batches ahead of a training.
    """

    step: Step
    title: str
    folder: Path
    resources: Resources
    networks: dict[str, Builder]
    loader_workers: int = 0
    programs: dict[str, Program] = field(default_factory=dict)
    code: str = field(default_factory=code_fingerprint)

    @property
    def name(self) -> str:
        return self.step.key

    @property
    def cache(self) -> Path:
        return self.folder / STAGES

    def run(self, after_note: Callable[[], None] = lambda: None) -> None:
        """Compute and store the step in this process. It never raises an `Exception`."""
        note = Note(doing=f"{self.title}: {self.step.activity}")

        def report(fraction: float) -> None:
            note.done = fraction * self.step.work
            if time.time() - note.written >= _NOTE_EVERY_S:
                note.write(self.folder, self.name)
                after_note()

        try:
            if self.code != code_fingerprint():
                raise InputError("scantrial changed while the study ran. Run it again.")
            report(0)
            with ExitStack() as stack:
                if self.step.is_distributed and self.resources.devices > 1:
                    self._start_other_ranks(stack)
                self.step.store(self._compute(report), self.cache)
        except Exception as error:
            self._leave_error(error)

    def _compute(self, report: Callable[[float], None]) -> object:
        for name, build in self.networks.items():
            register_network(name, build)
        adopt_programs(self.programs)
        monitor = Monitor(report, self.step.checkpoint(self.cache), self.loader_workers)
        with thread_limit(self.resources.threads):
            return self.step.compute(StepContext(self.cache, monitor))

    def _start_other_ranks(self, stack: ExitStack) -> None:
        """Start a process for each further device, and join them as rank 0."""
        size, gpus = self.resources.devices, visible_gpus()
        if 0 < len(gpus) < size:
            raise InputError(f"devices is {size}, and the job has {len(gpus)} GPUs. Ask for more.")
        # The processes talk over loopback alone, which is a machine's first interface.
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, socket.if_indextoname(1))
        rendezvous = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "rendezvous"
        for rank in range(1, size):
            rank_gpu_first = {"CUDA_VISIBLE_DEVICES": ",".join(gpus[rank:] + gpus[:rank])}
            worker = start_worker(self.resources.variables() | rank_gpu_first)
            stack.callback(worker.shutdown, kill_workers=True)
            # A process that cannot even load the job fails here, and is not waited for in vain.
            worker.submit(repr, self.networks).result()
            worker.submit(self._run_rank, rank, rendezvous)
        stack.enter_context(process_group(0, size, rendezvous))

    def _run_rank(self, rank: int, rendezvous: Path) -> None:
        try:
            with process_group(rank, self.resources.devices, rendezvous):
                self._compute(lambda fraction: None)
        except Exception:
            self._write_log(f"{self.name}.{rank}.log")
            os._exit(1)  # The other ranks notice this, and stop.

    def _leave_error(self, error: Exception) -> None:
        note = Note(error=str(error), cause="disk" if is_disk_full(error) else "mistake")
        if note.cause != "disk" and not isinstance(error, InputError):
            summary = f"{type(error).__name__}: {str(error).partition(chr(10))[0].rstrip('.')}"
            note = Note(error=f"{summary}. See {JOBS}/{self.name}.log in the run's folder.")
            self._write_log(f"{self.name}.log")
        with suppress(OSError):  # Without a note, the job counts as killed.
            note.write(self.folder, self.name)

    def _write_log(self, name: str) -> None:
        with suppress(OSError):
            (self.folder / JOBS / name).write_text(traceback.format_exc(), encoding="utf-8")
