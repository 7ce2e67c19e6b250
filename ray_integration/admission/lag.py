"""How much of each owner's admitted work is, on average, not running yet.

Ray serves waiting work in an order of its own, and the same owner may always come last. Counted
as held, that wait would come out of the owner's share.
"""

from collections import defaultdict
from collections.abc import Mapping

from gputrim.common.records.jobs import Snapshot

Owner = tuple[str, str]  # account and user

_SMOOTHING = 0.5
_MOST = 0.3  # beyond this it is not Ray's order, but work that cannot run


class Lag:
    def __init__(self) -> None:
        self.gpus: dict[Owner, float] = {}
        self._admitted_gpu_s: dict[Owner, float] = defaultdict(float)
        self._observed_s = 0.0
        self._observed_at: float | None = None
        self._snapshot_at: float | None = None

    def observe(self, admitted: Mapping[Owner, float], now: float) -> None:
        seconds, self._observed_at = now - (self._observed_at or now), now
        self._observed_s += seconds
        for owner, gpus in admitted.items():
            self._admitted_gpu_s[owner] += gpus * seconds

    def compare(self, snapshot: Snapshot) -> None:
        since, self._snapshot_at = self._snapshot_at or snapshot.at, snapshot.at
        if snapshot.at <= since or self._observed_s <= 0:
            return
        ran: dict[Owner, float] = defaultdict(float)
        for job in (*snapshot.running, *snapshot.ended):
            seconds = min(job.ended_at or snapshot.at, snapshot.at) - max(job.key.started_at, since)
            ran[job.account, job.user] += job.held.gpus * max(0.0, seconds) / (snapshot.at - since)
        earlier, self.gpus = self.gpus, {}
        for owner, gpu_s in self._admitted_gpu_s.items():
            admitted = gpu_s / self._observed_s
            lag = earlier.get(owner, 0.0)
            lag += _SMOOTHING * (admitted - ran[owner] - lag)
            self.gpus[owner] = max(0.0, min(lag, _MOST * admitted))
        self._admitted_gpu_s.clear()
        self._observed_s = 0.0
