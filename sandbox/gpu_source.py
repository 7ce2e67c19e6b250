"""The agent's view of simulated cards."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from gputrim.common.measure.source import Card, Readings
from gputrim.common.records.samples import DeviceReading, ProcessReading
from gputrim.sandbox.gpu import MODEL, CardState, SimulatedGpu

_IDLE_W, _LIMIT_W = 60.0, 400.0


class SimulatedSource:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._gpus = SimulatedGpu.installed(folder)
        self._last = self._states()

    def read(self) -> Readings:
        before, self._last = self._last, self._states()
        readings = map(_reading, range(len(before)), self._last, before)
        return Readings(tuple(Card(reading) for reading in readings))

    def read_memory(self) -> tuple[DeviceReading, ...]:
        return tuple(map(_reading, range(len(self._gpus)), self._states(), self._last))

    def _states(self) -> list[CardState]:
        states = []
        with _driver_lock(self._folder, fcntl.LOCK_SH):
            for gpu in self._gpus:
                with gpu.state() as card:
                    states.append(card)
        return states


def blocked(folder: Path) -> AbstractContextManager[None]:
    """Readings of these cards hang, as NVML's do on a sick driver. Jobs go on working."""
    return _driver_lock(folder, fcntl.LOCK_EX)


@contextmanager
def _driver_lock(folder: Path, kind: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, kind)
        yield
    finally:
        os.close(descriptor)


def _reading(index: int, card: CardState, before: CardState) -> DeviceReading:
    elapsed_s = max(card["clock_s"] - before["clock_s"], 1e-9)

    def part(now_s: float, before_s: float) -> float:
        return min(max(now_s - before_s, 0.0) / elapsed_s, 1.0)

    busy = part(card["busy_s"], before["busy_s"])
    processes = tuple(
        ProcessReading(
            pid=int(pid),
            memory_mib=entry["mib"],
            busy=part(entry["done_s"], before["processes"].get(pid, {}).get("done_s", 0.0)),
        )
        for pid, entry in card["processes"].items()
    )
    return DeviceReading(
        uuid=card["uuid"],
        gpu_index=index,
        model=MODEL,
        simulated=True,
        memory_total_mib=card["total_mib"],
        memory_mib=sum(entry["mib"] for entry in card["processes"].values()),
        busy=busy,
        memory_busy=busy / 2,
        power_w=_IDLE_W + busy * (_LIMIT_W - _IDLE_W) * 0.8,
        power_limit_w=_LIMIT_W,
        processes=processes,
    )
