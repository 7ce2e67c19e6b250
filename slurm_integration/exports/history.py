"""Rows of jobs and steps, as the attempts that ran."""

import re
from collections.abc import Collection

import polars as pl

from gputrim.common.errors import GputrimError
from gputrim.common.records.jobs import State
from gputrim.common.replay.attempts import COLUMNS, Attempts
from gputrim.slurm_integration.exports import gpu_figures
from gputrim.slurm_integration.exports.cells import PLACE, Cells
from gputrim.slurm_integration.exports.columns import IDS, USED, Need
from gputrim.slurm_integration.exports.source import EXPORT_HINT
from gputrim.slurm_integration.exports.typed import typed

_STEP_COLUMNS = (
    *(PLACE, "Cluster", "id", "step", "Start", "NTasks", "MaxRSS"),
    *("TRESUsageInMax", "TRESUsageInAve", "TRESUsageInTot"),
)
# What precedes the command in a submit line. Dependencies and log names differ each time, so they
# must not tell workloads apart.
_SWITCH = (
    r"-[HKOQWXZEIklsuv]+|--(?:parsable|exclusive|(?:no-)?requeue|hold|wait|quiet|verbose|pty|label"
    r"|overcommit|oversubscribe|contiguous|no-kill|unbuffered|spread-job|use-min-nodes|x11|nice"
    r"|get-user-env|ignore-pbs|no-shell|preserve-env|overlap|exact|propagate|reboot)"
)
_OPTION = rf"(?:{_SWITCH}|--\S+=\S*|-[^-\s]\S+|-\S+\s+\S+)(?:\s+|$)"
_BEFORE_COMMAND = rf"^(?:(?s:.*?)\s--wrap[= ]|\S+\s*(?:{_OPTION})*)"


def attempts_of(
    cells: Cells, needs: Collection[Need], shards_per_gpu: int | None = None
) -> Attempts:
    _check_columns(cells.rows.columns, [Need.ID, Need.RUNTIME, *needs])
    rows = _with_steps_marked(cells.rows)
    steps = rows.select(name for name in _STEP_COLUMNS if name in rows)
    steps = gpu_figures.step_figures(
        _filled(typed(cells, steps.filter(gpu_figures.has_usage(rows))))
    )
    jobs = _without_negative_times(_described(typed(cells, rows.filter(step=""))), cells)
    cells.rows = rows = pl.DataFrame()  # by far the largest thing in memory
    ran = jobs.filter("ran")
    unique = _without_repeats(ran).with_row_index("row")
    measured, damaged = gpu_figures.with_jobstats(unique)
    measured = gpu_figures.with_peaks(measured, _with_job_rows(steps, unique))

    problems = [f"{cells.place_name} {at}: {why}" for at, why in sorted(cells.problems.items())]
    if len(problems) > max(len(jobs), 1) or (problems and jobs.is_empty()):
        listed = "".join(f"\n  {problem}" for problem in problems[:5])
        raise GputrimError(f"most rows cannot be read ({len(problems):,}):{listed}")
    cards = pl.col("gpus") + (pl.col("shards") / shards_per_gpu if shards_per_gpu else 0.0)
    return Attempts(
        measured.with_columns(cards)
        .select(*COLUMNS, PLACE)
        .sort("submitted_at", PLACE)
        .drop(PLACE),
        problems=problems,
        never_ran=len(jobs) - len(ran),
        repeats=len(ran) - len(unique),
        damaged_summaries=damaged,
    )


def _check_columns(present: Collection[str], needs: Collection[Need]) -> None:
    missing = []
    for need in needs:
        lacking = [[name for name in option if name not in present] for option in need.value]
        if all(lacking):
            first, *others = dict.fromkeys(" and ".join(names) for names in lacking)
            missing.append(first + (f" (or {', or '.join(others[:2])})" if others else ""))
    if missing:
        raise GputrimError(f"the history lacks the columns {'; '.join(missing)}\n{EXPORT_HINT}")


def _with_steps_marked(rows: pl.DataFrame) -> pl.DataFrame:
    """Adds the job's raw `id`, and `step`, which is empty on a job's own row."""
    ids = [name for name in reversed(IDS) if name in rows]
    parts = pl.coalesce(ids).str.splitn(".", 2)
    rows = rows.with_columns(id=parts.struct[0], step=parts.struct[1])
    step = pl.col("step")
    owned = pl.col("User").is_not_null() if "User" in rows else pl.lit(False)
    # A spreadsheet turns step 28.0 into 28 and may turn job 28 into 28.0. Steps have no user.
    unmarked_step = step.is_null() & ~owned
    marked_job = step.str.contains("^0+$").fill_null(False) & owned
    if rows.select((unmarked_step | marked_job).any()).item():
        unmarked_step &= (owned & step.is_null()).any().over("id")
        marked_job &= step.is_not_null().all().over("id")
    return rows.with_columns(
        step=pl.when(unmarked_step).then(pl.lit("0")).when(~marked_job).then(step).fill_null("")
    )


def _filled(rows: pl.DataFrame) -> pl.DataFrame:
    """With a null column for each that the export lacks."""
    numeric = re.compile(r"Submit|Eligible|Start|End|Elapsed\w*|Timelimit\w*|\w+(Nodes|CPUS|Tasks)")
    return rows.with_columns(
        pl.lit(None, pl.Int64 if numeric.fullmatch(name) else pl.String).alias(name)
        for name in USED
        if name not in rows
    )


def _described(rows: pl.DataFrame) -> pl.DataFrame:
    has_start, has_end, has_allocation = (name in rows for name in ("Start", "End", "NodeList"))
    rows = _filled(rows)
    start, end = pl.col("Start").cast(pl.Float64), pl.col("End").cast(pl.Float64)
    elapsed_s = pl.coalesce("ElapsedRaw", "Elapsed").cast(pl.Float64)
    started_at = start if has_start else end - elapsed_s
    # The clock is off by an hour across a change to summer time, and a spreadsheet drops seconds.
    slip_s = (end - started_at - elapsed_s).abs()
    clock_slipped = (slip_s < 60) | ((slip_s - 3600).abs() < 60)
    state = pl.col("State")
    going = state.is_in([State.RUNNING.value, State.PENDING.value]).fill_null(False)
    ended_at = pl.when(clock_slipped | (not has_end)).then(started_at + elapsed_s).otherwise(end)
    runtime_s = pl.coalesce(elapsed_s, end - started_at)
    limit_s = pl.coalesce(pl.col("TimelimitRaw") * 60, "Timelimit").replace(0, None)

    placed = pl.col("gpus").is_not_null() | pl.col("NNodes").is_not_null()
    if has_allocation:
        placed = ~pl.col("NodeList").fill_null("None").str.starts_with("None")
    # Older releases give a job that was cancelled while it waited a start equal to its end.
    instant = placed & (state != State.CANCELLED.value) & (state != State.PENDING.value)
    ran = (started_at.is_not_null() | (not has_start)) & (
        (runtime_s != 0).fill_null(True) | instant.fill_null(False)
    )
    label = pl.coalesce("JobID", "id").str.replace(r"\..*", "")
    rows = rows.with_columns(
        label=label,
        array_id=label.str.extract(r"^(\d+)_"),
        cluster=pl.col("Cluster").fill_null(""),
        user=pl.coalesce("User", "UID", pl.lit("")),
        account=pl.col("Account").fill_null(""),
        partition=pl.col("Partition").fill_null(""),
        qos=pl.col("QOS").fill_null(""),
        name=pl.col("JobName").fill_null(""),
        work_dir=pl.col("WorkDir").fill_null(""),
        command=pl.col("SubmitLine").str.replace(_BEFORE_COMMAND, ""),
        interactive=pl.col("SubmitLine").str.contains(r"^(\S*/)?(srun|salloc)\b").fill_null(False),
        submitted_at=pl.coalesce("Submit", started_at).cast(pl.Float64),
        eligible_at=pl.col("Eligible").cast(pl.Float64),
        started_at=started_at,
        ended_at=pl.when(~going).then(ended_at),
        runtime_s=runtime_s,
        time_limit_s=limit_s,
        gpus=pl.col("gpus").fill_null(0),
        shards=pl.col("shards").fill_null(0),
        cpus=pl.coalesce("cpus", "AllocCPUS", "NCPUS"),
        nodes=pl.coalesce("nodes", "NNodes", "AllocNodes", 1).clip(1),
        ran=ran,
    )
    rows = rows.with_columns(state=pl.coalesce(state, _state_from_exit_code()))
    return rows.drop(name for name in USED if name in rows and name != "AdminComment")


def _state_from_exit_code() -> pl.Expr:
    return (
        pl.when(pl.col("ended_at").is_null() & pl.col("started_at").is_not_null())
        .then(pl.lit(State.RUNNING.value))
        .when(pl.col("runtime_s") >= pl.col("time_limit_s"))
        .then(pl.lit(State.TIMEOUT.value))
        .when(pl.col("ExitCode").str.contains("[1-9]"))
        .then(pl.lit(State.FAILED.value))
        .otherwise(pl.lit(State.COMPLETED.value))
    )


def _without_negative_times(jobs: pl.DataFrame, cells: Cells) -> pl.DataFrame:
    backwards = (pl.col("runtime_s") < 0).fill_null(False)
    cells.problems |= dict.fromkeys(jobs.filter(backwards)[PLACE], "End is before Start")
    # With no Elapsed, a job that still runs has run until the latest time that the export shows.
    latest = pl.max_horizontal("submitted_at", "started_at", "ended_at").max()
    so_far_s = pl.coalesce("runtime_s", latest - pl.col("started_at"), 0)
    return jobs.filter(~backwards).with_columns(runtime_s=so_far_s)


def _without_repeats(jobs: pl.DataFrame) -> pl.DataFrame:
    """Exports that overlap list an attempt twice. The longer record is the later one."""
    unsure = pl.col("started_at").is_null() | pl.col("id").str.ends_with("+")
    key = pl.struct("cluster", "id", "started_at", pl.when(unsure).then(PLACE))
    ranked = jobs.select(key=key, runtime_s="runtime_s", ended=pl.col("ended_at").is_not_null())
    ranked = ranked.with_row_index().sort("runtime_s", "ended", "index")
    repeats = ranked.filter(~pl.col("key").is_last_distinct())["index"]
    return jobs.filter(~pl.int_range(pl.len(), dtype=pl.UInt32).is_in(repeats.implode()))


def _with_job_rows(steps: pl.DataFrame, jobs: pl.DataFrame) -> pl.DataFrame:
    """A step belongs to the latest attempt of its job that began before it."""
    timed = not (steps["Start"].has_nulls() or jobs["started_at"].has_nulls())
    step_at, job_at = ("Start", "started_at") if timed else (PLACE, PLACE)
    attempts = jobs.select("cluster", "id", "row", at=pl.col(job_at).cast(pl.Float64)).sort("at")
    return (
        steps.select(
            *("id", "step", "NTasks", "percent", "gpu_mib", "host_mib"),
            cluster=pl.col("Cluster").fill_null(""),
            at=pl.col(step_at).cast(pl.Float64),
        )
        .sort("at")
        .join_asof(attempts, on="at", by=["cluster", "id"], check_sortedness=False)
    )
