"""One cluster's runs, timelines, forecasts and small named states."""

import itertools
import json
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from sqlalchemy import ColumnElement, Connection, Engine, Table, bindparam, func, select, union

from gputrim.common.config.root import Config
from gputrim.common.records.codec import decode, encode
from gputrim.common.records.forecasts import Forecast
from gputrim.common.records.jobs import RunKey
from gputrim.common.records.runs import Run, Timeline
from gputrim.common.store import retention, tables, totals
from gputrim.common.store.database import (
    in_batches,
    open_engine,
    take_turn,
    upsert,
)
from gputrim.common.store.journal import Journal

IMPORTED_AT = "imported_at"
_IMPORT_BATCH = 5000  # short transactions, so that a running service is not kept waiting


@dataclass(slots=True)
class Changes:
    """What the service has learnt since it last saved. It is written whole or not at all."""

    open_runs: list[Run] = field(default_factory=list)
    closed_runs: list[Run] = field(default_factory=list)
    timelines: dict[RunKey, Timeline] = field(default_factory=dict)
    meters: dict[RunKey, str] = field(default_factory=dict)
    forecasts: dict[str, Forecast] = field(default_factory=dict)
    states: dict[str, object] = field(default_factory=dict)


class Store:
    def __init__(self, engine: Engine, cluster: str) -> None:
        self.engine = engine
        self.cluster = cluster
        self.journal = Journal(engine, cluster)
        self.totals = totals.Totals(engine, cluster)

    @classmethod
    def open(cls, config: Config, *, create: bool = True) -> Self:
        return cls(open_engine(config, create=create), config.cluster)

    def close(self) -> None:
        self.engine.dispose()

    def save(self, changes: Changes) -> None:
        runs = [
            self._run_row(run, changes.timelines.get(run.job.key), closed=is_closed)
            for is_closed, some in ((False, changes.open_runs), (True, changes.closed_runs))
            for run in some
        ]
        closed = [self._key(run.job.key) for run in changes.closed_runs]
        timelines = [
            self._key(run.job.key)
            | {"ended_at": run.job.ended_at, "record": zlib.compress(encode(timeline).encode(), 1)}
            for run in changes.closed_runs
            if (timeline := changes.timelines.get(run.job.key))
        ]
        meters = [self._key(key) | {"record": meter} for key, meter in changes.meters.items()]
        states = [
            {"cluster": self.cluster, "name": name, "record": json.dumps(value)}
            for name, value in changes.states.items()
        ]
        with self.engine.begin() as connection:
            self._write_runs(connection, runs, replace=True)
            upsert(connection, tables.timelines, timelines)
            upsert(connection, tables.meters, meters)
            if closed:
                match = [column == bindparam(column.name) for column in tables.meters.primary_key]
                connection.execute(tables.meters.delete().where(*match), closed)
            self._write_forecasts(connection, changes.forecasts)
            upsert(connection, tables.state, states)

    def save_runs(self, runs: Iterable[Run]) -> None:
        changes = Changes()
        for run in runs:
            (changes.open_runs if run.job.ended_at is None else changes.closed_runs).append(run)
        self.save(changes)

    def import_runs(self, runs: Iterable[Run]) -> int:
        """Adds the ended runs that are not here yet, and counts them."""
        added = 0
        ended = (run for run in runs if run.job.runtime_s is not None)
        while batch := list(itertools.islice(ended, _IMPORT_BATCH)):
            rows = [self._run_row(run, None, closed=True) for run in batch]
            with self.engine.begin() as connection:
                added += self._write_runs(connection, rows, replace=False)
        if added:
            self.put_state(IMPORTED_AT, time.time())
        return added

    def find_runs(self, job: str) -> list[Run]:
        """Every attempt with this raw id, label or array id, oldest first."""
        c = tables.runs.c
        # Filtering by cluster afterwards keeps the planner on each column's own index.
        columns = select(c.cluster, c.started_at, c.record)
        by_id = columns.where(c.cluster == self.cluster, c.job_id == job)
        query = union(by_id, columns.where(c.label == job), columns.where(c.array_id == job))
        rows = sorted(self._rows(query))
        return [decode(Run, record) for cluster, _, record in rows if cluster == self.cluster]

    def timeline(self, key: RunKey) -> Timeline | None:
        table = tables.timelines
        rows = self._rows(select(table.c.record).filter_by(**self._key(key)))
        return decode(Timeline, zlib.decompress(rows[0][0])) if rows else None

    def open_runs(self) -> list[Run]:
        query = select(tables.runs.c.record).filter_by(cluster=self.cluster, closed=False)
        return [decode(Run, record) for (record,) in self._rows(query)]

    def closed_among(self, keys: set[RunKey]) -> set[RunKey]:
        c, found = tables.runs.c, set()
        for ids in in_batches([key.job_id for key in keys]):
            query = select(c.closed, c.job_id, c.started_at).where(self._here(tables.runs))
            rows = self._rows(query.where(c.job_id.in_(ids)))
            found |= {RunKey(job_id, at) for closed, job_id, at in rows if closed}
        return found & keys

    def meters(self) -> dict[RunKey, str]:
        c = tables.meters.c
        query = select(c.job_id, c.started_at, c.record).where(self._here(tables.meters))
        return {RunKey(job_id, at): record for job_id, at, record in self._rows(query)}

    def closed_runs(self, *, most: int | None = None) -> Iterator[Run]:
        """The `most` latest, in order of ending."""
        c = tables.runs.c
        closed = select(c.ended_at).filter_by(cluster=self.cluster, closed=True)
        ended_after = -1.0
        if most is not None:
            beyond = self._rows(closed.order_by(c.ended_at.desc()).offset(most).limit(1))
            ended_after = beyond[0][0] if beyond else ended_after
        query = closed.with_only_columns(c.record).where(c.ended_at > ended_after)
        with self.engine.connect() as connection:
            streaming = connection.execution_options(yield_per=2000)
            for record in streaming.scalars(query.order_by(c.ended_at)):
                yield decode(Run, record)

    def forecast(self, key: str) -> Forecast | None:
        query = select(tables.forecasts.c.record).filter_by(cluster=self.cluster, workload=key)
        rows = self._rows(query)
        return decode(Forecast, rows[0][0]) if rows else None

    def forecasts(self, after: int, most: int) -> tuple[int, dict[str, str]]:
        """The revision to ask after next time, and the latest forecasts as JSON, oldest first."""
        c = tables.forecasts.c
        query = select(c.revision, c.workload, c.record).where(self._here(tables.forecasts))
        rows = self._rows(query.where(c.revision > after).order_by(c.revision.desc()).limit(most))
        return rows[0][0] if rows else after, {key: record for _, key, record in reversed(rows)}

    def get_state(self, name: str) -> Any:
        query = select(tables.state.c.record).filter_by(cluster=self.cluster, name=name)
        rows = self._rows(query)
        return json.loads(rows[0][0]) if rows else None

    def put_state(self, name: str, value: object) -> None:
        self.save(Changes(states={name: value}))

    def prune(self, *, runs_before: float, details_before: float) -> None:
        retention.prune(self.engine, self.cluster, runs_before, details_before)

    def _write_runs(
        self, connection: Connection, rows: Sequence[dict[str, Any]], *, replace: bool
    ) -> int:
        """Writes runs and moves the totals with them, so that each run counts once."""
        if not rows:
            return 0
        take_turn(connection, "totals")
        new = {(row["job_id"], row["started_at"]): row for row in rows}
        c = tables.runs.c
        stored = select(c.job_id, c.closed, *totals.CHARGE_COLUMNS).where(self._here(tables.runs))
        old = {
            (row.job_id, row.started_at): row._mapping
            for ids in in_batches(list({job_id for job_id, _ in new}))
            for row in connection.execute(stored.where(c.job_id.in_(ids)))
            if (row.job_id, row.started_at) in new
        }
        written = [row for key, row in new.items() if replace or key not in old]
        upsert(connection, tables.runs, written)
        totals.adjust(
            connection,
            self.cluster,
            added=[row for row in written if row["closed"]],
            removed=[row for row in old.values() if replace and row["closed"]],
        )
        return len(written)

    def _write_forecasts(self, connection: Connection, forecasts: Mapping[str, Forecast]) -> None:
        if not forecasts:
            return
        table, now = tables.forecasts, time.time()
        latest = connection.scalar(select(func.max(table.c.revision)).where(self._here(table)))
        # Seeded from the clock, so that it keeps rising even after every row has expired.
        shared = {"cluster": self.cluster, "revision": max((latest or 0) + 1, int(now)), "at": now}
        rows = [shared | {"workload": key, "record": encode(f)} for key, f in forecasts.items()]
        upsert(connection, table, rows)

    def _run_row(self, run: Run, timeline: Timeline | None, *, closed: bool) -> dict[str, Any]:
        job = run.job
        return {
            **self._key(job.key),
            **totals.charge_columns(run, timeline, time.time()),
            "ended_at": job.ended_at,
            "label": job.label or None,
            "array_id": job.array_id,
            "closed": closed,
            "record": encode(run),
        }

    def _key(self, key: RunKey) -> dict[str, Any]:
        return {"cluster": self.cluster, "job_id": key.job_id, "started_at": key.started_at}

    def _here(self, table: Table) -> ColumnElement[bool]:
        return table.c.cluster == self.cluster

    def _rows(self, query: Any) -> list[tuple[Any, ...]]:
        with self.engine.connect() as connection:
            return [tuple(row) for row in connection.execute(query)]
