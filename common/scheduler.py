"""The one interface behind which Slurm, Ray and the replay stand."""

from collections.abc import Sequence
from typing import Protocol

from gputrim.common.errors import GputrimError
from gputrim.common.records.decisions import Decision
from gputrim.common.records.jobs import Snapshot


class SchedulerUnavailableError(GputrimError):
    """The scheduler did not answer. Nothing is decided until it does."""


class Scheduler(Protocol):
    def snapshot(self, since: float) -> Snapshot:
        """GPU jobs now, and those that ended after `since`, in a fixed number of calls."""

    def apply(self, decisions: Sequence[Decision]) -> Sequence[bool]:
        """Carry out decisions, and say of each whether it took effect.

        Each job is looked at again first, and left alone unless it is still the same attempt in
        the same state. A decision that only informs is delivered by the scheduler's own means,
        such as the job's terminal or output.
        """
