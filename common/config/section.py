"""What every section of the configuration file has in common."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from gputrim.common.records.decisions import Mode
from gputrim.common.units import parse_duration_s

Seconds = Annotated[
    float,
    BeforeValidator(lambda value: parse_duration_s(value) if isinstance(value, str) else value),
    Field(ge=0, allow_inf_nan=False),
]
Share = Annotated[float, Field(ge=0, le=1)]


class Section(BaseModel):
    """A setting's docstring is its entry in the reference page."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, defer_build=True
    )


class PolicySection(Section):
    mode: Mode | None = None
    """How far this policy goes. Unset, it follows the top-level `mode`."""
    partition_modes: dict[str, Mode] = Field(default_factory=dict)
    """The mode for jobs in these partitions."""
    account_modes: dict[str, Mode] = Field(default_factory=dict)
    """The mode for jobs of these accounts. Where a partition's differs, the milder one holds."""
