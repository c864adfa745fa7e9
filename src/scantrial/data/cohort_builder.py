"""Building a cohort from any source: in parallel, resumably, and skipping unreadable scans."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd

from scantrial.base.errors import InputError, format_list, raise_problems
from scantrial.base.files import (
    digest,
    lock_output_folder,
    refuse_replacing_foreign,
    refuse_replacing_inputs,
    strip_folders,
)
from scantrial.base.progress import Progress
from scantrial.base.tables import write_table
from scantrial.data.cohort import Cohort, CohortIndex, Member, Skipped
from scantrial.data.coil_arrays import whiten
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
from scantrial.data.targets import LESION, ScanLabels, Value

MAX_WORKERS = 8  # each holds one scan in memory
# Raise this when the same files would be stored differently. Every scan is then read again.
READER_VERSION = 3
_SOURCES_FILE = "scans.csv"
_SOURCE_COLUMNS = ["patient", "scan", "source"]


def build_cohort(
    source: Listing, out: Path, *, force: bool = False, progress: bool = False
) -> Cohort:
    """Store the scans of a source that are not in `out` yet, then write the cohort's index.

    Args:
        force: allow scans and labels to be dropped or changed, or a folder that holds other files.
    """
    entries = source.entries
    folders = [digest(READER_VERSION, entry.identity) for entry in entries]
    _refuse_destroying(out, source)
    with lock_output_folder(out, "cohort", force):
        remove_unfinished_scans(out / "scans")
        stored = _store_all(dict(zip(folders, entries, strict=True)), out / "scans", progress)
        imported, unreadable = _create_members(entries, folders, stored)
        members = [member for _, member in imported]
        skipped = unreadable + source.skipped
        if not members:
            reasons = format_list([f"{item.source}: {item.reason}" for item in skipped], 5, "\n  ")
            raise InputError(f"No scan could be imported:\n  {reasons}")
        if Cohort.is_at(out) and not force:
            _refuse_loss(Cohort(out), members)
        CohortIndex(
            members=members,
            skipped=skipped,
            notes=source.notes,
            conflicts=source.conflicts or find_conflicts(imported),
        ).write(out)
        sources = [(member.patient, member.visit, member.source) for member in members]
        write_table(out / _SOURCES_FILE, pd.DataFrame(sources, columns=_SOURCE_COLUMNS))
        used_folders = {member.folder for member in members}
        for folder in _list_stored_scans(out):
            if folder.name not in used_folders:
                remove_scan(folder)
    return Cohort(out)


def _list_stored_scans(out: Path) -> list[Path]:
    return [folder for folder in out.glob("scans/*") if is_stored_scan(folder)]


def _refuse_destroying(out: Path, source: Listing) -> None:
    """Stop if the cohort's files would take the place of an input, or of a file of the user's."""
    inputs = [*source.inputs, *(file for entry in source.entries for file in entry.files)]
    refuse_replacing_inputs(
        [out / _SOURCES_FILE, out / CohortIndex.FILE, *_list_stored_scans(out)], inputs
    )
    refuse_replacing_foreign(out / _SOURCES_FILE, ",".join(_SOURCE_COLUMNS) + "\n")
    if not _list_stored_scans(out):  # beside stored scans, it is a damaged index
        CohortIndex.refuse_foreign(out)
    if (out / "scans").is_file():
        raise InputError(f"{out / 'scans'} is a file, where the cohort needs a folder. Rename it.")


def _store_all(
    entries: dict[str, Entry], scans_folder: Path, show_progress: bool
) -> dict[str, StoredScan | str]:
    """Return, by folder name, each stored scan or else the reason why it was skipped."""

    def store(folder: str) -> StoredScan | str:
        if (scans_folder / folder / StoredScan.FILE).exists():
            return StoredScan.read(scans_folder / folder)
        try:
            scan, segmentation = entries[folder].load()
            provenance = entries[folder].read_provenance(scan)
        except InputError as error:
            return strip_folders(str(error), entries[folder].files)
        if not any(planes.any() for planes in scan.kspace):
            return "the scan is zero everywhere. Export it again."
        scan = whiten(scan)
        anatomy = Signature.of(scan)
        return store_scan(
            scans_folder / folder,
            scan,
            segmentation,
            anatomy=anatomy.to_text() if anatomy else "",
            mask_fingerprint=None if segmentation is None else mask_fingerprint(segmentation),
            provenance=provenance,
        )

    results = {}
    # Threads are enough: unzipping, FFTs and writing all release the interpreter's lock.
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_WORKERS))
    try:
        with Progress(len(entries), show_progress).showing() as progress:
            progress.begin(f"Importing {len(entries)} scans")
            for folder, result in zip(entries, pool.map(store, entries), strict=True):
                results[folder] = result
                progress.advance()
    finally:
        pool.shutdown(cancel_futures=True)
    return results


def _create_members(
    entries: Sequence[Entry], folders: Sequence[str], stored: dict[str, StoredScan | str]
) -> tuple[list[tuple[Entry, Member]], list[Skipped]]:
    """Attach its labels to each stored scan, and list the scans that are unreadable or repeated."""
    imported, skipped = [], []
    problems: list[str] = []
    visits: Counter[str] = Counter()
    first_entries: dict[tuple[str, str], Entry] = {}
    for entry, folder in zip(entries, folders, strict=True):
        scan, visit = stored[folder], visits[entry.patient]
        visits[entry.patient] += 1
        if isinstance(scan, str):
            skipped.append(Skipped(source=entry.source, reason=scan))
            continue
        first = first_entries.setdefault((entry.patient, scan.fingerprint), entry)
        if first is not entry:
            skipped.append(Skipped(source=entry.source, reason=f"it is a copy of {first.source}."))
            continue
        slices = scan.shape[0]
        labels: ScanLabels = dict(entry.values)
        for name, slice_labels in entry.slice_labels.items():
            labels[name] = slice_labels.to_list(slices)
        problems += _find_label_problems(entry, scan)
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


def _find_label_problems(entry: Entry, scan: StoredScan) -> Iterator[str]:
    for labels in entry.slice_labels.values():
        if not labels.values:
            continue
        last_slice = max(labels.values)
        if scan.resliced:
            yield (
                f"{entry.source} is read in slices that are not the file's own, as its voxels do "
                "not show which those are. Save it with its slices last, or label it with a mask."
            )
        elif doubt := entry.numbering_doubt or scan.numbering_doubt:
            yield f"{entry.source} {doubt}"
        elif last_slice >= scan.shape[0]:
            yield (
                f"{labels.origin[last_slice]} labels a slice past the end of {entry.source}, which "
                f"has {scan.shape[0]}. Is it the right scan, or do your slices count from 1?"
            )
    patient_label = entry.values.get(f"patient_{LESION}")
    if scan.lesion is not None and patient_label in (0, 1) and patient_label != any(scan.lesion):
        yield (
            f"{entry.source} says {LESION} = {patient_label:g}, and its mask disagrees. "
            "Correct one."
        )


def _refuse_loss(existing: Cohort, members: Sequence[Member]) -> None:
    """Stop if an import would drop or change scans or labels. It may only add them."""
    new_members = {(member.patient, member.scan.fingerprint): member for member in members}
    for old in existing.members:
        new = new_members.get((old.patient, old.scan.fingerprint))
        is_intact = (
            new is not None
            and all(
                _is_preserved(value, new.labels.get(name)) for name, value in old.labels.items()
            )
            and old.scan.lesion_areas_mm2 in (None, new.scan.lesion_areas_mm2)
            and old.boxes.items() <= new.boxes.items()
        )
        if not is_intact:
            raise InputError(
                f"{existing.folder} holds scans or labels that this import would drop or change. "
                "Choose another folder, or pass --force to replace them."
            )


def _is_preserved(old: Value | list[Value], new: Value | list[Value]) -> bool:
    """Return whether every known value of a label stays the same."""
    if isinstance(old, list):
        new_values = new if isinstance(new, list) else [None] * len(old)
        return all(_is_preserved(*pair) for pair in zip(old, new_values, strict=True))
    return old is None or old == new
