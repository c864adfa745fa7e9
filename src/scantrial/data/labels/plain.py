"""A user's own table: a row for each patient or, with a `slice` column, for each slice."""

from pathlib import Path

from scantrial.base.errors import raise_problems
from scantrial.base.patient_ids import PatientIds
from scantrial.base.tables import PATIENT, folded, has_columns, read_table
from scantrial.data.columns import read_targets
from scantrial.data.entries import Entry, Listing, SliceLabels
from scantrial.data.targets import LESION


def add_labels(path: Path, listing: Listing) -> int:
    table = read_table(path, {"patient": [*PATIENT, "file", "image"]})
    columns = read_targets(table, ["slice", "scan", "file", "image"], listing)
    names = list(columns)
    by_slice, entries = "slice" in table, listing.entries
    taken = {
        name for entry in entries for name in (entry.values if by_slice else entry.slice_labels)
    }
    taken |= {LESION} if any(entry.mask for entry in entries) else set()
    problems = [f"the cohort already has '{n}'. Rename the column." for n in names if n in taken]
    raise_problems(path, problems)
    # An ID is first of all a patient's, and a file's name a file's.
    lookups = _lookups(entries)
    lookups = lookups if has_columns(path, {"patient": PATIENT}) else lookups[::-1]
    ids = PatientIds([*(entry.patient for entry in entries), *lookups[0], *lookups[1]])
    slices = table.indices("slice").tolist() if by_slice else []
    visits = table.indices("scan").tolist() if "scan" in table else []

    absent: dict[str, int] = {}
    labelled = set()
    for index, (row, key) in enumerate(table.cells["patient"].items()):
        own = next((found[folded(key)] for found in lookups if folded(key) in found), [])
        if not own:
            if near := ids.find(key):
                problems.append(f"row {row}: '{key}' is '{near}' elsewhere. Spell it the same.")
            absent.setdefault(key, row)
            continue
        if (visits[index] >= len(own)) if visits else (by_slice and len(own) > 1):
            problems.append(
                f"row {row}: this patient has {len(own)} scans. "
                "Say which in a 'scan' column, counting from 0 in the cohort's order."
            )
            continue
        for entry in [own[visits[index]]] if visits else own:
            labelled.add(id(entry))
            for name, column in columns.items():
                if by_slice:
                    labels = entry.slice_labels.setdefault(name, SliceLabels())
                    kept = labels.values.setdefault(slices[index], column[index])
                    labels.origin[slices[index]] = f"{path.name}, row {row},"
                else:
                    kept = entry.values.setdefault(name, column[index])
                if kept != column[index]:
                    what = "slice" if by_slice else "patient"
                    problems.append(f"row {row} gives a {what} a second '{name}'. Keep one.")
    raise_problems(path, list(dict.fromkeys(problems)))
    for row in absent.values() if labelled else []:
        listing.skip(f"{path.name}, row {row}", "no scan has this ID, so its labels are unused.")
    for entry in entries if by_slice and labelled else []:
        entry.slice_labels = {name: SliceLabels() for name in names} | entry.slice_labels
    return len(labelled)


def _lookups(entries: list[Entry]) -> list[dict[str, list[Entry]]]:
    """Scans by their patient, and by their file's name, its path or its patient's folder."""
    by_patient: dict[str, list[Entry]] = {}
    by_file: dict[str, list[Entry]] = {}
    for entry in entries:
        by_patient.setdefault(folded(entry.patient), []).append(entry)
        names = {entry.name, entry.image and entry.image.name, entry.source}
        if "/" in entry.patient:
            names.add(entry.patient.partition("/")[0])
        for name in {folded(name) for name in names if name}:
            by_file.setdefault(name, []).append(entry)
    # A name that several patients' files share says nothing.
    return [
        by_patient,
        {k: own for k, own in by_file.items() if len({e.patient for e in own}) == 1},
    ]
