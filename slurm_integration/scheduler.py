"""Slurm behind the Scheduler protocol."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gputrim.common.records.decisions import Decision
from gputrim.common.records.jobs import Account, Job, PriorityWeights, RunKey, Slot, Snapshot, State
from gputrim.common.scheduler import SchedulerUnavailableError
from gputrim.slurm_integration import accounting
from gputrim.slurm_integration.actions import Actions
from gputrim.slurm_integration.client import JobRecord, SlurmClient
from gputrim.slurm_integration.jobs import Cards, job_of
from gputrim.slurm_integration.marker import Miss
from gputrim.slurm_integration.nodes import read_nodes, read_slots

log = logging.getLogger(__name__)

_ACCOUNTS_LAST_S = 300
# A hung slurmdbd would otherwise cost every look a whole timeout.
_ACCOUNTING_PAUSE_PER_S_WAITED = 4


class SlurmScheduler:
    def __init__(self, client: SlurmClient) -> None:
        self.client = client
        self.card_mib: Mapping[str, int] = {}  # by node, as agents report it
        self.misses: Mapping[str, Miss] = {}  # of the latest snapshot's jobs, by raw id
        self.queue: Sequence[JobRecord] = ()  # the GPU jobs that the controller listed for it
        self._actions = Actions(client)
        self._slots: dict[RunKey, tuple[Slot, ...]] = {}
        self._accounts: Mapping[str, Account] = {}
        self._weights: PriorityWeights | None = None
        self._accounts_due_s = self._accounting_due_s = 0.0

    def snapshot(self, since: float) -> Snapshot:
        commands = self.client.commands
        # Accounting comes first, so that the queue can say what has become of its attempts.
        history = self._history(since)
        at = time.time()
        queue = self.queue = [record for record in self.client.queue() if _has_gpus(record)]
        nodes = read_nodes(commands, self.card_mib)

        # The epilog of a job that is completing may yet find that it ran out of GPU memory.
        completing = {record.id for record in queue if record.state == "COMPLETING"}
        attempts = [r for r in history or () if not (r.id in completing and r.marker)]
        records = [*attempts, *(record for record in queue if record.id not in completing)]
        markers = [(record.id, record.marker) for record in records]
        misses = {(id_, m.ticket): m.miss for id_, m in markers if m and m.miss}
        self.misses = {job_id: miss for (job_id, _), miss in misses.items()}
        cards = Cards(nodes)
        jobs = [
            job_of(record, cards, misses.get((record.id, marker.ticket)) if marker else None)
            for record, (_, marker) in zip(records, markers, strict=True)
        ]
        ended = {
            job.key: job
            for record, job in zip(records, jobs, strict=True)
            if record.nodes and job.runtime_s is not None and (job.ended_at or 0) >= since
        }
        running = [job for job in jobs if job.state is State.RUNNING]
        self._find_slots(running, {record.id: record for record in queue})
        return Snapshot(
            at=at,
            nodes=tuple(entry.node for entry in nodes),
            running=tuple(map(self._placed, running)),
            pending=self._with_offsets([job for job in jobs if job.state is State.PENDING]),
            ended=tuple(ended.values()),
            ended_complete=history is not None,
            accounts=self._account_tree(),
            priority_weights=self._weights,
        )

    def apply(self, decisions: Sequence[Decision]) -> Sequence[bool]:
        return self._actions.apply(decisions)

    def _history(self, since: float) -> list[JobRecord] | None:
        asked_s = time.monotonic()
        if asked_s < self._accounting_due_s:
            return None
        try:
            records = accounting.ended_since(self.client.commands, since)
        except SchedulerUnavailableError as error:
            if not self._accounting_due_s:
                log.warning("going on without Slurm's accounting: %s", error)
            waited_s = time.monotonic() - asked_s
            self._accounting_due_s = asked_s + waited_s * (1 + _ACCOUNTING_PAUSE_PER_S_WAITED)
            return None
        self._accounting_due_s = 0.0
        # A rerun that was cancelled while it waited held nothing, but its marker tells the story.
        return [record for record in records if _has_gpus(record) or record.marker]

    def _find_slots(self, running: Sequence[Job], records: Mapping[str, JobRecord]) -> None:
        """An attempt keeps its cards, so Slurm is asked only when one is new."""
        self._slots = {job.key: slots for job in running if (slots := self._slots.get(job.key))}
        if new := [job for job in running if job.key not in self._slots]:
            found = read_slots(self.client.commands, [records[job.id] for job in new])
            self._slots |= {job.key: found.get(job.id, ()) for job in new}

    def _placed(self, job: Job) -> Job:
        wants_checkpoint = job.key in self._actions.signals
        return replace(job, slots=self._slots[job.key], wants_checkpoint=wants_checkpoint)

    def _with_offsets(self, pending: Sequence[Job]) -> tuple[Job, ...]:
        factors = accounting.site_factors(self.client.commands) if pending else {}
        return tuple(
            replace(job, priority_offset=factor) if (factor := factors.get(job.id)) else job
            for job in pending
        )

    def _account_tree(self) -> Mapping[str, Account]:
        if time.monotonic() >= self._accounts_due_s:
            self._accounts = accounting.account_tree(self.client.commands)
            self._weights = accounting.priority_weights(self.client.commands)
            self._accounts_due_s = time.monotonic() + _ACCOUNTS_LAST_S
        return self._accounts


def _has_gpus(record: JobRecord) -> bool:
    return bool(record.tres.gpus or record.tres.shards)
