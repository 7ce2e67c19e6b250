"""Remote functions and actor classes, and what calling them gives."""

from collections.abc import Mapping, Sequence
from typing import Any

import ray

_TASK_ID_BYTES = 24  # an object's id starts with its task's
_LABELS = "_labels"


def is_unusual(target: Any) -> bool:
    """It is not Python, or has a decorator of its own between `.remote()` and Ray."""
    if isinstance(target, ray.actor.ActorClass):
        return bool(target.__ray_metadata__.is_cross_language)
    return bool(target._is_cross_language or target._decorator)


def code_of(target: Any) -> Any:
    """The function or class behind a remote one."""
    if isinstance(target, ray.actor.ActorClass):
        return target.__ray_metadata__.modified_class.__ray_actor_class__
    return target._function


def pickled_function(function: Any) -> bytes:
    """As Ray first pickled it, so that later changes to its globals stay unseen."""
    exported = ray._private.worker.global_worker.current_cluster_and_job
    if function._last_export_cluster_and_job == exported:
        return bytes(function._pickled_function)
    return bytes(ray.cloudpickle.dumps(function._function))


def max_calls_of(function: Any) -> int | None:
    return function._default_options.get("max_calls")  # type: ignore[no-any-return]


def id_of(submitted: Any) -> str:
    """The id of the task or actor behind what `.remote()` returned."""
    if isinstance(submitted, ray.ObjectRef):
        return str(submitted.binary()[:_TASK_ID_BYTES].hex())
    if isinstance(submitted, ray.actor.ActorHandle):
        return str(submitted._actor_id.hex())
    return id_of(submitted[0] if isinstance(submitted, list) else submitted.completed())


def actor_id_of_call(reference: Any) -> str | None:
    return reference.task_id().actor_id().hex() if isinstance(reference, ray.ObjectRef) else None


def submit_unhooked(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    remote = ray.remote_function.RemoteFunction._remote
    return getattr(remote, "stock", remote)(function, args, {}, **options)


def as_result(function_name: str, error: Any) -> Any:
    """A call that returns this fails with the task's own error and traceback."""
    return ray.exceptions.RayTaskError(function_name, str(error), error.cause)


def soft_affinity(node_id: str) -> Any:
    """Prefers a node, but does not wait for it."""
    strategy = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
    return strategy(node_id, soft=True, _spill_on_unavailable=True)


def labels_in(options: Mapping[str, Any]) -> Mapping[str, str]:
    return options.get(_LABELS) or {}


def labelled(labels: Mapping[str, str]) -> dict[str, Any]:
    return {_LABELS: labels}
