"""Shares cap nothing, so on a full card the trimmed job that overran its share gives way."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gputrim.common.measure.finder import LocalJob
from gputrim.common.records.samples import DeviceReading


@dataclass(frozen=True, slots=True)
class Overrun:
    job: LocalJob
    gpu_pids: tuple[int, ...]
    excess_mib: int


def is_short(device: DeviceReading, full_above: float) -> bool:
    if device.memory_mib is None or not device.memory_total_mib:
        return False
    return device.memory_mib > full_above * device.memory_total_mib


def overruns(
    devices: Iterable[DeviceReading], jobs: Sequence[LocalJob], full_above: float
) -> list[Overrun]:
    """At most one job a card: the furthest over its share.

    It gives way even when alone, since the scheduler would go on sending neighbours to the card.
    """
    found = []
    for device in devices:
        if not is_short(device, full_above):
            continue
        processes = device.processes or ()
        candidates = []
        for job in jobs:
            own = [process for process in processes if process.pid in job.pids]
            if job.share_mib is not None and own:
                excess_mib = sum(process.memory_mib or 0 for process in own) - job.share_mib
                candidates.append(Overrun(job, tuple(p.pid for p in own), excess_mib))
        worst = max(candidates, key=lambda overrun: overrun.excess_mib, default=None)
        if worst and worst.excess_mib > 0:
            found.append(worst)
    return found
