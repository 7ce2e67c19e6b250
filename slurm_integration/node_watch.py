"""Holds what agents report against what Slurm says."""

import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING, cast

from prometheus_client import Gauge

from gputrim.common.records.decisions import Decision
from gputrim.common.records.jobs import Kind, Snapshot
from gputrim.common.service.feature import Feature
from gputrim.slurm_integration.scheduler import SlurmScheduler

if TYPE_CHECKING:
    from gputrim.common.service.service import Service

log = logging.getLogger(__name__)

# Prologs and booting count as run time, so a new job may have no process yet.
_SETTLES_S = 120


class NodeWatch(Feature):
    def __init__(self, service: "Service") -> None:
        super().__init__(service)
        self._blind: set[str] = set()
        Gauge(
            "gputrim_blind_nodes",
            "Nodes whose agent finds no job although Slurm runs a batch job there.",
            registry=service.registry,
        ).set_function(lambda: len(self._blind))

    def decide(self, snapshot: Snapshot) -> Iterable[Decision]:
        samples = self.service.tracker.devices()
        sizes = {node: {d.memory_total_mib for d in s.devices} for node, s in samples.items()}
        cast(SlurmScheduler, self.service.scheduler).card_mib = {
            node: mib for node, found in sizes.items() if len(found) == 1 and (mib := found.pop())
        }
        # Only a one-node batch job is sure to have a process on its node.
        blind = {
            slot.node
            for job in snapshot.running
            if job.kind is Kind.BATCH and job.held.nodes == 1
            for slot in job.slots[:1]
            if (sample := samples.get(slot.node))
            and not sample.jobs
            and sample.at > job.key.started_at + _SETTLES_S
        }
        for node in sorted(blind - self._blind):
            log.warning("Slurm runs jobs on %s, but the agent there finds none of them", node)
        self._blind = blind
        return ()
