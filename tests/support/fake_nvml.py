"""A stand-in for NVIDIA's C library, beneath the real pynvml and its structures."""

import ctypes
from dataclasses import dataclass, field

import pynvml as nvml

MIB = 2**20
RATED_MW = 700_000
RESERVED = 480 * MIB
ALL_INSTANCES = 0xFFFFFFFF
# What a driver before 510 lacks, of the functions that the source asks for.
NEWER = ("_v3", "MemoryInfo_v2", "ClocksEventReasons", "nvmlGpm")


@dataclass
class FakeCard:
    uuid: str
    minor: int = 0
    percents: tuple = (0,)  # the driver's buffer, oldest first
    processes: dict = field(default_factory=dict)  # pid -> (bytes, percent)
    drawing: dict = field(default_factory=dict)  # the same for OpenGL and Vulkan
    stray_samples: dict = field(default_factory=dict)  # pid -> percent
    gpm: dict | None = None  # metric id -> value
    instances: list = field(default_factory=list)
    power_mw: int = 250_000
    limit_mw: int = RATED_MW
    throttle: int = 0
    lost: bool = False


class FakeLibrary:
    def __init__(self, cards, lacking=()):
        self.cards = cards
        self.xids = []  # of (card, Xid, MIG instance or None)
        self._lacking = lacking
        self._handles = [None, *cards, *(i for card in cards for i in card.instances)]
        self._gpm_card = None

    def install(self, patch):
        patch.setattr(nvml, "nvmlInit", lambda: None)
        patch.setattr(nvml, "_nvmlGetFunctionPointer", self._function)

    def _function(self, name):
        if any(part in name for part in self._lacking):
            raise nvml.NVMLError(nvml.NVML_ERROR_FUNCTION_NOT_FOUND)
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
        used = sum(size for size, _ in (card.drawing | card.processes).values() if size < 2**63)
        out.total, out.used = 81920 * MIB, used + (0 if hasattr(out, "reserved") else RESERVED)

    def GetUtilizationRates(self, card, out):
        out.gpu, out.memory = card.percents[-1], card.percents[-1] // 2

    def GetSamples(self, card, _kind, _since, _type, count, out):
        if out is None:
            count.value = 120  # the size of the buffer, however little it holds
            return 0
        count.value = len(card.percents) - 1
        for sample, percent in zip(out, card.percents, strict=False):
            sample.sampleValue.uiVal = percent
        return 0 if count.value else nvml.NVML_ERROR_NOT_FOUND

    def GetComputeRunningProcesses(self, card, count, out):
        return _list(card.processes, count, out)

    def GetGraphicsRunningProcesses(self, card, count, out):
        return _list(card.drawing, count, out)

    def GetProcessUtilization(self, card, out, count, _since):
        if out is None:
            count.value = 100
            return nvml.NVML_ERROR_INSUFFICIENT_SIZE
        listed = (card.drawing | card.processes).items()
        ran = {pid: percent for pid, (_, percent) in listed if percent} | card.stray_samples
        count.value = len(ran)
        for entry, (pid, percent) in zip(out, ran.items(), strict=False):
            entry.pid, entry.smUtil = pid, percent
        return 0 if ran else nvml.NVML_ERROR_NOT_FOUND

    def GetPowerUsage(self, card, out):
        out.value = card.power_mw

    def GetEnforcedPowerLimit(self, card, out):
        out.value = card.limit_mw

    def GetPowerManagementDefaultLimit(self, _card, out):
        out.value = RATED_MW

    def GetCurrentClocksEventReasons(self, card, out):
        out.value = card.throttle

    GetCurrentClocksThrottleReasons = GetCurrentClocksEventReasons

    def EventSetCreate(self, out):
        self._point(out, 1)

    def RegisterEvents(self, *_):
        pass

    def EventSetWait(self, _events, out, _timeout):
        if not self.xids:
            return nvml.NVML_ERROR_TIMEOUT
        card, out.eventData, instance = self.xids.pop(0)
        out.gpuInstanceId = self._handles.index(instance) if instance else ALL_INSTANCES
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


def _list(processes, count, out):
    count.value = len(processes)
    if out is None:
        return nvml.NVML_ERROR_INSUFFICIENT_SIZE if processes else 0
    for entry, (pid, (size, _)) in zip(out, processes.items(), strict=False):
        entry.pid, entry.usedGpuMemory = pid, size
    return 0
