"""The `provider.gputrim` block of a cluster YAML: the one place where Ray allows other keys."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field, PositiveInt

from gputrim.common.config.section import Section

KEY = "gputrim"
PROVIDER_CLASS = "gputrim.ray_integration.autoscaler.provider.Provider"


class NodeTypeSettings(Section):
    price_per_hour: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """For the whole node."""
    gpu_type: str | None = None
    """Ray's name for its accelerator."""
    gpu_memory_mib: PositiveInt | None = None
    """Of one card."""


class AutoscalerSettings(Section):
    wraps: dict[str, str]
    """The provider's own `type`, and its `module` if it is external."""
    node_types: dict[str, NodeTypeSettings] = Field(default_factory=dict)
    """By the names in `available_node_types`."""
    trusted_ray_version: str | None = None
    """Choose nodes on this release of Ray too, although gputrim was not tested with it."""
    config: dict[str, Any] = Field(default_factory=dict)
    """Settings for the service and agents, as in gputrim.toml."""


def unwrapped(provider: Mapping[str, Any]) -> dict[str, Any]:
    """The provider block as it was before gputrim wrapped it."""
    if KEY not in provider:
        return dict(provider)
    rest = {key: value for key, value in provider.items() if key not in (KEY, "module")}
    return rest | dict(provider[KEY]["wraps"])
