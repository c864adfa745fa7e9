"""A manifest: a table with a row for each scan."""

import difflib
from pathlib import Path

from scantrial.base.errors import InputError, raise_problems
from scantrial.base.files import expanded
from scantrial.base.tables import PATIENT, Table, folded, has_columns, read_table
from scantrial.data.entries import Listing, SliceLabels, file_entry, target_columns
from scantrial.data.formats.options import ReadOptions
from scantrial.data.targets import LESION

_COLUMNS = {"patient": PATIENT, "image": ("image", "file", "path", "filename")}
_MASK = ("mask", "masks", "segmentation", "seg", "lesion_mask", "mask_file", "mask_path")


def find_manifest(folder: Path) -> Path | None:
    """The manifest that a folder holds, if any."""
    if (folder / "manifest.csv").is_file():
        return folder / "manifest.csv"
    tables = (folder / name for name in ("participants.csv", "participants.tsv"))
    return next((path for path in tables if path.is_file() and has_columns(path, _COLUMNS)), None)


def read_manifest(path: Path, options: ReadOptions) -> Listing:
    """One entry for each row. Every mistake that needs no scan to be opened is raised here."""
    table = read_table(path, _COLUMNS)
    table.refuse("patient", table.unknown("patient"), "Give each scan its patient's ID.")
    if "slice" in table:
        raise InputError(
            f"{path} has a column 'slice'. Give a manifest one row for each scan, "
            "and slice labels in a second table, with --labels."
        )
    _refuse_two_spellings(table)
    mask_column = next((name for name in _MASK if name in table), None)
    problems: list[str] = []
    images = _files(table, "image", problems)
    masks = _files(table, mask_column, problems) if mask_column else [None] * len(images)
    raise_problems(path, problems)
    columns = {name: table.values(name) for name in target_columns(table, "image", mask_column)}

    listing = Listing()
    for index, (row, patient) in enumerate(table.cells["patient"].items()):
        image, mask = images[index], masks[index]
        if image is None:
            listing.skip(f"row {row}", "it names no image.")
            continue
        entry = file_entry(patient, f"row {row}", image, mask, options)
        entry.values = {name: column[index] for name, column in columns.items()}
        if mask_column:
            # Without a mask, slices are unknown, unless the row itself says `lesion = 0`.
            if LESION in entry.values:
                entry.values["patient_lesion"] = entry.values.pop(LESION)
            healthy = entry.values.get("patient_lesion") == 0
            entry.slice_labels[LESION] = SliceLabels(otherwise=0.0 if healthy else None)
        listing.entries.append(entry)
    return listing


def _refuse_two_spellings(table: Table) -> None:
    """`p7` and `P7` taken for two patients could put one person in two folds."""
    patients = table.cells["patient"]
    first = patients.groupby(patients.map(folded).str.lstrip("0")).transform("first")
    remedy = "An earlier ID differs only in letter case or zeros. Spell one patient one way."
    table.refuse("patient", patients != first, remedy)


def _files(table: Table, column: str, problems: list[str]) -> list[Path | None]:
    files: list[Path | None] = []
    for (row, cell), unknown in zip(
        table.cells[column].items(), table.unknown(column), strict=True
    ):
        file = table.path.parent / expanded(cell.replace("\\", "/"))
        files.append(None if unknown else file)
        if not unknown and not file.exists():
            hint = "Paths are relative to the manifest."
            if len(problems) < 12 and file.parent.is_dir():
                beside = [other.name for other in file.parent.iterdir()]
                if near := difflib.get_close_matches(file.name, beside, n=1):
                    hint = f"Did you mean '{near[0]}'?"
            problems.append(f"row {row}: the {column} '{cell}' does not exist. {hint}")
    return files
