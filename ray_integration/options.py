"""Between the options of `.remote()` and gputrim's requests and grants."""

import os
from collections.abc import Mapping
from typing import Any

from gputrim.common.records.jobs import Kind, Resources
from gputrim.ray_integration.messages import Grant
from gputrim.ray_integration.owner import CHOICE_KEY, CHOICE_VARIABLE
from gputrim.ray_integration.private import calls, process

Options = Mapping[str, Any]

_OWN_PYTHON = ("conda", "container", "image_uri", "py_executable", "uv")
_ANYWHERE = (None, "DEFAULT", "SPREAD")


def resources_of(options: Options, kind: Kind) -> Resources:
    cpus, memory = options.get("num_cpus"), options.get("memory")
    return Resources(
        gpus=options["num_gpus"],
        gpu_type=options.get("accelerator_type"),
        cpus=(kind is not Kind.BATCH) * 1.0 if cpus is None else cpus,
        host_memory_mib=int(memory) >> 20 if memory else None,
    )


def variables_of(options: Options) -> Mapping[str, str]:
    return (options.get("runtime_env") or {}).get("env_vars") or {}


def choice_in(options: Options) -> str | None:
    return calls.labels_in(options).get(CHOICE_KEY) or variables_of(options).get(CHOICE_VARIABLE)


def is_constrained(options: Options) -> bool:
    return options.get("scheduling_strategy") not in _ANYWHERE or any(
        options.get(name) for name in ("resources", "label_selector", "fallback_strategy")
    )


def in_placement_group(options: Options) -> bool:
    strategy = options.get("scheduling_strategy")
    if strategy is None:
        named = options.get("placement_group", "default")
        return process.group_captures_children() if named == "default" else named is not None
    return getattr(strategy, "placement_group", None) is not None


def against_supervising(options: Options, max_calls: int | None, is_generator: bool) -> str | None:
    """Why a task could not be rerun without its caller noticing."""
    returns = options.get("num_returns")
    if is_generator or isinstance(returns, str):
        return "a rerun would repeat what it had already yielded"
    if returns == 0:
        return "it returns nothing, so a failure would go unnoticed"
    if max_calls not in (None, 1):
        return "it keeps its process, and what that holds on the GPU, between calls"
    environment = {**process.inherited_runtime_env(), **(options.get("runtime_env") or {})}
    if any(environment.get(name) for name in _OWN_PYTHON):
        return "it runs in a Python environment of its own"
    return None


def is_retryable(options: Options) -> bool:
    retries = options.get("max_retries")
    return int(os.environ.get("RAY_TASK_MAX_RETRIES", 3) if retries is None else retries) != 0


def granted_options(options: Options, grant: Grant) -> dict[str, Any]:
    granted = dict(options)
    if grant.gpus is not None:
        granted["num_gpus"] = grant.gpus
    if grant.gpu_type:
        granted["accelerator_type"] = grant.gpu_type
    if grant.node_id and options.get("scheduling_strategy") != "SPREAD":
        granted["scheduling_strategy"] = calls.soft_affinity(grant.node_id)
    return granted
