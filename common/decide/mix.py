"""What recent work says about the worth of the room that is left on a node."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from gputrim.common.decide.demand import CARD, Demand

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
CardModel = tuple[str | None, int | None]  # its type, and its memory in MiB

_GRID = 10  # steps between entries of the table of remainders


class Mix:
    """Every figure is in cards that are expected to go unused."""

    def __init__(
        self, demands: Iterable[Demand], models: Sequence[CardModel], free_cards: Floats
    ) -> None:
        counts = Counter(demands)
        steps = np.array(
            [[demand.steps_on(*model) or 0 for demand in counts] for model in models], dtype=int
        ).reshape(len(models), len(counts))
        needs = np.array([(d.cpus, d.host_memory_mib) for d in counts]).reshape(-1, 2).T
        # Work spreads over the cards that it can use, so work with few choices weighs more.
        within_reach = free_cards @ (steps > 0)
        weights = (steps > 0) * np.fromiter(counts.values(), float) / np.maximum(within_reach, 1)
        cards = steps / CARD
        pressure = np.maximum((weights * cards).sum(axis=1), 1e-12)
        self.scarcity: Floats = pressure / pressure.max()
        self._remainders = np.array([_remainders(*row) for row in zip(steps, weights, strict=True)])
        self._per_card = needs @ weights.T / pressure
        deviations = needs[:, None, :] - self._per_card[:, :, None] * cards
        self._variance = (deviations**2 * weights).sum(axis=2) / pressure

    def remainder(self, models: Ints, free_steps: Ints) -> Floats:
        """The part of a card that will be left when nothing more fits on it."""
        return self._remainders[models, free_steps // _GRID]

    def stranded(self, models: Ints, free_cards: Floats, free_host: Floats) -> Floats:
        """The cards of a node that will lack the CPUs or host memory to be used."""
        per_card = np.maximum(self._per_card.take(models, axis=1), 1e-9)
        short = per_card * free_cards - free_host
        spread = self._variance.take(models, axis=1) * free_cards
        stranded: Floats = ((np.sqrt(spread + short**2) + short) / (2 * per_card)).sum(axis=0)
        return stranded


def _remainders(steps: Ints, weights: Floats) -> Floats:
    """For each free amount, what is left on average after filling it with work that fits."""
    size = CARD // _GRID + 1
    chance = np.bincount(-(-np.minimum(steps, CARD) // _GRID), weights, size)
    fitting = chance.cumsum()
    left = np.linspace(0, 1, size)
    for free in np.flatnonzero(fitting):
        left[free] = chance[free:0:-1] @ left[:free] / fitting[free]
    return left
