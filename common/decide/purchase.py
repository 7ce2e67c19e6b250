"""The cheapest set of nodes that holds a demand, card by card.

This is a cutting-stock problem, solved by column generation. A column is one way to load one
node. The linear program prices each need, loads that are worth more than their node join it, and
an integer program then picks whole nodes. Its size depends on the kinds of need, not their number.
"""

import math
import operator
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from gputrim.common.decide.demand import CARD
from gputrim.common.decide.loads import Load, Need, Offer, Space, fill, part_of
from gputrim.common.decide.program import Program, Terms

TIME_LIMIT_S = 2.0
_FINE_GAP, _COARSE_GAP = 1e-4, 1e-2  # how far from its optimum a search may stop
_OPEN_NODES = 2  # of each offer, whose loads the solver may design for what is left over

_Column = tuple[int, Load]  # an offer's index, and its load


@dataclass(frozen=True, slots=True)
class Batch:
    """Nodes that are loaded alike."""

    offer: Offer
    nodes: int
    load: Mapping[Need, int]


@dataclass(frozen=True, slots=True)
class Purchase:
    batches: tuple[Batch, ...]
    unplaced: Mapping[Need, int]

    @property
    def nodes(self) -> Counter[str]:
        """How many are used, by the offer's name."""
        nodes: Counter[str] = Counter()
        for batch in self.batches:
            nodes[batch.offer.name] += batch.nodes
        return nodes


def cheapest(
    demand: Mapping[Need, int],
    offers: Sequence[Offer],
    *,
    max_new: int | None = None,
    time_limit_s: float = TIME_LIMIT_S,
) -> Purchase:
    """Places all that can be placed, at the least cost found within the time limit."""
    started = time.monotonic()
    offers = [offer for offer in offers if offer.limit > 0 and (max_new != 0 or not offer.is_new)]
    offers = [offer for offer in offers if any(Space(offer).take(need, 1) for need in demand)]
    needs = [n for n in demand if demand[n] and any(Space(o).take(n, 1) for o in offers)]
    unplaced = +Counter(demand)
    batches = []
    if needs:
        search = _Search(needs, [demand[need] for need in needs], offers, max_new)
        for (index, load), nodes in search.run(started, time_limit_s).items():
            held = {need: count for need, count in zip(needs, load, strict=True) if count}
            batches.append(Batch(offers[index], nodes, held))
            unplaced -= Counter({need: count * nodes for need, count in held.items()})
    return Purchase(tuple(batches), unplaced)


class _Search:
    def __init__(
        self, needs: list[Need], counts: list[int], offers: Sequence[Offer], max_new: int | None
    ) -> None:
        self._needs, self._counts, self._offers = needs, counts, offers
        self._max_new = sum(counts) if max_new is None else max_new
        # Leaving a need out is worse than buying any node for it.
        dearest = max(offer.price for offer in offers) or 1
        self._penalties = [2 * dearest * (1 + sum(need.pieces) / CARD) for need in needs]
        self._alone = [
            [Space(offer).take(need, count) for need, count in zip(needs, counts, strict=True)]
            for offer in offers
        ]
        self._fitting = [[i for i, count in enumerate(alone) if count] for alone in self._alone]
        self._parts = [[part_of(offer, need) for need in needs] for offer in offers]
        self._paid = [index for index, offer in enumerate(offers) if offer.price]
        # Until the linear program knows better: what a need costs on nodes full of its own kind.
        self._worth = [
            min(
                (offers[o].price / self._alone[o][i] for o in self._paid if self._alone[o][i]),
                default=dearest,
            )
            for i in range(len(needs))
        ]
        self._columns: dict[_Column, None] = {}  # an ordered set

    def run(self, started: float, time_limit_s: float) -> Counter[_Column]:
        deadline = started + time_limit_s
        best = self._completed(Counter())
        if not self._cost(best):
            return best
        bound, amounts = self._generate(started + time_limit_s / 2)
        rounded = Counter({column: math.floor(amount + 1e-6) for column, amount in amounts})
        best = min(best, self._completed(+rounded), key=self._cost)
        gaps = (_FINE_GAP, _FINE_GAP)
        if self._cost(best) > self._price(best):
            # A backlog's penalty would hide any waste, and designing nodes gains little on it.
            gaps = (_COARSE_GAP * self._price(best) / self._cost(best) or _FINE_GAP, _COARSE_GAP)
        for open_nodes, gap in zip((0, _OPEN_NODES), gaps, strict=True):
            if self._cost(best) > bound * (1 + gap):
                best = min(best, self._pick(open_nodes, deadline, gap) or best, key=self._cost)
        return best

    def _generate(self, deadline: float) -> tuple[float, list[tuple[_Column, float]]]:
        """Adds columns while they pay. Returns the cost and the amounts, fractions allowed."""
        while True:
            program, _, _ = self._master()
            cost, amounts, worth = program.relaxed()
            solution = list(zip(self._columns, amounts, strict=False))
            values, limits = worth[: len(self._needs)], worth[len(self._needs) :]
            to_beat = [
                (offer.price + limits[index] + limits[-1] * offer.is_new) * (1 + _FINE_GAP) + 1e-9
                for index, offer in enumerate(self._offers)
            ]
            hopeful = [i for i, price in enumerate(to_beat) if self._ceiling(i, values) > price]
            for loads in (self._greedy_loads, self._best_loads):
                found = [
                    (index, load)
                    for index in hopeful
                    for load in loads(index, values, deadline)
                    if _dot(load, values) > to_beat[index] and (index, load) not in self._columns
                ]
                if found:
                    break
            if not found:
                return cost, solution
            self._columns.update(dict.fromkeys(found))

    def _ceiling(self, index: int, values: Sequence[float]) -> float:
        """No load is worth more than a node full of whatever pays best for one resource."""
        fitting = [i for i in self._fitting[index] if values[i] > 0]
        parts = zip(*(self._parts[index][i] for i in fitting), strict=True)
        return min(
            [_dot(self._alone[index], values)]
            + [
                max(values[i] / p for i, p in zip(fitting, part, strict=True))
                for part in parts
                if all(part)
            ]
        )

    def _greedy_loads(self, index: int, values: Sequence[float], deadline: float) -> Iterator[Load]:
        """Each need in turn goes first, and those that pay best for their room follow."""
        parts = self._parts[index]
        order = sorted(self._fitting[index], key=lambda i: -values[i] / (max(parts[i]) or 1e-9))
        for first in order:
            if time.monotonic() < deadline:
                rest = (i for i in order if i != first)
                yield fill(self._offers[index], self._needs, self._counts, [first, *rest])

    def _best_loads(self, index: int, values: Sequence[float], deadline: float) -> Iterator[Load]:
        program = Program()
        held = self._open_node(program, index, [], 0, [[] for _ in values], values)
        if solution := program.whole(deadline, _FINE_GAP):
            yield tuple(solution[variable] for variable in held)

    def _master(self) -> tuple[Program, list[int], list[Terms]]:
        """The program whose first variables are the columns; its need rows; each offer's terms."""
        program = Program()
        covers = [program.row(-count) for count in self._counts]
        limits = [program.row(offer.limit) for offer in self._offers]
        all_new = program.row(self._max_new)
        uses: list[Terms] = [
            [(row, 1), (all_new, offer.is_new)]
            for row, offer in zip(limits, self._offers, strict=True)
        ]
        for index, load in self._columns:
            held = ((row, -count) for row, count in zip(covers, load, strict=True))
            program.variable([*uses[index], *held], self._offers[index].price)
        for row, penalty in zip(covers, self._penalties, strict=True):
            program.variable([(row, -1)], penalty)
        return program, covers, uses

    def _open_node(
        self,
        program: Program,
        index: int,
        use: Terms,
        price: float,
        covers: Sequence[Terms],
        values: Sequence[float],
    ) -> list[int]:
        """Adds a node whose load the solver designs. Returns the variable for each need."""
        offer, alone = self._offers[index], self._alone[index]
        sizes = {size for i in self._fitting[index] for size in self._needs[i].pieces}
        resources = {name: program.row() for name, total in offer.resources.items() if total > 0}
        pieces = {size: program.row() for size in sorted(sizes)}
        cards = [(program.row(), free) for free in offer.cards]
        caps = [program.row() for _ in alone]
        program.variable(
            [
                *use,
                *((row, -1000) for row in resources.values()),
                *((row, -free) for row, free in cards),
                *((row, -most) for row, most in zip(caps, alone, strict=True)),
            ],
            price,
            most=1,
        )
        for card, free in cards:
            for size, row in pieces.items():
                program.variable([(card, size), (row, -1)], most=free // size)
        held = []
        for i, need in enumerate(self._needs):
            terms = [*covers[i], (caps[i], 1)]
            if alone[i]:
                terms += [(pieces[size], count) for size, count in Counter(need.pieces).items()]
                terms += [(resources[n], 1000 * a / offer.resources[n]) for n, a in need.resources]
            held.append(program.variable(terms, -values[i], most=alone[i]))
        return held

    def _pick(self, open_nodes: int, deadline: float, gap: float) -> Counter[_Column] | None:
        program, rows, uses = self._master()
        columns = list(self._columns)
        covers, nothing = [[(row, -1.0)] for row in rows], [0.0] * len(rows)
        designed = [
            (index, self._open_node(program, index, uses[index], offer.price, covers, nothing))
            for index, offer in enumerate(self._offers)
            for _ in range(min(open_nodes, offer.limit))
        ]
        solution = program.whole(deadline, gap)
        if solution is None:
            return None
        picked = Counter(dict(zip(columns, solution, strict=False)))
        picked.update((index, tuple(solution[v] for v in held)) for index, held in designed)
        return self._completed(+picked)

    def _completed(self, chosen: Counter[_Column]) -> Counter[_Column]:
        """Drops what is held twice, and places what is left on the best value for money."""
        left = list(self._counts)
        plan: Counter[_Column] = Counter()
        used: Counter[int] = Counter()

        def add(index: int, load: Load, most: int) -> None:
            while most and any(load := tuple(map(min, load, left))):
                nodes = min(most, _copies(load, left))
                left[:] = (count - held * nodes for count, held in zip(left, load, strict=True))
                plan[index, load] += nodes
                used[index] += nodes
                most -= nodes

        def available(index: int) -> int:
            offer = self._offers[index]
            bought = sum(count for i, count in used.items() if self._offers[i].is_new)
            return min(
                offer.limit - used[index], self._max_new - bought if offer.is_new else offer.limit
            )

        for (index, load), nodes in chosen.items():
            add(index, load, nodes)
        for index in (i for i, offer in enumerate(self._offers) if not offer.price):
            while available(index) and any(load := self._largest_first(index, left)):
                add(index, load, min(available(index), _copies(load, left)))
        while any(left):
            loads = [(i, self._largest_first(i, left)) for i in self._paid if available(i)]
            loads = [(index, load) for index, load in loads if any(load)]
            if not loads:
                break
            index, load = min(loads, key=self._price_for_worth)
            add(index, load, min(available(index), _copies(load, left)))
        self._columns.update(dict.fromkeys(plan))
        return plan

    def _largest_first(self, index: int, counts: Sequence[int]) -> Load:
        order = sorted(self._fitting[index], key=lambda i: -max(self._parts[index][i]))
        return fill(self._offers[index], self._needs, counts, (i for i in order if counts[i]))

    def _price_for_worth(self, column: _Column) -> float:
        index, load = column
        return self._offers[index].price / _dot(load, self._worth)

    def _price(self, plan: Counter[_Column]) -> float:
        return sum(nodes * self._offers[index].price for (index, _), nodes in plan.items())

    def _cost(self, plan: Counter[_Column]) -> float:
        left = [
            count - sum(load[i] * nodes for (_, load), nodes in plan.items())
            for i, count in enumerate(self._counts)
        ]
        return self._price(plan) + _dot(left, self._penalties)


def _copies(load: Load, counts: Sequence[int]) -> int:
    return min(count // held for count, held in zip(counts, load, strict=True) if held)


def _dot(counts: Sequence[int], values: Sequence[float]) -> float:
    return float(sum(map(operator.mul, counts, values)))
