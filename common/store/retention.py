"""Keeps the store from growing without bound."""

from typing import Any

from sqlalchemy import Column, ColumnElement, Connection, Delete, Engine, func, select

from gputrim.common.store import tables, totals
from gputrim.common.store.database import take_turn
from gputrim.common.store.forecast_cache import EVERY_WORKLOAD

# One call drops at most this stretch of the oldest records. So its transactions are short, and a
# service that starts with its clock years ahead does not empty the store.
MOST_AT_ONCE_S = 86400


def prune(engine: Engine, cluster: str, runs_before: float, details_before: float) -> None:
    runs, forecasts = tables.runs.c, tables.forecasts.c
    with engine.begin() as connection:
        take_turn(connection, "totals")
        expired = _expired(connection, cluster, runs.ended_at, runs_before, runs.closed == True)  # noqa: E712
        charges = connection.execute(expired.returning(*totals.CHARGE_COLUMNS))
        totals.adjust(connection, cluster, removed=charges.mappings())
        connection.execute(tables.totals.delete().filter_by(cluster=cluster, pieces=0))
    for age, before, *only in (
        (tables.vacancies.c.ended_at, runs_before),
        (tables.timelines.c.ended_at, max(runs_before, details_before)),
        (tables.decisions.c.at, details_before),
        (forecasts.at, details_before, forecasts.workload != EVERY_WORKLOAD),
    ):
        with engine.begin() as connection:
            connection.execute(_expired(connection, cluster, age, before, *only))


def _expired(
    connection: Connection,
    cluster: str,
    age: Column[Any],
    before: float,
    *only: ColumnElement[bool],
) -> Delete:
    these = (age.table.c.cluster == cluster, *only)
    oldest = connection.scalar(select(func.min(age)).where(*these)) or 0
    return age.table.delete().where(*these, age < min(before, oldest + MOST_AT_ONCE_S))
