"""The scans and labels that an import has listed, before any scan is read."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from scantrial.base.errors import InputError, format_list
from scantrial.base.files import strip_folders
from scantrial.data.cohort import Skipped, printable
from scantrial.data.formats import (
    companions_of,
    main_file_of,
    read_scan,
    read_segmentation,
    stem_of,
)
from scantrial.data.formats.options import ReadOptions, identify_sequence
from scantrial.data.pseudonyms import Redactor
from scantrial.data.scan import Scan
from scantrial.data.targets import LESION, Box, Segmentation, Value
from scantrial.data.volume import Provenance, Volume, combine_contrasts, provenance_of

MASK_WORDS = "mask|msk|seg|segmentation|gt|roi|label|lesion"  # in the names of mask files


@dataclass
class SliceLabels:
    """A slice target's values for one scan, before its number of slices is known.

    Attributes:
        values: the labels, by slice index.
        default: the label of every other slice.
        origin: where each value was read, such as "labels.csv, row 4,", for error messages.
    """

    values: dict[int, Value] = field(default_factory=dict)
    default: Value = None
    origin: dict[int, str] = field(default_factory=dict)

    def to_list(self, num_slices: int) -> list[Value]:
        return [self.values.get(index, self.default) for index in range(num_slices)]


@dataclass
class Entry:
    """A scan to be imported.

    Attributes:
        source: how messages name it, such as "row 4".
        identity: a JSON value that changes whenever the content may have. A scan that is already
            stored under it is not read again.
        load: reads or generates the scan and its segmentation.
        values: the patient-level labels, by target.
        slice_labels: the slice-level labels, by target. A segmentation overrides those of `lesion`.
        name: what label tables call its file.
        boxes: returns each target's bounding boxes, given the number of rows in the image.
        files: every file that it is read from. A generated scan has none.
        header_ids: its headers' patient IDs, by which label tables may know it. Never stored.
        aliases: other names by which they may, such as those of its folders. Never stored.
        numbering_doubt: why a table's slice numbers cannot be trusted, as the end of a sentence.
        read_provenance: returns what its files say of the scan that `load` gave.
    """

    patient: str
    source: str
    identity: object
    load: Callable[[], tuple[Scan, Segmentation | None]]
    values: dict[str, Value] = field(default_factory=dict)
    slice_labels: dict[str, SliceLabels] = field(default_factory=dict)
    name: str = ""
    image: Path | None = None
    mask: Path | None = None
    boxes: Callable[[int], dict[str, list[Box]]] = lambda rows: {}
    files: Sequence[Path] = ()
    header_ids: Collection[str] = ()
    aliases: Collection[str] = ()
    numbering_doubt: str = ""
    read_provenance: Callable[[Scan], Provenance] = provenance_of

    def settle_lesion_label(self) -> None:
        """Keep a patient's `lesion` apart from its slices'. If it is 0, they need no mask."""
        if LESION in self.values:
            self.values[f"patient_{LESION}"] = self.values.pop(LESION)
        if self.values.get(f"patient_{LESION}") == 0:
            self.slice_labels.setdefault(LESION, SliceLabels()).default = 0.0


@dataclass
class Listing:
    """A source's scans, what it left out, and what a trial on it should be told.

    Attributes:
        inputs: the tables and other files that were read, apart from the entries' own.
        keep_columns: the columns to store even if they are not plainly targets.
        table_columns: the columns of the tables read so far.
        series: what the user chose of each examination's series, if anything.
        segments: likewise, of each mask's named structures.
    """

    entries: list[Entry] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    inputs: list[Path] = field(default_factory=list)
    keep_columns: Collection[str] = ()
    table_columns: set[str] = field(default_factory=set)
    series: Sequence[str] = ()
    segments: Sequence[str] = ()

    def skip(self, source: str, reason: str) -> None:
        self.skipped.append(Skipped(source=source, reason=reason))


def file_entry(
    patient: str,
    source: str,
    image: Path,
    mask: Path | None,
    options: ReadOptions,
    segments: Sequence[str] = (),
) -> Entry:
    """Return the entry for a scan's file, and for its mask if it has one."""
    image, mask = main_file_of(image), mask and main_file_of(mask)
    masks = [mask] if mask else []
    files = _with_companions([image, *masks])
    set_options = {name: value for name, value in options.items() if value is not None}
    if (seq := options.get("seq")) is not None:
        set_options["seq"] = identify_sequence(seq)
    return Entry(
        patient,
        source,
        identity=[file_identity(*files), set_options, list(segments)],
        load=partial(_load, image, masks, options, segments),
        name=printable(stem_of(image)),
        image=image,
        mask=mask,
        files=files,
        read_provenance=partial(_read_provenance, image, options),
    )


def contrasts_entry(
    patient: str,
    source: str,
    contrasts: Mapping[str, tuple[Sequence[Path], Callable[[], Volume]]],
    masks: Sequence[Path],
    segments: Sequence[str],
    redactor: Redactor | None = None,
) -> Entry:
    """Return the entry for a scan whose contrasts are read one by one.

    Args:
        contrasts: by name, each one's files and reader. An only contrast's name may be empty.
        masks: the scan's masks, which must agree if there are several.
        segments: the structures to read from them.
        redactor: hides the names of files and folders in the message of an error.
    """
    images = [file for files, _ in contrasts.values() for file in files]
    files = _with_companions([*images, *masks])
    readers = {name: read for name, (_, read) in contrasts.items()}

    def load() -> tuple[Scan, Segmentation | None]:
        try:
            return load_contrasts(readers, masks, segments)
        except InputError as error:
            message = strip_folders(str(error), files)
            raise InputError(redactor.redact(message, files) if redactor else message) from None

    identity = [file_identity(*files), list(contrasts), list(segments)]
    return Entry(patient, source, identity, load, mask=next(iter(masks), None), files=files)


def load_contrasts(
    readers: Mapping[str, Callable[[], Volume]],
    masks: Sequence[Path] = (),
    segments: Sequence[str] = (),
) -> tuple[Scan, Segmentation | None]:
    """Read an examination's images as one scan, and its masks on that scan's grid."""
    volumes = {name: read() for name, read in readers.items()}
    (name, volume), *others = volumes.items()
    if others or (name and volume.voxels.shape[3] == 1):
        volume = combine_contrasts(volumes)
    scan = volume.to_scan()
    return scan, _read_masks(masks, scan, segments)


def file_identity(*paths: Path | None) -> object:
    """Return the path, size and time of change of these files, and of those in these folders."""
    files: list[Path] = []
    for path in filter(None, paths):
        files += sorted(path.rglob("*")) if path.is_dir() else [path]
    return [
        (str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns)
        for file in files
        if file.is_file()
    ]


def _with_companions(files: Sequence[Path]) -> list[Path]:
    return list(dict.fromkeys(part for file in files for part in (file, *companions_of(file))))


def _load(
    image: Path, masks: Sequence[Path], options: ReadOptions, segments: Sequence[str]
) -> tuple[Scan, Segmentation | None]:
    scan = read_scan(image, **options)
    return scan, _read_masks(masks, scan, segments)


def _read_masks(masks: Sequence[Path], scan: Scan, segments: Sequence[str]) -> Segmentation | None:
    """Read a scan's mask. Several may be copies in other formats, but not two opinions."""
    if not masks:
        return None
    first, *others = (read_segmentation(mask, scan, segments) for mask in masks)
    if any(not np.array_equal(other > 0, first > 0) for other in others):
        names = format_list([mask.name for mask in masks])
        raise InputError(f"its masks differ: {names}. Keep one, or merge them.")
    return first


def _read_provenance(image: Path, options: ReadOptions, scan: Scan) -> Provenance:
    """Return what an image's file said, or else the timing and field in a raw file's header."""
    if scan.simulated:
        return provenance_of(scan)
    from scantrial.data.formats import sequence_settings  # it imports h5py and pydicom

    try:
        stated = sequence_settings.read_settings(image, scan.format, options)
    except InputError:  # the samples are sound, and of use without it
        return Provenance()
    stated = sequence_settings.with_played_settings(stated, scan)
    count = scan.kspace.shape[1]
    settings = tuple(
        {
            name: values[contrast if len(values) == count else 0]
            for name in sequence_settings.SETTINGS
            if (values := stated.get(name))
        }
        for contrast in range(count)
    )
    return Provenance(header_settings=settings if any(settings) else ())
