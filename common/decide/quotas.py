"""Which quota holds a job back, and when it should clear."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum

from gputrim.common.config.fair_share import AccountSettings, Period
from gputrim.common.decide.accounts import AccountTree
from gputrim.common.decide.ledger import period_bounds
from gputrim.common.records.decisions import Action, Decision, Evidence, Mode, Policy
from gputrim.common.records.jobs import Job
from gputrim.common.units import format_size

_ROUNDING = 1e-6


class Quota(StrEnum):
    GPUS = "max_gpus"
    GPU_MEMORY = "max_gpu_memory_mib"
    GPU_HOURS = "max_gpu_hours"


@dataclass(frozen=True, slots=True)
class Hold:
    quota: Quota
    holder: str  # "account physics"
    limit: float
    used: float | None
    clears_at: float | None = None  # at the latest; None where running work has no time limit
    never: bool = False  # the job alone is over the limit
    account: str | None = None  # whose quota it is, if it is one of gputrim's on what is held

    @property
    def reason(self) -> str:
        quota = f"quota of {self._amount(self.limit)}"
        if self.never:
            return (
                f"It asks for more than {self.holder}'s whole {quota}, "
                "and cannot start until the request or the quota changes."
            )
        per_period = self.quota is Quota.GPU_HOURS
        when = "as past use decays" if per_period else "when enough running work ends"
        if self.clears_at is not None:
            time = f"{datetime.fromtimestamp(self.clears_at, UTC):%Y-%m-%d %H:%M} UTC"
            when = f"at {time}" if per_period else f"by {time}, as running jobs end"
        used = "" if self.used is None else f", with {self._amount(self.used)} used"
        return f"It waits for {self.holder}'s {quota}{used}. That should clear {when}."

    @property
    def occasion(self) -> str:
        return f"{self.holder} {self.quota}"

    def decision(self, job: Job, action: Action, mode: Mode, now: float) -> Decision:
        evidence: Evidence = {
            "quota": self.quota.value,
            "holder": self.holder,
            "limit": self.limit,
            "used": self.used and round(self.used, 3),
            "clears_at": self.clears_at,
        }
        return Decision(
            policy=Policy.FAIR_SHARE,
            action=action,
            job=job,
            at=now,
            mode=mode,
            reason=self.reason,
            evidence=evidence,
            occasion=self.occasion,
        )

    def _amount(self, value: float) -> str:
        if self.quota is Quota.GPU_MEMORY:
            return f"{format_size(value)} of GPU memory"
        unit = "GPU-hour" if self.quota is Quota.GPU_HOURS else "GPU"
        return f"{round(value, 2):g} {unit}{'' if value == 1 else 's'}"


@dataclass(frozen=True, slots=True, kw_only=True)
class QuotaRules:
    tree: AccountTree
    limits: Mapping[str, AccountSettings]
    period: Period
    period_gpu_hours: Mapping[str, float]  # by account, without those below it
    card_mib: Mapping[str | None, int]  # by GPU type; None is the largest card

    def memory_mib(self, job: Job) -> float:
        held = job.held
        card_mib = self.card_mib.get(held.gpu_type) or self.card_mib.get(None, 0)
        return held.gpu_memory_mib or held.gpus * card_mib


class Quotas:
    """What each account holds at one moment, against its limits."""

    def __init__(self, rules: QuotaRules, holding: Iterable[Job], now: float) -> None:
        self._rules, self._now = rules, now
        self._jobs: dict[str, list[Job]] = defaultdict(list)
        self._used: dict[tuple[str, Quota], float] = defaultdict(float)
        self._answers: dict[tuple[str, float, float], Hold | None] = {}
        for account, hours in rules.period_gpu_hours.items():
            for name in rules.tree.lineage(account):
                self._used[name, Quota.GPU_HOURS] += hours
        for job in holding:
            self.add(job)

    def add(self, job: Job) -> None:
        for name in self._rules.tree.lineage(job.account):
            if name in self._rules.limits:
                self._jobs[name].append(job)
                self._used[name, Quota.GPUS] += job.held.gpus
                self._used[name, Quota.GPU_MEMORY] += self._rules.memory_mib(job)
                self._answers.clear()

    def hold(self, job: Job) -> Hold | None:
        question = (job.account, job.held.gpus, self._rules.memory_mib(job))
        if question not in self._answers:
            holds = [
                hold
                for name in self._rules.tree.lineage(job.account)
                if name in self._rules.limits and job.held.gpus > 0
                for quota in Quota
                if (hold := self._check(job, name, quota))
            ]
            # The one that clears last is the one that matters.
            self._answers[question] = max(
                holds, key=lambda hold: (hold.never, hold.clears_at or 0), default=None
            )
        return self._answers[question]

    def _check(self, job: Job, account: str, quota: Quota) -> Hold | None:
        limit: float | None = getattr(self._rules.limits[account], quota.value)
        if limit is None:
            return None
        holder, used = f"account {account}", self._used[account, quota]
        if quota is Quota.GPU_HOURS:
            resets_at = period_bounds(self._rules.period, self._now)[1]
            return Hold(quota, holder, limit, used, resets_at, not limit) if used >= limit else None
        size = self._rules.memory_mib if quota is Quota.GPU_MEMORY else lambda job: job.held.gpus
        if size(job) > limit + _ROUNDING:
            return Hold(quota, holder, limit, used, never=True)
        excess = used + size(job) - limit
        if excess <= _ROUNDING:
            return None
        clears_at = freed_by(self._jobs[account], size, excess)
        return Hold(quota, holder, limit, used, clears_at, account=account)


def freed_by(running: Iterable[Job], size: Callable[[Job], float], amount: float) -> float | None:
    """When these jobs will have given back `amount`, if each runs to its time limit."""
    endings = sorted(
        (job.started_at + job.held.time_limit_s, size(job))
        for job in running
        if job.started_at and job.held.time_limit_s
    )
    for at, freed in endings:
        amount -= freed
        if amount <= _ROUNDING:
            return at
    return None
