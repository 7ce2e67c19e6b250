"""Keeps the fair-share ledger, across restarts."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gputrim.common.decide.fair_share import Standing
from gputrim.common.decide.ledger import Books, Ledger
from gputrim.common.records.codec import decode, encode
from gputrim.common.records.decisions import Decision
from gputrim.common.records.jobs import Job, RunKey, Snapshot
from gputrim.common.service.feature import Feature
from gputrim.common.service.features.idle import IdleRelease

if TYPE_CHECKING:
    from gputrim.common.service.service import Service

_STATE = "ledger"


class FairShare(Feature):
    def __init__(self, service: "Service") -> None:
        super().__init__(service)
        self._settings = service.config.fair_share
        stored = service.store.get_state(_STATE)
        self._ledger = Ledger(self._settings, decode(Books, stored) if stored else None)
        self._underbilled: dict[RunKey, float] = {}
        self.standing = self._standing(service.snapshot)  # replaced whole, for other threads

    def penalty(self, job: Job) -> float:
        return self._ledger.penalty(job)

    def decide(self, snapshot: Snapshot) -> Iterable[Decision]:
        unbilled = dict(self.service.feature(IdleRelease).idle_gpus)
        if self.service.config.scheduler == "slurm":
            reruns = (job for job in (*snapshot.running, *snapshot.ended) if job.is_rerun)
            self._underbilled = {job.key: self._rerun_discount(job) for job in reruns}
            for key, gpus in self._underbilled.items():
                unbilled[key] = unbilled.get(key, 0.0) + gpus
        self._ledger.charge(snapshot, unbilled)
        self.standing = self._standing(snapshot)
        self.service.store.put_state(_STATE, encode(self._ledger.books))
        return ()

    def _standing(self, snapshot: Snapshot) -> Standing:
        return Standing.of(self._settings, self._ledger, snapshot)

    def _rerun_discount(self, job: Job) -> float:
        """Slurm bills a rerun as the trimmed job that it was. The difference is charged here."""
        if self._underbilled.get(job.key):
            return self._underbilled[job.key]
        earlier = [run.job for run in self.service.store.find_runs(job.id)]
        trimmed = [other for other in earlier if other.id == job.id and other.trimmed]
        return max(0.0, job.held.gpus - trimmed[-1].held.gpus) if trimmed else 0.0
