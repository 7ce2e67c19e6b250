"""The three ways to trim a request. Each gives a trim, the reason against one, or nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gputrim.common.config.root import Config
from gputrim.common.decide.sharing import share_of_card
from gputrim.common.decide.supply import Pool
from gputrim.common.records.forecasts import Basis, Forecast
from gputrim.common.records.jobs import Job, Kind, Resources

# With more than this part of a card's CPUs or host memory taken, no neighbour would fit.
_STRANDS_ABOVE = 0.75
_GIB = 1024


@dataclass(frozen=True, slots=True, kw_only=True)
class Terms:
    """What only the scheduler's side knows. Each `cannot_` completes "not applied, because"."""

    opted_out: bool = False
    stated_memory_mib: int | None = None
    cannot_change: str | None = None
    cannot_share: str | None = None
    cannot_reduce: str | None = None
    cannot_retype: str | None = None
    max_time_limit_s: int | None = None
    time_limit_is_default: bool = False  # the owner named none
    unseen_gpus: float = 0.0  # asked for since the supply was taken, a whole array included
    draw: float = 1.0  # uniform from 0 to 1; a low one makes this run a control


@dataclass(frozen=True, slots=True)
class Need:
    memory_mib: float
    busy: float | None
    reason: str
    stated: bool = False
    doubt: str | None = None  # why it supports advice only


@dataclass(frozen=True, slots=True)
class Case:
    job: Job
    need: Need
    forecast: Forecast
    pools: Sequence[Pool]
    terms: Terms
    config: Config


@dataclass(frozen=True, slots=True)
class Trim:
    resources: Resources
    reason: str
    obstacle: str | None


def fewer_gpus(case: Case) -> Trim | None:
    asked, used = case.job.requested, case.forecast.gpus_used
    if used is None or used.basis is not Basis.OWN_RUNS:
        return None
    gpus = max(math.ceil(used.bound), 1)
    if gpus >= asked.gpus:
        return None
    several_nodes = "it spans several nodes" if asked.nodes > 1 else None
    reason = f"{used.runs} earlier runs never touched more than {gpus} of its GPUs"
    return _trim(case, replace(asked, gpus=gpus), reason, case.terms.cannot_reduce or several_nodes)


def share(case: Case) -> Trim | str:
    asked, need, settings = case.job.requested, case.need, case.config.rightsize
    if asked.gpus > 1:
        return "it uses the several GPUs that it asks for"
    eligible = [pool for pool in case.pools if asked.gpu_type in (None, pool.gpu_type)]
    pools = [pool for pool in eligible if pool.shareable] or eligible
    cards_mib = [pool.card_mib for pool in pools if pool.card_mib]
    if not cards_mib:
        return "the size of the GPUs that it could get is not known"
    # One figure must hold on whichever card it lands, or be too large to land there. The largest
    # asks most for busy time, and the smallest for the driver's reserve.
    parts = {mib: share_of_card(need.memory_mib, need.busy, mib, settings) for mib in cards_mib}
    largest_mib = max(cards_mib)
    wanted_mib = max(min(part * mib, mib + 1) for mib, part in parts.items())
    share_mib = max(math.ceil(wanted_mib / _GIB - 1e-9), 1) * _GIB
    if share_mib >= largest_mib or (parts[largest_mib] > settings.max_share and not need.stated):
        return f"it needs most of a GPU: {need.reason}"
    if not need.stated and settings.only_when_contended and not _contended(case, eligible):
        return "GPUs are not scarce now, so it gains nothing by sharing one"
    resources = replace(
        _slowed(asked, settings.max_slowdown),
        gpus=share_mib / largest_mib,
        gpu_memory_mib=share_mib,
    )
    return _trim(case, resources, need.reason, _against_sharing(case, pools))


def _contended(case: Case, pools: Sequence[Pool]) -> bool:
    if any(pool.can_stop for pool in pools):
        return True
    total = sum(pool.gpus for pool in pools)
    spare = sum(pool.free_gpus - pool.waiting_gpus for pool in pools) - case.terms.unseen_gpus
    return total - spare >= case.config.rightsize.contended_above * total


def _against_sharing(case: Case, pools: Sequence[Pool]) -> str | None:
    asked, forecast = case.job.requested, case.forecast
    if case.terms.cannot_share:
        return case.terms.cannot_share
    if not any(pool.shareable for pool in pools):
        return "these GPUs are not set up for sharing"
    if forecast.hosts_ray:
        return "it hosts a Ray cluster, which takes the whole card as its own"
    if forecast.runs_to_limit:
        return "it usually runs to its time limit, so it would do less work on a shared card"
    serves = forecast.serves_requests or case.job.kind is Kind.SERVICE
    if serves and not (case.config.rightsize.share_services or case.need.stated):
        return "it answers requests, which sharing would delay"
    if all(_strands(asked.cpus, pool.cpus_per_gpu) for pool in pools):
        used = forecast.cpu_cores
        hint = f" (it used {used.point:.1f})" if used else ""
        return f"its {asked.cpus:g} CPUs would leave too few for a neighbour; ask for fewer{hint}"
    if all(_strands(asked.host_memory_mib, pool.host_memory_per_gpu_mib) for pool in pools):
        used = forecast.host_memory_mib
        hint = f" ({math.ceil(used.bound / _GIB)}G would do)" if used else ""
        return f"its host memory would leave too little for a neighbour; ask for less{hint}"
    return None


def _strands(asked: float | None, per_card: float | None) -> bool:
    return asked is not None and per_card is not None and asked > _STRANDS_ABOVE * per_card


def cheaper_type(case: Case) -> Trim | None:
    """The type with the lowest price times runtime that fits, and that has a card free now."""
    asked, need, settings = case.job.requested, case.need, case.config.rightsize
    price = case.config.prices.per_hour
    usual = [pool for pool in case.pools if asked.gpu_type in (None, pool.gpu_type)]
    if not usual or len({pool.gpu_type for pool in case.pools}) < 2:
        return None
    dearest = max(price(pool.gpu_type) for pool in usual)

    def stretch(pool: Pool) -> float:
        """Runtime on this type, relative to the usual."""
        runtime = case.forecast.runtime_s
        measured_s = case.forecast.runtime_by_gpu_type_s.get(pool.gpu_type or "")
        if measured_s and runtime and runtime.point:
            return measured_s / runtime.point
        # Never run there: suppose that its GPU phases are as much slower as the card is cheaper.
        busy = 1.0 if need.busy is None else need.busy
        return 1 + busy * max(dearest / max(price(pool.gpu_type), 1e-9) - 1, 0)

    def cost(pool: Pool) -> float:
        return price(pool.gpu_type) * stretch(pool)

    def fits(pool: Pool) -> bool:
        return bool(
            pool.card_mib and share_of_card(need.memory_mib, None, pool.card_mib, settings) <= 1
        )

    def queues(pool: Pool) -> bool:
        return pool.free_gpus - pool.waiting_gpus - case.terms.unseen_gpus < asked.gpus

    fitting = [pool for pool in case.pools if pool.gpu_type and fits(pool)]
    if need.stated and fitting and not all(fits(pool) for pool in usual if pool.card_mib):
        best = min(fitting, key=lambda pool: (queues(pool), cost(pool)))
        reason = f"{need.reason}, which not every GPU type here holds"
    else:
        usual_cost = sum(cost(pool) * pool.gpus for pool in usual) / sum(p.gpus for p in usual)
        options = [p for p in fitting if not queues(p) and stretch(p) <= settings.max_slowdown]
        if not options or not usual_cost:
            return None
        best = min(options, key=cost)
        saving = 1 - cost(best) / usual_cost
        if saving < settings.min_saving:
            return None
        reason = f"{need.reason}, and this type should cost {saving:.0%} less"
    named = "its owner named the GPU type" if asked.gpu_type else None
    resources = replace(_slowed(asked, stretch(best)), gpu_type=best.gpu_type)
    return _trim(case, resources, reason, named or case.terms.cannot_retype)


def _slowed(asked: Resources, factor: float) -> Resources:
    if asked.time_limit_s is None or factor <= 1:
        return asked
    return replace(asked, time_limit_s=math.ceil(asked.time_limit_s * factor / 60) * 60)


def _trim(case: Case, resources: Resources, reason: str, obstacle: str | None) -> Trim:
    limit_s, allowed_s = resources.time_limit_s, case.terms.max_time_limit_s
    asked_s = case.job.requested.time_limit_s or 0
    if not obstacle and limit_s and allowed_s is not None and limit_s > max(allowed_s, asked_s):
        runtime = case.forecast.runtime_s
        # A default limit is often the partition's longest, and far more than the job needs.
        if case.terms.time_limit_is_default and (not runtime or 2 * runtime.point <= asked_s):
            resources = replace(resources, time_limit_s=asked_s)
        else:
            obstacle = "the longer time limit that it would need does not fit its partition or QOS"
    return Trim(resources, reason, case.terms.cannot_change or case.need.doubt or obstacle)
