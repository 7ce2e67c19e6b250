"""The head's and the raylets' protocol buffers, as rows."""

from collections.abc import Mapping
from typing import Any

from gputrim.ray_integration.tables import GroupRow, NodeRow, Stage, WorkerRow, WorkRow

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


def node_row(node: Any) -> NodeRow:
    return NodeRow(
        id=node.node_id.hex(),
        name=node.node_name,
        ip=node.node_manager_address,
        port=node.node_manager_port,
        socket=node.raylet_socket_name,
        total=dict(node.resources_total),
        autoscaled=bool(node.node_type_name) and not node.is_head_node,
    )


def group_row(group: Any) -> GroupRow:
    return GroupRow(
        id=group.placement_group_id.hex(),
        job_id=group.creator_job_id.hex(),
        name=group.name,
        placed=group.state == group.CREATED,
        created_at=group.placement_group_creation_timestamp_ms / 1e3,
        bundles=tuple((b.node_id.hex(), dict(b.unit_resources)) for b in group.bundles),
    )


def counts(work: Any) -> bool:
    return bool(_id(work.placement_group_id) or _plain(work.required_resources).get("GPU"))


def worker_row(stats: Any) -> WorkerRow:
    held = {
        name: tuple((slot.slot, slot.allocation) for slot in used.resource_slots)
        for name, used in stats.used_resources.items()
    }
    return WorkerRow(
        id=stats.worker_id.hex(), pid=stats.pid, actor_id=_id(stats.actor_id), held=held
    )


def task_row(event: Any) -> WorkRow:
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


def actor_row(actor: Any, creation: Any) -> WorkRow:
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


def _times(event: Any) -> dict[str, float]:
    from ray.core.generated.common_pb2 import TaskStatus

    return {TaskStatus.Name(name): ns / 1e9 for name, ns in event.state_updates.state_ts_ns.items()}


def _id(binary: bytes) -> str | None:
    return binary.hex() if binary.strip(b"\xff") else None


def _plain(resources: Mapping[str, float]) -> dict[str, float]:
    return {name.partition("_group_")[0]: amount for name, amount in resources.items()}
