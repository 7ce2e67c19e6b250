"""GPU-hours and cost over a period, by owner."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from gputrim.common.config.service import Prices
from gputrim.common.records.decisions import Decision
from gputrim.common.report.hours import GpuTime, Hours, hours_of, summed

LONG_WAIT_S = 3600


class GroupBy(StrEnum):
    USER = "user"
    ACCOUNT = "account"
    WORKLOAD = "workload"
    PARTITION = "partition"
    GPU_TYPE = "gpu-type"


@dataclass(frozen=True, slots=True, kw_only=True)
class UsageQuery:
    by: GroupBy
    since: float
    until: float
    user: str | None = None
    account: str | None = None
    most_rows: int | None = None

    @property
    def is_whole_cluster(self) -> bool:
        return self.user is None and self.account is None


class Sums(NamedTuple):
    """What the store has added up for one group, GPU type and priority class."""

    key: str
    name: str
    gpu_type: str
    qos: str
    runs: int  # that started in the period; the waits are theirs
    wait_s: float
    long_waits: int
    seconds: GpuTime


class Vacancy(NamedTuple):
    """Cards that were up and that nothing held, over a spell that the service watched."""

    started_at: float
    ended_at: float
    gpu_type: str
    partitions: str  # joined by commas
    gpu_s: float


@dataclass(frozen=True, slots=True, kw_only=True)
class UsageRow:
    name: str
    runs: int
    mean_wait_s: float | None
    unallocated_gpu_hours: float | None  # only a cluster, a partition or a GPU type has any
    hours: Hours


@dataclass(frozen=True, slots=True, kw_only=True)
class QueueRow:
    qos: str
    runs: int
    mean_wait_s: float
    waited_over_an_hour: int


@dataclass(frozen=True, slots=True, kw_only=True)
class UsageReport:
    query: UsageQuery
    currency: str
    owned_hardware: bool
    total: UsageRow
    rows: tuple[UsageRow, ...]  # most waste first
    rest: UsageRow | None  # the rows beyond `most_rows`, as one
    queues: tuple[QueueRow, ...]
    watched_s: float  # the part of the period that unallocated hours cover
    simulated: bool
    released_jobs: int
    released_gpu_hours_at_most: float  # what was left of their time limits


def usage_report(
    query: UsageQuery,
    sums: Sequence[Sums],
    vacancies: Sequence[Vacancy],
    releases: Sequence[Decision],
    prices: Prices,
    *,
    simulated: bool,
) -> UsageReport:
    vacant, watched_s = _vacant_hours(query, vacancies)
    groups: dict[str, list[Sums]] = defaultdict(list)
    for part in sums:
        groups[part.key].append(part)
    for key in vacant.keys() - {None}:
        groups.setdefault(str(key), [])

    def rank(key: str) -> tuple[float, float, str]:
        wasted = cost = 0.0
        for part in groups[key]:
            price = prices.per_hour(part.gpu_type)
            wasted += price * (part.seconds.underused + part.seconds.idle)
            cost += price * part.seconds.allocated
        return -wasted, -cost, key

    def row(name: str, parts: Sequence[Sums], unallocated: float | None = None) -> UsageRow:
        runs = sum(part.runs for part in parts)
        priced = summed(part.seconds.times(prices.per_hour(part.gpu_type)) for part in parts)
        return UsageRow(
            name=name,
            runs=runs,
            mean_wait_s=sum(part.wait_s for part in parts) / runs if runs else None,
            unallocated_gpu_hours=unallocated,
            hours=hours_of(summed(part.seconds for part in parts), priced),
        )

    ranked = sorted(groups, key=rank)
    shown = ranked[: query.most_rows]
    others = [part for key in ranked[len(shown) :] for part in groups[key]]
    return UsageReport(
        query=query,
        currency=prices.currency,
        owned_hardware=prices.owned_hardware,
        total=row("total", sums, vacant.get(None)),
        rows=tuple(
            row(max((part.name for part in groups[key]), default=key), groups[key], vacant.get(key))
            for key in shown
        ),
        rest=row(f"{len(ranked) - len(shown):,} more", others) if others else None,
        queues=_queues(sums),
        watched_s=watched_s,
        simulated=simulated,
        released_jobs=len(releases),
        released_gpu_hours_at_most=sum(map(_gpu_hours_left, releases)),
    )


def _vacant_hours(
    query: UsageQuery, vacancies: Iterable[Vacancy]
) -> tuple[dict[str | None, float], float]:
    """By group, with the whole cluster's under None; and the time for which they are known."""
    hours: dict[str | None, float] = defaultdict(float)
    watched_s = {}
    for started_at, ended_at, gpu_type, partitions, gpu_s in vacancies:
        inside_s = min(ended_at, query.until) - max(started_at, query.since)
        if inside_s <= 0:
            continue
        watched_s[started_at] = inside_s
        groups = {GroupBy.GPU_TYPE: [gpu_type], GroupBy.PARTITION: partitions.split(",")}
        for key in (None, *groups.get(query.by, ())):
            hours[key] += gpu_s * inside_s / (ended_at - started_at) / 3600
    return dict(hours), sum(watched_s.values())


def _queues(sums: Iterable[Sums]) -> tuple[QueueRow, ...]:
    by_qos = defaultdict(list)
    for part in sums:
        if part.runs:
            by_qos[part.qos].append(part)
    return tuple(
        QueueRow(
            qos=qos,
            runs=(runs := sum(part.runs for part in parts)),
            mean_wait_s=sum(part.wait_s for part in parts) / runs,
            waited_over_an_hour=sum(part.long_waits for part in parts),
        )
        for qos, parts in sorted(by_qos.items())
    )


def _gpu_hours_left(release: Decision) -> float:
    held = release.job.held
    left_s = release.job.key.started_at + (held.time_limit_s or 0) - release.at
    return held.gpus * max(left_s, 0) / 3600
