"""What each user of each account has held, and held idle."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from gputrim.common.config.fair_share import FairShareSettings, Period
from gputrim.common.records.jobs import Job, RunKey, Snapshot

_PENALTY_STEP = 0.05  # each change costs a scheduler update for every pending job
_FORGET_BELOW_GPU_S = 1e-3
_LOOK_S = 300  # a job may end this long after the time that its snapshot carries


@dataclass(slots=True)
class Balance:
    used_gpu_s: float = 0.0  # decayed
    unbilled_gpu_s: float = 0.0  # decayed: idling, and what a scheduler's own billing misses
    period_gpu_s: float = 0.0


@dataclass(slots=True)
class Books:
    """All that a ledger must remember."""

    at: float | None = None
    balances: dict[str, dict[str, Balance]] = field(default_factory=dict)  # by account and user


def period_bounds(period: Period, at: float) -> tuple[float, float]:
    day = datetime.fromtimestamp(at, UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    match period:
        case Period.DAY:
            start, end = day, day + timedelta(days=1)
        case Period.WEEK:
            start = day - timedelta(days=day.weekday())
            end = start + timedelta(days=7)
        case Period.MONTH:
            start = day.replace(day=1)
            end = (start + timedelta(days=32)).replace(day=1)
    return start.timestamp(), end.timestamp()


class Ledger:
    """Charges for holding GPUs. How busy they were earns nothing, so faking work cannot pay."""

    def __init__(self, settings: FairShareSettings, books: Books | None = None) -> None:
        self._settings = settings
        self._mean_life_s = settings.half_life_s / math.log(2)
        self.books = books or Books()
        self._period_start = 0.0

    def charge(self, snapshot: Snapshot, unbilled_gpus: Mapping[RunKey, float]) -> None:
        """Charges the time since the last call, even if the service was away for it."""
        now, since = snapshot.at, self.books.at
        self.advance(now)
        if since is None:
            return
        jobs = {job.key: job for job in (*snapshot.running, *snapshot.ended)}
        for key, job in jobs.items():
            # One that ends far ahead did so before the clock was set back, and has been charged.
            if job.started_at is not None and (job.ended_at or now) <= now + _LOOK_S:
                start, end = max(since, job.started_at), min(now, job.ended_at or now)
                self.add(job, job.held.gpus, start, end, unbilled_gpus.get(key, 0.0))

    def advance(self, now: float) -> None:
        """Follows a clock that is set back, or nothing would be charged until it caught up."""
        books = self.books
        since = now if books.at is None else books.at
        decay = math.exp(-max(0.0, now - since) / self._mean_life_s)
        self._period_start, period_end = period_bounds(self._settings.period, now)
        for account, users in list(books.balances.items()):
            for user, balance in list(users.items()):
                balance.used_gpu_s *= decay
                balance.unbilled_gpu_s *= decay
                if not self._period_start <= since < period_end:
                    balance.period_gpu_s = 0.0
                if not balance.period_gpu_s and balance.used_gpu_s < _FORGET_BELOW_GPU_S:
                    del users[user]
            if not users:
                del books.balances[account]
        books.at = now

    def add(self, job: Job, gpus: float, start: float, end: float, unbilled: float = 0.0) -> None:
        if end <= start:
            return
        users = self.books.balances.setdefault(job.account, {})
        balance = users.get(job.user) or users.setdefault(job.user, Balance())
        now, life_s = self.books.at or end, self._mean_life_s
        decayed_s = life_s * (math.exp((end - now) / life_s) - math.exp((start - now) / life_s))
        balance.used_gpu_s += gpus * decayed_s
        balance.unbilled_gpu_s += unbilled * decayed_s
        balance.period_gpu_s += gpus * max(0.0, end - max(start, self._period_start))

    def mean_gpus(self) -> dict[tuple[str, str], float]:
        """Recent GPUs held by (account, user), with idle ones counted twice."""
        return {
            (account, user): (balance.used_gpu_s + balance.unbilled_gpu_s) / self._mean_life_s
            for account, users in self.books.balances.items()
            for user, balance in users.items()
        }

    def period_gpu_hours(self) -> dict[str, float]:
        """By account, without the accounts below it."""
        return {
            account: sum(balance.period_gpu_s for balance in users.values()) / 3600
            for account, users in self.books.balances.items()
        }

    def penalty(self, job: Job) -> float:
        """From 0 to 1: what its owner lately held beyond what the scheduler bills."""
        balance = self.books.balances.get(job.account, {}).get(job.user)
        hours = balance.unbilled_gpu_s / 3600 if balance else 0.0
        penalty = hours / (hours + self._settings.penalty_gpu_hours)
        return round(round(penalty / _PENALTY_STEP) * _PENALTY_STEP, 2)
