"""What recent work says about the worth of the room that is left on a node."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from gputrim.common.decide.demand import CARD, Demand

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
CardModel = tuple[str | None, int | None]  # its type, and its memory in MiB

# Room is kept for some work by the part of that room which it is on course to need, to these
# powers. Work that is tied to a type takes its cards as they come. Work that needs many cards of
# one node is served by the last empty nodes, so those are cheap until they nearly run out.
_TYPE_POWER = 2
_WIDTH_POWER = 8


class Mix:
    """`model`, `free_cards` and `empty_cards` have an entry for each host."""

    def __init__(
        self,
        demands: Iterable[Demand],
        models: Sequence[CardModel],
        model: Ints,
        free_cards: Floats,
        empty_cards: Ints,
        widest: int,
    ) -> None:
        counted = Counter(demands)
        counts = np.fromiter(counted.values(), float)
        cards = np.array([[d.steps_on(*each) or 0 for d in counted] for each in models]) / CARD
        needs = np.array([(demand.cpus, demand.host_memory_mib) for demand in counted]).T
        usable = cards > 0

        # Work spreads over the cards that it can use, so work with few choices weighs more.
        within_reach = np.maximum(np.bincount(model, free_cards) @ usable, 1)
        weights = usable * counts / within_reach
        in_cards = np.maximum((weights * cards).sum(axis=1), 1e-12)
        self._per_card = np.maximum(needs @ weights.T / in_cards, 1e-9)
        deviations = needs[:, None, :] - self._per_card[:, :, None] * cards
        self._variance = (deviations**2 * weights).sum(axis=2) / in_cards

        order = needs.argsort(axis=1)
        self._sorted_needs = np.take_along_axis(needs, order, axis=1)
        chances = weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-12)
        self._chance_to_fit = [
            np.pad(chances[:, o].cumsum(axis=1), ((0, 0), (1, 0))) for o in order
        ]

        # The cards that each demand will have asked for by the time the cluster is full.
        size = cards.max(axis=0)
        to_come = counts * size / max(counts @ size, 1e-12) * free_cards.sum()
        tied = within_reach < free_cards.sum() - 1e-6
        self._type_worth = (usable @ (tied * to_come / within_reach)).clip(0, 1) ** _TYPE_POWER
        self._width_worth = np.zeros(widest + 1)
        for width in np.unique(size[size > 1]).astype(int):
            supply = max((empty_cards // width).sum() * width, 1)
            worth = min(to_come[size == width].sum() / supply, 1) ** _WIDTH_POWER
            self._width_worth += worth * (np.arange(widest + 1) // width * width)

    def risk(self, models: Ints, free_cards: Floats, empty_cards: Ints, free: Floats) -> Floats:
        """In cards: what nodes in these states stand to waste, less what they keep for others.

        `free` has a row of CPUs and a row of host memory.
        """
        # Scarf's bound on the mean shortfall, which needs only the demand's mean and variance.
        per_card = self._per_card.take(models, axis=1)
        short = per_card * free_cards - free
        spread = self._variance.take(models, axis=1) * free_cards
        stranded = ((np.sqrt(spread + short**2) + short) / (2 * per_card)).sum(axis=0)

        cpus_fit, memory_fits = (
            chance[models, needs.searchsorted(left + 1e-6)]
            for chance, needs, left in zip(
                self._chance_to_fit, self._sorted_needs, free, strict=True
            )
        )
        unusable = free_cards * (1 - cpus_fit * memory_fits)
        kept = free_cards * self._type_worth[models] + self._width_worth[empty_cards]
        risk: Floats = stranded + unusable - kept
        return risk
