"""Predicts each job of a history from only those that ended before it was submitted."""

import heapq
from collections.abc import Callable

import polars as pl

from gputrim.common.config.predict import PredictSettings
from gputrim.common.decide.time_limit import advised_limit_s
from gputrim.common.predict.history import History
from gputrim.common.records.forecasts import Basis
from gputrim.common.records.runs import Run
from gputrim.common.replay.attempts import as_if_measured, runs_of

_PREDICTED = pl.Schema(
    {
        "predicted_s": pl.Float64,
        "bound_s": pl.Float64,
        "new_user": pl.Boolean,
        "advised_s": pl.Int64,
        "bound_mib": pl.Int64,
        "trims": pl.Boolean,
        "used_mib": pl.Int64,
    }
)


def backtest(
    table: pl.DataFrame, settings: PredictSettings, advance: Callable[[], None] = lambda: None
) -> pl.DataFrame:
    """`table` with the predictions added. `advance` is called once for each job."""
    history = History(settings)
    has_memory = table["origin"].is_not_null().any()
    unfinished: list[tuple[float, int, Run]] = []
    rows = []
    for number, run in enumerate(map(as_if_measured, runs_of(table))):
        job = run.job
        while unfinished and unfinished[0][0] < job.submitted_at:
            history.learn(heapq.heappop(unfinished)[2])
        runtime = history.runtimes.predict(job)
        memory, trims = history.gpu_memory(job) if has_memory else (None, False)
        # Nothing acts on a workload's own bound while it is suspended, or on a thin history.
        answers = memory and (
            trims or (memory.basis is not Basis.OWN_RUNS and memory.runs >= settings.min_runs)
        )
        rows.append(
            (
                runtime.point_s if runtime else None,
                runtime.bound_s if runtime else None,
                runtime is None or runtime.newcomer,
                advised_limit_s(job, runtime.bound_s, runtime.runs) if runtime else None,
                round(memory.bound) if memory and answers else None,
                trims,
                run.usage.peak_gpu_memory_mib if run.usage else None,
            )
        )
        if job.ended_at is not None:
            heapq.heappush(unfinished, (job.ended_at, number, run))
        advance()
    return table.hstack(pl.DataFrame(rows, _PREDICTED, orient="row"))


def predictions(tested: pl.DataFrame) -> pl.DataFrame:
    return tested.select(
        job_id="label",
        runtime_s=pl.col("predicted_s").round().clip(1).cast(pl.Int64),
        runtime_bound_s=pl.col("bound_s").ceil().cast(pl.Int64),
        gpu_memory_bound_mib="bound_mib",
    )
