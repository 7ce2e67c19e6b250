"""One RayScheduler for a test's driver."""

import time

from gputrim.common.config.root import load_config
from gputrim.common.records.decisions import Action, Decision, Mode, Policy
from gputrim.ray_integration.scheduler import RayScheduler

_scheduler = RayScheduler(load_config())
_started_at = time.time()


def look():
    return _scheduler.snapshot(since=_started_at)


def restarted(stored):
    """The first look of a new service, whose store holds these runs."""
    scheduler = RayScheduler(load_config())
    scheduler.recall(stored)
    return scheduler.snapshot(since=_started_at)


def release(jobs):
    fixed = {"policy": Policy.IDLE, "action": Action.RELEASE, "mode": Mode.ENFORCE}
    decisions = [Decision(job=job, at=time.time(), reason="it is idle", **fixed) for job in jobs]
    return list(_scheduler.apply(decisions))
