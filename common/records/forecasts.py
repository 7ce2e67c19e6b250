"""What a job is expected to need."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum


class Basis(StrEnum):
    OWN_RUNS = "own runs"  # measured by an agent: the only history that may cause trimming
    RELATIVES = "relatives"
    IMPORTED = "imported history"


@dataclass(frozen=True, slots=True)
class Estimate:
    point: float
    bound: float  # an upper bound
    runs: int
    basis: Basis


@dataclass(frozen=True, slots=True, kw_only=True)
class Forecast:
    """Each part is `None` where the history does not support an answer."""

    runtime_s: Estimate | None = None
    gpu_memory_mib: Estimate | None = None  # of the fullest card
    busy: Estimate | None = None  # of the busiest card, when it had the card to itself
    host_memory_mib: Estimate | None = None
    cpu_cores: Estimate | None = None
    gpus_used: Estimate | None = None  # cards that it ever touched
    runtime_by_gpu_type_s: Mapping[str, float] = field(default_factory=dict)
    runs_to_limit: bool = False  # it usually runs until its time limit
    reserves_pool: bool = False  # its GPU memory is a reservation, not a need
    serves_requests: bool = False
    hosts_ray: bool = False
    suspended: str | None = None  # why it must not be trimmed for now
    last_run_at: float | None = None
