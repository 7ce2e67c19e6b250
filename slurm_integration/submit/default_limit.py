"""Jobs that name no time limit, where the default is also the most that is allowed.

Such a limit cannot be lengthened, and need not be when the job ends long before it.
"""

from dataclasses import replace

from gputrim.common.config.root import Config
from gputrim.common.records.decisions import Decision
from gputrim.common.records.forecasts import Forecast
from gputrim.common.records.jobs import Job


def without_idle_limit(
    job: Job, max_time_s: int | None, forecast: Forecast | None, config: Config
) -> Job:
    runtime = forecast.runtime_s if forecast else None
    slowed_s = runtime.point * 2 * config.rightsize.max_slowdown if runtime else 0
    if max_time_s is None or job.requested.time_limit_s != max_time_s or slowed_s > max_time_s:
        return job
    return replace(job, requested=replace(job.requested, time_limit_s=None))


def with_limit_of(job: Job, decision: Decision) -> Decision:
    """Puts back the limit that `without_idle_limit` hid from the policy."""
    if decision.job is job:
        return decision
    limit_s = job.requested.time_limit_s
    given = decision.resources and replace(decision.resources, time_limit_s=limit_s)
    return replace(decision, job=job, resources=given)
