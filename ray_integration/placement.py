"""Turns a need into a fraction, a GPU type and a node."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gputrim.common.config.rightsize import RightsizeSettings
from gputrim.common.decide.demand import Demand, Host
from gputrim.common.decide.pack import Packer
from gputrim.common.decide.sharing import share_of_card
from gputrim.common.decide.trims import Need
from gputrim.common.records.jobs import Job, Node, Resources, Snapshot

# Ray's autoscaler sees only 100 shapes of demand, so fractions come in few sizes.
_SIZES = 40

_ByType = Mapping[str | None, float]


@dataclass(frozen=True, slots=True)
class Place:
    gpus: float
    card_mib: int
    gpu_type: str | None = None  # set where there are several to choose from
    node: str | None = None


class Placer:
    """Chooses the node with the packer. Ray then takes the fullest card there that has room."""

    def __init__(self, settings: RightsizeSettings) -> None:
        self._settings = settings
        self._packer = Packer()
        self._nodes: list[Node] = []
        self._card_mib: dict[str | None, int] = {}

    def look(
        self, snapshot: Snapshot, card_mib: Mapping[str | None, int], ends_at: Mapping[str, float]
    ) -> None:
        """`card_mib` is by GPU type, and `ends_at` by job id."""
        self._card_mib = dict(card_mib)
        self._nodes = [n for n in snapshot.nodes if n.available and n.gpu_type in card_mib]
        self._packer.reset(map(self._host, self._nodes))
        names = {node.name for node in self._nodes}
        for job in snapshot.running:
            cards = [slot.gpu_index for slot in job.slots]
            if cards and min(cards) >= 0 and job.slots[0].node in names:
                held = replace(_beside_the_gpu(job.held), gpus=job.held.gpus)
                self._packer.occupy(held, job.slots[0].node, cards, ends_at=ends_at.get(job.id))

    def place(
        self, job: Job, need: Need, *, constrained: bool, now: float, ends_at: float | None
    ) -> Place | None:
        """None if no fraction is both safe and less than what it asked for."""
        wanted = job.requested.gpu_type
        cards = {kind: mib for kind, mib in self._card_mib.items() if wanted in (None, kind)}
        fractions = {kind: self._fraction(need, mib) for kind, mib in cards.items()}
        if not fractions:
            return None
        if constrained or (None in fractions and len(fractions) > 1):
            return _anywhere(fractions, cards)
        fitting = {kind: fraction for kind, fraction in fractions.items() if fraction <= 1}
        if not fitting:
            return None
        demand = replace(
            _beside_the_gpu(job.requested),
            gpu_memory_mib=math.ceil(need.memory_mib),
            busy=min(fitting.values()),  # what the largest card gives it covers its busy time
        )
        able = [n for n in self._nodes if n.gpu_type in fitting and _could_hold(n, demand)]
        if not able and len(fitting) == len(fractions):
            # A type whose nodes lack the CPUs or the memory would keep it waiting for ever.
            return _anywhere(fractions, cards)
        among = [node.name for node in able]
        node = None
        if placement := self._packer.place(demand, now=now, ends_at=ends_at, among=among):
            node = next(node for node in self._nodes if node.name == placement.host)
        kind = node.gpu_type if node else _queue_for(fitting, able)
        return Place(
            fitting[kind],
            cards[kind],
            kind if len(cards) > 1 else None,
            node.name if node else None,
        )

    def _fraction(self, need: Need, card_mib: int) -> float:
        share = share_of_card(need.memory_mib, need.busy, card_mib, self._settings)
        return max(math.ceil(round(share * _SIZES, 6)), 1) / _SIZES

    def _host(self, node: Node) -> Host:
        return Host(
            name=node.name,
            gpus=node.gpus,
            gpu_type=node.gpu_type,
            gpu_memory_mib=self._card_mib[node.gpu_type] - self._settings.driver_reserve_mib,
            cpus=node.cpus or 0,
            host_memory_mib=node.host_memory_mib or 0,
            can_stop=node.can_stop,
        )


def _anywhere(fractions: _ByType, cards: Mapping[str | None, int]) -> Place | None:
    """It may land on any type, so it gets what the smallest needs."""
    kind = max(fractions, key=fractions.__getitem__)
    return Place(fractions[kind], cards[kind]) if fractions[kind] < 1 else None


def _queue_for(fractions: _ByType, nodes: Sequence[Node]) -> str | None:
    """With no room anywhere, each type takes work in proportion to how much it runs at once."""
    room = [
        sum(node.gpus for node in nodes if node.gpu_type == kind) * int(1 / fraction)
        for kind, fraction in fractions.items()
    ]
    if not any(room):
        return max(fractions, key=fractions.__getitem__)  # the smallest card that will do
    return random.choices(list(fractions), room)[0]


def _could_hold(node: Node, demand: Demand) -> bool:
    return demand.cpus <= (node.cpus or 0) and demand.host_memory_mib <= (node.host_memory_mib or 0)


def _beside_the_gpu(resources: Resources) -> Demand:
    return Demand(cpus=resources.cpus or 0, host_memory_mib=resources.host_memory_mib or 0)
