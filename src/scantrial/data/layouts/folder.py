"""A folder of scans with no manifest: finding them, and telling whose they are."""

import os
import re
from collections import Counter
from functools import partial
from pathlib import Path

from scantrial.base.errors import InputError
from scantrial.data.entries import Entry, Listing, SliceLabels, file_entry, file_identity
from scantrial.data.formats import format_of, reading, stem_of
from scantrial.data.formats.options import ReadOptions
from scantrial.data.layouts import acdc, brats
from scantrial.data.scan import Scan
from scantrial.data.targets import LESION

LAYOUTS = (acdc.entry, brats.entry)  # each takes one folder and its files
MOST_FILES = 2_000_000
_MASK = re.compile(r"(.*?)[_.-]?(mask|seg|gt|label|lesion)s?", re.IGNORECASE)
_SPLIT = re.compile(r"(?<![A-Za-z])(train|val|test)(ing|idation)?(set|data)?(?![a-z])", re.I)
_ONE_EACH = (
    "{} scans did not say whose they were, and each was taken for another patient. If two share "
    "one, import with a manifest, or that patient may be both trained and tested on."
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
            listing.skip(folder.name, str(error))
            continue
        if case:
            listing.entries.append(_with_split(case, root, folder))
        else:
            loose += [(file, name) for file in files if (name := format_of(file))]

    found = _files([f for f, name in loose if name != "dicom"], root, options, listing)
    found += _series([f for f, name in loose if name == "dicom"], root, listing)
    names = Counter(entry.name for entry, *_ in found)
    patients: dict[str, str] = {}
    for entry, path, in_header in found:
        where = path.relative_to(root)
        entry.patient = in_path = _patient_in(where)
        if not in_path:  # files that share a name are told apart by their folders
            by_folder = names[entry.name] > 1 and where.parent != Path()
            entry.patient = where.parent.as_posix() if by_folder else entry.name
        if in_header:  # scans with one ID are one patient, who takes the first scan's name
            entry.patient = patients.setdefault(in_header, entry.patient)
        listing.entries.append(_with_split(entry, root, path.parent))
    if unknown := sum(not (header or _patient_in(p.relative_to(root))) for _, p, header in found):
        listing.notes.append(_ONE_EACH.format(unknown))
    return listing, tables


def _walk(root: Path) -> list[tuple[Path, list[Path]]]:
    folders, count, seen = [], 0, set()
    for parent, children, names in os.walk(root, followlinks=True):
        folder = Path(parent)
        # Not round a loop of links, nor into what scantrial itself wrote.
        if folder.resolve() in seen or any(c.startswith(".scantrial-") for c in children):
            children.clear()
            continue
        seen.add(folder.resolve())
        children[:] = sorted(child for child in children if not child.startswith("."))
        if (count := count + len(names)) > MOST_FILES:
            raise InputError(f"{root} is over the limit of {MOST_FILES:,} files. Give a subfolder.")
        files = [folder / name for name in sorted(names) if not name.startswith(".")]
        folders.append((folder, [file for file in files if file.is_file()]))
    return folders


Found = tuple[Entry, Path, str | None]  # with its file, and the header's patient ID


def _files(files: list[Path], root: Path, options: ReadOptions, listing: Listing) -> list[Found]:
    masks = {
        f: m[1] for f in files if format_of(f) == "nifti" and (m := _MASK.fullmatch(stem_of(f)))
    }
    images = [file for file in files if file not in masks]
    beside: dict[Path, list[Path]] = {}
    for image in images:
        beside.setdefault(image.parent, []).append(image)
    mask_of = {}
    for mask, prefix in masks.items():
        # p1_mask belongs to p1 or p1_flair, and not to p10.
        pattern = re.compile(rf"{re.escape(prefix)}([_.-].*)?" if prefix else ".*")
        owners = [f for f in beside.get(mask.parent, []) if pattern.fullmatch(stem_of(f))]
        if len(owners) == 1 and owners[0] not in mask_of:
            mask_of[owners[0]] = mask
        else:
            reason = "it is not plain which image this mask belongs to. Use a manifest."
            listing.skip(mask.relative_to(root).as_posix(), reason)

    found: list[Found] = []
    for image in images:
        entry = file_entry(
            "", image.relative_to(root).as_posix(), image, mask_of.get(image), options
        )
        if mask_of:
            entry.slice_labels[LESION] = SliceLabels()
        patient = None
        if format_of(image) == "hdf5":
            from scantrial.data.formats import hdf5

            patient, acquisition = hdf5.patient_and_acquisition(image)
            entry.values |= {"acquisition": acquisition} if acquisition else {}
        found.append((entry, image, patient))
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
    per_folder = Counter(series.files[0].parent for series in every)
    found: list[Found] = []
    for series in every:
        folder = series.files[0].parent
        name = folder.resolve().name if per_folder[folder] == 1 else stem_of(series.files[0])
        source = f"{folder.relative_to(root).as_posix()}, series {series.number}"
        entry = Entry(
            "", source, file_identity(*series.files), partial(load, series.files), name=name
        )
        found.append((entry, series.files[0], series.patient))
    return found


def _patient_in(path: Path) -> str:
    """The patient, where the path follows BIDS, M4Raw or CMRxRecon."""
    text = path.as_posix()
    if match := re.search(r"(?:^|/)(sub-[A-Za-z0-9]+|\d{10}(?=_(T1|T2|FLAIR|GRE)\d+\.h5$))", text):
        return match[1]
    if match := re.search(r"(?:^|/)(P\d{3})/", text):  # numbered anew in each set and centre
        return "-".join([*re.findall(r"[A-Za-z]+Set|Center\d+", text), match[1]])
    return ""


def _with_split(entry: Entry, root: Path, folder: Path) -> Entry:
    """Keep the official split that the folders' names give, as the column `split`."""
    for part in reversed([root.resolve().name, *folder.relative_to(root).parts]):
        if match := _SPLIT.search(part):
            entry.values["split"] = match[1].lower().replace("val", "validation")
            break
    return entry
