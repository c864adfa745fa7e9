"""Putting a run's results in its folder, without touching anything of the user's."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from scantrial.base.errors import InputError, format_list
from scantrial.base.files import write_text
from scantrial.models.card import ModelCard
from scantrial.models.model import WEIGHTS
from scantrial.report.results import METHODS, REPORT, REPORT_WITHOUT_PICTURES, Results
from scantrial.trial.status import PRIVATE

TABLES = ("folds.csv", "predictions.csv", "patients.csv", "slices.csv", "lesions.csv")
_REPORT_FILES = (REPORT, REPORT_WITHOUT_PICTURES, METHODS)
_RECORD = "written.json"  # in the private folder: the files that scantrial may replace or delete


def check_free(folder: Path, arms: Iterable[str]) -> None:
    """Refuse, before any training, if the results would replace a file of the user's."""
    paths = [folder / name for name in (Results.FILE, *_REPORT_FILES, *TABLES)]
    paths += [folder / name for name in ("figures", "tables") if (folder / name).is_file()]
    for arm in arms:
        for name in (ModelCard.FILE, WEIGHTS):
            paths += (folder / "models" / arm).glob(name)
            paths += _fold_files(folder / "models" / arm, name)
    _refuse_foreign(folder, paths)


@contextmanager
def publishing(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, whose files then take the place of the run's earlier results.

    `results.json` is removed first and arrives last. A run that is killed in between is therefore
    unfinished, and never shows old results beside new models.
    """
    staging = folder / PRIVATE / "new-results"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    yield staging
    new_files = {path.relative_to(staging) for path in staging.rglob("*") if path.is_file()}
    _refuse_foreign(folder, [folder / name for name in new_files])
    old_files = _written_files(folder)
    _record(folder, old_files | new_files)
    for name in sorted(old_files, key=lambda name: name != Path(Results.FILE)):
        _remove(folder, name)
    for name in sorted(new_files, key=lambda name: name == Path(Results.FILE)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(staging / name, folder / name)
    _record(folder, new_files)
    shutil.rmtree(staging)


def _refuse_foreign(folder: Path, paths: Iterable[Path]) -> None:
    written = _written_files(folder)
    names = [path.relative_to(folder) for path in paths if path.exists()]
    if foreign := sorted(str(name) for name in names if name not in written):
        raise InputError(
            f"{folder} holds {format_list(foreign)}, which scantrial did not write and will not "
            "replace. Choose another folder, or move those files."
        )


def _written_files(folder: Path) -> set[Path]:
    """Return the results that scantrial has written to this folder, relative to it."""
    record = folder / PRIVATE / _RECORD
    if record.is_file():
        return _within_folder(json.loads(record.read_text(encoding="utf-8")))
    try:  # A run that was copied without its hidden folder still says what it is made of.
        results = Results.read(folder)
    except InputError:
        return set()
    tables = ["folds.csv", "predictions.csv"]
    if results.patient_calls:
        tables.append("patients.csv")
    if any(target.level == "patient" for target in results.cohort.targets.values()):
        tables.append("slices.csv")
    if results.lesions:
        tables.append("lesions.csv")
    paths = [folder / name for name in (Results.FILE, REPORT, *tables)]
    paths += [folder / name for name in _within_folder(results.files)]
    for model in (path for path in folder.glob("models/*") if path.name in results.arms):
        for name in (ModelCard.FILE, WEIGHTS):
            paths += [model / name, *_fold_files(model, name)]
    return {path.relative_to(folder) for path in paths}


def _within_folder(names: Iterable[str]) -> set[Path]:
    return {path for path in map(Path, names) if not path.is_absolute() and ".." not in path.parts}


def _fold_files(model: Path, name: str) -> list[Path]:
    files = model.glob(f"folds/*/{name}")
    return [path for path in files if re.fullmatch(r"\d+(-repeat-\d+)?", path.parent.name)]


def _record(folder: Path, names: set[Path]) -> None:
    write_text(folder / PRIVATE / _RECORD, json.dumps(sorted(name.as_posix() for name in names)))


def _remove(folder: Path, name: Path) -> None:
    """Remove a file, and the folders that it leaves empty."""
    (folder / name).unlink(missing_ok=True)
    for parent in name.parents[:-1]:
        path = folder / parent
        if path.is_dir() and not path.is_symlink() and not any(path.iterdir()):
            path.rmdir()
