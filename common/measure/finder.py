"""How the agent learns which jobs are on its node. Each scheduler supplies one of these."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True, slots=True)
class LocalJob:
    job_id: str
    pids: frozenset[int]
    share_mib: int | None = None  # set only where gputrim trimmed it, so that a rerun awaits


class JobFinder(Protocol):
    @property
    def node(self) -> str: ...

    def jobs(self) -> Sequence[LocalJob]: ...

    def evict(self, job: LocalJob, gpu_pids: Sequence[int]) -> None:
        """Stop a trimmed job's use of the card, in a way that makes it rerun as it asked."""

    def gpu_index(self, minor: int | None, position: int) -> int:
        """The scheduler's number for /dev/nvidia`minor`, which the source lists at `position`."""
