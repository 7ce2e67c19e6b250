"""What a dry run saw."""

from pydantic import BaseModel, ConfigDict

from gputrim.common.errors import GputrimError
from gputrim.common.estimate.probe.protocol import Arithmetic, Gap, Role, Work


class CannotEstimateError(GputrimError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"cannot estimate, because {reason}")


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

    def uses(self, work: Work, arithmetic: Arithmetic) -> bool:
        return any(kernel[:2] == (work, arithmetic) for kernel, _ in self.step)
