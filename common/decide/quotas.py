"""Which quota holds a job back, and when it should clear."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum

from gputrim.common.config.fair_share import AccountSettings, Period
from gputrim.common.decide.accounts import AccountTree
from gputrim.common.decide.ledger import period_bounds
from gputrim.common.records.decisions import Evidence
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
    account: str
    limit: float
    used: float
    clears_at: float | None = None  # at the latest; None where running work has no time limit
    never: bool = False  # the job alone is over the limit

    @property
    def reason(self) -> str:
        limit, used = self._amount(self.limit), self._amount(self.used)
        if self.never:
            return (
                f"It asks for more than account {self.account}'s whole quota of {limit}, "
                "and cannot start until the request or the quota changes."
            )
        when = "when enough of the account's running work ends"
        if self.clears_at is not None:
            time = f"{datetime.fromtimestamp(self.clears_at, UTC):%Y-%m-%d %H:%M} UTC"
            when = f"at {time}" if self.quota is Quota.GPU_HOURS else f"by {time}, as jobs end"
        return (
            f"It waits for account {self.account}'s quota of {limit}, with {used} used. "
            f"That should clear {when}."
        )

    @property
    def evidence(self) -> Evidence:
        return {
            "quota": self.quota.value,
            "account": self.account,
            "limit": self.limit,
            "used": round(self.used, 3),
            "clears_at": self.clears_at,
        }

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
        used = self._used[account, quota]
        if quota is Quota.GPU_HOURS:
            resets_at = period_bounds(self._rules.period, self._now)[1]
            return (
                Hold(quota, account, limit, used, resets_at, not limit) if used >= limit else None
            )
        wanted = self._size(job, quota)
        if wanted > limit + _ROUNDING:
            return Hold(quota, account, limit, used, never=True)
        excess = used + wanted - limit
        if excess <= _ROUNDING:
            return None
        return Hold(quota, account, limit, used, self._freed_by(account, quota, excess))

    def _size(self, job: Job, quota: Quota) -> float:
        return job.held.gpus if quota is Quota.GPUS else self._rules.memory_mib(job)

    def _freed_by(self, account: str, quota: Quota, amount: float) -> float | None:
        endings = sorted(
            ((job.started_at or self._now) + job.held.time_limit_s, self._size(job, quota))
            for job in self._jobs[account]
            if job.held.time_limit_s
        )
        for at, size in endings:
            amount -= size
            if amount <= _ROUNDING:
                return at
        return None
