"""The [agent] section."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from gputrim.common.config.section import Seconds, Section, Share


class AgentSettings(Section):
    """The agent on each GPU node."""

    node: str | None = None
    """This node's name in the scheduler. Unset, the scheduler's own choice is used."""
    source: Literal["nvml", "dcgm", "simulated"] = "nvml"
    """Where GPU readings come from."""
    dcgm_prometheus_url: str | None = None
    """With `source = "dcgm"`: the Prometheus that scrapes dcgm-exporter."""
    simulated_gpus_dir: Path | None = None
    """With `source = "simulated"`: the folder of this node's simulated cards."""
    interval_s: Seconds = Field(default=10, gt=0)
    """Time between samples."""
    guard_interval_s: Seconds = Field(default=1, gt=0)
    """Time between looks at a shared card's memory."""
    guard_above: Share = 0.95
    """When a shared card is this full, a trimmed job that exceeds its share gives way."""
    spool_limit_mib: int = Field(default=256, ge=1)
    """Disk for samples while the service is away. Beyond it the oldest are dropped."""
