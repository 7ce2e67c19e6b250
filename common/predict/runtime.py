"""Runtime, by a weighted vote among earlier runs.

Runtimes have two humps, quick failures and full runs, and a regression lands between them. So each
earlier run votes for its own runtime, with a weight that falls as it differs from the job at hand.
How much each difference matters is learned from the site's own jobs as they end, and so is the
quantile of the votes that covers 95% of them.
"""

import math
from array import array
from collections.abc import Callable
from functools import lru_cache
from itertools import repeat
from typing import NamedTuple

import numpy as np

from gputrim.common.predict.names import name_pattern
from gputrim.common.predict.precedents import Array, Precedents
from gputrim.common.records.jobs import Job, State

_AIMED_MISS_RATE = 0.045  # a little under 5%, since the longest jobs report their misses late
_AT_LIMIT = 0.98
_RAN_ITS_COURSE = (State.COMPLETED, State.TIMEOUT)
# Voters: the last runs of the user, of the same request, of the same name by anyone, and of all.
_VOTERS = (80, 24, 24, 8)

# A run is a row of these. A difference d counts as log(1 + min(d, cap)), so a cap of e - 1 means
# "same or not". The weight is where learning starts: -1.1 leaves a third of the vote.
_SAME, _ANY = math.e - 1, math.inf
_COLUMNS = {
    "user": (_SAME, -3.0),
    "workload": (_SAME, -0.5),
    "name": (_SAME, -0.5),
    "name_pattern": (_SAME, -1.0),
    "limit": (_SAME, -1.5),
    "size": (_SAME, -1.0),
    "place": (_SAME, -0.5),
    "log_limit": (_ANY, 0.0),
    # What the owner had just seen: a job sent moments after a crash is like others that were.
    "log_pause": (_ANY, 0.0),
    "log_previous": (_ANY, 0.0),
    "log_previous_alike": (_ANY, 0.0),
    "submitted_min": (_ANY, 0.0),
    "ended_min": (_ANY, 0.0),
    "runtime_s": (_ANY, 0.0),
    "part_of_limit": (_ANY, 0.0),
    "at_limit": (_SAME, 0.0),
    "failed": (_SAME, 0.0),
    # Filled in for each vote.
    "rank": (_ANY, -1.0),
    "from_request": (_SAME, 0.0),
    "from_others": (_SAME, 0.0),
}
_CAPS = np.tile([cap for cap, _ in _COLUMNS.values()], (sum(_VOTERS), 1))
_NAME, _LOG_LIMIT, _ENDED, _RUNTIME, _REACHED, _RANK = map(
    list(_COLUMNS).index, ("name", "log_limit", "ended_min", "runtime_s", "at_limit", "rank")
)
_UNKNOWN_YET = (0.0,) * (len(_COLUMNS) - _RUNTIME)

# A weight also shifts with the situation: five figures near -1 to 1, beside a constant.
_SITUATIONS = 6
_PRIOR_STRENGTH = (50.0, *[300.0] * (_SITUATIONS - 1))
_BATCH = 32
_MEMORY = 20_000  # lessons; older ones fade, so that the weights follow drift
_STUDY_EVERY = 10  # once there have been that many
_CAUTION_STEP = 0.03

# On arrays this short, the wrappers of `sum` and `cumsum` cost a third of the call.
_total, _running_total = np.add.reduce, np.add.accumulate


class Runtime(NamedTuple):
    point_s: float
    bound_s: float
    runs: int  # of the same request, among the voters
    newcomer: bool  # the user has no run yet, so this is a guess from other users' jobs
    limit_chance: float  # of running until the time limit


class _Request(NamedTuple):
    groups: tuple[int, ...]  # in the order of _VOTERS
    columns: tuple[float, ...]  # the start of its row, up to log_limit


class _Question(NamedTuple):
    row: list[float]
    situation: tuple[float, ...]
    voters: list["array[int]"]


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
        self._precedents = Precedents(len(_COLUMNS), capacity)
        self._importance = np.zeros((_SITUATIONS, len(_COLUMNS)))
        self._importance[0] = [weight for _, weight in _COLUMNS.values()]
        self._prior = np.multiply.outer(_PRIOR_STRENGTH, np.eye(len(_COLUMNS)))
        self._evidence = np.zeros_like(self._prior)
        self._gradients: list[Array] = []
        self._caution = -math.log(_AIMED_MISS_RATE)

    def predict(self, job: Job) -> Runtime | None:
        if not (question := self._ask(job, self._precedents.count)):
            return None
        votes = self._vote(job, question)
        limit_chance = float(votes.weights.dot(votes.at_limit))
        own, alike = question.voters[:2]
        return Runtime(*self._count(job, votes), len(alike), not own, limit_chance)

    def expect(self, job: Job, of_runtimes_s: Callable[[Array], Array]) -> float | None:
        """The mean of a function of the runtime. With two humps, no single runtime gives it."""
        if not (question := self._ask(job, self._precedents.count)):
            return None
        votes = self._vote(job, question)
        return float(votes.weights.dot(of_runtimes_s(votes.runtimes_s)))

    def learn(self, job: Job) -> None:
        """From a job that has ended, and that no neighbour slowed."""
        runtime_s, ended_at, precedents = job.runtime_s, job.ended_at, self._precedents
        if not runtime_s or ended_at is None or runtime_s < 0:
            return
        count = precedents.count_before(job.submitted_at)
        studies = precedents.count < _MEMORY or precedents.count % _STUDY_EVERY == 0
        if studies and (question := self._ask(job, count)):
            self._study(job, runtime_s, question)
        request = _request_of(job)
        own = precedents.latest(request.groups[0], 1, count)
        alike = precedents.latest(request.groups[1], 1, count)
        row = self._row(job, request, own, alike)
        row[_ENDED:_RANK] = (
            ended_at / 60,
            runtime_s,
            _SAME * min(runtime_s / (job.held.time_limit_s or math.inf), 1),
            reached_limit(job),
            job.state not in _RAN_ITS_COURSE,
        )
        precedents.add(row, ended_at, request.groups)

    def _ask(self, job: Job, count: int) -> _Question | None:
        """Describes a job as it looked when `count` runs had ended, if any had."""
        request, precedents = _request_of(job), self._precedents
        voters = list(map(precedents.latest, request.groups, _VOTERS, repeat(count)))
        own, alike, _, anyone = voters
        if not anyone:
            return None
        row = self._row(job, request, own, alike)
        log_limit, log_pause, log_previous = row[_LOG_LIMIT : _LOG_LIMIT + 3]
        same_name = bool(own) and precedents.cell(own[-1], _NAME) == row[_NAME]
        situation = (
            1,
            (log_pause - 3) / 3,
            (log_previous - 7) / 3,
            same_name - 0.5,
            (math.log1p(len(alike)) - 2) / 2,
            (log_limit - 9.5) / 2,
        )
        return _Question(row, situation, voters)

    def _row(
        self, job: Job, request: _Request, own: "array[int]", alike: "array[int]"
    ) -> list[float]:
        cell, now_min = self._precedents.cell, job.submitted_at / 60
        return [
            *request.columns,
            math.log1p(abs(now_min - cell(own[-1], _ENDED))) if own else 9.0,
            math.log(cell(own[-1], _RUNTIME)) if own else 7.0,
            math.log(cell(alike[-1], _RUNTIME)) if alike else 0.0,
            now_min,
            now_min,
            *_UNKNOWN_YET,
        ]

    def _vote(self, job: Job, question: _Question) -> _Votes:
        own, alike, namesakes, anyone = question.voters
        rows = self._precedents.rows(own + alike + namesakes + anyone)
        rows[:, _RANK:] = _standing(len(own), len(alike), len(namesakes), len(anyone))
        differences = rows - question.row
        np.abs(differences, out=differences)
        np.minimum(differences, _CAPS[: len(rows)], out=differences)
        np.log1p(differences, out=differences)
        scores = differences.dot(np.dot(question.situation, self._importance))
        weights = np.exp(scores - scores[scores.argmax()])
        at_limit, runtimes_s = rows[:, _REACHED], rows[:, _RUNTIME]
        if limit_s := float(job.requested.time_limit_s or 0):
            # A run that was cut off needed more than it got: all of this limit, for all we know.
            runtimes_s = np.minimum(runtimes_s + at_limit * limit_s, limit_s)
        return _Votes(differences, weights / _total(weights), runtimes_s, at_limit)

    def _count(self, job: Job, votes: _Votes) -> tuple[float, float]:
        """The runtime with the best expected min/max ratio to the truth, and the bound."""
        order = votes.runtimes_s.argsort()
        times_s, weights = votes.runtimes_s[order], votes.weights[order]
        longer = _running_total(weights / times_s)
        accuracy = _running_total(weights * times_s) / times_s + (longer[-1] - longer) * times_s
        point_s = times_s.item(accuracy.argmax())
        place = int(_running_total(weights).searchsorted(1 - math.exp(-self._caution)))
        # Where even the longest vote is too often too short, more caution stretches it.
        stretch = 1.1 * max(1, self._caution - 4)
        bound_s = max(point_s, times_s.item(min(place, len(order) - 1))) * stretch
        return point_s, min(bound_s, job.requested.time_limit_s or math.inf)

    def _study(self, job: Job, runtime_s: float, question: _Question) -> None:
        """Moves the bound towards its coverage, and weight towards the votes that came close."""
        votes = self._vote(job, question)
        runtime_s = min(runtime_s, job.requested.time_limit_s or math.inf)
        surprise = (runtime_s > self._count(job, votes)[1]) - _AIMED_MISS_RATE
        self._caution = min(max(self._caution + _CAUTION_STEP * surprise, 1), 6)

        ratios = votes.runtimes_s / runtime_s
        earned = votes.weights * (np.minimum(ratios, 1 / ratios) ** 3 + 0.003)
        pull = (earned / earned.sum() - votes.weights).dot(votes.differences)
        self._gradients.append(np.multiply.outer(question.situation, pull))
        if len(self._gradients) == _BATCH:
            # A Newton step. Plain gradient steps are thrown about by one user's burst of jobs.
            batch, self._gradients = np.stack(self._gradients, axis=2), []
            fading = 1 - _BATCH / _MEMORY
            self._evidence = self._evidence * fading + batch @ batch.swapaxes(1, 2)
            step = np.linalg.solve(self._prior + self._evidence, batch.sum(axis=2, keepdims=True))
            self._importance = self._importance + step[:, :, 0]


def _request_of(job: Job) -> _Request:
    asked = job.requested
    return _request(
        job.user,
        job.workload.key if job.workload else job.name,
        job.name,
        asked.time_limit_s or 0,
        (asked.gpus, asked.nodes, asked.gpu_type or ""),
        (job.account, job.partition),
    )


@lru_cache(maxsize=4096)
def _request(
    user: str, workload: str, name: str, limit_s: int, size: tuple[object, ...], place: object
) -> _Request:
    pattern = name_pattern(name)
    groups = user, (user, pattern, limit_s, *size[:2]), (pattern,), ()
    columns = (
        *map(hash, (user, workload, name, pattern)),
        limit_s * 2,
        *map(hash, (size, place)),
        math.log(limit_s or 4 * 3600),
    )
    return _Request(tuple(map(hash, groups)), tuple(map(float, columns)))


@lru_cache(maxsize=2048)
def _standing(*sizes: int) -> Array:
    """The last three columns, for groups of voters of these sizes."""
    group = np.repeat(np.arange(len(sizes)), sizes)
    ranks = np.repeat(np.cumsum(sizes), sizes) - np.arange(1, len(group) + 1)
    return np.column_stack((ranks, (group == 1) * _SAME, (group > 1) * _SAME))
