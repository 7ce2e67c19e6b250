"""Stock Slurm, simulated: a priority queue, backfill around its first job, and first-fit shards."""

import heapq
import itertools
import math
from bisect import insort
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from gputrim.common.config.fair_share import FairShareSettings
from gputrim.common.decide.ledger import Ledger
from gputrim.common.decide.sharing import slowdown
from gputrim.common.records.jobs import Job, PriorityWeights, Resources
from gputrim.common.records.runs import Run
from gputrim.common.replay.cluster import Card, Cluster, Holding, Reservation, Shape

_RECALCULATE_S = 300  # PriorityCalcPeriod
_BACKFILL_DEPTH = 500  # bf_max_job_test
_NO_LIMIT_S = 365 * 86400


@dataclass(frozen=True, slots=True)
class Site:
    nodes: int
    gpus_per_node: int
    gpu_memory_mib: int | None = None
    weights: PriorityWeights = field(default_factory=PriorityWeights)

    def shape(self, resources: Resources) -> Shape:
        if resources.is_share:
            card_mib, share_mib = self.gpu_memory_mib, resources.gpu_memory_mib
            part = share_mib / card_mib if share_mib and card_mib else resources.gpus
            return Shape(1, 1, min(part or 1, 1))
        nodes = max(resources.nodes, math.ceil(resources.gpus / self.gpus_per_node))
        return Shape(nodes, math.ceil(resources.gpus / nodes))


@dataclass(slots=True, eq=False)
class Task:
    """A job of the history, and what becomes of it."""

    number: int
    recorded: Run
    needs_s: float  # of work, on cards of its own
    job: Job  # as the simulated scheduler sees it
    shape: Shape = field(init=False)
    base: float = 0.0
    offset: int = 0
    queued_at: float = 0.0
    started_at: float = 0.0
    cards: list[Card] = field(default_factory=list)
    shared: bool = False
    left_s: float = 0.0  # of work, as of `paced_at`
    paced_at: float = 0.0
    slowdown: float = 1.0
    ends_at: float = math.inf
    wait_s: float = 0.0
    gpu_s: float = 0.0  # held, over all attempts
    rerun_gpu_s: float = 0.0  # held by attempts that had to be repeated
    trimmed: bool = False
    released: bool = False

    @property
    def busy(self) -> float:
        """Unknown counts as always busy."""
        busy = self.recorded.usage.mean_busy if self.recorded.usage else None
        return 1.0 if busy is None else busy


def _place_in_queue(task: Task) -> tuple[float, int]:
    return -task.base - task.offset, task.number


class SlurmModel:
    """A subclass takes part by overriding the public methods."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.cluster = Cluster(site.nodes, site.gpus_per_node)
        self.now = 0.0
        self.queue: list[Task] = []
        self.running: dict[Task, Holding] = {}
        self._sharers: defaultdict[Card, list[Task]] = defaultdict(list)
        self._endings: list[tuple[float, int, Task]] = []
        self._tickets = itertools.count()
        self._recalculated_at = self._recalculate_at = -math.inf
        self._usage = Ledger(FairShareSettings())
        self._fair_share: dict[tuple[str, str], float] = {}

    def run(self, tasks: Iterable[Task], advance: Callable[[], None]) -> None:
        """`tasks` come in order of submission."""
        arrivals = iter(tasks)
        arriving = next(arrivals, None)
        while arriving or self.running:
            self.now = min(
                arriving.job.submitted_at if arriving else math.inf,
                self._endings[0][0] if self._endings else math.inf,
                max(self._recalculate_at, self.now) if self.is_watching() else math.inf,
            )
            while self._endings and self._endings[0][0] <= self.now:
                at, _, task = heapq.heappop(self._endings)
                if task in self.running and task.ends_at == at:
                    self.stop(task)
            if self.now >= self._recalculate_at:
                # Less often for a long queue, or a cluster that is too small would take hours.
                period_s = _RECALCULATE_S * max(len(self.queue) / _BACKFILL_DEPTH, 1)
                self._recalculated_at, self._recalculate_at = self.now, self.now + period_s
                self.recalculate()
                self.queue.sort(key=_place_in_queue)
            while arriving and arriving.job.submitted_at <= self.now:
                self.submitted(arriving)
                arriving = next(arrivals, None)
                advance()
            self._schedule()

    def is_watching(self) -> bool:
        """Whether time must pass in steps, although nothing arrives or ends."""
        return False

    def submitted(self, task: Task) -> None:
        task.shape, task.queued_at = self.site.shape(task.job.held), self.now
        task.base = self._base(task)
        task.offset = self.first_offset(task)
        insort(self.queue, task, key=_place_in_queue)

    def first_offset(self, task: Task) -> int:
        return 0

    def recalculate(self) -> None:
        if self.site.weights.fair_share:
            self._rank_users()
        for task in self.queue:
            task.base = self._base(task)

    def ended(self, task: Task) -> None:
        pass

    def stop(self, task: Task) -> None:
        holding = self.running.pop(task)
        self._catch_up(task)
        task.ends_at = self.now
        task.gpu_s += (holding.share or len(task.cards)) * (self.now - task.started_at)
        self.cluster.give_back(task.cards, holding.share)
        if self.site.weights.fair_share:
            since = max(task.started_at, self._usage.books.at or 0)
            self._usage.add(task.job, task.job.held.gpus, since, self.now)
        if holding.share is not None:
            self._sharers[task.cards[0]].remove(task)
            self._pace(self._sharers[task.cards[0]])
        self.ended(task)

    def _base(self, task: Task) -> float:
        weights, job = self.site.weights, task.job
        return (
            weights.age * min((self._recalculated_at - job.submitted_at) / weights.max_age_s, 1)
            + weights.fair_share * self._fair_share.get((job.account, job.user), 1)
            + weights.job_size * task.shape.nodes / self.site.nodes
        )

    def _rank_users(self) -> None:
        """Fair Tree with equal shares: accounts by their decayed usage, then their users."""
        since = self._usage.books.at or 0
        self._usage.advance(self.now)
        for task in self.running:
            self._usage.add(task.job, task.job.held.gpus, max(task.started_at, since), self.now)
        by_user = self._usage.mean_gpus()
        by_account: defaultdict[str, float] = defaultdict(float)
        for (account, _), gpus in by_user.items():
            by_account[account] += gpus
        ranked = sorted(by_user, key=lambda who: (by_account[who[0]], by_user[who]))
        self._fair_share = {who: 1 - rank / len(ranked) for rank, who in enumerate(ranked)}

    def _schedule(self) -> None:
        cluster, queue = self.cluster, self.queue
        started = 0
        while started < len(queue) and (cards := cluster.find(queue[started].shape)):
            self._start(queue[started], cards)
            started += 1
        del queue[:started]

        reservation = None
        too_large: set[Shape] = set()
        too_long: set[Shape] = set()
        for task in queue[1:_BACKFILL_DEPTH]:
            if not cluster.free_gpus:
                break
            # Slurm plans by whole nodes, and seldom finds a gap for shards.
            if task.shape in too_large or task.shape.share is not None:
                continue
            if reservation and task.shape in too_long and self._deadline(task) > reservation.at:
                continue
            if not (cards := cluster.find(task.shape)):
                too_large.add(task.shape)
                continue
            reservation = reservation or Reservation(cluster, queue[0].shape, self.running.values())
            if self._deadline(task) <= reservation.at or reservation.allows(cards):
                self._start(task, cards)
                queue.remove(task)
            else:
                too_long.add(task.shape)

    def _deadline(self, task: Task) -> float:
        return self.now + (task.job.held.time_limit_s or _NO_LIMIT_S)

    def _start(self, task: Task, cards: list[Card]) -> None:
        share = task.shape.share
        self.cluster.take(cards, share)
        self.running[task] = Holding(self._deadline(task), cards, share)
        task.wait_s += self.now - task.queued_at
        task.cards, task.shared, task.slowdown = cards, False, 1.0
        task.started_at, task.paced_at, task.left_s = self.now, self.now, task.needs_s
        if share is None:
            self._pace([task])
        else:
            self._sharers[cards[0]].append(task)
            self._pace(self._sharers[cards[0]])

    def _catch_up(self, task: Task) -> None:
        task.left_s -= (self.now - task.paced_at) / task.slowdown
        task.paced_at = self.now

    def _pace(self, neighbours: list[Task]) -> None:
        """Sets when each of the jobs on a card will end, if the others stay."""
        total_busy = sum(task.busy for task in neighbours)
        for task in neighbours:
            self._catch_up(task)
            task.shared |= len(neighbours) > 1
            task.ends_at = self.now + max(task.left_s, 0)
            # A job that asked for shards itself was recorded with its slowdown.
            if task.job.trimmed:
                task.slowdown = max(slowdown(task.busy, total_busy - task.busy), total_busy)
                slowed_end = self.now + max(task.left_s, 0) * task.slowdown
                # One that overshot its limit in the history may do so again, but no further.
                cut_at = max(self.running[task].until, task.started_at + task.needs_s)
                task.ends_at = min(slowed_end, cut_at)
            heapq.heappush(self._endings, (task.ends_at, next(self._tickets), task))
