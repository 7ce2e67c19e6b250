"""The one offset that gputrim adds to a waiting job's priority: a boost, less a penalty.

Invariants: the offset stays within `max_points` either way; waiting earns the same boost that being
short does, so a long job is overtaken only for a while; and a job that shares a card is never
lifted over one that waits for a whole GPU, which a stream of sharers would starve.
"""

import heapq
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gputrim.common.config.priority import PrioritySettings
from gputrim.common.config.root import Config
from gputrim.common.predict.precedents import Array
from gputrim.common.predict.runtime import RuntimeModel
from gputrim.common.records.decisions import Action, Decision, Mode, Policy
from gputrim.common.records.jobs import Job, PriorityWeights, Snapshot

_STEPS = 20  # each change costs the scheduler an update, so offsets move in steps
_MOVES_AT_STEPS = 0.75  # more than a half, so that a forecast between two steps does not flicker
_RETRY_S = 600  # a change that keeps failing, or being undone, is one decision for this long
_MOST_UPDATES = 200  # at one look, however long the queue: each is a call to the scheduler
_LEAST_POINTS = 100
_SHORT_S = 3600

BlockedTimes = Mapping[tuple[str, float], float]  # seconds, by a job's id and submission


class Grounds(NamedTuple):
    """Each from 0 to 1."""

    shortness: float
    waited: float
    penalty: float

    def offset(self, step: int, current: int) -> int:
        steps = (max(self.shortness, self.waited) - self.penalty) * _STEPS
        return (
            current if abs(steps * step - current) < _MOVES_AT_STEPS * step else round(steps) * step
        )


class Scope(NamedTuple):
    """The boost and the penalty have a mode each. Whichever goes further makes the offset."""

    mode: Mode
    boosts: bool
    penalizes: bool

    def grounds(
        self, short: float, waited_s: float, penalty: float, settings: PrioritySettings
    ) -> Grounds:
        waited = min(waited_s / settings.catch_up_s, 1)
        return Grounds(short * self.boosts, waited * self.boosts, penalty * self.penalizes)


class Waiting(NamedTuple):
    """What the rule about sharers needs to know of a job."""

    base: float  # its priority without any offset
    submitted_at: float
    is_share: bool
    offset: int


def step_points(settings: PrioritySettings, weights: PriorityWeights) -> int:
    points = settings.max_points
    if points is None:
        points = max(weights.age, weights.fair_share // 10, _LEAST_POINTS)
    return points // _STEPS


def shortness(runtimes: RuntimeModel, job: Job, now: float) -> float:
    """Near 1 for a job that will take minutes, a half for an hour, and 0.04 for a day."""

    def of(runtimes_s: Array) -> Array:
        return _SHORT_S / (_SHORT_S + runtimes_s)

    expected = runtimes.expect(replace(job, submitted_at=now), of)
    if expected is None:
        return float(of(np.array(job.requested.time_limit_s or math.inf)))
    return expected


def scope_of(config: Config, job: Job) -> Scope:
    boost, penalty = config.mode_for(config.priority, job), config.mode_for(config.fair_share, job)
    mode = max(boost, penalty, key=list(Mode).index)
    return Scope(mode, boost is mode, penalty is mode)


def behind_whole_gpus(queue: Sequence[Waiting]) -> list[int]:
    """The offsets, with no sharer's above that of a whole-GPU job which is ahead of it.

    Partitions may share nodes, so they make no difference.
    """
    offsets = [job.offset for job in queue]
    lowest: int | None = None
    places = [(-job.base, job.submitted_at, job.is_share, at) for at, job in enumerate(queue)]
    for _, _, is_share, at in sorted(places):
        capped = offsets[at] if lowest is None else min(offsets[at], lowest)
        if is_share:
            offsets[at] = capped
        else:
            lowest = capped
    return offsets


def prioritize(
    snapshot: Snapshot,
    runtimes: RuntimeModel,
    penalty_of: Callable[[Job], float],
    blocked_s: BlockedTimes,
    config: Config,
) -> list[Decision]:
    """Decisions for waiting jobs whose offset should change. Small changes may have to wait."""
    changes = list(_changes(snapshot, runtimes, penalty_of, blocked_s, config))
    enforced = (change for change in changes if change.mode is Mode.ENFORCE)
    advice = (change for change in changes if change.mode is not Mode.ENFORCE)
    return [*heapq.nsmallest(_MOST_UPDATES, enforced, key=_urgency), *advice]


def _urgency(change: Decision) -> tuple[int, int]:
    """Sharers fall first and rise last, so that none passes a job whose change is put off."""
    move = (change.priority_offset or 0) - change.job.priority_offset
    return (1 if move > 0 else -1) * change.job.held.is_share, -abs(move)


def _changes(
    snapshot: Snapshot,
    runtimes: RuntimeModel,
    penalty_of: Callable[[Job], float],
    blocked_s: BlockedTimes,
    config: Config,
) -> Iterator[Decision]:
    now, weights = snapshot.at, snapshot.priority_weights
    if not weights or not (step := step_points(config.priority, weights)):
        return
    jobs = [job for job in snapshot.pending if not job.blocked and job.priority is not None]
    known: dict[object, float] = {}  # the tasks of an array are asked about once
    queue, plans = [], []
    for job in jobs:
        scope, wanted, grounds = scope_of(config, job), job.priority_offset, None
        if scope.mode is not Mode.OBSERVE and _is_ours(job, step):
            if (request := request_of(job)) not in known:
                known[request] = shortness(runtimes, job, now)
            waited_s = now - job.submitted_at - blocked_s.get((job.id, job.submitted_at), 0)
            grounds = scope.grounds(known[request], waited_s, penalty_of(job), config.priority)
            wanted = grounds.offset(step, job.priority_offset)
        plans.append((job, scope.mode, grounds, wanted))
        # Sharers are held behind what a whole-GPU job really gets, not what it is only advised.
        real = wanted if scope.mode is Mode.ENFORCE or job.held.is_share else job.priority_offset
        base = (job.priority or 0) - job.priority_offset
        queue.append(Waiting(base, job.submitted_at, job.held.is_share, real))

    for (job, mode, grounds, wanted), most in zip(plans, behind_whole_gpus(queue), strict=True):
        points = max(most // step, -_STEPS) * step if job.held.is_share else wanted
        if grounds is None or points == job.priority_offset:
            continue
        yield Decision(
            policy=Policy.PRIORITY,
            action=Action.PRIORITIZE,
            job=job,
            at=now,
            mode=mode,
            reason=_reason(points, grounds, capped=points < wanted),
            evidence={name: round(value, 2) for name, value in grounds._asdict().items()},
            priority_offset=points,
            # An offset may come round again, but advice is worth recording only once.
            occasion=f"{job.priority_offset} {points} {now // _RETRY_S:.0f}"
            if mode is Mode.ENFORCE
            else "",
        )


def count_blocked(before: BlockedTimes, pending: Sequence[Job], elapsed_s: float) -> BlockedTimes:
    """Time on hold or behind a dependency earns no boost, or holding a job would pay."""
    keys = (((job.id, job.submitted_at), job.blocked) for job in pending)
    return {key: before.get(key, 0) + elapsed_s * blocked for key, blocked in keys}


def request_of(job: Job) -> object:
    """Jobs with the same one have the same forecast."""
    return job.user, job.name, job.workload, job.requested, job.account, job.partition


def _is_ours(job: Job, step: int) -> bool:
    """A rerun's offset keeps its place in the queue, and any odd figure is an administrator's."""
    current = job.priority_offset
    return not job.is_rerun and current % step == 0 and abs(current) <= step * _STEPS


def _reason(points: int, grounds: Grounds, *, capped: bool) -> str:
    causes = {
        "of how soon it is likely to end": grounds.shortness > grounds.waited,
        "of how long it has waited": grounds.waited > grounds.shortness,
        "its owner lately held GPUs idle": grounds.penalty > 0,
        "it may not pass a job that waits for a whole GPU": capped,
    }
    why = ", and ".join(cause for cause, holds in causes.items() if holds) or "its penalty is over"
    return f"its priority is moved by {points:+} points because {why}"
