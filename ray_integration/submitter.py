"""Rightsizes one process's GPU tasks, actors, Serve replicas, jobs and Tune trials."""

import inspect
import shlex
import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import ray

from gputrim.common.identity import identify
from gputrim.common.predict.recent import Recent
from gputrim.common.records.jobs import Kind
from gputrim.ray_integration import options as given
from gputrim.ray_integration import private
from gputrim.ray_integration.attempt import split_arguments
from gputrim.ray_integration.identity import Program, describe, digest
from gputrim.ray_integration.link import Known, link
from gputrim.ray_integration.messages import Request, Submitted
from gputrim.ray_integration.notices import stepping_aside
from gputrim.ray_integration.options import Options
from gputrim.ray_integration.owner import (
    ACCOUNT_KEY,
    USER_KEY,
    Owner,
    current_owner,
    owner_of,
    parse_choice,
)
from gputrim.ray_integration.supervisor import Task, start_supervisor

_WORKLOADS_PER_FUNCTION = 10_000
# A worker that owns an actor can neither exit nor let its node stop, so it soon lets go.
_WORKER_KEEPS_SUPERVISOR_S = 5
_IN_GROUP = "its placement group holds the GPU either way"
_ASK = "set GPUTRIM=on to allow it"

Send = Callable[[Mapping[str, Any]], Any]


@dataclass(slots=True)
class _Function:
    """A remote function with the options that it was last called with."""

    program: Program
    options: Options
    request: Request
    last: Known | None = None
    known: Recent[Known] = field(default_factory=lambda: Recent(_WORKLOADS_PER_FUNCTION))
    task: Task | None = None


@dataclass(frozen=True, slots=True)
class _Trial:
    report: Submitted
    original: Any  # its placement group factory, while it has a smaller one


class Submitter:
    def __init__(self) -> None:
        self._link = link()
        self._owner = current_owner()
        self._functions: weakref.WeakKeyDictionary[Any, _Function] = weakref.WeakKeyDictionary()
        self._supervisor: Any = None
        self._supervisor_ids: set[str] = set()
        self._starting = threading.Lock()
        self._trials: dict[str, _Trial] = {}

    def submit(self, stock: Any, target: Any, args: Any, kwargs: Any, options: Options) -> Any:
        """Only the preparing is guarded: an error from Ray itself belongs to the caller."""

        def unchanged(extra: Mapping[str, Any]) -> Any:
            return stock(target, args, {**kwargs, **extra}, **options)

        prepare = self._actor if isinstance(target, ray.actor.ActorClass) else self._task
        try:
            send = prepare(stock, target, args, kwargs, options)
        except Exception as error:
            stepping_aside(error)
            send = unchanged
        return send({})

    def kill(self, reference: Any) -> bool:
        """Forces a supervised task to stop. False if the reference is not of one."""
        if private.actor_id_of_call(reference) not in self._supervisor_ids:
            return False
        if supervisor := self._supervisor:
            supervisor.kill.remote(private.id_of(reference))
        return True

    def _task(self, stock: Any, target: Any, args: Any, kwargs: Any, options: Options) -> Send:
        function = self._functions.get(target)
        if function is None or function.options != options:
            function = self._functions[target] = self._function(target, options, function)
        arguments = function.program.describe(args, kwargs)
        if (known := function.known.get(arguments)) is None:
            request = replace(function.request, arguments=digest(arguments))
            # Until the service has spoken, it is taken to be like the last one.
            known = Known(request, bool(function.last and function.last.may_trim))
            function.known.put(arguments, known)
        function.last = known
        if self._link.may_trim(known):
            return self._supervised(function, known.request, target, args, kwargs)

        def send(extra: Mapping[str, Any]) -> Any:
            submitted = stock(target, args, {**kwargs, **extra}, **options)
            if submitted is not None:
                self._link.left_alone(known, private.id_of(submitted))
            return submitted

        return send

    def _function(self, target: Any, options: Options, earlier: _Function | None) -> _Function:
        code = private.code_of(target)
        program = earlier.program if earlier else Program(code)
        request = self._request(program.name, program.digest, None, Kind.TASK, options, self._owner)
        yields = inspect.isgeneratorfunction(code) or inspect.isasyncgenfunction(code)
        obstacle = given.against_supervising(options, private.max_calls_of(target), yields)
        if not obstacle and not given.is_retryable(options) and not self._opted_in(options):
            obstacle = f"it has max_retries=0; {_ASK}"
        request = replace(request, cannot_change=request.cannot_change or obstacle)
        function = _Function(program, options, request)
        if earlier:
            function.last, function.task = earlier.last, earlier.task
            if earlier.request == request:  # only a name or the like differs
                function.known = earlier.known
        return function

    def _supervised(
        self, function: _Function, request: Request, target: Any, args: Any, kwargs: Any
    ) -> Send:
        options, task = function.options, function.task
        if task is None or task.request is not request or task.options is not options:
            code = task.function if task else ray.put(private.code_of(target))
            task = function.task = Task(request, code, options, options.get("num_returns") or 1)
        arguments, references = split_arguments(args, kwargs)
        run = self._own_supervisor().run
        if task.returns != 1:
            run = run.options(num_returns=task.returns)
        return lambda extra: run.remote(task, arguments, references, **extra)

    def _own_supervisor(self) -> Any:
        with self._starting:
            if (supervisor := self._supervisor) is None:
                supervisor = self._supervisor = start_supervisor()
                self._supervisor_ids.add(private.id_of(supervisor))
                if not private.is_driver():
                    # Ray ends it once its calls have returned.
                    let_go = (self, "_supervisor", None)
                    threading.Timer(_WORKER_KEEPS_SUPERVISOR_S, setattr, let_go).start()
        return supervisor

    def _actor(self, stock: Any, target: Any, args: Any, kwargs: Any, options: Options) -> Send:
        if trial := self._trials.get(private.trial_id_of(kwargs) or ""):
            report, granted = trial.report, options  # Tune sizes it to its placement group
        else:
            request = self._actor_request(target, args, kwargs, options)
            [grant] = self._link.grants([request])
            report = Submitted(request=request, ticket=grant.ticket)
            granted = given.granted_options(options, grant)

        def send(extra: Mapping[str, Any]) -> Any:
            handle = stock(target, args, {**kwargs, **extra}, **granted)
            sent = replace(report, ids=(private.id_of(handle),))
            self._link.report(sent)
            if trial:
                self._trials[private.trial_id_of(kwargs) or ""] = replace(trial, report=sent)
            return handle

        return send

    def _actor_request(self, target: Any, args: Any, kwargs: Any, options: Options) -> Request:
        code = private.code_of(target)
        if code.__name__.startswith(private.REPLICA_CLASS_PREFIX):
            # Serve passes the deployment and its arguments pickled, in bytes that vary by run.
            sizes = [len(value) for value in args if isinstance(value, bytes)]
            return self._request(code.__name__, "", sizes, Kind.SERVICE, options, self._owner)
        if (options.get("name") or "").startswith(private.JOB_ACTOR_PREFIX):
            _, entrypoint, metadata, *_ = args
            variables = given.variables_of(options)
            named = {key: variables.get(key.upper(), "") for key in (USER_KEY, ACCOUNT_KEY)}
            owner = owner_of(named | metadata)
            command = identify(b"", "", argv=shlex.split(entrypoint))
            request = self._request("job", command.family, command.key, Kind.BATCH, options, owner)
            obstacle = f"Ray does not rerun a job; {_ASK}"
        else:
            program, owner = Program(code), self._owner
            arguments = program.describe(args, kwargs)
            request = self._request(
                program.name, program.digest, arguments, Kind.ACTOR, options, owner
            )
            obstacle = f"an actor cannot be rerun without losing its state; {_ASK}"
        if request.cannot_change or self._opted_in(options, owner):
            return request
        return replace(request, cannot_change=obstacle)

    def size_trial(self, trial: Any) -> None:
        """Shrinks the trial's placement group. Its actor takes whatever the group holds."""
        try:
            self._size_trial(trial)
        except Exception as error:
            stepping_aside(error)

    def restore_trial(self, trial: Any) -> bool:
        """Gives a failed trial its original request back. True if it had been trimmed."""
        if not (entry := self._trials.get(trial.trial_id)):
            return False
        self._link.report(replace(entry.report, failed=True))
        if entry.original is None:
            return False
        trial.placement_group_factory = entry.original
        self._trials[trial.trial_id] = _Trial(replace(entry.report, is_rerun=True), None)
        return True

    def _size_trial(self, trial: Any) -> None:
        factory = trial.placement_group_factory
        first, *others = factory.bundles
        options = {"num_gpus": first.get("GPU", 0), "num_cpus": first.get("CPU", 0)}
        code = Program(private.trainable_of(trial)).digest
        request = self._request(
            trial.trainable_name, code, describe(trial.config), Kind.ACTOR, options, self._owner
        )
        obstacle = None
        if others or factory.head_bundle_is_empty:
            obstacle = "the trial starts workers of its own"
        elif not trial.max_failures and not self._opted_in(options):
            obstacle = f"Tune may not rerun it (max_failures=0); {_ASK}"
        request = replace(request, cannot_change=obstacle, constrained=True)
        [grant] = self._link.grants([request])
        report = Submitted(request=request, ticket=grant.ticket)
        self._trials[trial.trial_id] = _Trial(report, None if grant.gpus is None else factory)
        if grant.gpus is not None:
            bundles = [first | {"GPU": grant.gpus}]
            trial.placement_group_factory = type(factory)(bundles, factory.strategy)

    def _opted_in(self, options: Options, owner: Owner | None = None) -> bool:
        return parse_choice(given.choice_in(options) or (owner or self._owner).choice).opted_in

    def _request(
        self, name: str, code: str, arguments: object, kind: Kind, options: Options, owner: Owner
    ) -> Request:
        choice = parse_choice(given.choice_in(options) or owner.choice)
        return Request(
            name=name,
            code=code,
            arguments=digest(arguments),
            kind=kind,
            user=owner.user,
            account=owner.account,
            resources=given.resources_of(options, kind),
            opted_out=choice.opted_out,
            stated_memory_mib=choice.memory_mib,
            cannot_change=_IN_GROUP if given.in_placement_group(options) else None,
            constrained=given.is_constrained(options),
        )
