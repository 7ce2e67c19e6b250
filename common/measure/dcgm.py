"""GPU readings from the Prometheus that already scrapes dcgm-exporter.

It has no figures for single processes, so a job on a shared card is "not measured".
"""

import json
import math
from collections import defaultdict
from typing import Any

import httpx

from gputrim.common.measure.source import Card, Readings
from gputrim.common.records.samples import DeviceReading

_MIB = 2**20
# Prometheus repeats a value for five minutes. This is two scrapes at the exporter's default.
_FRESH_S = 65
_TIMEOUT_S = 5
# field -> (metric, divisor)
_FIELDS = {
    "memory_busy": ("DCGM_FI_DEV_MEM_COPY_UTIL", 100),
    "sm_activity": ("DCGM_FI_PROF_SM_ACTIVE", 1),
    "sm_occupancy": ("DCGM_FI_PROF_SM_OCCUPANCY", 1),
    "tensor_activity": ("DCGM_FI_PROF_PIPE_TENSOR_ACTIVE", 1),
    "memory_bandwidth": ("DCGM_FI_PROF_DRAM_ACTIVE", 1),
    "temperature_c": ("DCGM_FI_DEV_GPU_TEMP", 1),
}
_WHOLE_CARD_FIELDS = {
    "power_w": ("DCGM_FI_DEV_POWER_USAGE", 1),
    "power_limit_w": ("DCGM_FI_DEV_POWER_MGMT_LIMIT", 1),
    "energy_j": ("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", 1000),
}
_TRAFFIC = {"pcie_mib_s": "DCGM_FI_PROF_PCIE", "nvlink_mib_s": "DCGM_FI_PROF_NVLINK"}

_Place = tuple[int, int]  # the card's number, and the MIG instance's or -1


class DcgmSource:
    def __init__(self, prometheus_url: str, host_label: str, node: str) -> None:
        self._http = httpx.Client(base_url=prometheus_url, timeout=_TIMEOUT_S)
        self._query = f'{{__name__=~"DCGM_FI_.+",{host_label}={json.dumps(node)}}}[{_FRESH_S}s]'

    def read(self) -> Readings:
        reply = self._http.get("api/v1/query", params={"query": self._query}).raise_for_status()
        values: defaultdict[_Place, dict[str, float]] = defaultdict(dict)
        labels: dict[_Place, dict[str, str]] = {}
        for series in reply.json()["data"]["result"]:
            metric, value = series["metric"], float(series["values"][-1][1])
            if "gpu" in metric and math.isfinite(value):
                place = int(metric["gpu"]), int(metric.get("GPU_I_ID") or -1)
                labels[place] = metric
                values[place][metric["__name__"]] = value
        has_mig = any(instance >= 0 for _, instance in labels)
        cards = []
        for order, place in enumerate(sorted(labels)):
            minor = labels[place].get("device", "").removeprefix("nvidia")
            reading = _reading(place, order if has_mig else place[0], labels[place], values[place])
            cards.append(Card(reading, int(minor) if minor.isdecimal() and not has_mig else None))
        return Readings(tuple(cards))

    def read_memory(self) -> tuple[DeviceReading, ...]:
        return ()  # without processes, the guard could not tell who overran


def _reading(
    place: _Place, position: int, labels: dict[str, str], values: dict[str, float]
) -> DeviceReading:
    is_mig = place[1] >= 0
    wanted = _FIELDS if is_mig else _FIELDS | _WHOLE_CARD_FIELDS
    fields: dict[str, Any] = {
        field: values[name] / divisor for field, (name, divisor) in wanted.items() if name in values
    }
    for field, prefix in () if is_mig else _TRAFFIC.items():
        sent, received = values.get(f"{prefix}_TX_BYTES"), values.get(f"{prefix}_RX_BYTES")
        if sent is not None and received is not None:
            fields[field] = (sent + received) / _MIB
    # Either counter can stick at zero on a busy card, so the higher one is believed.
    busy = [values[name] for name in ("DCGM_FI_PROF_GR_ENGINE_ACTIVE",) if name in values]
    if "DCGM_FI_DEV_GPU_UTIL" in values and not is_mig:
        busy.append(values["DCGM_FI_DEV_GPU_UTIL"] / 100)
    used, free = values.get("DCGM_FI_DEV_FB_USED"), values.get("DCGM_FI_DEV_FB_FREE")
    if used is not None:
        fields["memory_mib"] = round(used)
        if free is not None:
            fields["memory_total_mib"] = round(
                used + free + values.get("DCGM_FI_DEV_FB_RESERVED", 0)
            )
    xid = values.get("DCGM_FI_DEV_XID_ERRORS")
    return DeviceReading(
        uuid=labels.get("UUID", "") + (f"/{place[1]}" if is_mig else ""),
        gpu_index=position,
        model=f"{labels.get('modelName', '')} {labels.get('GPU_I_PROFILE', '')}".strip(),
        busy=max((share for share in busy if share <= 1), default=None),
        xid_errors=(int(xid),) if xid else (),
        **fields,
    )
