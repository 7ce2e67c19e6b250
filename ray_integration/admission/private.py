"""The private interfaces of Ray that admission uses."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import ray

from gputrim.ray_integration import private
from gputrim.ray_integration.admission.headroom import Gpus

GATE_ARGUMENT = "__gputrim_gate__"
_PIN_S = 86400


class Cluster(private.Gcs):
    def gpus(self) -> Gpus:
        totals = self._call("NodeResourceInfo", "GetAllTotalResources").resources_list
        free = self._call("NodeResourceInfo", "GetAllAvailableResources").resources_list
        return Gpus(
            total=sum(node.resources_total.get("GPU", 0) for node in totals),
            free=sum(node.resources_available.get("GPU", 0) for node in free),
            most=self._most_gpus(),
        )

    def job_client(self) -> Any:
        address = self._value("dashboard", "dashboard").decode()
        if not address:
            raise private.RayUnavailableError("Ray's dashboard, which takes jobs, is not running")
        return job_client(f"http://{address}")

    def pin(self, runtime_env: Mapping[str, Any]) -> None:
        """Ray forgets uploaded files after ten minutes unless a job uses them."""
        for uri in (runtime_env.get("working_dir"), *(runtime_env.get("py_modules") or ())):
            if str(uri).startswith("gcs://"):
                self._call("RuntimeEnv", "PinRuntimeEnvURI", uri=uri, expiration_s=_PIN_S)

    def _most_gpus(self) -> float | None:
        from ray.core.generated.autoscaler_pb2 import ClusterConfig

        stored = self._value(
            ray._raylet.GCS_AUTOSCALER_STATE_NAMESPACE,
            ray._raylet.GCS_AUTOSCALER_CLUSTER_CONFIG_KEY,
        )
        config = ClusterConfig.FromString(stored)
        groups = [group for group in config.node_group_configs if group.resources.get("GPU")]
        most = sum(
            g.resources["GPU"] * (math.inf if g.max_count < 0 else g.max_count) for g in groups
        )
        return min(most, config.max_resources.get("GPU", math.inf)) if groups else None

    def _value(self, namespace: str, key: str) -> bytes:
        names = {"namespace": namespace.encode(), "key": key.encode()}
        return bytes(self._call("InternalKV", "InternalKVGet", **names).value)


@cache
def job_client(url: str) -> Any:
    """Unlike Ray's own constructor, this lets no RAY_ADDRESS override the URL."""
    from ray.dashboard.modules.dashboard_sdk import SubmissionClient
    from ray.job_submission import JobSubmissionClient

    client = JobSubmissionClient.__new__(JobSubmissionClient)
    SubmissionClient.__init__(client, address=url)
    return client


def upload_files(client: Any, runtime_env: dict[str, Any]) -> dict[str, Any]:
    """The environment with nothing left in it that only this machine can read."""
    uploaded = dict(runtime_env)
    client._upload_working_dir_if_needed(uploaded)
    client._upload_py_modules_if_needed(uploaded)
    return dict(ray.runtime_env.RuntimeEnv(**uploaded).to_dict())


@cache
def allow_gate_argument() -> None:
    """Lets any remote call in this driver take the gate as one more keyword argument."""

    def ignoring(stock: Any) -> Any:
        def validate_args(parameters: Any, args: Any, kwargs: dict[str, Any]) -> None:
            stock(parameters, args, {k: v for k, v in kwargs.items() if k != GATE_ARGUMENT})

        return validate_args

    private.wrap(ray._common.signature, "validate_args", ignoring)


def gate_value() -> type:
    """What an open gate resolves to. Unpickling it makes the worker drop the argument.

    It is pickled by value, so the work runs even in an environment that lacks gputrim.
    """
    argument = GATE_ARGUMENT

    def drop_gate_argument() -> None:
        from ray._common import signature

        stock = signature.recover_args
        if not hasattr(stock, argument):

            def recover_args(flattened: list[Any]) -> tuple[list[Any], dict[str, Any]]:
                args, kwargs = stock(flattened)
                kwargs.pop(argument, None)
                return args, kwargs

            setattr(recover_args, argument, True)
            signature.recover_args = recover_args

    class Open:
        def __reduce__(self) -> tuple[Any, ...]:
            return drop_gate_argument, ()

    return Open


@contextmanager
def while_connected(session: object) -> Iterator[bool]:
    """Keeps `ray.shutdown` waiting, and says whether this is still the same job."""
    worker = ray._private.worker
    with worker._connect_or_shutdown_lock:
        yield worker.global_worker.connected and worker.global_worker.core_worker is session


def has_died(actor_id: str) -> bool:
    return bool(ray._private.state.actors(actor_id).get("State") == "DEAD")
