"""Where a history's GPU-hours went, and what it cannot tell."""

from dataclasses import dataclass

import polars as pl

from gputrim.common.config.root import Config
from gputrim.common.records.jobs import State
from gputrim.common.records.runs import Origin
from gputrim.common.replay.attempts import HAS_GPUS, Attempts
from gputrim.common.replay.fixes import Fix, worth_fixing
from gputrim.common.report.wording import plural

_HOURS = pl.col("hours")
_IDLE = pl.col("idle")


@dataclass(frozen=True, slots=True)
class Owner:
    name: str
    jobs: int
    gpu_hours: float
    active_gpu_hours: float
    idle_gpu_hours: float
    not_measured_gpu_hours: float
    cost: float
    idle_cost: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Audit:
    """gpu_hours = active + idle + not measured."""

    jobs: int  # attempts that ran, with or without GPUs
    gpu_jobs: int
    jobs_that_never_ran: int
    since: float | None
    until: float | None
    gpu_hours: float
    active_gpu_hours: float
    idle_gpu_hours: float
    never_used_gpu_hours: float  # the part of the idle hours on cards that did nothing at all
    not_measured_gpu_hours: float
    unallocated_gpu_hours: float | None
    currency: str
    cost: float
    active_cost: float
    idle_cost: float
    not_measured_cost: float
    unallocated_cost: float | None
    users: list[Owner]
    accounts: list[Owner]
    workloads: list[Fix]
    cannot_show: list[str]
    warnings: list[str]


def audit(
    attempts: Attempts,
    config: Config,
    cluster_gpus: int | None = None,
    card_mib: int | None = None,
) -> Audit:
    table = attempts.table
    jobs = _with_hours(table.filter(HAS_GPUS), config)
    total = Owner("", *jobs.select(_sums()).row(0))
    since, until = table.select(
        pl.col("started_at").min(), until=(pl.col("started_at") + pl.col("runtime_s")).max()
    ).row(0)
    notes = _blind_spots(jobs)
    if card_mib is None and (jobs["origin"] == Origin.SACCT.value).any():
        notes.append("Peaks do not give the cards' size; advice on shards needs --gpu-memory.")
    spare_hours = None
    if cluster_gpus is None or since is None:
        notes.append("Unallocated hours need --nodes, --gpus-per-node and Start times.")
    elif (spare_hours := cluster_gpus * (until - since) / 3600 - total.gpu_hours) < 0:
        spare_hours = None
        notes.append(
            f"These jobs held more than {cluster_gpus:,} GPUs can give, so the size is wrong."
        )
    else:
        notes.append(
            "Unallocated hours run from the first start to the last end, downtime included."
        )
    mean_price = total.cost / total.gpu_hours if total.gpu_hours else config.prices.gpu_hour
    if not config.prices.model_fields_set & {"gpu_hour", "by_gpu_type"}:
        notes.append(f"Costs suppose {config.prices.gpu_hour:g} a GPU-hour; set yours in [prices].")
    active_cost, unmeasured_cost = jobs.select(
        (pl.col("active", "unmeasured") * pl.col("price")).sum()
    ).row(0)
    return Audit(
        jobs=len(table),
        gpu_jobs=total.jobs,
        jobs_that_never_ran=attempts.never_ran,
        since=since,
        until=until,
        gpu_hours=total.gpu_hours,
        active_gpu_hours=total.active_gpu_hours,
        idle_gpu_hours=total.idle_gpu_hours,
        never_used_gpu_hours=float(jobs["never_used"].sum()),
        not_measured_gpu_hours=total.not_measured_gpu_hours,
        unallocated_gpu_hours=spare_hours,
        currency=config.prices.currency,
        cost=total.cost,
        active_cost=active_cost,
        idle_cost=total.idle_cost,
        not_measured_cost=unmeasured_cost,
        unallocated_cost=None if spare_hours is None else spare_hours * mean_price,
        users=_by(jobs, "user"),
        accounts=_by(jobs, "account"),
        workloads=worth_fixing(jobs, config, card_mib),
        cannot_show=notes,
        warnings=attempts.warnings,
    )


def _with_hours(jobs: pl.DataFrame, config: Config) -> pl.DataFrame:
    """Means split a card's time. A peak shows only that a card was never used."""
    means = pl.col("cards").list.eval(pl.element().struct.field("mean_busy").drop_nulls())
    jobs = jobs.with_columns(
        hours=pl.col("gpus") * pl.col("runtime_s") / 3600,
        means=means,
        price=pl.col("gpu_type").replace_strict(
            config.prices.by_gpu_type, default=config.prices.gpu_hour, return_dtype=pl.Float64
        ),
    )
    means = pl.col("means")
    card_hours = _HOURS / pl.max_horizontal(pl.col("gpus").ceil(), means.list.len(), 1)
    never = pl.when(pl.col("peak_busy") == 0).then(_HOURS)
    active = (card_hours * means.list.sum()).fill_null(0)
    measured = pl.coalesce(card_hours * means.list.len(), never, 0)
    return jobs.with_columns(
        active=active,
        idle=measured - active,
        never_used=pl.coalesce(card_hours * means.list.count_matches(0.0), never, 0),
        unmeasured=(_HOURS - measured).clip(0),
    )


def _sums() -> list[pl.Expr]:
    return [
        pl.len().alias("jobs"),
        pl.col("hours", "active", "idle", "unmeasured").sum(),
        (_HOURS * pl.col("price")).sum().alias("cost"),
        (_IDLE * pl.col("price")).sum().alias("idle_cost"),
    ]


def _by(jobs: pl.DataFrame, column: str) -> list[Owner]:
    owners = jobs.group_by(column).agg(_sums())
    ranked = owners.sort("idle_cost", "hours", column, descending=[True, True, False])
    return [Owner(*row) for row in ranked.iter_rows()]


def _blind_spots(jobs: pl.DataFrame) -> list[str]:
    if jobs.is_empty():
        return ["No job holds a GPU. If some did, add gres/gpu to AccountingStorageTRES."]
    origin = pl.col("origin")
    kinds = {
        "No GPU figures for {}: accounting shows what was held, not what was used.": (
            origin.is_null()
        ),
        "Only peaks (gres/gpuutil, gres/gpumem) for {}. They show that a card was never used, but "
        "not how busy it was.": origin == Origin.SACCT.value,
        "Jobstats' means for {}. Active is the time in which some kernel ran, however small.": (
            origin == Origin.JOBSTATS.value
        ),
        "Shards add no GPU-hours for {} without --shards-per-gpu.": pl.col("gpus") == 0,
        "No end yet for {}, counted up to the time of the export.": pl.col("state")
        == State.RUNNING.value,
    }
    notes = [
        text.format(plural(count, "job"))
        for text, selected in kinds.items()
        if (count := jobs.select(selected.sum()).item())
    ]
    return [*notes, "Requeued attempts count only if the export was made with --duplicates."]
