"""What a dry run saw."""

from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from gputrim.common.errors import GputrimError
from gputrim.common.estimate.probe.protocol import EMPTY_CACHE, Arithmetic, Gap, Role, Work
from gputrim.common.report.text import printable


class CannotEstimateError(GputrimError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"cannot estimate, because {reason}")


class _Refusal(BaseModel):
    refusal: str | None = None


class Trace(BaseModel):
    """Allocations are numbered from 1; `sizes`, `roles` and `grows_with_batch` describe them."""

    model_config = ConfigDict(frozen=True)

    torch_version: str
    sizes: list[int]
    roles: list[Role]
    grows_with_batch: list[bool]
    events: list[int]
    # The kernels of one step, as (work, arithmetic, operations, bytes moved), and their counts.
    step: list[tuple[tuple[Work, Arithmetic, int, int], int]]
    steps: int
    batch_size: int | None
    ended: bool
    shapes_vary: bool
    unlucky_order_ratio: float
    invented_values: bool
    tunes_convolutions: bool
    skipped_hub_kernels: bool
    allocator_settings: str
    gaps: list[Gap]
    failure: str | None

    @model_validator(mode="after")
    def _can_be_replayed(self) -> Self:
        if not len(self.sizes) == len(self.roles) == len(self.grows_with_batch):
            raise ValueError("its allocations are not all described")
        live: set[int] = set()
        for event in self.events:
            if event < 0 and -event in live:
                live.remove(-event)
            elif 0 < event < len(self.sizes) and event not in live and self.sizes[event] > 0:
                live.add(event)
            elif event != EMPTY_CACHE:
                raise ValueError(f"allocation {abs(event)} is out of turn")
        if not any(self.events):
            raise ValueError("it holds no allocation")
        return self

    def uses(self, work: Work, arithmetic: Arithmetic) -> bool:
        return any(kernel[:2] == (work, arithmetic) for kernel, _ in self.step)


def read_report(report: bytes) -> Trace:
    """What one process of the program wrote: its trace, or why it cannot be followed."""
    try:
        if refusal := _Refusal.model_validate_json(report).refusal:
            raise CannotEstimateError(printable(refusal))
        return Trace.model_validate_json(report)
    except ValidationError as error:
        cause = printable(error.errors()[0]["msg"])
        raise CannotEstimateError(f"the dry run's record is damaged ({cause})") from error
