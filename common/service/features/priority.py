"""Boosts short jobs, and passes on the fair-share penalty."""

from collections.abc import Iterable

from gputrim.common.decide.priority import prioritize
from gputrim.common.records.decisions import Decision
from gputrim.common.records.jobs import Snapshot
from gputrim.common.service.feature import Feature
from gputrim.common.service.features.fair_share import FairShare


class Priority(Feature):
    def decide(self, snapshot: Snapshot) -> Iterable[Decision]:
        service = self.service
        penalty_of = service.feature(FairShare).penalty
        return prioritize(snapshot, service.history.runtimes, penalty_of, service.config)
