"""GPU readings from NVML. A field or a card that fails costs only that reading."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import pynvml as nvml

from gputrim.common.errors import GputrimError
from gputrim.common.measure.nvml_gpm import GpmCounters
from gputrim.common.measure.source import Card, Readings
from gputrim.common.records.samples import DeviceReading, ProcessReading

_MIB = 2**20
_LIST_AGAIN_S = 300  # MIG layouts can change under a running agent
_ALL_LINKS = 0xFFFFFFFF
_MOST_EVENTS = 256
# The card lacks the feature or has nothing to tell; neither is a fault.
_ABSENT = (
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
    parent_uuid: str | None = None  # set for a MIG instance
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
        self._events = self._ask(nvml.nvmlEventSetCreate)
        self._devices: dict[str, _Device] = {}
        self._list_devices()
        self._read_at, self._read_s = time.time(), time.monotonic()

    def read(self) -> Readings:
        if time.monotonic() - self._listed_s > _LIST_AGAIN_S:
            self._list_devices()
        since_us, elapsed_s = int(self._read_at * 1e6), time.monotonic() - self._read_s
        self._read_at, self._read_s = time.time(), time.monotonic()
        xids = self._xids()
        cards = tuple(
            Card(self._read(d, since_us, elapsed_s, xids[d.parent_uuid or d.uuid]), d.minor)
            for d in self._devices.values()
        )
        faults, self._faults = self._faults, 0
        return Readings(cards, faults)

    def read_memory(self) -> tuple[DeviceReading, ...]:
        return tuple(DeviceReading(**self._memory(device)) for device in self._devices.values())

    def _read(
        self, device: _Device, since_us: int, elapsed_s: float, xids: list[int]
    ) -> DeviceReading:
        handle, ask = device.handle, self._ask
        fields: dict[str, Any] = (ask(device.gpm.read) if device.gpm else None) or {}
        if device.parent_uuid:  # the rest is known only for the whole card
            return DeviceReading(**self._memory(device), **fields, xid_errors=tuple(xids))

        now = ask(nvml.nvmlDeviceGetUtilizationRates, handle)
        busy = self._mean(handle, nvml.NVML_GPU_UTILIZATION_SAMPLES, since_us, now and now.gpu)
        memory_samples = nvml.NVML_MEMORY_UTILIZATION_SAMPLES
        fields["memory_busy"] = self._mean(handle, memory_samples, since_us, now and now.memory)
        if busy is not None:
            fields["busy"] = busy
        if "pcie_mib_s" not in fields:
            fields["pcie_mib_s"] = self._pcie_mib_s(handle)
        if "nvlink_mib_s" not in fields:
            fields["nvlink_mib_s"] = self._nvlink_mib_s(device, elapsed_s)
        reasons = ask(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle)
        if reasons is not None:
            fields["throttle_reasons"] = tuple(n for bit, n in _SLOWING.items() if reasons & bit)
        return DeviceReading(
            **self._memory(device, since_us),
            **fields,
            power_w=_scaled(ask(nvml.nvmlDeviceGetPowerUsage, handle), 1000),
            power_limit_w=_scaled(ask(nvml.nvmlDeviceGetEnforcedPowerLimit, handle), 1000),
            energy_j=_scaled(ask(nvml.nvmlDeviceGetTotalEnergyConsumption, handle), 1000),
            temperature_c=ask(nvml.nvmlDeviceGetTemperature, handle, nvml.NVML_TEMPERATURE_GPU),
            xid_errors=tuple(xids),
        )

    def _memory(self, device: _Device, busy_since_us: int | None = None) -> dict[str, Any]:
        # The second version of this call leaves out what the driver keeps for itself.
        memory = self._ask(nvml.nvmlDeviceGetMemoryInfo, device.handle, nvml.nvmlMemory_v2)
        running = self._ask(nvml.nvmlDeviceGetComputeRunningProcesses, device.handle)
        processes = None
        if running is not None:
            busy = None
            if running and busy_since_us is not None:
                busy = self._process_busy(device.handle, busy_since_us)
            processes = tuple(
                ProcessReading(
                    pid=process.pid,
                    memory_mib=_mib(process.usedGpuMemory),
                    busy=None if busy is None else busy.get(process.pid, 0.0),
                )
                for process in running
            )
        return {
            "uuid": device.uuid,
            "gpu_index": device.position,
            "model": device.model,
            "memory_total_mib": memory.total // _MIB if memory else None,
            "memory_mib": _mib(memory.used) if memory else None,
            "processes": processes,
        }

    def _process_busy(self, handle: Any, since_us: int) -> dict[int, float] | None:
        """NVML lists only processes that ran. With none listed, nothing is claimed for any."""
        percents = defaultdict(list)
        for sample in self._ask(nvml.nvmlDeviceGetProcessUtilization, handle, since_us) or ():
            if sample.pid:
                percents[sample.pid].append(sample.smUtil)
        return {pid: fmean(values) / 100 for pid, values in percents.items()} or None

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

    def _xids(self) -> defaultdict[str, list[int]]:
        found = defaultdict(list)
        for _ in range(_MOST_EVENTS if self._events else 0):
            if (event := self._ask(nvml.nvmlEventSetWait, self._events, 0)) is None:
                break
            found[self._ask(nvml.nvmlDeviceGetUUID, event.device)].append(int(event.eventData))
        return found

    def _list_devices(self) -> None:
        self._listed_s = time.monotonic()
        cards = [self._card(index) for index in range(self._ask(nvml.nvmlDeviceGetCount) or 0)]
        has_mig = any(device.parent_uuid for card in cards for device in card or ())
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
        if self._events and uuid not in {d.parent_uuid or d.uuid for d in self._devices.values()}:
            xid = nvml.nvmlEventTypeXidCriticalError
            self._ask(nvml.nvmlDeviceRegisterEvents, handle, xid, self._events)
        mode = self._ask(nvml.nvmlDeviceGetMigMode, handle)
        if not mode or mode[0] != nvml.NVML_DEVICE_MIG_ENABLE:
            return [self._device(uuid, handle, handle)]
        instances = []
        for slot in range(self._ask(nvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0):
            if instance := self._ask(nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot):
                if not (name := self._ask(nvml.nvmlDeviceGetUUID, instance)):
                    return None
                instances.append(self._device(name, instance, handle, uuid))
        return instances

    def _device(self, uuid: str, handle: Any, card: Any, parent_uuid: str | None = None) -> _Device:
        if known := self._devices.get(uuid):
            known.handle = handle
            return known
        model = self._ask(nvml.nvmlDeviceGetName, handle) or ""
        gpm = self._ask(GpmCounters.open, card, handle if parent_uuid else None)
        return _Device(handle, uuid, model, gpm, parent_uuid)

    def _ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except nvml.NVMLError as error:
            self._faults += error.value not in _ABSENT
            return None


def _mib(size_bytes: int | None) -> int | None:
    return None if size_bytes is None else -(-size_bytes // _MIB)


def _scaled(value: int | None, divisor: int) -> float | None:
    return None if value is None else value / divisor
