"""The service's part in the safety net: it journals reruns, and makes good what epilogs missed."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, cast

from gputrim.common.records.decisions import Action, Decision, JournalEntry, Mode, Policy
from gputrim.common.records.jobs import Job, RunKey, Snapshot, State
from gputrim.common.service.feature import Feature
from gputrim.slurm_integration.marker import Cause
from gputrim.slurm_integration.safety.dependants import mend_dependants
from gputrim.slurm_integration.safety.rerun import explain
from gputrim.slurm_integration.scheduler import SlurmScheduler

if TYPE_CHECKING:
    from gputrim.common.service.service import Service

_CAUSES = {
    State.FAILED: Cause.FAILED,
    State.TIMEOUT: Cause.TIMEOUT,
    State.OUT_OF_HOST_MEMORY: Cause.HOST_MEMORY,
}


class Reruns(Feature):
    def __init__(self, service: "Service") -> None:
        super().__init__(service)
        self._scheduler = cast(SlurmScheduler, service.scheduler)
        self._tried: set[RunKey] = set()
        self._arrays: set[str] = set()  # that have had a rerun

    def decide(self, snapshot: Snapshot) -> Iterable[Decision]:
        misses = self._scheduler.misses
        trimmed = [job for job in snapshot.ended if job.trimmed]
        self.service.executor.record(
            _rerun(job, miss.cause, job.ended_at or snapshot.at)
            for job in trimmed
            if (miss := misses.get(job.id)) and miss.started_at == job.started_at
        )
        self._mend_late_dependants(snapshot)
        self._tried &= {job.key for job in trimmed}
        return [
            _rerun(job, _CAUSES[job.state], snapshot.at)
            for job in trimmed
            if job.state in _CAUSES and job.id not in misses and job.key not in self._tried
        ]

    def decided(self, entries: Sequence[JournalEntry]) -> None:
        self._tried.update(entry.decision.job.key for entry in entries)

    def _mend_late_dependants(self, snapshot: Snapshot) -> None:
        """A job may come to depend on an array long after one of its tasks was rerun."""
        jobs = (*snapshot.running, *snapshot.pending, *snapshot.ended)
        self._arrays &= {job.array_id for job in jobs}
        self._arrays.update(job.array_id for job in jobs if job.is_rerun and job.array_id)
        if self._arrays:
            mend_dependants(self._scheduler.client, (), self._arrays)


def _rerun(job: Job, cause: Cause, at: float) -> Decision:
    return Decision(
        policy=Policy.RIGHTSIZE,
        action=Action.RERUN,
        job=job,
        at=at,
        mode=Mode.ENFORCE,  # whatever the mode is now, a job that was trimmed is owed its rerun
        reason=explain(cause),
        evidence={"cause": cause.value},
    )
