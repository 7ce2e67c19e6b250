"""A stand-in for NVIDIA's C library, beneath the real pynvml and its structures."""

import ctypes
from dataclasses import dataclass, field

import pynvml as nvml

MIB = 2**20


@dataclass
class FakeCard:
    uuid: str
    minor: int = 0
    percents: tuple = (0,)  # the driver's buffer, oldest first
    processes: dict = field(default_factory=dict)  # pid -> (bytes, percent)
    gpm: dict | None = None  # metric id -> value
    instances: list = field(default_factory=list)
    power_mw: int = 250_000
    throttle: int = 0
    lost: bool = False


class FakeLibrary:
    def __init__(self, cards):
        self.cards = cards
        self.xids = []
        self._handles = [None, *cards, *(i for card in cards for i in card.instances)]
        self._gpm_card = None

    def install(self, patch):
        patch.setattr(nvml, "nvmlInit", lambda: None)
        patch.setattr(nvml, "_nvmlGetFunctionPointer", self._function)

    def _function(self, name):
        short = name.removeprefix("nvml").removeprefix("Device").split("_v")[0]
        method = getattr(self, short, None)

        def call(*raw):
            arguments = [getattr(argument, "_obj", argument) for argument in raw]
            if arguments and type(raw[0]) is nvml.c_nvmlDevice_t:
                arguments[0] = card = self._handles[ctypes.cast(raw[0], ctypes.c_void_p).value]
                if card.lost:
                    return nvml.NVML_ERROR_GPU_IS_LOST
            return (method(*arguments) or 0) if method else nvml.NVML_ERROR_NOT_SUPPORTED

        return call

    def _point(self, pointer, number):
        ctypes.c_void_p.from_buffer(pointer).value = number

    def GetCount(self, out):
        out.value = len(self.cards)

    def GetHandleByIndex(self, index, out):
        self._point(out, index.value + 1)

    def GetUUID(self, card, out, _size):
        out.value = card.uuid.encode()

    def GetName(self, _card, out, _size):
        out.value = b"NVIDIA H100"

    def GetMinorNumber(self, card, out):
        out.value = card.minor

    def GetMigMode(self, card, current, _pending):
        current.value = int(bool(card.instances))

    def GetMaxMigDeviceCount(self, _card, out):
        out.value = 7

    def GetMigDeviceHandleByIndex(self, card, index, out):
        if index.value >= len(card.instances):
            return nvml.NVML_ERROR_NOT_FOUND
        return self._point(out, self._handles.index(card.instances[index.value]))

    def GetGpuInstanceId(self, card, out):
        out.value = self._handles.index(card)

    def GetMemoryInfo(self, card, out):
        out.total, out.used = 81920 * MIB, sum(size for size, _ in card.processes.values())

    def GetUtilizationRates(self, card, out):
        out.gpu, out.memory = card.percents[-1], card.percents[-1] // 2

    def GetSamples(self, card, _kind, _since, _type, count, out):
        count.value = len(card.percents) - 1
        for sample, percent in zip(out or (), card.percents, strict=False):
            sample.sampleValue.uiVal = percent

    def GetComputeRunningProcesses(self, card, count, out):
        count.value = len(card.processes)
        if out is None:
            return nvml.NVML_ERROR_INSUFFICIENT_SIZE if card.processes else 0
        for entry, (pid, (size, _)) in zip(out, card.processes.items(), strict=False):
            entry.pid, entry.usedGpuMemory = pid, size
        return 0

    def GetProcessUtilization(self, card, out, count, _since):
        ran = {pid: percent for pid, (_, percent) in card.processes.items() if percent}
        count.value = len(ran)
        if out is None:
            return nvml.NVML_ERROR_INSUFFICIENT_SIZE if ran else nvml.NVML_ERROR_NOT_FOUND
        for entry, (pid, percent) in zip(out, ran.items(), strict=False):
            entry.pid, entry.smUtil = pid, percent
        return 0

    def GetPowerUsage(self, card, out):
        out.value = card.power_mw

    def GetCurrentClocksThrottleReasons(self, card, out):
        out.value = card.throttle

    def EventSetCreate(self, out):
        self._point(out, 1)

    def RegisterEvents(self, *_):
        pass

    def EventSetWait(self, _events, out, _timeout):
        if not self.xids:
            return nvml.NVML_ERROR_TIMEOUT
        card, out.eventData = self.xids.pop()
        return self._point(out.device, self._handles.index(card))

    def GpmQueryDeviceSupport(self, card, out):
        out.isSupportedDevice = int(card.gpm is not None)

    def GpmSampleAlloc(self, out):
        self._point(out, 1)

    def GpmSampleGet(self, card, _sample):
        self._gpm_card = card

    def GpmMigSampleGet(self, _card, instance_id, _sample):
        self._gpm_card = self._handles[instance_id]

    def GpmMetricsGet(self, query):
        for metric in query.metrics[: query.numMetrics]:
            known = metric.metricId in self._gpm_card.gpm
            metric.nvmlReturn = 0 if known else nvml.NVML_ERROR_NOT_SUPPORTED
            metric.value = self._gpm_card.gpm.get(metric.metricId, 0)
