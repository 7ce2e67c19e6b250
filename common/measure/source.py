"""What every source of GPU readings looks like, and the range checks that all of them share."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

from gputrim.common.records.samples import DeviceReading


@dataclass(frozen=True, slots=True)
class Card:
    """A reading whose `gpu_index` is still the card's position in the source's own list."""

    reading: DeviceReading
    minor: int | None = None
    # Those of its processes that only draw: a job's renderer, or the node's own display server.
    drawing_pids: frozenset[int] = frozenset()


@dataclass(frozen=True, slots=True)
class Readings:
    cards: tuple[Card, ...]
    faults: int = 0


class GpuSource(Protocol):
    def read(self) -> Readings:
        """Everything, with rates and shares covering the time since the last call."""

    def read_memory(self) -> tuple[DeviceReading, ...]:
        """Only memory and processes: cheap enough for the guard to ask every second."""


_MOST_MIB = 2**22
_HIGHEST = {
    "memory_total_mib": _MOST_MIB,
    "memory_mib": _MOST_MIB,
    "busy": 1,
    "memory_busy": 1,
    "sm_activity": 1,
    "sm_occupancy": 1,
    "tensor_activity": 1,
    "memory_bandwidth": 1,
    "power_w": 10_000,
    "power_limit_w": 10_000,
    "energy_j": 1e15,
    "temperature_c": 200,
    "pcie_mib_s": 1e7,
    "nvlink_mib_s": 1e8,
}


def within_range(reading: DeviceReading) -> tuple[DeviceReading, int]:
    """Drops impossible values, such as the near-2^64 that drivers give for "none"; counts them."""
    dropped: dict[str, Any] = {
        name: None
        for name, highest in _HIGHEST.items()
        if (value := getattr(reading, name)) is not None and not 0 <= value <= highest
    }
    faults = len(dropped)
    processes = []
    for process in reading.processes or ():
        if not 0 <= (process.memory_mib or 0) <= _MOST_MIB:
            process, faults = replace(process, memory_mib=None), faults + 1
        if not 0 <= (process.busy or 0) <= 1:
            process, faults = replace(process, busy=None), faults + 1
        processes.append(process)
    if faults > len(dropped):
        dropped["processes"] = tuple(processes)
    return (replace(reading, **dropped) if dropped else reading), faults
