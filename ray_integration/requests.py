"""What gputrim may do with each kind of Ray work, put as a request to the service."""

import inspect
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from gputrim.common.identity import identify
from gputrim.common.records.jobs import Kind
from gputrim.ray_integration import options as given
from gputrim.ray_integration.identity import Program, describe, digest, program_of
from gputrim.ray_integration.messages import Request
from gputrim.ray_integration.options import Options
from gputrim.ray_integration.owner import ACCOUNT_KEY, USER_KEY, Owner, owner_of, parse_choice
from gputrim.ray_integration.private import calls, gcs, serve, tune


def for_task(function: Any, options: Options, owner: Owner) -> Request:
    """Its arguments are left to be filled in for each call."""
    code, program = calls.code_of(function), program_of(function)
    yields = inspect.isgeneratorfunction(code) or inspect.isasyncgenfunction(code)
    return _request(
        (program.name, program.digest, None),
        Kind.TASK,
        options,
        owner,
        obstacle=given.against_supervising(options, calls.max_calls_of(function), yields),
        unless_asked=None if given.is_retryable(options) else "it has max_retries=0",
    )


def for_actor(
    actor: Any, args: Sequence[Any], kwargs: Mapping[str, Any], options: Options, owner: Owner
) -> Request:
    name = calls.code_of(actor).__name__
    if name.startswith(serve.REPLICA_CLASS_PREFIX):
        # Serve passes the deployment and its arguments pickled, in bytes that vary by run.
        sizes = [len(value) for value in args if isinstance(value, bytes)]
        return _request((name, "", sizes), Kind.SERVICE, options, owner)
    if (options.get("name") or "").startswith(gcs.JOB_ACTOR_PREFIX):
        return _for_job(args[1], args[2], options)
    program = program_of(actor)
    identity = (name, program.digest, program.describe(args, kwargs))
    lost = "an actor cannot be rerun without losing its state"
    return _request(identity, Kind.ACTOR, options, owner, unless_asked=lost)


def for_trial(trial: Any, owner: Owner) -> Request:
    group = trial.placement_group_factory
    first, *others = group.bundles
    has_workers = others or group.head_bundle_is_empty
    request = _request(
        (trial.trainable_name, Program(tune.trainable_of(trial)).digest, describe(trial.config)),
        Kind.ACTOR,
        {"num_gpus": first.get("GPU", 0), "num_cpus": first.get("CPU", 0)},
        owner,
        obstacle="the trial starts workers of its own" if has_workers else None,
        unless_asked=None if trial.max_failures else "Tune may not rerun it (max_failures=0)",
    )
    return replace(request, constrained=True, reruns=True)


def _for_job(entrypoint: str, metadata: Mapping[str, str], options: Options) -> Request:
    variables = given.variables_of(options)
    named = {key: variables.get(key.upper(), "") for key in (USER_KEY, ACCOUNT_KEY)}
    command = identify(b"", "", argv=shlex.split(entrypoint))
    return _request(
        ("job", command.family, command.key),
        Kind.BATCH,
        options,
        owner_of({**named, **metadata}),
        unless_asked="Ray does not rerun a job",
    )


def _request(
    identity: tuple[str, str, object],
    kind: Kind,
    options: Options,
    owner: Owner,
    *,
    obstacle: str | None = None,
    unless_asked: str | None = None,
) -> Request:
    """`identity` is its name, its code's digest and the description of its arguments."""
    choice = parse_choice(given.choice_in(options) or owner.choice)
    if given.in_placement_group(options):
        obstacle = "its placement group holds the GPU either way"
    elif unless_asked and not obstacle and not choice.opted_in:
        obstacle = f"{unless_asked}; set GPUTRIM=on to allow it"
    name, code, arguments = identity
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
        cannot_change=obstacle,
        constrained=given.is_constrained(options),
        reruns=kind is Kind.TASK,
    )
