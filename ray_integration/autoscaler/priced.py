"""The scheduler that stands in for Ray's inside its autoscaler, and falls back on it."""

import logging
import os
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray

from gputrim.ray_integration.autoscaler.cards import free_cards
from gputrim.ray_integration.autoscaler.planner import Planner
from gputrim.ray_integration.autoscaler.plugs import PlugHolder
from gputrim.ray_integration.autoscaler.settings import KEY, AutoscalerSettings
from gputrim.ray_integration.autoscaler.stranded import Plug
from gputrim.ray_integration.autoscaler.view import GPU, View
from gputrim.ray_integration.private.autoscaler import (
    Limits,
    launch_failures,
    replace_scheduler,
    view_of,
)
from gputrim.ray_integration.private.gcs import Gcs
from gputrim.ray_integration.versions import is_known

logger = logging.getLogger("ray.gputrim")


def install() -> None:
    # gputrim brings gRPC into this process, whose fork handlers would abort about one in fifty
    # of the programs that a provider starts by forking.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    replace_scheduler(PricedScheduler)


class PricedScheduler:
    """Chooses nodes itself. Ray's scheduler still enforces the limits and retires idle nodes."""

    def __init__(self, stock: Any, read_provider: Callable[[], Any], gcs_address: str) -> None:
        self._stock, self._read_provider = stock, read_provider
        self._gcs = Gcs(gcs_address)
        self._limits = Limits(stock)
        self._planner = Planner()
        self._plugs = PlugHolder(gcs_address)
        self._failed_at: dict[str, float] = {}
        self._failures: set[tuple[str, int]] = set()
        self._said: set[str] = set()

    def schedule(self, request: Any) -> Any:
        try:
            settings = AutoscalerSettings.model_validate(self._read_provider()[KEY])
            if is_known(ray.__version__, settings.trusted_ray_version):
                return self._schedule(request, settings)
            self._say_once(
                f"gputrim was not tested with Ray {ray.__version__}, so Ray chooses nodes as "
                f"usual. To overrule this, set provider.{KEY}.trusted_ray_version."
            )
        except Exception:
            self._say_once("gputrim failed, so Ray chooses nodes as usual.", with_error=True)
            self._planner = Planner()
        self._hold([])
        return self._stock.schedule(request)

    def _schedule(self, request: Any, settings: AutoscalerSettings) -> Any:
        self._note_failures(request)
        prices = {name: each.price_per_hour for name, each in settings.node_types.items()}
        view = self._with_cards(view_of(request, prices, self._failed_at))
        nodes = Counter(machine.kind for machine in view.machines)
        for_sale = (kind for kind in view.kinds if kind.max_nodes > nodes[kind.name])
        unpriced = [kind.name for kind in for_sale if kind.price_per_hour is None]
        if unpriced and (view.shapes or view.groups):
            self._say_once(f"gputrim has no price for {', '.join(unpriced)}, and goes by size.")
        choice, plugs = self._planner.step(view)
        self._hold(plugs)
        return self._limits.carry_out(request, view, choice)

    def _hold(self, plugs: list[Plug]) -> None:
        try:
            self._plugs.hold(plugs)
        except OSError:
            self._say_once("gputrim could not reserve stranded fractions.", with_error=True)

    def _say_once(self, message: str, *, with_error: bool = False) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.warning(message, exc_info=with_error)

    def _note_failures(self, request: Any) -> None:
        """Remembered here because Ray forgets instances that have ended."""
        for failure in (failures := set(launch_failures(request))) - self._failures:
            self._failed_at[failure[0]] = time.monotonic()
        self._failures = failures

    def _with_cards(self, view: View) -> View:
        """Asks the nodes that are partly used which cards their workers hold."""
        partly_used = {
            machine.id
            for machine in view.machines
            if machine.total.get(GPU, 0) > max(1, machine.available.get(GPU, 0))
            and machine.available.get(GPU)
        }
        if not partly_used or not (view.shapes or view.groups):
            return view
        workers = self._gcs.workers([node for node in self._gcs.nodes() if node.id in partly_used])
        machines = (
            replace(m, cards=free_cards(m.total, m.available, workers.get(m.id, ())))
            for m in view.machines
        )
        return replace(view, machines=tuple(machines))
