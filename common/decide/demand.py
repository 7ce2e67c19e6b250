"""What work asks of a node, and what a node offers."""

import math
from dataclasses import dataclass

# Cards are booked in whole steps, as Ray books them, so that sums of shares are exact.
CARD = 10_000


@dataclass(frozen=True, slots=True, kw_only=True)
class Host:
    name: str
    gpus: int
    gpu_type: str | None = None
    gpu_memory_mib: int | None = None  # of one card, less what the driver keeps
    cpus: float = 0.0
    host_memory_mib: float = 0.0
    can_stop: bool = False  # paid for by the hour, and stopped once empty


@dataclass(frozen=True, slots=True, kw_only=True)
class Demand:
    """A part of one card, or whole cards of one node, or no card at all."""

    gpus: float = 0.0  # a share of one card, or a whole number
    gpu_memory_mib: int = 0  # on each card, the process's own overhead included
    busy: float = 0.0  # the part of a card's time that is set aside for it
    cpus: float = 0.0
    host_memory_mib: float = 0.0
    gpu_types: frozenset[str] = frozenset()  # empty: any

    def __post_init__(self) -> None:
        amounts = (self.gpus, self.gpu_memory_mib, self.busy, self.cpus, self.host_memory_mib)
        if not all(0 <= amount < math.inf for amount in amounts):
            raise ValueError(f"a demand cannot be negative or endless: {self}")
        if self.busy > 1 or (self.gpus > 1 and self.gpus % 1):
            raise ValueError(f"more than one card must be asked for as whole cards: {self}")

    def steps_on(self, gpu_type: str | None, card_mib: int | None) -> int | None:
        """How much it takes of such cards, where one is CARD. None if they will not do."""
        if self.gpu_types and gpu_type not in self.gpu_types:
            return None
        steps = steps_of(max(self.gpus, self.busy))
        if not self.gpu_memory_mib:
            return steps
        if card_mib is None or self.gpu_memory_mib > card_mib:
            return None
        return max(steps, -(-self.gpu_memory_mib * CARD // card_mib))


def steps_of(cards: float) -> int:
    """Rounds up, but not for the noise in a float such as 0.07 * 10000."""
    return math.ceil(round(cards * CARD, 6))
