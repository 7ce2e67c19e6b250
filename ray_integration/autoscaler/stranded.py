"""Finds the nodes whose leftovers add up to room that is not there.

Ray sends work to a node by the sum of its free GPU, and the work then waits there for a card,
however many other nodes are free. Reserving the leftovers corrects the sum, and the work moves on.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from gputrim.common.decide.demand import CARD
from gputrim.common.decide.loads import Need, Offer, Space
from gputrim.ray_integration.autoscaler.choice import Market
from gputrim.ray_integration.autoscaler.view import GPU, Machine, Phase, View


@dataclass(frozen=True, slots=True)
class Plug:
    """Amounts are in steps."""

    node_id: str
    against: int  # the size of the work that is misled
    bundles: tuple[int, ...]
    # Real room, held while the bundles are reserved so that they land on the leftovers.
    spared: tuple[int, ...] = ()


def plugs_for(view: View) -> list[Plug]:
    running = tuple(machine for machine in view.machines if machine.phase is not Phase.JOINING)
    market = Market(replace(view, machines=running, kinds=()))
    plugs: dict[str, Plug] = {}
    for need, count in sorted(_waiting(view, market), key=lambda each: sum(each[0].pieces)):
        real = {offer.name: Space(offer).take(need, count) for offer in market.offers}
        if sum(real[offer.name] * offer.limit for offer in market.offers) < count:
            continue  # it has nowhere to go yet
        for offer in market.offers:
            for machine in market.machines[offer.name]:
                if real[offer.name] < _by_the_sum(offer, machine, need, count):
                    plugs.setdefault(machine.id, _plug(machine, need, real[offer.name]))
    return list(plugs.values())


def gpu_sizes(view: View) -> set[int]:
    """Of all the work that waits, in steps."""
    market = Market(replace(view, machines=(), kinds=()))
    return {sum(need.pieces) for need, _ in _waiting(view, market)}


def _waiting(view: View, market: Market) -> Iterator[tuple[Need, int]]:
    """Each GPU need, with how many of it Ray places in one step."""
    needs = [Counter([market.need([shape])]) for shape in view.shapes]
    for group in needs + [market.needs_of(group) for group in view.groups]:
        yield from ((need, count) for need, count in group.items() if need.pieces)


def _free_steps(machine: Machine) -> int:
    return round(machine.available.get(GPU, 0) * CARD)


def _by_the_sum(offer: Offer, machine: Machine, need: Need, most: int) -> int:
    return Space(replace(offer, cards=(_free_steps(machine),))).take(need, most)


def _plug(machine: Machine, need: Need, spared: int) -> Plug:
    size = sum(need.pieces)
    excess = _free_steps(machine) - (spared + 1) * size
    # Pieces this small fit wherever the leftovers lie: each card can waste less than one piece,
    # so all the cards together less than `size`, which is to stay free anyway.
    piece = max(1, min(CARD, size // math.ceil(machine.total[GPU])))
    return Plug(machine.id, size, (piece,) * (excess // piece + 1), need.pieces * spared)
