"""The server's results, in SQLite. Each is on disk before its client hears of it.

A result that cannot be written is held in memory, where every reader finds it, until it can be.
"""

import logging
import sqlite3
import threading
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from scantrial.base.errors import InputError
from scantrial.serving.result import Result

_FILE = "results.sqlite"
_SCHEMA_VERSION = 1
# A scan with no row in `calls` or `thumbnails` has none, so older databases need no migration.
_SCHEMA = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
CREATE TABLE IF NOT EXISTS scans (
    id INTEGER PRIMARY KEY AUTOINCREMENT, received TEXT NOT NULL, model_version TEXT,
    status TEXT NOT NULL, result TEXT NOT NULL
);
CREATE TABLE IF NOT EXISTS watched (stamp TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS calls (id INTEGER PRIMARY KEY, dismissed TEXT);
CREATE TABLE IF NOT EXISTS thumbnails (id INTEGER PRIMARY KEY, png BLOB NOT NULL);
PRAGMA user_version = {_SCHEMA_VERSION};
"""
_BUSY_TIMEOUT_S = 0.25  # The operator waits no longer for another program's lock on the file.
_INTERRUPTED = "The server stopped before the scan was finished."
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Record:
    """A result, and what the operator's page keeps with it.

    Attributes:
        has_call: whether it raised a call to rescan or resend.
        dismissed: when someone dismissed that call.
        thumbnail: a PNG file.
        fingerprints: those of the watched files that it came from, until they are written.
    """

    result: Result
    has_call: bool = False
    dismissed: datetime | None = None
    thumbnail: bytes | None = None
    fingerprints: tuple[str, ...] = ()

    @property
    def is_open_call(self) -> bool:
        return self.has_call and self.dismissed is None


class ResultStore:
    """A folder's database of results, which threads may share.

    Opening it turns any scan that a crash cut off into a call to resend.

    Args:
        keeps_thumbnails: if False, no picture of a new scan is kept, on disk or in memory.

    Attributes:
        is_unreadable: whether the last read failed. Only what is in memory was then returned.
    """

    def __init__(self, folder: Path, keeps_thumbnails: bool = True) -> None:
        path = folder / _FILE
        self._keeps_thumbnails = keeps_thumbnails
        self.is_unreadable = False
        self._is_failing = False
        self._lock = threading.RLock()
        self._unwritten: dict[int, Record] = {}
        self._open_calls: dict[int, Record] = {}
        self._database = sqlite3.connect(path, _BUSY_TIMEOUT_S, check_same_thread=False)
        try:
            [(version,)] = self._database.execute("PRAGMA user_version")
            if version > _SCHEMA_VERSION:
                raise InputError(f"{path} was written by a newer scantrial. Upgrade scantrial.")
            self._database.executescript(_SCHEMA)
            [(self._last_id,)] = self._database.execute(
                "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'scans'"
            )
            self._open_calls = self._select("calls.id IS NOT NULL AND dismissed IS NULL")
            for record in self._select("status = 'receiving'").values():
                self.save(record.result.abstain(_INTERRUPTED, remedy="resend"))
        except Exception as error:
            self._database.close()
            if isinstance(error, InputError):
                raise
            raise InputError(
                f"{path} is damaged or may not be written. Restore it, or choose another --out."
            ) from error

    @property
    def unwritten_count(self) -> int:
        """How many results are in memory alone, because writing them failed."""
        with self._lock:
            return len(self._unwritten)

    def save(
        self, result: Result, thumbnail: bytes | None = None, fingerprints: Iterable[str] = ()
    ) -> Result:
        """Add or replace a result, and return it with its `id`, even if the write fails.

        Args:
            thumbnail, fingerprints: as in `Record`.
        """
        thumbnail = thumbnail if self._keeps_thumbnails else None
        with self._lock:
            if (scan_id := result.id) is None:
                scan_id = self._last_id = self._last_id + 1
            answered = None if result.status == "receiving" else datetime.now(UTC)
            result = result.model_copy(update={"id": scan_id, "answered": answered})
            self._put(scan_id, Record(result, result.rescan, None, thumbnail, tuple(fingerprints)))
        return result

    def set_dismissed(self, scan_id: int, is_dismissed: bool) -> None:
        """Dismiss a scan's call, or restore it. Doing either twice changes nothing."""
        with self._lock:
            record = self.get(scan_id)
            if record and record.has_call and record.is_open_call == is_dismissed:
                dismissed = datetime.now(UTC) if is_dismissed else None
                self._put(scan_id, replace(record, dismissed=dismissed))

    def flush(self) -> None:
        """Try to write the results that are in memory alone."""
        with self._lock:
            try:
                with self._database:
                    for scan_id, record in self._unwritten.items():
                        self._write(scan_id, record)
            except sqlite3.Error as error:
                if not self._is_failing:
                    _log.error("A result could not be stored (%s). Check the free space.", error)
                self._is_failing = True
            else:
                self._is_failing = False
                self._unwritten.clear()

    def list_records(
        self, count: int, before: int | None = None, until: datetime | None = None
    ) -> list[Record]:
        """Return the last `count` records, the newest first.

        Args:
            before: only scans with a lower `id`.
            until: only scans that were received before this time.
        """
        with self._lock:
            before = self._last_id + 1 if before is None else before
            until = (until or datetime.max.replace(tzinfo=UTC)).astimezone(UTC)
            condition = "scans.id < ? AND received < ? ORDER BY scans.id DESC LIMIT ?"
            records = self._try_select(condition, before, until.isoformat(), count)
            for scan_id, record in self._unwritten.items():
                if scan_id < before and record.result.received < until:
                    records[scan_id] = record
        return [records[scan_id] for scan_id in sorted(records, reverse=True)[:count]]

    def list_recent(self, count: int) -> list[Result]:
        """Return the last `count` results, the newest first."""
        return [record.result for record in self.list_records(count)]

    def list_open_calls(self) -> list[Record]:
        """Return the calls that nobody has dismissed, in the order in which they were raised."""
        with self._lock:
            calls = list(self._open_calls.values())
        return sorted(calls, key=lambda call: call.result.answered or call.result.received)

    def get(self, scan_id: int) -> Record | None:
        with self._lock:
            record = self._unwritten.get(scan_id) or self._open_calls.get(scan_id)
            return record or self._try_select("scans.id = ?", scan_id).get(scan_id)

    def has_assessed(self, fingerprint: str) -> bool:
        """Return whether a watched file already has a stored result."""
        return bool(self._query("SELECT 1 FROM watched WHERE stamp = ?", fingerprint))

    def close(self) -> None:
        with self._lock:
            self.flush()
            if self._unwritten:
                scan_ids = ", ".join(map(str, self._unwritten))
                _log.error("These scans' results were never stored, and are lost: %s.", scan_ids)
            self._database.close()

    def _put(self, scan_id: int, record: Record) -> None:
        self._unwritten[scan_id] = record
        if record.is_open_call:
            self._open_calls[scan_id] = record
        else:
            self._open_calls.pop(scan_id, None)
        self.flush()

    def _write(self, scan_id: int, record: Record) -> None:
        result, execute = record.result, self._database.execute
        result_json = result.model_dump_json(exclude={"id"}, exclude_computed_fields=True)
        row = scan_id, result.received.isoformat(), result.model_version, result.status, result_json
        execute("REPLACE INTO scans VALUES (?,?,?,?,?)", row)
        if record.has_call:
            dismissed = record.dismissed.isoformat() if record.dismissed else None
            execute("REPLACE INTO calls VALUES (?,?)", (scan_id, dismissed))
        if record.thumbnail:
            execute("REPLACE INTO thumbnails VALUES (?,?)", (scan_id, record.thumbnail))
        self._database.executemany("REPLACE INTO watched VALUES (?)", zip(record.fingerprints))

    def _try_select(self, condition: str, *values: object) -> dict[int, Record]:
        """Return what `_select` does, or nothing if the database cannot be read."""
        try:
            records = self._select(condition, *values)
        except sqlite3.Error:
            self.is_unreadable = True
            return {}
        self.is_unreadable = False
        return records

    def _select(self, condition: str, *values: object) -> dict[int, Record]:
        rows = self._query(
            "SELECT scans.id, result, calls.id IS NOT NULL, dismissed, png FROM scans "
            f"LEFT JOIN calls USING (id) LEFT JOIN thumbnails USING (id) WHERE {condition}",
            *values,
        )
        return {
            scan_id: Record(
                Result.model_validate_json(result_json).model_copy(update={"id": scan_id}),
                bool(has_call),
                datetime.fromisoformat(dismissed) if dismissed else None,
                thumbnail,
            )
            for scan_id, result_json, has_call, dismissed, thumbnail in rows
        }

    def _query(self, statement: str, *values: object) -> list[Any]:
        with self._lock:
            return self._database.execute(statement, values).fetchall()
