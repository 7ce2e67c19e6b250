"""Recent values of one quantity, and how high the next may be."""

import math
from array import array
from bisect import bisect_right
from collections.abc import Sequence

WINDOW = 40

# One-sided quantiles of Student's t, for at least this many runs.
_RUNS = (2, 3, 4, 5, 6, 8, 11, 16, 31)
_T_90 = (3.08, 1.89, 1.64, 1.53, 1.48, 1.41, 1.37, 1.34, 1.31)
_T_99 = (31.82, 6.96, 4.54, 3.75, 3.36, 3.00, 2.76, 2.60, 2.46)
_MAX_LOG_REACH = math.log(4)  # over the highest value seen; more would only look precise
_NONE = array("d")  # half the memory of tuples, which counts in 150,000 ledgers


class Tally:
    """Values are replaced, never changed in place, so another thread may read at any time."""

    __slots__ = ("_safe", "exact", "seen")

    def __init__(self) -> None:
        self.exact = _NONE  # from runs that showed their whole need
        self.seen = _NONE  # those, and lower bounds from all other runs
        self._safe: tuple[object, float] = None, 0.0  # the last answer, and what was seen by then

    def add(self, value: float, *, exact: bool) -> None:
        latest = array("d", (value,))
        if exact:
            self.exact = self.exact[1 - WINDOW :] + latest
        self.seen = self.seen[1 - WINDOW :] + latest

    @property
    def values(self) -> Sequence[float]:
        return self.exact or self.seen

    @property
    def typical(self) -> float:
        """The median of the last five, which follows a change within three runs."""
        latest = sorted(self.values[-5:])
        return latest[len(latest) // 2]

    @property
    def highest(self) -> float:
        return max(self.seen + self.exact)

    def likely_ceiling(self) -> float:
        """For what is merely slower if exceeded: busy shares of 0.18, 0.20 and 0.22 give 0.24."""
        return max(self.highest, _prediction_limit(self.values, _T_90))

    def safe_ceiling(self) -> float:
        """For memory, which varies by factors. Runs that disagree give a ceiling far above them.

        Peaks of 6.0, 6.1 and 6.2 GiB give 7.0; of 4, 6 and 8 GiB, 32; forty runs within 2% of
        6 GiB, 6.2.
        """
        seen, (answered_for, ceiling) = self.seen, self._safe
        if seen is not answered_for:
            highest = self.highest
            limit = _prediction_limit(list(map(math.log1p, self.values)), _T_99)
            ceiling = max(highest, math.expm1(min(limit, math.log1p(highest) + _MAX_LOG_REACH)))
            self._safe = seen, ceiling
        return ceiling


def _prediction_limit(values: Sequence[float], t_by_runs: Sequence[float]) -> float:
    """What the next draw from the same normal distribution stays under."""
    count = len(values)
    mean = sum(values) / count
    if count == 1:
        return mean
    deviation = math.dist(values, [mean] * count) / math.sqrt(count - 1)
    t = t_by_runs[bisect_right(_RUNS, count) - 1]
    return mean + t * deviation * math.sqrt(1 + 1 / count)
