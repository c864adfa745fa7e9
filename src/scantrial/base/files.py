"""Reading and writing files so that neither a crash nor a mistyped command loses anything."""

import errno
import hashlib
import json
import os
import re
import secrets
import shutil
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, Self

import filelock
from pydantic import BaseModel, ValidationError

from scantrial.base.errors import InputError
from scantrial.base.migrations import migrate

PathLike = str | os.PathLike[str]
SCRATCH = ".partial-"  # the prefix of files and folders that are still being written
MODEL_FILE, RESULTS_FILE = "model.json", "results.json"  # which mark a model's and a run's folder


def expand_home(typed: str) -> Path:
    """Return the path typed in a table or a study, where `~/` is the home folder."""
    return Path(typed).expanduser() if typed.startswith("~/") else Path(typed)


def read_text(path: Path, limit_mb: float) -> str:
    """Read a UTF-8 file of at most `limit_mb` megabytes."""
    if not path.is_file():
        cause = "is a folder, where a file is needed" if path.is_dir() else "does not exist"
        raise InputError(f"{path} {cause}. Check the path.")
    if path.stat().st_size > limit_mb * 1e6:
        raise InputError(f"{path} is over the limit of {limit_mb:g} MB. Is it the right file?")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(
            f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: 'CSV UTF-8')."
        ) from None


def read_toml(path: Path) -> dict[str, Any]:
    """Read a TOML file of at most 1 MB."""
    try:
        return tomllib.loads(read_text(path, limit_mb=1).replace("\N{NO-BREAK SPACE}", " "))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Text needs straight quotes, numbers a "
            "decimal point, and each key may be given once."
        ) from None


@contextmanager
def write_atomically(path: Path, shared: bool = False) -> Iterator[Path]:
    """Yield a scratch path to write to, which replaces `path` only if the block succeeds.

    Args:
        shared: whether other processes may be writing the same path. Each then gets a different
            scratch path.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = unique_scratch_path(path) if shared else path.with_name(SCRATCH + path.name)
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def unique_scratch_path(path: Path) -> Path:
    """Return a scratch path beside `path` that no other process uses."""
    return path.with_name(f"{SCRATCH}{secrets.token_hex(6)}-{path.name}")


def remove_scratch(folder: Path) -> None:
    """Remove what killed processes left half written, in this folder and those directly in it."""
    for path in [*folder.glob(f"{SCRATCH}*"), *folder.glob(f"[!.]*/{SCRATCH}*")]:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def is_disk_full(error: BaseException) -> bool:
    """Return whether an error means that the disk, or the user's quota of it, is full."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def write_bytes(path: Path, content: bytes) -> None:
    """Write a file atomically, even if the machine fails or another process writes it too."""
    with write_atomically(path, shared=True) as scratch, scratch.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    with write_atomically(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def check_output(
    out: PathLike | None,
    force: bool,
    suffixes: tuple[str, ...] = ("",),
    inputs: Iterable[PathLike | None] = (),
) -> None:
    """Stop before any work if a file cannot be written, or would be replaced unasked.

    Args:
        out: the file to be written, if any.
        force: whether the user allows an existing file to be replaced.
        suffixes: the endings that its name may have.
        inputs: the files and folders that the command reads. Not even `force` replaces those.
    """
    if out is None:
        return
    if Path(out).is_dir():
        raise InputError(f"{out} is a folder. Give the name of a file to write.")
    if not str(out).lower().endswith(suffixes):
        raise InputError(f"{out} cannot be written. End its name in {' or '.join(suffixes)}.")
    refuse_replacing_inputs([out], inputs)
    if Path(out).exists() and not force:
        raise InputError(f"{out} exists. Choose another name, or pass --force to replace it.")


def refuse_replacing_inputs(outputs: Iterable[PathLike], inputs: Iterable[PathLike | None]) -> None:
    """Stop if writing or deleting these would destroy an input, under any name or link.

    Args:
        outputs: the files and folders that are about to be replaced or deleted.
        inputs: the files and folders that the command reads. A folder covers all that is in it.
    """
    existing = [Path(out) for out in outputs if Path(out).exists()]
    if not existing:
        return
    sources = {Path(path).resolve() for path in inputs if path is not None and Path(path).exists()}
    enclosing_folders = {folder for path in sources for folder in path.parents}
    source_ids = {_file_id(path) for path in sources}
    enclosing_ids = {_file_id(folder) for folder in enclosing_folders}
    for out in existing:
        holds_an_input = _file_id(out) in enclosing_ids
        is_in_an_input = any(_file_id(path) in source_ids for path in (out, *out.resolve().parents))
        if holds_an_input or is_in_an_input:
            raise InputError(
                f"{out} is part of this command's input, which is never replaced, even with "
                "--force. Write to another place."
            )


def _file_id(path: Path) -> tuple[int, int]:
    """Return the device and inode, which are the same under every name and link of a file."""
    status = path.stat()
    return status.st_dev, status.st_ino


def refuse_replacing_foreign(path: Path, mark: str) -> None:
    """Stop if a file that the user did not name would be replaced, and scantrial did not write it.

    Args:
        path: a file that a command writes under a name of its own choosing.
        mark: text that scantrial's own version of the file has in its first 1,000 bytes.
    """
    if path.is_file():
        with path.open("rb") as file:
            if mark.encode() in file.read(1000):
                return
    if path.exists():
        raise InputError(
            f"{path} was not written by scantrial, and would be replaced. Move or rename it, or "
            "write to another place."
        )


def strip_folders(message: str, paths: Iterable[Path]) -> str:
    """Return a message without the absolute folders that these files lie in, fit to be shared."""
    full_paths = {form for path in paths for form in (path.absolute(), path.resolve())}
    folders = {folder for place in full_paths for folder in place.parents if folder.name}
    for folder in sorted(folders, key=lambda folder: len(folder.parts), reverse=True):
        # A folder is dropped where it leads a path, and cut to its name where it stands alone.
        pattern = rf"(?<![\w.]){re.escape(str(folder))}({re.escape(os.sep)}|(?=:| \w+ ))"
        message = re.sub(pattern, lambda match: "" if match[1] else Path(match[0]).name, message)
    return message


@contextmanager
def lock_output_folder(folder: Path, kind: str, force: bool) -> Iterator[None]:
    """Create an output folder, mark it as scantrial's, and lock it against other processes.

    Args:
        kind: what the folder holds, such as "cohort" or "run".
        force: whether to accept a folder that already holds other files.
    """
    marker = folder / f".scantrial-{kind}"
    if folder.is_file():
        raise InputError(f"{folder} is a file. Give a folder for the {kind}.")
    if folder.exists() and not marker.exists() and any(folder.iterdir()) and not force:
        raise InputError(
            f"{folder} holds other files and is not a scantrial {kind}. "
            "Choose an empty folder, or pass --force to write into it."
        )
    try:
        marker.mkdir(parents=True, exist_ok=True)
        (marker / "README").write_text(f"Marks this folder as a scantrial {kind}.\n")
        with filelock.FileLock(marker / "lock", timeout=0.5):  # `is_locked` takes it for a moment
            yield
    except filelock.Timeout:
        raise InputError(
            f"Another scantrial process is writing to {folder}. Wait for it, or stop it."
        ) from None
    except OSError as error:
        if not is_disk_full(error):
            raise
        raise InputError(
            f"The disk that holds {folder} is full. Free some space, and the same command resumes: "
            "no finished work is lost."
        ) from None


def is_locked(folder: Path, kind: str) -> bool:
    """Return whether some process has locked this output folder."""
    if (lock := folder / f".scantrial-{kind}" / "lock").exists():
        try:
            with suppress(PermissionError), filelock.FileLock(lock, blocking=False):
                pass
        except filelock.Timeout:
            return True
    return False


def digest(*parts: object) -> str:
    """Return a short hash, the same in every process, of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


class Document(BaseModel):
    """A JSON file that scantrial stores in a folder, with the kind and version of its format."""

    KIND: ClassVar[str]
    FILE: ClassVar[str]
    VERSION: ClassVar[int] = 1

    @classmethod
    def refuse_foreign(cls, folder: Path) -> None:
        """Stop if a file of the user's has this document's name in the folder."""
        refuse_replacing_foreign(folder / cls.FILE, f'"scantrial-{cls.KIND}"')

    def write(self, folder: Path) -> None:
        """Write this document into its folder."""
        header = {"format": f"scantrial-{self.KIND}", "version": self.VERSION}
        write_text(folder / self.FILE, json.dumps(header | self.model_dump(mode="json"), indent=1))

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the folder's document of this kind, migrating it if it is of an older version."""
        path = folder / cls.FILE
        if not path.is_file():
            raise InputError(f"{folder} is not a scantrial {cls.KIND}: it has no {cls.FILE}.")
        try:
            content = json.loads(read_text(path, limit_mb=2000))
            if content["version"] > cls.VERSION:
                raise InputError(f"{path} was written by a newer scantrial. Upgrade scantrial.")
            return cls.model_validate(migrate(cls.KIND, content))
        except (json.JSONDecodeError, ValidationError, KeyError, TypeError, RecursionError):
            raise InputError(
                f"{path} is damaged. Restore it from a copy, or make the {cls.KIND} again."
            ) from None
