"""Follows each run from its start until its last sample has arrived.

Only the control loop changes a tracker. Other threads read it through the methods that lock.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from gputrim.common.config.root import Config
from gputrim.common.measure.attribution import moment_of
from gputrim.common.measure.meter import Meter
from gputrim.common.records.codec import decode, encode
from gputrim.common.records.jobs import Job, RunKey, Snapshot, State
from gputrim.common.records.runs import Run, Timeline
from gputrim.common.records.samples import Moment, NodeSample
from gputrim.common.service.inbox import Inbox
from gputrim.common.store.store import Changes, Store

_POSITIONS = "sample_positions"
_ENDED_UNTIL = "ended_until"
_ACCOUNTING_LAG_S = 300  # an end may reach the scheduler's history this late
_WAIT_FOR_ENDING_S = 3600  # for a run that left the queue to appear in that history
_WAIT_FOR_SPOOL_S = 6 * 3600  # for an agent that has gone quiet


@dataclass(slots=True)
class _Open:
    job: Job
    meter: Meter = field(default_factory=Meter)
    latest: dict[str, Moment] = field(default_factory=dict)
    vanished_at: float | None = None
    saved: bool = False

    def vanish(self, at: float) -> None:
        """It has left the queue, and the history has yet to say how it ended."""
        self.vanished_at, ended_at = at, max(at, self.job.key.started_at)
        self.job = replace(self.job, state=State.INTERRUPTED, ended_at=ended_at)


class Tracker:
    def __init__(self, store: Store, config: Config, now: float) -> None:
        self.inbox = Inbox(store.get_state(_POSITIONS) or {})
        self._config = config
        self._started_at = now
        self._ended_until: float = store.get_state(_ENDED_UNTIL) or now
        meters = store.meters()
        self._open = {run.job.key: _Open(run.job, saved=True) for run in store.open_runs()}
        for key in self._open.keys() & meters.keys():
            self._open[key].meter = decode(Meter, meters[key])
        self._store = store
        self._closed: set[RunKey] = set()  # those that the scheduler still lists
        self._by_node: dict[str, list[_Open]] = {}
        self._by_id: dict[str, list[_Open]] = {}
        self._snapshot_at = 0.0
        self._listeners: list[Callable[[Moment], None]] = []
        self._lock = threading.Lock()

    def run(self, key: RunKey) -> Run | None:
        with self._lock:
            entry = self._open.get(key)
            return Run(entry.job, entry.meter.usage(entry.job)) if entry else None

    def timeline(self, key: RunKey) -> Timeline | None:
        with self._lock:
            entry = self._open.get(key)
            return entry.meter.timeline(entry.job) if entry else None

    def latest(self, key: RunKey) -> tuple[Moment, ...]:
        """The newest moment from each of the run's nodes."""
        with self._lock:
            entry = self._open.get(key)
            return tuple(entry.latest.values()) if entry else ()

    def devices(self) -> dict[str, NodeSample]:
        """The newest sample from each node."""
        return self.inbox.newest()

    def listen(self, listener: Callable[[Moment], None]) -> None:
        self._listeners.append(listener)

    def ask_since(self, now: float) -> float:
        """From when the scheduler's history is needed."""
        awaited = (e.vanished_at for e in self._open.values() if e.vanished_at is not None)
        return min(self._ended_until, now, *awaited) - _ACCOUNTING_LAG_S

    def reconcile(self, snapshot: Snapshot) -> None:
        """The scheduler's list is the truth."""
        ended = [job for job in snapshot.ended if job.runtime_s is not None]
        running = [job for job in snapshot.running if job.started_at is not None]
        keys = {job.key for job in (*running, *ended)}
        unknown = keys - self._closed - self._open.keys()
        self._closed = (self._closed & keys) | self._store.closed_among(unknown)
        with self._lock:
            for job in (*running, *ended):
                if job.key not in self._closed:
                    self._note(job)
            listed = {job.key for job in running}
            set_back_s = max(self._snapshot_at - snapshot.at, 0)
            for key, entry in self._open.items():
                if entry.vanished_at is not None and set_back_s:
                    entry.vanish(entry.vanished_at - set_back_s)  # so that its end is asked for
                elif key not in listed and entry.job.ended_at is None:
                    entry.vanish(snapshot.at)
        self._index()
        self._snapshot_at = snapshot.at
        if snapshot.ended_complete:
            self._ended_until = snapshot.at

    def fold(self, now: float) -> None:
        for node, sample in self.inbox.take(self._is_ready, now):
            entries = {id(entry): entry for entry in self._by_node.get(node, ())}
            for host in sample.jobs:
                unplaced = (e for e in self._by_id.get(host.job_id, ()) if not e.job.slots)
                entries.update((id(entry), entry) for entry in unplaced)
            for entry in entries.values():
                if moment := moment_of(entry.job, node, sample):
                    with self._lock:
                        entry.meter.add(moment, sample.interval_s)
                        entry.latest[node] = moment
                    for listener in self._listeners:
                        listener(moment)

    def finished(self, now: float) -> list[Run]:
        """Runs for which nothing more is awaited, in order of ending."""
        done = [entry for entry in self._open.values() if self._is_finished(entry, now)]
        done.sort(key=lambda entry: entry.job.ended_at or 0)
        return [Run(entry.job, entry.meter.usage(entry.job)) for entry in done]

    def changes(self, finished: list[Run], *, everything: bool) -> Changes:
        """Starts and ends are saved as they happen, and running sums only with `everything`."""
        changes = Changes(closed_runs=finished)
        closing = {run.job.key for run in finished}
        for key, entry in self._open.items():
            if key in closing:
                if timeline := entry.meter.timeline(entry.job):
                    changes.timelines[key] = timeline
            elif everything or not entry.saved:
                # An end that is only inferred is not stored: a restart must go on waiting for it.
                job = _still_running(entry.job) if entry.vanished_at else entry.job
                changes.open_runs.append(Run(job, entry.meter.usage(job)))
                if everything:
                    changes.meters[key] = encode(entry.meter)
        changes.states[_ENDED_UNTIL] = self._ended_until
        if everything:
            changes.states[_POSITIONS] = self.inbox.positions()
        return changes

    def saved(self, changes: Changes) -> None:
        with self._lock:
            for run in changes.open_runs:
                self._open[run.job.key].saved = True
            for run in changes.closed_runs:
                del self._open[run.job.key]
                self._closed.add(run.job.key)
        if changes.closed_runs:
            self._index()
        positions = changes.states.get(_POSITIONS)
        if isinstance(positions, dict):
            self.inbox.mark_saved(positions)

    def _note(self, job: Job) -> None:
        entry = self._open.get(job.key)
        if entry is None:
            self._open[job.key] = _Open(job)
            return
        if job.ended_at is None and entry.job.ended_at and entry.vanished_at is None:
            return  # the queue lags behind the history
        known = entry.job
        entry.saved &= job.ended_at == known.ended_at
        entry.vanished_at = None
        if (known.slots and not job.slots) or (known.workload and not job.workload):
            job = replace(
                job, slots=job.slots or known.slots, workload=job.workload or known.workload
            )
        entry.job = job

    def _index(self) -> None:
        by_node, by_id = defaultdict(list), defaultdict(list)
        for entry in self._open.values():
            by_id[entry.job.id].append(entry)
            for node in {slot.node for slot in entry.job.slots}:
                by_node[node].append(entry)
        self._by_node, self._by_id = dict(by_node), dict(by_id)

    def _is_ready(self, sample: NodeSample) -> bool:
        if sample.at > self._snapshot_at:
            return False
        if self._snapshot_at - sample.at > 2 * self._config.service.interval_s + 5:
            return True
        # A job that came and went between two looks may not have reached the history yet.
        owners = {p.job_id for device in sample.devices for p in device.processes or ()}
        return all(owner is None or owner in self._by_id for owner in owners)

    def _is_finished(self, entry: _Open, now: float) -> bool:
        ended_at = entry.job.ended_at
        if ended_at is None:
            return False
        if entry.vanished_at is not None:
            return self._ended_until - entry.vanished_at > _WAIT_FOR_ENDING_S
        nodes: Iterable[str] = {slot.node for slot in entry.job.slots} or entry.meter.nodes
        reached = [self.inbox.folded_at(node) for node in nodes] or [None]
        if any(at is not None and at < ended_at for at in reached):
            return now - max(ended_at, self._started_at) > _WAIT_FOR_SPOOL_S
        if None in reached:
            first_report_s = 3 * self._config.agent.interval_s + 2 * self._config.service.interval_s
            return now - max(ended_at, self._started_at) > first_report_s + 10
        return True


def _still_running(job: Job) -> Job:
    return replace(job, state=State.RUNNING, ended_at=None)
