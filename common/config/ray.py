"""The [ray] section."""

from pydantic import Field, PositiveInt

from gputrim.common.config.section import Seconds, Section


class RaySettings(Section):
    """How gputrim reaches Ray."""

    address: str = "auto"
    """The head's `HOST:PORT`. `auto` finds the cluster that this machine belongs to."""
    timeout_s: Seconds = Field(default=1, gt=0)
    """How long a submission waits for the service. After one miss, none waits until it is back."""
    gpu_memory_mib: dict[str, PositiveInt] = Field(default_factory=dict)
    """One card's memory by accelerator type, for types of which no agent has reported yet."""
