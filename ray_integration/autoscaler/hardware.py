"""What common cloud machines contain, for files that leave Ray to find it out from the cloud."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

# As nvidia-smi reports them, by Ray's names. A100 and V100 also come with twice as much.
GPU_MEMORY_MIB = {
    "T4": 15360,
    "V100": 16384,
    "L4": 23034,
    "A10G": 23028,
    "L40S": 46068,
    "A100": 40960,
    "A100-40G": 40960,
    "A100-80G": 81920,
    "H100": 81559,
}


class Hardware(NamedTuple):
    gpu_type: str | None = None
    gpus: int | None = None
    cpus: int | None = None
    gpu_memory_mib: int | None = None  # where it is not the usual for the type


def _aws(family: str, gpu_type: str, gpus: Mapping[int, int]) -> dict[str, Hardware]:
    """`gpus` goes by size: 12 is the 12xlarge, which has 48 CPUs."""
    return {
        f"{family}.{size if size > 1 else ''}xlarge": Hardware(gpu_type, count, 4 * size)
        for size, count in gpus.items()
    }


_G_SIZES = {1: 1, 2: 1, 4: 1, 8: 1, 16: 1, 12: 4}
_MACHINES = {
    **_aws("g4dn", "T4", _G_SIZES),
    "g4dn.metal": Hardware("T4", 8, 96),
    **_aws("g5", "A10G", _G_SIZES | {24: 4, 48: 8}),
    **_aws("g6", "L4", _G_SIZES | {24: 4, 48: 8}),
    **_aws("g6e", "L40S", _G_SIZES | {24: 4, 48: 8}),
    **_aws("p3", "V100", {2: 1, 8: 4, 16: 8}),
    **_aws("p4d", "A100", {24: 8}),
    "p4de.24xlarge": Hardware("A100", 8, 96, 81920),
    **_aws("p5", "H100", {48: 8}),
    **{f"a2-highgpu-{n}g": Hardware("A100", n, 12 * n) for n in (1, 2, 4, 8)},
    **{f"a2-ultragpu-{n}g": Hardware("A100", n, 12 * n, 81920) for n in (1, 2, 4, 8)},
    "a3-highgpu-8g": Hardware("H100", 8, 208),
    **{f"g2-standard-{n}": Hardware("L4", 1, n) for n in (4, 8, 12, 16, 32)},
    **{f"g2-standard-{n}": Hardware("L4", n // 12, n) for n in (24, 48, 96)},
    **{f"Standard_NC{n}as_T4_v3": Hardware("T4", max(1, n // 16), n) for n in (4, 8, 16, 64)},
    **{f"Standard_NC{6 * n}s_v3": Hardware("V100", n, 6 * n) for n in (1, 2, 4)},
    **{f"Standard_NC{24 * n}ads_A100_v4": Hardware("A100", n, 24 * n, 81920) for n in (1, 2, 4)},
}


def hardware_of(node_config: Mapping[str, Any]) -> Hardware:
    name = str(
        node_config.get("InstanceType")
        or node_config.get("machineType")
        or node_config.get("azure_arm_parameters", {}).get("vmSize")
    ).rpartition("/")[2]  # GCP also takes its names as paths
    if name not in _MACHINES and (attached := node_config.get("guestAccelerators")):
        cpus = re.fullmatch(r"(?:n1-\w+-|custom-)(\d+)(?:-\d+)?", name)
        model = re.search(r"nvidia-(?:tesla-)?(\w+)", str(attached[0].get("acceleratorType")))
        return Hardware(
            model[1].upper() if model else None,
            int(attached[0].get("acceleratorCount", 0)),
            int(cpus[1]) if cpus else None,
        )
    return _MACHINES.get(name, Hardware())
