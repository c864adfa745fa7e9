"""Assesses the files that a scanner exports into a folder, once they are completely written."""

import os
import stat
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from scantrial.base.errors import InputError
from scantrial.base.files import digest
from scantrial.data.formats import dicom, format_of, read_scan
from scantrial.data.scan import Scan
from scantrial.serving.assembly import ReceivedScan
from scantrial.serving.assessment import Assessor
from scantrial.serving.completeness import check_count
from scantrial.serving.header import ScanHeader
from scantrial.serving.limits import ServerLimits
from scantrial.serving.playback import read_ismrmrd_messages
from scantrial.serving.privacy import log_unexpected_error, redact_parser_errors
from scantrial.serving.result import log_result
from scantrial.serving.store import ResultStore
from scantrial.serving.thumbnail import draw_thumbnail

_TEMPORARY_SUFFIXES = (".part", ".partial", ".filepart", ".tmp", ".crdownload", "~")
_GRACE_FACTOR = 6  # A scan that seems cut short gets this many settling times to be finished.


@dataclass
class _WatchedFile:
    """One version of a file in the folder.

    Attributes:
        fingerprint: changes when the file does, and tells nothing of its name.
        unchanged_since: when this version was first seen, in seconds of the monotonic clock.
        kind: None until the file has settled. "damaged" is DICOM whose series cannot be told.
        has_failed: whether its scan could not be read at the last try.
    """

    path: Path
    fingerprint: str
    size_bytes: int
    unchanged_since: float
    kind: Literal["dicom", "damaged", "raw", "other"] | None = None
    series_uid: str = ""
    has_failed: bool = False
    is_assessed: bool = False


class FolderWatcher:
    """Polls a folder and all folders below it, and changes nothing there.

    Attributes:
        is_failing: whether the last poll failed, or the folder is gone.
    """

    def __init__(self, folder: Path, assessor: Assessor, store: ResultStore) -> None:
        self.is_failing = False
        self._folder = folder
        self._assessor = assessor
        self._store = store
        self._settle_s = assessor.limits.settle_s
        self._files: dict[Path, _WatchedFile] = {}

    def run(self, stop: threading.Event) -> None:
        while not stop.wait(min(self._settle_s / 2, 1)):
            try:
                self.poll(time.monotonic(), stop.is_set)
                self.is_failing = not self._folder.is_dir()
            except Exception as error:
                if not self.is_failing:
                    log_unexpected_error(error)
                self.is_failing = True

    def poll(self, now: float, should_stop: Callable[[], bool] = lambda: False) -> None:
        """Assess each scan whose files have all stayed unchanged for long enough."""
        self._refresh_files(now)
        for files in self._find_settled_scans():
            unchanged_s = now - max(file.unchanged_since for file in files)
            is_last_try = unchanged_s >= _GRACE_FACTOR * self._settle_s
            has_failed = all(file.has_failed for file in files)
            if not should_stop() and (is_last_try or not has_failed):
                self._assess(files, is_last_try)

    def _refresh_files(self, now: float) -> None:
        files = {}
        for latest in _list_files(self._folder, now):
            file = self._files.get(latest.path)
            if file is None or file.fingerprint != latest.fingerprint:
                file = latest
                file.is_assessed = self._store.has_assessed(file.fingerprint)
            if file.kind is None and now - file.unchanged_since >= self._settle_s:
                _identify(file)
            files[file.path] = file
        self._files = files

    def _find_settled_scans(self) -> Iterator[list[_WatchedFile]]:
        """Yield the files of each scan that is new or changed, and is no longer being written."""
        files = self._files.values()
        # A file that has not settled, or is damaged, may belong to any series in its folder.
        busy_folders = {file.path.parent for file in files if file.kind is None}
        damaged = [file for file in files if file.kind == "damaged" and not file.is_assessed]
        files_by_series = defaultdict(list)
        for file in files:
            if file.kind == "raw" and not file.is_assessed:
                yield [file]
            elif file.kind == "dicom":
                files_by_series[file.series_uid].append(file)
        for series in files_by_series.values():
            folders = {file.path.parent for file in series}
            if folders.isdisjoint(busy_folders) and not all(file.is_assessed for file in series):
                yield series + [file for file in damaged if file.path.parent in folders]
        for file in damaged:  # Some have just been assessed with a series.
            if not file.is_assessed and file.path.parent not in busy_folders:
                yield [file]

    def _assess(self, files: list[_WatchedFile], is_last_try: bool) -> None:
        """Store a scan's result. If it seems cut short, that waits for the last try."""
        received = self._read(files)
        if any(_has_changed(file) for file in files):
            return
        is_final = is_last_try or not received.problem
        if is_final:
            result, _ = self._assessor.assess(self._assessor.start_result("folder"), received)
            fingerprints = [file.fingerprint for file in files]
            log_result(self._store.save(result, draw_thumbnail(received), fingerprints))
        for file in files:
            file.has_failed = bool(received.problem)
            file.is_assessed = is_final

    def _read(self, files: list[_WatchedFile]) -> ReceivedScan:
        paths = [file.path for file in files]
        limits = self._assessor.limits
        received = ReceivedScan()
        try:
            if sum(file.size_bytes for file in files) > limits.scan_bytes:
                raise InputError(f"The scan is over the limit of {limits.scan_bytes:,} bytes.")
            if any(file.kind == "damaged" for file in files):
                if files[0].kind == "dicom":  # The operator still needs to know which series it is.
                    with redact_parser_errors("A DICOM file"), dicom.suppress_warnings():
                        received.header = ScanHeader.from_dicom([dicom.open_dataset(paths[0])])
                raise InputError("The scan is incomplete: a DICOM file is cut short or damaged.")
            with redact_parser_errors("A file in the watched folder"):
                if files[0].kind == "dicom":
                    _read_dicom(received, paths, limits)
                elif (messages := read_ismrmrd_messages(paths[0])) is not None:
                    assembler = self._assessor.start_assembly()
                    for message in messages:
                        assembler.add(message)
                    return assembler.finish()
                else:
                    received.set_scan(_read_other_format(paths[0], self._assessor))
        except InputError as error:
            received.problem = str(error)
        return received


def _list_files(root: Path, now: float) -> Iterator[_WatchedFile]:
    """Yield the regular files below a folder, but for hidden and temporary ones."""
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        for name in names:
            if name.startswith(".") or name.lower().endswith(_TEMPORARY_SUFFIXES):
                continue
            if file := _stat_file(Path(folder, name), now):
                yield file


def _stat_file(path: Path, now: float) -> _WatchedFile | None:
    try:
        status = path.stat()
    except OSError:
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    fingerprint = digest(status.st_ino, status.st_size, status.st_mtime_ns)
    return _WatchedFile(path, fingerprint, status.st_size, now)


def _has_changed(file: _WatchedFile) -> bool:
    latest = _stat_file(file.path, file.unchanged_since)
    return latest is None or latest.fingerprint != file.fingerprint


def _identify(file: _WatchedFile) -> None:
    """Set a settled file's `kind`, and its series if it is DICOM."""
    try:
        file_format = format_of(file.path)
    except OSError:  # Its writer may have locked it. The next poll tries again.
        return
    if file_format != "dicom":
        file.kind = "raw" if file_format else "other"
        return
    series, unreadable = dicom.find_series([file.path])
    if not series:  # A DICOM report or index is readable, but holds no images.
        file.kind = "damaged" if unreadable else "other"
        return
    file.kind = "dicom"
    with dicom.suppress_warnings():
        dataset = dicom.open_dataset(file.path)
        file.series_uid = str(dataset.get("SeriesInstanceUID"))


def _read_dicom(received: ReceivedScan, paths: Sequence[Path], limits: ServerLimits) -> None:
    """Fill in a series' header, and then its scan. The header stays if the scan cannot be read."""
    image_count = pixel_count = 0
    with dicom.suppress_warnings():
        datasets = [dicom.open_dataset(path) for path in paths]
        received.header = ScanHeader.from_dicom(datasets)
        for dataset in datasets:
            frame_count = int(dataset.get("NumberOfFrames") or 1)
            image_count += frame_count
            pixel_count += frame_count * dataset.Rows * dataset.Columns
        expected_count = int(datasets[0].get("ImagesInAcquisition") or 0)
    limits.check_pixel_count(pixel_count)
    check_count("image", image_count, expected_count)
    try:
        received.set_scan(dicom.read_series(paths))
    except InputError as error:
        message = str(error)
        for path in paths:  # A file may be named after the patient.
            message = message.removeprefix(f"{path.name}: ")
        raise InputError(message) from None


def _read_other_format(path: Path, assessor: Assessor) -> Scan:
    try:
        return read_scan(path, trajectory_units=assessor.trajectory_units, seq=assessor.seq)
    except InputError:  # Its message names the file, and may quote from it.
        raise InputError(
            "A file in the watched folder cannot be read. Run scantrial inspect on the newest."
        ) from None
