"""A folder of scans with no manifest."""

import os
import re
from collections import Counter
from functools import partial
from pathlib import Path

from scantrial.base.errors import InputError
from scantrial.base.files import without_folders
from scantrial.data.entries import (
    MASK_WORDS,
    Entry,
    Listing,
    SliceLabels,
    file_entry,
    file_identity,
)
from scantrial.data.formats import format_of, reading, stem_of
from scantrial.data.formats.options import ReadOptions
from scantrial.data.layouts import acdc, brats
from scantrial.data.layouts.patients import SPLIT, Found, merge_spellings, name_patients
from scantrial.data.scan import Scan
from scantrial.data.store import is_stored_scan
from scantrial.data.targets import LESION

LAYOUTS = (acdc.entry, brats.entry)  # each takes one folder and its files
MOST_FILES = 2_000_000
_MASK = re.compile(rf"(.*?)[_.-]?({MASK_WORDS})s?", re.IGNORECASE)
_MASK_FOLDER = re.compile(rf"({MASK_WORDS})s?(Tr|Ts)?", re.IGNORECASE)
_ONE_EACH = (
    "{} scans did not say whose they were, and were told apart by their paths. If that split a "
    "patient in two, import with a manifest, or they may be both trained and tested on."
)
_RESPELLED = (
    "{} scans have names that differ from another's only in letter case, zeros or separators, and "
    "were taken for that patient's. If they are other patients', import with a manifest."
)


def list_folder(root: Path, options: ReadOptions) -> tuple[Listing, list[Path]]:
    """The scans under `root`, and its CSV files."""
    listing, tables = Listing(), []
    loose: list[tuple[Path, str]] = []
    for folder, files in _walk(root):
        tables += [file for file in files if file.suffix.lower() in (".csv", ".tsv")]
        try:
            case = next(filter(None, (layout(folder, files) for layout in LAYOUTS)), None)
        except InputError as error:
            listing.skip(folder.name, without_folders(str(error), files))
            continue
        if case:
            listing.entries.append(_with_split(case, root, folder))
        else:
            loose += [(file, name) for file in files if (name := format_of(file))]

    found = _files([f for f, name in loose if name != "dicom"], root, options, listing)
    found += _series([f for f, name in loose if name == "dicom"], root, listing)
    if assumed := name_patients(found):
        listing.notes.append(_ONE_EACH.format(assumed))
    listing.entries += [_with_split(entry, root, root / path.parent) for entry, path, _ in found]
    if respelled := merge_spellings(listing.entries):
        listing.notes.append(_RESPELLED.format(respelled))
    return listing, tables


def _walk(root: Path) -> list[tuple[Path, list[Path]]]:
    folders, count, seen = [], 0, set()
    for parent, children, names in os.walk(root, followlinks=True):
        folder = Path(parent)
        # Not round a loop of links, nor into what scantrial itself wrote. A cohort may share
        # its folder with the user's scans.
        markers = {child for child in children if child.startswith(".scantrial-")}
        if folder.resolve() in seen or markers - {".scantrial-cohort"} or is_stored_scan(folder):
            children.clear()
            continue
        seen.add(folder.resolve())
        children[:] = sorted(child for child in children if not child.startswith("."))
        if (count := count + len(names)) > MOST_FILES:
            raise InputError(f"{root} is over the limit of {MOST_FILES:,} files. Give a subfolder.")
        files = [folder / name for name in sorted(names) if not name.startswith(".")]
        folders.append((folder, [file for file in files if file.is_file()]))
    return folders


def _pair_masks(files: list[Path], root: Path, listing: Listing) -> dict[Path, Path | None]:
    """Each image with its mask, which lies beside it or in a folder of masks beside its own."""
    prefixes = {}
    for file in files:
        if match := _MASK.fullmatch(stem_of(file)):
            prefixes[file] = match[1]
        elif file.parent != root and _MASK_FOLDER.fullmatch(file.parent.name):
            prefixes[file] = stem_of(file)
    mask_of: dict[Path, Path | None] = {file: None for file in files if file not in prefixes}
    starting: dict[tuple[Path, str], list[Path]] = {}
    for image in mask_of:  # p1_mask belongs to p1 or p1_flair, and not to p10
        stem = stem_of(image)
        for end in {0, len(stem), *(mark.start() for mark in re.finditer("[_.-]", stem))}:
            starting.setdefault((image.parent, stem[:end]), []).append(image)
            starting.setdefault((image.parent.parent / "*", stem[:end]), []).append(image)
    for mask, prefix in prefixes.items():
        apart = _MASK_FOLDER.fullmatch(mask.parent.name)
        owners = starting.get((mask.parent.parent / "*" if apart else mask.parent, prefix), [])
        if len(owners) == 1 and mask_of[owners[0]] is None and format_of(mask) == "nifti":
            mask_of[owners[0]] = mask
        else:
            reason = "it is named as a mask, but is not the NIfTI outline of one image."
            listing.skip(mask.relative_to(root).as_posix(), f"{reason} Use a manifest.")
    return mask_of


def _files(files: list[Path], root: Path, options: ReadOptions, listing: Listing) -> list[Found]:
    mask_of = _pair_masks(files, root, listing)
    outlined = any(mask_of.values())
    found: list[Found] = []
    for image, mask in mask_of.items():
        entry = file_entry("", image.relative_to(root).as_posix(), image, mask, options)
        if outlined:
            entry.slice_labels[LESION] = SliceLabels()
        patient = None
        if format_of(image) == "hdf5":
            from scantrial.data.formats import hdf5

            patient, acquisition = hdf5.patient_and_acquisition(image)
            entry.values |= {"acquisition": acquisition} if acquisition else {}
        found.append(Found(entry, image.relative_to(root), patient))
    return found


def _series(files: list[Path], root: Path, listing: Listing) -> list[Found]:
    if not files:
        return []
    from scantrial.data.formats import dicom

    def load(own: list[Path]) -> tuple[Scan, None]:
        with reading(own[0].parent):
            return dicom.read_series(own), None

    every, unreadable = dicom.find_series(files)
    for file in unreadable:
        listing.skip(file.relative_to(root).as_posix(), "it is not a whole DICOM file.")
    damaged = {file.parent for file in unreadable}
    per_folder = Counter(series.files[0].parent for series in every)
    found: list[Found] = []
    for series in every:
        folder = series.files[0].parent
        name = folder.resolve().name if per_folder[folder] == 1 else stem_of(series.files[0])
        source = f"{folder.relative_to(root).as_posix()}, series {series.number}"
        if folder in damaged:  # without its first file, every slice would be numbered wrongly
            listing.skip(source, "a file in its folder is damaged. Copy or remove that file.")
            continue
        entry = Entry(
            "",
            source,
            file_identity(*series.files),
            partial(load, series.files),
            name=name,
            files=series.files,
        )
        found.append(Found(entry, series.files[0].relative_to(root), series.patient))
    return found


def _with_split(entry: Entry, root: Path, folder: Path) -> Entry:
    """Keep the official split that the folders' names give, as the column `split`."""
    for part in reversed([root.resolve().name, *folder.relative_to(root).parts]):
        if match := SPLIT.search(part):
            entry.values["split"] = match[1].lower().replace("val", "validation")
            break
    return entry
