"""Every use of Ray's private interfaces, except the autoscaler's.

Each worker imports this module, so what it does not always need is imported on use.
"""

import contextlib
import copy
import functools
import json
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import ray

from gputrim.common.errors import GputrimError
from gputrim.ray_integration.tables import GroupRow, JobRow, NodeRow, Stage, WorkerRow, WorkRow

if TYPE_CHECKING:
    from concurrent.futures import Future

JOB_ACTOR_PREFIX = "_ray_internal_job_actor_"  # its name ends with the job's submission id
REPLICA_CLASS_PREFIX = "ServeReplica:"  # then "APPLICATION:DEPLOYMENT"

_TIMEOUT_S = 10
_QUICK_TRIES_S = (0.15, 0.15, 0.3, 0.6)
_NEWEST_TASKS = 10_000  # Ray cannot list tasks by time or by resource
_TASK_ID_BYTES = 24  # an object's id starts with its task's
_PLAIN_TASK, _ACTOR_CREATION = 0, 1
_NEVER_S = 10 * 365 * 86400.0
_TASK_FAILURES = {
    "TASK_EXECUTION_EXCEPTION": Stage.RAISED,
    "TASK_CANCELLED": Stage.STOPPED,
    "WORKER_DIED": Stage.CRASHED,
    "OUT_OF_MEMORY": Stage.OUT_OF_HOST_MEMORY,
}
_ACTOR_DEATHS = {
    "OUT_OF_SCOPE": Stage.FINISHED,
    "REF_DELETED": Stage.FINISHED,
    "OWNER_DIED": Stage.FINISHED,  # how most actors end: with their driver
    "RAY_KILL": Stage.FINISHED,  # also how Tune and Serve end theirs
    "WORKER_DIED": Stage.CRASHED,
}


class RayUnavailableError(GputrimError):
    pass


class Gcs:
    """Reads and changes the cluster without joining it as a driver, so it outlives the head."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._channels: dict[str, Any] = {}

    def nodes(self) -> list[NodeRow]:
        return [
            NodeRow(
                id=node.node_id.hex(),
                name=node.node_name,
                ip=node.node_manager_address,
                port=node.node_manager_port,
                socket=node.raylet_socket_name,
                total=dict(node.resources_total),
                autoscaled=bool(node.node_type_name) and not node.is_head_node,
            )
            for node in self._call("NodeInfo", "GetAllNodeInfo").node_info_list
            if node.state == node.ALIVE
        ]

    def workers(self, nodes: Sequence[NodeRow]) -> dict[str, list[WorkerRow]]:
        """By node id, asked all at once. A node that does not answer is left out."""
        from concurrent.futures import ThreadPoolExecutor

        if len(self._channels) > 2 * len(nodes) + 1:  # most are of nodes that have gone
            self._channels.clear()
        with ThreadPoolExecutor(32) as pool:
            replies: list[Future[Any]] = [pool.submit(self._node_stats, node) for node in nodes]
        return {
            node.id: [_worker(stats) for stats in reply.result().core_workers_stats]
            for node, reply in zip(nodes, replies, strict=True)
            if not reply.exception()
        }

    def jobs(self) -> list[JobRow]:
        skipped = {"skip_submission_job_info_field": True, "skip_is_running_tasks_field": True}
        return [
            JobRow(id=job.job_id.hex(), alive=not job.is_dead, metadata=dict(job.config.metadata))
            for job in self._call("JobInfo", "GetAllJobInfo", **skipped).job_info_list
        ]

    def submitted_job(self, submission_id: str) -> tuple[str, Mapping[str, str]]:
        """Its status and its metadata, which Ray holds whether or not it has a driver."""
        key = f"_ray_internal_job_info_{submission_id}".encode()
        reply = self._call("InternalKV", "InternalKVGet", namespace=b"job", key=key)
        info = json.loads(reply.value or "{}")
        return info.get("status", ""), info.get("metadata") or {}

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
            if info.type == _PLAIN_TASK and _counts(info):
                tasks[event.task_id, event.attempt_number] = event
            elif info.type == _ACTOR_CREATION:
                creations[info.actor_id] = event
        actors = self._call("ActorInfo", "GetAllActorInfo", show_dead_jobs=True).actor_table_data
        return (
            [_task(event) for event in tasks.values()],
            [_actor(actor, creations.get(actor.actor_id)) for actor in actors if _counts(actor)],
        )

    def placement_groups(self) -> list[GroupRow]:
        reply = self._call("PlacementGroupInfo", "GetAllPlacementGroup")
        return [
            GroupRow(
                id=group.placement_group_id.hex(),
                job_id=group.creator_job_id.hex(),
                name=group.name,
                placed=group.state == group.CREATED,
                created_at=group.placement_group_creation_timestamp_ms / 1e3,
                bundles=tuple((b.node_id.hex(), dict(b.unit_resources)) for b in group.bundles),
            )
            for group in reply.placement_group_table_data
            if group.state != group.REMOVED
        ]

    def kill_actor(self, actor_id: str) -> None:
        killing = {"actor_id": bytes.fromhex(actor_id), "force_kill": True, "no_restart": True}
        self._call("ActorInfo", "KillActorViaGcs", **killing)

    def remove_placement_group(self, group_id: str) -> None:
        group = bytes.fromhex(group_id)
        self._call("PlacementGroupInfo", "RemovePlacementGroup", placement_group_id=group)

    def tell_driver(self, job_id: str, line: str) -> None:
        """Prints a line in the terminal or log of a job's driver."""
        import ray._raylet

        batch = {"ip": "", "pid": "gputrim", "job": job_id, "is_err": True, "lines": [line]}
        ray._raylet.GcsClient(self.head()).publish_logs(batch, timeout=_TIMEOUT_S)

    def head(self) -> str:
        from ray._private.services import canonicalize_bootstrap_address_or_die

        try:
            return str(canonicalize_bootstrap_address_or_die(self._address))
        except ConnectionError as error:
            raise RayUnavailableError("no Ray cluster runs here; set ray.address") from error

    def _call(self, table: str, method: str, **fields: Any) -> Any:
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


def _counts(work: Any) -> bool:
    return bool(_id(work.placement_group_id) or _plain(work.required_resources).get("GPU"))


def _id(binary: bytes) -> str | None:
    return binary.hex() if binary.strip(b"\xff") else None


def _plain(resources: Mapping[str, float]) -> dict[str, float]:
    return {name.partition("_group_")[0]: amount for name, amount in resources.items()}


def _worker(stats: Any) -> WorkerRow:
    held = {
        name: tuple((slot.slot, slot.allocation) for slot in used.resource_slots)
        for name, used in stats.used_resources.items()
    }
    return WorkerRow(
        id=stats.worker_id.hex(), pid=stats.pid, actor_id=_id(stats.actor_id), held=held
    )


def _times(event: Any) -> dict[str, float]:
    from ray.core.generated.common_pb2 import TaskStatus

    return {TaskStatus.Name(name): ns / 1e9 for name, ns in event.state_updates.state_ts_ns.items()}


def _task(event: Any) -> WorkRow:
    from ray.core.generated.common_pb2 import ErrorType

    info, updates, at = event.task_info, event.state_updates, _times(event)
    # If a worker or a job ends before the owner has reported, the head notes a failure meanwhile.
    if "FINISHED" in at:
        stage = Stage.FINISHED
    elif "FAILED" in at:
        stage = _TASK_FAILURES.get(ErrorType.Name(updates.error_info.error_type), Stage.LOST)
        if "Marking all non-terminal tasks" in updates.error_info.error_message:
            stage = Stage.LOST
    elif "SUBMITTED_TO_WORKER" in at:
        stage = Stage.RUNNING
    else:
        stage = Stage.WAITING if "PENDING_NODE_ASSIGNMENT" in at else Stage.BLOCKED
    return WorkRow(
        id=event.task_id.hex(),
        attempt=event.attempt_number,
        job_id=event.job_id.hex(),
        name=info.name,
        asked=_plain(info.required_resources),
        stage=stage,
        submitted_at=min(at.values(), default=None),
        started_at=at.get("SUBMITTED_TO_WORKER"),
        ended_at=at.get("FINISHED") or at.get("FAILED"),
        node_id=_id(updates.node_id),
        worker_id=_id(updates.worker_id),
        group_id=_id(info.placement_group_id),
        error=updates.error_info.error_message,
    )


def _actor(actor: Any, creation: Any) -> WorkRow:
    stages = {actor.DEPENDENCIES_UNREADY: Stage.BLOCKED, actor.ALIVE: Stage.RUNNING}
    stage, cause = stages.get(actor.state, Stage.WAITING), actor.death_cause
    at = _times(creation) if creation and not actor.num_restarts else {}
    if actor.state == actor.PENDING_CREATION and "RUNNING" in at:
        stage = Stage.RUNNING  # Ray calls it alive only once its constructor has returned
    elif actor.state == actor.DEAD:
        died = cause.actor_died_error_context
        stage = _ACTOR_DEATHS.get(died.Reason.Name(died.reason), Stage.LOST)
        if cause.HasField("oom_context"):
            stage = Stage.OUT_OF_HOST_MEMORY
        elif cause.HasField("creation_task_failure_context"):
            stage = Stage.RAISED
        elif "INTENDED_" in died.error_message:  # it exited, or its placement group was removed
            stage = Stage.FINISHED
    return WorkRow(
        id=actor.actor_id.hex(),
        attempt=actor.num_restarts,
        job_id=actor.job_id.hex(),
        name=actor.class_name,
        asked=_plain(actor.required_resources),
        stage=stage,
        submitted_at=min(at.values(), default=None),
        started_at=at.get("RUNNING")
        or (actor.timestamp if actor.num_restarts else actor.start_time) / 1e3
        or None,
        ended_at=actor.end_time / 1e3 if actor.state == actor.DEAD else None,
        node_id=_id(actor.node_id),
        group_id=_id(actor.placement_group_id),
        error=cause.creation_task_failure_context.formatted_exception_string,
        actor_name=actor.name,
        detached=actor.is_detached,
    )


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


def job_metadata() -> Mapping[str, str]:
    return dict(ray._private.worker.global_worker.core_worker.get_job_config().metadata)


def inherited_runtime_env() -> Mapping[str, Any]:
    return dict(json.loads(ray._private.worker.global_worker.runtime_env or "{}"))


def is_driver() -> bool:
    return bool(ray._private.worker.global_worker.mode == ray.SCRIPT_MODE)


def group_captures_children() -> bool:
    return bool(ray._private.worker.global_worker.should_capture_child_tasks_in_placement_group)


def code_of(target: Any) -> Any:
    """The function or class behind a remote one."""
    if isinstance(target, ray.actor.ActorClass):
        return target.__ray_metadata__.modified_class.__ray_actor_class__
    if target._is_cross_language:
        raise GputrimError("it rightsizes only Python")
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


def serialize(value: object) -> tuple[bytes, list[pickle.PickleBuffer], list[Any]]:
    """Pickles as Ray does, and gives the references that must travel with the bytes."""
    context = ray._private.worker.global_worker.get_serialization_context()
    buffers: list[pickle.PickleBuffer] = []
    context.set_in_band_serialization()
    try:
        data = ray.cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    finally:
        context.set_out_of_band_serialization()
        references = list(context.get_and_clear_contained_object_refs())
    return data, buffers, references


def wrap_trials(*, sized: Callable[[Any], None], failed: Callable[[Any], bool]) -> None:
    """Calls `sized` when a Tune trial has its resources, and `failed` when it has failed.

    If `failed` returns true, that failure is not counted against the trial.
    """
    from ray.tune.experiment.trial import Trial

    def sizing(stock: Any) -> Any:
        def create_placement_group_factory(trial: Any) -> None:
            stock(trial)
            sized(trial)

        return create_placement_group_factory

    def failing(stock: Any) -> Any:
        def handle_error(trial: Any, *args: Any, **kwargs: Any) -> None:
            before = trial.run_metadata.num_failures
            stock(trial, *args, **kwargs)
            if failed(trial):
                trial.run_metadata.num_failures = before

        return handle_error

    wrap(Trial, "create_placement_group_factory", sizing)
    wrap(Trial, "handle_error", failing)


def trainable_of(trial: Any) -> Any:
    """The user's class or function, which Tune wraps in a class of its own."""
    trainable = trial.get_trainable_cls()
    cells = getattr(getattr(trainable, "_trainable_func", None), "__closure__", None) or ()
    functions = (cell.cell_contents for cell in cells if callable(cell.cell_contents))
    return next(functions, trainable)


def trial_id_of(actor_kwargs: Mapping[str, Any]) -> str | None:
    config = actor_kwargs.get("config")
    info = config.get("__trial_info__") if isinstance(config, dict) else None
    return info.trial_id if info else None


def scale_down(replica_class: str, replicas: int) -> None:
    """Stops replicas through Serve, whose autoscaler brings them back for the next request.

    Serve's public interfaces can only redeploy a whole application, so this runs in its controller.
    """

    def in_controller(controller: Any) -> None:
        from ray.serve.config import AutoscalingConfig

        replica_sets = controller.deployment_state_manager._deployment_states
        [key] = [key for key in replica_sets if key.to_replica_actor_class_name() == replica_class]
        deployment, replica_set = key.name, replica_sets[key]
        state = controller.application_state_manager._application_states[key.app_name]
        info = state._target_state.deployment_infos[deployment]
        config = copy.deepcopy(info.deployment_config)
        # With so low a target, one request brings a fixed deployment back to its full count.
        scaling = config.autoscaling_config or AutoscalingConfig(
            max_replicas=config.num_replicas,
            target_ongoing_requests=1e-6,
            upscale_delay_s=0,
            downscale_delay_s=_NEVER_S,
        )
        if scaling.min_replicas:
            scaling.min_replicas, scaling.downscale_to_zero_delay_s = 0, _NEVER_S
        config.autoscaling_config = scaling
        info = state._target_state.deployment_infos[deployment] = info.update(config)
        kept = max(replica_set.target_num_replicas - replicas, 0)
        state.apply_deployment_info(deployment, info)
        replica_set.autoscale(kept)

    controller = ray.get_actor("SERVE_CONTROLLER_ACTOR", namespace="serve")
    ray.get(controller.__ray_call__.remote(in_controller), timeout=3 * _TIMEOUT_S)
