"""GPU readings from NVML. A field or a card that fails costs only that reading."""

import ctypes
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import pynvml as nvml

from gputrim.common.errors import GputrimError
from gputrim.common.measure.nvml_gpm import GpmCounters
from gputrim.common.measure.source import Card, Readings
from gputrim.common.records.samples import DeviceReading, ProcessReading

log = logging.getLogger(__name__)

_MIB = 2**20
_LIST_AGAIN_S = 300  # MIG layouts can change under a running agent
_ALL_LINKS = 0xFFFFFFFF
_ALL_INSTANCES = 0xFFFFFFFF
_MOST_EVENTS = 256
# The card lacks the feature or has nothing to tell; neither is a fault.
_ABSENT = (
    nvml.NVML_SUCCESS,  # pynvml raises this for an empty list of samples
    nvml.NVML_ERROR_NOT_SUPPORTED,
    nvml.NVML_ERROR_NOT_FOUND,
    nvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    nvml.NVML_ERROR_TIMEOUT,
)
_SLOWING = {
    nvml.nvmlClocksEventReasonSwPowerCap: "power cap",
    nvml.nvmlClocksEventReasonHwSlowdown: "hardware slowdown",
    nvml.nvmlClocksEventReasonSwThermalSlowdown: "thermal",
    nvml.nvmlClocksEventReasonHwThermalSlowdown: "hardware thermal",
    nvml.nvmlClocksEventReasonHwPowerBrakeSlowdown: "power brake",
}


@dataclass(slots=True)
class _Device:
    handle: Any
    uuid: str
    model: str
    gpm: GpmCounters | None
    card_address: int | None  # of the whole card's handle, which is how an event names it
    instance_id: int | None  # set for a MIG instance
    position: int = 0
    minor: int | None = None
    nvlink_kib: int | None = None


class NvmlSource:
    def __init__(self) -> None:
        try:
            nvml.nvmlInit()
        except nvml.NVMLError as error:
            raise GputrimError(f"cannot use NVML ({error}); is NVIDIA's driver loaded?") from error
        self._faults = 0
        self._logged: set[tuple[str, int]] = set()
        self._events = self._ask(nvml.nvmlEventSetCreate)
        self._devices: dict[str, _Device] = {}
        self._list_devices()
        self._read_s = time.monotonic()

    def read(self) -> Readings:
        if time.monotonic() - self._listed_s > _LIST_AGAIN_S:
            self._list_devices()
        before_s, self._read_s = self._read_s, time.monotonic()
        elapsed_s = self._read_s - before_s
        events = self._xid_events()
        cards = tuple(self._read(device, elapsed_s, events) for device in self._devices.values())
        faults, self._faults = self._faults, 0
        return Readings(cards, faults)

    def read_memory(self) -> tuple[DeviceReading, ...]:
        return tuple(self._memory(device).reading for device in self._devices.values())

    def _read(self, device: _Device, elapsed_s: float, events: list[Any]) -> Card:
        card = self._memory(device)
        fields: dict[str, Any] = (self._ask(device.gpm.read) if device.gpm else None) or {}
        fields["xid_errors"] = tuple(int(e.eventData) for e in events if _befell(e, device))
        if device.instance_id is None:  # the rest is known only for a whole card
            since_us = int((time.time() - elapsed_s) * 1e6)
            fields |= self._activity(device.handle, since_us) | self._condition(device.handle)
            if "pcie_mib_s" not in fields:
                fields["pcie_mib_s"] = self._pcie_mib_s(device.handle)
            if "nvlink_mib_s" not in fields:
                fields["nvlink_mib_s"] = self._nvlink_mib_s(device, elapsed_s)
            if processes := card.reading.processes:
                fields["processes"] = self._with_busy(processes, device.handle, since_us)
        return replace(card, reading=replace(card.reading, **fields))

    def _memory(self, device: _Device) -> Card:
        handle, ask = device.handle, self._ask
        # The second version (driver 510) leaves out what the driver keeps for itself.
        memory = ask(nvml.nvmlDeviceGetMemoryInfo, handle, nvml.nvmlMemory_v2)
        memory = memory or ask(nvml.nvmlDeviceGetMemoryInfo, handle)
        # By version: on an old driver the plain names raise an error that is no NVMLError.
        computing = self._sizes_mib(nvml.nvmlDeviceGetComputeRunningProcesses_v3, handle)
        drawing: dict[int, int | None] = {}
        if device.instance_id is None:  # a MIG instance cannot draw
            drawing = self._sizes_mib(nvml.nvmlDeviceGetGraphicsRunningProcesses_v3, handle) or {}
        processes = None
        if computing is not None:
            sizes = (drawing | computing).items()
            processes = tuple(ProcessReading(pid=pid, memory_mib=mib) for pid, mib in sizes)
        reading = DeviceReading(
            uuid=device.uuid,
            gpu_index=device.position,
            model=device.model,
            memory_total_mib=memory.total // _MIB if memory else None,
            memory_mib=_mib(memory.used) if memory else None,
            processes=processes,
        )
        return Card(reading, device.minor, frozenset(drawing).difference(computing or ()))

    def _sizes_mib(self, listing: Callable[..., Any], handle: Any) -> dict[int, int | None] | None:
        running = self._ask(listing, handle)
        # Early 535 drivers write longer entries than pynvml reads, and the second pid is then 0.
        if running is None or not all(process.pid for process in running):
            return None
        return {process.pid: _mib(process.usedGpuMemory) for process in running}

    def _with_busy(
        self, processes: Collection[ProcessReading], handle: Any, since_us: int
    ) -> tuple[ProcessReading, ...]:
        """NVML lists those that ran, and at times rubbish. If none ran, nothing is claimed."""
        percents = defaultdict(list)
        for sample in self._ask(nvml.nvmlDeviceGetProcessUtilization, handle, since_us) or ():
            percents[sample.pid].append(sample.smUtil)
        if not any(process.pid in percents for process in processes):
            return tuple(processes)
        return tuple(replace(p, busy=fmean(percents.get(p.pid, [0])) / 100) for p in processes)

    def _activity(self, handle: Any, since_us: int) -> dict[str, float]:
        now = self._ask(nvml.nvmlDeviceGetUtilizationRates, handle)
        kernels, memory = nvml.NVML_GPU_UTILIZATION_SAMPLES, nvml.NVML_MEMORY_UTILIZATION_SAMPLES
        shares = {
            "busy": self._mean(handle, kernels, since_us, now and now.gpu),
            "memory_busy": self._mean(handle, memory, since_us, now and now.memory),
        }
        return {name: share for name, share in shares.items() if share is not None}

    def _condition(self, handle: Any) -> dict[str, Any]:
        ask = self._ask
        limit_mw = ask(nvml.nvmlDeviceGetEnforcedPowerLimit, handle)
        return {
            "power_w": _scaled(ask(nvml.nvmlDeviceGetPowerUsage, handle), 1000),
            "power_limit_w": _scaled(limit_mw, 1000),
            "energy_j": _scaled(ask(nvml.nvmlDeviceGetTotalEnergyConsumption, handle), 1000),
            "temperature_c": ask(nvml.nvmlDeviceGetTemperature, handle, nvml.NVML_TEMPERATURE_GPU),
            "throttle_reasons": self._throttle_reasons(handle, limit_mw),
        }

    def _throttle_reasons(self, handle: Any, limit_mw: int | None) -> tuple[str, ...] | None:
        reasons = self._ask(nvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
        if reasons is None:  # its name before driver 535
            reasons = self._ask(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle)
        if reasons is None:
            return None
        if reasons & nvml.nvmlClocksEventReasonSwPowerCap:
            # A healthy card at full load sits at its rated power. Only a lowered limit slows it.
            rated_mw = self._ask(nvml.nvmlDeviceGetPowerManagementDefaultLimit, handle)
            if not (limit_mw and rated_mw and limit_mw < rated_mw):
                reasons &= ~nvml.nvmlClocksEventReasonSwPowerCap
        return tuple(name for bit, name in _SLOWING.items() if reasons & bit)

    def _mean(self, handle: Any, kind: int, since_us: int, now_percent: int | None) -> float | None:
        """The plain reading covers under a second, so the driver's buffer of them is averaged."""
        _, samples = self._ask(nvml.nvmlDeviceGetSamples, handle, kind, since_us) or (None, ())
        percents = [sample.sampleValue.uiVal for sample in samples]
        if now_percent is not None:
            percents.append(now_percent)
        return fmean(percents) / 100 if percents else None

    def _pcie_mib_s(self, handle: Any) -> float | None:
        directions = (nvml.NVML_PCIE_UTIL_TX_BYTES, nvml.NVML_PCIE_UTIL_RX_BYTES)
        kib_s = [self._ask(nvml.nvmlDeviceGetPcieThroughput, handle, way) for way in directions]
        return None if None in kib_s else sum(kib_s) / 1024

    def _nvlink_mib_s(self, device: _Device, elapsed_s: float) -> float | None:
        counters = [
            (nvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, _ALL_LINKS),
            (nvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX, _ALL_LINKS),
        ]
        values = self._ask(nvml.nvmlDeviceGetFieldValues, device.handle, counters)
        before, device.nvlink_kib = device.nvlink_kib, None
        if values is None or any(value.nvmlReturn != nvml.NVML_SUCCESS for value in values):
            return None
        device.nvlink_kib = now = sum(int(value.value.ullVal) for value in values)
        return None if before is None or now < before else (now - before) / 1024 / elapsed_s

    def _xid_events(self) -> list[Any]:
        events: list[Any] = []
        while self._events and len(events) < _MOST_EVENTS:
            if (event := self._ask(nvml.nvmlEventSetWait, self._events, 0)) is None:
                break
            events.append(event)
        return events

    def _list_devices(self) -> None:
        self._listed_s = time.monotonic()
        cards = [self._card(index) for index in range(self._ask(nvml.nvmlDeviceGetCount) or 0)]
        has_mig = any(device.instance_id is not None for card in cards for device in card or ())
        devices: dict[str, _Device] = {}
        for index, card in enumerate(cards):
            if card is None and has_mig:
                break  # how many instances it held is unknown, and so is every later position
            for device in card or ():
                # With MIG, schedulers number instances in order, and minors no longer say which.
                device.position = len(devices) if has_mig else index
                minor = None if has_mig else self._ask(nvml.nvmlDeviceGetMinorNumber, device.handle)
                device.minor, devices[device.uuid] = minor, device
        for uuid, gone in self._devices.items():
            if uuid not in devices and gone.gpm:
                self._ask(gone.gpm.close)
        self._devices = devices

    def _card(self, index: int) -> list[_Device] | None:
        """The card, or its MIG instances."""
        handle = self._ask(nvml.nvmlDeviceGetHandleByIndex, index)
        uuid = self._ask(nvml.nvmlDeviceGetUUID, handle) if handle else None
        if not uuid:
            return None
        known = {device.card_address for device in self._devices.values()}
        if self._events and _address(handle) not in known:
            xid = nvml.nvmlEventTypeXidCriticalError
            self._ask(nvml.nvmlDeviceRegisterEvents, handle, xid, self._events)
        mode = self._ask(nvml.nvmlDeviceGetMigMode, handle)
        if not mode or mode[0] != nvml.NVML_DEVICE_MIG_ENABLE:
            return [self._device(uuid, handle, handle)]
        instances = []
        for slot in range(self._ask(nvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0):
            if instance := self._ask(nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot):
                name = self._ask(nvml.nvmlDeviceGetUUID, instance)
                instance_id = self._ask(nvml.nvmlDeviceGetGpuInstanceId, instance)
                if not name or instance_id is None:
                    return None
                instances.append(self._device(name, instance, handle, instance_id))
        return instances

    def _device(self, uuid: str, handle: Any, card: Any, instance_id: int | None = None) -> _Device:
        if known := self._devices.get(uuid):
            known.handle, known.card_address = handle, _address(card)
            return known
        model = self._ask(nvml.nvmlDeviceGetName, handle) or ""
        gpm = self._ask(GpmCounters.open, card, instance_id)
        return _Device(handle, uuid, model, gpm, _address(card), instance_id)

    def _ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except nvml.NVMLError as error:
            if error.value not in _ABSENT:
                self._faults += 1
                if (fault := (function.__qualname__, error.value)) not in self._logged:
                    log.warning("NVML's %s failed: %s", function.__qualname__, error)
                self._logged.add(fault)
            return None


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def _befell(event: Any, device: _Device) -> bool:
    """Asks the card nothing, since the worst Xid is that it no longer answers."""
    on_it = event.gpuInstanceId in (_ALL_INSTANCES, device.instance_id)
    return _address(event.device) == device.card_address and (on_it or device.instance_id is None)


def _mib(size_bytes: int | None) -> int | None:
    return None if size_bytes is None else -(-size_bytes // _MIB)


def _scaled(value: int | None, divisor: int) -> float | None:
    return None if value is None else value / divisor
