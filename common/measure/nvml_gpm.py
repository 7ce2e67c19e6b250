"""NVML's performance counters, on Hopper and newer: what DCGM's profiling gives, without DCGM."""

import math
from typing import Any, Self

import pynvml as nvml

_SHARES = {
    "busy": nvml.NVML_GPM_METRIC_GRAPHICS_UTIL,
    "sm_activity": nvml.NVML_GPM_METRIC_SM_UTIL,
    "sm_occupancy": nvml.NVML_GPM_METRIC_SM_OCCUPANCY,
    "tensor_activity": nvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL,
    "memory_bandwidth": nvml.NVML_GPM_METRIC_DRAM_BW_UTIL,
}
_TRAFFIC = {
    "pcie_mib_s": (nvml.NVML_GPM_METRIC_PCIE_TX_PER_SEC, nvml.NVML_GPM_METRIC_PCIE_RX_PER_SEC),
    "nvlink_mib_s": (
        nvml.NVML_GPM_METRIC_NVLINK_TOTAL_TX_PER_SEC,
        nvml.NVML_GPM_METRIC_NVLINK_TOTAL_RX_PER_SEC,
    ),
}


class GpmCounters:
    """Each figure is the difference between two samples, so it covers the whole interval."""

    def __init__(self, card: Any, instance_id: int | None) -> None:
        self._card = card
        self._instance_id = instance_id
        self._older, self._newer = nvml.nvmlGpmSampleAlloc(), nvml.nvmlGpmSampleAlloc()
        self._has_older = False
        # Links belong to the whole card, and a MIG instance gives nonsense for them.
        self._traffic = _TRAFFIC if instance_id is None else {}
        self._ids = [*_SHARES.values(), *(i for pair in self._traffic.values() for i in pair)]
        self._query = nvml.c_nvmlGpmMetricsGet_t()
        self._query.version = nvml.NVML_GPM_METRICS_GET_VERSION
        self._query.numMetrics = len(self._ids)
        for slot, metric_id in enumerate(self._ids):
            self._query.metrics[slot].metricId = metric_id

    @classmethod
    def open(cls, card: Any, instance_id: int | None) -> Self | None:
        supported = nvml.nvmlGpmQueryDeviceSupport(card).isSupportedDevice
        return cls(card, instance_id) if supported else None

    def read(self) -> dict[str, float]:
        """By the names of `DeviceReading`'s fields. The first call gives none."""
        had_older, self._has_older = self._has_older, False
        self._older, self._newer = self._newer, self._older
        if self._instance_id is None:
            nvml.nvmlGpmSampleGet(self._card, self._newer)
        else:
            nvml.nvmlGpmMigSampleGet(self._card, self._instance_id, self._newer)
        self._has_older = True
        if not had_older:
            return {}
        self._query.sample1, self._query.sample2 = self._older, self._newer
        metrics = nvml.nvmlGpmMetricsGet(self._query).metrics[: len(self._ids)]
        values = {
            metric.metricId: metric.value
            for metric in metrics
            if metric.nvmlReturn == nvml.NVML_SUCCESS and math.isfinite(metric.value)
        }
        fields = {name: values[i] / 100 for name, i in _SHARES.items() if i in values}
        for name, (sent, received) in self._traffic.items():
            if sent in values and received in values:
                fields[name] = values[sent] + values[received]
        return fields

    def close(self) -> None:
        nvml.nvmlGpmSampleFree(self._older)
        nvml.nvmlGpmSampleFree(self._newer)
