"""What a job used: a summary, and a thinned timeline."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from gputrim.common.records.jobs import Job


class Origin(StrEnum):
    """Where figures come from. Only the first two may cause trimming."""

    MEASURED = "measured"
    SIMULATED = "simulated"
    JOBSTATS = "jobstats"  # means and peaks from a JS1: summary
    SACCT = "sacct"  # peaks only


@dataclass(frozen=True, slots=True, kw_only=True)
class GpuUsage:
    """One card over one run. On a shared card these are the job's own part."""

    node: str = ""
    gpu_index: int = 0
    uuid: str = ""
    model: str = ""
    memory_total_mib: int | None = None
    peak_memory_mib: int | None = None
    mean_busy: float | None = None
    peak_busy: float | None = None
    measured_s: float = 0.0  # time for which `busy` is known
    idle_s: float = 0.0  # the part of that in which nothing ran
    energy_j: float | None = None
    xid_errors: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    origin: Origin
    gpus: tuple[GpuUsage, ...] = ()
    coverage: float = 1.0  # share of the run's card-time that samples cover
    shared: bool = False  # another job used one of its cards
    mean_cpu_cores: float | None = None
    peak_host_memory_mib: int | None = None
    work: Mapping[str, float] = field(default_factory=dict)  # totals by unit
    reserves_pool: bool = False
    serves_requests: bool = False
    hosts_ray: bool = False
    evicted: bool = False

    @property
    def peak_gpu_memory_mib(self) -> int | None:
        """Of the fullest card."""
        peaks = (gpu.peak_memory_mib for gpu in self.gpus if gpu.peak_memory_mib is not None)
        return max(peaks, default=None)

    @property
    def mean_busy(self) -> float | None:
        """Over the cards that were measured."""
        means = [gpu.mean_busy for gpu in self.gpus if gpu.mean_busy is not None]
        return sum(means) / len(means) if means else None


@dataclass(frozen=True, slots=True)
class Run:
    """An attempt that started, with whatever is known about its use."""

    job: Job
    usage: Usage | None = None


Series = tuple[float | None, ...]

GPU_SERIES = (
    "busy",
    "memory_mib",  # the peak within a step; all others are means
    "memory_busy",
    "sm_activity",
    "sm_occupancy",
    "tensor_activity",
    "memory_bandwidth",
    "power_share",  # of the card's limit
    "throttled",  # share of the step
    "pcie_mib_s",
    "nvlink_mib_s",
)
HOST_SERIES = ("cpu_cores", "host_memory_mib", "io_mib_s", "network_mib_s", "work_per_s")


@dataclass(frozen=True, slots=True, kw_only=True)
class Timeline:
    """Equal steps from the start of a run. The step doubles as the run grows."""

    started_at: float
    step_s: float
    gpus: tuple[Mapping[str, Series], ...]  # GPU_SERIES, in the order of `Usage.gpus`
    host: Mapping[str, Series]  # HOST_SERIES, summed over nodes
    work_unit: str | None = None
