"""Gathers what a report needs from the store, for the service and for commands without it."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from gputrim.common.config.root import Config
from gputrim.common.decide.supply import supply_of
from gputrim.common.errors import UnknownJobError
from gputrim.common.records.jobs import RunKey, Snapshot
from gputrim.common.records.runs import Run, Timeline
from gputrim.common.report.job import JobReport, job_report, pick_runs
from gputrim.common.report.usage import UsageQuery, UsageReport, usage_report
from gputrim.common.store.store import Store


@dataclass(frozen=True, slots=True)
class Live:
    """What a running service knows beyond the store."""

    snapshot: Snapshot
    run: Callable[[RunKey], Run | None]
    timeline: Callable[[RunKey], Timeline | None]


def read_job(
    store: Store,
    config: Config,
    name: str,
    live: Live | None = None,
    may_see: Callable[[str], bool] = lambda _user: True,
) -> JobReport:
    now = time.time() if live else store.totals.last_look()
    live = live or Live(Snapshot(at=now), lambda _key: None, lambda _key: None)
    queue = (*live.snapshot.pending, *live.snapshot.running)
    queued = [Run(job) for job in queue if name in (job.id, job.label, job.array_id)]
    known = {run.job.key: run for run in (*queued, *store.find_runs(name))}
    runs = [live.run(key) or run for key, run in known.items() if may_see(run.job.user)]
    if not runs:
        raise UnknownJobError(name)
    run, others = pick_runs(name, runs)
    timeline = live.timeline(run.job.key) or store.timeline(run.job.key)
    pools = supply_of(live.snapshot).pools
    return job_report(run, timeline, config, now, others=others, pools=pools)


def read_usage(store: Store, config: Config, query: UsageQuery) -> UsageReport:
    totals, prices = store.totals, config.prices
    groups, all_groups = totals.groups(query, prices)
    return usage_report(
        query,
        groups=groups,
        all_groups=all_groups,
        priority_classes=totals.priority_classes(query, prices),
        vacancies=totals.vacancies(query) if query.is_whole_cluster else [],
        releases=totals.releases(query),
        prices=prices,
    )
