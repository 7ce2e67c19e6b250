"""Who goes next, for a scheduler that has no fair share of its own. Nothing is ever evicted.

Going down the tree, the branch with the least (GPUs held now + GPUs held lately) / weight is
served first. Under steady demand both terms settle at the branch's share. Only branches with
waiting work compete, so an unused share is lent, first to its siblings. History is only half of
the sum, so a team that borrowed the whole cluster yields to a newcomer but is not shut out.
"""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from gputrim.common.config.fair_share import FairShareSettings
from gputrim.common.decide.accounts import AccountTree
from gputrim.common.decide.ledger import Ledger
from gputrim.common.decide.quotas import QuotaRules, Quotas
from gputrim.common.records.jobs import Job, Kind, Snapshot

_ROUNDING = 1e-6
_OPEN_ENDED = (Kind.ACTOR, Kind.SERVICE, Kind.RESERVATION)
_Path = tuple[str, ...]  # accounts from the top, then "/" and the user
Carry = dict[_Path, float]


@dataclass(frozen=True, slots=True)
class Standing:
    """The rules, and what the ledger said at the last look."""

    settings: FairShareSettings
    rules: QuotaRules
    mean_gpus: Mapping[tuple[str, str], float]  # by account and user
    unstarted_gpus: Mapping[tuple[str, str], float] = field(default_factory=dict)  # of those held

    @classmethod
    def of(cls, settings: FairShareSettings, ledger: Ledger, snapshot: Snapshot) -> Self:
        sized = sorted(snapshot.nodes, key=lambda node: node.gpu_memory_mib or 0)
        card_mib = {
            gpu_type: node.gpu_memory_mib
            for node in sized
            for gpu_type in (node.gpu_type, None)
            if node.gpu_memory_mib
        }
        rules = QuotaRules(
            tree=AccountTree(settings, snapshot.accounts),
            limits=settings.accounts,
            period=settings.period,
            period_gpu_hours=ledger.period_gpu_hours(),
            card_mib=card_mib,
        )
        return cls(settings, rules, ledger.mean_gpus())


@dataclass(slots=True)
class _Branch:
    path: _Path
    weight: float
    children: dict[str, "_Branch"] = field(default_factory=dict)
    contest: list[tuple[float, float, float, str]] = field(default_factory=list)  # a heap
    queue: deque[Job] = field(default_factory=deque)
    oldest_at: float = math.inf
    unmet: bool = False  # some of its work did not fit
    given: float = 0.0  # to its children, in this pass
    widest: float = 1.0  # of the jobs at the front of the queues below it


def admit(
    waiting: Iterable[Job],
    holding: Sequence[Job],
    capacity_gpus: float,
    standing: Standing,
    now: float,
    carry: Carry | None = None,
) -> list[Job]:
    """The waiting jobs that may start now, in order. `Quotas.hold` explains those that may not.

    Cards come whole, so shares of 0.75, 0.75 and 1.5 would stay at one card each. `carry`, which
    is updated here and passed again next time, makes the odd card go round.
    """
    room = capacity_gpus - sum(job.held.gpus for job in holding)
    if room <= _ROUNDING:
        return []
    # Draining the cluster for a job is pointless if work without an end leaves it too little.
    lasting = [job for job in holding if job.kind in _OPEN_ENDED]
    attainable = capacity_gpus - sum(job.held.gpus for job in lasting)
    overdue_at = now - standing.settings.reserve_after_s
    quotas, drained = Quotas(standing.rules, holding, now), Quotas(standing.rules, lasting, now)
    tree = standing.rules.tree
    kept: set[str] = set()  # accounts whose quota is kept for overdue work
    contest = _Contest(standing, holding, {} if carry is None else carry)
    admitted = []
    for queues in _by_rank(waiting, tree):
        contest.open(queues)
        while room > _ROUNDING and (queue := contest.next_queue()):
            taken, unmet = 0.0, False
            while queue and not taken:
                job = queue.popleft()
                if kept and not kept.isdisjoint(tree.lineage(job.account)):
                    continue
                if hold := quotas.hold(job):
                    if hold.account and job.submitted_at <= overdue_at and not drained.hold(job):
                        kept.add(hold.account)
                    continue
                if job.held.gpus <= room + _ROUNDING:
                    taken = job.held.gpus
                    admitted.append(job)
                    quotas.add(job)
                    continue
                unmet = True
                if job.held.gpus <= attainable and job.submitted_at <= overdue_at:
                    room = 0  # what is free is kept for it
                    break
            room -= taken
            contest.served(taken, unmet)
        contest.carry_over()
    contest.forget_the_absent()
    return admitted


def _by_rank(waiting: Iterable[Job], tree: AccountTree) -> list[dict[tuple[str, str], list[Job]]]:
    ranks: dict[int, dict[tuple[str, str], list[Job]]] = defaultdict(lambda: defaultdict(list))
    for job in sorted(waiting, key=lambda job: job.submitted_at):
        if not job.blocked:
            rank = tree.rank(job.account, job.qos) if job.qos else 0
            ranks[rank][job.account, job.user].append(job)
    return [ranks[rank] for rank in sorted(ranks, reverse=True)]


class _Contest:
    """A heap at each level of the tree, so that a choice costs its depth and not its size."""

    def __init__(self, standing: Standing, holding: Sequence[Job], carry: Carry) -> None:
        self._tree, self._carry = standing.rules.tree, carry
        by_owner: dict[tuple[str, str], float] = defaultdict(float)
        for job in holding:
            by_owner[job.account, job.user] += job.held.gpus
        for owner, gpus in standing.unstarted_gpus.items():
            by_owner[owner] = max(0.0, by_owner[owner] - gpus)
        self._held = self._up_the_tree(by_owner)
        self._lately = self._up_the_tree(standing.mean_gpus)
        self._root = _Branch((), 1.0)
        self._parents: list[_Branch] = []
        self._chosen: list[_Branch] = []

    def open(self, queues: Mapping[tuple[str, str], list[Job]]) -> None:
        self._root, self._parents = _Branch((), 1.0), []
        for owner, jobs in queues.items():
            branch = self._root
            *accounts, user = self._path(*owner)
            for name, weight in (*((a, self._tree.weight(a)) for a in accounts), (user, 1.0)):
                if not branch.children:
                    self._parents.append(branch)
                if name not in branch.children:
                    branch.children[name] = _Branch((*branch.path, name), weight)
                branch.widest = max(branch.widest, jobs[0].held.gpus)
                branch = branch.children[name]
                branch.oldest_at = min(branch.oldest_at, jobs[0].submitted_at)
            branch.queue.extend(jobs)
        for parent in self._parents:
            for child in parent.children.values():
                self._enter(parent, child)

    def next_queue(self) -> deque[Job]:
        """Empty when nobody is left. Call `served` before asking again."""
        self._chosen = [self._root]
        while (branch := self._chosen[-1]).contest:
            self._chosen.append(branch.children[heapq.heappop(branch.contest)[-1]])
        return branch.queue

    def served(self, gpus: float, unmet: bool) -> None:
        for parent, child in zip(self._chosen[-2::-1], self._chosen[:0:-1], strict=True):
            self._held[child.path] += gpus
            parent.given += gpus
            child.unmet |= unmet
            if child.queue or child.contest:
                self._enter(parent, child)

    def carry_over(self) -> None:
        """Those that still want more carry their surplus, up to one card or one job's width.

        It builds up as their GPUs turn over, so it works alike for seconds and for weeks.
        """
        for parent in self._parents:
            children = parent.children.values()
            rivals = [c for c in children if c.weight and (c.unmet or c.queue or c.contest)]
            held = sum(self._held[child.path] for child in rivals)
            weights = sum(child.weight for child in rivals)
            for child in rivals if held else ():
                surplus = self._held[child.path] - held * child.weight / weights
                carried = self._carry.get(child.path, 0.0) + surplus * min(1.0, parent.given / held)
                self._carry[child.path] = max(-parent.widest, min(parent.widest, carried))

    def forget_the_absent(self) -> None:
        """A carry lasts no longer than its owner's balance in the ledger."""
        for path in self._carry.keys() - self._lately.keys() - self._held.keys():
            del self._carry[path]

    def _enter(self, parent: _Branch, child: _Branch) -> None:
        path = child.path
        load = self._held[path] + self._lately[path] + self._carry.get(path, 0.0)
        # Branches of weight 0 come last, and take turns among themselves.
        per_weight = load / child.weight if child.weight else math.inf
        tie = -child.weight if child.weight else load
        heapq.heappush(parent.contest, (per_weight, tie, child.oldest_at, path[-1]))

    def _up_the_tree(self, by_owner: Mapping[tuple[str, str], float]) -> dict[_Path, float]:
        totals: dict[_Path, float] = defaultdict(float)
        for owner, gpus in by_owner.items():
            path = self._path(*owner)
            for depth in range(1, len(path) + 1):
                totals[path[:depth]] += gpus
        return totals

    def _path(self, account: str, user: str) -> _Path:
        return (*self._tree.lineage(account), f"/{user}")
