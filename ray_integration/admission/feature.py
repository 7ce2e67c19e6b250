"""Admission in the service: answers drivers at the gate, and `gputrim ray submit`."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from fastapi import APIRouter, HTTPException

from gputrim.common.decide.fair_share import Standing
from gputrim.common.decide.quotas import Hold
from gputrim.common.errors import GputrimError
from gputrim.common.records.decisions import Action, Decision, Mode, Policy
from gputrim.common.records.jobs import Job, Kind, Snapshot
from gputrim.common.service.access import Caller, CallerParam
from gputrim.common.service.feature import Feature
from gputrim.common.service.features.fair_share import FairShare
from gputrim.common.units import format_duration
from gputrim.ray_integration.admission import messages
from gputrim.ray_integration.admission.book import Entry
from gputrim.ray_integration.admission.desk import Desk, job_of
from gputrim.ray_integration.admission.messages import Answer, JobOrder, JobStatus, Knock, Stage
from gputrim.ray_integration.admission.queue import JobQueue, job_in
from gputrim.ray_integration.private.gcs import Gcs, RayUnavailableError

if TYPE_CHECKING:
    from gputrim.common.service.service import Service

log = logging.getLogger(__name__)

_BUSY_POLL_S, _IDLE_POLL_S = 0.25, 2.0
_BLIND_AFTER_S = 15  # with no word from Ray for this long, the gates open


class Admission(Feature):
    def __init__(self, service: "Service") -> None:
        super().__init__(service)
        self._gcs = Gcs(service.config.ray.address)
        self._desk = Desk()
        self._lock = threading.RLock()
        self._queue = JobQueue(self._gcs, self._desk, self._lock)
        self._held: dict[tuple[str, str], Decision] = {}  # to be journalled
        self._started_at, self._started_s = time.time(), time.monotonic()
        self._observed_at: float | None = None
        self._counted = False
        self._stopping = threading.Event()

    def start(self) -> None:
        # Ray takes seconds over each job, which the gates must not wait for.
        for name, step in (("admission", self._observe), ("job queue", self._queue.step)):
            threading.Thread(target=self._repeat, args=(name, step), name=name, daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()

    def decide(self, snapshot: Snapshot) -> Iterable[Decision]:
        with self._lock:
            self._desk.reconcile(snapshot)
            self._counted = True
            queued = self._desk.queued.values()
            for job, hold in self._desk.holds(queued, self._standing, self._now()):
                self._note(job, hold)
            held, self._held = self._held, {}
        handed_over = self._queue.handed_over
        admitted = [_admission(*handed_over.popleft()) for _ in range(len(handed_over))]
        self.service.executor.record(
            [*held.values(), *(d for d in admitted if self._enforces(d.job))]
        )
        return ()

    def routes(self, router: APIRouter) -> None:
        @router.post(messages.GATE_PATH)
        def gate(knock: Knock) -> Answer:
            return self._answer(knock)

        @router.post(messages.JOBS_PATH)
        def submit(order: JobOrder, caller: CallerParam) -> JobStatus:
            _require_token(caller)
            with _needing_ray():
                self._enqueue(order)
                return self._status(order.id)

        @router.get(messages.JOBS_PATH)
        def status(job: str) -> JobStatus:
            with _needing_ray():
                return self._status(job)

        @router.post(messages.CANCEL_PATH)
        def cancel(request: dict[str, str], caller: CallerParam) -> JobStatus:
            _require_token(caller)
            with _needing_ray():
                job_id = self._status(request.get("job", "")).id
                self._queue.cancel(job_id)
                return self._status(job_id)

    @property
    def _standing(self) -> Standing:
        return self.service.feature(FairShare).standing

    def _now(self) -> float:
        """A clock that is set ahead would open every gate, and one set back keep them shut."""
        return self._started_at + time.monotonic() - self._started_s

    def _enforces(self, job: Job) -> bool:
        config = self.service.config
        return config.mode_for(config.fair_share, job) is Mode.ENFORCE

    def _answer(self, knock: Knock) -> Answer:
        now = self._now()
        if not self._enforces(job_of(knock.tenant, knock.driver, Kind.TASK, 0, now)):
            return Answer()
        if any(ticket.kind not in (Kind.TASK, Kind.ACTOR) for ticket in knock.waiting):
            raise GputrimError("only tasks and actors wait at the gate")
        if now - (self._observed_at or self._started_at) > _BLIND_AFTER_S:
            return Answer()
        with self._lock:
            self._desk.hear(knock, now)
            self._admit(now)
            answer = Answer(gated=True, admitted=self._desk.granted(knock.driver))
            first = self._desk.next_of(knock.driver)
            for job, hold in self._desk.holds([first] if first else [], self._standing, now):
                self._note(replace(job, submitted_at=0), hold)
                return replace(answer, notice=hold.reason, notice_about=hold.occasion)
        return answer

    def _admit(self, now: float) -> None:
        """After a start, it first has to learn what the cluster has and what already runs."""
        if self._observed_at and (self._counted or now - self._started_at > _BLIND_AFTER_S):
            self._desk.admit(self._standing, now)

    def _note(self, job: Job, hold: Hold) -> None:
        decision = hold.decision(job, Action.HOLD, Mode.ENFORCE, time.time())
        self._held[job.id, hold.occasion] = decision

    def _enqueue(self, order: JobOrder) -> None:
        entry, tenant = Entry(order, self._now()), order.tenant
        standing, job = self._standing, job_in(entry)
        if tenant.priority_class and not standing.rules.tree.may_use(
            tenant.account, tenant.priority_class
        ):
            raise GputrimError(f"account {tenant.account} has no class {tenant.priority_class!r}")
        with self._lock:
            for _, hold in self._desk.holds([job], standing, entry.at):
                if hold.never and self._enforces(job):
                    raise GputrimError(hold.reason)
        self._queue.add(entry)

    def _status(self, job_id: str) -> JobStatus:
        if not (entry := self._queue.find(job_id)):
            raise HTTPException(404, f"the queue holds no job {job_id!r}")
        exposed = entry.stage is Stage.QUEUED and not self._queue.has_standby
        status = JobStatus(id=job_id, stage=entry.stage, reason=entry.reason, needs_service=exposed)
        with self._lock:
            if job := self._desk.queued.get(job_id):
                for _, hold in self._desk.holds([job], self._standing, self._now()):
                    return replace(status, reason=hold.reason, held_by=hold.occasion)
        return status

    def _observe(self) -> None:
        self._queue.beat()
        gpus, now = self._gcs.gpus(), self._now()
        with self._lock:
            self._desk.observe(gpus, self._standing, now)
            self._observed_at = now
            for job in [job for job in self._desk.queued.values() if not self._enforces(job)]:
                self._desk.started[job.id] = self._desk.queued.pop(job.id)
            self._admit(now)

    def _repeat(self, name: str, step: Callable[[], None]) -> None:
        last_error, due_s = "", 0.0
        while not self._stopping.is_set():
            if self._desk.is_busy or time.monotonic() >= due_s:
                try:
                    step()
                    last_error = ""
                except Exception as error:
                    if str(error) != last_error:
                        log.error("%s failed: %s", name, error)
                    last_error = str(error)
                due_s = time.monotonic() + _IDLE_POLL_S
            self._stopping.wait(_BUSY_POLL_S)


def _admission(job: Job, at: float) -> Decision:
    waited = format_duration(max(at - job.submitted_at, 0))
    return Decision(
        policy=Policy.FAIR_SHARE,
        action=Action.ADMIT,
        job=job,
        at=at,
        mode=Mode.ENFORCE,
        reason=f"Its turn came after {waited} in the queue.",
    )


@contextmanager
def _needing_ray() -> Iterator[None]:
    try:
        yield
    except RayUnavailableError as error:
        raise HTTPException(503, str(error)) from error


def _require_token(caller: Caller) -> None:
    if not caller.is_system:
        raise HTTPException(403, "running or cancelling a job needs the Ray cluster's token")
