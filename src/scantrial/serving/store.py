"""The server's results, in SQLite. Each is on disk before its client hears of it."""

import logging
import sqlite3
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from scantrial.base.errors import InputError
from scantrial.serving.result import Result

_FILE = "results.sqlite"
_SCHEMA_VERSION = 1
_SCHEMA = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
CREATE TABLE IF NOT EXISTS scans (
    id INTEGER PRIMARY KEY AUTOINCREMENT, received TEXT NOT NULL, model_version TEXT,
    status TEXT NOT NULL, result TEXT NOT NULL
);
CREATE TABLE IF NOT EXISTS watched (stamp TEXT PRIMARY KEY) WITHOUT ROWID;
PRAGMA user_version = {_SCHEMA_VERSION};
"""
_INTERRUPTED = "The server stopped before the scan was finished. Send it again."
_log = logging.getLogger(__name__)


class ResultStore:
    """A folder's database of results, which threads may share.

    Opening it turns any scan that a crash cut off into "cannot assess".

    Attributes:
        is_failing: whether the last write failed.
    """

    def __init__(self, folder: Path) -> None:
        path = folder / _FILE
        self.is_failing = False
        self._lock = threading.Lock()
        self._database = sqlite3.connect(path, check_same_thread=False)
        try:
            [(version,)] = self._query("PRAGMA user_version")
            if version > _SCHEMA_VERSION:
                raise InputError(f"{path} was written by a newer scantrial. Upgrade scantrial.")
            self._database.executescript(_SCHEMA)
            for result in self._select_results("WHERE status = 'receiving'"):
                self.save(result.abstain(_INTERRUPTED))
        except Exception as error:
            self.close()
            if isinstance(error, InputError):
                raise
            raise InputError(
                f"{path} is damaged or may not be written. Restore it, or choose another --out."
            ) from error

    def save(self, result: Result, fingerprints: Iterable[str] = ()) -> Result:
        """Add or replace a result, and return it with its `id`.

        If the write fails, the result is still returned, because the operator is waiting for it.

        Args:
            fingerprints: those of the watched files that the result came from.
        """
        result_json = result.model_dump_json(exclude={"id"}, exclude_computed_fields=True)
        received = result.received.isoformat()
        row = (result.id, received, result.model_version, result.status, result_json)
        try:
            with self._lock, self._database as database:
                scan_id = database.execute("REPLACE INTO scans VALUES (?,?,?,?,?)", row).lastrowid
                database.executemany("REPLACE INTO watched VALUES (?)", zip(fingerprints))
        except sqlite3.Error as error:
            _log.error("A result could not be stored (%s). Check the free space.", error)
            self.is_failing = True
            return result
        self.is_failing = False
        return result.model_copy(update={"id": scan_id})

    def list_recent(self, count: int) -> list[Result]:
        """Return the last `count` results, the newest first."""
        return self._select_results("ORDER BY id DESC LIMIT ?", count)

    def get(self, scan_id: int) -> Result | None:
        results = self._select_results("WHERE id = ?", scan_id)
        return results[0] if results else None

    def has_assessed(self, fingerprint: str) -> bool:
        """Return whether a watched file already has a result."""
        return bool(self._query("SELECT 1 FROM watched WHERE stamp = ?", fingerprint))

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def _select_results(self, clause: str, *values: object) -> list[Result]:
        rows = self._query(f"SELECT id, result FROM scans {clause}", *values)
        return [
            Result.model_validate_json(result_json).model_copy(update={"id": scan_id})
            for scan_id, result_json in rows
        ]

    def _query(self, statement: str, *values: object) -> list[Any]:
        with self._lock:
            return self._database.execute(statement, values).fetchall()
