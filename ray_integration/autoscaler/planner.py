"""Decides when to act on a choice of nodes. Ray's reports lag, and nodes take minutes to join."""

import logging
from collections import Counter
from dataclasses import dataclass, replace

from gputrim.ray_integration.autoscaler.choice import Choice, choose
from gputrim.ray_integration.autoscaler.stranded import Plug, gpu_sizes, plugs_for
from gputrim.ray_integration.autoscaler.view import Group, Phase, Shape, View

logger = logging.getLogger("ray.gputrim")

# Work that has just started is still reported as waiting for a second or two. Acting on such a
# report would count it twice, so the cluster must look the same for this long.
_SETTLE_S = 2
_PATIENCE_S = 10  # on a cluster that never settles
_PLUG_LIFE_S = 30  # then the node is looked at afresh, as its work may have ended


@dataclass(frozen=True, slots=True)
class _Order:
    """The last purchase."""

    waiting: Counter[Shape | Group]
    nodes: Counter[str]


class _Suspicion:
    """Something that the reports show, and that may be only their lag."""

    def __init__(self) -> None:
        self._seen_at: list[float] = []

    def confirms(self, shows: bool, now: float, cluster_changed_at: float) -> bool:
        seen_at = [*self._seen_at, now] if shows else []
        settled = len(seen_at) >= 2 and now - cluster_changed_at >= _SETTLE_S
        lasting = len(seen_at) >= 3 and now - seen_at[0] >= _PATIENCE_S
        self._seen_at = [] if settled or lasting else seen_at
        return settled or lasting


class Planner:
    def __init__(self) -> None:
        self._seen: View | None = None
        self._changed_at = 0.0
        self._choice: Choice | None = None
        self._order = _Order(Counter(), Counter())
        self._shortage, self._misleading = _Suspicion(), _Suspicion()
        self._plugs: dict[Plug, float] = {}  # each with the time that it was put in
        self._sizes: set[int] = set()

    def step(self, view: View) -> tuple[Choice, list[Plug]]:
        """What to launch and keep now, and the plugs to hold."""
        timeless = replace(view, at=0)
        if self._choice is None or timeless != self._seen:
            self._choice = choose(view)
            self._seen, self._changed_at = timeless, view.at
        return self._paced(view, self._choice), self._paced_plugs(view)

    def _paced(self, view: View, choice: Choice) -> Choice:
        waiting = Counter[Shape | Group](view.groups)
        waiting.update(view.shapes + view.floor)
        nodes = Counter(machine.kind for machine in view.machines)
        # Ray fills the first nodes in its own way. What that leaves over shows once all are in.
        on_order = (
            any(machine.phase is Phase.JOINING for machine in view.machines)
            and waiting <= self._order.waiting
            and nodes >= self._order.nodes
        )
        if self._shortage.confirms(bool(choice.launch) and not on_order, view.at, self._changed_at):
            self._order = _Order(waiting, nodes + choice.launch)
            return choice
        return replace(choice, launch=Counter())

    def _paced_plugs(self, view: View) -> list[Plug]:
        sizes, sizes_before = gpu_sizes(view), self._sizes
        self._sizes = sizes
        arrived = min(sizes - sizes_before, default=None)
        self._plugs = {
            plug: since
            for plug, since in self._plugs.items()
            if plug.against in sizes
            and view.at - since < _PLUG_LIFE_S
            and (arrived is None or arrived > plug.against)  # smaller work can use the leftovers
        }
        plugged = {plug.node_id for plug in self._plugs}
        wanted = [plug for plug in plugs_for(view) if plug.node_id not in plugged]
        if self._misleading.confirms(bool(wanted), view.at, self._changed_at):
            self._plugs |= dict.fromkeys(wanted, view.at)
            nodes_named = ", ".join(plug.node_id for plug in wanted)
            logger.info("gputrim reserves the GPU leftovers that work waits on: %s", nodes_named)
        return list(self._plugs)
