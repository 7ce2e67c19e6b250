"""Admission in the service: answers drivers at the gate, and keeps the queue of jobs."""

import logging
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from fastapi import APIRouter, HTTPException

from gputrim.common.decide.fair_share import Standing
from gputrim.common.decide.quotas import Hold
from gputrim.common.errors import GputrimError
from gputrim.common.records.codec import decode, encode
from gputrim.common.records.decisions import Action, Decision, Mode, Policy
from gputrim.common.records.jobs import Job, Kind, Snapshot
from gputrim.common.service.access import Caller, CallerParam
from gputrim.common.service.feature import Feature
from gputrim.common.service.features.fair_share import FairShare
from gputrim.common.units import format_duration
from gputrim.ray_integration.admission import messages, private
from gputrim.ray_integration.admission.desk import Desk, job_of
from gputrim.ray_integration.admission.jobs import JobRefusedError, hand_over
from gputrim.ray_integration.admission.messages import Answer, JobOrder, JobStatus, Knock, Stage

if TYPE_CHECKING:
    from gputrim.common.service.service import Service

log = logging.getLogger(__name__)

_STATE = "ray_job_queue"
_BUSY_POLL_S, _IDLE_POLL_S = 0.25, 2.0
_BLIND_AFTER_S = 15  # with no word from Ray for this long, the gates open
_REMEMBER_ENDED_S = 3600
_PIN_EVERY_S = 3600
_ENDED = ("SUCCEEDED", "FAILED", "STOPPED", "")


@dataclass(frozen=True, slots=True)
class _Entry:
    order: JobOrder
    at: float
    stage: Stage = Stage.QUEUED
    reason: str = ""
    ended_at: float | None = None

    @property
    def job(self) -> Job:
        return job_of(self.order.tenant, self.order.id, Kind.BATCH, self.order.all_gpus, self.at)


@dataclass(frozen=True, slots=True)
class _Saved:
    entries: tuple[_Entry, ...] = ()


class Admission(Feature):
    def __init__(self, service: "Service") -> None:
        super().__init__(service)
        self._cluster = private.Cluster(service.config.ray.address)
        self._desk = Desk()
        self._lock = threading.RLock()
        self._entries: dict[str, _Entry] = {}
        for entry in decode(_Saved, service.store.get_state(_STATE) or "{}").entries:
            self._enter(entry)
        self._held: dict[tuple[str, str], Decision] = {}  # to be journalled
        self._started_at, self._pinned_at = time.time(), 0.0
        self._observed_at: float | None = None
        self._counted = False
        self._stopping, self._wake = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._keep_going, name="admission", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._wake.set()

    def decide(self, snapshot: Snapshot) -> Iterable[Decision]:
        with self._lock:
            self._desk.reconcile(snapshot)
            self._counted = True
            for job, hold in self._desk.holds(
                self._desk.queued.values(), self._standing, snapshot.at
            ):
                self._note(job, hold, snapshot.at)
            held, self._held = self._held, {}
        self.service.executor.record(held.values())
        return ()

    def routes(self, router: APIRouter) -> None:
        @router.post(messages.GATE_PATH)
        def gate(knock: Knock) -> Answer:
            return self._answer(knock)

        @router.post(messages.JOBS_PATH)
        def submit(order: JobOrder, caller: CallerParam) -> JobStatus:
            _require_token(caller)
            return self._enqueue(order)

        @router.get(messages.JOBS_PATH)
        def status(job: str) -> JobStatus:
            return self._status(job)

        @router.post(messages.CANCEL_PATH)
        def cancel(request: dict[str, str], caller: CallerParam) -> JobStatus:
            _require_token(caller)
            return self._cancel(request.get("job", ""))

    @property
    def _standing(self) -> Standing:
        return self.service.feature(FairShare).standing

    def _enforces(self, job: Job) -> bool:
        config = self.service.config
        return config.mode_for(config.fair_share, job) is Mode.ENFORCE

    def _answer(self, knock: Knock) -> Answer:
        now = time.time()
        if not self._enforces(job_of(knock.tenant, knock.driver, Kind.TASK, 0, now)):
            return Answer()
        if any(ticket.kind not in (Kind.TASK, Kind.ACTOR) for ticket in knock.waiting):
            raise GputrimError("only tasks and actors wait at the gate")
        self._wake.set()
        if now - (self._observed_at or self._started_at) > _BLIND_AFTER_S:
            return Answer()
        with self._lock:
            standing = self._standing
            self._desk.hear(knock, now)
            self._admit(now)
            answer = Answer(gated=True, admitted=self._desk.granted(knock.driver))
            first = self._desk.next_of(knock.driver)
            for job, hold in self._desk.holds([first] if first else [], standing, now):
                self._note(replace(job, submitted_at=0), hold, now)
                return replace(answer, notice=hold.reason, notice_about=hold.occasion)
        return answer

    def _admit(self, now: float) -> None:
        """After a start, it first has to learn what the cluster has and what already runs."""
        if self._observed_at and (self._counted or now - self._started_at > _BLIND_AFTER_S):
            self._desk.admit(self._standing, now)

    def _note(self, job: Job, hold: Hold, now: float) -> None:
        self._held[job.id, hold.occasion] = hold.decision(job, Action.HOLD, Mode.ENFORCE, now)

    def _enqueue(self, order: JobOrder) -> JobStatus:
        entry, tenant = _Entry(order, time.time()), order.tenant
        standing = self._standing
        if tenant.priority_class and not standing.rules.tree.may_use(
            tenant.account, tenant.priority_class
        ):
            raise GputrimError(f"account {tenant.account} has no class {tenant.priority_class!r}")
        self._cluster.pin(order.runtime_env)
        with self._lock:
            for _, hold in self._desk.holds([entry.job], standing, entry.at):
                if hold.never and self._enforces(entry.job):
                    raise GputrimError(hold.reason)
            if order.id not in self._entries:
                self._save(entry)
        self._wake.set()
        return self._status(order.id)

    def _cancel(self, job_id: str) -> JobStatus:
        with self._lock:
            self._status(job_id)
            if job_id not in self._desk.queued:
                raise GputrimError(
                    f"job {job_id} is not queued; `ray job stop` stops a running job"
                )
            self._save(replace(self._entries[job_id], stage=Stage.CANCELLED, ended_at=time.time()))
            return self._status(job_id)

    def _status(self, job_id: str) -> JobStatus:
        with self._lock:
            if not (entry := self._entries.get(job_id)):
                raise HTTPException(404, f"the queue holds no job {job_id!r}")
            status = JobStatus(id=job_id, stage=entry.stage, reason=entry.reason)
            if job := self._desk.queued.get(job_id):
                for _, hold in self._desk.holds([job], self._standing, time.time()):
                    return replace(status, reason=hold.reason, held_by=hold.occasion)
            return status

    def _keep_going(self) -> None:
        last_error = ""
        while not self._stopping.is_set():
            try:
                self._step()
                last_error = ""
            except Exception as error:
                if str(error) != last_error:
                    log.error("admission failed: %s", error)
                last_error = str(error)
            self._stopping.wait(_BUSY_POLL_S)
            if not self._desk.is_busy:
                self._wake.wait(_IDLE_POLL_S)
            self._wake.clear()

    def _step(self) -> None:
        gpus, now = self._cluster.gpus(), time.time()
        with self._lock:
            self._desk.observe(gpus, self._standing, now)
            self._observed_at = now
            for job in [job for job in self._desk.queued.values() if not self._enforces(job)]:
                self._desk.started[job.id] = self._desk.queued.pop(job.id)
            self._admit(now)
            started = [self._entries[job_id] for job_id in self._desk.started]
            queued = [self._entries[job_id] for job_id in self._desk.queued]
        for entry in started:
            if entry.stage is Stage.QUEUED:
                self._start(entry)
            elif self._cluster.submitted_job(entry.order.id)[0] in _ENDED:
                self._save(replace(entry, ended_at=now))
        if now - self._pinned_at > _PIN_EVERY_S:
            for entry in queued:
                self._cluster.pin(entry.order.runtime_env)
            self._pinned_at = now

    def _start(self, entry: _Entry) -> None:
        now = time.time()
        try:
            hand_over(self._cluster.job_client(), entry.order)
        except JobRefusedError as error:
            self._save(replace(entry, stage=Stage.REFUSED, reason=str(error), ended_at=now))
            return
        self._save(replace(entry, stage=Stage.SUBMITTED))
        decision = Decision(
            policy=Policy.FAIR_SHARE,
            action=Action.ADMIT,
            job=entry.job,
            at=now,
            mode=Mode.ENFORCE,
            reason=f"Its turn came after {format_duration(now - entry.at)} in the queue.",
        )
        self.service.executor.record([decision] if self._enforces(entry.job) else [])

    def _save(self, entry: _Entry) -> None:
        """The store first, so that nothing is promised that a restart would forget."""
        if entry.stage is not Stage.QUEUED:
            # Commands and environments may hold secrets, and are kept no longer than needed.
            entry = replace(
                entry, order=replace(entry.order, entrypoint="", runtime_env={}, metadata={})
            )
        forget_before = time.time() - _REMEMBER_ENDED_S
        with self._lock:
            entries = {
                job_id: other
                for job_id, other in self._entries.items()
                if other.ended_at is None or other.ended_at > forget_before
            } | {entry.order.id: entry}
            self.service.store.put_state(_STATE, encode(_Saved(tuple(entries.values()))))
            self._entries = entries
            self._enter(entry)

    def _enter(self, entry: _Entry) -> None:
        job_id = entry.order.id
        self._entries[job_id] = entry
        self._desk.queued.pop(job_id, None)
        self._desk.started.pop(job_id, None)
        if entry.ended_at is None:
            place = self._desk.queued if entry.stage is Stage.QUEUED else self._desk.started
            place[job_id] = entry.job


def _require_token(caller: Caller) -> None:
    if not caller.is_system:
        raise HTTPException(403, "running or cancelling a job needs the Ray cluster's token")
