"""The small notations in Slurm's output. Standard library only, so that hooks may import it.

A word that stands for no value (`Unknown`, `None`, `UNLIMITED`, ...) gives `None`. Anything else
that cannot be read raises `ValueError`.
"""

import itertools
import math
import re
from dataclasses import dataclass

from gputrim.common.records.jobs import State

NO_VALUE = frozenset(
    {"", "(null)", "n/a", "none", "none assigned", "unknown", "invalid", "not_set"}
    | {"unlimited", "infinite", "partition_limit"}
)
MAX_HOSTS = 1_000_000

_MIB = {"K": 1 / 1024, "M": 1, "G": 1024, "T": 1024**2, "P": 1024**3}
_SIZE = re.compile(r"(\d+(?:\.\d+)?)([KMGTP]?)", re.IGNORECASE)
_DURATION = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?(?:\.\d+)?")
_HOST_PATTERN = re.compile(r"(?:[^,\[\]]|\[[\d,-]+\])+")
_HOST_RANGES = re.compile(r"\[([^\]]+)\]")
_STATE_NAMES = {
    State.PENDING: "PENDING PD REQUEUE_HOLD RH REQUEUE_FED RF RESV_DEL_HOLD RD SPECIAL_EXIT SE "
    "EXPEDITING",
    State.RUNNING: "RUNNING R COMPLETING CG CONFIGURING CF SUSPENDED S STOPPED ST SIGNALING SI "
    "STAGE_OUT SO",
    State.COMPLETED: "COMPLETED CD",
    State.FAILED: "FAILED F",
    State.TIMEOUT: "TIMEOUT TO DEADLINE DL",
    State.OUT_OF_HOST_MEMORY: "OUT_OF_MEMORY OOM",
    State.CANCELLED: "CANCELLED CA REVOKED RV",
    State.INTERRUPTED: "REQUEUED RQ PREEMPTED PR NODE_FAIL NF BOOT_FAIL BF RESIZING RS",
}
_STATES = {name: state for state, names in _STATE_NAMES.items() for name in names.split()}


def is_unset(text: str) -> bool:
    return text.strip().lower() in NO_VALUE


def parse_duration_s(text: str) -> int | None:
    """M, M:S, H:M:S, D-H, D-H:M or D-H:M:S, as `--time` takes them and `squeue` prints them."""
    if is_unset(text):
        return None
    match = _DURATION.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a Slurm duration")
    days, first, second, third = match.groups()
    if days is None and third is None:
        return int(first) * 60 + int(second or 0)
    return int(days or 0) * 86400 + int(first) * 3600 + int(second or 0) * 60 + int(third or 0)


def format_duration(seconds: float) -> str:
    """[D-]HH:MM:SS, rounded up."""
    minutes, rest_s = divmod(math.ceil(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return (f"{days}-" if days else "") + f"{hours:02}:{minutes:02}:{rest_s:02}"


def parse_memory_mib(text: str, *, bare_unit_mib: float = 1) -> int | None:
    """Reads "4000M" or "62.50G", and rounds up. A bare number is MiB in a request."""
    if is_unset(text):
        return None
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a Slurm memory size")
    return math.ceil(float(match[1]) * _MIB.get(match[2].upper(), bare_unit_mib))


def parse_state(text: str) -> State:
    """A long or short name, with whatever follows it: "CANCELLED by 1000", "OUT_OF_ME+"."""
    name = text.strip().partition(" ")[0].upper()
    if name.endswith("+"):  # cut to fit a column
        name = next((full for full in _STATES if full.startswith(name[:-1])), name)
    if name not in _STATES:
        raise ValueError(f"{text!r} is not a Slurm job state")
    return _STATES[name]


def split_tres(text: str) -> dict[str, str]:
    """Reads "cpu=2,gres/gpu:a100=1" as {"cpu": "2", "gres/gpu:a100": "1"}."""
    if is_unset(text):
        return {}
    pairs = [item.partition("=") for item in text.strip().split(",") if item]
    if not all(equals for _, equals, _ in pairs):
        raise ValueError(f"{text!r} is not a TRES list")
    return {name.lower(): value for name, _, value in pairs}


@dataclass(frozen=True, slots=True)
class Tres:
    """Totals over a job's nodes."""

    gpus: int = 0
    shards: int = 0
    gpu_type: str | None = None  # of the GPUs or shards, where there is just one
    cpus: int | None = None
    memory_mib: int | None = None
    nodes: int | None = None


def parse_tres(text: str) -> Tres:
    """ReqTRES, AllocTRES or CfgTRES. GPUs may be listed untyped, by type, or both ways."""
    values = split_tres(text)
    counts = {"gres/gpu": 0, "gres/shard": 0}
    types = set()
    for name, value in values.items():
        kind, _, gpu_type = name.partition(":")
        if gpu_type and kind in counts:
            types.add(gpu_type)
            counts[kind] += parse_count(value)
    counts |= {kind: parse_count(values[kind]) for kind in counts if kind in values}
    return Tres(
        gpus=counts["gres/gpu"],
        shards=counts["gres/shard"],
        gpu_type=types.pop() if len(types) == 1 else None,
        cpus=parse_count(values["cpu"]) if "cpu" in values else None,
        memory_mib=parse_memory_mib(values.get("mem", "")),
        nodes=parse_count(values["node"]) if "node" in values else None,
    )


def parse_count(text: str) -> int:
    """Slurm prints a count of 2048 as "2K"."""
    match = _SIZE.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r} is not a count")
    return round(float(match[1]) * (_MIB[match[2].upper()] * 1024**2 if match[2] else 1))


def expand_hosts(text: str) -> list[str]:
    """Reads "gpu[01-02,7],login" as ["gpu01", "gpu02", "gpu7", "login"]."""
    if is_unset(text):
        return []
    patterns = _HOST_PATTERN.findall(text.strip())
    if ",".join(patterns) != text.strip():
        raise ValueError(f"{text!r} is not a host list")
    hosts: list[str] = []
    for pattern in patterns:
        # Splitting leaves literal text at even places and the inside of brackets at odd ones.
        pieces = enumerate(_HOST_RANGES.split(pattern))
        choices = [expand_ranges(piece) if place % 2 else [piece] for place, piece in pieces]
        if len(hosts) + math.prod(map(len, choices)) > MAX_HOSTS:
            raise ValueError(f"{text!r} names too many hosts")
        hosts += map("".join, itertools.product(*choices))
    return hosts


def expand_ranges(text: str) -> list[str]:
    """Reads "0-2,07" as ["0", "1", "2", "07"]: host numbers, or GRES indices."""
    numbers: list[str] = []
    for part in text.split(","):
        first, _, last = part.partition("-")
        span = range(int(first), int(last or first) + 1)
        if not 0 < len(span) <= MAX_HOSTS - len(numbers):
            raise ValueError(f"{part!r} is not a usable range")
        numbers += (str(number).zfill(len(first)) for number in span)
    return numbers
