"""Assessing the files that a scanner exports into a folder, once they are whole."""

import math
import os
import stat
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pydicom

from scantrial.base.errors import InputError
from scantrial.base.files import digest
from scantrial.data.formats import dicom, format_of, read_scan
from scantrial.data.scan import Scan
from scantrial.serving.assessment import Assessor
from scantrial.serving.facts import Facts
from scantrial.serving.intake import Arrival, unquoted
from scantrial.serving.logs import log_fault, log_result
from scantrial.serving.playing import recorded
from scantrial.serving.store import Store

_UNFINISHED = (".part", ".partial", ".filepart", ".tmp", ".crdownload", "~")
_PATIENCE = 6  # a scan that looks cut short gets this many times as long to be finished
_UNREADABLE = "A file in the watched folder cannot be read. Run scantrial inspect on the newest."


@dataclass
class _File:
    """Attributes:
    stamp: changes when the file does, and tells nothing of its name.
    since: when it was first seen as it is now.
    kind: None until it has settled. "damaged" is DICOM whose series cannot be told.
    """

    path: Path
    stamp: str
    size: int
    since: float
    kind: Literal["dicom", "damaged", "raw", "other"] | None = None
    series: str = ""
    failed: bool = False
    done: bool = False


class Watcher:
    """Looks through a folder and all below it, and changes nothing there."""

    def __init__(self, folder: Path, assessor: Assessor, store: Store) -> None:
        self.folder, self.failing = folder, False
        self._assessor, self._store = assessor, store
        self._settle_s = assessor.limits.settle_s
        self._files: dict[Path, _File] = {}

    def run(self, stop: threading.Event) -> None:
        while not stop.wait(min(self._settle_s / 2, 1)):
            try:
                self.look(time.monotonic(), stop.is_set)
                self.failing = not self.folder.is_dir()
            except Exception as error:
                if not self.failing:
                    log_fault(error)
                self.failing = True

    def look(self, now: float, stopped: Callable[[], bool] = lambda: False) -> None:
        """One pass. It assesses each scan whose files have all stayed unchanged for long enough."""
        self._update(now)
        for files in self._scans():
            last_chance = now - max(own.since for own in files) >= _PATIENCE * self._settle_s
            if not stopped() and (last_chance or not all(own.failed for own in files)):
                self._assess(files, last_chance)

    def _update(self, now: float) -> None:
        found = {}
        for seen in _walk(self.folder, now):
            file = self._files.get(seen.path)
            if file is None or file.stamp != seen.stamp:
                file, seen.done = seen, self._store.has_read(seen.stamp)
            if file.kind is None and now - file.since >= self._settle_s:
                _identify(file)
            found[file.path] = file
        self._files = found

    def _scans(self) -> Iterator[list[_File]]:
        """The files of each scan that is new or has changed, and is no longer being written."""
        files, series = self._files.values(), defaultdict(list)
        # A file that has not settled, or is damaged, may belong to any series in its folder.
        busy = {own.path.parent for own in files if own.kind is None}
        damaged = [own for own in files if own.kind == "damaged" and not own.done]
        for own in files:
            if own.kind == "raw" and not own.done:
                yield [own]
            elif own.kind == "dicom":
                series[own.series].append(own)
        for members in series.values():
            folders = {own.path.parent for own in members}
            if not (folders & busy or all(own.done for own in members)):
                yield members + [own for own in damaged if own.path.parent in folders]
        yield from ([own] for own in damaged if not own.done and own.path.parent not in busy)

    def _assess(self, files: list[_File], last_chance: bool) -> None:
        arrival = self._read(files)
        if any((now := _seen(own.path, 0)) is None or now.stamp != own.stamp for own in files):
            return  # it changed while it was read
        if not arrival.problem or last_chance:
            result, _ = self._assessor.assess(self._assessor.begun(source="folder"), arrival)
            log_result(self._store.save(result, [own.stamp for own in files]))
        for own in files:
            own.failed = bool(arrival.problem)
            own.done = last_chance or not own.failed

    def _read(self, files: list[_File]) -> Arrival:
        paths = [own.path for own in files]
        arrival, most = Arrival(), self._assessor.limits.scan_bytes
        try:
            if sum(own.size for own in files) > most:
                raise InputError(f"it is over the limit of {most:,} bytes for one scan.")
            if files[-1].kind == "damaged":
                raise InputError("it is incomplete: a DICOM file is cut short or damaged.")
            with unquoted("a file in the watched folder"):
                if files[0].kind == "dicom":
                    _read_dicom(paths, arrival, most)
                elif (messages := recorded(paths[0])) is not None:
                    intake = self._assessor.intake()
                    for message in messages:
                        intake.add(message)
                    return intake.finish()
                else:
                    arrival.take(_read_other(paths[0], self._assessor.units))
        except InputError as error:
            arrival.problem = str(error)
        return arrival


def _walk(top: Path, now: float) -> Iterator[_File]:
    for folder, inner, names in os.walk(top):
        inner[:] = [name for name in inner if name[0] != "."]
        whole = (
            name for name in names if name[0] != "." and not name.lower().endswith(_UNFINISHED)
        )
        yield from filter(None, (_seen(Path(folder, name), now) for name in whole))


def _seen(path: Path, now: float) -> _File | None:
    try:
        status = path.stat()
    except OSError:
        return None
    stamp = digest(status.st_ino, status.st_size, status.st_mtime_ns)
    return _File(path, stamp, status.st_size, now) if stat.S_ISREG(status.st_mode) else None


def _identify(file: _File) -> None:
    try:
        kind = format_of(file.path)
    except OSError:  # such as one that its writer has locked
        return
    if kind != "dicom":
        file.kind = "raw" if kind else "other"
        return
    series, unreadable = dicom.find_series([file.path])
    file.kind = "dicom" if series else "damaged" if unreadable else "other"  # a report or an index
    if series:
        with dicom._quietly():
            header = pydicom.dcmread(file.path, stop_before_pixels=True)
            file.series = str(header.get("SeriesInstanceUID"))


def _read_other(path: Path, units: str | None) -> Scan:
    try:
        return read_scan(path, trajectory_units=units)
    except InputError:  # whose message names the file, and may quote it
        raise InputError(_UNREADABLE) from None


def _read_dicom(paths: Sequence[Path], arrival: Arrival, most_bytes: int) -> None:
    with dicom._quietly():
        headers = [pydicom.dcmread(path, stop_before_pixels=True) for path in paths]
        arrival.facts = Facts.from_dicom(headers[0])
        sizes = [(int(own.get("NumberOfFrames") or 1), own.Rows, own.Columns) for own in headers]
        promised = int(headers[0].get("ImagesInAcquisition") or 0)
    if 8 * (pixels := sum(map(math.prod, sizes))) > most_bytes:
        raise InputError(f"it has {pixels:,} pixels, over the limit of {most_bytes // 8:,}.")
    if (images := sum(size[0] for size in sizes)) < promised:
        raise InputError(f"it is incomplete: {images} of its {promised} images arrived.")
    try:
        arrival.take(dicom.read_series(paths))
    except InputError as error:
        cause = str(error)
        for path in paths:
            cause = cause.removeprefix(f"{path.name}: ")
        raise InputError(cause) from None
