"""This process as a Ray driver or worker, and the places where the hook goes in."""

import functools
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import ray


def wrap(owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
    """Replaces an attribute with `wrapper(stock)`."""
    stock = getattr(owner, name)
    wrapped: Any = functools.wraps(stock)(wrapper(stock))
    wrapped.stock = stock
    setattr(owner, name, wrapped)


def wrap_submissions(wrapper: Callable[[Any], Any]) -> None:
    """Every task and actor is made through `_remote(target, args, kwargs, **options)`."""
    wrap(ray.remote_function.RemoteFunction, "_remote", wrapper)
    wrap(ray.actor.ActorClass, "_remote", wrapper)


def add_job_metadata(defaults: Callable[[], Mapping[str, str]]) -> None:
    """Gives each job that this process starts as a driver the metadata that it lacks."""

    def connecting(stock: Any) -> Any:
        def connect(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("mode") == ray.SCRIPT_MODE:
                config = kwargs["job_config"] = (
                    kwargs.get("job_config") or ray.job_config.JobConfig()
                )
                config.metadata = {**defaults(), **config.metadata}
            return stock(*args, **kwargs)

        return connect

    wrap(ray._private.worker, "connect", connecting)


def before_disconnecting(action: Callable[[], None]) -> None:
    """Runs as a driver leaves, whether by `ray.shutdown()` or by exiting."""

    def disconnecting(stock: Any) -> Any:
        def disconnect(*args: Any, **kwargs: Any) -> Any:
            if ray._private.worker.global_worker.connected and is_driver():
                action()
            return stock(*args, **kwargs)

        return disconnect

    wrap(ray._private.worker, "disconnect", disconnecting)


def session() -> object | None:
    """Changes when this process joins another job. None under Ray Client, which has no worker."""
    worker = ray._private.worker.global_worker
    if worker.node is None:
        ray._private.auto_init_hook.auto_init_ray()
    return worker.node and worker.core_worker  # type: ignore[no-any-return]


@contextmanager
def while_connected(session: object) -> Iterator[bool]:
    """Keeps `ray.shutdown` waiting, and says whether this is still the same job."""
    worker = ray._private.worker
    with worker._connect_or_shutdown_lock:
        yield worker.global_worker.connected and worker.global_worker.core_worker is session


def job_metadata() -> Mapping[str, str]:
    return dict(ray._private.worker.global_worker.core_worker.get_job_config().metadata)


def inherited_runtime_env() -> Mapping[str, Any]:
    return dict(json.loads(ray._private.worker.global_worker.runtime_env or "{}"))


def is_driver() -> bool:
    return bool(ray._private.worker.global_worker.mode == ray.SCRIPT_MODE)


def group_captures_children() -> bool:
    return bool(ray._private.worker.global_worker.should_capture_child_tasks_in_placement_group)


def detaches_actors() -> bool:
    """Whether actors that state no lifetime outlive this job."""
    config = ray._private.worker.global_worker.core_worker.get_job_config()
    return bool(config.default_actor_lifetime == config.DETACHED)


def has_died(actor_id: str) -> bool:
    return bool(ray._private.state.actors(actor_id).get("State") == "DEAD")
