"""A cluster's GPUs, summed up so that a submission can be answered without a snapshot."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from gputrim.common.records.jobs import Node, Snapshot


@dataclass(frozen=True, slots=True, kw_only=True)
class Pool:
    """Cards that are alike and serve the same partitions."""

    gpu_type: str | None
    card_mib: int | None
    partitions: tuple[str, ...]
    gpus: int
    free_gpus: int
    waiting_gpus: float  # its part of what pending jobs could use
    cpus_per_gpu: float | None
    host_memory_per_gpu_mib: float | None
    shareable: bool
    can_stop: bool

    def serves(self, partition: str, gpu_type: str | None = None) -> bool:
        in_partition = (
            not partition
            or not self.partitions
            or any(name in self.partitions for name in partition.split(","))
        )
        return in_partition and gpu_type in (None, self.gpu_type)


@dataclass(frozen=True, slots=True)
class Supply:
    at: float
    pools: tuple[Pool, ...]


def supply_of(snapshot: Snapshot) -> Supply:
    alike: defaultdict[object, list[Node]] = defaultdict(list)
    for node in snapshot.nodes:
        if node.available and node.gpus:
            alike[node.gpu_type, node.gpu_memory_mib, node.partitions, node.shareable].append(node)
    wanted: Counter[tuple[str, str | None]] = Counter()
    for job in snapshot.pending:
        if not job.blocked:
            wanted[job.partition, job.held.gpu_type] += job.held.gpus  # type: ignore[assignment]

    groups = list(alike.values())
    pools = [_pool(nodes, 0) for nodes in groups]
    waiting = [0.0] * len(pools)
    for request, gpus in wanted.items():
        fitting = [index for index, pool in enumerate(pools) if pool.serves(*request)]
        total = sum(pools[index].gpus for index in fitting)
        for index in fitting:
            waiting[index] += gpus * pools[index].gpus / total
    return Supply(snapshot.at, tuple(map(_pool, groups, waiting)))


def _pool(nodes: list[Node], waiting_gpus: float) -> Pool:
    first = nodes[0]
    cpus = [node.cpus / node.gpus for node in nodes if node.cpus]
    memory = [node.host_memory_mib / node.gpus for node in nodes if node.host_memory_mib]
    return Pool(
        gpu_type=first.gpu_type,
        card_mib=first.gpu_memory_mib,
        partitions=first.partitions,
        gpus=sum(node.gpus for node in nodes),
        free_gpus=sum(node.free_gpus for node in nodes),
        waiting_gpus=waiting_gpus,
        cpus_per_gpu=max(cpus, default=None),
        host_memory_per_gpu_mib=max(memory, default=None),
        shareable=first.shareable,
        can_stop=any(node.can_stop for node in nodes),
    )
