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
_SURPLUS_GAIN = 20
_OPEN_ENDED = (Kind.ACTOR, Kind.SERVICE, Kind.RESERVATION)
_Path = tuple[str, ...]  # accounts from the top, then "/" and the user


@dataclass(frozen=True, slots=True)
class Standing:
    """The rules, and what the ledger said at the last look."""

    settings: FairShareSettings
    rules: QuotaRules
    mean_gpus: Mapping[tuple[str, str], float]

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
    rounding: float = 0.0


def admit(
    waiting: Iterable[Job],
    holding: Sequence[Job],
    capacity_gpus: float,
    standing: Standing,
    now: float,
) -> list[Job]:
    """The waiting jobs that may start now, in order. `Quotas.hold` explains those that may not."""
    room = capacity_gpus - sum(job.held.gpus for job in holding)
    if room <= _ROUNDING:
        return []
    # Draining the cluster for a job is pointless if work without an end leaves it too little.
    attainable = capacity_gpus - sum(job.held.gpus for job in holding if job.kind in _OPEN_ENDED)
    quotas = Quotas(standing.rules, holding, now)
    contest = _Contest(standing, holding)
    admitted = []
    for queues in _by_rank(waiting, standing.rules.tree):
        contest.open(queues)
        while queue := contest.next_queue():
            taken = 0.0
            while queue and not taken:
                job = queue.popleft()
                gpus = job.held.gpus
                if quotas.hold(job):
                    continue
                if gpus <= room + _ROUNDING:
                    taken = gpus
                    admitted.append(job)
                    quotas.add(job)
                elif (
                    gpus <= attainable
                    and now - job.submitted_at >= standing.settings.reserve_after_s
                ):
                    return admitted
            room -= taken
            if room <= _ROUNDING:
                return admitted
            contest.served(taken)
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

    def __init__(self, standing: Standing, holding: Sequence[Job]) -> None:
        self._tree = standing.rules.tree
        self._lately = self._up_the_tree(standing.mean_gpus)
        by_owner = defaultdict(float, standing.mean_gpus)
        for job in holding:
            by_owner[job.account, job.user] += job.held.gpus
        self._load = self._up_the_tree(by_owner)
        self._root = _Branch((), 1.0)
        self._chosen: list[_Branch] = []

    def open(self, queues: Mapping[tuple[str, str], list[Job]]) -> None:
        self._root = _Branch((), 1.0)
        parents = []
        for owner, jobs in queues.items():
            branch = self._root
            path = self._path(*owner)
            for name in path:
                if name not in branch.children:
                    is_user = len(branch.path) == len(path) - 1
                    weight = 1.0 if is_user else self._tree.weight(name)
                    if not branch.children:
                        parents.append(branch)
                    branch.children[name] = _Branch((*branch.path, name), weight)
                branch = branch.children[name]
                branch.oldest_at = min(branch.oldest_at, jobs[0].submitted_at)
            branch.queue.extend(jobs)
        for parent in parents:
            self._round_fairly(parent)
            for child in parent.children.values():
                self._enter(parent, child)

    def next_queue(self) -> deque[Job]:
        """Empty when nobody is left. Call `served` before asking again."""
        self._chosen = [self._root]
        while (branch := self._chosen[-1]).contest:
            self._chosen.append(branch.children[heapq.heappop(branch.contest)[-1]])
        return branch.queue

    def served(self, gpus: float) -> None:
        for parent, child in zip(self._chosen[-2::-1], self._chosen[:0:-1], strict=True):
            self._load[child.path] += gpus
            if child.queue or child.contest:
                self._enter(parent, child)

    def _round_fairly(self, parent: _Branch) -> None:
        """Cards come whole. Shares of 0.75, 0.75 and 1.5 would stay at one card each, did not a
        small lasting surplus count for much, up to one card."""
        rivals = [child for child in parent.children.values() if child.weight]
        lately = sum(self._lately[child.path] for child in rivals)
        weights = sum(child.weight for child in rivals)
        for child in rivals:
            surplus = self._lately[child.path] - lately * child.weight / weights
            child.rounding = max(-1.0, min(1.0, _SURPLUS_GAIN * surplus))

    def _up_the_tree(self, by_owner: Mapping[tuple[str, str], float]) -> dict[_Path, float]:
        totals: dict[_Path, float] = defaultdict(float)
        for owner, gpus in by_owner.items():
            path = self._path(*owner)
            for depth in range(1, len(path) + 1):
                totals[path[:depth]] += gpus
        return totals

    def _enter(self, parent: _Branch, child: _Branch) -> None:
        load = self._load[child.path] + child.rounding
        # Branches of weight 0 come last, and take turns among themselves.
        per_weight = load / child.weight if child.weight else math.inf
        tie = -child.weight if child.weight else load
        heapq.heappush(parent.contest, (per_weight, tie, child.oldest_at, child.path[-1]))

    def _path(self, account: str, user: str) -> _Path:
        return (*self._tree.lineage(account), f"/{user}")
