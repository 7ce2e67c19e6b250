"""Answers one submission from memory: asks the policy, and turns its decision into edits."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

from gputrim.common.config.root import Config
from gputrim.common.decide.rightsize import Terms, notice, rightsize
from gputrim.common.decide.supply import Supply
from gputrim.common.decide.time_limit import time_limit_notice
from gputrim.common.identity import identify
from gputrim.common.records.decisions import Action, Decision, Mode
from gputrim.common.records.forecasts import Forecast
from gputrim.common.records.jobs import Job, Kind
from gputrim.slurm_integration.limits import Limits
from gputrim.slurm_integration.marker import Marker, Stage, new_ticket
from gputrim.slurm_integration.rules import Rules
from gputrim.slurm_integration.submit import obstacles
from gputrim.slurm_integration.submit.request import Request
from gputrim.slurm_integration.submit.rewrite import shareable_later, trim_edits
from gputrim.slurm_integration.submit.script import PONG, Directives, find_hazards, read_directives
from gputrim.slurm_integration.submit.setting import Setting, setting_of
from gputrim.slurm_integration.submit.wire import Fields

RERUN_IN_FLIGHT = "another of its owner's jobs is being rerun"


@dataclass(frozen=True, slots=True, kw_only=True)
class View:
    """What the service last saw."""

    rules: Rules
    limits: Limits
    supply: Supply
    rerunning_users: frozenset[str] = frozenset()
    can_store: bool = True


@dataclass(frozen=True, slots=True)
class Answer:
    edits: Fields
    decision: Decision | None = None


class Desk:
    def __init__(
        self, config: Config, key: bytes, forecast_for: Callable[[Job], Forecast | None]
    ) -> None:
        self._config = config
        self._key = key
        self._forecast_for = forecast_for
        self._unseen = _UnseenDemand()

    def answer(self, fields: Fields, view: View, now: float) -> Answer:
        request = Request.read(fields)
        directives = read_directives(request.text("script"))
        if directives.ping:
            return Answer({"notice": PONG})
        if not request.asks:
            return Answer({})
        setting, ticket = setting_of(request, view.rules, view.limits), new_ticket()
        job = self._job(setting, ticket, now)
        terms = replace(
            _terms(setting, directives),
            unseen_gpus=self._unseen.since(view.supply.at, job.partition)
            + (request.jobs_at_once - 1) * job.requested.gpus,
            draw=draw_for(ticket),
        )
        forecast = self._forecast_for(job)
        decision = self._decide(job, forecast, setting, terms, view, now)

        given = decision.resources if decision.mode is Mode.ENFORCE else None
        if given and decision.action is Action.TRIM:
            edits = trim_edits(setting, given, ticket)
        else:
            barred = terms.opted_out or terms.cannot_change or terms.cannot_share
            later = (
                None if barred or directives.gpu_memory_mib else shareable_later(setting, ticket)
            )
            edits = {"marker": str(later or Marker(stage=Stage.SEEN, ticket=ticket))}
        if line := self._notice(decision, forecast, directives):
            edits["notice"] = line
        gpus = (given or job.requested).gpus * request.jobs_at_once
        self._unseen.add(now, job.partition, gpus)
        return Answer(edits, decision)

    def _notice(
        self, decision: Decision, forecast: Forecast | None, said: Directives
    ) -> str | None:
        job, config = decision.job, self._config
        if said.problem and decision.mode is not Mode.OBSERVE:
            return f"gputrim: left as asked; check #GPUTRIM: {said.problem}."
        if line := notice(decision):
            return line
        quiet = said.off or config.mode_for(config.priority, job) is Mode.OBSERVE
        return None if quiet else time_limit_notice(job, forecast)

    def _decide(
        self,
        job: Job,
        forecast: Forecast | None,
        setting: Setting,
        terms: Terms,
        view: View,
        now: float,
    ) -> Decision:
        if job.user in view.rerunning_users:
            terms = replace(terms, cannot_change=terms.cannot_change or RERUN_IN_FLIGHT)
        if not view.can_store:
            terms = replace(terms, cannot_change="gputrim cannot write to its store just now")
        # Only the cards that its constraints leave it count as its choices.
        kinds = {(hardware.gpu_type or "").lower() for hardware in setting.hardware}
        pools = tuple(p for p in view.supply.pools if (p.gpu_type or "").lower() in kinds)
        supply = Supply(view.supply.at, pools or view.supply.pools)
        decision = rightsize(job, forecast, supply, terms, self._config, now)
        given = decision.resources if decision.mode is Mode.ENFORCE else None
        if given and (obstacle := obstacles.against_result(setting, given)):
            terms = replace(terms, cannot_change=obstacle)
            return rightsize(job, forecast, supply, terms, self._config, now)
        return decision

    def _job(self, setting: Setting, ticket: str, now: float) -> Job:
        request, asked = setting.request, setting.resources
        user = request.text("user_name") or request.text("user_id")
        # A script that is given more GPUs or tasks than before may well use them.
        shape = f"{request.count} {asked.nodes} {request.tasks} {request.text('het_job_offset')}"
        is_batch = request.is_batch or request.number("het_job_offset") is not None
        return Job(
            id="",
            user=user,
            submitted_at=now,
            requested=asked,
            name=request.text("name")[:200],
            account=request.account,
            partition=",".join(p.name for p in setting.partitions) or request.text("partition"),
            qos=request.text("qos"),
            kind=Kind.BATCH if is_batch else Kind.INTERACTIVE,
            ticket=ticket,
            workload=identify(
                self._key,
                user,
                script=request.text("script"),
                argv=request.argv or ([] if request.is_batch else [request.text("name")]),
                context=(request.text("work_dir"), shape),
                environment=request.environment,
            ),
        )


def draw_for(ticket: str) -> float:
    """The ticket is random, and so a job that was drawn as a control stays one while it waits."""
    return int(ticket, 16) / 16.0 ** len(ticket)


def _terms(setting: Setting, directives: Directives) -> Terms:
    hazards = find_hazards(setting.request.text("script"), " ".join(setting.request.argv))
    cannot_change = obstacles.against_any_change(setting) or hazards.to_any_trim
    return Terms(
        opted_out=directives.off,
        stated_memory_mib=directives.gpu_memory_mib,
        cannot_change=cannot_change,
        cannot_share=cannot_change or hazards.to_sharing or obstacles.against_sharing(setting),
        cannot_reduce=hazards.to_fewer_gpus,
        cannot_retype=obstacles.against_retyping(setting),
        max_time_limit_s=setting.max_time_s,
        time_limit_is_default=setting.request.number("time_limit") is None,
    )


class _UnseenDemand:
    """GPUs asked for since the service last looked, so that a burst counts as contention."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, str, float]] = deque()
        self._by_partition: dict[str, float] = {}

    def add(self, at: float, partition: str, gpus: float) -> None:
        self._recent.append((at, partition, gpus))
        self._by_partition[partition] = self._by_partition.get(partition, 0) + gpus

    def since(self, seen_at: float, partition: str) -> float:
        while self._recent and self._recent[0][0] < seen_at:
            _, earlier, gpus = self._recent.popleft()
            self._by_partition[earlier] -= gpus
        if not self._recent:
            self._by_partition.clear()
        return self._by_partition.get(partition, 0)
