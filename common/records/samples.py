"""What an agent reads on a node at one moment."""

from dataclasses import dataclass, field

from gputrim.common.records.jobs import RunKey


@dataclass(frozen=True, slots=True, kw_only=True)
class ProcessReading:
    pid: int
    memory_mib: int | None = None
    busy: float | None = None
    job_id: str | None = None  # None: it belongs to no job that the agent can see


@dataclass(frozen=True, slots=True, kw_only=True)
class DeviceReading:
    """One card or one MIG instance."""

    uuid: str
    gpu_index: int  # the scheduler's number for it on this node
    model: str = ""
    simulated: bool = False
    memory_total_mib: int | None = None
    memory_mib: int | None = None
    busy: float | None = None  # share of the time that some kernel ran
    memory_busy: float | None = None  # share of the time that memory was read or written
    sm_activity: float | None = None
    sm_occupancy: float | None = None
    tensor_activity: float | None = None
    memory_bandwidth: float | None = None  # share of the peak
    power_w: float | None = None
    power_limit_w: float | None = None
    energy_j: float | None = None  # a counter
    temperature_c: float | None = None
    throttle_reasons: tuple[str, ...] | None = None  # only those that slow work down
    xid_errors: tuple[int, ...] = ()
    pcie_mib_s: float | None = None
    nvlink_mib_s: float | None = None
    processes: tuple[ProcessReading, ...] | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class HostReading:
    """One job's processes on one node. Rates cover the time since the last reading."""

    job_id: str
    cpu_cores: float | None = None
    host_memory_mib: int | None = None
    io_mib_s: float | None = None
    work_per_s: dict[str, float] = field(default_factory=dict)  # by unit: samples, tokens, ...
    reserves_pool: bool = False  # it loaded a framework that takes GPU memory up front
    serves_requests: bool = False
    hosts_ray: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeSample:
    sequence: int  # rises by at least one for each sample of a node, across restarts
    at: float
    interval_s: float  # the time that this sample stands for
    devices: tuple[DeviceReading, ...] = ()
    jobs: tuple[HostReading, ...] = ()
    network_mib_s: float | None = None
    infiniband_mib_s: float | None = None
    faults: int = 0  # readings that were discarded
    evicted: tuple[str, ...] = ()  # jobs that the guard stopped for overrunning their share


@dataclass(frozen=True, slots=True, kw_only=True)
class SampleBatch:
    node: str
    after: int  # the sequence that the agent believes the service has reached
    samples: tuple[NodeSample, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Receipt:
    """The agent sends what follows `received`, and may forget what is `saved`."""

    received: int
    saved: int
    at: float  # the service's clock, by which the agent sets its own


@dataclass(frozen=True, slots=True, kw_only=True)
class Moment:
    """One job's part of one node's sample."""

    key: RunKey
    node: str
    at: float
    interval_s: float  # the part of the sample's time that fell within the run
    # One for each of its cards there, holding its own part. A figure that cannot be told apart
    # from a neighbour's is None, and so is every figure of a card that did not answer.
    gpus: tuple[DeviceReading, ...]
    host: HostReading | None = None  # None: it has no process there that the agent can see
    network_mib_s: float | None = None  # the whole node's, InfiniBand included
    shared: bool = False
    evicted: bool = False
