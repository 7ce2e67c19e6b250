"""Learning inside an array or a sweep: jobs that still wait are judged by those that have run.

Invariants: a waiting job is trimmed only on its workload's own runs, and only if they agree; and
once one trimmed job has been rerun, or the workload has outgrown its share, every waiting sibling
goes back to its request.
"""

from collections.abc import Callable, Iterator

from gputrim.common.config.root import Config
from gputrim.common.decide.priority import request_of
from gputrim.common.decide.rightsize import Terms, rightsize
from gputrim.common.decide.supply import supply_of
from gputrim.common.records.decisions import Action, Decision, Mode, Policy
from gputrim.common.records.forecasts import Basis, Forecast
from gputrim.common.records.jobs import Job, Snapshot

# Peaks of 6.0, 6.1 and 6.2 GiB give a bound 1.3 times the usual peak, and agree. Peaks of 4, 5
# and 6 GiB give 4.8 times: the sweep is growing, and its next task may be larger still.
_AGREE_WITHIN = 1.5
_AGREE_WITHIN_MIB = 512


def sweep(
    snapshot: Snapshot,
    forecast_for: Callable[[Job], Forecast],
    terms_for: Callable[[Job], Terms | None],
    config: Config,
) -> Iterator[Decision]:
    """`terms_for` gives None for a job that can no longer be changed."""
    supply = supply_of(snapshot)
    jobs = (*snapshot.running, *snapshot.pending, *snapshot.ended)
    missed = {job.workload.key for job in jobs if job.is_rerun and job.workload}
    forecasts: dict[object, Forecast] = {}  # the tasks of an array are asked about once
    for job in snapshot.pending:
        if job.workload is None or job.is_rerun:
            continue
        if not job.trimmed and config.mode_for(config.rightsize, job) is Mode.OBSERVE:
            continue
        request = request_of(job)
        forecast = forecasts.get(request) or forecasts.setdefault(request, forecast_for(job))
        setback = "a job like it had to be rerun" if job.workload.key in missed else None
        if reason := setback or forecast.suspended or _outgrown(job, forecast):
            if job.trimmed:
                yield restore(job, reason, snapshot.at)
        elif not job.trimmed and _runs_agree(forecast) and (terms := terms_for(job)):
            decision = rightsize(job, forecast, supply, terms, config, snapshot.at)
            if decision.resources and decision.resources.is_share:
                yield decision


def _runs_agree(forecast: Forecast) -> bool:
    memory = forecast.gpu_memory_mib
    if memory is None or memory.basis is not Basis.OWN_RUNS:
        return False
    return _agrees(memory.bound, memory.point)


def _outgrown(job: Job, forecast: Forecast) -> str | None:
    """Siblings may overrun their shares and yet complete, while their cards have room."""
    memory, share_mib = forecast.gpu_memory_mib, job.held.gpu_memory_mib
    if not job.trimmed or not share_mib or not memory or memory.basis is not Basis.OWN_RUNS:
        return None
    if forecast.reserves_pool or not _agrees(memory.bound, share_mib):
        return "runs like it may need more GPU memory than its share"
    return None


def _agrees(bound_mib: float, with_mib: float) -> bool:
    return bound_mib <= with_mib * _AGREE_WITHIN + _AGREE_WITHIN_MIB


def restore(job: Job, reason: str, now: float) -> Decision:
    return Decision(
        policy=Policy.RIGHTSIZE,
        action=Action.RESTORE,
        job=job,
        at=now,
        mode=Mode.ENFORCE,  # a trim is undone whatever the mode has become since
        reason=f"it goes back to its original request, because {reason}",
        resources=job.requested,
    )
