"""Exemptions from idle release that owners and operators ask for."""

import threading
import time
from dataclasses import asdict
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, Field

from gputrim.common.decide.idle import Keep
from gputrim.common.errors import GputrimError
from gputrim.common.records.decisions import Action, Decision, Policy
from gputrim.common.records.jobs import Snapshot
from gputrim.common.report.text import printable
from gputrim.common.service.access import Caller, CallerParam
from gputrim.common.service.feature import Feature
from gputrim.common.units import format_duration

if TYPE_CHECKING:
    from gputrim.common.service.service import Service

_STATE = "keeps"


class KeepRequest(BaseModel):
    job: str = Field(min_length=1, max_length=200)
    for_s: float = Field(ge=0, allow_inf_nan=False)
    reason: str = Field(max_length=500)


class Keeps(Feature):
    def __init__(self, service: "Service") -> None:
        super().__init__(service)
        self._keeps = [Keep(**fields) for fields in service.store.get_state(_STATE) or ()]
        self._lock = threading.Lock()

    def current(self) -> list[Keep]:
        return self._keeps

    def routes(self, router: APIRouter) -> None:
        @router.post("/v1/keep")
        def keep(request: KeepRequest, caller: CallerParam) -> dict[str, Any]:
            return asdict(self._keep(request, caller))

    def _keep(self, request: KeepRequest, caller: Caller) -> Keep:
        config, snapshot = self.service.config, self.service.snapshot
        reason = printable(request.reason).strip()
        if not reason:
            raise GputrimError("give a reason, which the site's operators will see")
        if request.for_s > config.idle.max_keep_s:
            longest = format_duration(config.idle.max_keep_s)
            raise GputrimError(f"this site keeps a job for at most {longest}; ask again by then")
        jobs = [
            job
            for job in (*snapshot.running, *snapshot.pending)
            if request.job in (job.id, job.label, job.array_id) and caller.may_see(job.user)
        ]
        if not jobs:
            whose = "" if caller.is_operator else " of yours"
            status = HTTPStatus.TOO_EARLY if _may_be_new(request.job, snapshot) else 404
            raise HTTPException(status, f"no GPU job {request.job!r}{whose} is running or waiting")
        now = time.time()
        keep = Keep(
            job_ref=request.job,
            owner=jobs[0].user,
            until=now + request.for_s,
            reason=reason,
            by=caller.user,
        )
        with self._lock:
            keeps = [k for k in self._keeps if k.until > now and k.job_ref != keep.job_ref]
            self.service.store.put_state(_STATE, [asdict(k) for k in (*keeps, keep)])
            self._keeps = [*keeps, keep]
        decision = Decision(
            policy=Policy.IDLE,
            action=Action.LEAVE,
            job=jobs[0],
            at=now,
            mode=config.mode_for(config.idle, jobs[0]),
            reason=f"Kept for {format_duration(request.for_s)} by {caller.user}: {reason}",
            evidence={"until": keep.until},
            occasion=f"{now:.3f}",
        )
        self.service.executor.record([decision])
        return keep


def _may_be_new(name: str, snapshot: Snapshot) -> bool:
    """Whether the next look could still find it. Slurm's ids rise; Ray's say nothing."""
    number = name.partition("_")[0]
    jobs = (*snapshot.running, *snapshot.pending, *snapshot.ended)
    return not (
        number.isdecimal()
        and any(job.id.isdecimal() and int(job.id) >= int(number) for job in jobs)
    )
