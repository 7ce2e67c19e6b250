"""What one node can hold, card by card."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from gputrim.common.decide.demand import CARD, steps_of

Load = tuple[int, ...]  # how many of each need


@dataclass(frozen=True, slots=True, kw_only=True)
class Need:
    """Something that must run on one node."""

    pieces: tuple[int, ...] = ()  # in steps; each must lie on a single card
    resources: tuple[tuple[str, float], ...] = ()  # everything but cards
    only_on: frozenset[str] | None = None  # names of offers; None: any


@dataclass(frozen=True, slots=True, kw_only=True)
class Offer:
    """Up to `limit` alike nodes: a type that can be bought, or room on nodes that exist."""

    name: str
    price: float
    limit: int
    cards: tuple[int, ...] = ()  # the free steps of each
    resources: Mapping[str, float] = field(default_factory=dict)
    is_new: bool = True


def pieces_of(gpus: float) -> tuple[int, ...]:
    whole, rest = divmod(steps_of(gpus), CARD)
    return (CARD,) * whole + ((rest,) if rest else ())


class Space:
    """One node of an offer, while it is being filled."""

    def __init__(self, offer: Offer) -> None:
        self._name = offer.name
        self._cards = sorted(offer.cards)
        self._free = dict(offer.resources)

    def take(self, need: Need, most: int) -> int:
        """Adds as many as fit, each piece on the tightest card, and says how many."""
        if need.only_on is not None and self._name not in need.only_on:
            return 0
        for name, amount in need.resources:
            most = min(most, math.floor(self._free.get(name, 0) / amount + 1e-9))
        if most <= 0:
            return 0
        if len(need.pieces) == 1:
            most = self._take_pieces(need.pieces[0], most)
        elif need.pieces:
            most = next((done for done in range(most) if not self._take_all(need.pieces)), most)
        for name, amount in need.resources:
            self._free[name] -= amount * most
        return most

    def _take_pieces(self, size: int, most: int) -> int:
        taken = 0
        for index, free in enumerate(self._cards):
            if free >= size:
                count = min(free // size, most - taken)
                self._cards[index] -= count * size
                taken += count
        self._cards.sort()
        return taken

    def _take_all(self, pieces: Iterable[int]) -> bool:
        before = self._cards.copy()
        sizes = sorted(Counter(pieces).items(), reverse=True)
        if all(self._take_pieces(size, count) == count for size, count in sizes):
            return True
        self._cards = before
        return False


def fill(offer: Offer, needs: Sequence[Need], counts: Sequence[int], order: Iterable[int]) -> Load:
    """Takes as many as fit of each need in turn."""
    space, load = Space(offer), [0] * len(needs)
    for index in order:
        load[index] = space.take(needs[index], counts[index])
    return tuple(load)


def part_of(offer: Offer, need: Need) -> list[float]:
    """The part of the offer's cards, then of each resource, that one such need takes."""
    amounts = dict(need.resources)
    return [
        sum(need.pieces) / max(sum(offer.cards), 1),
        *(amounts.get(name, 0) / total for name, total in offer.resources.items() if total > 0),
    ]
