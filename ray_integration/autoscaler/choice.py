"""Which nodes to launch and which to keep, for what waits now."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from gputrim.common.decide.loads import Need, Offer, Space, pieces_of
from gputrim.common.decide.purchase import TIME_LIMIT_S, Purchase, cheapest
from gputrim.ray_integration.autoscaler.view import (
    GPU,
    Group,
    Machine,
    NodeKind,
    Phase,
    Selector,
    Shape,
    Strategy,
    View,
    matches,
)

RETRY_AFTER_S = 300  # a type that could not be launched is a last resort, less so as this passes
_ONE_ON_EACH_NODE = "node:__internal_implicit_resource_"  # Ray's own, which nodes do not list
_GUESSED_PRICES = {GPU: 2.0, "CPU": 0.05}


@dataclass(frozen=True, slots=True)
class Choice:
    launch: Counter[str]  # by node type
    keep: Counter[str]  # by node type: nodes that are busy, or that waiting work will use
    unplaced: Counter[Shape]
    unplaced_groups: tuple[Group, ...]


def choose(view: View, time_limit_s: float = TIME_LIMIT_S) -> Choice:
    machines = list(view.machines)
    counts = Counter(machine.kind for machine in machines)
    for kind in view.kinds:
        machines += [unused_machine(kind)] * (kind.min_nodes - counts[kind.name])
    choice = _choose(replace(view, machines=tuple(machines)), time_limit_s)
    launch = choice.launch + Counter(machine.kind for machine in machines) - counts
    if view.floor:
        kinds = {kind.name: kind for kind in view.kinds}
        emptied = [
            replace(m, available=m.total, cards=pieces_of(m.total.get(GPU, 0)))
            for m in view.machines
        ]
        emptied += [unused_machine(kinds[name]) for name in launch.elements()]
        floor = _choose(
            replace(view, machines=tuple(emptied), shapes=view.floor, groups=()), time_limit_s
        )
        if not floor.unplaced:
            launch += floor.launch
    return replace(choice, launch=launch)


def unused_machine(kind: NodeKind) -> Machine:
    return Machine(
        id=kind.name,
        kind=kind.name,
        phase=Phase.JOINING,
        total=kind.resources,
        available=kind.resources,
        labels=kind.labels,
        cards=pieces_of(kind.resources.get(GPU, 0)),
    )


def _choose(view: View, time_limit_s: float) -> Choice:
    market = Market(view)
    singles = {shape: market.need([shape]) for shape in view.shapes}
    groups = [(group, market.needs_of(group)) for group in view.groups]
    dropped = [group for group, needs in groups if not all(map(market.has_room, needs))]
    groups = [(group, needs) for group, needs in groups if all(map(market.has_room, needs))]
    max_new = None if view.max_nodes is None else max(0, view.max_nodes - len(view.machines))
    while True:
        demand: Counter[Need] = Counter()
        for shape, count in view.shapes.items():
            demand[singles[shape]] += count
        loose = demand.copy()
        for _, needs in groups:
            demand.update(needs)
        purchase = cheapest(demand, market.offers, max_new=max_new, time_limit_s=time_limit_s)
        broken = _broken(groups, Counter(purchase.unplaced) - loose)
        if not broken:
            break
        # Giving up some makes room for others, so only half go at a time.
        for index in sorted(broken[: (len(broken) + 1) // 2], reverse=True):
            dropped.append(groups.pop(index)[0])
        time_limit_s /= 2

    left, unplaced = Counter(purchase.unplaced), Counter[Shape]()
    for shape, count in view.shapes.items():
        unplaced[shape] = min(count, left[singles[shape]])
        left[singles[shape]] -= unplaced[shape]
    return Choice(*market.tally(purchase), +unplaced, tuple(dropped))


def _broken(groups: Sequence[tuple[Group, Counter[Need]]], missing: Counter[Need]) -> list[int]:
    """The groups that lack a bundle, if the largest and then the newest go without."""
    broken = []
    for index in sorted(range(len(groups)), key=lambda i: (-groups[i][1].total(), -i)):
        if missing & groups[index][1]:
            broken.append(index)
            missing = missing - groups[index][1]
    return broken


class Market:
    """Puts Ray's nodes, node types and requests in the solver's terms."""

    def __init__(self, view: View) -> None:
        shapes = {*view.shapes, *(bundle for group in view.groups for bundle in group.bundles)}
        self._selectors = {selector for shape in shapes for selector in shape.selectors}
        self._resources = {name for shape in shapes for name, _ in shape.resources} - {GPU}
        self._spread = {g.label for g in view.groups if g.strategy is Strategy.SEPARATE_NODES}
        self._matching: dict[Selector, set[str]] = defaultdict(set)
        self._kind_of: dict[str, str] = {}
        self._busy = Counter(m.kind for m in view.machines if m.phase is Phase.BUSY)
        self.offers: list[Offer] = []
        self.machines: dict[str, list[Machine]] = {}  # by the name of their offer

        prices = _prices(view)
        counts = Counter(machine.kind for machine in view.machines)
        for kind in view.kinds:
            limit = kind.max_nodes - counts[kind.name]
            self._offer(unused_machine(kind), prices[kind.name], limit, is_new=True)
        alike: dict[object, list[Machine]] = defaultdict(list)
        for m in view.machines:
            room = tuple(self._room(m).items())
            fitting = frozenset(s for s in self._selectors if matches(s, m.labels))
            alike[m.kind, m.phase, tuple(sorted(m.cards)), room, fitting].append(m)
        # Far less than any purchase, but enough that a node which can go is not kept for nothing.
        token = min(prices.values(), default=1) / 1000
        for machines in alike.values():
            price = 0 if machines[0].phase is Phase.BUSY else token
            self.machines[self._offer(machines[0], price, len(machines), is_new=False)] = machines

    def need(self, shapes: Iterable[Shape], spread: str = "") -> Need:
        """Of shapes that must share one node."""
        pieces: list[int] = []
        resources: dict[str, float] = defaultdict(float, {spread: 1} if spread else {})
        only_on: frozenset[str] | None = None
        for shape in shapes:
            for name, amount in shape.resources:
                if name == GPU:
                    pieces += pieces_of(amount)
                else:
                    resources[name] += amount
            if shape.selectors:
                allowed = self._allowed(shape.selectors)
                only_on = allowed if only_on is None else only_on & allowed
        return Need(
            pieces=tuple(sorted(pieces)),
            resources=tuple(sorted(resources.items())),
            only_on=only_on,
        )

    def needs_of(self, group: Group) -> Counter[Need]:
        if group.strategy is Strategy.ONE_NODE:
            return Counter([self.need(group.bundles)])
        return Counter(self.need([bundle], group.label) for bundle in group.bundles)

    def has_room(self, need: Need) -> bool:
        return any(offer.limit > 0 and Space(offer).take(need, 1) for offer in self.offers)

    def tally(self, purchase: Purchase) -> tuple[Counter[str], Counter[str]]:
        """The nodes to launch and to keep, by type."""
        launch, keep = Counter[str](), self._busy.copy()
        for name, count in purchase.nodes.items():
            if name not in self.machines:
                launch[self._kind_of[name]] += count
            elif self.machines[name][0].phase is not Phase.BUSY:
                keep[self._kind_of[name]] += count
        return launch, keep

    def _allowed(self, selectors: Sequence[Selector]) -> frozenset[str]:
        return frozenset(next(filter(None, (self._matching[s] for s in selectors)), ()))

    def _room(self, machine: Machine) -> dict[str, float]:
        room = {
            name: machine.available.get(name, float(name.startswith(_ONE_ON_EACH_NODE)))
            for name in self._resources
        }
        return room | {label: float(label not in machine.labels) for label in self._spread}

    def _offer(self, machine: Machine, price: float, limit: int, *, is_new: bool) -> str:
        name = str(len(self.offers))
        self.offers.append(
            Offer(
                name=name,
                price=price,
                limit=limit,
                cards=machine.cards,
                resources=self._room(machine),
                is_new=is_new,
            )
        )
        self._kind_of[name] = machine.kind
        for selector in self._selectors:
            if limit > 0 and matches(selector, machine.labels):
                self._matching[selector].add(name)
        return name


def _prices(view: View) -> Mapping[str, float]:
    prices = {}
    for kind in view.kinds:
        guess = sum(each * kind.resources.get(name, 0) for name, each in _GUESSED_PRICES.items())
        price = guess if kind.price_per_hour is None else kind.price_per_hour
        # Of nodes that cost nothing, as few as possible are still best.
        prices[kind.name] = max(price, 0.001)
    last_resort = 10 * max(prices.values(), default=0)
    for kind in view.kinds:
        if kind.failed_at is not None:
            prices[kind.name] += last_resort * max(
                0, 1 - (view.at - kind.failed_at) / RETRY_AFTER_S
            )
    return prices
