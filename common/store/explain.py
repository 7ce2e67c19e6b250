"""Gathers the decisions about a job, under any of the names that it goes by."""

from collections.abc import Callable, Iterable

from gputrim.common.errors import UnknownJobError
from gputrim.common.records.decisions import Explanation
from gputrim.common.records.jobs import Job
from gputrim.common.store.store import Store


def explain(
    store: Store, name: str, queue: Iterable[Job], may_see: Callable[[str], bool]
) -> Explanation:
    stored = [run.job for run in store.find_runs(name)]
    queued = [job for job in queue if name in (job.id, job.label, job.array_id)]
    jobs = [job for job in (*stored, *queued) if may_see(job.user)]
    names = {name, *(job.id for job in jobs)}
    entries = store.journal.find(names, {job.ticket for job in jobs if job.ticket})
    visible = tuple(entry for entry in entries if may_see(entry.decision.job.user))
    if not jobs and not visible:
        raise UnknownJobError(name)
    return Explanation(name, visible)
