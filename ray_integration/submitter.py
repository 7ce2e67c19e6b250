"""Takes one process's calls to `.remote()` that ask for a GPU.

Ray submits a task in about 50 microseconds, so a repeated call may cost only a few lookups.
"""

import weakref
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import ray

from gputrim.ray_integration import gate, requests
from gputrim.ray_integration.gate import Send
from gputrim.ray_integration.identity import digest, program_of
from gputrim.ray_integration.link import Known, link
from gputrim.ray_integration.messages import Request
from gputrim.ray_integration.notices import stepping_aside
from gputrim.ray_integration.options import Options, granted_options, in_placement_group
from gputrim.ray_integration.owner import current_owner
from gputrim.ray_integration.private import calls, process, tune
from gputrim.ray_integration.supervision import Supervision
from gputrim.ray_integration.trials import Trials

_WORKLOADS_PER_FUNCTION = 100_000

Call = tuple[Any, Any, Any, Any, Options]  # Ray's own method, its target, args, kwargs and options


class _Function:
    """A remote function with one request, and the sets of arguments that it was called with."""

    def __init__(self, target: Any, request: Request) -> None:
        self.program = program_of(target)
        self.known: dict[Hashable, Known] = {}
        self._last = Known(request, "")

    def add(self, arguments: Hashable) -> Known:
        """Until the service has spoken, its advice about the last new call stands in."""
        if len(self.known) >= _WORKLOADS_PER_FUNCTION:
            self.known.clear()
        known = Known(self._last.request, digest(arguments), self._last.trimmed_gpus)
        self._last = self.known[arguments] = known
        return known


def _can_supervise(function: _Function, call: Call) -> bool:
    """Ray refuses a wrong call at once. A worker's group changes with each task that it runs."""
    _, _, args, kwargs, options = call
    return function.program.accepts(args, kwargs) and not in_placement_group(options)


class Submitter:
    def __init__(self, session: object) -> None:
        self._link = link()
        self._owner = current_owner()
        self.trials = Trials(self._owner)
        self.supervision = Supervision()
        self._functions = weakref.WeakKeyDictionary[Any, dict[Request, _Function]]()
        self._latest: dict[int, tuple[_Function, Options]] = {}  # by id, while the target lives
        self._line = gate.open_line(session)

    def submit(self, call: Call) -> Any:
        """Returns at once, as `.remote()` does, even if the work has to wait for its turn.

        Only the preparing is guarded: an error from Ray itself belongs to the caller.
        """
        _, target, args, kwargs, options = call
        send: Send | None = None
        known = None
        try:
            latest = self._latest.get(id(target))
            if latest is None or latest[1] != options:
                if calls.is_unusual(target):
                    options = {}  # so that it is not gated either
                elif isinstance(target, ray.actor.ActorClass):
                    send, options = self._actor(call)
                else:
                    latest = self._latest[id(target)] = self._function(target, options), options
            if latest:
                function = latest[0]
                arguments = function.program.describe(args, kwargs)
                known = function.known.get(arguments) or function.add(arguments)
                if (gpus := self._link.trimmed_gpus(known)) and _can_supervise(function, call):
                    send = self.supervision.prepare(known, target, args, kwargs, latest[1])
                    options = {**options, "num_gpus": gpus}
        except Exception as error:
            stepping_aside(error)
        if (line := self._line) and line.is_gated and gate.may_wait(options):
            send = send or partial(self._send, call, known)
            return line.submit(send, [*args, *kwargs.values()], options["num_gpus"])
        return send({}) if send else self._send(call, known, {})

    def _function(self, target: Any, options: Options) -> _Function:
        request = requests.for_task(target, options, self._owner)
        if target not in self._functions:
            weakref.finalize(target, self._latest.pop, id(target), None)
        functions = self._functions.setdefault(target, {})
        return functions.get(request) or functions.setdefault(request, _Function(target, request))

    def _actor(self, call: Call) -> tuple[Send, Options]:
        stock, target, args, kwargs, options = call
        if not options.get("lifetime") and process.detaches_actors():
            options = {**options, "lifetime": "detached"}  # as Ray will have it, for the gate
        if (trial_id := tune.trial_id_of(kwargs)) in self.trials:
            started: Callable[[str], None] = partial(self.trials.started, trial_id)
        elif (request := requests.for_actor(target, args, kwargs, options, self._owner)).may_change:
            [grant] = self._link.grants([request])
            options = granted_options(options, grant)
            started = partial(self._link.note_start, request, grant)
        else:
            known = Known(request, request.arguments)
            self._link.trimmed_gpus(known)  # for the advice that it prints
            return partial(self._send, call, known), options

        def send(extra: Mapping[str, Any]) -> Any:
            handle = self._send((stock, target, args, kwargs, options), None, extra)
            started(calls.id_of(handle))
            return handle

        return send, options

    def _send(self, call: Call, known: Known | None, extra: Mapping[str, Any]) -> Any:
        stock, target, args, kwargs, options = call
        sent = stock(target, args, {**kwargs, **extra} if extra else kwargs, **options)
        if known and sent is not None:  # num_returns=0 gives None
            self._link.left_alone.append((known, calls.id_of(sent)))
        return sent
