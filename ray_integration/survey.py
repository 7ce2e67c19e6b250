"""One look at Ray's tables, turned into gputrim's records."""

import math
from collections import Counter
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

from gputrim.common.records.jobs import Job, Kind, Node, Resources, Slot, State
from gputrim.ray_integration.failures import is_out_of_gpu_memory
from gputrim.ray_integration.owner import owner_of
from gputrim.ray_integration.private.gcs import JOB_ACTOR_PREFIX, Gcs
from gputrim.ray_integration.private.serve import REPLICA_CLASS_PREFIX
from gputrim.ray_integration.tables import (
    Amounts,
    AttemptKey,
    GroupRow,
    NodeRow,
    Stage,
    WorkRow,
    gpu_type_in,
)

_OWN_GROUPS = "gputrim-"
_STATES = {
    Stage.BLOCKED: State.PENDING,
    Stage.WAITING: State.PENDING,
    Stage.RUNNING: State.RUNNING,
    Stage.FINISHED: State.COMPLETED,
    Stage.STOPPED: State.CANCELLED,
    Stage.RAISED: State.FAILED,
    Stage.CRASHED: State.FAILED,
    Stage.OUT_OF_HOST_MEMORY: State.OUT_OF_HOST_MEMORY,
    Stage.LOST: State.INTERRUPTED,
}


@dataclass(frozen=True, slots=True)
class Attempt:
    row: WorkRow
    job: Job


class Survey:
    def __init__(self, gcs: Gcs, now: float) -> None:
        self._now = now
        self.nodes = {node.id: node for node in gcs.nodes() if node.total.get("GPU")}
        self._jobs = {job.id: job for job in gcs.jobs()}
        self._groups = gcs.placement_groups()
        self._tasks, self._actors = gcs.work()
        self._workers = gcs.workers(list(self.nodes.values()))
        self._slots = {
            worker.job_id: tuple(Slot(self.nodes[node_id].label, card) for card in worker.cards)
            for node_id, workers in self._workers.items()
            for worker in workers
        }

    def ended(self) -> set[AttemptKey]:
        return {row.key for row in (*self._tasks, *self._actors) if row.ended_at}

    def attempts(self, since: float, ended_before: Container[AttemptKey] | None) -> list[Attempt]:
        """Those that hold or want a GPU, or did after `since`.

        Ray's clocks may be behind ours, so whatever has ended since the last look counts too.
        """

        def counts(row: WorkRow) -> bool:
            is_news = ended_before is not None and row.key not in ended_before
            return bool(row.asked.get("GPU")) and (is_news or (row.ended_at or math.inf) > since)

        tasks = (Attempt(row, self._task(row)) for row in self._tasks if counts(row))
        return [*tasks, *(Attempt(row, self._actor(row)) for row in self._actors if counts(row))]

    def groups_without_work(self) -> list[Job]:
        """Placement groups that wait for GPUs, or that hold them with nothing running inside.

        One starts when its last work ended. That moves as Ray forgets old tasks.
        """
        last_used: dict[str | None, float] = {}
        for row in (*self._tasks, *self._actors):
            until = row.ended_at or math.inf
            last_used[row.group_id] = max(last_used.get(row.group_id, 0), until)
        placed = (group for group in self._groups if group.placed)
        unused = [group for group in placed if last_used.get(group.id, 0) < math.inf]
        return [
            self._group(group, max(last_used.get(group.id, 0), group.created_at))
            for group in (*unused, *(group for group in self._groups if not group.placed))
            if _total(group).get("GPU") and not group.name.startswith(_OWN_GROUPS)
        ]

    def node_records(self, card_mib: Mapping[str, int]) -> tuple[Node, ...]:
        """`card_mib` is by node, or else by GPU type."""
        reserved: Counter[str] = Counter()
        for group in self._groups:
            for node_id, amounts in group.bundles if group.placed else ():
                reserved[node_id] += round(amounts.get("GPU", 0) * 10_000)
        return tuple(
            self._node(node, math.ceil(reserved[node.id] / 10_000), card_mib)
            for node in self.nodes.values()
        )

    def _node(self, node: NodeRow, reserved: int, card_mib: Mapping[str, int]) -> Node:
        workers = self._workers.get(node.id, ())
        held = {card for worker in workers for card, _ in worker.held.get("GPU", ())}
        gpus = int(node.total["GPU"])
        return Node(
            name=node.label,
            gpu_type=node.gpu_type,
            gpus=gpus,
            gpu_memory_mib=card_mib.get(node.label) or card_mib.get(node.gpu_type or ""),
            free_gpus=max(gpus - len(held) - reserved, 0),
            cpus=node.total.get("CPU"),
            host_memory_mib=int(node.total.get("memory", 0)) >> 20 or None,
            shareable=True,
            available=node.id in self._workers,
            can_stop=node.autoscaled,
        )

    def _task(self, row: WorkRow) -> Job:
        """The agent knows a task by its worker, so that is its id once it has started."""
        job_id = row.worker_id if row.started_at and row.worker_id else row.id
        return replace(self._job(row, job_id), kind=Kind.TASK, label=row.id, holds_state=True)

    def _actor(self, row: WorkRow) -> Job:
        job = self._job(row, row.id)
        if row.name.startswith(REPLICA_CLASS_PREFIX):
            return replace(job, kind=Kind.SERVICE, array_id=row.name)
        if row.actor_name.startswith(JOB_ACTOR_PREFIX):
            label = row.actor_name.removeprefix(JOB_ACTOR_PREFIX)
            # Its own GPU may be idle while its tasks work elsewhere.
            return replace(job, kind=Kind.BATCH, label=label, array_id=None, holds_state=True)
        abandoned = row.detached and not self._is_alive(row.job_id)
        holds_state = not abandoned or bool(row.actor_name)
        return replace(job, kind=Kind.ACTOR, abandoned=abandoned, holds_state=holds_state)

    def _job(self, row: WorkRow, job_id: str) -> Job:
        state = _STATES[row.stage]
        if row.stage is Stage.RAISED and is_out_of_gpu_memory(row.error):
            state = State.OUT_OF_GPU_MEMORY
        started_at = None if state is State.PENDING else row.started_at
        return replace(
            self._owned(job_id, row.job_id, row.asked, row.node_id),
            name=row.name.rpartition("<locals>.")[2],
            state=state,
            submitted_at=row.submitted_at or started_at or self._now,
            started_at=started_at,
            ended_at=row.ended_at and max(row.ended_at, started_at or 0),
            slots=self._slots.get(job_id, ()) if state is State.RUNNING else (),
            # Work in a placement group waits for its group, which is listed itself.
            blocked=row.stage is Stage.BLOCKED or (state is State.PENDING and bool(row.group_id)),
        )

    def _group(self, group: GroupRow, unused_since: float) -> Job:
        alive = self._is_alive(group.job_id)
        first_node = next(node_id for node_id, amounts in group.bundles if amounts.get("GPU"))
        job = replace(
            self._owned(group.id, group.job_id, _total(group), first_node),
            name=group.name,
            kind=Kind.RESERVATION,
            submitted_at=group.created_at,
            abandoned=not alive,
            holds_state=alive,
        )
        if not group.placed:
            return job
        # Ray does not say which cards a group holds. Negative numbers match no reading.
        labels = [
            self.nodes[node_id].label
            for node_id, amounts in group.bundles
            if node_id in self.nodes
            for _ in range(math.ceil(amounts.get("GPU", 0)))
        ]
        slots = tuple(Slot(label, -number) for number, label in enumerate(labels, 1))
        return replace(job, state=State.RUNNING, started_at=unused_since, slots=slots)

    def _owned(self, job_id: str, ray_job_id: str, asked: Amounts, node_id: str | None) -> Job:
        ray_job = self._jobs.get(ray_job_id)
        owner = owner_of(ray_job.metadata if ray_job else {})
        requested = Resources(
            gpus=asked["GPU"],
            gpu_type=gpu_type_in(asked),
            cpus=asked.get("CPU", 0.0),
            host_memory_mib=int(asked.get("memory", 0)) >> 20 or None,
        )
        node = self.nodes.get(node_id or "")
        return Job(
            id=job_id,
            user=owner.user,
            account=owner.account,
            array_id=ray_job_id,
            submitted_at=self._now,
            requested=requested,
            granted=replace(requested, gpu_type=node.gpu_type) if node else None,
        )

    def _is_alive(self, ray_job_id: str) -> bool:
        """A job that started after the list was read is not in it."""
        return ray_job_id not in self._jobs or self._jobs[ray_job_id].alive


def _total(group: GroupRow) -> Amounts:
    total: dict[str, float] = {}
    for _, amounts in group.bundles:
        for name, amount in amounts.items():
            total[name] = total.get(name, 0) + amount
    return total
