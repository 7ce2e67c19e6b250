"""Slurm numbers a node's cards in the order of gres.conf, or of NVML where that detects them."""

import re
from pathlib import Path

from gputrim.slurm_integration.conf_file import read_lines
from gputrim.slurm_integration.formats import expand_hosts

_MINOR = re.compile(r"/nvidia(\d+)")


def device_order(gres_conf: Path, node: str) -> list[int]:
    """Device minors by Slurm's index. Empty where Slurm goes by NVML's own order."""
    if not gres_conf.exists():
        return []
    lines = [
        line
        for line in read_lines(gres_conf)
        if "nodename" not in line or node in expand_hosts(line["nodename"])
    ]
    # A node's own line overrides the one for all.
    lines_by_reach = sorted(lines, key=lambda line: "nodename" in line)
    detectors = [line["autodetect"] for line in lines_by_reach if "autodetect" in line]
    if detectors and detectors[-1].lower() != "off":
        return []
    files = [line.get("file", "") for line in lines if line.get("name") == "gpu"]
    paths = [path for listed in files for path in expand_hosts(listed)]
    return [int(found[1]) for path in paths if (found := _MINOR.search(path))]
