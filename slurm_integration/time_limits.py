"""The longer time limit that a trimmed job was promised, and what a deadline rules out.

Slurm shows `job_submit.lua` no deadline, and refuses or cancels a job whose limit would overrun
one. So a job waits and starts with its own limit, and gets the longer one only if it may need it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, cast

from gputrim.common.decide.sweep import restore
from gputrim.common.records.decisions import Decision
from gputrim.common.records.jobs import Snapshot
from gputrim.common.service.feature import Feature
from gputrim.slurm_integration.client import JobRecord, SlurmClient
from gputrim.slurm_integration.scheduler import SlurmScheduler

if TYPE_CHECKING:
    from gputrim.common.service.service import Service


class TimeLimits(Feature):
    def __init__(self, service: "Service") -> None:
        super().__init__(service)
        self._scheduler = cast(SlurmScheduler, service.scheduler)

    def decide(self, snapshot: Snapshot) -> Iterable[Decision]:
        lengthen(self._scheduler.client, self._scheduler.queue, snapshot.at)
        return list(_restore_urgent(snapshot, self._scheduler.queue))


def lengthen(client: SlurmClient, queue: Iterable[JobRecord], now: float) -> None:
    """Half way through, in good time for a `--signal` or a restart of the service.

    A limit that somebody else has changed is left to them.
    """
    due: defaultdict[int, list[JobRecord]] = defaultdict(list)
    for job in queue:
        marker = job.marker if job.state == "RUNNING" else None
        if not (marker and marker.longer_limit_min and marker.trims(job.tres_per_node)):
            continue
        limit_s = (marker.time_limit_min or 0) * 60
        if job.time_limit_s == limit_s and now >= (job.started_at or now) + limit_s / 2:
            due[marker.longer_limit_min].append(job)
    for minutes, jobs in due.items():
        client.update(jobs, {"TimeLimit": str(minutes)})


def _restore_urgent(snapshot: Snapshot, queue: Iterable[JobRecord]) -> Iterator[Decision]:
    urgent = {job.id for job in queue if job.deadline}
    for job in snapshot.pending:
        if job.trimmed and job.id in urgent:
            yield restore(job, "it has a deadline to meet", snapshot.at)
