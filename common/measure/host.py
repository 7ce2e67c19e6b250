"""What jobs use on the host, which explains a starved GPU and tells a pause from idleness."""

import os
import re
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from gputrim.common.measure.finder import LocalJob
from gputrim.common.measure.work import WorkMeter
from gputrim.common.records.samples import HostReading

_MIB = 2**20
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_INFINIBAND = Path("/sys/class/infiniband")
_VIRTUAL_INTERFACES = Path("/sys/devices/virtual/net")
_LOOK_AGAIN_S = 600

# Found in a process's command line, or among the libraries that it has loaded.
_POOL_COMMAND = re.compile(rb"vllm|sglang", re.IGNORECASE)
# Each with the setting that stops it from reserving memory, if there is one.
_POOL_LIBRARIES = {
    b"/vllm/": None,
    b"/sgl_kernel/": None,
    b"/jaxlib/": re.compile(rb"(?i)XLA_PYTHON_CLIENT_(PREALLOCATE=false|ALLOCATOR=platform)"),
    b"/libtensorflow_framework": re.compile(rb"TF_FORCE_GPU_ALLOW_GROWTH=true"),
}
_SERVER_COMMAND = re.compile(
    rb"(vllm|sglang|ollama)\0serve|\.api_server|sglang\.launch_server|tritonserver|llama-server"
    rb"|text-generation-(launcher|server)|torchserve|ray::ServeReplica"
)
_RAY_COMMAND = re.compile(rb"^[^\0]*/raylet\0")


@dataclass(slots=True)
class _Process:
    parent_pid: int
    started_ticks: int
    cpu_s: float
    io_bytes: int | None
    memory_bytes: int
    seen_at: float = 0.0
    looked_at: float = 0.0
    reserves_pool: bool = False
    serves_requests: bool = False
    hosts_ray: bool = False


class HostMeter:
    """Reads /proc itself: two small files a process, where psutil opens five."""

    def __init__(self) -> None:
        self._processes: dict[int, _Process] = {}
        self._work = WorkMeter()
        self._traffic_bytes = _traffic_bytes()

    def jobs(
        self, jobs: Sequence[LocalJob], gpu_pids: set[int], interval_s: float, now: float
    ) -> tuple[HostReading, ...]:
        before = self._processes
        self._processes = {pid: read for job in jobs for pid in job.pids if (read := _read(pid))}
        _pass_to_heirs(before, self._processes)
        readings = []
        for job in jobs:
            pairs = []
            for pid in job.pids & self._processes.keys():
                process, earlier = self._processes[pid], before.get(pid)
                if earlier and earlier.started_ticks != process.started_ticks:
                    earlier = None
                _recognise(pid, process, earlier, now, on_gpu=pid in gpu_pids)
                pairs.append((process, earlier))
            if pairs:
                readings.append(self._reading(job, pairs, interval_s, now))
        return tuple(readings)

    def traffic_mib_s(self, interval_s: float) -> list[float | None]:
        """The node's network and its InfiniBand."""
        before, self._traffic_bytes = self._traffic_bytes, _traffic_bytes()
        return [
            None if new is None or old is None or new < old else (new - old) / _MIB / interval_s
            for new, old in zip(self._traffic_bytes, before, strict=True)
        ]

    def _reading(
        self,
        job: LocalJob,
        pairs: list[tuple[_Process, _Process | None]],
        interval_s: float,
        now: float,
    ) -> HostReading:
        # A process first seen now counts in full only if it also began since the last sample.
        recent_ticks = (_uptime_s() - 2 * interval_s) * _TICKS_PER_S
        comparable = [(new, old) for new, old in pairs if old or new.started_ticks >= recent_ticks]
        cpu_s = sum(max(new.cpu_s - (old.cpu_s if old else 0), 0) for new, old in comparable)
        io_bytes = [
            max(new.io_bytes - ((old.io_bytes or 0) if old else 0), 0)
            for new, old in comparable
            if new.io_bytes is not None
        ]
        processes = [process for process, _ in pairs]
        return HostReading(
            job_id=job.job_id,
            cpu_cores=round(cpu_s / interval_s, 3) if comparable else None,
            host_memory_mib=sum(process.memory_bytes for process in processes) // _MIB,
            io_mib_s=round(sum(io_bytes) / _MIB / interval_s, 4) if io_bytes else None,
            work_per_s=self._work.rates(job, now),
            reserves_pool=any(process.reserves_pool for process in processes),
            serves_requests=any(process.serves_requests for process in processes),
            hosts_ray=any(process.hosts_ray for process in processes),
        )


def _read(pid: int) -> _Process | None:
    fields = _proc(pid, "stat").rpartition(b") ")[2].split()
    if not fields:
        return None
    io = _proc(pid, "io").split()
    return _Process(
        parent_pid=int(fields[1]),
        started_ticks=int(fields[19]),
        # Children that it has waited for count too, so that a loop of short commands is seen.
        cpu_s=sum(map(int, fields[11:15])) / _TICKS_PER_S,
        # rchar and wchar, since block I/O leaves out network file systems and downloads.
        io_bytes=int(io[1]) + int(io[3]) if io else None,
        memory_bytes=int(fields[21]) * _PAGE_BYTES,
    )


def _pass_to_heirs(before: dict[int, _Process], after: dict[int, _Process]) -> None:
    """A child's totals move to its parent when it ends. What was counted must not count again."""
    ended = {pid: process for pid, process in before.items() if pid not in after}
    for process in ended.values():
        heir_pid = process.parent_pid
        for _ in ended:
            if heir_pid not in ended:
                break
            heir_pid = ended[heir_pid].parent_pid
        if heir_pid in after and (heir := before.get(heir_pid)):
            heir.cpu_s += process.cpu_s
            if heir.io_bytes is not None:
                heir.io_bytes += process.io_bytes or 0


def _recognise(
    pid: int, process: _Process, earlier: _Process | None, now: float, *, on_gpu: bool
) -> None:
    """Looks often at a young process and seldom at an old one: its library list is long."""
    process.seen_at = earlier.seen_at if earlier else now
    if earlier:
        process.looked_at, process.reserves_pool = earlier.looked_at, earlier.reserves_pool
        process.serves_requests, process.hosts_ray = earlier.serves_requests, earlier.hosts_ray
        if now - earlier.looked_at < min(earlier.looked_at - earlier.seen_at, _LOOK_AGAIN_S):
            return
    command = _proc(pid, "cmdline")
    process.looked_at = now
    process.serves_requests |= bool(_SERVER_COMMAND.search(command))
    process.hosts_ray |= bool(_RAY_COMMAND.search(command))
    if on_gpu and not process.reserves_pool:
        process.reserves_pool = bool(_POOL_COMMAND.search(command)) or _loads_pool_library(pid)


def _loads_pool_library(pid: int) -> bool:
    libraries = _proc(pid, "maps")
    return any(
        library in libraries and not (cure and cure.search(_proc(pid, "environ")))
        for library, cure in _POOL_LIBRARIES.items()
    )


def _proc(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
            return file.read()
    except OSError:
        return b""


def _uptime_s() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _traffic_bytes() -> tuple[int | None, int | None]:
    network = _total(
        counters.bytes_recv + counters.bytes_sent
        for name, counters in psutil.net_io_counters(pernic=True).items()
        if not (_VIRTUAL_INTERFACES / name).exists()
    )
    infiniband = None
    with suppress(OSError, ValueError):
        counters = _INFINIBAND.glob("*/ports/*/counters/port_[rx]*_data")
        infiniband = _total(4 * int(path.read_bytes()) for path in counters)  # 32-bit words
    return network, infiniband


def _total(values: Iterable[int]) -> int | None:
    listed = list(values)
    return sum(listed) if listed else None
