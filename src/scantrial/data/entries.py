"""What an import has found and is yet to read."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from scantrial.data.cohort import Skipped
from scantrial.data.formats import read_scan, read_segmentation, stem_of
from scantrial.data.formats.options import ReadOptions
from scantrial.data.scan import Scan
from scantrial.data.targets import Box, Segmentation, Value

MASK_WORDS = "mask|msk|seg|segmentation|gt|roi|label|lesion"  # in the names of outlines' files


@dataclass
class SliceLabels:
    """A slice target's values for one scan, before the scan's length is known."""

    values: dict[int, Value] = field(default_factory=dict)
    otherwise: Value = None
    origin: dict[int, str] = field(default_factory=dict)  # where each value was read, for errors


@dataclass
class Entry:
    """A scan to be imported.

    Attributes:
        source: how to name it to the user, such as "row 4".
        identity: changes when its content may have; what is stored under it is reused.
        slice_labels: if these include `lesion`, a segmentation overrides that one's values.
        name: what label tables call its file.
        files: all that it is read from; none if it is generated.
        boxes: by target, given the height of the image.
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
    """The entry for a scan's file, and perhaps its outlines."""
    given = {name: value for name, value in options.items() if value is not None}
    identity = [file_identity(image, mask), given]
    load = partial(_load, image, mask, options)
    files = [image, mask] if mask else [image]
    return Entry(
        patient, source, identity, load, name=stem_of(image), image=image, mask=mask, files=files
    )


def file_identity(*paths: Path | None) -> object:
    """What changes when any of these files, or any file in these folders, does."""
    files = [f for p in paths if p for f in (sorted(p.rglob("*")) if p.is_dir() else [p])]
    return [
        (str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in files if f.is_file()
    ]


def _load(image: Path, mask: Path | None, options: ReadOptions) -> tuple[Scan, Segmentation | None]:
    scan = read_scan(image, **options)
    return scan, read_segmentation(mask, scan) if mask else None
