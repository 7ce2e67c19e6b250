"""What a demand would cost on a cluster that has only its head: under stock Ray and gputrim."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from gputrim.common.errors import GputrimError
from gputrim.common.units import parse_size_mib
from gputrim.ray_integration.autoscaler.choice import choose, unused_machine
from gputrim.ray_integration.autoscaler.cluster_file import Cluster
from gputrim.ray_integration.autoscaler.view import ACCELERATOR_PREFIX, GPU, Phase, Shape, View
from gputrim.ray_integration.private.autoscaler import dry_request, stock_launches, view_of

_NUMBER = r"\d{1,6}(?:\.\d*)?|\.\d+"
_DEMAND = re.compile(rf"(\d{{1,7}})[xX\N{{MULTIPLICATION SIGN}}]({_NUMBER})((?:,\w+=[^,]+)*)")
_FORMS = "write it like 8x1, 100x0.6 or 4x0.5,cpus=2,memory=8G,type=T4"
_ACCELERATOR_AMOUNT = 0.001  # what Ray asks for when work names an accelerator_type


@dataclass(frozen=True, slots=True)
class Bill:
    nodes: dict[str, int]
    cost_per_hour: float
    unplaced: int


def parse_demand(texts: Iterable[str]) -> Counter[Shape]:
    demand: Counter[Shape] = Counter()
    for text in texts:
        try:
            count, shape = _parse(text.replace(" ", ""))
        except ValueError as error:
            raise GputrimError(f"--demand {text}: {error}") from error
        demand[shape] += count
    return +demand


def _parse(text: str) -> tuple[int, Shape]:
    if not (match := _DEMAND.fullmatch(text)):
        raise ValueError(_FORMS)
    gpus = float(match[2])
    if (gpus > 1 and gpus % 1) or round(gpus, 4) != gpus:
        raise ValueError("Ray takes whole GPUs, or a part of one in steps of 0.0001")
    resources = {GPU: gpus}
    for name, _, value in (part.partition("=") for part in match[3].split(",")[1:]):
        if name in ("cpu", "cpus") and re.fullmatch(_NUMBER, value):
            resources["CPU"] = float(value)
        elif name == "memory":
            resources["memory"] = parse_size_mib(value) * 2**20
        elif name == "type":
            resources[ACCELERATOR_PREFIX + value] = _ACCELERATOR_AMOUNT
        else:
            raise ValueError(_FORMS)
    if not any(resources.values()):
        raise ValueError("it asks for nothing")
    return int(match[1]), Shape.of(resources)


def stock_bill(cluster: Cluster, demand: Counter[Shape]) -> Bill:
    nodes = stock_launches(dry_request(cluster, demand))
    return _bill(cluster, nodes, left_waiting(cluster, demand, nodes).total())


def left_waiting(cluster: Cluster, demand: Counter[Shape], nodes: Counter[str]) -> Counter[Shape]:
    """What these nodes cannot hold card by card, however well they are packed."""
    view = _view(cluster, demand)
    joined = {k.name: replace(unused_machine(k), phase=Phase.BUSY) for k in view.kinds}
    machines = (*view.machines, *(joined[name] for name in nodes.elements()))
    return choose(replace(view, kinds=(), machines=machines)).unplaced


def gputrim_bill(cluster: Cluster, demand: Counter[Shape]) -> Bill:
    choice = choose(_view(cluster, demand))
    return _bill(cluster, choice.launch, choice.unplaced.total())


def _view(cluster: Cluster, demand: Counter[Shape]) -> View:
    prices = {name: each.price_per_hour for name, each in cluster.node_types.items()}
    return view_of(dry_request(cluster, demand), prices, {})


def _bill(cluster: Cluster, nodes: Counter[str], unplaced: int) -> Bill:
    cost = sum((cluster.node_types[name].price_per_hour or 0) * n for name, n in nodes.items())
    return Bill(dict(sorted(nodes.items())), round(float(cost), 6), unplaced)
