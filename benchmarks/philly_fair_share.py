"""Fair share on the tenants of Microsoft's Philly trace, in a simulated pool of GPUs.

Two runs, each beside first come first served. `trace` replays the real arrivals on a pool that they
load to 90%, and asks whether anybody starves. `steady` gives every tenant an endless backlog of its
own jobs, and asks whether shares settle. The trace states no weights, so all are equal.
"""

import argparse
import heapq
import itertools
import json
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import polars as pl
from traces import DATA

from gputrim.common.config.fair_share import FairShareSettings
from gputrim.common.decide.fair_share import Carry, Standing, admit
from gputrim.common.decide.ledger import Ledger
from gputrim.common.records.jobs import Job, Resources, Snapshot

HOUR, DAY = 3600, 86400
STEP_S = 300
LOAD = 0.9
OFFERED = 64  # of each tenant's queue, as a Ray driver offers them


@dataclass
class Pool:
    gpus: int
    is_fair: bool
    runtimes_s: dict[str, float]
    queues: dict[str, deque[Job]] = field(default_factory=lambda: defaultdict(deque))
    running: list[tuple[float, str, Job]] = field(default_factory=list)
    ledger: Ledger = field(default_factory=lambda: Ledger(FairShareSettings()))
    carry: Carry = field(default_factory=dict)

    def step(self, now: float) -> list[Job]:
        """Returns the jobs that start."""
        snapshot = Snapshot(at=now, running=self.holding)
        self.ledger.charge(snapshot, {})
        while self.running and self.running[0][0] <= now:
            heapq.heappop(self.running)
        waiting = [
            job for queue in self.queues.values() for job in itertools.islice(queue, OFFERED)
        ]
        if self.is_fair:
            standing = Standing.of(FairShareSettings(), self.ledger, snapshot)
            admitted = admit(waiting, self.holding, self.gpus, standing, now, self.carry)
        else:
            waiting.sort(key=lambda job: job.submitted_at)
            totals = itertools.accumulate(job.held.gpus for job in waiting)
            room = self.gpus - sum(job.held.gpus for job in self.holding)
            admitted = [job for job, total in zip(waiting, totals, strict=True) if total <= room]
        for job in admitted:
            self.queues[job.account].remove(job)
            ends_at = now + self.runtimes_s[job.id]
            heapq.heappush(self.running, (ends_at, job.id, replace(job, started_at=now)))
        return admitted

    @property
    def holding(self) -> tuple[Job, ...]:
        return tuple(job for _, _, job in self.running)


def read_trace(path: Path) -> tuple[list[Job], dict[str, float]]:
    trace = pl.read_csv(path, schema_overrides={"cluster": pl.String})
    submitted = pl.col("timestamp").str.to_datetime().dt.epoch("s")
    rows = (
        trace.filter(pl.col("duration") > 0, pl.col("num_gpus") > 0)
        .select(submitted, "duration", "num_gpus", "cluster")
        .sort("timestamp")
        .rows()
    )
    jobs = [
        Job(id=str(n), user=tenant, account=tenant, submitted_at=at, requested=Resources(gpus=gpus))
        for n, (at, _, gpus, tenant) in enumerate(rows)
    ]
    return jobs, {str(n): row[1] for n, row in enumerate(rows)}


def replay_trace(pool: Pool, jobs: list[Job]) -> dict:
    arriving, waits_h = deque(jobs), defaultdict(list)
    # Starving: work waits, and the tenant runs nothing at all.
    shut_out_s: Counter[str] = Counter()
    longest_shut_out_s, now = 0, jobs[0].submitted_at
    while arriving or any(pool.queues.values()):
        now += STEP_S
        while arriving and arriving[0].submitted_at <= now:
            pool.queues[arriving[0].account].append(arriving.popleft())
        for job in pool.step(now):
            waits_h[job.account].append((now - job.submitted_at) / HOUR)
        served = {job.account for job in pool.holding}
        shut_out_s = Counter(
            {
                t: shut_out_s[t] + STEP_S
                for t, queue in pool.queues.items()
                if queue and t not in served
            }
        )
        longest_shut_out_s = max([longest_shut_out_s, *shut_out_s.values()])
    means_h = sorted(sum(waits) / len(waits) for waits in waits_h.values())
    return {
        "jobs_started": sum(map(len, waits_h.values())),
        "longest_with_nothing_running_h": round(longest_shut_out_s / HOUR, 1),
        "longest_wait_h": round(max(map(max, waits_h.values())), 1),
        "median_tenants_mean_wait_h": round(means_h[len(means_h) // 2], 2),
        "worst_tenants_mean_wait_h": round(means_h[-1], 2),
    }


def hold_steady(pool: Pool, jobs: list[Job], weeks: int) -> dict:
    own: dict[str, list[Job]] = defaultdict(list)
    for job in jobs:
        own[job.account].append(job)
    supplies: dict[str, Iterator[Job]] = {t: itertools.cycle(each) for t, each in own.items()}
    numbers, now = itertools.count(len(jobs)), jobs[0].submitted_at
    errors, allocated = [], []
    for _ in range(weeks):
        held: Counter[str] = Counter()
        for _ in range(steps := 7 * DAY // STEP_S):
            now += STEP_S
            for tenant, supply in supplies.items():
                while len(pool.queues[tenant]) < OFFERED // 4:
                    model = next(supply)
                    job = replace(model, id=str(next(numbers)), submitted_at=now)
                    pool.runtimes_s[job.id] = pool.runtimes_s[model.id]
                    pool.queues[tenant].append(job)
            pool.step(now)
            for job in pool.holding:
                held[job.account] += job.held.gpus
        errors.append(round(max(abs(held[t] * len(own) / held.total() - 1) for t in own), 3))
        allocated.append(held.total() / steps / pool.gpus)
    return {"worst_share_error_by_week": errors, "allocated": round(sum(allocated) / weeks, 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--file", type=Path, default=DATA / "jobs" / "philly.csv.gz")
    parser.add_argument("--weeks", type=int, default=4)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    jobs, runtimes_s = read_trace(options.file)
    demand = sum(job.held.gpus * runtimes_s[job.id] for job in jobs)
    span_s = jobs[-1].submitted_at - jobs[0].submitted_at
    gpus = max(round(demand / span_s / LOAD), *(int(job.held.gpus) for job in jobs))
    runs: dict[str, Callable[[Pool], dict]] = {
        "trace": lambda pool: replay_trace(pool, jobs),
        "steady": lambda pool: hold_steady(pool, jobs, options.weeks),
    }
    result = {"gpus": gpus, "jobs": len(jobs), "tenants": len({job.account for job in jobs})} | {
        f"{name}_{order}": run(Pool(gpus, order == "fair_share", dict(runtimes_s)))
        for name, run in runs.items()
        for order in ("fair_share", "first_come")
    }
    lines = (f"{name}: {value}" for name, value in result.items())
    print(json.dumps(result, indent=2) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()
