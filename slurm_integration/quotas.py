"""Slurm enforces quotas itself. This tells a held job which limit it is, and when it clears."""

import re
import time
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from gputrim.common.decide.quotas import Hold, Quota, freed_by
from gputrim.common.records.decisions import Action, Decision
from gputrim.common.records.jobs import Job, Snapshot
from gputrim.common.service.feature import Feature
from gputrim.slurm_integration.commands import SlurmCommands
from gputrim.slurm_integration.limits import Limit, Limits, read_limits
from gputrim.slurm_integration.rules import Rules, read_rules

if TYPE_CHECKING:
    from gputrim.common.service.service import Service

# Slurm's reason for waiting, with TRES for GRES or Billing -> the setting behind it
_SETTINGS = {
    "AssocGrpTRES": "GrpTRES",
    "QOSGrpTRES": "GrpTRES",
    "AssocGrpTRESMinutes": "GrpTRESMins",
    "QOSGrpTRESMinutes": "GrpTRESMins",
    "QOSMaxTRESPerUser": "MaxTRESPU",
    "MaxTRESPerAccount": "MaxTRESPA",
    "AssocMaxTRESPerJob": "MaxTRES",
    "QOSMaxTRESPerJob": "MaxTRES",
}
_TRES = re.compile("GRES|Billing")
_REMIND_AFTER_S = 86400


class QuotaNotices(Feature):
    def __init__(self, service: "Service") -> None:
        super().__init__(service)
        self._commands = SlurmCommands(service.config.slurm.bin_dir, service.config.slurm.conf)
        self._explained: set[tuple[str, str]] = set()
        self._told_at: dict[tuple[str, str], float] = {}

    def decide(self, snapshot: Snapshot) -> Iterable[Decision]:
        held = {
            (job.id, job.pending_reason): job
            for job in snapshot.pending
            if job.blocked and _setting(job)
        }
        new = [job for key, job in held.items() if key not in self._explained]
        decisions = list(self._explain(new, snapshot)) if new else []
        self._explained = set(held)
        return decisions

    def _explain(self, jobs: list[Job], snapshot: Snapshot) -> Iterator[Decision]:
        config = self.service.config
        rules = read_rules(self._commands)
        explainer = Explainer(rules, read_limits(self._commands, rules), snapshot)
        for job in jobs:
            if hold := explainer.hold(job):
                # One message a day is enough. `gputrim why` has the reason for every job.
                news = (job.user, hold.occasion)
                action = Action.LEAVE
                if snapshot.at - self._told_at.get(news, 0) > _REMIND_AFTER_S:
                    action, self._told_at[news] = Action.REPORT, snapshot.at
                mode = config.mode_for(config.fair_share, job)
                yield hold.decision(job, action, mode, snapshot.at)


class Explainer:
    def __init__(self, rules: Rules, limits: Limits, snapshot: Snapshot) -> None:
        self._rules, self._limits, self._running = rules, limits, snapshot.running
        self._bound: dict[tuple[str, ...], list[Limit]] = {}
        self._holds: dict[tuple[object, ...], Hold | None] = {}

    def hold(self, job: Job) -> Hold | None:
        question = (*_standing(job), job.pending_reason, job.held.gpus, job.held.gpu_type)
        if question not in self._holds:
            of_qos = not job.pending_reason.startswith("Assoc")
            holds = [
                self._under(job, limit, most)
                for limit in self._limits_on(job)
                if limit.setting == _setting(job) and limit.holder.startswith("qos") == of_qos
                if (most := self._in_gpus(job, limit)) is not None
            ]
            # Slurm does not say whose limit it is. It must be the one with the least left.
            self._holds[question] = min(holds, key=lambda h: h.limit - (h.used or 0), default=None)
        return self._holds[question]

    def _under(self, job: Job, limit: Limit, most: float) -> Hold:
        holder = (
            limit.holder.replace(" where name=", " ").replace("qos ", "QOS ").split(" account=")[0]
        )
        if limit.setting == "GrpTRESMins":
            resets_at = next_reset(
                self._rules.settings.get("PriorityUsageResetPeriod", ""), time.time()
            )
            return Hold(Quota.GPU_HOURS, holder, most / 60, None, resets_at)
        if job.held.gpus > most or limit.setting == "MaxTRES":
            return Hold(Quota.GPUS, holder, most, None, never=True)
        counted = [
            other
            for other in self._running
            if limit in self._limits_on(other)
            and (limit.setting != "MaxTRESPU" or other.user == job.user)
            and (limit.setting != "MaxTRESPA" or other.account == job.account)
        ]
        used = sum(other.held.gpus for other in counted)
        # Billing counts CPUs too, so a job may be held although its GPUs would fit.
        excess = used + job.held.gpus - most
        needed = excess if excess > 0 else min(job.held.gpus, used)
        return Hold(
            Quota.GPUS, holder, most, used, freed_by(counted, lambda j: j.held.gpus, needed)
        )

    def _limits_on(self, job: Job) -> list[Limit]:
        if (standing := _standing(job)) not in self._bound:
            self._bound[standing] = [
                limit
                for partition in self._rules.partitions_named(job.partition)
                for holder in self._limits.holders(job.user, job.account, job.qos, partition)
                for limit in holder.limits
            ]
        return self._bound[standing]

    def _in_gpus(self, job: Job, limit: Limit) -> float | None:
        if "Billing" not in job.pending_reason:
            names = ("gres/gpu", f"gres/gpu:{job.held.gpu_type}".lower())
            return min((limit.tres[name] for name in names if name in limit.tres), default=None)
        partitions = self._rules.partitions_named(job.partition)
        weight = max(partition.weight("gpu", job.held.gpu_type) for partition in partitions)
        return limit.tres["billing"] / weight if weight and "billing" in limit.tres else None


def next_reset(period: str, now: float) -> float | None:
    """Slurm resets usage at local midnight, and starts its week on Sunday."""
    day = datetime.fromtimestamp(now).replace(hour=0, minute=0, second=0, microsecond=0)
    if period in ("DAILY", "WEEKLY"):
        days = 1 if period == "DAILY" else 7 - day.isoweekday() % 7
        return (day + timedelta(days=days)).timestamp()
    if months := {"MONTHLY": 1, "QUARTERLY": 3, "YEARLY": 12}.get(period):
        years, month = divmod(((day.month - 1) // months + 1) * months, 12)
        return day.replace(year=day.year + years, month=month + 1, day=1).timestamp()
    return None


def _standing(job: Job) -> tuple[str, ...]:
    return job.user, job.account, job.qos, job.partition


def _setting(job: Job) -> str | None:
    return _SETTINGS.get(_TRES.sub("TRES", job.pending_reason))
