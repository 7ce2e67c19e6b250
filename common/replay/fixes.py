"""The workloads of a history that are most worth fixing, and what each should ask for."""

import math
from dataclasses import dataclass, replace

import polars as pl

from gputrim.common.config.root import Config
from gputrim.common.decide.rightsize import Terms, rightsize
from gputrim.common.decide.supply import supply_of
from gputrim.common.decide.time_limit import LEAST_RUNS, advised_limit_s
from gputrim.common.predict.history import History
from gputrim.common.predict.tally import WINDOW
from gputrim.common.records.forecasts import Forecast
from gputrim.common.records.jobs import Job, Node, Resources, Snapshot, State
from gputrim.common.records.runs import Run
from gputrim.common.replay.attempts import NAME_PATTERN, as_if_measured, runs_of
from gputrim.common.report.request import sbatch_line
from gputrim.common.units import format_duration, format_size

_SHOWN = 10
_CANDIDATES = 60
_KEY = ("user", "pattern", "gpus", "nodes")


@dataclass(frozen=True, slots=True, kw_only=True)
class Fix:
    user: str
    name: str
    jobs: int
    gpu_hours: float
    saved_gpu_hours: float  # had all its jobs asked for this
    saved_cost: float
    overbooked_gpu_hours: float  # what its latest jobs' time limits asked for beyond this one
    reason: str
    sbatch: str


def worth_fixing(jobs: pl.DataFrame, config: Config, card_mib: int | None) -> list[Fix]:
    """Most money first. After that come those that would only start sooner."""
    left_s = (pl.col("time_limit_s") - pl.col("runtime_s")).clip(0)
    jobs = jobs.filter(pl.col("gpus") >= 1, pl.col("state") != State.RUNNING.value).with_columns(
        pattern=NAME_PATTERN,
        unused_limit=pl.col("gpus") * left_s / 3600,
    )
    not_busy = pl.coalesce((1 - pl.col("peak_busy")) * pl.col("hours"), "idle")
    could_halve_limit = pl.col("runtime_s").tail(WINDOW).max() < pl.col("time_limit_s").last() / 4
    groups = jobs.group_by(_KEY).agg(
        pl.col("hours").sum(),
        jobs=pl.len(),
        cost=(pl.col("hours") * pl.col("price")).sum(),
        waste=(not_busy * pl.col("price")).sum(),
        spare=pl.when(could_halve_limit & (pl.len() >= LEAST_RUNS)).then(
            pl.col("unused_limit").tail(WINDOW).sum()
        ),
    )
    candidates = pl.concat(
        groups.filter(pl.col(rank) > 0).top_k(_CANDIDATES, by=[rank, *_KEY])
        for rank in ("waste", "spare")
    ).unique(_KEY)
    latest = jobs.join(candidates, on=_KEY, how="semi", maintain_order="left").filter(
        pl.int_range(pl.len()).reverse().over(_KEY) < WINDOW
    )
    recent = latest.partition_by(_KEY, as_dict=True)
    fixes = []
    for group in candidates.iter_rows(named=True):
        runs = _as_one_workload(recent[tuple(group[name] for name in _KEY)])
        asked = runs[-1].job.requested
        better, reasons = _corrected(runs, config, card_mib)
        if not reasons:
            continue
        saved = 1 - better.gpus / asked.gpus
        limits_s = (run.job.requested.time_limit_s or 0 for run in runs)
        overbooked_s = sum(
            max(limit_s - (better.time_limit_s or math.inf), 0) for limit_s in limits_s
        )
        fix = Fix(
            user=group["user"],
            name=runs[-1].job.name,
            jobs=group["jobs"],
            gpu_hours=group["hours"],
            saved_gpu_hours=saved * group["hours"],
            saved_cost=saved * group["cost"],
            overbooked_gpu_hours=asked.gpus * overbooked_s / 3600,
            reason="; ".join(reasons),
            sbatch=sbatch_line(better, asked),
        )
        fixes.append(fix)
    fixes.sort(key=lambda fix: (-fix.saved_cost, -fix.overbooked_gpu_hours, fix.user, fix.name))
    return fixes[:_SHOWN]


def _as_one_workload(jobs: pl.DataFrame) -> list[Run]:
    start = pl.col("started_at").fill_null(pl.int_range(pl.len()))  # an export may have no times
    timed = jobs.with_columns(
        pl.col("name", "command", "work_dir").last(),
        submitted_at=pl.coalesce("submitted_at", start),
        started_at=start,
        ended_at=start + pl.col("runtime_s"),
    )
    return [as_if_measured(run) for run in runs_of(timed.sort("ended_at"))]


def _corrected(
    runs: list[Run], config: Config, card_mib: int | None
) -> tuple[Resources, list[str]]:
    history = History(config.predict, runs=WINDOW)
    for run in runs:
        history.learn(run)
    job = runs[-1].job
    forecast = history.forecast(job)
    better, reasons = _gpus(runs, forecast, config, card_mib)
    asked, host = job.requested, forecast.host_memory_mib
    if host and asked.nodes == 1 and host.runs >= config.predict.min_runs:
        need_mib = math.ceil(host.bound / 1024) * 1024
        if need_mib <= (asked.host_memory_mib or 0) / 2:
            better = replace(better, host_memory_mib=need_mib)
            reasons.append(f"host memory peaks near {format_size(host.point)}")
    longest_s = max(run.job.runtime_s or 0 for run in runs)
    if limit_s := advised_limit_s(job, max(longest_s, 1), len(runs)):
        better = replace(better, time_limit_s=limit_s)
        took = f"{format_duration(longest_s)} of {format_duration(asked.time_limit_s or 0)}"
        reasons.append(f"its last {len(runs)} runs took at most {took}")
    return better, reasons


def _gpus(
    runs: list[Run], forecast: Forecast, config: Config, card_mib: int | None
) -> tuple[Resources, list[str]]:
    job = runs[-1].job
    asked = job.requested
    measured = [run.usage.gpus for run in runs if run.usage and len(run.usage.gpus) >= asked.gpus]
    if not measured:
        return asked, []
    used = max(sum(gpu.mean_busy != 0 for gpu in gpus) for gpus in measured)
    each = "its one measured run" if len(measured) == 1 else f"{len(measured)} measured runs"
    if not used:
        return replace(asked, gpus=0), [f"{each} never used a GPU"]
    if used < asked.gpus:
        nodes = math.ceil(used / (asked.gpus / asked.nodes))
        return replace(asked, gpus=used, nodes=nodes), [
            f"{each} used at most {used} of {asked.gpus:g} GPUs"
        ]
    card_mib = card_mib or measured[-1][0].memory_total_mib
    return _share(job, forecast, config, card_mib)


def _share(
    job: Job, forecast: Forecast, config: Config, card_mib: int | None
) -> tuple[Resources, list[str]]:
    """What the live policy would advise on a full cluster of such cards."""
    now = forecast.last_run_at or 0
    node = Node(
        name="",
        gpu_type=job.requested.gpu_type,
        gpus=1,
        gpu_memory_mib=card_mib,
        free_gpus=0,
        shareable=True,
    )
    supply = supply_of(Snapshot(at=now, nodes=(node,)))
    decision = rightsize(job, replace(forecast, suspended=None), supply, Terms(), config, now)
    return (decision.resources, [decision.reason]) if decision.resources else (job.requested, [])
