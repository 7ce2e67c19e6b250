"""GPU readings from the Prometheus that already scrapes dcgm-exporter.

It has no figures for single processes, so a job on a shared card is "not measured".
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx

from gputrim.common.errors import GputrimError
from gputrim.common.measure.source import Card, Readings
from gputrim.common.records.samples import DeviceReading

_DRIVER_CARDS = Path("/proc/driver/nvidia/gpus")
_UUID_AND_MINOR = re.compile(r"GPU UUID:\s*(GPU-[0-9a-f-]+)\n.*Device Minor:\s*(\d+)", re.DOTALL)
_MIB = 2**20
# Prometheus repeats a value for five minutes. This is two scrapes at the exporter's default.
_FRESH_S = 65
_TIMEOUT_S = 5
_HIGHEST_XID = 999  # DCGM's marks for a blank value are far higher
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
    """Asks by UUID: the exporter's host label has two spellings, and its `device` is no minor."""

    def __init__(self, prometheus_url: str, driver_cards: Path = _DRIVER_CARDS) -> None:
        self._http = httpx.Client(base_url=prometheus_url, timeout=_TIMEOUT_S)
        self._driver_cards = driver_cards
        self._last_xids: dict[str, tuple[int, ...]] = {}

    def read(self) -> Readings:
        minors = _minors(self._driver_cards)
        query = f'{{__name__=~"DCGM_FI_.+",UUID=~"{"|".join(minors)}"}}[{_FRESH_S}s]'
        reply = self._http.get("api/v1/query", params={"query": query}).raise_for_status()
        labels, values = _newest(reply.json()["data"]["result"])
        if not labels:
            raise GputrimError(f"Prometheus has no fresh DCGM series for {', '.join(minors)}")
        has_mig = any(instance >= 0 for _, instance in labels)
        numbers = {number for number, _ in labels}
        cards = []
        for order, place in enumerate(sorted(labels)):
            if has_mig and not numbers.issuperset(range(place[0])):
                break  # a card is missing, so every later position is unknown
            reading = _reading(place, order if has_mig else place[0], labels[place], values[place])
            minor = None if has_mig else minors[labels[place]["UUID"]]
            cards.append(Card(self._without_old_xid(reading), minor))
        return Readings(tuple(cards))

    def read_memory(self) -> tuple[DeviceReading, ...]:
        return ()  # without processes, the guard could not tell who overran

    def _without_old_xid(self, reading: DeviceReading) -> DeviceReading:
        """The exporter repeats a card's last Xid until it is restarted."""
        before = self._last_xids.setdefault(reading.uuid, reading.xid_errors)
        self._last_xids[reading.uuid] = reading.xid_errors or before
        return replace(reading, xid_errors=()) if reading.xid_errors == before else reading


def _minors(driver_cards: Path) -> dict[str, int]:
    """This node's cards, by UUID."""
    texts = (path.read_text(errors="replace") for path in driver_cards.glob("*/information"))
    minors = {found[1]: int(found[2]) for found in map(_UUID_AND_MINOR.search, texts) if found}
    if not minors:
        raise GputrimError(f"{driver_cards} lists no GPU; is NVIDIA's driver loaded?")
    return minors


def _newest(
    result: Iterable[dict[str, Any]],
) -> tuple[dict[_Place, dict[str, str]], dict[_Place, dict[str, float]]]:
    """A label such as `hpc_job` starts a new series, so the last job's may still be in range."""
    labels: dict[_Place, dict[str, str]] = {}
    values: defaultdict[_Place, dict[str, float]] = defaultdict(dict)
    for series in sorted(result, key=lambda series: series["values"][-1][0]):
        metric, value = series["metric"], float(series["values"][-1][1])
        if "gpu" in metric:
            place = int(metric["gpu"]), int(metric.get("GPU_I_ID") or -1)
            labels[place] = metric
            values[place][metric["__name__"]] = value
    return labels, {
        place: {name: value for name, value in named.items() if math.isfinite(value)}
        for place, named in values.items()
    }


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
    xid = values.get("DCGM_FI_DEV_XID_ERRORS", 0)
    return DeviceReading(
        uuid=labels["UUID"] + (f"/{place[1]}" if is_mig else ""),
        gpu_index=position,
        model=f"{labels.get('modelName', '')} {labels.get('GPU_I_PROFILE', '')}".strip(),
        busy=max((share for share in busy if share <= 1), default=None),
        xid_errors=(int(xid),) if 0 < xid <= _HIGHEST_XID else (),
        **fields,
    )
