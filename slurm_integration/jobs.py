"""Slurm's records as gputrim's jobs: shards become shares, and markers say what was asked."""

from collections.abc import Sequence
from dataclasses import replace

from gputrim.common.records.jobs import Job, Kind, Resources, State
from gputrim.slurm_integration.client import JobRecord
from gputrim.slurm_integration.formats import parse_state
from gputrim.slurm_integration.gres import Gres, parse_gres
from gputrim.slurm_integration.marker import Cause, Marker, Miss, Stage
from gputrim.slurm_integration.nodes import GpuNode

_WAITS_FOR_RESOURCES = ("None", "Resources", "Priority", "Nodes required", "WaitingForScheduling")
_ENDINGS = {
    Cause.FAILED: State.FAILED,
    Cause.TIMEOUT: State.TIMEOUT,
    Cause.GPU_MEMORY: State.OUT_OF_GPU_MEMORY,
    Cause.HOST_MEMORY: State.OUT_OF_HOST_MEMORY,
    Cause.EVICTED: State.OUT_OF_GPU_MEMORY,
}


class Cards:
    """Says what a job's GRES amounts to on this cluster's nodes."""

    def __init__(self, nodes: Sequence[GpuNode]) -> None:
        self._by_name: dict[str, list[GpuNode]] = {}
        for entry in nodes:
            self._by_name.setdefault(entry.node.name, []).append(entry)
        self._most_sharded = max(nodes, key=_shards, default=None)

    def held_by(self, record: JobRecord) -> Resources:
        tres = record.tres
        on_node = self._by_name.get(record.nodes, [])
        held = Resources(
            gpus=tres.gpus,
            gpu_type=tres.gpu_type or (on_node[0].node.gpu_type if len(on_node) == 1 else None),
            cpus=tres.cpus,
            host_memory_mib=tres.memory_mib,
            nodes=tres.nodes or 1,
            time_limit_s=record.time_limit_s,
        )
        card = max(on_node, key=_shards, default=self._most_sharded)
        if not tres.shards or card is None or not card.shards_per_card:
            return held
        gpus, card_mib = tres.shards / card.shards_per_card, card.node.gpu_memory_mib
        share_mib = round(gpus / held.nodes * card_mib) if card_mib else None
        return replace(held, gpus=gpus, gpu_memory_mib=share_mib)


def job_of(record: JobRecord, cards: Cards, miss: Miss | None) -> Job:
    """`miss` comes from the job's newest marker, which an earlier attempt's record lacks."""
    state = parse_state(record.state)
    waiting = state is State.PENDING
    started_at = None if waiting else record.started_at
    is_rerun = miss is not None and (started_at is None or started_at > miss.started_at)
    if miss and started_at == miss.started_at:
        state = _ENDINGS[miss.cause]
    marker = record.marker
    held = cards.held_by(record)
    trimmed = marker is not None and not is_rerun and _holds_trim(record, marker)
    if marker and trimmed:
        requested = _original(held, marker)
    else:
        named = _gpu_item(f"{record.tres_per_node},{record.tres_per_job}").kind
        requested = replace(held, gpu_type=named or (held.gpu_type if waiting else None))
    return Job(
        id=record.id,
        label=record.label if record.array_id else "",
        array_id=record.array_id,
        user=record.user,
        name=record.name,
        account=record.account,
        partition=record.partition,
        qos=record.qos,
        reservation=record.reservation,
        kind=Kind.BATCH if record.is_batch else Kind.INTERACTIVE,
        state=state,
        requested=requested,
        granted=None if held == requested else held,
        trimmed=trimmed,
        is_rerun=is_rerun,
        ticket=marker.ticket if marker else None,
        submitted_at=record.submitted_at,
        started_at=started_at,
        ended_at=None if state in (State.PENDING, State.RUNNING) else record.ended_at,
        pending_reason=record.reason if waiting else "",
        blocked=waiting
        and not (record.priority and record.reason.startswith(_WAITS_FOR_RESOURCES)),
        priority=record.priority,
        # Cancelling one component may end them all, and the others may be at work.
        holds_state=record.is_het,
    )


def _holds_trim(record: JobRecord, marker: Marker) -> bool:
    if record.tres_per_node:
        return marker.trims(record.tres_per_node)
    # Accounting keeps no GRES list, only totals.
    if marker.stage is Stage.SEEN or marker.given is None:
        return False
    given, tres = _gpu_item(marker.given), record.tres
    if given.name == "shard":
        return given.amount == tres.shards
    return given.amount == tres.gpus and tres.gpu_type in (None, given.kind or tres.gpu_type)


def _original(held: Resources, marker: Marker) -> Resources:
    asked = _gpu_item(marker.asked or "")
    limit_s = marker.time_limit_min * 60 if marker.time_limit_min else held.time_limit_s
    return replace(
        held, gpus=asked.amount, gpu_type=asked.kind, gpu_memory_mib=None, time_limit_s=limit_s
    )


def _gpu_item(gres_list: str) -> Gres:
    items = (item for item in parse_gres(gres_list) if item.name in ("gpu", "shard"))
    return next(items, Gres("gpu"))


def _shards(node: GpuNode) -> float:
    return node.shards_per_card or 0
