"""Object references that resolve when the driver says so.

Ray neither schedules nor counts as demand a call whose arguments are unresolved, which makes
such a reference a gate. Only a task can produce one, so each driver has one small actor for it.
"""

import threading
from collections.abc import Collection
from typing import Any

import ray

from gputrim.ray_integration.admission import private
from gputrim.ray_integration.private import soft_affinity

# Each shut gate takes a thread. Later ones queue behind these, in order.
WINDOW = 512


class Latch:
    def __init__(self) -> None:
        private.allow_gate_argument()
        opened = private.gate_value()

        class GputrimGate:  # local, so that Ray pickles it by value
            def __init__(self) -> None:
                self.lock = threading.Lock()
                self.below, self.also = 0, set[int]()
                self.shut: dict[int, threading.Event] = {}

            def wait(self, number: int) -> object:
                event = threading.Event()
                with self.lock:
                    if number < self.below or number in self.also:
                        return opened()
                    event = self.shut.setdefault(number, event)
                event.wait()
                return opened()

            @ray.method(concurrency_group="opening")  # type: ignore[untyped-decorator]
            def open(self, below: int, also: list[int]) -> None:
                with self.lock:
                    self.below = max(self.below, below)
                    self.also = {n for n in (*self.also, *also) if n >= self.below}
                    for number in [n for n in self.shut if n < self.below or n in self.also]:
                        self.shut.pop(number).set()

        self._actor: Any = ray.remote(
            num_cpus=0,
            max_concurrency=WINDOW,
            concurrency_groups={"opening": 1},
            lifetime="non_detached",
            max_restarts=-1,
            max_task_retries=-1,
            enable_task_events=False,
            scheduling_strategy=soft_affinity(ray.get_runtime_context().get_node_id()),
        )(GputrimGate).remote()

    def gate(self, number: int) -> Any:
        return self._actor.wait.remote(number)

    def open(self, below: int, also: Collection[int]) -> None:
        """Says all that is open, so that repeating it mends a restarted actor."""
        self._actor.open.remote(below, list(also))
