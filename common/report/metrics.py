"""The cluster as Prometheus gauges. No label takes unbounded values."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from gputrim.common.config.root import Config
from gputrim.common.records.jobs import Snapshot
from gputrim.common.records.samples import DeviceReading, NodeSample
from gputrim.common.report.phases import mean
from gputrim.common.report.text import printable
from gputrim.common.report.top import JobNow, is_fresh, types_now

_OTHER = "(other)"
_MIB = 2**20

Samples = Iterable[tuple[Sequence[str], float | None]]

# The end of the name, the field of DeviceReading, its factor to the base unit, and the help text.
_DEVICE_GAUGES = (
    ("busy_ratio", "busy", 1, "Share of the time that some kernel ran."),
    ("sm_activity_ratio", "sm_activity", 1, "Share of the SMs at work."),
    ("sm_occupancy_ratio", "sm_occupancy", 1, "Resident warps, as a share of the most."),
    ("tensor_activity_ratio", "tensor_activity", 1, "Share of the time that tensor cores worked."),
    ("memory_bandwidth_ratio", "memory_bandwidth", 1, "Share of the peak memory bandwidth."),
    ("memory_used_bytes", "memory_mib", _MIB, "GPU memory in use."),
    ("memory_size_bytes", "memory_total_mib", _MIB, "GPU memory in all."),
    ("power_watts", "power_w", 1, "Power drawn."),
    ("temperature_celsius", "temperature_c", 1, "Temperature."),
    ("pcie_bytes_per_second", "pcie_mib_s", _MIB, "PCIe traffic."),
    ("nvlink_bytes_per_second", "nvlink_mib_s", _MIB, "NVLink traffic."),
)


@lru_cache(2**14)
def label(text: str) -> str:
    return printable(text)[:100]


def gauge(name: str, meaning: str, labels: Sequence[str], samples: Samples) -> Metric:
    """Samples with equal labels add up. One that was not measured is left out."""
    sums: dict[tuple[str, ...], float] = defaultdict(float)
    for values, value in samples:
        if value is not None:
            sums[tuple(map(label, values))] += value
    family = GaugeMetricFamily(f"gputrim_{name}", meaning, labels=labels)
    for values, value in sums.items():
        family.add_metric(values, value)
    return family


def counter(name: str, meaning: str, value: float) -> Metric:
    return CounterMetricFamily(f"gputrim_{name}", meaning, value)


def cluster_metrics(snapshot: Snapshot, jobs: Sequence[JobNow], config: Config) -> Iterator[Metric]:
    yield gauge(
        "gpus",
        "GPUs that are allocated, unallocated or unavailable. A share counts as that share.",
        ("gpu_type", "state"),
        (
            ((one.gpu_type, state), getattr(one, f"{state}_gpus"))
            for one in types_now(snapshot)
            for state in ("allocated", "unallocated", "unavailable")
        ),
    )
    partitions = {name for node in snapshot.nodes for name in node.partitions or ("",)}
    yield gauge(
        "allocated_gpus",
        "Allocated GPUs that are effective, wasted or not_measured.",
        ("partition", "use"),
        _by_use(jobs, lambda one: one.job.partition, always=partitions),
    )
    yield gauge(
        "wasted_cost_per_second",
        "The price of the GPUs that are wasted now.",
        ("currency",),
        [((config.prices.currency,), sum(one.wasted_per_hour or 0 for one in jobs) / 3600)],
    )
    yield gauge(
        "running_jobs",
        "Running GPU jobs, by what they are doing.",
        ("activity",),
        (((one.activity or "not measured",), 1) for one in jobs),
    )
    waiting = [job for job in snapshot.pending if not job.blocked]
    yield gauge(
        "waiting_gpus",
        "GPUs that pending jobs could use now.",
        (),
        [((), sum(job.held.gpus for job in waiting))],
    )
    yield gauge(
        "longest_wait_seconds",
        "The age of the oldest job that waits for resources.",
        (),
        [((), max((snapshot.at - job.submitted_at for job in waiting), default=0))],
    )


def owner_metrics(jobs: Sequence[JobNow], config: Config) -> Iterator[Metric]:
    """`jobs` come worst first."""
    for owner in ("user", "account"):
        yield _owner_gauge(owner, jobs, config.report.max_owner_series)
    worst = jobs[: config.report.max_job_series]
    labels = ("job_id", "user")
    yield gauge(
        "job_busy_ratio",
        "A job's mean over its GPUs. Only with report.max_job_series.",
        labels,
        (((one.job.display_id, one.job.user), mean(one.busy)) for one in worst),
    )
    yield gauge(
        "job_memory_used_bytes",
        "A job's memory on its fullest GPU. Only with report.max_job_series.",
        labels,
        (
            ((one.job.display_id, one.job.user), one.memory_mib and one.memory_mib * _MIB)
            for one in worst
        ),
    )


def device_metrics(
    snapshot: Snapshot, samples: Mapping[str, NodeSample], config: Config, now: float
) -> Iterator[Metric]:
    yield gauge(
        "node_last_sample_timestamp_seconds",
        "When each GPU node that is up last sent a sample; 0 if it has not since the start.",
        ("node",),
        (
            ((name,), samples[name].at if name in samples else 0)
            for name in {node.name for node in snapshot.nodes if node.gpus and node.available}
        ),
    )
    devices: list[tuple[tuple[str, str], DeviceReading]] = [
        ((node, str(device.gpu_index)), device)
        for node, sample in samples.items()
        if is_fresh(sample.at, config, now)
        for device in sample.devices
    ]
    labels = ("node", "gpu")
    for name, field, factor, meaning in _DEVICE_GAUGES:
        readings = ((place, getattr(device, field)) for place, device in devices)
        scaled = ((place, value and value * factor) for place, value in readings)
        yield gauge(f"gpu_{name}", meaning, labels, scaled)
    yield gauge(
        "gpu_throttled",
        "1 while heat, hardware or a lowered power limit holds the clocks down.",
        labels,
        (
            (place, bool(device.throttle_reasons))
            for place, device in devices
            if device.throttle_reasons is not None
        ),
    )
    yield gauge(
        "gpu_info",
        "What each GPU or MIG instance is.",
        (*labels, "uuid", "model"),
        (((*place, device.uuid, device.model), 1) for place, device in devices),
    )


def _owner_gauge(owner: str, jobs: Sequence[JobNow], most: int) -> Metric:
    held: dict[str, float] = defaultdict(float)
    for one in jobs:
        held[getattr(one.job, owner)] += one.job.held.gpus
    largest = {name for name, _ in Counter(held).most_common(most)}

    def named(one: JobNow) -> str:
        name: str = getattr(one.job, owner)
        return name if name in largest else _OTHER

    meaning = f"Each {owner}'s GPUs that are effective, wasted or not_measured."
    return gauge(f"{owner}_gpus", meaning, (owner, "use"), _by_use(jobs, named))


def _by_use(
    jobs: Sequence[JobNow], group: Callable[[JobNow], str], always: Iterable[str] = ()
) -> Samples:
    uses = ("effective", "wasted", "not_measured")
    yield from (((name, use), 0) for name in always for use in uses)
    yield from (((group(one), use), getattr(one, f"{use}_gpus")) for one in jobs for use in uses)
