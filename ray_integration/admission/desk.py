"""Decides what is admitted, among all drivers and queued jobs. The caller holds a lock."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from gputrim.common.decide.fair_share import Carry, Standing, admit
from gputrim.common.decide.quotas import Hold, Quotas
from gputrim.common.records.jobs import Job, Kind, Resources, Snapshot
from gputrim.ray_integration.admission.headroom import Headroom
from gputrim.ray_integration.admission.lag import Lag
from gputrim.ray_integration.admission.messages import Knock, Tenant
from gputrim.ray_integration.tables import Gpus

_DRIVER_SILENCE_S = 10
_SNAPSHOT_LAG_S = 5


def job_of(tenant: Tenant, job_id: str, kind: Kind, gpus: float, at: float) -> Job:
    return Job(
        id=job_id,
        user=tenant.user,
        account=tenant.account,
        qos=tenant.priority_class,
        kind=kind,
        submitted_at=at,
        requested=Resources(gpus=gpus),
    )


@dataclass(slots=True)
class _Driver:
    heard_at: float = 0.0
    waiting: dict[int, Job] = field(default_factory=dict)
    granted: dict[int, Job] = field(default_factory=dict)  # which it may not know yet
    holding: list[tuple[Job, float]] = field(default_factory=list)  # a total, and one's size


class Desk:
    def __init__(self) -> None:
        self.queued: dict[str, Job] = {}
        self.started: dict[str, Job] = {}  # admitted jobs, until they end
        self._drivers: dict[str, _Driver] = {}
        self._headroom = Headroom()
        self._lag = Lag()
        self._carry: Carry = {}
        self._ungated: list[Job] = []
        self._lately: deque[tuple[float, Counter[tuple[str, str]]]] = deque()

    @property
    def is_busy(self) -> bool:
        return bool(self._drivers or self.queued or self.started)

    def hear(self, knock: Knock, now: float) -> None:
        driver = self._drivers.setdefault(knock.driver, _Driver())
        driver.heard_at = now
        listed = {ticket.number: ticket for ticket in knock.waiting}
        driver.granted = {number: job for number, job in driver.granted.items() if number in listed}
        driver.waiting = {
            number: driver.waiting.get(number)
            or job_of(knock.tenant, knock.driver, ticket.kind, ticket.gpus, now)
            for number, ticket in listed.items()
            if number not in driver.granted
        }
        driver.holding = [
            (job_of(knock.tenant, knock.driver, held.kind, held.gpus * held.count, now), held.gpus)
            for held in knock.holding
        ]

    def granted(self, driver: str) -> tuple[int, ...]:
        return tuple(self._drivers[driver].granted)

    def next_of(self, driver: str) -> Job | None:
        return next(iter(self._drivers[driver].waiting.values()), None)

    def observe(self, gpus: Gpus, standing: Standing, now: float) -> None:
        self._drivers = {
            name: driver
            for name, driver in self._drivers.items()
            if now - driver.heard_at < _DRIVER_SILENCE_S
        }
        admitted = self._admitted()
        self._lately.append((now, _by_owner(job for job, _ in admitted)))
        self._lag.observe(self._lately[-1][1], now)
        while now - self._lately[0][0] > _SNAPSHOT_LAG_S:
            self._lately.popleft()
        quotas = self._quotas(standing, now)
        any_waiting = any(job.held.gpus and not quotas.hold(job) for job in self._waiting())
        placeable = [(job, size) for job, size in admitted if size <= gpus.total]
        total = sum(job.held.gpus for job in (*self._ungated, *(job for job, _ in placeable)))
        self._headroom.observe(gpus, total, [size for _, size in placeable], any_waiting, now)

    def reconcile(self, snapshot: Snapshot) -> None:
        """Children, placement groups and drivers without the hook count against their owners."""
        self._lag.compare(snapshot)
        known = _by_owner(job for job, _ in self._admitted())
        for _, admitted in self._lately:
            known |= admitted
        self._ungated = [
            job_of(Tenant(user=user, account=account), "", Kind.RESERVATION, gpus, snapshot.at)
            for (account, user), gpus in (_by_owner(snapshot.running) - known).items()
        ]

    def admit(self, standing: Standing, now: float) -> None:
        standing = replace(standing, unstarted_gpus=self._lag.gpus)
        reach = self._headroom.reach
        waiting = self._waiting()
        # What is wider than the cluster takes no room. Only Ray's autoscaler can help it.
        if too_wide := [job for job in waiting if job.held.gpus > reach]:
            self._grant(admit(too_wide, self._holding(), math.inf, standing, now))
        if fitting := [job for job in waiting if 0 < job.held.gpus <= reach]:
            capacity = self._headroom.capacity(max(job.held.gpus for job in fitting))
            capacity += sum(job.held.gpus for job, size in self._admitted() if size > reach)
            self._grant(admit(fitting, self._holding(), capacity, standing, now, self._carry))
        self._admit_plain_jobs(standing, now)

    def holds(self, jobs: Iterable[Job], standing: Standing, now: float) -> list[tuple[Job, Hold]]:
        quotas = self._quotas(standing, now)
        return [(job, hold) for job in jobs if (hold := quotas.hold(job))]

    def _admit_plain_jobs(self, standing: Standing, now: float) -> None:
        """Jobs that state no GPUs all run on the head, so they take turns by number."""

        def counted(jobs: dict[str, Job]) -> list[Job]:
            one = Resources(gpus=1)
            return [replace(job, requested=one) for job in jobs.values() if not job.held.gpus]

        if waiting := counted(self.queued):
            unlimited = replace(
                standing, rules=replace(standing.rules, limits={}), unstarted_gpus={}
            )
            places = standing.settings.max_jobs
            for job in admit(waiting, counted(self.started), places, unlimited, now):
                self.started[job.id] = self.queued.pop(job.id)

    def _grant(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            self._headroom.note_granted(job.held.gpus)
            if job.kind is Kind.BATCH:
                self.started[job.id] = self.queued.pop(job.id)
            else:
                driver = self._drivers[job.id]
                number = next(n for n, waiting in driver.waiting.items() if waiting is job)
                driver.granted[number] = driver.waiting.pop(number)

    def _waiting(self) -> list[Job]:
        gated = (job for driver in self._drivers.values() for job in driver.waiting.values())
        return [*gated, *self.queued.values()]

    def _admitted(self) -> list[tuple[Job, float]]:
        admitted = [(job, job.held.gpus) for job in self.started.values()]
        for driver in self._drivers.values():
            admitted += driver.holding + [(job, job.held.gpus) for job in driver.granted.values()]
        return admitted

    def _holding(self) -> list[Job]:
        return [*(job for job, _ in self._admitted()), *self._ungated]

    def _quotas(self, standing: Standing, now: float) -> Quotas:
        return Quotas(standing.rules, self._holding(), now)


def _by_owner(jobs: Iterable[Job]) -> Counter[tuple[str, str]]:
    gpus: Counter[tuple[str, str]] = Counter()
    for job in jobs:
        gpus[job.account, job.user] += job.held.gpus  # type: ignore[assignment]
    return gpus
