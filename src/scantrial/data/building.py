"""Building a cohort from any source: in parallel, resumably, and past bad scans."""

import os
import shutil
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd

from scantrial.base.errors import InputError, listing, raise_problems
from scantrial.base.files import digest, owning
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
        stored = _store_all(dict(zip(folders, entries, strict=True)), out / "scans", progress)
        members, unread = _members(entries, folders, stored)
        skipped = unread + found.skipped
        if not members:
            reasons = listing([f"{s.source}: {s.reason}" for s in skipped], 5, "\n  ")
            raise InputError(f"No scan could be imported:\n  {reasons}")
        if Cohort.is_at(out) and not force:
            _refuse_loss(Cohort(out), members)
        CohortIndex(members=members, skipped=skipped, notes=found.notes).write(out)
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
    members, skipped, problems = [], [], []
    visits: Counter[str] = Counter()
    first_with: dict[str, Entry] = {}
    for entry, folder in zip(entries, folders, strict=True):
        scan, visit = stored[folder], visits[entry.patient]
        visits[entry.patient] += 1
        if isinstance(scan, str):
            skipped.append(Skipped(source=entry.source, reason=scan))
            continue
        first = first_with.setdefault(scan.fingerprint, entry)
        if first is not entry:  # a copy could land in another fold, and leak
            reason = f"it is the same scan as {first.source}. Remove one, or correct its path."
            skipped.append(Skipped(source=entry.source, reason=reason))
            continue
        slices = scan.shape[0]
        labels: Labels = dict(entry.values)
        for name, given in entry.slice_labels.items():
            labels[name] = [given.values.get(index, given.otherwise) for index in range(slices)]
            if given.values and (last := max(given.values)) >= slices:
                problems.append(
                    f"{given.origin[last]} labels a slice past the end of {entry.source}, which "
                    f"has {slices}. Is it the right scan, or do your slices count from 1?"
                )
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


def _refuse_loss(existing: Cohort, members: Sequence[Member]) -> None:
    """An import may add scans and labels to a cohort, but not drop or change any."""
    now = {(member.patient, member.scan.fingerprint): member.labels for member in members}
    for member in existing.members:
        labels = now.get((member.patient, member.scan.fingerprint))
        if labels is None or not all(_kept(v, labels.get(k)) for k, v in member.labels.items()):
            raise InputError(
                f"{existing.folder} holds scans or labels that this import would drop or change. "
                "Choose another folder, or pass --force to replace them."
            )


def _kept(old: Value | list[Value], new: Value | list[Value]) -> bool:
    if isinstance(old, list):
        news = new if isinstance(new, list) else [None] * len(old)
        return all(_kept(*pair) for pair in zip(old, news, strict=True))
    return old is None or old == new
