"""Assigning scans to patients, where there is no manifest."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from scantrial.base.patient_ids import PatientIds, is_placeholder
from scantrial.data.entries import Entry

SPLIT = re.compile(r"(?<![A-Za-z])(train|val|test)(ing|idation)?(set|data)?(?![a-z])", re.I)


class UnassignedScan(NamedTuple):
    """A scan, its path relative to the folder being imported, and its header's patient ID."""

    entry: Entry
    path: Path
    header_id: str | None


def name_patients(scans: Sequence[UnassignedScan]) -> int:
    """Give each entry its patient, and return for how many that was an assumption."""
    name_counts = Counter(scan.entry.name for scan in scans)
    folder_counts = Counter(scan.path.parent for scan in scans)
    header_ids = PatientIds()
    names_by_header: dict[str, str] = {}
    used_names: set[str] = set()
    assumed = 0
    for entry, path, header_id in scans:
        if is_placeholder(header_id or ""):
            header_id = None
        path_id = _read_patient_from_path(path)
        if not (path_id or header_id):
            assumed += 1
        folder = path.parent
        if path_id:
            name = path_id
        elif name_counts[entry.name] == 1:
            name = entry.name
        else:
            # p1/flair, p2/flair, ... are folders of patients; train/1, val/1 are not.
            is_patient_folder = (
                bool(folder.name)
                and name_counts[entry.name] >= folder_counts[folder]
                and not SPLIT.search(folder.name)
            )
            name = (folder if is_patient_folder else folder / entry.name).as_posix()
        if header_id:  # scans with one ID are one patient, who takes the first scan's name
            if name in used_names and not path_id:
                name = path.as_posix()
            name = names_by_header.setdefault(header_ids.add(header_id), name)
            used_names.add(name)
        entry.patient = name
    return assumed


def merge_spellings(entries: Sequence[Entry]) -> int:
    """Make one patient of `p07`, `P7` and `p_7`, and return how many entries that renamed."""
    ids = PatientIds()
    renamed = 0
    for entry in entries:
        if (first := ids.add(entry.patient)) != entry.patient:
            entry.patient = first
            renamed += 1
    return renamed


def _read_patient_from_path(path: Path) -> str:
    """Return the patient's ID if the path follows BIDS, M4Raw or CMRxRecon, and else nothing."""
    text = path.as_posix()
    if match := re.search(r"(?:^|/)(sub-[A-Za-z0-9]+|\d{10}(?=_(T1|T2|FLAIR|GRE)\d+\.h5$))", text):
        return match[1]
    if match := re.search(r"(?:^|/)(P\d{3})/[^/]+\.mat$", text):  # numbered anew in each set
        return "-".join([*re.findall(r"[A-Za-z]+Set|Center\d+", text), match[1]])
    return ""
