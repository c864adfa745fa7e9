"""Applying a model to files and cohorts."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, Unpack

import numpy as np
import pandas as pd

from scantrial.base.errors import InputError, format_list, prefix_errors
from scantrial.base.files import PathLike, check_output
from scantrial.base.progress import Progress
from scantrial.base.tables import write_table
from scantrial.data.cohort import Cohort, Member
from scantrial.data.formats import read_scan, stem_of
from scantrial.data.formats.options import ReadOptions
from scantrial.data.formats.sequence_settings import read_settings, with_played_settings
from scantrial.data.formats.writers import write_segmentation
from scantrial.data.identity import was_seen
from scantrial.data.scan import Scan
from scantrial.models.model import Model
from scantrial.models.sequences import sequence_for
from scantrial.models.targets.base import CANNOT_ASSESS
from scantrial.stats.predictions import CLASS

_COLUMNS = ["arm", "patient", "slice", "target", "truth", "score", "threshold", "call"]
_EXTRA = ["reason", "note", "patient_score", "patient_call", CLASS, "volume_ml"]


class _Input(NamedTuple):
    patient: str
    visit: int
    source: str
    path: Path
    load: Callable[[], Scan]
    member: Member | None = None


def predict(
    model: Model | PathLike,
    *inputs: Cohort | PathLike,
    out: PathLike | None = None,
    masks: PathLike | None = None,
    as_acquired: bool = False,
    slices: bool = False,
    force: bool = False,
    progress: bool = False,
    **options: Unpack[ReadOptions],
) -> pd.DataFrame:
    """Scores and calls for scan files and cohorts, also written to the CSV file `out` if given.

    `truth` is filled in where a cohort knows it and the model never saw the scan. A scan that is
    unreadable or lacks the model's lines gets "cannot assess" and a `reason`; if all do, it raises.
    One that is partial, or unlike the training scans, clears no patient and gets a `note`. With
    `slices`, a finding in patients gets a score for each slice too. The folder `masks` gets each
    assessed scan's outlines, as PATIENT.nii.gz. Raw data that lack their counters or their
    trajectory are read by the model's own sequence, unless `seq` names another.
    """
    items = (model, *inputs, options.get("seq"))
    paths = [item for item in items if isinstance(item, str | os.PathLike)]
    check_output(out, force, inputs=[path for path in paths if Path(path).is_file()])
    model = model if isinstance(model, Model) else Model.load(model)
    model.require_reader()  # A model without one is refused once, not for every scan
    options["seq"] = sequence_for(model.card.protocol, options.get("seq"))
    scans = list(_scans(inputs, options))
    files = _mask_files(model, scans, Path(masks), force) if masks is not None else {}
    tables, refusals = [], []
    with Progress(len(scans), progress).showing() as bar:
        bar.begin(f"Reading {len(scans)} scans")
        for item in scans:
            try:
                scan = item.load()
                header = {} if item.member else read_settings(item.path, scan.format, options)
                header = with_played_settings(header, scan)
                with prefix_errors(item.source):
                    rows, outlines = model.answer(
                        scan, as_acquired=as_acquired, slices=slices, header=header
                    )
                rows["truth"] = _truth(model, item.member, rows)
            except InputError as error:
                refusals.append(str(error))
                names, outlines = model.card.target_names, None
                reason = _without_folders(str(error), item.path)
                rows = pd.DataFrame({"target": names, "call": CANNOT_ASSESS, "reason": reason})
            tables.append(rows.assign(arm=model.card.arm, patient=item.patient, scan=item.visit))
            if file := files.get((item.patient, item.visit)):
                file.unlink(missing_ok=True)  # an earlier model's must not pass for this one's
                if outlines is not None:
                    write_segmentation(file, outlines, scan)
            bar.advance()
    if len(refusals) == len(scans):
        raise InputError(format_list(refusals, 5, "\n") or "Give at least one scan or cohort.")
    table = pd.concat(tables, ignore_index=True)
    has_numbers = any(t.kind not in ("binary", "class", "mask") for t in model.card.targets)
    table = table.astype({"slice": "Int64", "truth": float if has_numbers else "Int64"})
    extra = [name for name in _EXTRA if name in table]
    table = table[_COLUMNS + ["scan"] * bool(table["scan"].any()) + extra]
    if out is not None:
        write_table(Path(out), table)
    return table


def _scans(inputs: Sequence[Cohort | PathLike], options: ReadOptions) -> Iterator[_Input]:
    visits: Counter[str] = Counter()
    files = [Path(item) for item in inputs if not isinstance(item, Cohort)]
    names = _patient_names([path for path in files if not Cohort.is_at(path)])
    for item in inputs:
        if isinstance(item, Cohort) or Cohort.is_at(Path(item)):
            cohort = item if isinstance(item, Cohort) else Cohort(item)
            before = visits.copy()
            for index, member in enumerate(cohort.members):
                visit = before[member.patient] + member.visit
                visits[member.patient] = visit + 1
                source, load = f"scan {index + 1} of {cohort.folder}", partial(cohort.scan, index)
                yield _Input(member.patient, visit, source, cohort.folder, load, member)
        else:
            patient, load = names[Path(item)], partial(read_scan, item, **options)
            yield _Input(patient, visits[patient], str(item), Path(item), load)
            visits[patient] += 1


def _patient_names(paths: Sequence[Path]) -> dict[Path, str]:
    """Name each file's patient by its stem, or where files share one, by what tells them apart."""
    by_stem: dict[str, list[Path]] = {}
    for path in paths:
        by_stem.setdefault(stem_of(path.absolute()), []).append(path)
    names = {}
    for stem, namesakes in by_stem.items():  # p1/flair.nii and p2/flair.nii are not one patient
        root = os.path.commonpath([path.absolute().parent for path in namesakes])
        has_absolute = any(path.is_absolute() for path in namesakes)
        for path in namesakes:
            relative = path.absolute().relative_to(root) if has_absolute else path
            names[path] = relative.as_posix() if len(namesakes) > 1 else stem
    return names


def _without_folders(message: str, path: Path) -> str:
    """Remove the folders above an input from a message, because the table may be shared."""
    for folder in (path.absolute().parent, path.resolve().parent):
        if folder.name:  # removing the root would remove every separator
            message = message.replace(f"{folder}{os.sep}", "")
    # A parser's own words may quote a path that was cut short.
    return re.sub(r"""(?<=['"])(?:[A-Za-z]:\\|/)[^'"]*[/\\]""", "", message)


def _mask_files(
    model: Model, scans: list[_Input], folder: Path, force: bool
) -> dict[tuple[str, int], Path]:
    """By patient and visit. An ID may be a path, or hold anything, so it is made a plain name."""
    if not model.card.structures:
        raise InputError(f"The model '{model.card.arm}' does not outline. Leave out --masks.")
    if folder.is_file():
        raise InputError(f"{folder} is a file. Give a folder for the masks.")
    files = {}
    for patient, visit, *_ in scans:
        name = re.sub(r"^\.|[^\w.+ -]", "_", patient)[:200] + f"_scan-{visit}" * bool(visit)
        files[patient, visit] = folder / f"{name}.nii.gz"
        check_output(files[patient, visit], force)
    if len({file.name.casefold() for file in files.values()}) < len(files):
        raise InputError("Two scans' masks would have one name. Give them in two commands.")
    inputs = {Path(item.source).resolve() for item in scans}
    if same := next((file for file in files.values() if file.resolve() in inputs), None):
        raise InputError(f"{same} is one of the scans. Give another folder for the masks.")
    return files


def _truth(model: Model, member: Member | None, rows: pd.DataFrame) -> pd.Series:
    """A row gets no truth if it has no score, or if the model was trained on the scan."""
    truth = pd.Series(np.nan, rows.index)
    if member is not None and not was_seen(member, model.card.seen):
        for target in model.card.targets:
            values = target.truth(member)
            truth[rows.index[rows["target"].isin(target.names)][: len(values)]] = values
    return truth.where(rows["score"].notna())
