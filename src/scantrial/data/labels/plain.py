"""A user's own table: a row for each patient or, with a `slice` column, for each slice."""

from collections.abc import Iterable
from pathlib import Path

from scantrial.base.errors import raise_problems
from scantrial.base.patient_ids import PatientIds
from scantrial.base.tables import PATIENT_COLUMNS, Table, fold_case, has_columns, read_table
from scantrial.data.columns import read_targets
from scantrial.data.entries import Entry, Listing, SliceLabels
from scantrial.data.targets import LESION

_ID_COLUMNS = (*PATIENT_COLUMNS, "mrn")
_FILE_COLUMNS = ("file", "image")


def add_labels(path: Path, listing: Listing) -> int:
    """Label the entries, and return how many the table covers."""
    table, key_column = _read_keyed_table(path, listing.entries)
    columns = read_targets(table, ["slice", "scan", "file", "image"], listing)
    entries = listing.entries
    is_by_slice = "slice" in table
    # Beside masks, a patient's `lesion` says who is healthy, as it does in a manifest.
    has_masks = any(entry.mask for entry in entries)
    lesion_is_patients = has_masks and LESION in columns and not is_by_slice
    new_targets = set(columns) - {LESION} if lesion_is_patients else columns
    _refuse_existing_targets(path, sorted(new_targets), entries, is_by_slice)
    by_patient, by_file = _build_lookups(entries)
    # An ID is first of all a patient's, and a file's name a file's.
    if key_column not in _FILE_COLUMNS:
        scans_by_key = by_file | by_patient
        keys = [*by_patient, *by_file]
    else:
        scans_by_key = by_patient | by_file
        keys = [*by_file, *by_patient]
    ids = PatientIds([*(entry.patient for entry in entries), *keys])
    # The user cannot respell a header's ID, and a spreadsheet drops the zeros that lead it.
    header_ids = PatientIds(patient for entry in entries for patient in entry.header_ids)
    slices = table.indices("slice").tolist() if is_by_slice else []
    visits = table.indices("scan").tolist() if "scan" in table else []

    problems = []
    unmatched_rows: dict[str, int] = {}
    labelled = set()
    for index, (row, key) in enumerate(table.cells["patient"].items()):
        scans = scans_by_key.get(fold_case(key), [])
        if not scans and (header_id := header_ids.find(key)):
            scans = by_patient[fold_case(header_id)]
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
    if lesion_is_patients:
        for entry in entries:
            entry.settle_lesion_label()
    if is_by_slice:
        for entry in entries:
            entry.slice_labels = {name: SliceLabels() for name in columns} | entry.slice_labels
    return len(labelled)


def _read_keyed_table(path: Path, entries: list[Entry]) -> tuple[Table, str]:
    """Return a table whose column `patient` names the scans, and that column's own heading.

    A hospital's sheet may have the name under "Patient" and the ID under another heading, so the
    first column that matches a scan is taken.
    """
    headings = [*_ID_COLUMNS, *_FILE_COLUMNS, "id"]
    first = next((name for name in headings if has_columns(path, {name: [name]})), "patient")
    table = read_table(path, {first: [first]})
    by_patient, by_file = _build_lookups(entries)
    known = PatientIds([*by_patient, *by_file])
    present = [name for name in headings if name in table]
    matching = (name for name in present if any(map(known.find, table.cells[name].unique())))
    key_column = next(matching, first)
    cells = table.cells.drop(columns=list({"patient"} - {key_column}), errors="ignore")
    return Table(path, cells.rename(columns={key_column: "patient"})), key_column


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
        for patient in {fold_case(patient) for patient in (entry.patient, *entry.header_ids)}:
            by_patient.setdefault(patient, []).append(entry)
        names = {entry.name, entry.image and entry.image.name, entry.source, *entry.aliases}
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
