"""The caller's side of a trimmed task: it hands the call to this process's supervisor."""

import threading
import weakref
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any

import ray

from gputrim.common.errors import GputrimError
from gputrim.ray_integration.gate import Send
from gputrim.ray_integration.link import Known, link
from gputrim.ray_integration.options import Options
from gputrim.ray_integration.parcel import split_arguments
from gputrim.ray_integration.private import calls, process
from gputrim.ray_integration.supervisor import Task, start_supervisor

# A worker that owns an actor can neither exit nor let its node stop, so it soon lets go.
_WORKER_KEEPS_SUPERVISOR_S = 5
_SETTLE_TIMEOUT_S = 2
_START_TIMEOUT_S = 60
_LONGEST_INLINE_FUNCTION = 16_384


class Supervision:
    def __init__(self) -> None:
        self._supervisor: Any = None
        self._supervisor_ids: set[str] = set()
        self._starting = threading.Lock()
        self._first: Any = None  # until it has shown that it can run here
        self._proof: Future[None] | None = None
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
        if calls.actor_id_of_call(reference) not in self._supervisor_ids:
            return False
        if supervisor := self._supervisor:
            supervisor.kill.remote(calls.id_of(reference))
        return True

    def settle(self) -> None:
        """The supervisor dies with its driver, so it gets a moment to report its last tasks."""
        if settled := self._let_go():
            ray.wait([settled], timeout=_SETTLE_TIMEOUT_S)

    def _function(self, target: Any) -> Any:
        if (pickled := self._pickled.get(target)) is None:
            pickled = calls.pickled_function(target)
            if len(pickled) > _LONGEST_INLINE_FUNCTION:
                pickled = ray.put(pickled)
            self._pickled[target] = pickled
        return pickled

    def _start(self) -> Any:
        with self._starting:
            if (supervisor := self._supervisor) is None:
                supervisor = self._supervisor = self._proven()
                self._supervisor_ids.add(calls.id_of(supervisor))
                if not process.is_driver():
                    threading.Timer(_WORKER_KEEPS_SUPERVISOR_S, self._let_go).start()
        return supervisor

    def _proven(self) -> Any:
        """Workers may run another Python than the caller, and a call to a dead actor is lost."""
        supervisor, self._first = self._first, None
        if self._proof is None:
            supervisor = start_supervisor(link().config)
            self._proof = supervisor.ready.remote().future()
            wait([self._proof], _START_TIMEOUT_S)
        if not self._proof.done():
            self._first = supervisor
            raise GputrimError("the actor that reruns trimmed tasks has not started yet")
        if error := self._proof.exception():
            cause = str(error).strip().splitlines()[-1]
            raise GputrimError(f"the actor that reruns trimmed tasks cannot start: {cause}")
        return supervisor or start_supervisor(link().config)

    def _let_go(self) -> Any:
        """Ray ends the supervisor once its calls, this last one included, have returned."""
        supervisor, self._supervisor = self._supervisor, None
        return supervisor and supervisor.settle.remote()
