"""How the site's memory bounds have fared, and what follows from that."""

from bisect import bisect_left, insort
from collections import deque

_WINDOW = 1000
_FORGET_AFTER_S = 7 * 86400
_MISSES_TO_STOP = 5  # fewer say nothing about a rate near 1%
_STRAYS = 2  # nor should one or two surprises widen every workload's bound


class Margin:
    """The factor over a ceiling that would have covered nearly all recent runs."""

    def __init__(self, least: float, miss_rate: float) -> None:
        self.factor = least
        self._least = least
        self._miss_rate = miss_rate
        self._in_order: deque[float] = deque()
        self._by_size: list[float] = []

    def observe(self, peak_over_ceiling: float) -> None:
        self._in_order.append(peak_over_ceiling)
        insort(self._by_size, peak_over_ceiling)
        if len(self._in_order) > _WINDOW:
            del self._by_size[bisect_left(self._by_size, self._in_order.popleft())]
        allowed = max(_STRAYS, int(len(self._by_size) * self._miss_rate))
        if allowed < len(self._by_size):
            self.factor = max(self._least, self._by_size[-1 - allowed])


class TrackRecord:
    """Runs that had a bound fit for trimming, trimmed or not, and those that went over it.

    Untrimmed runs count so that the record exists before `enforce` is turned on, and can recover
    while trimming is stopped.
    """

    def __init__(self, budget: float) -> None:
        self.checked = 0
        self.missed = 0
        self.suspended: str | None = None  # why nothing may be trimmed for now
        self._budget = budget
        self._recent: deque[tuple[float, bool]] = deque()
        self._recent_misses = 0

    @property
    def recent_miss_rate(self) -> float | None:
        return self._recent_misses / len(self._recent) if self._recent else None

    def observe(self, at: float, *, missed: bool) -> None:
        self.checked += 1
        self.missed += missed
        self._recent.append((at, missed))
        self._recent_misses += missed
        while len(self._recent) > _WINDOW or self._recent[0][0] < at - _FORGET_AFTER_S:
            self._recent_misses -= self._recent.popleft()[1]
        misses, runs = self._recent_misses, len(self._recent)
        over_budget = misses >= _MISSES_TO_STOP and misses > self._budget * runs
        self.suspended = (
            f"{misses} of the site's last {runs} GPU memory bounds were too low, "
            f"which is over the budget of {self._budget:.1%}"
            if over_budget
            else None
        )
