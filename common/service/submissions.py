"""Joins jobs with what was learnt at their submission, before they had an id."""

from dataclasses import replace

from gputrim.common.records.jobs import Job, Resources, Snapshot, Workload
from gputrim.common.store.journal import Journal

# A ticket is written down just after the reply, so it may be missing at first.
_LOOKS_FOR_TICKET = 20


class Submissions:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._known: dict[str, tuple[str, Workload | None, Resources]] = {}
        self._looks: dict[str, int] = {}

    def join(self, snapshot: Snapshot) -> Snapshot:
        jobs = (*snapshot.running, *snapshot.pending, *snapshot.ended)
        tickets = {job.ticket for job in jobs if job.ticket}
        self._known = {t: known for t, known in self._known.items() if t in tickets}
        self._looks = {t: self._looks.get(t, 0) + 1 for t in tickets if t not in self._known}
        wanted = [ticket for ticket, looks in self._looks.items() if looks <= _LOOKS_FOR_TICKET]
        for ticket, decision in self._journal.submissions(wanted).items():
            self._known[ticket] = decision.job.user, decision.job.workload, decision.job.requested
        return replace(
            snapshot,
            running=tuple(map(self._joined, snapshot.running)),
            pending=tuple(map(self._joined, snapshot.pending)),
            ended=tuple(map(self._joined, snapshot.ended)),
        )

    def _joined(self, job: Job) -> Job:
        known = self._known.get(job.ticket or "")
        if known is None or known[0] != job.user:
            return job
        _, workload, requested = known
        if not job.trimmed:
            # The scheduler's record is the better one: it has defaults and the owner's edits.
            return replace(job, workload=workload)
        return replace(job, workload=workload, requested=requested, granted=job.held)
