"""Chooses the node and the cards for each piece of work.

Every choice is costed in cards, and the cheapest is taken. The cost has three parts: the leftover
on the card, the risk that the node's other cards cannot be used, and the time for which a node
that could stop stays up.
"""

import math
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from gputrim.common.decide.demand import CARD, Demand, Host
from gputrim.common.decide.mix import Floats, Ints, Mix

_REMEMBERED = 4096  # demands, from which the mix is learned
_LEVEL = CARD // 100  # leftovers this close are alike
_RISK_WEIGHT = 0.1  # later choices avert most of a node's risk, but a card's leftover stays
_OUTLIVED_WEIGHT = 0.01
_TIE_BREAK = 1e-5


@dataclass(frozen=True, slots=True, eq=False)
class Placement:
    demand: Demand
    host: str
    cards: tuple[int, ...]
    steps: int  # taken from each of them
    ends_at: float | None = None

    @property
    def share(self) -> float:
        """Of each of its cards."""
        return self.steps / CARD


class Packer:
    """Keeps the books of a set of hosts, and learns the mix of work as it arrives."""

    def __init__(self, hosts: Iterable[Host] = ()) -> None:
        self._recent: deque[Demand] = deque(maxlen=_REMEMBERED)
        self.reset(hosts)

    def reset(self, hosts: Iterable[Host]) -> None:
        """Starts again with these hosts, all empty. What was learned is kept."""
        self._hosts = list(hosts)
        self._index = {host.name: index for index, host in enumerate(self._hosts)}
        models = [(host.gpu_type, host.gpu_memory_mib) for host in self._hosts]
        self._models = list(dict.fromkeys(models))
        self._model = np.array([self._models.index(model) for model in models], dtype=int)
        self._gpus = np.array([host.gpus for host in self._hosts], dtype=int)
        self._can_stop = np.array([host.can_stop for host in self._hosts], dtype=bool)
        self._first_card = np.concatenate([[0], self._gpus.cumsum()])
        self._host_of_card = np.repeat(np.arange(len(self._hosts)), self._gpus)
        self._card_free = np.full(self._gpus.sum(), CARD)
        self._free_steps = self._gpus * CARD
        self._empty_cards = self._gpus.copy()
        self._free = np.array(
            [[host.cpus for host in self._hosts], [host.host_memory_mib for host in self._hosts]],
            dtype=float,
        )
        self._held: list[set[Placement]] = [set() for _ in self._hosts]
        self._busy_until = np.full(len(self._hosts), -math.inf)
        self._until_relearning = 0

    def place(
        self,
        demand: Demand,
        *,
        now: float = 0.0,
        ends_at: float | None = None,
        among: Collection[str] | None = None,
    ) -> Placement | None:
        """Books the best place, or returns None if there is no room on the hosts `among`."""
        self._recent.append(demand)
        if not self._hosts:
            return None
        self._learn()
        by_model = [demand.steps_on(*model) for model in self._models]
        steps = np.array([-1 if each is None else each for each in by_model])[self._model]
        needs = np.array([[demand.cpus], [demand.host_memory_mib]])
        open_to = (steps >= 0) & (self._free + 1e-6 >= needs).all(axis=0)
        if among is not None:
            open_to &= [host.name in among for host in self._hosts]

        # The choices: each started card with room, and the empty cards of each host.
        started = np.flatnonzero((self._card_free < CARD) & (self._card_free > 0))
        owners, started_room = self._host_of_card[started], self._card_free[started]
        started = started[open_to[owners] & (steps[owners] > 0) & (started_room >= steps[owners])]
        fresh = np.flatnonzero(open_to & (self._empty_cards * CARD >= steps))
        hosts = np.concatenate([self._host_of_card[started], fresh])
        if not len(hosts):
            return None
        room = np.concatenate([self._card_free[started], np.full(len(fresh), CARD)])

        cost = self._card_waste(room, steps[hosts], started_room)
        cost += _RISK_WEIGHT * self._host_risk(hosts, room, steps[hosts], needs)
        cost += self._upkeep(hosts, now, ends_at)
        best = int(cost.argmin())
        host = int(hosts[best])
        if best < len(started):
            cards = [int(started[best] - self._first_card[host])]
        else:
            empty = np.flatnonzero(self._cards_of(host) == CARD)
            cards = empty[: math.ceil(steps[host] / CARD)].tolist()
        return self.occupy(demand, self._hosts[host].name, cards, ends_at=ends_at)

    def occupy(
        self, demand: Demand, host: str, cards: Iterable[int], *, ends_at: float | None = None
    ) -> Placement:
        """Books work that is already there, whoever placed it and whether or not it fits."""
        index = self._index[host]
        steps = demand.steps_on(*self._models[self._model[index]])
        steps = CARD if steps is None else min(steps, CARD)
        placement = Placement(demand, host, tuple(cards), steps, ends_at)
        self._held[index].add(placement)
        self._book(placement, -1)
        return placement

    def release(self, placement: Placement) -> None:
        self._held[self._index[placement.host]].remove(placement)
        self._book(placement, +1)

    def _book(self, placement: Placement, sign: int) -> None:
        index = self._index[placement.host]
        cards = self._cards_of(index)
        cards[list(placement.cards)] += sign * placement.steps
        self._free_steps[index] = cards.clip(0).sum()
        self._empty_cards[index] = (cards == CARD).sum()
        self._free[0, index] += sign * placement.demand.cpus
        self._free[1, index] += sign * placement.demand.host_memory_mib
        self._busy_until[index] = max(
            (math.inf if held.ends_at is None else held.ends_at for held in self._held[index]),
            default=-math.inf,
        )

    def _cards_of(self, host: int) -> Ints:
        return self._card_free[self._first_card[host] : self._first_card[host + 1]]

    def _learn(self) -> None:
        if not self._until_relearning:
            free_cards, widest = self._free_steps / CARD, self._gpus.max()
            self._mix = Mix(
                self._recent, self._models, self._model, free_cards, self._empty_cards, widest
            )
            self._until_relearning = 1 + len(self._recent) // 32
        self._until_relearning -= 1

    def _card_waste(self, room: Ints, steps: Ints, started_room: Ints) -> Floats:
        """A leftover counts for more the more cards wait with one like it, up to its own size.

        Sizes that arriving work fills stay rare and cheap, and those that it does not pile up. This
        is the primal-dual rule of Gupta and Radovanovic, with its usual step.
        """
        alike = np.bincount(started_room // _LEVEL, minlength=CARD // _LEVEL + 1)
        step = 1 / math.sqrt(max(len(self._card_free), 1))
        left = room - np.minimum(steps, CARD)
        before = np.minimum(room / CARD, step * alike[room // _LEVEL])
        after = np.minimum(left / CARD, step * (alike[left // _LEVEL] + 1)) * (steps > 0)
        waste: Floats = after - before + _TIE_BREAK * left / CARD
        return waste

    def _host_risk(self, hosts: Ints, room: Ints, steps: Ints, needs: Floats) -> Floats:
        models, cards = self._model[hosts], self._free_steps[hosts]
        empty, free = self._empty_cards[hosts], self._free.take(hosts, axis=1)
        opened = (room == CARD) * -(-steps // CARD)
        after = self._mix.risk(models, (cards - steps) / CARD, empty - opened, free - needs)
        return after - self._mix.risk(models, cards / CARD, empty, free)

    def _upkeep(self, hosts: Ints, now: float, ends_at: float | None) -> Floats:
        """The cards that stay up for this work alone, on average over its life."""
        busy_for_s = (self._busy_until[hosts] - now).clip(0)
        if ends_at is None or ends_at <= now:
            alone = (busy_for_s < math.inf) * np.where(busy_for_s > 0, 0.5, 1)
        else:
            covered = busy_for_s / (ends_at - now)
            # Room on a node that stays up much longer is better kept for longer work.
            alone = (1 - covered).clip(0) + _OUTLIVED_WEIGHT * (1 - 1 / covered.clip(1))
        weights = np.where(self._can_stop[hosts], 1, _TIE_BREAK)
        upkeep: Floats = alone * np.maximum(self._gpus[hosts], 1) * weights
        return upkeep
