"""Object references that resolve when the driver says so.

Ray neither schedules nor counts as demand a call whose arguments are unresolved, which makes
such a reference a gate. Only a task can produce one, so each driver has one small actor for it.
"""

import asyncio
from collections.abc import Collection
from typing import Any

import ray

from gputrim.ray_integration.private import gate
from gputrim.ray_integration.private.calls import soft_affinity

# Each call that the actor has begun costs it a stack. So gate N is not even sent to it until
# gate N - WINDOW has opened.
WINDOW = 512


class Latch:
    def __init__(self) -> None:
        gate.allow_gate_argument()
        opened = gate.gate_value()

        class GputrimGate:  # local, so that Ray pickles it by value
            def __init__(self) -> None:
                self.below, self.also = 0, set[int]()
                self.shut: dict[int, asyncio.Event] = {}

            async def wait(self, number: int, _earlier: object) -> object:
                if number >= self.below and number not in self.also:
                    await self.shut.setdefault(number, asyncio.Event()).wait()
                return opened()

            async def open(self, below: int, also: list[int]) -> None:
                self.below = max(self.below, below)
                self.also = {n for n in (*self.also, *also) if n >= self.below}
                for number in [n for n in self.shut if n < self.below or n in self.also]:
                    self.shut.pop(number).set()

        self._actor: Any = ray.remote(
            num_cpus=0,
            max_concurrency=2 * WINDOW,
            lifetime="non_detached",
            max_restarts=-1,
            max_task_retries=-1,
            enable_task_events=False,
            scheduling_strategy=soft_affinity(ray.get_runtime_context().get_node_id()),
        )(GputrimGate).remote()
        self._newest: list[Any] = [None] * WINDOW

    def gate(self, number: int) -> Any:
        """Numbers count up from 0."""
        place = number % WINDOW
        self._newest[place] = self._actor.wait.remote(number, self._newest[place])
        return self._newest[place]

    def open(self, below: int, also: Collection[int]) -> None:
        """Says all that is open, so that repeating it mends a restarted actor."""
        self._actor.open.remote(below, list(also))
