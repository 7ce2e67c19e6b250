"""The running sums of one run, from which its summary and timeline are read."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

from gputrim.common.measure.track import Track
from gputrim.common.records.jobs import Job, Slot
from gputrim.common.records.runs import (
    GPU_SERIES,
    HOST_SERIES,
    GpuUsage,
    Origin,
    Series,
    Timeline,
    Usage,
)
from gputrim.common.records.samples import DeviceReading, Moment

_MOST_XIDS = 16
_MOST_UNITS = 8


@dataclass(slots=True)
class _GpuMeter:
    track: Track
    uuid: str = ""
    model: str = ""
    memory_total_mib: int | None = None
    peak_memory_mib: int | None = None
    peak_busy: float | None = None
    covered_s: float = 0.0
    measured_s: float = 0.0
    busy_s: float = 0.0
    idle_s: float = 0.0
    energy_j: float | None = None
    last_energy_j: float | None = None
    xid_errors: tuple[int, ...] = ()

    def add(self, gpu: DeviceReading, from_s: float, to_s: float) -> None:
        interval_s = to_s - from_s
        if gpu.uuid:
            self.uuid, self.model = gpu.uuid, gpu.model
            self.memory_total_mib = gpu.memory_total_mib or self.memory_total_mib
        if gpu.memory_mib is not None:
            self.covered_s += interval_s
            self.peak_memory_mib = max(self.peak_memory_mib or 0, gpu.memory_mib)
        if gpu.busy is not None:
            self.measured_s += interval_s
            self.busy_s += gpu.busy * interval_s
            self.idle_s += interval_s if gpu.busy == 0 else 0
            self.peak_busy = max(self.peak_busy or 0.0, gpu.busy)
        self._add_energy(gpu, interval_s)
        if gpu.xid_errors:
            self.xid_errors = tuple(sorted({*self.xid_errors, *gpu.xid_errors}))[:_MOST_XIDS]
        has_power = gpu.power_w is not None and gpu.power_limit_w
        row = (
            gpu.busy,
            gpu.memory_mib,
            gpu.memory_busy,
            gpu.sm_activity,
            gpu.sm_occupancy,
            gpu.tensor_activity,
            gpu.memory_bandwidth,
            (gpu.power_w or 0) / (gpu.power_limit_w or 1) if has_power else None,
            None if gpu.throttle_reasons is None else float(bool(gpu.throttle_reasons)),
            gpu.pcie_mib_s,
            gpu.nvlink_mib_s,
        )
        self.track.add(from_s, to_s, row)

    def _add_energy(self, gpu: DeviceReading, interval_s: float) -> None:
        before_j, self.last_energy_j = self.last_energy_j, gpu.energy_j
        if before_j is not None and gpu.energy_j is not None and gpu.energy_j >= before_j:
            self.energy_j = (self.energy_j or 0) + gpu.energy_j - before_j
        elif gpu.power_w is not None:
            self.energy_j = (self.energy_j or 0) + gpu.power_w * interval_s

    def usage(self, slot: Slot) -> GpuUsage:
        return GpuUsage(
            node=slot.node,
            gpu_index=slot.gpu_index,
            uuid=self.uuid,
            model=self.model,
            memory_total_mib=self.memory_total_mib,
            peak_memory_mib=self.peak_memory_mib,
            mean_busy=round(self.busy_s / self.measured_s, 5) if self.measured_s else None,
            peak_busy=self.peak_busy,
            measured_s=round(self.measured_s, 3),
            idle_s=round(self.idle_s, 3),
            energy_j=None if self.energy_j is None else round(self.energy_j, 1),
            xid_errors=self.xid_errors,
        )


@dataclass(slots=True)
class _NodeMeter:
    track: Track
    gpus: dict[int, _GpuMeter] = field(default_factory=dict)
    cpu_s: float = 0.0
    cpu_measured_s: float = 0.0
    peak_memory_mib: int | None = None


@dataclass(slots=True)
class Meter:
    nodes: dict[str, _NodeMeter] = field(default_factory=dict)
    work: dict[str, float] = field(default_factory=dict)  # its first unit is the one drawn
    last_at: float = 0.0
    simulated: bool = False
    shared: bool = False
    evicted: bool = False
    reserves_pool: bool = False
    serves_requests: bool = False
    hosts_ray: bool = False

    def add(self, moment: Moment, sample_interval_s: float) -> None:
        to_s = moment.at - moment.key.started_at
        from_s = to_s - moment.interval_s
        step_s = 2.0 ** round(math.log2(sample_interval_s))
        node = self.nodes.get(moment.node)
        if node is None:
            track = Track(step_s, len(HOST_SERIES), HOST_SERIES.index("host_memory_mib"))
            node = self.nodes[moment.node] = _NodeMeter(track)
        for gpu in moment.gpus:
            if gpu.gpu_index not in node.gpus:
                node.gpus[gpu.gpu_index] = _new_gpu_meter(step_s)
            node.gpus[gpu.gpu_index].add(gpu, from_s, to_s)
            self.simulated |= gpu.simulated
        self.last_at = max(self.last_at, moment.at)
        self.shared |= moment.shared
        self.evicted |= moment.evicted
        if not (host := moment.host):
            return
        self.reserves_pool |= host.reserves_pool
        self.serves_requests |= host.serves_requests
        self.hosts_ray |= host.hosts_ray
        if host.cpu_cores is not None:
            node.cpu_s += host.cpu_cores * moment.interval_s
            node.cpu_measured_s += moment.interval_s
        if host.host_memory_mib is not None:
            node.peak_memory_mib = max(node.peak_memory_mib or 0, host.host_memory_mib)
        for unit, rate in host.work_per_s.items():
            if unit in self.work or len(self.work) < _MOST_UNITS:
                self.work[unit] = self.work.get(unit, 0) + rate * moment.interval_s
        drawn = host.work_per_s.get(next(iter(self.work), ""))
        row = (host.cpu_cores, host.host_memory_mib, host.io_mib_s, moment.network_mib_s, drawn)
        node.track.add(from_s, to_s, row)

    def usage(self, job: Job) -> Usage | None:
        gpus = self._gpus(job)
        if not self.nodes or not gpus:
            return None
        card_s = len(gpus) * ((job.ended_at or self.last_at) - job.key.started_at)
        covered_s = sum(meter.covered_s for meter in gpus.values())
        nodes = self.nodes.values()
        cores = [node.cpu_s / node.cpu_measured_s for node in nodes if node.cpu_measured_s]
        peaks = [node.peak_memory_mib for node in nodes if node.peak_memory_mib is not None]
        return Usage(
            origin=Origin.SIMULATED if self.simulated else Origin.MEASURED,
            gpus=tuple(meter.usage(slot) for slot, meter in gpus.items()),
            coverage=round(min(covered_s / card_s, 1.0), 4) if card_s > 0 else 0.0,
            shared=self.shared,
            mean_cpu_cores=round(sum(cores), 3) if cores else None,
            peak_host_memory_mib=sum(peaks) if peaks else None,
            work=dict(self.work),
            reserves_pool=self.reserves_pool,
            serves_requests=self.serves_requests,
            hosts_ray=self.hosts_ray,
            evicted=self.evicted,
        )

    def timeline(self, job: Job) -> Timeline | None:
        if not self.nodes:
            return None
        gpu_tracks = [meter.track for meter in self._gpus(job).values()]
        host_tracks = [node.track for node in self.nodes.values()]
        step_s = max(track.step_s for track in gpu_tracks + host_tracks)
        gpus = [track.columns(step_s) for track in gpu_tracks]
        hosts = [track.columns(step_s) for track in host_tracks]
        steps = max(len(columns[0]) for columns in gpus + hosts)
        host = [_summed(per_node) for per_node in zip(*hosts, strict=True)]
        return Timeline(
            started_at=job.key.started_at,
            step_s=step_s,
            gpus=tuple(_named(GPU_SERIES, columns, steps) for columns in gpus),
            host=_named(HOST_SERIES, host, steps),
            work_unit=next(iter(self.work), None),
        )

    def _gpus(self, job: Job) -> dict[Slot, _GpuMeter]:
        """Every card that it was given, measured or not."""
        seen = {
            Slot(name, index): meter
            for name, node in self.nodes.items()
            for index, meter in node.gpus.items()
        }
        finest_s = min((node.track.step_s for node in self.nodes.values()), default=1.0)
        return {slot: seen.get(slot) or _new_gpu_meter(finest_s) for slot in job.slots or seen}


def _new_gpu_meter(step_s: float) -> _GpuMeter:
    return _GpuMeter(Track(step_s, len(GPU_SERIES), GPU_SERIES.index("memory_mib")))


def _summed(per_node: Iterable[list[float]]) -> list[float]:
    steps = zip_longest(*per_node, fillvalue=math.nan)
    known = ([value for value in step if not math.isnan(value)] for step in steps)
    return [sum(values) if values else math.nan for values in known]


def _named(names: Sequence[str], columns: list[list[float]], steps: int) -> dict[str, Series]:
    return {
        name: (
            *(None if math.isnan(value) else round(value, 4) for value in column),
            *[None] * (steps - len(column)),
        )
        for name, column in zip(names, columns, strict=True)
    }
