"""Results in SQLite. Each is on disk before its client hears of it."""

import logging
import sqlite3
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from scantrial.base.errors import InputError
from scantrial.serving.result import Result

FILE, VERSION = "results.sqlite", 1
_SCHEMA = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
CREATE TABLE IF NOT EXISTS scans (
    id INTEGER PRIMARY KEY AUTOINCREMENT, received TEXT NOT NULL, model_version TEXT,
    status TEXT NOT NULL, result TEXT NOT NULL
);
CREATE TABLE IF NOT EXISTS watched (stamp TEXT PRIMARY KEY) WITHOUT ROWID;
PRAGMA user_version = {VERSION};
"""
_INTERRUPTED = "The server stopped before the scan was finished. Send it again."
_log = logging.getLogger(__name__)


class Store:
    """`failing` says whether the last write failed."""

    def __init__(self, folder: Path) -> None:
        self.failing = False
        self._lock, path = threading.Lock(), folder / FILE
        self._database = sqlite3.connect(path, check_same_thread=False)
        try:
            if self._query("PRAGMA user_version")[0][0] > VERSION:
                raise InputError(f"{path} was written by a newer scantrial. Upgrade scantrial.")
            self._database.executescript(_SCHEMA)
            for result in self._results("WHERE status = 'receiving'"):
                self.save(result.declined(_INTERRUPTED))
        except Exception as error:
            self.close()
            if isinstance(error, InputError):
                raise
            raise InputError(
                f"{path} is damaged or may not be written. Restore it, or choose another --out."
            ) from error

    def save(self, result: Result, stamps: Iterable[str] = ()) -> Result:
        """Add or replace a result, and note the watched files that it came from.

        If that fails the result is returned all the same, since the operator is waiting for it.
        """
        text = result.model_dump_json(exclude={"id"}, exclude_computed_fields=True)
        row = (result.id, result.received.isoformat(), result.model_version, result.status, text)
        try:
            with self._lock, self._database as database:
                number = database.execute("REPLACE INTO scans VALUES (?,?,?,?,?)", row).lastrowid
                database.executemany("REPLACE INTO watched VALUES (?)", zip(stamps))
        except sqlite3.Error as error:
            _log.error("A result could not be stored (%s). Check the free space.", error)
            self.failing = True
            return result
        self.failing = False
        return result.model_copy(update={"id": number})

    def recent(self, count: int) -> list[Result]:
        """The newest first."""
        return self._results("ORDER BY id DESC LIMIT ?", count)

    def get(self, number: int) -> Result | None:
        return next(iter(self._results("WHERE id = ?", number)), None)

    def has_read(self, stamp: str) -> bool:
        return bool(self._query("SELECT 1 FROM watched WHERE stamp = ?", stamp))

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def _results(self, clause: str, *values: object) -> list[Result]:
        rows = self._query(f"SELECT id, result FROM scans {clause}", *values)
        return [Result.model_validate_json(text).model_copy(update={"id": n}) for n, text in rows]

    def _query(self, statement: str, *values: object) -> list[Any]:
        with self._lock:
            return self._database.execute(statement, values).fetchall()
