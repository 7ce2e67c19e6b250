"""What is free on each card of a node. Ray reports only the sum."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from gputrim.common.decide.demand import CARD
from gputrim.common.decide.loads import pieces_of
from gputrim.ray_integration.autoscaler.view import GPU
from gputrim.ray_integration.tables import WorkerRow

_BUNDLE = re.compile(r"GPU_group_\d+_([0-9a-f]+)")


def free_cards(
    total: Mapping[str, float], available: Mapping[str, float], workers: Iterable[WorkerRow] = ()
) -> tuple[int, ...]:
    """Use that no worker shows is spread evenly, so work that seems to fit does fit."""
    cards = list(pieces_of(total.get(GPU, 0)))
    bundles = defaultdict(list)
    for name, amount in total.items():
        if bundle := _BUNDLE.fullmatch(name):
            bundles[bundle[1]].append(amount)
    shared = {GPU} | {f"GPU_group_{id_}" for id_, sizes in bundles.items() if min(sizes) < 1}
    for held in (worker.held[name] for worker in workers for name in shared & worker.held.keys()):
        for card, amount in held:
            cards[card] = max(0, cards[card] - round(amount * CARD))
    cards.sort()
    whole = int(sum(sum(sizes) for sizes in bundles.values() if min(sizes) >= 1))
    cards = cards[: max(0, len(cards) - whole)]

    left = round(available.get(GPU, 0) * CARD)
    for index, free in enumerate(cards):
        cards[index] = min(free, left // (len(cards) - index))
        left -= cards[index]
    return tuple(cards)
