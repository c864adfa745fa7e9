"""The scans and labels that an import has listed, before any scan is read."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from scantrial.data.cohort import Skipped
from scantrial.data.formats import read_scan, read_segmentation, stem_of
from scantrial.data.formats.options import ReadOptions, identify_sequence
from scantrial.data.scan import Scan
from scantrial.data.targets import Box, Segmentation, Value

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


@dataclass
class Listing:
    """A source's scans, what it left out, and what a trial on it should be told.

    Attributes:
        inputs: the tables and other files that were read, apart from the entries' own.
        keep_columns: the columns to store even if they are not plainly targets.
        table_columns: the columns of the tables read so far.
    """

    entries: list[Entry] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    inputs: list[Path] = field(default_factory=list)
    keep_columns: Collection[str] = ()
    table_columns: set[str] = field(default_factory=set)

    def skip(self, source: str, reason: str) -> None:
        self.skipped.append(Skipped(source=source, reason=reason))


def file_entry(
    patient: str, source: str, image: Path, mask: Path | None, options: ReadOptions
) -> Entry:
    """Return the entry for a scan's file, and for its mask if it has one."""
    set_options = {name: value for name, value in options.items() if value is not None}
    if (seq := options.get("seq")) is not None:
        set_options["seq"] = identify_sequence(seq)
    identity = [file_identity(image, mask), set_options]
    load = partial(_load, image, mask, options)
    files = [image, mask] if mask else [image]
    return Entry(
        patient, source, identity, load, name=stem_of(image), image=image, mask=mask, files=files
    )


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


def _load(image: Path, mask: Path | None, options: ReadOptions) -> tuple[Scan, Segmentation | None]:
    scan = read_scan(image, **options)
    return scan, read_segmentation(mask, scan) if mask else None
