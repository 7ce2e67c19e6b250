"""Advice on the time limit. gputrim never shortens one itself.

People test with the request that they later use for the real run, so some jobs outlast any limit
that their history suggests. Only the owner knows which kind of job this one is.
"""

import math

from gputrim.common.records.forecasts import Forecast
from gputrim.common.records.jobs import Job, Kind
from gputrim.common.units import format_duration

LEAST_RUNS = 10
_ROUND_TO_S = 1800


def advised_limit_s(job: Job, bound_s: float, like_runs: int) -> int | None:
    """Twice the bound, where that would at least halve the limit."""
    asked_s = job.requested.time_limit_s
    if not asked_s or like_runs < LEAST_RUNS or job.kind is not Kind.BATCH:
        return None
    limit_s = math.ceil(2 * bound_s / _ROUND_TO_S) * _ROUND_TO_S
    return limit_s if limit_s <= asked_s / 2 else None


def time_limit_notice(job: Job, forecast: Forecast | None) -> str | None:
    """One line for the owner at submission, if there is anything to say."""
    runtime = forecast.runtime_s if forecast and not forecast.runs_to_limit else None
    if not runtime or not (limit_s := advised_limit_s(job, runtime.bound, runtime.runs)):
        return None
    return (
        f"gputrim: your recent jobs like this one took about {format_duration(runtime.point)}. "
        f"For those, --time={limit_s // 60} would do and may start sooner; nothing was changed."
    )
