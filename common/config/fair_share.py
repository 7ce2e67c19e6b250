"""The [fair_share] section."""

from enum import StrEnum
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from gputrim.common.config.section import PolicySection, Seconds, Section
from gputrim.common.units import parse_size_mib

_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Size = Annotated[
    int,
    BeforeValidator(lambda value: parse_size_mib(value) if isinstance(value, str) else value),
    Field(ge=0),
]


class Period(StrEnum):
    DAY = "day"
    WEEK = "week"
    MONTH = "month"


class AccountSettings(Section):
    """One account. Its quotas cover the accounts below it too."""

    parent: str | None = None
    """The account above it. On Slurm the tree is Slurm's."""
    weight: _Amount = 1.0
    """Its share beside its siblings. With 0 it gets only what they leave."""
    max_gpus: _Amount | None = None
    """The most GPUs held at once. A share of a card counts as that share."""
    max_gpu_memory_mib: _Size | None = None
    """The most GPU memory held at once, in MiB or like `"640G"`."""
    max_gpu_hours: _Amount | None = None
    """GPU-hours for each `period`, after which nothing more starts."""


class PriorityClass(Section):
    """A class that a job can name: a QOS on Slurm, `--class` on Ray."""

    rank: int = 0
    """Higher ranks are admitted first. Work with no class has rank 0."""
    accounts: frozenset[str] = frozenset()
    """The accounts that may use it, with those below them. Empty allows all."""


class FairShareSettings(PolicySection):
    """Accounts, weights and quotas."""

    accounts: dict[str, AccountSettings] = Field(default_factory=dict)
    """By name. An account that is not listed has weight 1 and no quota."""
    classes: dict[str, PriorityClass] = Field(default_factory=dict)
    """By name."""
    half_life_s: Seconds = Field(default=86400, gt=0)
    """Past use, and past idling, count half after this long."""
    period: Period = Period.MONTH
    """When `max_gpu_hours` starts afresh: each `day`, `week` (Monday) or `month`, at 00:00 UTC."""
    penalty_gpu_hours: float = Field(default=24, gt=0)
    """Slurm: the recent idle GPU-hours at which a user's jobs get half of the full penalty."""
    reserve_after_s: Seconds = 600
    """Ray: once work that is next in line has waited this long, smaller work stops passing it."""
    max_jobs: int = Field(default=16, ge=1)
    """Ray: the most jobs from `gputrim ray submit` that run at once without stating any GPUs."""

    @model_validator(mode="after")
    def _is_a_tree(self) -> Self:
        for name in self.accounts:
            chain = [name]
            while (parent := self.accounts[chain[-1]].parent) is not None:
                if parent not in self.accounts:
                    raise ValueError(f"{chain[-1]}'s parent {parent!r} is not among the accounts")
                if parent in chain:
                    raise ValueError(f"accounts form a loop: {' -> '.join([*chain, parent])}")
                chain.append(parent)
        return self
