"""The routes behind `gputrim report`, `usage` and `top`, and the record of unallocated time."""

import time
from collections import defaultdict
from typing import TYPE_CHECKING, Annotated

from fastapi import APIRouter, HTTPException, Query, Response

from gputrim.common.records.codec import encode
from gputrim.common.records.decisions import Decision
from gputrim.common.records.jobs import Snapshot
from gputrim.common.report.top import JobNow, job_now, spare_gpus, top_report, worst_first
from gputrim.common.report.usage import GroupBy, UsageQuery, Vacancy
from gputrim.common.service.access import CallerParam
from gputrim.common.service.feature import Feature
from gputrim.common.service.features.idle import IdleRelease
from gputrim.common.store.reports import Live, read_job, read_usage

if TYPE_CHECKING:
    from gputrim.common.service.service import Service

_SPELL_S = 3600  # unallocated time is stored in spells of up to this length
_MOST_MISSED_LOOKS = 10

JobParam = Annotated[str, Query(pattern=r"^[^\x00]{1,200}$")]  # PostgreSQL takes no NUL
Moment = Annotated[float, Query(ge=0, le=1e11)]
Rows = Annotated[int | None, Query(ge=1, le=10**9)]


def jobs_now(service: "Service", snapshot: Snapshot) -> list[JobNow]:
    """Running jobs with their newest readings, most waste first."""
    idle = next((f for f in service.features if isinstance(f, IdleRelease)), None)
    activities = {key: one.activity for key, one in idle.assessments.items()} if idle else {}
    now = time.time()
    return worst_first(
        job_now(job, service.tracker.latest(job.key), activities.get(job.key), service.config, now)
        for job in snapshot.running
    )


class Reports(Feature):
    def __init__(self, service: "Service") -> None:
        super().__init__(service)
        self._spell_from = self._looked_at = 0.0
        self._vacant_s: dict[tuple[str, str], float] = defaultdict(float)

    def decide(self, snapshot: Snapshot) -> tuple[Decision, ...]:
        before, self._looked_at = self._looked_at, snapshot.at
        longest_s = max(_MOST_MISSED_LOOKS * self.service.config.service.interval_s, 60)
        if not 0 < snapshot.at - before <= longest_s:
            self._spell_from = 0.0  # nothing is claimed about time that was not watched
            return ()
        if before - self._spell_from >= _SPELL_S:
            self._spell_from = before
            self._vacant_s.clear()
        self._vacant_s["", ""] += 0  # a cluster that has scaled to nothing is still watched
        for node, spare in spare_gpus(snapshot).items():
            group = node.gpu_type or "", ",".join(node.partitions)
            self._vacant_s[group] += spare * (snapshot.at - before) if node.available else 0
        self.service.store.totals.save_vacancies(
            Vacancy(self._spell_from, snapshot.at, *group, gpu_s)
            for group, gpu_s in self._vacant_s.items()
        )
        return ()

    def routes(self, router: APIRouter) -> None:
        service = self.service

        @router.get("/v1/report")
        def report(job: JobParam, caller: CallerParam) -> Response:
            live = Live(service.snapshot, service.tracker.run, service.tracker.timeline)
            return _json(read_job(service.store, service.config, job, live, caller.may_see))

        @router.get("/v1/usage")
        def usage(
            caller: CallerParam,
            since: Moment,
            until: Moment,
            by: GroupBy = GroupBy.USER,
            user: str | None = None,
            account: str | None = None,
            most_rows: Rows = None,
        ) -> Response:
            if user is not None and not caller.may_see(user):
                raise HTTPException(403, "only an operator may see another user's usage")
            query = UsageQuery(
                by=by,
                since=since,
                until=max(until, since),
                user=user if caller.is_operator else caller.user,
                account=account,
                most_rows=most_rows,
            )
            return _json(read_usage(service.store, service.config, query))

        @router.get("/v1/top")
        def top(caller: CallerParam, most_rows: Rows = None) -> Response:
            snapshot = service.snapshot
            if not snapshot.at:
                raise HTTPException(503, "the service has not heard from the scheduler yet")
            everyone = jobs_now(service, snapshot)
            shown = [one for one in everyone if caller.may_see(one.job.user)][:most_rows]
            return _json(top_report(snapshot, everyone, shown, service.config.prices.currency))


def _json(report: object) -> Response:
    return Response(encode(report), media_type="application/json")
