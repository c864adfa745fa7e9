"""A manifest: a table with a row for each scan."""

from pathlib import Path

from scantrial.base.errors import InputError
from scantrial.base.tables import PATIENT_COLUMNS, has_columns, read_table
from scantrial.data.columns import read_targets
from scantrial.data.entries import Listing, SliceLabels, file_entry
from scantrial.data.formats.options import ReadOptions
from scantrial.data.targets import LESION

_COLUMNS = {"patient": PATIENT_COLUMNS, "image": ("image", "file", "path", "filename")}
_MASK_COLUMNS = ("mask", "masks", "segmentation", "seg", "lesion_mask", "mask_file", "mask_path")


def find_manifest(folder: Path) -> Path | None:
    """Return the manifest that a folder holds, if any."""
    for name in ("manifest.csv", "manifest.xlsx"):
        if (folder / name).is_file():
            return folder / name
    tables = (folder / name for name in ("participants.csv", "participants.tsv"))
    return next((path for path in tables if path.is_file() and has_columns(path, _COLUMNS)), None)


def read_manifest(path: Path, options: ReadOptions, listing: Listing) -> None:
    """List an entry for each row, and raise every mistake that shows without opening a scan."""
    if listing.series:
        raise InputError("--series is for a folder. With a manifest, choose a series with --part.")
    listing.inputs.append(path)
    table = read_table(path, _COLUMNS)
    table.refuse("patient", table.unknown("patient"), "Give each scan its patient's ID.")
    if "slice" in table:
        raise InputError(
            f"{path} has a column 'slice'. Give a manifest one row for each scan, "
            "and slice labels in a second table, with --labels."
        )
    remedy = "An earlier ID differs only in letter case. Spell one patient one way."
    table.refuse("patient", table.cells["patient"] != table.names("patient"), remedy)
    mask_column = next((name for name in _MASK_COLUMNS if name in table), None)
    images = table.paths("image").tolist()
    masks = table.paths(mask_column).tolist() if mask_column else [None] * len(images)
    columns = read_targets(table, ["image", mask_column], listing)

    for index, (row, patient) in enumerate(table.cells["patient"].items()):
        image, mask = images[index], masks[index]
        if image is None:
            listing.skip(f"row {row}", "it names no image.")
            continue
        entry = file_entry(patient, f"row {row}", image, mask, options, listing.segments)
        entry.values = {name: column[index] for name, column in columns.items()}
        if mask_column:
            entry.slice_labels[LESION] = SliceLabels()
            entry.settle_lesion_label()
        listing.entries.append(entry)
