"""A request in its setting: what Slurm would give it, and where it could run."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from gputrim.common.records.jobs import Resources
from gputrim.slurm_integration.formats import expand_hosts
from gputrim.slurm_integration.limits import Limit, Limits
from gputrim.slurm_integration.rules import Defaults, Hardware, Partition, Rules
from gputrim.slurm_integration.submit.request import Request

SHARD_MIB = 1024
_PLAIN_CONSTRAINT = re.compile(r"[\w.=:+&|,-]*")


@dataclass(frozen=True, slots=True, kw_only=True)
class Setting:
    request: Request
    rules: Rules
    partitions: Sequence[Partition]
    limits: Sequence[Limit]
    resources: Resources
    max_time_s: int | None
    # The figures that follow from the number of GPUs, which a trim must spell out to keep them.
    pinned_cpus: int | None
    pinned_memory_mib: int | None
    # Where it could run. Empty if that is not known.
    hardware: Sequence[Hardware]

    def max_shards(self) -> int:
        """The largest share that each of its partitions has a card for."""
        named = self.resources.gpu_type
        cards = [
            (h.partitions, h.shards_per_gpu if h.shards_typed or not named else 0)
            for h in self.hardware
            if named in (None, h.gpu_type)
        ]
        # Where it is not known which nodes suit the job, the share must fit them all.
        pick = min if self.request.has_unseen_needs else max
        sizes = [
            pick((shards for names, shards in cards if partition.name in names), default=0)
            for partition in self.partitions
        ]
        caps = [
            most
            for limit in self.limits
            if limit.setting != "MinTRES"
            for most in limit.of("shard").values()
        ]
        return min(sizes + caps, default=0)

    def has_cards(self, gpu_type: str | None, gpus: int) -> bool:
        """On one node, in each of its partitions."""
        fitting = [h for h in self.hardware if gpu_type in (None, h.gpu_type) and h.gpus >= gpus]
        return all(any(p.name in h.partitions for h in fitting) for p in self.partitions)


def setting_of(request: Request, rules: Rules, limits: Limits) -> Setting:
    partitions = rules.partitions_named(request.text("partition"))
    user, qos = request.text("user_name"), request.text("qos")
    holders = [h for p in partitions for h in limits.holders(user, request.account, qos, p)]
    caps_s = [p.max_time_s for p in partitions] + [holder.max_wall_s for holder in holders]
    max_time_s = min(filter(None, caps_s), default=None)
    time_limit_s = request.time_limit_s
    if request.number("time_limit") is None and partitions:
        time_limit_s = min(filter(None, (partitions[0].default_time_s, max_time_s)), default=None)

    defaults = partitions[0].defaults if partitions else Defaults()
    cpus, pinned_cpus = _cpus(request, defaults)
    memory_mib, pinned_memory_mib = _memory_mib(request, defaults, cpus)
    hardware = _hardware(request, rules, partitions, cpus, memory_mib)
    kinds = {ask.gres.kind for ask in request.asks}
    gpus, share_mib = float(request.count), None
    if _wants_shards(request):
        card = max((h.shards_per_gpu for h in hardware), default=0)
        gpus, share_mib = gpus / max(card, gpus), request.count * SHARD_MIB
    return Setting(
        request=request,
        rules=rules,
        partitions=partitions,
        limits=[limit for holder in holders for limit in holder.limits],
        resources=Resources(
            gpus=gpus,
            gpu_type=kinds.pop() if len(kinds) == 1 else None,
            gpu_memory_mib=share_mib,
            cpus=cpus,
            host_memory_mib=memory_mib,
            nodes=request.nodes,
            time_limit_s=time_limit_s,
        ),
        max_time_s=max_time_s,
        pinned_cpus=pinned_cpus,
        pinned_memory_mib=pinned_memory_mib,
        hardware=hardware,
    )


def _wants_shards(request: Request) -> bool:
    return any(ask.gres.name == "shard" for ask in request.asks)


def _cpus(request: Request, defaults: Defaults) -> tuple[int, int | None]:
    per_task = request.number("cpus_per_task")
    cpus = max(
        request.tasks * (per_task or 1), request.nodes * (request.number("pn_min_cpus") or 1)
    )
    per_gpu = request.per_gpu("cpus_per_tres") or (None if per_task else defaults.cpus_per_gpu)
    if per_gpu is None or _wants_shards(request):
        return cpus, None
    cpus = max(cpus, per_gpu * request.count)
    return cpus, cpus


def _memory_mib(request: Request, defaults: Defaults, cpus: int) -> tuple[int | None, int | None]:
    per_node, per_cpu = request.number("min_mem_per_node"), request.number("min_mem_per_cpu")
    if per_node is None and per_cpu is None:
        per_gpu = request.per_gpu("mem_per_tres") or defaults.memory_per_gpu_mib
        if per_gpu and not _wants_shards(request):
            return per_gpu * request.count, per_gpu * request.count
        per_node, per_cpu = defaults.memory_per_node_mib, defaults.memory_per_cpu_mib
    # Zero asks for all of a node's, and so does a site with no default.
    return (per_node or 0) * request.nodes or (per_cpu or 0) * cpus or None, None


def _hardware(
    request: Request,
    rules: Rules,
    partitions: Sequence[Partition],
    cpus: int,
    memory_mib: int | None,
) -> list[Hardware]:
    constraint = request.text("features")
    if not _PLAIN_CONSTRAINT.fullmatch(constraint):
        return []
    # Slurm reads "a&b|c" from left to right, and so "a|b&c" is not "a or (b and c)".
    terms = re.findall(r"([&|,]?)([^&|,]+)", constraint)

    def satisfies(features: frozenset[str]) -> bool:
        met = True
        for operator, feature in terms:
            met = met or feature in features if operator == "|" else met and feature in features
        return met

    wanted = set(expand_hosts(request.text("req_nodes")))
    unwanted = set(expand_hosts(request.text("exc_nodes")))
    names = {partition.name for partition in partitions}
    return [
        hardware
        for hardware in rules.hardware
        if hardware.partitions & names
        and hardware.cpus * request.nodes >= cpus
        and hardware.memory_mib * request.nodes >= (memory_mib or 0)
        and satisfies(hardware.features)
        and wanted <= hardware.nodes
        and not hardware.nodes <= unwanted
    ]
