"""A simulated cluster's cards, handed out as Slurm hands them out."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple


class Shape(NamedTuple):
    nodes: int
    cards: int  # on each node
    share: float | None = None  # of one card, in place of the whole


class Card(NamedTuple):
    node: int
    gpu_index: int


_ROUNDING = 1e-9


@dataclass(slots=True)
class Cluster:
    nodes: int
    gpus_per_node: int
    free_gpus: int = field(init=False)
    free: list[list[int]] = field(init=False)  # each node's unheld cards, in order
    room: dict[Card, float] = field(default_factory=dict)  # what is left of each shared card
    _by_free: list[set[int]] = field(init=False)  # nodes, by how many cards they have free

    def __post_init__(self) -> None:
        self.free_gpus = self.nodes * self.gpus_per_node
        self.free = [list(range(self.gpus_per_node)) for _ in range(self.nodes)]
        self._by_free = [set() for _ in range(self.gpus_per_node)] + [set(range(self.nodes))]

    def nodes_with(self, cards: int) -> int:
        return sum(map(len, self._by_free[cards:]))

    def find(self, shape: Shape) -> list[Card] | None:
        """The fullest nodes that fit, and on each the lowest-numbered cards."""
        if shape.share is not None:
            return self._find_share(shape.share)
        if self.nodes_with(shape.cards) < shape.nodes:
            return None
        nodes: list[int] = []
        for alike in self._by_free[shape.cards :]:
            nodes += sorted(alike)[: shape.nodes - len(nodes)]
            if len(nodes) == shape.nodes:
                break
        return [Card(node, index) for node in nodes for index in self.free[node][: shape.cards]]

    def _find_share(self, share: float) -> list[Card] | None:
        """First fit within a node: an empty card is taken before a later, partly used one."""
        fitting = [card for card, room in self.room.items() if room >= share - _ROUNDING]
        empty = self.find(Shape(1, 1)) or []
        if not (fitting or empty):
            return None
        node = min((len(self.free[card.node]), card.node) for card in fitting + empty)[1]
        indices = [card.gpu_index for card in fitting if card.node == node] + self.free[node][:1]
        return [Card(node, min(indices))]

    def take(self, cards: Iterable[Card], share: float | None) -> None:
        for card in cards:
            if card not in self.room:
                self._set_free(card.node, [i for i in self.free[card.node] if i != card.gpu_index])
            if share is not None:
                self.room[card] = self.room.get(card, 1) - share

    def give_back(self, cards: Iterable[Card], share: float | None) -> None:
        for card in cards:
            if share is not None:
                self.room[card] += share
                if self.room[card] < 1 - _ROUNDING:
                    continue
                del self.room[card]
            self._set_free(card.node, sorted([*self.free[card.node], card.gpu_index]))

    def _set_free(self, node: int, indices: list[int]) -> None:
        self.free_gpus += len(indices) - len(self.free[node])
        self._by_free[len(self.free[node])].remove(node)
        self._by_free[len(indices)].add(node)
        self.free[node] = indices


class Holding(NamedTuple):
    until: float  # by its time limit
    cards: list[Card]
    share: float | None


class Reservation:
    """When the first job in the queue can start at the latest, and what may not delay it."""

    def __init__(self, cluster: Cluster, shape: Shape, holdings: Iterable[Holding]) -> None:
        self._shape = shape
        self._free = [len(cards) for cards in cluster.free]
        self._room = dict(cluster.room)  # of cards that will still be shared by then
        self._fitting_nodes = cluster.nodes_with(shape.cards)
        self.at = 0.0
        for until, cards, share in sorted(holdings, key=lambda holding: holding.until):
            if until > self.at and self._fits():
                break
            self.at = until
            for card in cards:
                self._release(card, share)

    def allows(self, cards: list[Card]) -> bool:
        """Books cards that would still be held by then, unless the first job needs them."""
        for card in cards:
            self._change(card.node, -1)
        if self._fits():
            return True
        for card in cards:
            self._change(card.node, +1)
        return False

    def _fits(self) -> bool:
        wanted = self._shape.share
        return self._fitting_nodes >= self._shape.nodes or (
            wanted is not None and any(room >= wanted - _ROUNDING for room in self._room.values())
        )

    def _release(self, card: Card, share: float | None) -> None:
        if share is not None:
            self._room[card] += share
            if self._room[card] < 1 - _ROUNDING:
                return
            del self._room[card]
        self._change(card.node, +1)

    def _change(self, node: int, cards: int) -> None:
        before = self._free[node]
        self._free[node] = after = before + cards
        self._fitting_nodes += (after >= self._shape.cards) - (before >= self._shape.cards)
