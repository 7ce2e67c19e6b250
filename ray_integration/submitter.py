"""Takes one process's calls to `.remote()` that ask for a GPU."""

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import ray

from gputrim.common.predict.recent import Recent
from gputrim.ray_integration import gate, private, requests
from gputrim.ray_integration.attempt import split_arguments
from gputrim.ray_integration.gate import Send
from gputrim.ray_integration.identity import digest, program_of
from gputrim.ray_integration.link import Known, link
from gputrim.ray_integration.messages import Request, Submitted
from gputrim.ray_integration.notices import stepping_aside
from gputrim.ray_integration.options import Options, granted_options
from gputrim.ray_integration.owner import current_owner
from gputrim.ray_integration.supervisor import Task, start_supervisor
from gputrim.ray_integration.trials import Trials

_WORKLOADS_PER_FUNCTION = 10_000
# A worker that owns an actor can neither exit nor let its node stop, so it soon lets go.
_WORKER_KEEPS_SUPERVISOR_S = 5

_Prepared = tuple[Send, Options]  # with the options that it is expected to hold


class Call(NamedTuple):
    stock: Callable[..., Any]
    target: Any  # a remote function or an actor class
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    options: Options

    def make(self, extra: Mapping[str, Any]) -> Any:
        kwargs = {**self.kwargs, **extra} if extra else self.kwargs
        return self.stock(self.target, self.args, kwargs, **self.options)


class _Function:
    """A remote function, as it was last called. Calls mostly repeat, and then cost a lookup."""

    def __init__(self, target: Any) -> None:
        self.program = program_of(target)
        self.options: Options = {}
        self.request: Request
        self.last: Known | None = None
        self.pickled: Any = None  # a reference
        self._known: dict[Request, Recent[Known]] = {}
        self._known_now: Recent[Known]

    def use(self, options: Options, request: Request) -> None:
        self._known_now = self._known.setdefault(request, Recent(_WORKLOADS_PER_FUNCTION))
        self.options, self.request = options, request

    def known(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Known:
        arguments = self.program.describe(args, kwargs)
        if (known := self._known_now.get(arguments)) is None:
            known = Known(replace(self.request, arguments=digest(arguments)), like=self.last)
            self._known_now.put(arguments, known)
        self.last = known
        return known


class Submitter:
    def __init__(self) -> None:
        self._link = link()
        self._owner = current_owner()
        self.trials = Trials(self._owner)
        self._functions: weakref.WeakKeyDictionary[Any, _Function] = weakref.WeakKeyDictionary()
        self._supervisor: Any = None
        self._supervisor_ids: set[str] = set()
        self._lock = threading.Lock()

    def submit(self, *parts: Any) -> Any:
        """Takes the parts of a Call. An error from Ray itself belongs to the caller."""
        call = Call(*parts)
        try:
            is_actor = isinstance(call.target, ray.actor.ActorClass)
            send, options = self._actor(call) if is_actor else self._task(call)
        except Exception as error:
            stepping_aside(error)
            send, options = call.make, call.options
        return gate.submit(send, call.args, call.kwargs, options)

    def kill(self, reference: Any) -> bool:
        """Forces a supervised task to stop. False if the reference is not of one."""
        if private.actor_id_of_call(reference) not in self._supervisor_ids:
            return False
        if supervisor := self._supervisor:
            supervisor.kill.remote(private.id_of(reference))
        return True

    def _task(self, call: Call) -> _Prepared:
        with self._lock:
            if (function := self._functions.get(call.target)) is None:
                function = self._functions[call.target] = _Function(call.target)
            if function.options != call.options:
                function.use(
                    call.options, requests.for_task(call.target, call.options, self._owner)
                )
            known = function.known(call.args, call.kwargs)
        if not self._link.may_trim(known):
            return self._left_alone(call, known)

        function.pickled = function.pickled or ray.put(private.pickled_function(call.target))
        returns = call.options.get("num_returns") or 1
        task = Task(known.request, function.pickled, call.options, returns)
        arguments, references = split_arguments(call.args, call.kwargs)
        run = self._own_supervisor().run
        if returns != 1:
            run = run.options(num_returns=returns)
        expected = {**call.options, "num_gpus": known.trimmed_gpus or call.options["num_gpus"]}
        return lambda extra: run.remote(task, arguments, references, **extra), expected

    def _actor(self, call: Call) -> _Prepared:
        if (trial_id := private.trial_id_of(call.kwargs)) in self.trials:
            return _telling(call, lambda actor_id: self.trials.started(trial_id, actor_id))
        request = requests.for_actor(call.target, call.args, call.kwargs, call.options, self._owner)
        if not request.may_change:
            known = Known(request)
            self._link.may_trim(known)  # for the advice that it prints
            return self._left_alone(call, known)
        [grant] = self._link.grants([request])
        report = Submitted(request=request, ticket=grant.ticket)
        granted = call._replace(options=granted_options(call.options, grant))
        return _telling(
            granted, lambda actor_id: self._link.report(replace(report, ids=(actor_id,)))
        )

    def _left_alone(self, call: Call, known: Known) -> _Prepared:
        return _telling(call, lambda work_id: self._link.left_alone(known, work_id))

    def _own_supervisor(self) -> Any:
        with self._lock:
            if (supervisor := self._supervisor) is None:
                supervisor = self._supervisor = start_supervisor()
                self._supervisor_ids.add(private.id_of(supervisor))
                if not private.is_driver():
                    # Ray ends it once its calls have returned.
                    let_go = (self, "_supervisor", None)
                    threading.Timer(_WORKER_KEEPS_SUPERVISOR_S, setattr, let_go).start()
        return supervisor


def _telling(call: Call, tell_id: Callable[[str], None]) -> _Prepared:
    def send(extra: Mapping[str, Any]) -> Any:
        submitted = call.make(extra)
        if submitted is not None:  # as with num_returns=0
            tell_id(private.id_of(submitted))
        return submitted

    return send, call.options
