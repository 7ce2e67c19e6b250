"""The service's side of rightsizing: it answers the hook, and keeps the record."""

import math
import random
import secrets
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import cast

from fastapi import APIRouter, HTTPException

from gputrim.common.decide.rightsize import Terms, need_of, notice, rightsize
from gputrim.common.decide.supply import Pool, Supply, supply_of
from gputrim.common.identity import identify
from gputrim.common.predict.recent import Recent
from gputrim.common.records.decisions import Action, Decision, Mode, Policy
from gputrim.common.records.forecasts import Basis
from gputrim.common.records.jobs import Job, Snapshot, State, Workload
from gputrim.common.report.text import printable
from gputrim.common.service.access import CallerParam
from gputrim.common.service.feature import Feature
from gputrim.common.service.service import Service
from gputrim.common.store.hash_key import hash_key
from gputrim.ray_integration.claims import Claim
from gputrim.ray_integration.messages import (
    GRANTS_PATH,
    REPORT_PATH,
    Advice,
    Grant,
    Report,
    Request,
)
from gputrim.ray_integration.placement import Placer
from gputrim.ray_integration.scheduler import CARD_SIZES, RayScheduler

_WAITING = "ray_waiting"  # in the store: the ids of waiting work by ticket, for after a restart
_OPEN_TICKETS = 100_000
_RECALLED_RUNS = 2000
_ENDINGS = {State.OUT_OF_GPU_MEMORY: "ran out of GPU memory"}
_OPT_OUT = "set GPUTRIM=off"
_TOO_EARLY = "it was submitted before gputrim could answer"
# Either fails with an error of the program's own, which Ray would not retry.
_OWN_ERROR = "a task that missed what it asked for would fail without a rerun"


class Rightsizing(Feature):
    def __init__(self, service: Service) -> None:
        super().__init__(service)
        self._scheduler = cast(RayScheduler, service.scheduler)
        self._key = hash_key(service.config)
        self._placer = Placer(service.config.rightsize)
        self._supply = Supply(0, ())
        self._unseen_gpus = 0.0
        self._granted: Recent[Claim] = Recent(_OPEN_TICKETS)
        self._heard: Recent[bool] = Recent(_OPEN_TICKETS)  # reports, by id
        self._waiting: dict[str, list[str]] = service.store.get_state(_WAITING) or {}
        self._measured_mib: dict[str, int] = service.store.get_state(CARD_SIZES) or {}
        self._scheduler.card_mib |= self._measured_mib
        self._lock = threading.Lock()

    def start(self) -> None:
        store = self.service.store
        runs = (*store.closed_runs(most=_RECALLED_RUNS), *store.open_runs())
        self._scheduler.recall(run.job for run in runs)
        for ticket, decision in store.journal.submissions(list(self._waiting)).items():
            self._claim(self._waiting[ticket], Claim.granted(decision))

    def routes(self, router: APIRouter) -> None:
        def require_cluster(caller: CallerParam) -> None:
            if not caller.is_system:
                raise HTTPException(403, "only Ray's own user, or its token, may submit work")

        @router.post(REPORT_PATH)
        def report(report: Report, caller: CallerParam) -> list[Advice]:
            require_cluster(caller)
            return self.advise(report)

        @router.post(GRANTS_PATH)
        def grants(requests: list[Request], caller: CallerParam) -> list[Grant]:
            require_cluster(caller)
            return self.grant(requests)

    def decide(self, snapshot: Snapshot) -> Iterable[Decision]:
        card_mib = self._card_sizes(snapshot)
        sized = (replace(n, gpu_memory_mib=card_mib.get(n.gpu_type)) for n in snapshot.nodes)
        supply = supply_of(replace(snapshot, nodes=tuple(sized)))
        up = {pool.gpu_type for pool in supply.pools}
        # The autoscaler may bring the types that are configured or, from zero, those last seen.
        for_sale = self.service.config.ray.gpu_memory_mib or (() if up else card_mib)
        stopped = [_stopped(kind, card_mib[kind]) for kind in for_sale if kind not in up]
        supply = replace(supply, pools=(*supply.pools, *stopped))
        usable = {pool.gpu_type: pool.card_mib for pool in supply.pools if pool.card_mib}
        ends_at = {job.id: at for job in snapshot.running if (at := self._expected_end(job))}
        with self._lock:
            self._supply, self._unseen_gpus = supply, 0
            self._placer.look(snapshot, usable, ends_at)
        self._record_reruns(snapshot)
        self._save_waiting(snapshot)
        return ()

    def advise(self, report: Report) -> list[Advice]:
        """Notes whose the ids are, and says which requests should next ask for a grant."""
        with self._lock:
            if report.id and self._heard.get(report.id):
                return []
            self._heard.put(report.id, True)
        unknown = [s.ticket for s in report.started if s.ticket and not self._granted.get(s.ticket)]
        if unknown:  # granted before a restart
            earlier = self.service.store.journal.submissions(unknown)
            with self._lock:
                for ticket, decision in earlier.items():
                    self._granted.put(ticket, Claim.granted(decision))
        for started in report.started:
            if claim := self._granted.get(started.ticket):
                trimmed = claim.trimmed and not started.is_rerun
                claim = replace(claim, trimmed=trimmed, is_rerun=started.is_rerun)
                self._claim([started.id], replace(claim, failed=started.failed))
        advice, left = [], []
        for each in report.left_alone:
            trimmed_gpus, told = {}, None
            for arguments, ids in each.ids.items():
                decision = self._would(replace(each.request, arguments=arguments))
                if decision.resources and decision.mode is Mode.ENFORCE:
                    trimmed_gpus[arguments] = decision.resources.gpus
                    decision = _not_applied(decision, _TOO_EARLY)
                else:
                    told = told or _notice(decision, each.request)
                if ids:
                    self._claim(ids, Claim.of(decision.job))
                    self._unseen_gpus += len(ids) * each.request.resources.gpus
                    left.append(decision)
            advice.append(Advice(trimmed_gpus, told))
        self.service.store.journal.record(left)
        return advice

    def _would(self, request: Request) -> Decision:
        """Scarcity is judged with the grant, when the whole burst is known."""
        now = time.time()
        job, terms = self._job(request, now), replace(_terms(request), unseen_gpus=math.inf)
        forecast = self.service.history.forecast(job)
        return rightsize(job, forecast, self._supply, terms, self.service.config, now)

    def grant(self, requests: Sequence[Request]) -> list[Grant]:
        now = time.time()
        with self._lock:
            self._unseen_gpus += sum(request.resources.gpus for request in requests)
            answers = [self._grant(request, now) for request in requests]
        # If this fails, so does the reply, and nothing is trimmed without its record.
        self.service.store.journal.record([decision for decision, _ in answers])
        return [grant for _, grant in answers]

    def _grant(self, request: Request, now: float) -> tuple[Decision, Grant]:
        config, job = self.service.config, self._job(request, now)
        forecast = self.service.history.forecast(job)
        terms = replace(_terms(request), unseen_gpus=self._unseen_gpus, draw=random.random())
        decision = rightsize(job, forecast, self._supply, terms, config, now)
        grant = Grant(ticket=job.ticket)
        need = need_of(forecast, terms, config, now)
        if decision.resources and decision.mode is Mode.ENFORCE and not isinstance(need, str):
            ends_at = now + forecast.runtime_s.point if forecast.runtime_s else None
            place = self._placer.place(
                job, need, constrained=request.constrained, now=now, ends_at=ends_at
            )
            if place and (place.gpus < 1 or need.stated):
                share_mib = math.floor(place.gpus * place.card_mib) if place.gpus < 1 else None
                resources = replace(
                    job.requested,
                    gpus=place.gpus,
                    gpu_type=place.gpu_type,
                    gpu_memory_mib=share_mib,
                )
                decision = replace(decision, resources=resources)
                grant = replace(
                    grant,
                    gpus=place.gpus,
                    share_mib=share_mib,
                    gpu_type=place.gpu_type,
                    node_id=self._scheduler.node_ids.get(place.node or ""),
                )
            else:
                decision = _not_applied(decision, "it needs all of a GPU that it may land on")
        self._granted.put(job.ticket, Claim.granted(decision))
        return decision, replace(grant, notice=_notice(decision, request))

    def _job(self, request: Request, now: float) -> Job:
        parts = [request.name, request.code, request.arguments]
        exact = identify(self._key, request.user, context=parts)
        family = identify(self._key, request.user, context=[request.name])
        return Job(
            id="",
            user=request.user,
            account=request.account,
            name=request.name,
            kind=request.kind,
            submitted_at=now,
            requested=request.resources,
            workload=Workload(exact.key, family.key),
            ticket=secrets.token_hex(8),
        )

    def _claim(self, ids: Sequence[str], claim: Claim) -> None:
        with self._lock:
            for work_id in ids:
                self._scheduler.claims.put(work_id, claim)

    def _expected_end(self, job: Job) -> float | None:
        runtime_s = self.service.history.forecast(job).runtime_s if job.workload else None
        return job.key.started_at + runtime_s.point if runtime_s else None

    def _card_sizes(self, snapshot: Snapshot) -> dict[str | None, int]:
        """The smallest card of each type. Sizes are kept for when the cluster is scaled to zero."""
        samples = self.service.tracker.devices()
        smallest: dict[str | None, int] = {}
        for node in snapshot.nodes:
            devices = samples[node.name].devices if node.name in samples else ()
            sizes = (device.memory_total_mib for device in devices if device.memory_total_mib)
            if mib := min(sizes, default=None):
                self._scheduler.card_mib[node.name] = mib
                smallest[node.gpu_type] = min(mib, smallest.get(node.gpu_type, mib))
        measured = self._measured_mib | {kind: mib for kind, mib in smallest.items() if kind}
        if measured != self._measured_mib:
            self.service.store.put_state(CARD_SIZES, measured)
            self._measured_mib = measured
            self._scheduler.card_mib |= measured
        return {**self.service.config.ray.gpu_memory_mib, **measured, **smallest}  # type: ignore[dict-item]

    def _save_waiting(self, snapshot: Snapshot) -> None:
        waiting: dict[str, list[str]] = {}
        for job in snapshot.pending:
            if job.ticket and not job.is_rerun:
                waiting.setdefault(job.ticket, []).append(job.id)
        if waiting != self._waiting:
            self.service.store.put_state(_WAITING, waiting)
            self._waiting = waiting

    def _record_reruns(self, snapshot: Snapshot) -> None:
        jobs = (*snapshot.pending, *snapshot.running, *snapshot.ended)
        rerun = {job.ticket for job in jobs if job.is_rerun}
        self.service.executor.record(
            Decision(
                policy=Policy.RIGHTSIZE,
                action=Action.RERUN,
                job=job,
                at=snapshot.at,
                mode=Mode.ENFORCE,
                reason=f"it {_ENDINGS.get(job.state, 'failed')} on its share, and reruns as asked",
            )
            for job in snapshot.ended
            if job.trimmed and job.ticket in rerun
        )


def _terms(request: Request) -> Terms:
    one_card = request.resources.gpus == 1
    return Terms(
        opted_out=request.opted_out,
        stated_memory_mib=request.stated_memory_mib,
        cannot_change=request.cannot_change,
        cannot_reduce=_OWN_ERROR,
        cannot_retype=None if request.stated_memory_mib and one_card else _OWN_ERROR,
    )


def _notice(decision: Decision, request: Request) -> str | None:
    name = printable(request.name)
    if request.stated_memory_mib and decision.action is Action.LEAVE:
        return f"gputrim: {name} is not given the share that it stated: {decision.reason}."
    if not request.stated_memory_mib and decision.evidence.get("basis") != Basis.OWN_RUNS:
        return None  # one function's calls with other arguments say too little about this one
    return notice(decision, _OPT_OUT, subject=name, reruns=request.reruns)


def _not_applied(decision: Decision, obstacle: str) -> Decision:
    reason = f"{decision.reason}; not applied, because {obstacle}"
    return replace(decision, mode=Mode.ADVISE, reason=reason)


def _stopped(gpu_type: str | None, card_mib: int) -> Pool:
    return Pool(
        gpu_type=gpu_type,
        card_mib=card_mib,
        partitions=(),
        gpus=1,
        free_gpus=0,
        waiting_gpus=0,
        cpus_per_gpu=None,
        host_memory_per_gpu_mib=None,
        shareable=True,
        can_stop=True,
    )
