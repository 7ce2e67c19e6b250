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
from gputrim.common.records.jobs import Job
from gputrim.slurm_integration.limits import Limits
from gputrim.slurm_integration.marker import new_ticket
from gputrim.slurm_integration.rules import Rules
from gputrim.slurm_integration.submit.form import CLOSED_MARKER, TICKET, Form
from gputrim.slurm_integration.submit.request import Request, split_fields
from gputrim.slurm_integration.submit.script import (
    PONG,
    Directives,
    Hazards,
    read_directives,
)
from gputrim.slurm_integration.submit.wire import Fields

_MOST_FORMS = 256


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
        self._view: View | None = None
        self._forms: dict[object, Form] = {}

    def answer(self, fields: Fields, view: View, now: float) -> Answer:
        options, argv, environment = split_fields(fields)
        form = self._form(options, view)
        if form is None:
            return Answer(
                {"notice": PONG} if read_directives(fields.get("script", "")).ping else {}
            )
        request, ticket = form.request, new_ticket()
        argv = argv[1:] if request.is_batch else argv or [request.text("name")]
        job = Job(
            id="",
            user=form.user,
            submitted_at=now,
            requested=form.setting.resources,
            name=request.text("name")[:200],
            account=request.account,
            partition=form.partition,
            qos=request.text("qos"),
            kind=form.kind,
            ticket=ticket,
            workload=identify(
                self._key,
                form.user,
                script=request.text("script"),
                argv=argv,
                context=form.context,
                environment=environment,
            ),
        )
        forecast = self._forecast_for(job)
        terms = self._terms(form, form.hazards(argv), view, ticket)
        decision = rightsize(job, forecast, form.supply, terms, self._config, now)

        trimmed = decision.action is Action.TRIM and decision.mode is Mode.ENFORCE
        trim = form.trim(decision.resources) if trimmed and decision.resources else None
        if isinstance(trim, dict):
            edits, given = dict(trim), decision.resources
        else:
            if trim:
                terms = replace(terms, cannot_change=trim)
                decision = rightsize(job, forecast, form.supply, terms, self._config, now)
            is_final = terms.opted_out or terms.stated_memory_mib or terms.cannot_share
            edits, given = {"marker": CLOSED_MARKER if is_final else form.open_marker}, None
        edits["marker"] = edits["marker"].replace(TICKET, ticket, 1)
        if line := self._notice(decision, forecast, form.directives):
            edits["notice"] = line
        self._unseen.add(now, job.partition, (given or job.requested).gpus * request.jobs_at_once)
        return Answer(edits, decision)

    def _form(self, options: Fields, view: View) -> Form | None:
        """None for what is no job of ours. Forms are forgotten with the view that they rest on."""
        if view is not self._view or len(self._forms) >= _MOST_FORMS:
            self._view, self._forms = view, {}
        key = tuple(options.items())
        if (form := self._forms.get(key)) is None:
            request = Request.read(options)
            if not request.asks:
                return None
            form = self._forms[key] = Form(request, view.rules, view.limits, view.supply)
        return None if form.directives.ping else form

    def _terms(self, form: Form, hazards: Hazards, view: View, ticket: str) -> Terms:
        """Whatever rules sharing out for good is also in `cannot_share`."""
        lasting = form.cannot_change or hazards.to_any_trim
        passing = None
        if form.user in view.rerunning_users:
            passing = "another of its owner's jobs is being rerun"
        elif not view.can_store:
            passing = "gputrim cannot write to its store just now"
        siblings = (form.request.jobs_at_once - 1) * form.setting.resources.gpus
        return Terms(
            opted_out=form.directives.off,
            stated_memory_mib=form.directives.gpu_memory_mib,
            cannot_change=lasting or passing,
            cannot_share=lasting or hazards.to_sharing or form.cannot_share,
            cannot_reduce=hazards.to_fewer_gpus,
            cannot_retype=form.cannot_retype,
            max_time_limit_s=form.setting.max_time_s,
            time_limit_is_default=form.request.number("time_limit") is None,
            unseen_gpus=self._unseen.since(view.supply.at, form.partition) + siblings,
            draw=draw_for(ticket),
        )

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


def draw_for(ticket: str) -> float:
    """The ticket is random, and so a job that was drawn as a control stays one while it waits."""
    return int(ticket, 16) / 16.0 ** len(ticket)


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
