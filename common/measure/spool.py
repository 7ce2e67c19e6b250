"""Samples that the service has not saved yet: in memory, and on disk while the service is away."""

import logging
import sqlite3
from collections import deque
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)

_MOST_IN_MEMORY_BYTES = 8 * 2**20
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class Spool:
    def __init__(self, path: Path, limit_mib: int) -> None:
        self._path = path
        self._limit_bytes = limit_mib * 2**20
        self._recent: deque[tuple[int, bytes]] = deque()
        self._recent_bytes = 0
        self._disk: sqlite3.Connection | None = None
        self.last_on_disk = 0
        self._warned = False
        if path.exists():
            rows = self._query("SELECT max(sequence) FROM samples")
            self.last_on_disk = (rows[0][0] or 0) if rows else 0

    def add(self, sequence: int, sample: bytes) -> None:
        self._recent.append((sequence, sample))
        self._recent_bytes += len(sample)
        if self._recent_bytes > _MOST_IN_MEMORY_BYTES:
            self.write_out()
        while self._recent_bytes > _MOST_IN_MEMORY_BYTES:  # the disk is full too
            self._drop_oldest()

    def after(self, sequence: int, most: int) -> list[tuple[int, bytes]]:
        stored = []
        if sequence < self.last_on_disk:
            query = "SELECT * FROM samples WHERE sequence > ? ORDER BY sequence LIMIT ?"
            stored = self._query(query, sequence, most)
        return (stored + [entry for entry in self._recent if entry[0] > sequence])[:most]

    def forget(self, until: int) -> None:
        while self._recent and self._recent[0][0] <= until:
            self._drop_oldest()
        if self.last_on_disk:
            self._query("DELETE FROM samples WHERE sequence <= ?", until)
            self.last_on_disk = self.last_on_disk if self.last_on_disk > until else 0

    def write_out(self) -> None:
        if not self._recent:
            return
        try:
            with self._open() as disk:
                disk.executemany("INSERT OR IGNORE INTO samples VALUES (?, ?)", self._recent)
                self._keep_within_limit(disk)
        except (sqlite3.Error, OSError) as error:
            self._failed(error)
            return
        self.last_on_disk = self._recent[-1][0]
        self._recent.clear()
        self._recent_bytes = 0

    def _keep_within_limit(self, disk: sqlite3.Connection) -> None:
        sizes = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        if disk.execute(sizes).fetchone()[0] > self._limit_bytes:
            disk.execute(
                "DELETE FROM samples WHERE sequence IN (SELECT sequence FROM samples "
                "ORDER BY sequence LIMIT (SELECT count(*) / 10 + 1 FROM samples))"
            )

    def _drop_oldest(self) -> None:
        self._recent_bytes -= len(self._recent.popleft()[1])

    def _query(self, statement: str, *values: int) -> list[tuple[int, bytes]]:
        try:
            with self._open() as disk:
                return disk.execute(statement, values).fetchall()
        except (sqlite3.Error, OSError) as error:
            self._failed(error)
            return []

    def _open(self) -> sqlite3.Connection:
        if self._disk is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                self._path.touch(mode=0o600, exist_ok=False)
            disk = sqlite3.connect(self._path, check_same_thread=False)  # one at a time
            disk.execute("PRAGMA auto_vacuum = FULL")
            disk.execute("CREATE TABLE IF NOT EXISTS samples (sequence INTEGER PRIMARY KEY, body)")
            self._disk = disk
        return self._disk

    def _failed(self, error: Exception) -> None:
        if getattr(error, "sqlite_errorcode", None) in _DAMAGED:
            # Otherwise it would stay unusable through every restart.
            if self._disk:
                self._disk.close()
            self._disk, self.last_on_disk = None, 0
            with suppress(OSError):
                self._path.unlink()
        if not self._warned:
            log.warning("cannot use the spool %s, so samples wait in memory: %s", self._path, error)
        self._warned = True
