"""How far a run has come, from its folder alone. Nothing here waits for torch."""

import time
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, Literal, Self

from pydantic import BaseModel, ValidationError

from scantrial.base.errors import InputError
from scantrial.base.files import RESULTS_FILE, Document, PathLike, is_locked, write_atomically

# These are in a run's folder. Nothing of the user's is in the hidden one, so it may be emptied.
PRIVATE, STAGES = ".scantrial-run", "stages"
JOBS = f"{PRIVATE}/jobs"
_SILENCE_S = 300  # after which a cluster's job that nobody watches is taken to have ended


class Note(BaseModel):
    """What a job says of itself: what it is doing, and the work done; or why it ended.

    A `mistake` would only happen again, and a full `disk` ends the whole run.
    """

    doing: str = ""
    done: float = 0
    error: str | None = None
    cause: Literal["mistake", "disk", "crash"] = "crash"
    written: float = 0

    def write(self, folder: Path, job: str) -> None:
        self.written = time.time()
        with write_atomically(folder / JOBS / f"{job}.json", shared=True) as scratch:
            scratch.write_text(self.model_dump_json(), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path, job: str) -> Self:
        with suppress(OSError, ValidationError):
            return cls.model_validate_json((folder / JOBS / f"{job}.json").read_bytes())
        return cls()


class Ledger(Document):
    """An unfinished run's work: by arm, each fit's steps, and how much work each step is."""

    KIND: ClassVar[str] = "ledger"
    FILE: ClassVar[str] = "ledger.json"

    fits: dict[str, list[list[str]]]
    work: dict[str, float]
    slurm: bool
    started: float
    work_before: float  # what earlier attempts had done


class ArmStatus(BaseModel):
    state: Literal["done", "running", "waiting", "failed"]
    fits: int | None = None
    fits_done: int | None = None
    share_done: float = 1
    doing: list[str] = []
    error: str | None = None


class Status(BaseModel):
    """A run is `stopped` if no command is steering it, though a cluster's jobs may go on."""

    state: Literal["running", "stopped", "finished", "failed"]
    share_done: float
    seconds_left: float | None = None
    arms: dict[str, ArmStatus]


class _Finished(Document):
    KIND: ClassVar[str] = "run"
    FILE: ClassVar[str] = RESULTS_FILE
    VERSION: ClassVar[int] = 2**31  # these keys are the same in every version

    arms: dict[str, object]
    failed: dict[str, str] = {}  # noqa: RUF012 (pydantic copies it)


def status(run: PathLike) -> Status:
    """The progress of the run in this folder, which any process may ask for at any time."""
    folder = Path(run)
    held = is_locked(folder, "run")
    try:
        ledger = Ledger.read(folder / JOBS)
    except InputError:
        return _without_ledger(folder, held)
    stored = {name for name in ledger.work if (folder / STAGES / name).is_dir()}
    done = {name: work * (name in stored) for name, work in ledger.work.items()}
    doing: dict[str, str] = {}
    errors: dict[str, str] = {}
    for step in ledger.work.keys() - stored:
        note = Note.read(folder, step)
        if note.error and note.cause != "disk":
            errors[step] = note.error
        elif note.doing:
            done[step] = min(note.done, ledger.work[step])
            if held or (ledger.slurm and time.time() - note.written < _SILENCE_S):
                doing[step] = note.doing

    def share(names: list[str]) -> float:
        total = sum(ledger.work[name] for name in names)
        return sum(done[name] for name in names) / total if total else 1

    arms = {}
    for arm, fits in ledger.fits.items():
        steps = list(dict.fromkeys(name for fit in fits for name in fit))
        arm_status = arms[arm] = ArmStatus(
            state="done" if stored.issuperset(steps) else "waiting",
            fits=len(fits),
            fits_done=sum(map(stored.issuperset, fits)),
            share_done=share(steps),
            doing=[doing[name] for name in steps if name in doing],
            error=next((errors[name] for name in steps if name in errors), None),
        )
        if arm_status.error or arm_status.doing:
            arm_status.state = "failed" if arm_status.error else "running"
    since, left = sum(done.values()) - ledger.work_before, None
    if held and since > 0:
        left = (
            (sum(ledger.work.values()) - sum(done.values()))
            / since
            * (time.time() - ledger.started)
        )
    over = errors and all(entry.state in ("done", "failed") for entry in arms.values())
    state: Literal["running", "failed", "stopped"] = "failed" if over else "stopped"
    return Status(
        state="running" if held else state,
        share_done=share(list(done)),
        seconds_left=left,
        arms=arms,
    )


def _without_ledger(folder: Path, held: bool) -> Status:
    if held or ((folder / PRIVATE).is_dir() and not (folder / _Finished.FILE).exists()):
        return Status(state="running" if held else "stopped", share_done=0, arms={})
    results = _Finished.read(folder)
    arms = {name: ArmStatus(state="done") for name in results.arms}
    for name, error in results.failed.items():
        arms[name] = ArmStatus(state="failed", share_done=0, error=error)
    share = len(results.arms) / len(arms)
    return Status(state="failed" if results.failed else "finished", share_done=share, arms=arms)
