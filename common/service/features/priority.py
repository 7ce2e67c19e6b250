"""Boosts short jobs, and passes on the fair-share penalty."""

import math
from collections.abc import Iterable
from types import MappingProxyType

from gputrim.common.decide.priority import BlockedTimes, count_blocked, prioritize
from gputrim.common.records.decisions import Decision
from gputrim.common.records.jobs import Snapshot
from gputrim.common.service.feature import Feature
from gputrim.common.service.features.fair_share import FairShare


class Priority(Feature):
    _blocked_s: BlockedTimes = MappingProxyType({})
    _looked_at = math.inf

    def decide(self, snapshot: Snapshot) -> Iterable[Decision]:
        elapsed_s, self._looked_at = max(snapshot.at - self._looked_at, 0), snapshot.at
        self._blocked_s = count_blocked(self._blocked_s, snapshot.pending, elapsed_s)
        service = self.service
        penalty_of = service.feature(FairShare).penalty
        return prioritize(
            snapshot, service.history.runtimes, penalty_of, self._blocked_s, service.config
        )
