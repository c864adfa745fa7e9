"""A folder of scans with no manifest."""

from pathlib import Path

from scantrial.base.errors import InputError
from scantrial.base.files import strip_folders
from scantrial.data.entries import Entry, Listing, SliceLabels, file_entry
from scantrial.data.formats.options import ReadOptions
from scantrial.data.layouts import acdc, bids, brats, nnunet
from scantrial.data.layouts.mask_files import find_masks, pair_masks
from scantrial.data.layouts.patients import SPLIT, UnassignedScan, merge_spellings, name_patients
from scantrial.data.layouts.walk import TABLE_SUFFIXES, FolderFiles, find_files
from scantrial.data.targets import LESION

LAYOUTS = (acdc.find_entry, brats.find_entry)  # each takes one folder and its files
_ASSUMED_PATIENTS_NOTE = (
    "{} scans did not say whose they were, and were told apart by their paths. If that split a "
    "patient in two, import with a manifest, or they may be both trained and tested on."
)
_RESPELLED_NOTE = (
    "{} scans have names that differ from another's only in letter case, zeros or separators, and "
    "were taken for that patient's. If they are other patients', import with a manifest."
)


def list_folder(root: Path, options: ReadOptions, listing: Listing) -> FolderFiles:
    """Add the scans under `root` to a listing, and return the files with those that are left."""
    files = find_files(root)
    unassigned: list[UnassignedScan] = []
    has_dicom = "dicom" in files.formats.values()
    if has_dicom:
        from scantrial.data.layouts import pacs  # pydicom is slow to import

        if part := options.get("part"):
            listing.series = listing.series or [part]
        unassigned += pacs.list_export(files, listing)
    bids.list_dataset(files, listing)
    if listing.series and not has_dicom and not listing.entries:
        raise InputError(
            f"--series chooses among DICOM or BIDS series, and {root} has none. Leave it out."
        )
    unassigned += nnunet.list_datasets(files, listing)
    _list_cases(files, listing)
    unassigned += _list_files(files, options, listing)

    if assumed := name_patients(unassigned):
        listing.notes.append(_ASSUMED_PATIENTS_NOTE.format(assumed))
    listing.entries += [scan.entry for scan in unassigned]
    for entry in listing.entries:
        _add_split(entry, files.root)
    if respelled := merge_spellings(listing.entries):
        listing.notes.append(_RESPELLED_NOTE.format(respelled))
    return files


def list_each_scan(root: Path, options: ReadOptions) -> Listing:
    """List every file or series under `root` as a scan of its own, whoever's it is."""
    files, listing = find_files(root), Listing()
    if "dicom" in files.formats.values():
        from scantrial.data.layouts import pacs

        pacs.list_each_series(files, listing)
    for mask in find_masks(files):
        files.pass_over(mask, "it is a mask.")
    for file in files.formats:
        listing.entries.append(file_entry("", files.name(file), file, None, options))
    files.list_unused(listing)
    return listing


def find_tables(files: FolderFiles) -> list[Path]:
    """Return the tables that no layout has taken."""
    return sorted(file for file in files.others if file.suffix.lower() in TABLE_SUFFIXES)


def _list_cases(files: FolderFiles, listing: Listing) -> None:
    """List the folders that are one examination each."""
    for folder, paths in files.by_folder().items():
        try:
            entries = (layout(folder, files, paths, listing) for layout in LAYOUTS)
            entry = next(filter(None, entries), None)
        except InputError as error:
            listing.skip(folder.name, strip_folders(str(error), paths))
            files.take(*paths)
            continue
        if entry:
            listing.entries.append(entry)
            files.take(*entry.files)


def _list_files(files: FolderFiles, options: ReadOptions, listing: Listing) -> list[UnassignedScan]:
    """List the scans that are one file each, with their masks."""
    mask_of = pair_masks(files)
    has_masks = any(mask_of.values())
    scans: list[UnassignedScan] = []
    for image, mask in mask_of.items():
        entry = file_entry("", files.name(image), image, mask, options, listing.segments)
        if has_masks:
            entry.slice_labels[LESION] = SliceLabels()
        patient = None
        if files.formats[image] == "hdf5":
            from scantrial.data.formats import hdf5

            patient, acquisition = hdf5.read_patient_and_acquisition(image)
            entry.values |= {"acquisition": acquisition} if acquisition else {}
            entry.header_ids = {patient} if patient else set()
        scans.append(UnassignedScan(entry, image.relative_to(files.root), patient))
    return scans


def _add_split(entry: Entry, root: Path) -> None:
    """Keep the official split that the folders' names give, as the column `split`."""
    for part in reversed([root.resolve().name, *entry.files[0].parent.relative_to(root).parts]):
        if match := SPLIT.search(part):
            entry.values.setdefault("split", match[1].lower().replace("val", "validation"))
            break
