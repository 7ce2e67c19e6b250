"""Opening a database, bringing its schema up to date, and what differs between the two kinds."""

import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import URL, Connection, Engine, Table, create_engine, event, inspect, make_url, text
from sqlalchemy.dialects.sqlite import Insert
from sqlalchemy.dialects.sqlite import insert as sqlite_insert
from sqlalchemy.exc import ArgumentError, DBAPIError

from gputrim.common.config.root import Config
from gputrim.common.errors import GputrimError

SCHEMA_VERSION = "0001"
_MOST_PARAMETERS = 5000

T = TypeVar("T")


def open_engine(config: Config, *, create: bool) -> Engine:
    try:
        engine = _postgresql(config.store.url) if config.store.url else _sqlite(config, create)
        with engine.connect() as connection:
            version = _version(connection)
        if version != SCHEMA_VERSION:
            _migrate(engine, version)
    except DBAPIError as error:
        raise GputrimError(f"cannot open the store: {error.orig}") from error
    except OSError as error:
        raise GputrimError(f"cannot open the store {error.filename}: {error.strerror}") from error
    return engine


def _postgresql(address: str) -> Engine:
    try:
        url = make_url(address)
    except (ArgumentError, ValueError) as error:
        raise GputrimError("store.url: write it like postgresql://USER@HOST/DATABASE") from error
    if url.get_backend_name() not in ("postgresql", "postgres"):
        raise GputrimError("store.url: only postgresql:// is taken; leave it unset for SQLite")
    return create_engine(
        url.set(drivername="postgresql+psycopg"),
        pool_pre_ping=True,
        connect_args={"connect_timeout": 10},
    )


def _sqlite(config: Config, create: bool) -> Engine:
    path = config.sqlite_path
    if not create:
        path.stat()
    elif not path.exists():
        # Private from its first byte; SQLite gives its side files the same mode.
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
    engine = create_engine(URL.create("sqlite", database=str(path)), connect_args={"timeout": 30})

    @event.listens_for(engine, "connect")
    def tune(connection: Any, _record: object) -> None:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA journal_size_limit = 67108864")
        connection.execute("PRAGMA cache_size = -32768")

    return engine


def _version(connection: Connection) -> str | None:
    if not inspect(connection).has_table("alembic_version"):
        return None
    version: str | None = connection.scalar(text("SELECT version_num FROM alembic_version"))
    return version


def _migrate(engine: Engine, version: str | None) -> None:
    if version is not None and version > SCHEMA_VERSION:
        raise GputrimError(
            f"the store has format {version}, from a newer gputrim; this one reads up to "
            f"{SCHEMA_VERSION}. Upgrade gputrim. The store was not changed."
        )
    # Alembic takes longer to import than most commands take to run.
    from alembic import command
    from alembic.config import Config as AlembicConfig

    settings = AlembicConfig()
    folder = str(Path(__file__).with_name("migrations"))
    settings.set_main_option("script_location", folder.replace("%", "%%"))
    with engine.begin() as connection:
        # All or nothing, and one process at a time.
        take_turn(connection, "migrations")
        settings.attributes["connection"] = connection
        command.upgrade(settings, "head")


def take_turn(connection: Connection, subject: str) -> None:
    """As a transaction's first statement: others that name this subject wait until it ends."""
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    else:
        lock = zlib.crc32(f"gputrim {subject}".encode())
        connection.execute(text("SELECT pg_advisory_xact_lock(:id)"), {"id": lock})


def insert(connection: Connection, table: Table) -> Insert:
    """An INSERT with ON CONFLICT, which both databases spell alike."""
    if connection.dialect.name == "sqlite":
        return sqlite_insert(table)
    from sqlalchemy.dialects.postgresql import insert as postgresql_insert

    return postgresql_insert(table)  # type: ignore[return-value]


def upsert(connection: Connection, table: Table, rows: Sequence[dict[str, Any]]) -> None:
    if not rows:
        return
    statement = insert(connection, table)
    changed = {c.name: statement.excluded[c.name] for c in table.columns if not c.primary_key}
    connection.execute(statement.on_conflict_do_update(table.primary_key, set_=changed), rows)


def in_batches(values: Sequence[T]) -> Iterator[Sequence[T]]:
    """Pieces that stay under both databases' limits on parameters."""
    for start in range(0, len(values), _MOST_PARAMETERS):
        yield values[start : start + _MOST_PARAMETERS]
