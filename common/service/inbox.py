"""Samples that have arrived and wait to be matched with the scheduler's list of jobs.

A node's cursor says how far its samples are received, folded and saved. Agents keep what is not
yet saved and send it again after a restart, so each sample counts exactly once.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from gputrim.common.records.samples import NodeSample, Receipt, SampleBatch

# About 100 MB. Past it agents keep their samples, and send them when there is room.
_MOST_WAITING_READINGS = 100_000
_MOST_AHEAD_S = 60


@dataclass(slots=True)
class _Cursor:
    received: int = 0
    folded: int = 0
    saved: int = 0
    folded_at: float = 0.0
    waiting: deque[NodeSample] = field(default_factory=deque)


class Inbox:
    def __init__(self, saved: Mapping[str, tuple[int, float]]) -> None:
        self._cursors = {node: _Cursor(n, n, n, at) for node, (n, at) in saved.items()}
        self._newest: dict[str, NodeSample] = {}
        self._waiting_readings = 0
        self._lock = threading.Lock()
        self.samples_received = 0
        self.faults = 0

    def receive(self, batch: SampleBatch, now: float) -> Receipt:
        with self._lock:
            cursor = self._cursors.setdefault(batch.node, _Cursor())
            # An agent that is ahead of us must first go back and send what a restart lost.
            for sample in batch.samples if batch.after <= cursor.received else ():
                if self._waiting_readings >= _MOST_WAITING_READINGS:
                    break
                if sample.sequence > cursor.received:
                    cursor.received = sample.sequence
                    cursor.waiting.append(sample)
                    self._newest[batch.node] = sample
                    self._waiting_readings += _readings(sample)
                    self.samples_received += 1
                    self.faults += sample.faults
            return Receipt(received=cursor.received, saved=cursor.saved, at=now)

    def take(
        self, is_ready: Callable[[NodeSample], bool], now: float
    ) -> Iterator[tuple[str, NodeSample]]:
        """Each node's samples in order, up to its first that is not ready."""
        with self._lock:
            cursors = list(self._cursors.items())
        for node, cursor in cursors:
            while cursor.waiting:
                sample = cursor.waiting[0]
                # A clock has moved. It belongs to no known time, and waiting would block the node.
                misdated = sample.at > now + _MOST_AHEAD_S
                if not misdated and not is_ready(sample):
                    break
                with self._lock:
                    cursor.waiting.popleft()
                    self._waiting_readings -= _readings(sample)
                    self.faults += misdated
                cursor.folded = sample.sequence
                if not misdated:
                    cursor.folded_at = sample.at
                    yield node, sample

    def folded_at(self, node: str) -> float | None:
        """None if no agent has ever reported from there."""
        cursor = self._cursors.get(node)
        return cursor.folded_at if cursor else None

    def newest(self) -> dict[str, NodeSample]:
        with self._lock:
            return dict(self._newest)

    def positions(self) -> dict[str, tuple[int, float]]:
        with self._lock:
            return {node: (c.folded, c.folded_at) for node, c in self._cursors.items()}

    def forget_nodes(self, silent_since: float) -> None:
        """One that comes back starts afresh: its agent has dropped what was saved."""
        with self._lock:
            for node, cursor in list(self._cursors.items()):
                if cursor.folded_at < silent_since and cursor.saved == cursor.received:
                    del self._cursors[node]
                    self._newest.pop(node, None)

    def mark_saved(self, positions: Mapping[str, tuple[int, float]]) -> None:
        for node, (sequence, _) in positions.items():
            self._cursors[node].saved = sequence


def _readings(sample: NodeSample) -> int:
    return 1 + len(sample.devices)
