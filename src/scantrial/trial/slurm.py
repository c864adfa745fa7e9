"""Running jobs on a Slurm cluster, through submitit."""

import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

from scantrial.base.errors import InputError
from scantrial.base.extras import import_extra
from scantrial.base.files import digest
from scantrial.trial.job import Job
from scantrial.trial.resources import Resources
from scantrial.trial.status import JOBS

_SLOWEST_POLL_S = 30.0


class SlurmRunner:
    """A job's name in the queue says which run and which step it is. So a command that was killed
    leaves its jobs running, and the next one takes them over.

    The queue is asked with squeue, since submitit's sacct needs accounting, which not all keep.
    """

    def __init__(self, folder: Path, resources: Resources) -> None:
        submitit = import_extra("submitit", "slurm")
        self._refusal = submitit.core.utils.FailedJobError
        self._prefix = f"scantrial-{digest(str(folder.resolve()))[:8]}-"
        if "%" in str(logs := (folder / JOBS / "slurm").absolute()):
            raise InputError(f"Slurm cannot write to {folder}. Choose a path without a %.")
        _make_private(logs)
        variables = resources.thread_variables | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))
        }
        self._executor = submitit.SlurmExecutor(logs, python=f"{shlex.quote(sys.executable)} -P")
        self._executor.update_parameters(
            time=None,  # the partition's own limit, where submitit would ask for five minutes
            wckey=None,
            cpus_per_task=resources.threads * resources.devices,
            use_srun=False,
            stderr_to_stdout=True,
            setup=[f"export {name}={shlex.quote(value)}" for name, value in variables.items()],
            additional_parameters={
                key.replace("-", "_"): value or True for key, value in resources.sbatch.items()
            },
        )
        try:
            self._inherited = self._queue()
        except subprocess.CalledProcessError as error:
            raise InputError(f"Slurm does not answer: {error.stderr.strip()}") from None
        self._running: list[Job] = []
        self._changed = time.monotonic()

    def start(self, job: Job) -> None:
        if job.name in self._inherited:
            self._inherited.remove(job.name)
        else:
            self._executor.update_parameters(job_name=self._prefix + job.name)
            try:
                self._executor.submit(_as_job, job)
            except self._refusal as error:
                said = str(error).strip()
                raise InputError(
                    f"Slurm refused a job. Check --sbatch, or ask for fewer --jobs.\n{said}"
                ) from None
        self._running.append(job)
        self._changed = time.monotonic()

    def wait(self) -> list[Job]:
        # The longer nothing has changed, the less often the controller is troubled.
        time.sleep(min(1 + (time.monotonic() - self._changed) / 20, _SLOWEST_POLL_S))
        try:
            queued = self._queue()
        except subprocess.CalledProcessError:  # a busy controller loses no jobs
            return []
        ended = [job for job in self._running if job.name not in queued]
        self._running = [job for job in self._running if job.name in queued]
        return ended

    def close(self) -> None:
        for name in [*self._inherited, *(job.name for job in self._running)]:
            subprocess.run(["scancel", "--me", f"--name={self._prefix}{name}"], capture_output=True)

    def _queue(self) -> set[str]:
        """The names of this run's jobs that are waiting or running."""
        command = ["squeue", "--me", "--all", "--noheader", "--format=%j"]
        listed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        ours = (name for name in listed.split() if name.startswith(self._prefix))
        return {name.removeprefix(self._prefix) for name in ours}


def _make_private(logs: Path) -> None:
    """Each job unpickles a file from this folder, so nobody else may replace it or its parents."""
    logs.mkdir(mode=0o700, parents=True, exist_ok=True)
    for folder in (logs.parents[1], logs.parent, logs):
        if folder.is_symlink() or folder.stat().st_uid != os.getuid():
            raise InputError(f"{folder} is not yours. Choose a run folder of your own.")
        folder.chmod(0o700 if folder == logs else 0o755)


def _as_job(job: Job) -> None:
    # submitit ignores a request to end, and would hold the node until it is killed.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    job.run()
