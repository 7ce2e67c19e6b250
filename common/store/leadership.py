"""One acting service for each cluster in a store. The lock dies with its process."""

import fcntl
import os
import zlib
from contextlib import suppress
from typing import IO

from sqlalchemy import Connection, text
from sqlalchemy.exc import DBAPIError

from gputrim.common.store.store import Store


class Leadership:
    def __init__(self, store: Store) -> None:
        self._engine = store.engine
        self._lock_id = zlib.crc32(f"gputrim service {store.cluster}".encode())
        self._holder: IO[str] | Connection | None = None

    def hold(self) -> bool:
        """Takes the lock or confirms it. Raises DBAPIError while the database is away."""
        if isinstance(self._holder, Connection):
            try:
                self._holder.execute(text("SELECT 1"))
            except DBAPIError:
                self.release()  # the lock went with the connection
        if self._holder is None:
            sqlite = self._engine.dialect.name == "sqlite"
            self._holder = self._lock_file() if sqlite else self._lock_session()
        return self._holder is not None

    def release(self) -> None:
        holder, self._holder = self._holder, None
        if holder is not None:
            with suppress(DBAPIError):
                holder.close()

    def _lock_file(self) -> IO[str] | None:
        path = f"{self._engine.url.database}.{self._lock_id:x}.lock"
        file = open(path, "a", opener=_private)  # noqa: SIM115
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return None
        return file

    def _lock_session(self) -> Connection | None:
        connection = self._engine.connect().execution_options(isolation_level="AUTOCOMMIT")
        connection.detach()  # closing it must end the session, not return it to the pool
        if connection.scalar(text("SELECT pg_try_advisory_lock(:id)"), {"id": self._lock_id}):
            return connection
        connection.close()
        return None


def _private(path: str, flags: int) -> int:
    """Anyone who could open the lock file could keep the service from starting."""
    return os.open(path, flags, 0o600)
