"""Boosts short jobs, and passes on the fair-share penalty."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from gputrim.common.decide.priority import BlockedTimes, count_blocked, prioritize
from gputrim.common.records.decisions import Decision
from gputrim.common.records.jobs import Snapshot
from gputrim.common.service.feature import Feature
from gputrim.common.service.features.fair_share import FairShare

if TYPE_CHECKING:
    from gputrim.common.service.service import Service

_STATE = "blocked"


class Priority(Feature):
    def __init__(self, service: "Service") -> None:
        super().__init__(service)
        stored = service.store.get_state(_STATE) or ()
        self._blocked_s: BlockedTimes = {(job_id, at): held_s for job_id, at, held_s in stored}
        self._looked_at, self._saved_at = math.inf, 0.0

    def decide(self, snapshot: Snapshot) -> Iterable[Decision]:
        elapsed_s, self._looked_at = max(snapshot.at - self._looked_at, 0), snapshot.at
        self._blocked_s = count_blocked(self._blocked_s, snapshot.pending, elapsed_s)
        service = self.service
        if abs(snapshot.at - self._saved_at) >= service.config.service.save_interval_s:
            blocked = [(*job, held_s) for job, held_s in self._blocked_s.items() if held_s]
            service.store.put_state(_STATE, blocked)
            self._saved_at = snapshot.at
        penalty_of = service.feature(FairShare).penalty
        return prioritize(
            snapshot, service.history.runtimes, penalty_of, self._blocked_s, service.config
        )
