"""GPU nodes and the cards that jobs hold, from `scontrol --details --oneliner`."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from gputrim.common.records.jobs import Node, Slot
from gputrim.slurm_integration.client import JobRecord, text_of
from gputrim.slurm_integration.commands import (
    TRIMS_FROM,
    SlurmCommands,
    SlurmRefusedError,
    parse_version,
)
from gputrim.slurm_integration.formats import expand_hosts, expand_ranges
from gputrim.slurm_integration.gres import Gres, count_by_type, parse_gres
from gputrim.slurm_integration.rules import read_rows

_GIB = 1024
_IN_USE = re.compile(r"(?:^|,)(gpu|shard)(?::([^,()]+?|\(null\)))?(?::\d+\w?)?\(([^)]*)\)")
_JOB_START = re.compile(r"^(?=JobId=\d+ )", re.MULTILINE)
_ALLOCATION = re.compile(r" Nodes=(\S+) CPU_IDs=\S* Mem=\S* GRES=(\S*)")
_UNAVAILABLE = {"DOWN", "DRAIN", "FAIL", "FUTURE", "MAINTENANCE", "NOT_RESPONDING", "INVALID_REG"}


@dataclass(frozen=True, slots=True)
class GpuNode:
    node: Node
    shards_per_card: float | None


def read_nodes(commands: SlurmCommands, card_mib: Mapping[str, int]) -> list[GpuNode]:
    text = commands.run("scontrol", "--all", "--details", "--oneliner", "show", "node")
    return parse_nodes(text, card_mib)


def parse_nodes(text: str, card_mib: Mapping[str, int]) -> list[GpuNode]:
    """`card_mib` is what agents measured, by node. Slurm itself knows no card's size."""
    rows = read_rows(text, "NodeName")
    listed = [(row, parse_gres(text_of(row.get("Gres", "")))) for row in rows]
    by_type: dict[str | None, int] = {}  # speaks for nodes that are off
    for row, gres in listed:
        types = count_by_type(gres, "gpu")
        if len(types) == 1 and None not in types and row["NodeName"] in card_mib:
            by_type[next(iter(types))] = card_mib[row["NodeName"]]
    return [
        node
        for row, gres in listed
        for node in _by_type(row, gres, card_mib.get(row["NodeName"]), by_type)
    ]


def _by_type(
    row: Mapping[str, str],
    gres: Sequence[Gres],
    own_mib: int | None,
    type_mib: Mapping[str | None, int],
) -> Iterator[GpuNode]:
    cards, shards = count_by_type(gres, "gpu"), count_by_type(gres, "shard")
    total = sum(cards.values())
    flags = set(re.findall(r"[A-Z_]+", row["State"]))
    recent = "." not in row.get("Version", "") or parse_version(row["Version"]) >= TRIMS_FROM
    for gpu_type, count in cards.items():
        per_card = shards[gpu_type] / count if gpu_type in shards else shards.get(None, 0) / total
        measured_mib = own_mib or type_mib.get(gpu_type)
        per_gib = _one_shard_per_gib(per_card, measured_mib)
        held = cards_in(row.get("GresUsed", ""), gpu_type)
        node = Node(
            name=row["NodeName"],
            gpu_type=gpu_type,
            gpus=count,
            gpu_memory_mib=int(per_card) * _GIB if per_gib else measured_mib,
            free_gpus=max(count - len(held), 0),
            cpus=int(row.get("CPUEfctv") or row["CPUTot"]) * count / total,
            host_memory_mib=int(row["RealMemory"]) * count // total,
            partitions=tuple(filter(None, row.get("Partitions", "").split(","))),
            shareable=per_gib and recent,
            available=flags.isdisjoint(_UNAVAILABLE),
            can_stop="CLOUD" in flags,
        )
        yield GpuNode(node, per_card or None)


def _one_shard_per_gib(shards_per_card: float, card_mib: int | None) -> bool:
    if not shards_per_card or card_mib is None:
        return bool(shards_per_card)
    return 0.9 * card_mib / _GIB <= shards_per_card <= math.ceil(card_mib / _GIB)


def cards_in(detail: str, gpu_type: str | None = None) -> set[int]:
    """Reads "gpu:a100:2(IDX:0,3)", "shard:3(IDX:1)" or "shard:3(0/8,3/8)"."""
    cards: set[int] = set()
    for _, kind, inside in _IN_USE.findall(detail):
        if gpu_type and text_of(kind) and not kind.isdecimal() and kind != gpu_type:
            continue
        if indices := re.search(r"IDX:(\d[\d,-]*)", inside):
            cards.update(map(int, expand_ranges(indices[1])))
        else:
            parts = enumerate(inside.split(","))
            cards.update(index for index, part in parts if re.fullmatch(r"[1-9]\d*/\d+", part))
    return cards


def read_slots(commands: SlurmCommands, jobs: Sequence[JobRecord]) -> dict[str, tuple[Slot, ...]]:
    """By raw id. Only `scontrol` tells which cards a job holds.

    It prints users' text unquoted, so a name or a comment can imitate a whole record. A job that
    appears twice is asked about alone, and then the first record is its own.
    """
    show = ["scontrol", "--all", "--details", "--oneliner", "show", "job"]
    records = split_jobs(commands.run(*show, *([jobs[0].label] if len(jobs) == 1 else [])), jobs)
    slots = {}
    for job in jobs:
        found = records.get(job.id, [])
        if len(found) > 1:
            try:
                found = split_jobs(commands.run(*show, job.label), [job]).get(job.id, [])
            except SlurmRefusedError:
                continue
        if found:
            slots[job.id] = parse_slots(found[0], job.nodes)
    return slots


def split_jobs(text: str, jobs: Sequence[JobRecord]) -> dict[str, list[str]]:
    # A name comes before the cards, so one that imitates a field is taken out first.
    for name in {job.name for job in jobs if re.search(r"\s\w+=", job.name)}:
        text = text.replace(f" JobName={name} ", " ")
    records = defaultdict(list)
    for record in _JOB_START.split(text)[1:]:
        records[record[len("JobId=") : record.index(" ")]].append(record)
    return records


def parse_slots(record: str, node_list: str) -> tuple[Slot, ...]:
    own_nodes = set(expand_hosts(node_list))
    return tuple(
        Slot(node, index)
        for hosts, detail in _ALLOCATION.findall(record.partition(" MinCPUsNode=")[0])
        for node in expand_hosts(hosts)
        if node in own_nodes
        for index in sorted(cards_in(detail))
    )
