"""A manifest: a table with a row for each scan, and optionally a table of slice labels."""

import difflib
from functools import partial
from pathlib import Path

from scantrial.base.errors import InputError, raise_problems
from scantrial.base.tables import PATIENT, Table, read_table
from scantrial.data.building import Entry, SliceLabels, file_identity
from scantrial.data.cohort import Skipped
from scantrial.data.formats import read_scan, read_segmentation
from scantrial.data.scan import Scan
from scantrial.data.targets import LESION, Segmentation

NAMES = ("manifest.csv", "participants.csv", "participants.tsv")  # looked for in a folder
_MASK = ("mask", "masks", "segmentation", "seg", "lesion_mask", "mask_file", "mask_path")
# Never of use as targets, so never stored.
_IDENTIFYING = {*PATIENT, "name", "patient_name", "first_name", "last_name", "surname", "mrn"}
_IDENTIFYING |= {"birth_date", "date_of_birth", "dob", "address", "accession_number"}


def read_manifest(path: Path) -> list[Entry]:
    """One entry for each row. Every mistake that needs no scan to be opened is raised here."""
    table = read_table(path, {"patient": PATIENT, "image": ["image", "file", "path", "filename"]})
    table.refuse("patient", table.cells["patient"] == "", "Give each scan its patient's ID.")
    table.refuse("image", table.unknown("image"), "Give the scan's path, or remove the row.")
    _refuse_two_spellings(table)
    mask_column = next((name for name in _MASK if name in table), None)
    problems: list[str] = []
    images = _files(table, "image", problems)
    masks = _files(table, mask_column, problems) if mask_column else [None] * len(images)
    raise_problems(path, problems)
    names = [name for name in table.cells if name not in {"image", mask_column, *_IDENTIFYING}]
    columns = {name: table.values(name) for name in names}

    entries = []
    for index, (row, patient) in enumerate(table.cells["patient"].items()):
        image, mask = images[index], masks[index]
        assert image is not None
        entry = Entry(
            patient=patient,
            source=f"row {row}",
            identity=[file_identity(file) for file in (image, mask) if file],
            load=partial(load_files, image, mask),
            values={name: column[index] for name, column in columns.items()},
        )
        if mask_column:
            # Without a mask, slices are unknown, unless the row itself says `lesion = 0`.
            if LESION in entry.values:
                entry.values["patient_lesion"] = entry.values.pop(LESION)
            healthy = entry.values.get("patient_lesion") == 0
            entry.slice_labels[LESION] = SliceLabels(otherwise=0.0 if healthy else None)
        entries.append(entry)
    return entries


def load_files(image: Path, mask: Path | None) -> tuple[Scan, Segmentation | None]:
    """A scan, and its outlines on the same grid."""
    scan = read_scan(image)
    return scan, read_segmentation(mask, scan) if mask else None


def add_slice_labels(path: Path, entries: list[Entry]) -> list[Skipped]:
    """Give the entries the targets of a table with `patient` and `slice`; return rows unused."""
    table = read_table(path, {"patient": PATIENT, "slice": ["slice", "slice_index"]})
    names = [name for name in table.cells if name not in {"slice", "scan", *_IDENTIFYING}]
    taken = {name for entry in entries for name in (*entry.values, *entry.slice_labels)}
    problems = [f"the cohort already has '{n}'. Rename the column." for n in names if n in taken]
    if not names:
        problems.append("it has no column of labels. Add one for each target.")
    raise_problems(path, problems)
    scans: dict[str, list[Entry]] = {}
    for entry in entries:
        scans.setdefault(entry.patient.casefold(), []).append(entry)
        entry.slice_labels |= {name: SliceLabels() for name in names}
    unpadded = {entry.patient.lstrip("0").casefold(): entry.patient for entry in entries}
    slices = table.indices("slice").tolist()
    visits = table.indices("scan").tolist() if "scan" in table else None
    columns = {name: table.values(name) for name in names}

    absent: dict[str, int] = {}
    for index, (row, patient) in enumerate(table.cells["patient"].items()):
        own = scans.get(patient.casefold())
        if own is None:
            if near := unpadded.get(patient.lstrip("0").casefold()):
                problems.append(f"row {row}: '{patient}' is '{near}' elsewhere. Match the zeros.")
            absent.setdefault(patient, row)
        elif (len(own) > 1) if visits is None else (visits[index] >= len(own)):
            problems.append(
                f"row {row}: this patient has {len(own)} scans. "
                "Say which in a 'scan' column, counting from 0 in the manifest's order."
            )
        else:
            for name, column in columns.items():
                labels = own[visits[index] if visits else 0].slice_labels[name]
                if labels.values.setdefault(slices[index], column[index]) != column[index]:
                    problems.append(f"row {row} gives a slice a second '{name}'. Keep one.")
                labels.origin[slices[index]] = f"{path.name}, row {row},"
    raise_problems(path, problems)
    if len(absent) == table.cells["patient"].nunique():
        raise InputError(f"{path}: none of its patients is in the cohort. Use the same IDs.")
    reason = "no scan has this patient's ID, so the labels are unused."
    return [Skipped(source=f"{path.name}, row {row}", reason=reason) for row in absent.values()]


def _refuse_two_spellings(table: Table) -> None:
    """`p7` and `P7` taken for two patients could put one person in two folds."""
    patients = table.cells["patient"]
    first = patients.groupby(patients.str.casefold().str.lstrip("0")).transform("first")
    remedy = "An earlier ID differs only in letter case or zeros. Spell one patient one way."
    table.refuse("patient", patients != first, remedy)


def _files(table: Table, column: str, problems: list[str]) -> list[Path | None]:
    files: list[Path | None] = []
    for (row, cell), unknown in zip(
        table.cells[column].items(), table.unknown(column), strict=True
    ):
        file = table.path.parent / Path(cell.replace("\\", "/")).expanduser()
        files.append(None if unknown else file)
        if not unknown and not file.exists():
            hint = "Paths are relative to the manifest."
            if len(problems) < 12 and file.parent.is_dir():
                beside = [other.name for other in file.parent.iterdir()]
                if near := difflib.get_close_matches(file.name, beside, n=1):
                    hint = f"Did you mean '{near[0]}'?"
            problems.append(f"row {row}: the {column} '{cell}' does not exist. {hint}")
    return files
