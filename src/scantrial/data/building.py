"""Building a cohort from any source: in parallel, resumably, and past bad scans."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd

from scantrial.base.errors import InputError, listing, raise_problems
from scantrial.base.files import (
    digest,
    owning,
    refuse_replacing_foreign,
    refuse_replacing_inputs,
    without_folders,
)
from scantrial.base.progress import Progress
from scantrial.base.tables import write_table
from scantrial.data.cohort import Cohort, CohortIndex, Member, Skipped
from scantrial.data.coil_arrays import whitened
from scantrial.data.conflicts import find_conflicts
from scantrial.data.entries import Entry, Listing
from scantrial.data.identity import mask_fingerprint
from scantrial.data.signature import Signature
from scantrial.data.store import (
    StoredScan,
    is_stored_scan,
    remove_scan,
    remove_unfinished_scans,
    store_scan,
)
from scantrial.data.targets import LESION, Labels, Value

MOST_WORKERS = 8  # each holds one scan in memory
READER_VERSION = 2  # raise it when the same files would be stored otherwise: all are read again
_SOURCES, _SOURCE_COLUMNS = "scans.csv", ["patient", "scan", "source"]


def build_cohort(
    found: Listing, out: Path, *, force: bool = False, progress: bool = False
) -> Cohort:
    """Store the entries that are not in `out` yet, then write its index."""
    entries = found.entries
    folders = [digest(READER_VERSION, entry.identity) for entry in entries]
    _refuse_destroying(out, found)
    with owning(out, "cohort", force):
        remove_unfinished_scans(out / "scans")
        stored = _store_all(dict(zip(folders, entries, strict=True)), out / "scans", progress)
        imported, unread = _members(entries, folders, stored)
        members = [member for _, member in imported]
        skipped = unread + found.skipped
        if not members:
            reasons = listing([f"{s.source}: {s.reason}" for s in skipped], 5, "\n  ")
            raise InputError(f"No scan could be imported:\n  {reasons}")
        if Cohort.is_at(out) and not force:
            _refuse_loss(Cohort(out), members)
        CohortIndex(
            members=members,
            skipped=skipped,
            notes=found.notes,
            conflicts=found.conflicts or find_conflicts(imported),
        ).write(out)
        sources = [(member.patient, member.visit, member.source) for member in members]
        write_table(out / _SOURCES, pd.DataFrame(sources, columns=_SOURCE_COLUMNS))
        used = {member.folder for member in members}
        for folder in _stored_scans(out):
            if folder.name not in used:
                remove_scan(folder)
    return Cohort(out)


def _stored_scans(out: Path) -> list[Path]:
    return [folder for folder in out.glob("scans/*") if is_stored_scan(folder)]


def _refuse_destroying(out: Path, source: Listing) -> None:
    """Stop if the cohort's files would take the place of an input, or of a file of the user's."""
    inputs = [*source.inputs, *(file for entry in source.entries for file in entry.files)]
    refuse_replacing_inputs([out / _SOURCES, out / CohortIndex.FILE, *_stored_scans(out)], inputs)
    refuse_replacing_foreign(out / _SOURCES, ",".join(_SOURCE_COLUMNS) + "\n")
    if not _stored_scans(out):  # beside stored scans, it is a damaged index
        CohortIndex.refuse_foreign(out)
    if (out / "scans").is_file():
        raise InputError(f"{out / 'scans'} is a file, where the cohort needs a folder. Rename it.")


def _store_all(entries: dict[str, Entry], scans: Path, shown: bool) -> dict[str, StoredScan | str]:
    """By folder, each stored scan or the reason that there is none."""

    def store(folder: str) -> StoredScan | str:
        if (scans / folder / StoredScan.FILE).exists():
            return StoredScan.read(scans / folder)
        try:
            scan, segmentation = entries[folder].load()
        except InputError as error:
            return without_folders(str(error), entries[folder].files)
        if not any(planes.any() for planes in scan.kspace):
            return "the scan is zero everywhere. Export it again."
        scan = whitened(scan)
        anatomy = Signature.of(scan)
        return store_scan(
            scans / folder,
            scan,
            segmentation,
            anatomy=anatomy.to_text() if anatomy else "",
            mask_fingerprint=None if segmentation is None else mask_fingerprint(segmentation),
        )

    results = {}
    # Threads are enough: unzipping, FFTs and writing all release the interpreter's lock.
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_WORKERS))
    try:
        with Progress(len(entries), shown).showing() as progress:
            progress.begin(f"Importing {len(entries)} scans")
            for folder, result in zip(entries, pool.map(store, entries), strict=True):
                results[folder] = result
                progress.advance()
    finally:
        pool.shutdown(cancel_futures=True)
    return results


def _members(
    entries: Sequence[Entry], folders: Sequence[str], stored: dict[str, StoredScan | str]
) -> tuple[list[tuple[Entry, Member]], list[Skipped]]:
    imported, skipped = [], []
    problems: list[str] = []
    visits: Counter[str] = Counter()
    first_with: dict[tuple[str, str], Entry] = {}
    for entry, folder in zip(entries, folders, strict=True):
        scan, visit = stored[folder], visits[entry.patient]
        visits[entry.patient] += 1
        if isinstance(scan, str):
            skipped.append(Skipped(source=entry.source, reason=scan))
            continue
        first = first_with.setdefault((entry.patient, scan.fingerprint), entry)
        if first is not entry:
            skipped.append(Skipped(source=entry.source, reason=f"it is a copy of {first.source}."))
            continue
        slices = scan.shape[0]
        labels: Labels = dict(entry.values)
        for name, given in entry.slice_labels.items():
            labels[name] = [given.values.get(index, given.otherwise) for index in range(slices)]
        problems += _label_problems(entry, scan)
        if scan.lesion is not None and LESION in labels:
            labels[LESION] = scan.lesion
        member = Member(
            patient=entry.patient,
            visit=visit,
            source=entry.source,
            folder=folder,
            labels=labels,
            boxes=entry.boxes(scan.image_shape[0]),
            scan=scan,
        )
        imported.append((entry, member))
    raise_problems("The import", list(dict.fromkeys(problems)))
    return imported, skipped


def _label_problems(entry: Entry, scan: StoredScan) -> Iterator[str]:
    for given in (labels for labels in entry.slice_labels.values() if labels.values):
        last = max(given.values)
        if scan.resliced:
            yield (
                f"{entry.source} has cubic voxels, so it is read in axial slices, which are not "
                "the file's own. Save it with axial slices last, or label it with a mask."
            )
        elif last >= scan.shape[0]:
            yield (
                f"{given.origin[last]} labels a slice past the end of {entry.source}, which "
                f"has {scan.shape[0]}. Is it the right scan, or do your slices count from 1?"
            )
    stated = entry.values.get(f"patient_{LESION}")
    if scan.lesion is not None and stated in (0, 1) and stated != any(scan.lesion):
        yield f"{entry.source} says {LESION} = {stated:g}, and its mask disagrees. Correct one."


def _refuse_loss(existing: Cohort, members: Sequence[Member]) -> None:
    """An import may add scans and labels to a cohort, but not drop or change any."""
    now = {(member.patient, member.scan.fingerprint): member for member in members}
    for old in existing.members:
        new = now.get((old.patient, old.scan.fingerprint))
        if not (
            new
            and all(_kept(value, new.labels.get(name)) for name, value in old.labels.items())
            and old.scan.lesion_areas_mm2 in (None, new.scan.lesion_areas_mm2)
            and old.boxes.items() <= new.boxes.items()
        ):
            raise InputError(
                f"{existing.folder} holds scans or labels that this import would drop or change. "
                "Choose another folder, or pass --force to replace them."
            )


def _kept(old: Value | list[Value], new: Value | list[Value]) -> bool:
    if isinstance(old, list):
        news = new if isinstance(new, list) else [None] * len(old)
        return all(_kept(*pair) for pair in zip(old, news, strict=True))
    return old is None or old == new
