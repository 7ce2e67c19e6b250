"""Rightsizing: what a job should be given in place of what it asked for.

Invariants: a trim rests on the workload's own measured runs or on a stated need; it never
shortens a time limit; and whatever stands in its way turns it into advice with that reason.
"""

from dataclasses import replace

from gputrim.common.config.root import Config
from gputrim.common.decide.supply import Supply
from gputrim.common.decide.trims import Case, Need, Terms, Trim, cheaper_type, fewer_gpus, share
from gputrim.common.records.decisions import Action, Decision, Evidence, Mode, Policy
from gputrim.common.records.forecasts import Basis, Estimate, Forecast
from gputrim.common.records.jobs import Job, Resources
from gputrim.common.units import format_duration, format_size

__all__ = ["Terms", "describe", "need_of", "notice", "rightsize"]

# A view of the cluster that is this many looks old no longer says whether GPUs are scarce.
_STALE_AFTER_LOOKS = 10
_STALE_AFTER_AT_LEAST_S = 120


def rightsize(
    job: Job, forecast: Forecast | None, supply: Supply, terms: Terms, config: Config, now: float
) -> Decision:
    forecast = forecast or Forecast()
    mode = config.mode_for(config.rightsize, job)
    choice = _choose(job, forecast, supply, terms, config, now)
    if isinstance(choice, str):
        action, reason, resources = Action.LEAVE, choice, None
    else:
        action, reason, resources = Action.TRIM, choice.reason, choice.resources
        if choice.obstacle:
            mode = Mode.OBSERVE if mode is Mode.OBSERVE else Mode.ADVISE
            reason = f"{reason}; not applied, because {choice.obstacle}"
    return Decision(
        policy=Policy.RIGHTSIZE,
        action=action,
        job=job,
        at=now,
        mode=mode,
        reason=reason,
        evidence=_evidence(forecast, terms),
        resources=resources,
    )


def _choose(
    job: Job, forecast: Forecast, supply: Supply, terms: Terms, config: Config, now: float
) -> Trim | str:
    if terms.opted_out:
        return "its owner opted out"
    if job.is_rerun:
        return "it is being rerun with its original request"
    if job.requested.is_share or not job.requested.gpus:
        return "it asks for less than a whole GPU"
    stale_s = max(_STALE_AFTER_LOOKS * config.service.interval_s, _STALE_AFTER_AT_LEAST_S)
    if abs(now - supply.at) > stale_s:
        return "gputrim has no recent view of the cluster"
    need = need_of(forecast, terms, config, now)
    if isinstance(need, str):
        return need

    if _has_expired(forecast, config, now):
        forecast = replace(forecast, gpus_used=None, runtime_by_gpu_type_s={})
    pools = [pool for pool in supply.pools if pool.serves(job.partition)]
    case = Case(job, need, forecast, pools, terms, config)
    results = [option(case) for option in (fewer_gpus, share, cheaper_type)]
    trims = [result for result in results if isinstance(result, Trim)]
    if not trims:
        return next(result for result in results if isinstance(result, str))
    best = min(trims, key=lambda trim: trim.obstacle is not None)
    every = config.rightsize.control_every
    rests_on_runs = not need.stated or best is results[0]
    if not best.obstacle and rests_on_runs and every and terms.draw < 1 / every:
        return f"one run in {every} is left untrimmed, to measure the workload alone"
    return best


def need_of(forecast: Forecast, terms: Terms, config: Config, now: float) -> Need | str:
    """What the job needs of any card, or why that is not known."""
    if forecast.suspended:
        return forecast.suspended
    if forecast.reserves_pool:
        return "it reserves GPU memory up front, so its real need is unknown"
    memory, busy = forecast.gpu_memory_mib, forecast.busy
    if (stated_mib := terms.stated_memory_mib) is not None:
        seen_mib = memory.point if memory and _is_own(memory) else 0
        reason = f"its owner stated a need of {format_size(stated_mib)}"
        if memory and seen_mib > stated_mib:
            stated_mib = round(memory.bound)
            reason += f", but it has used {format_size(seen_mib)}"
        own_busy = busy.bound if busy and _is_own(busy) else None
        return Need(stated_mib, own_busy, reason, stated=True)
    if memory is None:
        return "gputrim has not measured enough runs of this workload"
    if _has_expired(forecast, config, now):
        expires = format_duration(config.rightsize.history_expires_s)
        return f"this workload has not run for over {expires}"
    if busy is None:
        return "gputrim has not measured how busy this workload keeps a GPU of its own"
    used = f"used {format_size(memory.point)} and kept the GPU {busy.point:.0%} busy"
    if _is_own(memory) and _is_own(busy):
        return Need(memory.bound, busy.bound, f"{memory.runs} earlier runs {used}")
    doubt = "gputrim has not measured enough runs of this very workload"
    return Need(memory.bound, busy.bound, f"{memory.runs} similar runs {used}", doubt=doubt)


def _has_expired(forecast: Forecast, config: Config, now: float) -> bool:
    ran_at = forecast.last_run_at
    return ran_at is not None and abs(now - ran_at) > config.rightsize.history_expires_s


def _is_own(estimate: Estimate) -> bool:
    return estimate.basis is Basis.OWN_RUNS


def _evidence(forecast: Forecast, terms: Terms) -> Evidence:
    evidence: dict[str, float | str] = {}
    if terms.stated_memory_mib is not None:
        evidence["stated_gpu_memory_mib"] = terms.stated_memory_mib
    for name in ("gpu_memory_mib", "busy", "runtime_s", "gpus_used"):
        estimate: Estimate | None = getattr(forecast, name)
        if estimate:
            evidence[f"predicted_{name}"] = round(estimate.point, 3)
            evidence[f"bound_{name}"] = round(estimate.bound, 3)
    if basis := forecast.gpu_memory_mib or forecast.runtime_s:
        evidence |= {"runs": basis.runs, "basis": basis.basis.value}
    return evidence


def describe(resources: Resources) -> str:
    kind = f"{resources.gpu_type} " if resources.gpu_type else ""
    if resources.gpu_memory_mib is not None:
        return f"{format_size(resources.gpu_memory_mib)} of a shared {kind}GPU"
    return f"{resources.gpus:g} {kind}GPU{'s' if resources.gpus > 1 else ''}"


def notice(
    decision: Decision,
    opt_out: str = "add '#GPUTRIM off' to the script",
    *,
    subject: str = "",
    reruns: bool = True,
) -> str | None:
    """The one line that the owner sees, if there is anything to say."""
    if decision.resources is None or decision.mode is Mode.OBSERVE:
        return None
    asked, given = decision.job.requested, decision.resources
    change = describe(given)
    if given.time_limit_s and given.time_limit_s != asked.time_limit_s:
        change += f" for up to {format_duration(given.time_limit_s)}"
    opening = " ".join(filter(None, ("gputrim:", subject, "asked for", describe(asked))))
    if decision.mode is Mode.ADVISE:
        return f"{opening}; {change} would do: {decision.reason}."
    net = "If it fails it reruns as asked. " if reruns else ""
    return f"{opening}, given {change}: {decision.reason}. {net}To opt out, {opt_out}."
