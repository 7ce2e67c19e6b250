"""GPU-hours and cost over a period, by owner."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from gputrim.common.config.service import Prices
from gputrim.common.records.decisions import Decision
from gputrim.common.report.hours import GpuTime, Hours, hours_of, is_placeholder, summed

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
    """What the store has added up for one group."""

    name: str
    runs: int = 0  # that started in the period; the waits are theirs
    wait_s: float = 0.0
    long_waits: int = 0
    simulated: bool = False
    seconds: GpuTime = GpuTime()
    priced: GpuTime = GpuTime()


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
    price_is_placeholder: bool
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
    *,
    groups: Sequence[Sums],
    all_groups: int,
    priority_classes: Sequence[Sums],
    vacancies: Sequence[Vacancy],
    releases: Sequence[Decision],
    prices: Prices,
) -> UsageReport:
    """`groups` may be only the worst of `all_groups`, but the priority classes cover every run."""
    vacant, watched_s = _vacant_hours(query, vacancies)
    total = _added("total", priority_classes)
    left_out = all_groups - len(groups)
    rest = None
    if left_out:
        rest = _added(f"{left_out:,} more", [total, *map(_negated, groups)])
    else:
        used = {group.name for group in groups}
        unused = (name for name, hours in vacant.items() if hours and name not in used)
        groups = [*groups, *(Sums(name) for name in unused if name is not None)]
    return UsageReport(
        query=query,
        currency=prices.currency,
        price_is_placeholder=is_placeholder(prices),
        owned_hardware=prices.owned_hardware,
        total=_row(total, vacant.get(None)),
        rows=tuple(_row(group, vacant.get(group.name)) for group in groups),
        rest=_row(rest, None) if rest else None,
        queues=tuple(
            QueueRow(
                qos=one.name,
                runs=one.runs,
                mean_wait_s=one.wait_s / one.runs,
                waited_over_an_hour=one.long_waits,
            )
            for one in sorted(priority_classes)
            if one.runs
        ),
        watched_s=watched_s,
        simulated=any(one.simulated for one in priority_classes),
        released_jobs=len(releases),
        released_gpu_hours_at_most=sum(map(_gpu_hours_left, releases)),
    )


def _row(sums: Sums, unallocated_gpu_hours: float | None) -> UsageRow:
    return UsageRow(
        name=sums.name,
        runs=sums.runs,
        mean_wait_s=sums.wait_s / sums.runs if sums.runs else None,
        unallocated_gpu_hours=unallocated_gpu_hours,
        hours=hours_of(sums.seconds, sums.priced),
    )


def _added(name: str, parts: Sequence[Sums]) -> Sums:
    return Sums(
        name,
        runs=sum(part.runs for part in parts),
        wait_s=sum(part.wait_s for part in parts),
        seconds=summed(part.seconds for part in parts),
        priced=summed(part.priced for part in parts),
    )


def _negated(sums: Sums) -> Sums:
    seconds, priced = sums.seconds.times(-1), sums.priced.times(-1)
    return Sums(sums.name, -sums.runs, -sums.wait_s, seconds=seconds, priced=priced)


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


def _gpu_hours_left(release: Decision) -> float:
    held = release.job.held
    left_s = release.job.key.started_at + (held.time_limit_s or 0) - release.at
    return held.gpus * max(left_s, 0) / 3600
