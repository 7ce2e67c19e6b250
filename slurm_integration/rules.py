"""What a site's configuration means for a request: defaults, limits, billing and hardware."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from gputrim.slurm_integration.commands import SlurmCommands, Version, parse_version
from gputrim.slurm_integration.formats import (
    is_unset,
    parse_count,
    parse_duration_s,
    parse_memory_mib,
    split_tres,
)
from gputrim.slurm_integration.gres import count_by_type, parse_gres

_CONFIG_LINE = re.compile(r"^(\w+)(?:\[\d+\])? *= *(.*?) *$", re.MULTILINE)
_PAIR = re.compile(r"(?<!\S)(\w+)=(\S*)")
_NUMBER = re.compile(r"[\d.]+")


@dataclass(frozen=True, slots=True, kw_only=True)
class Defaults:
    """What a job gets when it does not say."""

    cpus_per_gpu: int | None = None
    memory_per_gpu_mib: int | None = None
    memory_per_cpu_mib: int | None = None
    memory_per_node_mib: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Partition:
    name: str
    is_default: bool
    default_time_s: int | None
    max_time_s: int | None
    qos: str | None
    exclusive: bool
    min_nodes: int
    defaults: Defaults
    max_memory_per_cpu_mib: int | None
    weights_text: str  # TRESBillingWeights
    billing_weights: Mapping[str, float]  # the same, by lower-case TRES name

    def weight(self, gres: str, kind: str | None) -> float:
        """What one GPU or one shard of this type is billed."""
        names = {f"gres/{gres}", f"gres/{gres}:{kind}".lower()}
        return sum(self.billing_weights.get(name, 0) for name in names)


@dataclass(frozen=True, slots=True, kw_only=True)
class Hardware:
    """The cards of one type on nodes that are alike."""

    nodes: frozenset[str] = frozenset()
    partitions: frozenset[str]
    features: frozenset[str]
    cpus: int
    memory_mib: int
    gpu_type: str | None
    gpus: int
    shards_per_gpu: int
    shards_typed: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Rules:
    version: Version
    settings: Mapping[str, str]  # of `scontrol show config`; repeated ones are joined by commas
    partitions: Mapping[str, Partition]
    hardware: tuple[Hardware, ...]
    federated: bool

    def listed(self, setting: str) -> list[str]:
        value = self.settings.get(setting, "")
        return [] if is_unset(value) else value.split(",")

    @property
    def slurm_uid(self) -> int:
        """SlurmUser reads "slurm(64030)"."""
        return int(self.settings["SlurmUser"].rpartition("(")[2].rstrip(")"))

    def partitions_named(self, names: str) -> list[Partition]:
        """Those that a job could start in. None at all if Slurm would not know one of them."""
        if not names:
            return [partition for partition in self.partitions.values() if partition.is_default]
        listed = names.split(",")
        return [self.partitions[n] for n in listed] if self.partitions.keys() >= {*listed} else []


def read_rules(commands: SlurmCommands) -> Rules:
    return parse_rules(
        commands.run("scontrol", "show", "config"),
        commands.run("scontrol", "--all", "--oneliner", "show", "partition"),
        commands.run("scontrol", "--all", "--oneliner", "show", "node"),
        commands.run("scontrol", "show", "federation"),
    )


def parse_config(config: str) -> dict[str, str]:
    settings: dict[str, str] = {}
    for name, value in _CONFIG_LINE.findall(config):
        settings[name] = f"{settings[name]},{value}" if name in settings else value
    return settings


def parse_rules(config: str, partitions: str, nodes: str, federation: str = "") -> Rules:
    settings = parse_config(config)
    listed = [_partition(row, settings) for row in read_rows(partitions, "PartitionName")]
    return Rules(
        version=parse_version(settings["SLURM_VERSION"]),
        settings=settings,
        partitions={partition.name: partition for partition in listed},
        hardware=_hardware(read_rows(nodes, "NodeName")),
        federated="Sibling:" in federation,
    )


def read_rows(text: str, key: str) -> list[dict[str, str]]:
    """The records of `scontrol show`, each of which begins with `key`."""
    # Free text, such as a drain reason, comes last, so a name's first value counts.
    records = re.split(rf"^(?={key}=)", text, flags=re.MULTILINE)[1:]
    return [dict(reversed(_PAIR.findall(record))) for record in records]


def _partition(row: Mapping[str, str], settings: Mapping[str, str]) -> Partition:
    def own_or_global(*names: str) -> list[int | None]:
        """A partition that sets one of these alternatives overrides all the global ones."""
        own = [parse_memory_mib(row.get(name, "")) for name in names]
        return own if any(own) else [parse_memory_mib(settings.get(name, "")) for name in names]

    per_gpu = split_tres(settings.get("JobDefaults", "")) | split_tres(row.get("JobDefaults", ""))
    per_cpu_mib, per_node_mib = own_or_global("DefMemPerCPU", "DefMemPerNode")
    weights = split_tres(row.get("TRESBillingWeights", ""))
    return Partition(
        name=row["PartitionName"],
        is_default=row["Default"] == "YES",
        default_time_s=parse_duration_s(row["DefaultTime"]),
        max_time_s=parse_duration_s(row["MaxTime"]),
        qos=None if is_unset(row["QoS"]) else row["QoS"],
        # 26.05 has a setting of its own for this.
        exclusive=row["OverSubscribe"] == "EXCLUSIVE" or row.get("Exclusive") in ("NODE", "TOPO"),
        min_nodes=parse_count(row.get("MinNodes", "0")),
        defaults=Defaults(
            cpus_per_gpu=int(per_gpu.get("defcpupergpu", 0)) or None,
            memory_per_gpu_mib=parse_memory_mib(per_gpu.get("defmempergpu", "")),
            memory_per_cpu_mib=per_cpu_mib,
            memory_per_node_mib=per_node_mib,
        ),
        max_memory_per_cpu_mib=own_or_global("MaxMemPerCPU", "MaxMemPerNode")[0],
        weights_text=row.get("TRESBillingWeights", ""),
        billing_weights={k: float(n[0]) for k, v in weights.items() if (n := _NUMBER.match(v))},
    )


def _hardware(rows: list[dict[str, str]]) -> tuple[Hardware, ...]:
    alike: defaultdict[Hardware, set[str]] = defaultdict(set)
    for row in rows:
        gres = parse_gres(row.get("Gres", ""))
        gpus, shards = count_by_type(gres, "gpu"), count_by_type(gres, "shard")
        for gpu_type, count in gpus.items():
            typed = gpu_type in shards
            spread = (
                shards[gpu_type] // count if typed else shards.get(None, 0) // sum(gpus.values())
            )
            hardware = Hardware(
                partitions=_names(row.get("Partitions", "")),
                features=_names(row.get("AvailableFeatures", "")),
                cpus=int(row.get("CPUEfctv") or row["CPUTot"]),
                memory_mib=int(row["RealMemory"]) - int(row.get("MemSpecLimit", 0)),
                gpu_type=gpu_type,
                gpus=count,
                shards_per_gpu=spread,
                shards_typed=typed,
            )
            alike[hardware].add(row["NodeName"])
    return tuple(replace(hardware, nodes=frozenset(names)) for hardware, names in alike.items())


def _names(text: str) -> frozenset[str]:
    return frozenset(() if is_unset(text) else text.split(","))
