"""One history under stock Slurm and under gputrim, side by side."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import polars as pl

from gputrim.common.config.root import Config
from gputrim.common.errors import GputrimError
from gputrim.common.records.decisions import Mode
from gputrim.common.records.jobs import State
from gputrim.common.replay.attempts import HAS_GPUS, as_if_measured, runs_of
from gputrim.common.replay.enforcement import Enforcement
from gputrim.common.replay.slurm_model import Site, SlurmModel, Task
from gputrim.common.report.wording import plural

POLICIES = ("stock", "gputrim")
WIDE_NODES = 8
_SLOWDOWN_FLOOR_S = 600
_NOTICEABLE_S = 600
_MOST_USERS = 10
_OUTCOME = pl.Schema(
    {"wait_s": pl.Float64, "turnaround_s": pl.Float64, "gpu_s": pl.Float64}
    | {"rerun_gpu_s": pl.Float64, "trimmed": pl.Boolean, "released": pl.Boolean}
)


@dataclass(frozen=True, slots=True)
class Figures:
    mean_wait_s: float
    median_wait_s: float
    p95_wait_s: float
    longest_wait_s: float
    wide_mean_wait_s: float | None  # of jobs with WIDE_NODES or more
    mean_bounded_slowdown: float
    gpu_hours: float
    rerun_gpu_hours: float
    trimmed_jobs: int
    rerun_jobs: int
    released_jobs: int


@dataclass(frozen=True, slots=True)
class UserChange:
    user: str
    jobs: int
    mean_delay_s: float  # from submission to the end, beyond stock's
    worst_delay_s: float


@dataclass(frozen=True, slots=True)
class Comparison:
    jobs: int
    stock: Figures
    gputrim: Figures
    jobs_better_off: int
    jobs_worse_off: int
    users: int
    users_worse_off: int
    worst_off: list[UserChange]
    notes: list[str]


def replayable(table: pl.DataFrame, site: Site) -> tuple[pl.DataFrame, list[str]]:
    """The jobs that take part, as the simulated cluster sees them, and what was supposed."""
    notes = [
        "One pool of like nodes, empty at first. CPUs, host memory, partitions, QOS limits and "
        "downtime play no part, and users submit as they did."
    ]
    jobs = table.filter(HAS_GPUS)
    if jobs.is_empty():
        jobs = table.with_columns(gpus=pl.col("nodes") * float(site.gpus_per_node))
        notes.append("The history counts no GPUs, so each job takes its nodes whole.")
    elif left_out := len(table) - len(jobs):
        notes.append(f"Left out, as without GPUs: {plural(left_out, 'job')}.")
    too_large = (pl.col("nodes") > site.nodes) | (pl.col("gpus") > site.nodes * site.gpus_per_node)
    if labels := jobs.filter(too_large)["label"].to_list():
        notes.append(
            f"Left out, as too large for this cluster: {plural(len(labels), 'job')}: "
            + ", ".join(labels[:5] + ["..."] * (len(labels) > 5))
        )
    jobs = jobs.filter(~too_large)
    if jobs.is_empty():
        raise GputrimError(f"no job in the history ran and fits {site.nodes} such nodes")
    if untimed := jobs.filter(pl.col("submitted_at").is_null())["label"].to_list():
        raise GputrimError(f"job {untimed[0]} has no Submit time")
    if jobs["origin"].is_null().all():
        notes.append("The history has no GPU figures, so only the priority boost acts.")
    elif _card_mib(jobs, site) is None:
        notes.append("No job shares a card, since the cards' size is not known: give --gpu-memory.")
    else:
        notes.append(
            "An agent would have seen what accounting saw. The slowdown from sharing is a model, "
            "and a share that proves too small costs the whole run."
        )
    # A job that waited for another, or was held, joins the queue when it became eligible.
    eligible_at = pl.min_horizontal(pl.coalesce("eligible_at", "submitted_at"), "started_at")
    jobs = jobs.with_columns(
        submitted_at=pl.max_horizontal("submitted_at", eligible_at),
        gpu_type=pl.lit(None, pl.String),
    )
    return jobs.sort("submitted_at", maintain_order=True), notes


def replay(
    jobs: pl.DataFrame, site: Site, config: Config, advance: Callable[[], None] = lambda: None
) -> pl.DataFrame:
    """A row for each policy and job. `advance` is called once for each."""
    site = replace(site, gpu_memory_mib=_card_mib(jobs, site))
    models = SlurmModel(site), Enforcement(site, config.model_copy(update={"mode": Mode.ENFORCE}))
    parts = []
    for policy, model in zip(POLICIES, models, strict=True):
        tasks = list(_tasks(jobs))
        model.run(tasks, advance)
        outcomes = [
            (
                t.wait_s,
                t.ends_at - t.job.submitted_at,
                t.gpu_s,
                t.rerun_gpu_s,
                t.trimmed,
                t.released,
            )
            for t in tasks
        ]
        about = jobs.select("label", "user", "nodes", "runtime_s", policy=pl.lit(policy))
        parts.append(about.hstack(pl.DataFrame(outcomes, _OUTCOME, orient="row")))
    return pl.concat(parts)


def _card_mib(jobs: pl.DataFrame, site: Site) -> int | None:
    """As given, or else the commonest that Jobstats saw."""
    cards = jobs["cards"].drop_nulls().explode().struct.field("memory_total_mib")
    return site.gpu_memory_mib or min(cards.drop_nulls().mode(), default=None)


def _tasks(jobs: pl.DataFrame) -> Iterator[Task]:
    for number, (run, runtime_s) in enumerate(zip(runs_of(jobs), jobs["runtime_s"], strict=True)):
        waiting = replace(run.job, state=State.PENDING, started_at=None, ended_at=None)
        yield Task(number, as_if_measured(run), runtime_s, waiting)


def waits(outcomes: pl.DataFrame) -> pl.DataFrame:
    return outcomes.select("policy", job_id="label", wait_s=pl.col("wait_s").round().cast(pl.Int64))


def compare(outcomes: pl.DataFrame, notes: list[str]) -> Comparison:
    stock, ours = (outcomes.filter(policy=policy) for policy in POLICIES)
    delay_s = pl.col("delay_s")
    changes = ours.with_columns(delay_s=ours["turnaround_s"] - stock["turnaround_s"])
    kept = changes.filter(~pl.col("released"))
    users = kept.group_by("user").agg(jobs=pl.len(), mean=delay_s.mean(), worst=delay_s.max())
    losers = users.filter(pl.col("mean") > _NOTICEABLE_S).sort("mean", "user", descending=True)
    return Comparison(
        jobs=len(stock),
        stock=_figures(stock),
        gputrim=_figures(ours),
        jobs_better_off=len(kept.filter(delay_s < -_NOTICEABLE_S)),
        jobs_worse_off=len(kept.filter(delay_s > _NOTICEABLE_S)),
        users=changes["user"].n_unique(),
        users_worse_off=len(losers),
        worst_off=[UserChange(*row) for row in losers.head(_MOST_USERS).iter_rows()],
        notes=notes,
    )


def _figures(outcomes: pl.DataFrame) -> Figures:
    wait_s = pl.col("wait_s")
    stretch = pl.col("turnaround_s") / pl.col("runtime_s").clip(_SLOWDOWN_FLOOR_S)
    figures = outcomes.select(
        mean_wait_s=wait_s.mean(),
        median_wait_s=wait_s.median(),
        p95_wait_s=wait_s.quantile(0.95),
        longest_wait_s=wait_s.max(),
        wide_mean_wait_s=wait_s.filter(pl.col("nodes") >= WIDE_NODES).mean(),
        mean_bounded_slowdown=stretch.clip(1).mean(),
        gpu_hours=pl.col("gpu_s").sum() / 3600,
        rerun_gpu_hours=pl.col("rerun_gpu_s").sum() / 3600,
        trimmed_jobs=pl.col("trimmed").sum(),
        rerun_jobs=(pl.col("rerun_gpu_s") > 0).sum(),
        released_jobs=pl.col("released").sum(),
    )
    return Figures(**figures.row(0, named=True))
