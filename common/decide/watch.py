"""The signs of work that one attempt has shown, kept in a few numbers for each card and node."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gputrim.common.config.idle import IdleSettings
from gputrim.common.records.jobs import Slot
from gputrim.common.records.samples import DeviceReading, HostReading, Moment

Reading = Mapping[str, float | None]  # by the names in GPU_SERIES or HOST_SERIES

# An idle card that holds a context draws up to 45% of its limit (a T4: 30 of 70 W).
_WORKING_POWER = 0.6
# A stuck collective spins one kernel at 70 to 120 W on a card of 300 to 700 W.
_STUCK_POWER = 0.35
_STUCK_BUSY = 0.95
# Profiling counters and links are never quite still.
_FLOORS = {
    "busy": 0.0,
    "memory_busy": 0.0,
    "sm_activity": 0.001,
    "tensor_activity": 0.001,
    "memory_bandwidth": 0.001,
    "power_share": _WORKING_POWER,
    "pcie_mib_s": 50.0,
    "nvlink_mib_s": 50.0,
}
_MEMORY_STEP_MIB = 64
_MISSING_SHARE = 0.05


@dataclass(slots=True)
class Trace:
    """How long something has been quiet. Time that was not measured does not count as quiet."""

    seen_at: float = 0.0
    interval_s: float = 0.0
    quiet_since: float = 0.0
    missed_s: float = 0.0
    sign_at: float | None = None

    def see(self, at: float, interval_s: float, sign: bool, max_gap_s: float) -> None:
        if at <= self.seen_at:
            self._rewind(at - interval_s)
        gap_s = at - interval_s - self.seen_at
        self.missed_s = max(0.0, self.missed_s + gap_s)
        allowed_s = max_gap_s + _MISSING_SHARE * (at - self.quiet_since)
        if sign:
            self.sign_at = self.quiet_since = at
            self.missed_s = 0.0
        elif gap_s > max_gap_s or self.missed_s > allowed_s:
            self.quiet_since = at - interval_s
            self.missed_s = 0.0
        self.seen_at, self.interval_s = at, interval_s

    @property
    def quiet_s(self) -> float:
        return self.seen_at - self.quiet_since

    def is_fresh(self, now: float, max_gap_s: float) -> bool:
        """What is dated after `now` was seen before a clock moved, and is of unknown age."""
        return -self.interval_s <= now - self.seen_at <= self.interval_s + max_gap_s

    def _rewind(self, to: float) -> None:
        """Samples come again after a restart, and from the past after a clock is set back.

        The two look alike. Going back is right for both, while skipping them would hide work.
        """
        self.seen_at, self.quiet_since = to, min(self.quiet_since, to)
        self.sign_at = self.sign_at and min(self.sign_at, to)


@dataclass(slots=True)
class Part:
    """One card, or the job's processes on one node."""

    activity: Trace = field(default_factory=Trace)
    progress: Trace = field(default_factory=Trace)  # activity that a hung job would not show
    memory_mark_mib: float | None = None
    is_empty: bool = False  # known to hold no memory
    grew_at: float = 0.0
    counted_at: float = 0.0  # when the job's own counter of samples, tokens or requests last rose

    def see(self, at: float, memory_mib: float | None, *, counted: bool = False) -> None:
        """Comes before its traces see the sample. The mark moves in steps, so growth adds up."""
        if at <= self.activity.seen_at:
            self.memory_mark_mib, self.grew_at = None, min(self.grew_at, at)
        self.counted_at = at if counted else min(self.counted_at, at)
        self.is_empty, mark_mib = memory_mib == 0, self.memory_mark_mib
        if memory_mib is None:
            return
        if not mark_mib or not memory_mib or abs(memory_mib - mark_mib) >= _MEMORY_STEP_MIB:
            self.memory_mark_mib = memory_mib
            if mark_mib is not None and memory_mib > mark_mib:
                self.grew_at = at


@dataclass(slots=True)
class Watch:
    cards: dict[str, dict[int, Part]] = field(default_factory=dict)  # by node and index
    hosts: dict[str, Part] = field(default_factory=dict)
    contradicted_at: float | None = None  # one counter said busy and another said idle
    serves_requests: bool = False
    empty: Trace = field(default_factory=Trace)  # a reservation in which nothing runs
    found_on: str | None = None  # the node where its processes were last seen
    found_at: float = 0.0

    def see(self, moment: Moment, settings: IdleSettings, *, may_be_vacant: bool = False) -> None:
        """No process on a node may mean a quiet job, or an agent that cannot find processes.

        It counts as quiet if the job is found on another node, or `may_be_vacant`, but never
        beside a process of the job's on a card.
        """
        node, at, interval_s = moment.node, moment.at, moment.interval_s
        for gpu in moment.gpus:
            self.see_card(Slot(node, gpu.gpu_index), at, interval_s, _of_card(gpu), settings)
        if moment.host:
            self.found_on, self.found_at = node, at
            self.serves_requests |= moment.host.serves_requests
            self.see_host(node, at, interval_s, _of_host(moment.host), settings)
            return
        lately = abs(at - self.found_at) <= interval_s + settings.max_gap_s
        vacant = may_be_vacant or (self.found_on != node and lately)
        if vacant and not any(gpu.processes for gpu in moment.gpus):
            self.see_host(node, at, interval_s, {"cpu_cores": 0, "io_mib_s": 0}, settings)

    def card(self, slot: Slot) -> Part | None:
        return self.cards.get(slot.node, {}).get(slot.gpu_index)

    def see_card(
        self, slot: Slot, at: float, interval_s: float, reading: Reading, settings: IdleSettings
    ) -> None:
        card = self.card(slot) or self.cards.setdefault(slot.node, {}).setdefault(
            slot.gpu_index, Part()
        )
        card.see(at, reading.get("memory_mib"))
        busy, sm_activity = reading.get("busy"), reading.get("sm_activity")
        active = any((reading.get(name) or 0.0) > floor for name, floor in _FLOORS.items())
        if not active and busy is None and sm_activity is None:
            return
        if (sm_activity == 0 and (busy or 0) > 0.5) or (busy == 0 and (sm_activity or 0) > 0.5):
            self.contradicted_at = at
        card.activity.see(at, interval_s, active, settings.max_gap_s)
        card.progress.see(at, interval_s, active and not is_stuck(reading), settings.max_gap_s)

    def see_host(
        self, node: str, at: float, interval_s: float, reading: Reading, settings: IdleSettings
    ) -> None:
        host = self.hosts.get(node) or self.hosts.setdefault(node, Part())
        cpu_cores, io_mib_s = reading.get("cpu_cores"), reading.get("io_mib_s")
        counted = (reading.get("work_per_s") or 0.0) > 0
        host.see(at, reading.get("host_memory_mib"), counted=counted)
        # A rank that waits in a collective spins its CPU, so CPU time alone is not progress.
        progress = counted or (io_mib_s or 0.0) > settings.io_mib_s_above
        active = progress or (cpu_cores or 0.0) > settings.cpu_cores_above
        if active or (cpu_cores is not None and io_mib_s is not None):
            host.activity.see(at, interval_s, active, settings.max_gap_s)
            host.progress.see(at, interval_s, progress, settings.max_gap_s)


def _of_card(gpu: DeviceReading) -> Reading:
    return {
        "busy": gpu.busy,
        "memory_mib": 0 if gpu.processes == () else gpu.memory_mib,  # the rest is the driver's
        "memory_busy": gpu.memory_busy,
        "sm_activity": gpu.sm_activity,
        "tensor_activity": gpu.tensor_activity,
        "memory_bandwidth": gpu.memory_bandwidth,
        "power_share": gpu.power_w / gpu.power_limit_w
        if gpu.power_w and gpu.power_limit_w
        else None,
        "pcie_mib_s": gpu.pcie_mib_s,
        "nvlink_mib_s": gpu.nvlink_mib_s,
    }


def _of_host(host: HostReading) -> Reading:
    return {
        "cpu_cores": host.cpu_cores,
        "host_memory_mib": host.host_memory_mib,
        "io_mib_s": host.io_mib_s,
        "work_per_s": sum(host.work_per_s.values()),
    }


def is_stuck(reading: Reading) -> bool:
    traffic = [reading.get("memory_busy"), reading.get("memory_bandwidth")]
    known = [share for share in traffic if share is not None]
    power = reading.get("power_share")
    return (
        (reading.get("busy") or 0.0) >= _STUCK_BUSY
        and bool(known)
        and max(known) < 0.005
        and power is not None
        and power <= _STUCK_POWER
    )
