"""Ray's head and raylets, asked without joining the cluster as a driver, so as to outlive it."""

import contextlib
import json
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import ray

from gputrim.common.errors import GputrimError
from gputrim.ray_integration.private import rows
from gputrim.ray_integration.tables import (
    Gpus,
    GroupRow,
    JobRow,
    NodeRow,
    SubmissionRow,
    WorkerRow,
    WorkRow,
)

JOB_ACTOR_PREFIX = "_ray_internal_job_actor_"  # its name ends with the job's submission id

_JOB_ACTORS = "SUPERVISOR_ACTOR_RAY_NAMESPACE"
_JOB_KEY_PREFIX = "_ray_internal_job_info_"
_OWN_NAMESPACE = "gputrim"
_PIN_S = 86400
_TIMEOUT_S = 10
_QUICK_TRIES_S = (0.15, 0.15, 0.3, 0.6)
_NEWEST_TASKS = 10_000  # Ray cannot list tasks by time or by resource
_PLAIN_TASK, _ACTOR_CREATION = 0, 1


class RayUnavailableError(GputrimError):
    pass


class Gcs:
    def __init__(self, address: str) -> None:
        self._address = address
        self._channels: dict[str, Any] = {}

    def nodes(self) -> list[NodeRow]:
        nodes = self._call("NodeInfo", "GetAllNodeInfo").node_info_list
        return [rows.node_row(node) for node in nodes if node.state == node.ALIVE]

    def gpus(self) -> Gpus:
        totals = self._call("NodeResourceInfo", "GetAllTotalResources").resources_list
        free = self._call("NodeResourceInfo", "GetAllAvailableResources").resources_list
        return Gpus(
            total=sum(node.resources_total.get("GPU", 0) for node in totals),
            free=sum(node.resources_available.get("GPU", 0) for node in free),
            most=self._most_gpus(),
        )

    def workers(self, nodes: Sequence[NodeRow]) -> dict[str, list[WorkerRow]]:
        """By node id, asked all at once. A node that does not answer is left out."""
        from concurrent.futures import ThreadPoolExecutor

        if len(self._channels) > 2 * len(nodes) + 1:  # most are of nodes that have gone
            self._channels.clear()
        with ThreadPoolExecutor(32) as pool:
            replies = [pool.submit(self._node_stats, node) for node in nodes]
        return {
            node.id: [rows.worker_row(stats) for stats in reply.result().core_workers_stats]
            for node, reply in zip(nodes, replies, strict=True)
            if not reply.exception()
        }

    def jobs(self) -> list[JobRow]:
        skipped = {"skip_submission_job_info_field": True, "skip_is_running_tasks_field": True}
        return [
            JobRow(id=job.job_id.hex(), alive=not job.is_dead, metadata=dict(job.config.metadata))
            for job in self._call("JobInfo", "GetAllJobInfo", **skipped).job_info_list
        ]

    def submissions(self, ids: Collection[str]) -> dict[str, SubmissionRow]:
        """Those that Ray knows, whether or not they have a driver."""
        stored = self._values("job", [_JOB_KEY_PREFIX + each for each in ids])
        return {
            key.removeprefix(_JOB_KEY_PREFIX): SubmissionRow.of(json.loads(value))
            for key, value in stored.items()
        }

    def work(self) -> tuple[list[WorkRow], list[WorkRow]]:
        """The tasks and the actors that hold a GPU or are in a placement group.

        Of the tasks, these are the newest and all that run now.
        """
        reply = self._call("TaskInfo", "GetTaskEvents", limit=_NEWEST_TASKS)
        events = list(reply.events_by_task)
        if reply.num_truncated:
            running = {"state_filters": [{"state": "RUNNING"}]}
            events += self._call("TaskInfo", "GetTaskEvents", filters=running).events_by_task
        tasks, creations = {}, {}
        for event in events:
            info = event.task_info
            if info.type == _PLAIN_TASK and rows.counts(info):
                tasks[event.task_id, event.attempt_number] = event
            elif info.type == _ACTOR_CREATION:
                creations[info.actor_id] = event
        actors = self._call("ActorInfo", "GetAllActorInfo", show_dead_jobs=True).actor_table_data
        return (
            [rows.task_row(event) for event in tasks.values()],
            [rows.actor_row(a, creations.get(a.actor_id)) for a in actors if rows.counts(a)],
        )

    def placement_groups(self) -> list[GroupRow]:
        groups = self._call("PlacementGroupInfo", "GetAllPlacementGroup").placement_group_table_data
        return [rows.group_row(group) for group in groups if group.state != group.REMOVED]

    def dashboard_url(self) -> str:
        if not (address := self._values("dashboard", ["dashboard"]).get("dashboard")):
            raise RayUnavailableError("Ray's dashboard, which takes jobs, is not running")
        return f"http://{address.decode()}"

    def kill_actor(self, actor_id: str) -> None:
        killing = {"actor_id": bytes.fromhex(actor_id), "force_kill": True, "no_restart": True}
        self._call("ActorInfo", "KillActorViaGcs", **killing)

    def withdraw(self, submission_id: str) -> None:
        """Ends a pending job. `ray job stop` only leaves word for when it has started."""
        name = {"name": JOB_ACTOR_PREFIX + submission_id, "ray_namespace": _JOB_ACTORS}
        actor = self._ask("ActorInfo", "GetNamedActorInfo", **name).actor_table_data
        if actor.actor_id:
            self.kill_actor(actor.actor_id.hex())

    def remove_placement_group(self, group_id: str) -> None:
        group = bytes.fromhex(group_id)
        self._call("PlacementGroupInfo", "RemovePlacementGroup", placement_group_id=group)

    def pin(self, runtime_env: Mapping[str, Any]) -> None:
        """Ray forgets uploaded files after ten minutes unless a job uses them."""
        for uri in (runtime_env.get("working_dir"), *(runtime_env.get("py_modules") or ())):
            if str(uri).startswith("gcs://"):
                self._call("RuntimeEnv", "PinRuntimeEnvURI", uri=uri, expiration_s=_PIN_S)

    def tell_driver(self, job_id: str, line: str) -> None:
        """Prints a line in the terminal or log of a job's driver, if the head takes it."""
        batch = {"ip": "", "pid": "gputrim", "job": job_id, "is_err": True, "lines": [line]}
        with contextlib.suppress(ray.exceptions.RayError):
            ray._raylet.GcsClient(self.head()).publish_logs(batch, timeout=_TIMEOUT_S)

    def put(self, key: str, value: bytes) -> bool:
        """Leaves a value with the head, for as long as that lives. True if the key is new."""
        named = {"namespace": _OWN_NAMESPACE.encode(), "key": key.encode()}
        reply = self._call("InternalKV", "InternalKVPut", value=value, overwrite=True, **named)
        return bool(reply.added)

    def get(self, key: str) -> bytes | None:
        return self._values(_OWN_NAMESPACE, [key]).get(key)

    def get_all(self, prefix: str) -> list[bytes]:
        named = {"namespace": _OWN_NAMESPACE.encode(), "prefix": prefix.encode()}
        keys = self._call("InternalKV", "InternalKVKeys", **named).results
        return list(self._values(_OWN_NAMESPACE, [key.decode() for key in keys]).values())

    def delete(self, key: str) -> None:
        named = {"namespace": _OWN_NAMESPACE.encode(), "key": key.encode()}
        self._call("InternalKV", "InternalKVDel", **named)

    def head(self) -> str:
        from ray._private.services import canonicalize_bootstrap_address_or_die

        try:
            return str(canonicalize_bootstrap_address_or_die(self._address))
        except ConnectionError as error:
            raise RayUnavailableError("no Ray cluster runs here; set ray.address") from error
        except ValueError as error:
            raise RayUnavailableError(f"ray.address must be HOST:PORT: {error}") from error

    def _most_gpus(self) -> float | None:
        from ray.core.generated.autoscaler_pb2 import ClusterConfig

        key = ray._raylet.GCS_AUTOSCALER_CLUSTER_CONFIG_KEY
        stored = self._values(ray._raylet.GCS_AUTOSCALER_STATE_NAMESPACE, [key])
        config = ClusterConfig.FromString(stored.get(key, b""))
        groups = [group for group in config.node_group_configs if group.resources.get("GPU")]
        most = sum(
            g.resources["GPU"] * (math.inf if g.max_count < 0 else g.max_count) for g in groups
        )
        return min(most, config.max_resources.get("GPU", math.inf)) if groups else None

    def _values(self, namespace: str, keys: Sequence[str]) -> dict[str, bytes]:
        if not keys:
            return {}
        named = {"namespace": namespace.encode(), "keys": [key.encode() for key in keys]}
        found = self._call("InternalKV", "InternalKVMultiGet", **named).results
        return {entry.key.decode(): entry.value for entry in found}

    def _call(self, table: str, method: str, **fields: Any) -> Any:
        """A reply that reports an error has empty lists, which would read as an empty cluster."""
        reply = self._ask(table, method, **fields)
        if reply.status.code:
            raise RayUnavailableError(f"Ray's head refused {method}: {reply.status.message}")
        return reply

    def _ask(self, table: str, method: str, **fields: Any) -> Any:
        import grpc
        from ray.core.generated import gcs_service_pb2, gcs_service_pb2_grpc

        stub = getattr(gcs_service_pb2_grpc, f"{table}GcsServiceStub")(self._channel(None))
        request = getattr(gcs_service_pb2, f"{method}Request")(**fields)
        try:
            return getattr(stub, method)(request, timeout=_TIMEOUT_S)
        except grpc.RpcError as error:
            self._channels.clear()
            raise RayUnavailableError(f"Ray's head did not answer: {error.details()}") from error

    def _node_stats(self, node: NodeRow) -> Any:
        import grpc
        from ray._common.network_utils import build_address
        from ray.core.generated import node_manager_pb2, node_manager_pb2_grpc

        channel = self._channel(build_address(node.ip, node.port))
        request = node_manager_pb2.GetNodeStatsRequest(include_memory_info=False)
        stub = node_manager_pb2_grpc.NodeManagerServiceStub(channel)
        # The raylet asks every worker, and waits seconds for one that has just exited. Asked
        # again, it no longer lists that one.
        for timeout_s in _QUICK_TRIES_S:
            with contextlib.suppress(grpc.RpcError):
                return stub.GetNodeStats(request, timeout=timeout_s)
        return stub.GetNodeStats(request, timeout=_TIMEOUT_S / 2)

    def _channel(self, raylet: str | None) -> Any:
        from ray._private.grpc_utils import init_grpc_channel

        key = raylet or "head"
        if not (channel := self._channels.get(key)):
            options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
            channel = self._channels[key] = init_grpc_channel(raylet or self.head(), options)
        return channel
