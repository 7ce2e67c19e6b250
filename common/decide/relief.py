"""Which idle jobs are worth releasing: those whose GPUs a waiting job could use, and those that
keep a paid node running."""

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gputrim.common.records.jobs import Job, Node, RunKey, Slot, Snapshot

_ROUNDING = 1e-6


class Relief(NamedTuple):
    """Jobs that help only if all of them go, and what they make room for."""

    jobs: tuple[Job, ...]
    purpose: str


@dataclass(slots=True)
class _Card:
    busy: float = 0.0  # the part that is held by jobs that stay
    idle: list[Job] = field(default_factory=list)
    promised: float = 0.0  # to waiting jobs that were matched earlier in this pass


@dataclass(slots=True)
class _Host:
    node: Node
    cards: list[_Card]


_Offer = tuple[_Host, list[_Card], list[Job]]  # cards that are free once these jobs go


def reliefs(
    snapshot: Snapshot, idle: Sequence[Job], leaving: set[RunKey], most: int
) -> Iterator[Relief]:
    """No more of `idle` than is needed, and at most `most`; earlier ones first.

    `leaving` jobs are as good as gone.
    """
    if not idle or most <= 0:
        return
    rank = {job.key: position for position, job in enumerate(idle)}
    gone = set(leaving)
    hosts = _hosts(snapshot, idle, rank, leaving)
    hopeless = set()
    waiting = (job for job in snapshot.pending if not job.blocked and job.held.gpus > 0)
    for job in sorted(waiting, key=lambda job: (-(job.priority or 0), job.submitted_at)):
        held = job.held
        shape = (job.partition, job.reservation, held.gpu_type, held.gpus, held.nodes)
        if shape in hopeless:
            continue
        victims = _make_room(job, hosts, rank, gone, most)
        if victims is None:
            hopeless.add(shape)
        elif victims:
            gone.update(victim.key for victim in victims)
            most -= len(victims)
            yield Relief(victims, "another job is waiting for its GPUs")
            if not most or gone >= rank.keys():
                return
    for relief in _stoppable(snapshot, rank, gone):
        if len(relief.jobs) <= most:
            most -= len(relief.jobs)
            gone.update(job.key for job in relief.jobs)
            yield relief


def _hosts(
    snapshot: Snapshot, idle: Sequence[Job], rank: dict[RunKey, int], leaving: set[RunKey]
) -> list[_Host]:
    """The nodes that have something to give, card by card."""
    names = {slot.node for job in idle for slot in job.slots}
    names.update(node.name for node in snapshot.nodes if node.free_gpus)
    names.update(s.node for job in snapshot.running if job.key in leaving for s in job.slots)
    types: dict[str, list[Node]] = defaultdict(list)
    for node in snapshot.nodes:
        if node.available and node.name in names:
            types[node.name].append(node)
    cards: dict[Node, dict[Slot, _Card]] = {n: {} for nodes in types.values() for n in nodes}
    for job in snapshot.running:
        for slot in job.slots:
            nodes = types.get(slot.node, [])
            if len(nodes) > 1:
                nodes = [node for node in nodes if node.gpu_type == job.held.gpu_type]
            if not nodes:
                continue
            card = cards[nodes[0]].setdefault(slot, _Card())
            if job.key in rank:
                card.idle.append(job)
            elif job.key not in leaving:
                card.busy += _share(job)
    hosts = [
        _Host(node, [*filter(_has_room, held.values()), *(_Card() for _ in range(node.free_gpus))])
        for node, held in cards.items()
    ]
    return sorted(hosts, key=lambda host: not host.node.free_gpus)


def _has_room(card: _Card) -> bool:
    return card.busy + card.promised < 1 - _ROUNDING


def _share(job: Job) -> float:
    return min(1.0, job.held.gpus)


def _make_room(
    job: Job, hosts: list[_Host], rank: dict[RunKey, int], gone: set[RunKey], most: int
) -> tuple[Job, ...] | None:
    """The fewest idle jobs that must go for `job` to fit, or None if `most` are not enough."""
    wanted = job.held
    partitions = set(job.partition.split(","))
    hosts = [
        host
        for host in hosts
        if host.cards
        and wanted.gpu_type in (None, host.node.gpu_type)
        and (not host.node.partitions or not partitions.isdisjoint(host.node.partitions))
        and (host.node.shareable or not wanted.gpu_memory_mib)
    ]
    if not hosts:
        return None
    nodes = max(wanted.nodes, math.ceil(wanted.gpus / max(host.node.gpus for host in hosts)))
    per_node = math.ceil(wanted.gpus / nodes)

    def cost(victims: list[Job]) -> tuple[int, int]:
        return len(victims), max((rank[victim.key] for victim in victims), default=0)

    def offer_of(host: _Host, may_go: Container[RunKey]) -> _Offer | None:
        evictions = ((card, _evictions(card, job, gone, may_go)) for card in host.cards)
        usable = [(card, victims) for card, victims in evictions if victims is not None]
        if len(usable) < per_node:
            return None
        chosen = sorted(usable, key=lambda offer: cost(offer[1]))[:per_node]
        needed = {victim.key: victim for _, victims in chosen for victim in victims}
        return host, [card for card, _ in chosen], list(needed.values())

    offers, free_offers = [], 0
    for host in (host for host in hosts if len(host.cards) >= per_node):
        if offer := offer_of(host, rank):
            # A job that goes frees all its cards, which may make another's going needless.
            for victim in reversed(offer[2]) if offer[2][1:] else ():
                offer = offer_of(host, {other.key for other in offer[2]} - {victim.key}) or offer
            offers.append(offer)
            free_offers += not offer[2]
            if free_offers == nodes:
                break
    taken = sorted(offers, key=lambda offer: cost(offer[2]))[:nodes]
    needed = {victim.key: victim for _, _, victims in taken for victim in victims}
    if len(taken) < nodes or len(needed) > most:
        return None
    for host, cards, _ in taken:
        for card in cards:
            card.promised += _share(job)
        host.cards = list(filter(_has_room, host.cards))
    return tuple(needed.values())


def _evictions(
    card: _Card, job: Job, gone: set[RunKey], may_go: Container[RunKey]
) -> list[Job] | None:
    staying = [other for other in card.idle if other.key not in gone]
    excess = card.busy + card.promised + sum(map(_share, staying)) + _share(job) - 1
    victims = []
    for other in staying:
        # GPUs inside a reservation go back to it, and help only its own jobs.
        if excess > _ROUNDING and other.reservation == job.reservation and other.key in may_go:
            victims.append(other)
            excess -= _share(other)
    return None if excess > _ROUNDING else victims


def _stoppable(snapshot: Snapshot, rank: dict[RunKey, int], gone: set[RunKey]) -> Iterator[Relief]:
    paid: dict[str, dict[RunKey, Job]] = {n.name: {} for n in snapshot.nodes if n.can_stop}
    for job in snapshot.running:
        for slot in job.slots:
            if slot.node in paid:
                paid[slot.node][job.key] = job
    for name, jobs in paid.items():
        staying = jobs.keys() - gone
        if staying and staying <= rank.keys():
            yield Relief(tuple(jobs[key] for key in sorted(staying)), f"node {name} can then stop")
