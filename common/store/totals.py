"""Sums of GPU time over any period, without reading every run in it.

A closed run is added to running totals for each UTC day, and each block of days, that it spans.
A period is answered from the largest blocks that fit, and from the runs themselves for part-days
at its ends and for work that is still open. Totals hold no money, so that a changed price
applies to the past too.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import add, itemgetter
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Engine,
    Select,
    Table,
    case,
    func,
    literal,
    select,
    union_all,
)

from gputrim.common.config.service import Prices
from gputrim.common.records.codec import decode
from gputrim.common.records.decisions import Action, Decision, Outcome
from gputrim.common.records.runs import Origin, Run, Timeline
from gputrim.common.report.hours import GpuTime, mean_cards
from gputrim.common.report.text import printable
from gputrim.common.report.usage import LONG_WAIT_S, GroupBy, Sums, UsageQuery, Vacancy
from gputrim.common.store import tables
from gputrim.common.store.database import insert, upsert

_DAY_S = 86400
_BLOCK_DAYS = (1, 5, 25)  # each divides the next
_MOST_DAYS = 3660  # of one run: a longer one has a broken date, and would fill the table
_GROUPS = ("user", "account", "partition", "gpu_type", "qos", "workload")
_CARDS = GpuTime._fields
_MEASURES = ("pieces", "runs", "wait_s", "long_waits", "simulated", *_CARDS)
CHARGE_COLUMNS = [
    tables.runs.c[name]
    for name in ("started_at", "ended_at", "name", "wait_s", "simulated", *_GROUPS, *_CARDS)
]

Charge = Mapping[Any, Any]  # a run's row, with at least CHARGE_COLUMNS
_groups_of, _cards_of = itemgetter(*_GROUPS), itemgetter(*_CARDS)


def charge_columns(run: Run, timeline: Timeline | None, now: float) -> dict[str, Any]:
    job = run.job
    return mean_cards(run, timeline, now)._asdict() | {
        "user": _label(job.user),
        "account": _label(job.account),
        "partition": _label(job.partition),
        "gpu_type": _label(job.held.gpu_type or ""),
        "qos": _label(job.qos),
        "workload": job.workload.family if job.workload else _label(job.name),
        "name": _label(job.name),
        "wait_s": max(job.key.started_at - job.submitted_at, 0),
        "simulated": int(run.usage is not None and run.usage.origin is Origin.SIMULATED),
    }


def _label(text: str) -> str:
    # PostgreSQL takes no NUL, and limits the length of a key.
    return (text if text.isprintable() else printable(text))[:100]


def adjust(
    connection: Connection,
    cluster: str,
    *,
    added: Iterable[Charge] = (),
    removed: Iterable[Charge] = (),
) -> None:
    """Called in the transaction that adds and removes those closed runs."""
    days: dict[tuple[Any, ...], Sequence[float]] = {}
    names = {}
    for sign, charges in ((-1, removed), (1, added)):
        for charge in charges:
            groups = _groups_of(charge)
            names[charge["user"], charge["workload"]] = charge["name"]
            for day, measures in _daily(charge, sign):
                _accumulate(days, (day, groups), measures)
    changes: dict[tuple[Any, ...], Sequence[float]] = {}
    for (day, groups), measures in days.items():
        user, account, _, gpu_type, _, workload = groups
        # There are many workloads, so their totals are not also split by partition and QOS.
        of_workload = (user, account, "", gpu_type, "", workload)
        for block in _BLOCK_DAYS:
            first = day - day % block
            _accumulate(changes, (True, block, first, *of_workload), measures)
            _accumulate(changes, (False, block, first, *groups[:-1], ""), measures)
    if not changes:
        return
    table = tables.totals
    columns = ("cluster", "by_workload", "days", "first_day", *_GROUPS, "name", *_MEASURES)
    rows = [
        dict(
            zip(columns, (cluster, *key, names.get((key[3], key[-1]), ""), *measures), strict=True)
        )
        for key, measures in changes.items()
    ]
    statement = insert(connection, table)
    sums = {name: table.c[name] + statement.excluded[name] for name in _MEASURES}
    connection.execute(statement.on_conflict_do_update(table.primary_key, set_=sums), rows)


def _accumulate(sums: dict[Any, Sequence[float]], key: object, measures: Sequence[float]) -> None:
    earlier = sums.get(key)
    sums[key] = measures if earlier is None else list(map(add, earlier, measures))


def _daily(charge: Charge, sign: int) -> Iterator[tuple[int, Sequence[float]]]:
    started_at, wait_s = charge["started_at"], charge["wait_s"]
    ended_at = max(charge["ended_at"], started_at)
    first, last = int(started_at // _DAY_S), int(ended_at // _DAY_S)
    cards, simulated = _cards_of(charge), sign * charge["simulated"]
    for day in range(max(first, last - _MOST_DAYS), last + 1):
        seconds = sign * (min(ended_at, (day + 1) * _DAY_S) - max(started_at, day * _DAY_S))
        start = sign if day == first else 0
        counts = [sign, start, start * wait_s, start * (wait_s > LONG_WAIT_S), simulated]
        yield day, counts + [part * seconds for part in cards]


def _blocks(day: int, beyond: int) -> dict[int, list[int]]:
    """The first days of the fewest blocks that tile these days, by the blocks' length."""
    firsts = defaultdict(list)
    while day < beyond:
        block = max(days for days in _BLOCK_DAYS if day % days == 0 and day + days <= beyond)
        firsts[block].append(day)
        day += block
    return firsts


def _sums_of(
    name: str,
    _groups: int,
    runs: float,
    wait_s: float,
    long: float,
    simulated: float,
    *parts: float,
) -> Sums:
    seconds, priced = GpuTime(*parts[: len(_CARDS)]), GpuTime(*parts[len(_CARDS) :])
    return Sums(name, round(runs), wait_s, round(long), simulated > 0, seconds, priced)


class Totals:
    def __init__(self, engine: Engine, cluster: str) -> None:
        self._engine = engine
        self._cluster = cluster

    def last_look(self) -> float:
        """A run that has not ended counts up to here: the service may have been away since."""
        c = tables.vacancies.c
        latest = select(c.ended_at).filter_by(cluster=self._cluster).order_by(c.started_at.desc())
        rows = self._rows(latest.limit(1))
        return rows[0][0] if rows else time.time()

    def groups(self, query: UsageQuery, prices: Prices) -> tuple[list[Sums], int]:
        """The `most_rows` groups that wasted most, and how many groups there are."""
        keys = {GroupBy.WORKLOAD: ("user", "workload"), GroupBy.GPU_TYPE: ("gpu_type",)}
        return self._sums(query, prices, keys.get(query.by, (query.by,)), query.most_rows)

    def priority_classes(self, query: UsageQuery, prices: Prices) -> list[Sums]:
        return self._sums(query, prices, ("qos",), None)[0]

    def vacancies(self, query: UsageQuery) -> list[Vacancy]:
        c = tables.vacancies.c
        spells = select(*(c[name] for name in Vacancy._fields)).filter_by(cluster=self._cluster)
        inside = spells.where(c.ended_at > query.since, c.started_at < query.until)
        return [Vacancy(*row) for row in self._rows(inside)]

    def save_vacancies(self, vacancies: Iterable[Vacancy]) -> None:
        rows = [{"cluster": self._cluster, **vacancy._asdict()} for vacancy in vacancies]
        with self._engine.begin() as connection:
            upsert(connection, tables.vacancies, rows)

    def releases(self, query: UsageQuery) -> list[Decision]:
        c = tables.decisions.c
        done = select(c.record).filter_by(
            cluster=self._cluster, action=Action.RELEASE.value, outcome=Outcome.DONE.value
        )
        rows = self._rows(done.where(c.at >= query.since, c.at < query.until))
        return [
            release
            for release in (decode(Decision, record) for (record,) in rows)
            if query.user in (None, release.job.user)
            and query.account in (None, release.job.account)
        ]

    def _sums(
        self, query: UsageQuery, prices: Prices, keys: Sequence[str], most: int | None
    ) -> tuple[list[Sums], int]:
        by_workload = "workload" in keys
        c = union_all(*self._pieces(query, by_workload)).subquery().c
        price: Any = prices.gpu_hour
        if prices.by_gpu_type:
            price = case(prices.by_gpu_type, value=c.gpu_type, else_=price)
        name = c.user + ": " + func.max(c.name) if by_workload else c[keys[0]]
        money = {part: func.sum(c[part] * price) for part in _CARDS}
        sums = [func.sum(c[measure]) for measure in _MEASURES[1:]]
        grouped = select(name, func.count().over(), *sums, *money.values())
        worst_first = (-money["underused"] - money["idle"], -money["allocated"], name)
        rows = self._rows(
            grouped.group_by(*(c[k] for k in keys)).order_by(*worst_first).limit(most)
        )
        return [_sums_of(*row) for row in rows], rows[0][1] if rows else 0

    def _pieces(self, query: UsageQuery, by_workload: bool) -> Iterator[Select[Any]]:
        since, until, c = query.since, query.until, tables.runs.c
        open_until = func.coalesce(c.ended_at, self.last_look())
        yield self._runs(query, since, until, open_until, closed=False)
        day, beyond = math.ceil(since / _DAY_S), math.floor(until / _DAY_S)
        last_end = select(func.max(c.ended_at)).filter_by(cluster=self._cluster, closed=True)
        if (self._rows(last_end)[0][0] or 0) < until:
            # Nothing lies after the period, so its last block may reach past its end.
            beyond += _BLOCK_DAYS[-1] - beyond % _BLOCK_DAYS[-1]
        if day >= beyond:
            yield self._runs(query, since, until, c.ended_at, closed=True)
            return
        for start, end in ((since, day * _DAY_S), (beyond * _DAY_S, until)):
            if start < end:
                yield self._runs(query, start, end, c.ended_at, closed=True)
        for block, firsts in _blocks(day, beyond).items():
            t = tables.totals.c
            measures = [t[name] for name in _MEASURES[1:]]
            chosen = (t.by_workload == by_workload, t.days == block, t.first_day.in_(firsts))
            yield self._select(tables.totals, query, measures).where(*chosen)

    def _runs(
        self, query: UsageQuery, start: float, end: float, ended_at: Any, *, closed: bool
    ) -> Select[Any]:
        c = tables.runs.c
        began_inside = c.started_at >= start
        left_at = case(
            (ended_at > end, end), (ended_at > c.started_at, ended_at), else_=c.started_at
        )
        seconds = left_at - case((began_inside, c.started_at), else_=start)

        def at_start(value: Any) -> ColumnElement[Any]:
            return case((began_inside, value), else_=0)

        measures = [
            at_start(literal(1)).label("runs"),
            at_start(c.wait_s).label("wait_s"),
            at_start(case((c.wait_s > LONG_WAIT_S, 1), else_=0)).label("long_waits"),
            c.simulated,
            *((c[name] * seconds).label(name) for name in _CARDS),
        ]
        overlapping = (c.closed == closed, ended_at >= start, c.started_at < end)
        return self._select(tables.runs, query, measures).where(*overlapping)

    def _select(self, table: Table, query: UsageQuery, measures: Sequence[Any]) -> Select[Any]:
        c = table.c
        owner = {"user": query.user, "account": query.account}
        return select(*(c[name] for name in _GROUPS), c.name, *measures).where(
            c.cluster == self._cluster,
            *(c[name] == _label(value) for name, value in owner.items() if value is not None),
        )

    def _rows(self, query: Select[Any]) -> Sequence[Any]:
        with self._engine.connect() as connection:
            return connection.execute(query).all()
