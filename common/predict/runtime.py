"""Runtime, by a weighted vote among earlier runs.

Runtimes have two humps, quick failures and full runs, and a regression lands between them. So each
earlier run votes for its own runtime, with a weight that falls as it differs from the job at hand.
How much each difference matters is learned from the site's own jobs as they end, and so is the
quantile of the votes that covers 95% of them.
"""

import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gputrim.common.predict.names import name_pattern
from gputrim.common.predict.recent import Recent
from gputrim.common.records.jobs import Job, State

Array = NDArray[np.float64]

COVERAGE = 0.95
_NO_LIMIT_S = 366 * 86400.0
_AT_LIMIT = 0.98
_USER_RUNS, _REQUEST_RUNS, _SITE_RUNS = 80, 24, 16

# A run is a row of these. A difference d counts as log(1 + min(d, cap)); a cap of e - 1 makes it
# "same or not". The weight is where learning starts: -1.1 leaves a third of the vote.
_SAME = math.e - 1
_COLUMNS = {
    "user": (_SAME, -3.0),
    "workload": (_SAME, -1.0),
    "name": (_SAME, -0.5),
    "name_pattern": (_SAME, -1.0),
    "limit_s": (_SAME, -1.5),
    "size": (_SAME, -1.0),
    "place": (_SAME, -0.5),
    "log_pause": (math.inf, 0.0),
    "log_previous_s": (math.inf, 0.0),
    "submitted_min": (math.inf, 0.0),
    "ended_min": (math.inf, 0.0),
    "runtime_s": (math.inf, 0.0),
    "at_limit": (_SAME, 0.0),
    "failed": (_SAME, 0.0),
    "rank": (math.inf, -1.0),
    "from_request": (_SAME, 0.0),
}
_CAPS = np.array([cap for cap, _ in _COLUMNS.values()])
_ENDED, _RUNTIME, _REACHED, _RANK, _FROM = map(
    list(_COLUMNS).index, ("ended_min", "runtime_s", "at_limit", "rank", "from_request")
)
_NO_ROWS = np.empty((0, len(_COLUMNS)))
_ORDINALS = np.arange(max(_USER_RUNS, _REQUEST_RUNS, _SITE_RUNS), dtype=np.float64)

_STEP = 0.02
_CAUTION_STEP = 0.04
_STUDY_ALL_UNTIL = 20_000  # then one run in `_STUDY_EVERY`, which is enough to follow drift
_STUDY_EVERY = 7


class Runtime(NamedTuple):
    point_s: float
    bound_s: float
    runs: int  # the user's own, among the voters
    limit_chance: float  # of running until the time limit


class _Votes(NamedTuple):
    differences: Array
    weights: Array  # sum to 1
    runtimes_s: Array
    at_limit: Array


def reached_limit(job: Job) -> bool:
    limit_s = job.held.time_limit_s
    return job.state is State.TIMEOUT or bool(
        limit_s and (job.runtime_s or 0) >= _AT_LIMIT * limit_s
    )


class RuntimeModel:
    def __init__(self, capacity: int) -> None:
        # Newest first. Arrays are replaced, never changed, so another thread may read at any time.
        self._by_user: Recent[Array] = Recent(capacity)
        self._by_request: Recent[Array] = Recent(capacity)
        self._site = _NO_ROWS
        self._importance = np.array([weight for _, weight in _COLUMNS.values()])
        self._gradient_size = np.ones(len(_COLUMNS))
        self._caution = -math.log(1 - COVERAGE)
        self._learned = 0

    def predict(self, job: Job) -> Runtime | None:
        own = self._by_user.get(job.user, _NO_ROWS)
        alike = self._by_request.get(_request(job), _NO_ROWS)
        if not len(self._site):
            return None
        votes = self._vote(job, _describe(job, own), own, alike, self._site)
        point_s, bound_s = self._count(votes, job)
        return Runtime(point_s, bound_s, len(own), float(votes.weights @ votes.at_limit))

    def learn(self, job: Job) -> None:
        """From a job that has ended, and that no neighbour slowed."""
        runtime_s, ended_at = job.runtime_s, job.ended_at
        if not runtime_s or ended_at is None or runtime_s < 0:
            return
        request = _request(job)
        own = self._by_user.get(job.user, _NO_ROWS)
        alike = self._by_request.get(request, _NO_ROWS)
        own_then = _ended_before(own, job)
        row = _describe(job, own_then)
        self._learned += 1
        if len(own_then) and (
            self._learned < _STUDY_ALL_UNTIL or self._learned % _STUDY_EVERY == 0
        ):
            alike_then, site_then = _ended_before(alike, job), _ended_before(self._site, job)
            self._study(job, runtime_s, self._vote(job, row, own_then, alike_then, site_then))
        row[_ENDED:_RANK] = (
            ended_at / 60,
            runtime_s,
            reached_limit(job),
            job.state not in (State.COMPLETED, State.TIMEOUT),
        )
        newest = row[np.newaxis]
        self._by_user.put(job.user, np.concatenate((newest, own[: _USER_RUNS - 1])))
        self._by_request.put(request, np.concatenate((newest, alike[: _REQUEST_RUNS - 1])))
        self._site = np.concatenate((newest, self._site[: _SITE_RUNS - 1]))

    def _vote(self, job: Job, row: Array, own: Array, alike: Array, site: Array) -> _Votes:
        rows = np.concatenate((own, alike, site))
        rows[:, _RANK] = np.concatenate([_ORDINALS[: len(part)] for part in (own, alike, site)])
        rows[len(own) : len(own) + len(alike), _FROM] = 1
        differences = np.log1p(np.minimum(np.abs(rows - row), _CAPS))
        scores = differences @ self._importance
        weights = np.exp(scores - scores.max())
        at_limit, runtimes_s = rows[:, _REACHED], rows[:, _RUNTIME]
        if limit_s := job.requested.time_limit_s:
            # A run that was cut off needed more than it got: all of this limit, for all we know.
            runtimes_s = np.minimum(np.maximum(runtimes_s, at_limit * limit_s), limit_s)
        return _Votes(differences, weights / weights.sum(), runtimes_s, at_limit)

    def _count(self, votes: _Votes, job: Job) -> tuple[float, float]:
        """The runtime with the best expected min/max ratio to the truth, and the bound."""
        order = votes.runtimes_s.argsort()
        times_s, weights = votes.runtimes_s[order], votes.weights[order]
        longer = (weights / times_s).cumsum()
        accuracy = (weights * times_s).cumsum() / times_s + (longer[-1] - longer) * times_s
        point_s = float(times_s[accuracy.argmax()])
        place = weights.cumsum().searchsorted(1 - math.exp(-self._caution))
        bound_s = max(point_s, float(times_s[min(place, len(order) - 1)])) * 1.1
        return point_s, min(bound_s, job.requested.time_limit_s or math.inf)

    def _study(self, job: Job, runtime_s: float, votes: _Votes) -> None:
        """Moves weight towards the votes that came close, and the bound towards its coverage."""
        runtime_s = min(runtime_s, job.requested.time_limit_s or math.inf)
        _, bound_s = self._count(votes, job)
        error = (runtime_s > bound_s) - (1 - COVERAGE)
        self._caution = min(max(self._caution + _CAUTION_STEP * error, 0.7), 12)

        ratios = votes.runtimes_s / runtime_s
        earned = votes.weights * (np.minimum(ratios, 1 / ratios) ** 2 + 0.01)
        gradient = (earned / earned.sum() - votes.weights) @ votes.differences
        self._gradient_size += 0.01 * (gradient**2 - self._gradient_size)
        step = _STEP / math.sqrt(1 + min(self._learned, _STUDY_ALL_UNTIL) / 500)
        self._importance = self._importance + step * gradient / np.sqrt(self._gradient_size + 1e-4)


def _request(job: Job) -> Hashable:
    asked = job.requested
    return job.user, name_pattern(job.name), asked.time_limit_s, asked.gpus, asked.nodes


def _ended_before(rows: Array, job: Job) -> Array:
    """Those that were known when the job was submitted."""
    return rows[np.count_nonzero(rows[:, _ENDED] >= job.submitted_at / 60) :]


def _describe(job: Job, own: Array) -> Array:
    """The row of a job that has yet to run. It includes what its owner had just seen happen."""
    asked, now_min = job.requested, job.submitted_at / 60
    pause_min, previous_s = 10_000.0, 3600.0
    if len(own):
        pause_min, previous_s = abs(now_min - own.item(0, _ENDED)), own.item(0, _RUNTIME)
    return np.array(
        (
            hash(job.user),
            hash(job.workload.key if job.workload else job.name),
            hash(job.name),
            hash(name_pattern(job.name)),
            (asked.time_limit_s or _NO_LIMIT_S) * 2,
            hash((asked.gpus, asked.nodes, asked.gpu_type)),
            hash((job.account, job.partition)),
            math.log1p(pause_min),
            math.log(previous_s),
            now_min,
            now_min,
            *(0, 0, 0, 0, 0),
        ),
        dtype=np.float64,
    )
