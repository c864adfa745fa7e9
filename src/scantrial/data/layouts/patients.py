"""Telling whose scans are whose, where no manifest says."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from scantrial.base.patient_ids import PatientIds
from scantrial.data.entries import Entry

SPLIT = re.compile(r"(?<![A-Za-z])(train|val|test)(ing|idation)?(set|data)?(?![a-z])", re.I)
_PLACEHOLDER = re.compile(r"(anon(ym\w*)?|unknown|none|removed|x+|0+|\W*)", re.IGNORECASE)


class Found(NamedTuple):
    """A scan, its path from the folder being imported, and its header's patient ID."""

    entry: Entry
    path: Path
    in_header: str | None


def name_patients(scans: Sequence[Found]) -> int:
    """Give each entry its patient, and return for how many that was an assumption."""
    sharing_name = Counter(scan.entry.name for scan in scans)
    in_folder = Counter(scan.path.parent for scan in scans)
    by_header: dict[str, str] = {}
    header_ids = PatientIds()
    names_given: set[str] = set()
    assumed = 0
    for entry, path, in_header in scans:
        folder, name = path.parent, _patient_in(path)
        in_header = None if _PLACEHOLDER.fullmatch(in_header or "") else in_header
        assumed += not (name or in_header)
        if not name and sharing_name[entry.name] == 1:
            name = entry.name
        elif not name:
            # p1/flair, p2/flair, ... are folders of patients; train/1, val/1 are not.
            own_folder = sharing_name[entry.name] >= in_folder[folder] and folder.name
            whole = folder if own_folder and not SPLIT.search(folder.name) else folder / entry.name
            name = whole.as_posix()
        if in_header:  # scans with one ID are one patient, who takes the first scan's name
            free = path.as_posix() if name in names_given and not _patient_in(path) else name
            name = by_header.setdefault(header_ids.add(in_header), free)
            names_given.add(name)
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


def _patient_in(path: Path) -> str:
    """The patient, where the path follows BIDS, M4Raw or CMRxRecon."""
    text = path.as_posix()
    if match := re.search(r"(?:^|/)(sub-[A-Za-z0-9]+|\d{10}(?=_(T1|T2|FLAIR|GRE)\d+\.h5$))", text):
        return match[1]
    if match := re.search(r"(?:^|/)(P\d{3})/[^/]+\.mat$", text):  # numbered anew in each set
        return "-".join([*re.findall(r"[A-Za-z]+Set|Center\d+", text), match[1]])
    return ""
