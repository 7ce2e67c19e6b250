"""A call into the kernel can block for good, with no way to interrupt it. The agent outlives it."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class Deadline:
    """Runs calls on one other thread. While one is stuck, later ones fail at once."""

    def __init__(self, name: str, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._last: Future[Any] | None = None
        # A daemon, where an executor's thread would keep the process from ever exiting.
        threading.Thread(target=self._work, name=name, daemon=True).start()

    def call(self, function: Callable[[], T]) -> T:
        if self._last and not self._last.done():
            raise TimeoutError("an earlier call has not returned")
        future: Future[T] = Future()
        self._last = future
        self._calls.put((function, future))
        return future.result(self._timeout_s)

    def _work(self) -> None:
        while True:
            function, future = self._calls.get()
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)
