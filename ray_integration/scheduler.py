"""Ray behind the Scheduler protocol."""

import logging
import math
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from gputrim.common.config.root import Config
from gputrim.common.predict.recent import Recent
from gputrim.common.records.decisions import Action, Decision
from gputrim.common.records.jobs import Job, Kind, RunKey, Snapshot, State
from gputrim.common.report.text import printable
from gputrim.common.scheduler import SchedulerUnavailableError
from gputrim.ray_integration.claims import Claim
from gputrim.ray_integration.owner import owner_of
from gputrim.ray_integration.private.gcs import Gcs, RayUnavailableError
from gputrim.ray_integration.survey import Attempt, Survey
from gputrim.ray_integration.tables import AttemptKey, SubmissionRow

log = logging.getLogger(__name__)

CARD_SIZES = "ray_card_mib"  # in the store: one card's memory by GPU type, as agents report it
# Workers report their tasks once a second, so only what is older than this is surely known.
_REPORTING_LAG_S = 1.5
_REMEMBERED = 100_000
_ERRAND_TIMEOUT_S = 90
_INFORMING = {Action.REPORT, Action.WARN, Action.WITHDRAW}
_JOB_ENDINGS = {"SUCCEEDED": State.COMPLETED, "FAILED": State.FAILED, "STOPPED": State.CANCELLED}


class RayScheduler:
    def __init__(self, config: Config) -> None:
        self.gcs = Gcs(config.ray.address)
        self.claims: Recent[Claim] = Recent(_REMEMBERED)  # by task or actor id
        self.card_mib: dict[str, int] = dict(config.ray.gpu_memory_mib)  # by node or GPU type
        self.node_ids: dict[str, str] = {}
        # Ray's tables forget, but an attempt must keep the times and cards that it first had.
        self._seen: Recent[Job] = Recent(_REMEMBERED)
        self._running: dict[RunKey, Job] = {}
        self._recalled: dict[str, Job] = {}
        self._ended: set[AttemptKey] | None = None  # at the last look
        self._released: Recent[bool] = Recent(_REMEMBERED)

    def recall(self, jobs: Iterable[Job]) -> None:
        """Takes up the runs that were open or had just ended when the service last stopped."""
        for job in jobs:
            if job.ended_at is None:
                self._running[job.key] = job
            self._recalled[job.id] = job
            if job.ticket:
                self.claims.put(job.label if job.kind is Kind.TASK else job.id, Claim.of(job))

    def snapshot(self, since: float) -> Snapshot:
        now = time.time()
        try:
            survey = Survey(self.gcs, now)
            jobs = [self._completed(attempt) for attempt in survey.attempts(since, self._ended)]
        except RayUnavailableError as error:
            raise SchedulerUnavailableError(str(error)) from error
        jobs += self._reservations(survey)
        listed = {job.key for job in jobs}
        jobs += [
            self._vanished(job, now) for key, job in self._running.items() if key not in listed
        ]
        self._running = {job.key: job for job in jobs if job.state is State.RUNNING}
        self._ended = survey.ended()
        self.node_ids = {node.label: node.id for node in survey.nodes.values()}
        return Snapshot(
            at=now - _REPORTING_LAG_S,
            nodes=survey.node_records(self.card_mib),
            running=tuple(self._running.values()),
            pending=tuple(job for job in jobs if job.state is State.PENDING),
            ended=tuple(job for job in jobs if job.runtime_s is not None),
        )

    def apply(self, decisions: Sequence[Decision]) -> Sequence[bool]:
        try:
            survey = Survey(self.gcs, time.time())
            jobs = [self._completed(attempt) for attempt in survey.attempts(time.time(), None)]
        except RayUnavailableError as error:
            log.warning("%d decisions are left for the next look: %s", len(decisions), error)
            return [False] * len(decisions)
        current = {job.key: job for job in jobs + self._reservations(survey)}
        standing = [_stands(decision, current.get(decision.job.key)) for decision in decisions]
        try:
            scaled = self._scale_down([d for d, ok in zip(decisions, standing, strict=True) if ok])
            return [
                ok and self._carry_out(decision, scaled)
                for decision, ok in zip(decisions, standing, strict=True)
            ]
        except RayUnavailableError as error:
            raise SchedulerUnavailableError(str(error)) from error

    def _completed(self, attempt: Attempt) -> Job:
        """Adds what was seen of it earlier, and what the hook said."""
        row, job = attempt.row, attempt.job
        earlier = self._seen.get(row.key) or self._before_restart(job)
        if job.kind is Kind.BATCH:
            job = earlier if earlier and earlier.ended_at else self._with_submission(job)
        if earlier:
            job = replace(
                job,
                submitted_at=earlier.submitted_at,
                started_at=job.started_at and (earlier.started_at or job.started_at),
                slots=earlier.slots or job.slots,
                granted=job.granted or earlier.granted,  # its node may have gone
            )
        self._seen.put(row.key, job)
        if claim := self.claims.get(row.id):
            job = claim.applied_to(job)
            if claim.failed and job.state is State.COMPLETED:
                job = replace(job, state=State.FAILED)
        if job.ended_at and self._released.get(job.id):
            job = replace(job, state=State.CANCELLED)
        return job

    def _before_restart(self, job: Job) -> Job | None:
        """Ray gives an actor's start in two ways, and a run with another start is another run."""
        earlier = self._recalled.pop(job.id, None) if job.kind is not Kind.TASK else None
        restarted = earlier and earlier.ended_at and (job.started_at or math.inf) > earlier.ended_at
        return None if restarted else earlier

    def _with_submission(self, job: Job) -> Job:
        row = self.gcs.submissions([job.label]).get(job.label) or SubmissionRow()
        owner = owner_of(row.metadata)
        state = _JOB_ENDINGS.get(row.status, State.INTERRUPTED) if job.ended_at else job.state
        return replace(job, user=owner.user, account=owner.account, state=state)

    def _reservations(self, survey: Survey) -> list[Job]:
        started = {job.id: job.key.started_at for job in self._running.values()}
        return [
            replace(job, started_at=max(job.started_at, started.get(job.id, 0)))
            if job.started_at
            else job
            for job in survey.groups_without_work()
        ]

    def _vanished(self, job: Job, now: float) -> Job:
        """A group came into use or was removed, an actor restarted, or Ray forgot a task."""
        state = State.COMPLETED if job.kind is Kind.RESERVATION else State.INTERRUPTED
        return replace(
            job, ended_at=now, state=State.CANCELLED if self._released.get(job.id) else state
        )

    def _carry_out(self, decision: Decision, scaled: set[str]) -> bool:
        job = decision.job
        if decision.action is Action.RELEASE:
            if not self._release(job, scaled):
                return False
            self._released.put(job.id, True)
        elif decision.action not in _INFORMING:
            return False
        if job.array_id and job.kind is not Kind.SERVICE:
            line = f"gputrim: {job.name or job.kind} {job.display_id}: {decision.reason}"
            self.gcs.tell_driver(job.array_id, printable(line))
        return True

    def _release(self, job: Job, scaled: set[str]) -> bool:
        if job.kind is Kind.ACTOR:
            self.gcs.kill_actor(job.id)
        elif job.kind is Kind.RESERVATION:
            self.gcs.remove_placement_group(job.id)
        elif job.kind is Kind.BATCH:
            return self._errand("stop-job", job.label)
        else:
            # Only its owner can cancel a task: Ray would retry one whose worker was killed.
            return job.kind is Kind.SERVICE and job.array_id in scaled
        return True

    def _scale_down(self, decisions: Sequence[Decision]) -> set[str]:
        """Returns the deployments that Serve scaled down."""
        released = (d.job for d in decisions if d.action is Action.RELEASE)
        replicas = Counter(job.array_id or "" for job in released if job.kind is Kind.SERVICE)
        return {
            name for name, count in replicas.items() if self._errand("scale-down", name, str(count))
        }

    def _errand(self, *arguments: str) -> bool:
        command = [sys.executable, "-m", "gputrim.ray_integration.errands", self.gcs.head()]
        try:
            done = subprocess.run(
                [*command, *arguments], capture_output=True, text=True, timeout=_ERRAND_TIMEOUT_S
            )
        except subprocess.TimeoutExpired as error:
            raise RayUnavailableError(f"Ray did not finish {arguments[0]} in time") from error
        if done.returncode:
            log.warning("%s failed: %s", " ".join(arguments), done.stderr[-2000:])
        return not done.returncode


def _stands(decision: Decision, current: Job | None) -> bool:
    judged = decision.job
    return current is not None and (current.state, current.abandoned) == (
        judged.state,
        judged.abandoned,
    )
