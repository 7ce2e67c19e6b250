"""The caller's side of a trimmed task: it hands the call to this process's supervisor."""

import threading
import weakref
from dataclasses import replace
from typing import Any

import ray

from gputrim.ray_integration import private
from gputrim.ray_integration.attempt import split_arguments
from gputrim.ray_integration.gate import Send
from gputrim.ray_integration.link import Known, link
from gputrim.ray_integration.options import Options
from gputrim.ray_integration.supervisor import Task, start_supervisor

# A worker that owns an actor can neither exit nor let its node stop, so it soon lets go.
_WORKER_KEEPS_SUPERVISOR_S = 5
_SETTLE_TIMEOUT_S = 2
_LONGEST_INLINE_FUNCTION = 16_384


class Supervision:
    def __init__(self) -> None:
        self._supervisor: Any = None
        self._supervisor_ids: set[str] = set()
        self._starting = threading.Lock()
        self._pickled = weakref.WeakKeyDictionary[Any, Any]()  # bytes, or a reference to them
        self._last: tuple[Known | None, Options, bytes] = None, {}, b""

    def prepare(self, known: Known, target: Any, args: Any, kwargs: Any, options: Options) -> Send:
        returns = options.get("num_returns") or 1
        last_known, last_options, task = self._last
        if last_known is not known or last_options is not options:
            request = replace(known.request, arguments=known.arguments)
            task = ray.cloudpickle.dumps(Task(request, options, returns))
            self._last = known, options, task
        arguments, references = split_arguments(args, kwargs)
        # One list of mostly bytes is what Ray serializes fastest.
        packed = [task, self._function(target), references, *arguments]
        run = (self._supervisor or self._start()).run
        if returns != 1:
            run = run.options(num_returns=returns)
        return lambda extra: run.remote(packed, **extra)

    def kill(self, reference: Any) -> bool:
        """Forces a trimmed task to stop. False if the reference is not of one."""
        if private.actor_id_of_call(reference) not in self._supervisor_ids:
            return False
        if supervisor := self._supervisor:
            supervisor.kill.remote(private.id_of(reference))
        return True

    def settle(self) -> None:
        """The supervisor dies with its driver, so it gets a moment to report its last tasks."""
        if settled := self._let_go():
            ray.wait([settled], timeout=_SETTLE_TIMEOUT_S)

    def _function(self, target: Any) -> Any:
        if (pickled := self._pickled.get(target)) is None:
            pickled = private.pickled_function(target)
            if len(pickled) > _LONGEST_INLINE_FUNCTION:
                pickled = ray.put(pickled)
            self._pickled[target] = pickled
        return pickled

    def _start(self) -> Any:
        with self._starting:
            if (supervisor := self._supervisor) is None:
                supervisor = self._supervisor = start_supervisor(link().config)
                self._supervisor_ids.add(private.id_of(supervisor))
                if not private.is_driver():
                    threading.Timer(_WORKER_KEEPS_SUPERVISOR_S, self._let_go).start()
        return supervisor

    def _let_go(self) -> Any:
        """Ray ends the supervisor once its calls, this last one included, have returned."""
        supervisor, self._supervisor = self._supervisor, None
        return supervisor and supervisor.settle.remote()
