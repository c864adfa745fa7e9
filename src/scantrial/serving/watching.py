"""Assessing the files that a scanner exports into a folder, once they are whole."""

import math
import os
import stat
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pydicom

from scantrial.base.errors import InputError
from scantrial.base.files import digest
from scantrial.data.formats import dicom, format_of, read_scan
from scantrial.data.scan import Scan
from scantrial.serving.assessment import Assessor, log_fault, log_result
from scantrial.serving.facts import Facts
from scantrial.serving.intake import Arrival, unquoted
from scantrial.serving.playing import recorded
from scantrial.serving.store import Store

_UNFINISHED = (".part", ".partial", ".filepart", ".tmp", ".crdownload", "~")
_PATIENCE = 6  # a scan that looks cut short gets this many times as long to be finished
_UNREADABLE = "A file in the watched folder cannot be read. Run scantrial inspect on the newest."


@dataclass
class _File:
    """`stamp` changes when the file does, and tells nothing of its name."""

    stamp: str
    size: int
    since: float
    done: bool
    group: str | None = None  # a DICOM file's series; for any other, its stamp
    is_dicom: bool = False
    failed: bool = False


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
        files = self._files
        # Until a file has settled, its series is unknown, so it holds up its whole folder.
        busy = {path.parent for path, own in files.items() if now - own.since < self._settle_s}
        waiting = {path.parent for path, own in files.items() if not own.done}
        groups: dict[str, list[Path]] = {}
        for path, own in files.items():
            if path.parent in waiting and now - own.since >= self._settle_s:
                if own.group is None:
                    self._identify(path, own)
                groups.setdefault(own.group or "", []).append(path)
        groups.pop("", None)
        broken = {
            p.parent
            for p, own in files.items()
            if own.is_dicom and own.group == own.stamp and not own.done
        }
        for paths in groups.values():
            members = [files[path] for path in paths]
            quiet = now - max(own.since for own in members)
            last_chance = quiet >= _PATIENCE * self._settle_s
            folders = {path.parent for path in paths}
            held = members[0].is_dicom and (
                folders & busy or (folders & broken and not last_chance)
            )
            if held or all(own.done for own in members) or stopped():
                continue
            if last_chance or not all(own.failed for own in members):
                self._assess(paths, members, last_chance)

    def _update(self, now: float) -> None:
        found = {}
        for folder, inner, names in os.walk(self.folder):
            inner[:] = [name for name in inner if name[0] != "."]
            for name in names:
                path = Path(folder, name)
                if (
                    name[0] != "."
                    and not name.lower().endswith(_UNFINISHED)
                    and (own := _seen(path, now))
                ):
                    known = self._files.get(path)
                    if known is None or known.stamp != own.stamp:
                        known, own.done = own, self._store.has_read(own.stamp)
                    found[path] = known
        self._files = found

    def _identify(self, path: Path, file: _File) -> None:
        try:
            kind = format_of(path)
        except OSError:
            return
        file.is_dicom, file.group = kind == "dicom", file.stamp if kind else ""
        if file.is_dicom and file.size <= self._assessor.limits.scan_bytes:
            series, unreadable = dicom.find_series([path])
            if not unreadable:  # with no series it is a report or an index
                file.group = digest(str(_header(path).get("SeriesInstanceUID"))) if series else ""
        file.done |= not file.group

    def _assess(self, paths: list[Path], members: list[_File], last_chance: bool) -> None:
        arrival = self._read(paths, members)
        if any(
            getattr(_seen(path, 0), "stamp", "") != own.stamp
            for path, own in zip(paths, members, strict=True)
        ):
            return  # it changed while it was read
        if arrival.problem and not last_chance:
            for own in members:
                own.failed = True
            return
        result, _ = self._assessor.assess(self._assessor.begun(source="folder"), arrival)
        log_result(self._store.save(result, [own.stamp for own in members]))
        for own in members:
            own.done = True

    def _read(self, paths: list[Path], members: list[_File]) -> Arrival:
        arrival, most = Arrival(), self._assessor.limits.scan_bytes
        try:
            if sum(own.size for own in members) > most:
                raise InputError(f"it is over the limit of {most:,} bytes for one scan.")
            with unquoted("a file in the watched folder"):
                if members[0].is_dicom:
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


def _seen(path: Path, now: float) -> _File | None:
    try:
        status = path.stat()
    except OSError:
        return None
    stamp = digest(status.st_ino, status.st_size, status.st_mtime_ns)
    return _File(stamp, status.st_size, now, False) if stat.S_ISREG(status.st_mode) else None


def _header(path: Path) -> pydicom.Dataset:
    with dicom._quietly():
        header = pydicom.dcmread(path, stop_before_pixels=True)
        header.get("SeriesInstanceUID")
    return header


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
