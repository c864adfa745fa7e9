"""A user's own table: a row for each patient or, with a `slice` column, for each slice."""

from collections.abc import Iterable
from pathlib import Path

from scantrial.base.errors import raise_problems
from scantrial.base.patient_ids import PatientIds
from scantrial.base.tables import PATIENT_COLUMNS, fold_case, has_columns, read_table
from scantrial.data.columns import read_targets
from scantrial.data.entries import Entry, Listing, SliceLabels
from scantrial.data.targets import LESION


def add_labels(path: Path, listing: Listing) -> int:
    """Label the entries, and return how many the table covers."""
    table = read_table(path, {"patient": [*PATIENT_COLUMNS, "file", "image"]})
    columns = read_targets(table, ["slice", "scan", "file", "image"], listing)
    entries = listing.entries
    is_by_slice = "slice" in table
    _refuse_existing_targets(path, columns, entries, is_by_slice)
    by_patient, by_file = _build_lookups(entries)
    # An ID is first of all a patient's, and a file's name a file's.
    if has_columns(path, {"patient": PATIENT_COLUMNS}):
        scans_by_key = by_file | by_patient
        keys = [*by_patient, *by_file]
    else:
        scans_by_key = by_patient | by_file
        keys = [*by_file, *by_patient]
    ids = PatientIds([*(entry.patient for entry in entries), *keys])
    slices = table.indices("slice").tolist() if is_by_slice else []
    visits = table.indices("scan").tolist() if "scan" in table else []

    problems = []
    unmatched_rows: dict[str, int] = {}
    labelled = set()
    for index, (row, key) in enumerate(table.cells["patient"].items()):
        scans = scans_by_key.get(fold_case(key), [])
        if not scans:
            if spelling := ids.find(key):
                problems.append(f"row {row}: '{key}' is '{spelling}' elsewhere. Spell it the same.")
            unmatched_rows.setdefault(key, row)
            continue
        is_unclear = visits[index] >= len(scans) if visits else is_by_slice and len(scans) > 1
        if is_unclear:
            problems.append(
                f"row {row}: this patient has {len(scans)} scans. "
                "Say which in a 'scan' column, counting from 0 in the cohort's order."
            )
            continue
        if visits:
            scans = [scans[visits[index]]]
        for entry in scans:
            labelled.add(id(entry))
            for name, column in columns.items():
                if is_by_slice:
                    labels = entry.slice_labels.setdefault(name, SliceLabels())
                    first_value = labels.values.setdefault(slices[index], column[index])
                    labels.origin[slices[index]] = f"{path.name}, row {row},"
                else:
                    first_value = entry.values.setdefault(name, column[index])
                if first_value != column[index]:
                    level = "slice" if is_by_slice else "patient"
                    problems.append(f"row {row} gives a {level} a second '{name}'. Keep one.")
    raise_problems(path, list(dict.fromkeys(problems)))
    if not labelled:
        return 0
    for row in unmatched_rows.values():
        listing.skip(f"{path.name}, row {row}", "no scan has this ID, so its labels are unused.")
    if is_by_slice:
        for entry in entries:
            entry.slice_labels = {name: SliceLabels() for name in columns} | entry.slice_labels
    return len(labelled)


def _refuse_existing_targets(
    path: Path, names: Iterable[str], entries: list[Entry], is_by_slice: bool
) -> None:
    """Stop if a column is named as a target that masks give, or as one of the other level."""
    existing: set[str] = set()
    for entry in entries:
        existing.update(entry.values if is_by_slice else entry.slice_labels)
        if entry.mask:
            existing.add(LESION)
    clashes = [name for name in names if name in existing]
    raise_problems(
        path, [f"the cohort already has '{name}'. Rename the column." for name in clashes]
    )


def _build_lookups(entries: list[Entry]) -> tuple[dict[str, list[Entry]], dict[str, list[Entry]]]:
    """Return the scans by patient, and by their file's name, its path or its patient's folder."""
    by_patient: dict[str, list[Entry]] = {}
    by_file: dict[str, list[Entry]] = {}
    for entry in entries:
        by_patient.setdefault(fold_case(entry.patient), []).append(entry)
        names = {entry.name, entry.image and entry.image.name, entry.source}
        if "/" in entry.patient:
            names.add(entry.patient.partition("/")[0])
        for name in {fold_case(name) for name in names if name}:
            by_file.setdefault(name, []).append(entry)
    # A name that several patients' files share says nothing.
    by_unshared_name = {
        name: scans
        for name, scans in by_file.items()
        if len({entry.patient for entry in scans}) == 1
    }
    return by_patient, by_unshared_name
