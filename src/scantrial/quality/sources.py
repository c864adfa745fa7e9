"""The scans in the files, folders and cohorts that a user names."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from scantrial.base.errors import InputError
from scantrial.base.files import PathLike
from scantrial.data.cohort import Cohort
from scantrial.data.formats import SUFFIXES, read_scan
from scantrial.data.formats.options import ReadOptions
from scantrial.data.scan import Scan


class Source(NamedTuple):
    name: str
    read: Callable[[], Scan]


def scans_in(paths: Sequence[PathLike], options: ReadOptions) -> Iterator[Source]:
    """Nothing is read yet. In a folder, outlines are passed over and a DICOM series is one scan."""
    for path in map(Path, paths):
        if Cohort.is_at(path):
            cohort = Cohort(path)
            for index, member in enumerate(cohort.members):
                visit = f", visit {member.visit}" if member.visit else ""
                yield Source(f"{path}, {member.patient}{visit}", partial(cohort.scan, index))
        elif path.is_dir() and not options.get("part"):
            yield from _in_folder(path, options)
        else:
            yield Source(str(path), partial(read_scan, path, **options))


def _in_folder(folder: Path, options: ReadOptions) -> Iterator[Source]:
    from scantrial.data.layouts.folder import list_folder  # it imports pandas

    def refuse(name: str, reason: str) -> Scan:
        raise InputError(f"{name}: {reason}")

    def without_outlines(load: Callable[[], tuple[Scan, object]]) -> Scan:
        return load()[0]

    listing, _ = list_folder(folder, options)
    unread = [own for own in listing.skipped if "named as a mask" not in own.reason]
    if not listing.entries and not unread:
        raise InputError(f"{folder} holds no scan: no file ending in {', '.join(SUFFIXES)}.")
    for entry in listing.entries:
        name = (
            f"{folder}{entry.source[1:]}" if entry.source[0] == "." else str(folder / entry.source)
        )
        if entry.mask and entry.image:  # a bad outline is no reason to refuse its scan
            yield Source(name, partial(read_scan, entry.image, **options))
        else:
            yield Source(name, partial(without_outlines, entry.load))
    for skipped in unread:
        name = str(folder / skipped.source)
        yield Source(name, partial(refuse, name, skipped.reason))
