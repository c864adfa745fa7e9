"""Building a cohort from any source: in parallel, resumably, and past bad scans."""

import os
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd

from scantrial.base.errors import InputError, listing, raise_problems
from scantrial.base.files import digest, owning, remove_scratch
from scantrial.base.progress import Progress
from scantrial.base.tables import write_table
from scantrial.data.cohort import Cohort, CohortIndex, Member, Skipped
from scantrial.data.coil_arrays import whitened
from scantrial.data.entries import Entry, Listing
from scantrial.data.store import StoredScan, store_scan
from scantrial.data.targets import LESION, Labels, Value

MOST_WORKERS = 8  # each holds one scan in memory


def build_cohort(
    found: Listing, out: Path, *, force: bool = False, progress: bool = False
) -> Cohort:
    """Store the entries that are not in `out` yet, then write its index."""
    entries = found.entries
    folders = [digest(entry.identity) for entry in entries]
    with owning(out, "cohort", force):
        remove_scratch(out / "scans")
        stored = _store_all(dict(zip(folders, entries, strict=True)), out / "scans", progress)
        members, unread = _members(entries, folders, stored)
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
            conflicts=found.conflicts or _conflicts(entries, folders, stored),
        ).write(out)
        sources = [(member.patient, member.visit, member.source) for member in members]
        write_table(out / "scans.csv", pd.DataFrame(sources, columns=["patient", "scan", "source"]))
        used = {member.folder for member in members}
        for folder in (out / "scans").iterdir():
            if folder.name not in used and (folder / StoredScan.FILE).exists():
                shutil.rmtree(folder)
    return Cohort(out)


def _store_all(entries: dict[str, Entry], scans: Path, shown: bool) -> dict[str, StoredScan | str]:
    """By folder, each stored scan or the reason that there is none."""

    def store(folder: str) -> StoredScan | str:
        if (scans / folder / StoredScan.FILE).exists():
            return StoredScan.read(scans / folder)
        try:
            scan, segmentation = entries[folder].load()
        except InputError as error:
            return str(error)
        if not any(planes.any() for planes in scan.kspace):
            return "the scan is zero everywhere. Export it again."
        return store_scan(scans / folder, whitened(scan), segmentation)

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
) -> tuple[list[Member], list[Skipped]]:
    members, skipped = [], []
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
        members.append(
            Member(
                patient=entry.patient,
                visit=visit,
                source=entry.source,
                folder=folder,
                labels=labels,
                boxes=entry.boxes(scan.image_shape[0]),
                scan=scan,
            )
        )
    raise_problems("The import", list(dict.fromkeys(problems)))
    return members, skipped


def _conflicts(
    entries: Sequence[Entry], folders: Sequence[str], stored: dict[str, StoredScan | str]
) -> list[str]:
    """Scans and outlines that two patients share. Only the user knows which of the two is right."""
    conflicts = []
    owners: dict[object, Entry] = {}
    for entry, scan in zip(entries, map(stored.get, folders), strict=True):
        if isinstance(scan, StoredScan):
            outline = entry.mask if any(scan.lesion or []) else None  # controls may share a blank
            for what, key in (("scan", scan.fingerprint), ("mask", outline)):
                if key and (first := owners.setdefault(key, entry)).patient != entry.patient:
                    conflicts.append(f"{entry.source} has the same {what} as {first.source}.")
    return conflicts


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
