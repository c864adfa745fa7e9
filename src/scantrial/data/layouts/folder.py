"""A folder of scans with no manifest."""

import os
import re
from collections import Counter
from functools import partial
from pathlib import Path

from scantrial.base.errors import InputError
from scantrial.base.files import strip_folders
from scantrial.data.entries import (
    MASK_WORDS,
    Entry,
    Listing,
    SliceLabels,
    file_entry,
    file_identity,
)
from scantrial.data.formats import format_of, naming_file_in_errors, stem_of
from scantrial.data.formats.options import ReadOptions
from scantrial.data.layouts import acdc, brats
from scantrial.data.layouts.patients import SPLIT, UnassignedScan, merge_spellings, name_patients
from scantrial.data.scan import Scan
from scantrial.data.store import is_stored_scan
from scantrial.data.targets import LESION

LAYOUTS = (acdc.find_entry, brats.find_entry)  # each takes one folder and its files
MAX_FILES = 2_000_000
_MASK = re.compile(rf"(.*?)[_.-]?({MASK_WORDS})s?", re.IGNORECASE)
_MASK_FOLDER = re.compile(rf"({MASK_WORDS})s?(Tr|Ts)?", re.IGNORECASE)
_ASSUMED_PATIENTS_NOTE = (
    "{} scans did not say whose they were, and were told apart by their paths. If that split a "
    "patient in two, import with a manifest, or they may be both trained and tested on."
)
_RESPELLED_NOTE = (
    "{} scans have names that differ from another's only in letter case, zeros or separators, and "
    "were taken for that patient's. If they are other patients', import with a manifest."
)


def list_folder(root: Path, options: ReadOptions) -> tuple[Listing, list[Path]]:
    """Return the scans under `root`, and the tables there."""
    listing, tables = Listing(), []
    dicom_files: list[Path] = []
    other_files: list[Path] = []
    for folder, files in _walk(root):
        tables += [file for file in files if file.suffix.lower() in (".csv", ".tsv")]
        try:
            case = next(filter(None, (layout(folder, files) for layout in LAYOUTS)), None)
        except InputError as error:
            listing.skip(folder.name, strip_folders(str(error), files))
            continue
        if case:
            listing.entries.append(_add_split(case, root, folder))
            continue
        for file in files:
            file_format = format_of(file)
            if file_format == "dicom":
                dicom_files.append(file)
            elif file_format:
                other_files.append(file)

    scans = _list_files(other_files, root, options, listing)
    scans += _list_series(dicom_files, root, listing)
    if assumed := name_patients(scans):
        listing.notes.append(_ASSUMED_PATIENTS_NOTE.format(assumed))
    listing.entries += [_add_split(entry, root, root / path.parent) for entry, path, _ in scans]
    if respelled := merge_spellings(listing.entries):
        listing.notes.append(_RESPELLED_NOTE.format(respelled))
    return listing, tables


def _walk(root: Path) -> list[tuple[Path, list[Path]]]:
    """Return each folder under `root` with its files, sorted and without hidden ones."""
    folders, file_count, visited = [], 0, set()
    for parent, children, names in os.walk(root, followlinks=True):
        folder = Path(parent)
        # Skip loops of links, and what scantrial wrote. A cohort's folder is still searched,
        # since it may also hold the user's scans.
        markers = {child for child in children if child.startswith(".scantrial-")}
        if folder.resolve() in visited or markers - {".scantrial-cohort"} or is_stored_scan(folder):
            children.clear()
            continue
        visited.add(folder.resolve())
        children[:] = sorted(child for child in children if not child.startswith("."))
        if (file_count := file_count + len(names)) > MAX_FILES:
            raise InputError(f"{root} is over the limit of {MAX_FILES:,} files. Give a subfolder.")
        files = [folder / name for name in sorted(names) if not name.startswith(".")]
        folders.append((folder, [file for file in files if file.is_file()]))
    return folders


def _pair_masks(files: list[Path], root: Path, listing: Listing) -> dict[Path, Path | None]:
    """Return each image's mask, which lies beside it or in a neighbouring folder of masks."""
    mask_prefixes = {}
    for file in files:
        if match := _MASK.fullmatch(stem_of(file)):
            mask_prefixes[file] = match[1]
        elif file.parent != root and _MASK_FOLDER.fullmatch(file.parent.name):
            mask_prefixes[file] = stem_of(file)
    mask_of: dict[Path, Path | None] = {file: None for file in files if file not in mask_prefixes}
    # Images are filed under each prefix that ends at a separator, since p1_mask belongs to p1 or
    # p1_flair and not to p10. The folder "*" stands for any neighbouring folder.
    images_by_prefix: dict[tuple[Path, str], list[Path]] = {}
    for image in mask_of:
        stem = stem_of(image)
        separators = (match.start() for match in re.finditer("[_.-]", stem))
        for end in {0, len(stem), *separators}:
            for folder in (image.parent, image.parent.parent / "*"):
                images_by_prefix.setdefault((folder, stem[:end]), []).append(image)
    for mask, prefix in mask_prefixes.items():
        is_in_mask_folder = _MASK_FOLDER.fullmatch(mask.parent.name)
        folder = mask.parent.parent / "*" if is_in_mask_folder else mask.parent
        images = images_by_prefix.get((folder, prefix), [])
        if len(images) == 1 and mask_of[images[0]] is None and format_of(mask) == "nifti":
            mask_of[images[0]] = mask
        else:
            reason = "it is named as a mask, but is not the NIfTI segmentation of one image."
            listing.skip(mask.relative_to(root).as_posix(), f"{reason} Use a manifest.")
    return mask_of


def _list_files(
    files: list[Path], root: Path, options: ReadOptions, listing: Listing
) -> list[UnassignedScan]:
    """List the scans that are one file each, with their masks."""
    mask_of = _pair_masks(files, root, listing)
    has_masks = any(mask_of.values())
    scans: list[UnassignedScan] = []
    for image, mask in mask_of.items():
        entry = file_entry("", image.relative_to(root).as_posix(), image, mask, options)
        if has_masks:
            entry.slice_labels[LESION] = SliceLabels()
        patient = None
        if format_of(image) == "hdf5":
            from scantrial.data.formats import hdf5

            patient, acquisition = hdf5.read_patient_and_acquisition(image)
            entry.values |= {"acquisition": acquisition} if acquisition else {}
        scans.append(UnassignedScan(entry, image.relative_to(root), patient))
    return scans


def _list_series(files: list[Path], root: Path, listing: Listing) -> list[UnassignedScan]:
    """List a scan for each series among these DICOM files."""
    if not files:
        return []
    from scantrial.data.formats import dicom

    def load(series_files: list[Path]) -> tuple[Scan, None]:
        with naming_file_in_errors(series_files[0].parent):
            return dicom.read_series(series_files), None

    all_series, unreadable = dicom.find_series(files)
    for file in unreadable:
        listing.skip(file.relative_to(root).as_posix(), "it is not a whole DICOM file.")
    damaged_folders = {file.parent for file in unreadable}
    series_counts = Counter(series.files[0].parent for series in all_series)
    scans: list[UnassignedScan] = []
    for series in all_series:
        folder = series.files[0].parent
        name = folder.resolve().name if series_counts[folder] == 1 else stem_of(series.files[0])
        source = f"{folder.relative_to(root).as_posix()}, series {series.number}"
        # Without its first file, every slice would be numbered wrongly.
        if folder in damaged_folders:
            listing.skip(source, "a file in its folder is damaged. Copy or remove that file.")
            continue
        entry = Entry(
            patient="",
            source=source,
            identity=file_identity(*series.files),
            load=partial(load, series.files),
            name=name,
            files=series.files,
        )
        scans.append(UnassignedScan(entry, series.files[0].relative_to(root), series.patient))
    return scans


def _add_split(entry: Entry, root: Path, folder: Path) -> Entry:
    """Keep the official split that the folders' names give, as the column `split`."""
    for part in reversed([root.resolve().name, *folder.relative_to(root).parts]):
        if match := SPLIT.search(part):
            entry.values["split"] = match[1].lower().replace("val", "validation")
            break
    return entry
