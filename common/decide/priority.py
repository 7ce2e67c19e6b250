"""The one offset that gputrim adds to a waiting job's priority: a boost, less a penalty.

Invariants: the offset stays within `max_points` either way; waiting earns the same boost that being
short does, so a long job is overtaken only for a while; and a job that shares a card is never
lifted over one that waits for a whole GPU, which a stream of sharers would starve.
"""

import math
from collections.abc import Callable, Iterator, Sequence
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
_LEAST_POINTS = 100
_SHORT_S = 3600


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


def offset(
    short: float, waited_s: float, penalty: float, step: int, settings: PrioritySettings
) -> int:
    boost = max(short, min(waited_s / settings.catch_up_s, 1))
    return round((boost - penalty) * _STEPS) * step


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
    snapshot: Snapshot, runtimes: RuntimeModel, penalty_of: Callable[[Job], float], config: Config
) -> Iterator[Decision]:
    """A decision for each waiting job whose offset should change."""
    settings, now = config.priority, snapshot.at
    if not snapshot.priority_weights or not (
        step := step_points(settings, snapshot.priority_weights)
    ):
        return
    jobs = [job for job in snapshot.pending if not job.blocked and job.priority is not None]
    modes = [config.mode_for(settings, job) for job in jobs]
    known: dict[object, float] = {}  # the tasks of an array are asked about once
    queue, grounds = [], []
    for job, mode in zip(jobs, modes, strict=True):
        wanted, short, penalty = job.priority_offset, None, 0.0
        if mode is not Mode.OBSERVE and _is_ours(job, step):
            if (request := request_of(job)) not in known:
                known[request] = shortness(runtimes, job, now)
            short, penalty = known[request], penalty_of(job)
            wanted = offset(short, now - job.submitted_at, penalty, step, settings)
        grounds.append((short, penalty, wanted))
        # Sharers are held behind what a whole-GPU job really gets, not what it is only advised.
        effective = wanted if mode is Mode.ENFORCE or job.held.is_share else job.priority_offset
        base = (job.priority or 0) - job.priority_offset
        queue.append(Waiting(base, job.submitted_at, job.held.is_share, effective))

    capped = behind_whole_gpus(queue)
    for job, mode, (short, penalty, wanted), most in zip(jobs, modes, grounds, capped, strict=True):
        points = max(most // step, -_STEPS) * step if job.held.is_share else wanted
        if short is None or points == job.priority_offset:
            continue
        yield Decision(
            policy=Policy.PRIORITY,
            action=Action.PRIORITIZE,
            job=job,
            at=now,
            mode=mode,
            reason=_reason(points, wanted, short, penalty, now - job.submitted_at, settings),
            evidence={"shortness": round(short, 2), "penalty": penalty, "most": step * _STEPS},
            priority_offset=points,
            # An offset may come round again, but advice is worth recording only once.
            occasion=f"{now:.3f}" if mode is Mode.ENFORCE else "",
        )


def request_of(job: Job) -> object:
    """Jobs with the same one are equally short."""
    return job.user, job.name, job.workload, job.requested, job.account, job.partition


def _is_ours(job: Job, step: int) -> bool:
    """A rerun's offset keeps its place in the queue, and any odd figure is an administrator's."""
    current = job.priority_offset
    return not job.is_rerun and current % step == 0 and abs(current) <= step * _STEPS


def _reason(
    points: int,
    wanted: int,
    short: float,
    penalty: float,
    waited_s: float,
    settings: PrioritySettings,
) -> str:
    waited = waited_s / settings.catch_up_s > short
    why = "for the time that it has waited" if waited else "for how soon it is likely to end"
    if penalty:
        why += ", less a penalty for GPUs that its owner lately held idle"
    if points < wanted:
        why += ", and no higher than a job that waits for a whole GPU ahead of it"
    return f"its priority is moved by {points:+} points {why}"
