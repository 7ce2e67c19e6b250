"""Predicts each job of a history from only those that ended before it was submitted."""

import heapq
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice

import polars as pl

from gputrim.common.config.predict import PredictSettings
from gputrim.common.decide.time_limit import advised_limit_s
from gputrim.common.predict.history import History
from gputrim.common.records.forecasts import Basis
from gputrim.common.records.runs import Origin, Run
from gputrim.common.replay.attempts import runs_of

_JOBS_WORTH_A_PROCESS = 20_000  # one takes a second to start
_READ_AT_ONCE = 200  # so that reading and predicting each stay in the processor's caches
_RUNTIME = pl.Schema(
    {
        "predicted_s": pl.Float64,
        "bound_s": pl.Float64,
        "new_user": pl.Boolean,
        "advised_s": pl.Int64,
    }
)
_MEMORY = pl.Schema({"bound_mib": pl.Int64, "trims": pl.Boolean, "used_mib": pl.Int64})


def backtest(
    table: pl.DataFrame, settings: PredictSettings, advance: Callable[[], None] = lambda: None
) -> pl.DataFrame:
    """`table` with the predictions added. `advance` is called once for each job."""
    seen = _rehearsed(table)
    if seen["origin"].is_null().all():
        runtimes, memories = _runtimes(seen, settings, advance), _no_memories(len(seen))
    elif len(seen) < _JOBS_WORTH_A_PROCESS:
        runtimes, memories = _runtimes(seen, settings, advance), _memories(seen, settings)
    else:
        # Neither depends on the other. Polars has threads, so it must not be forked.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _end_with_parent) as pool:
            meanwhile = pool.submit(_memories, seen, settings)
            runtimes, memories = _runtimes(seen, settings, advance), meanwhile.result()
    return table.hstack(runtimes).hstack(memories)


def _runtimes(
    table: pl.DataFrame, settings: PredictSettings, advance: Callable[[], None]
) -> pl.DataFrame:
    history = History(settings)
    rows: list[tuple[float | None, float | None, bool, int | None]] = []
    for run in _submissions(table, history.learn_runtime):
        if runtime := history.runtimes.predict(run.job):
            advised_s = advised_limit_s(run.job, runtime.bound_s, runtime.runs)
            rows.append((runtime.point_s, runtime.bound_s, runtime.newcomer, advised_s))
        else:
            rows.append((None, None, True, None))
        advance()
    return pl.DataFrame(rows, _RUNTIME, orient="row")


def _memories(table: pl.DataFrame, settings: PredictSettings) -> pl.DataFrame:
    history, rows = History(settings), []
    for run in _submissions(table, history.learn_needs):
        memory, trims = history.gpu_memory(run.job)
        # Nothing acts on a workload's own bound while it is suspended, or on a thin history.
        answers = memory and (
            trims or (memory.basis is not Basis.OWN_RUNS and memory.runs >= settings.min_runs)
        )
        used_mib = run.usage.peak_gpu_memory_mib if run.usage else None
        rows.append((round(memory.bound) if memory and answers else None, trims, used_mib))
    return pl.DataFrame(rows, _MEMORY, orient="row")


def _no_memories(jobs: int) -> pl.DataFrame:
    return _MEMORY.to_frame().clear(jobs).with_columns(pl.col("trims").fill_null(False))


def _submissions(table: pl.DataFrame, learn: Callable[[Run], None]) -> Iterator[Run]:
    """Each run, once `learn` has had all those that ended before it was submitted."""
    runs = enumerate(runs_of(table))
    unfinished: list[tuple[float, int, Run]] = []
    while some := list(islice(runs, _READ_AT_ONCE)):
        for number, run in some:
            while unfinished and unfinished[0][0] < run.job.submitted_at:
                learn(heapq.heappop(unfinished)[2])
            yield run
            if run.job.ended_at is not None:
                heapq.heappush(unfinished, (run.job.ended_at, number, run))


def _end_with_parent() -> None:
    """A worker whose parent is killed would otherwise wait for it for ever."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _rehearsed(table: pl.DataFrame) -> pl.DataFrame:
    """As if an agent had measured, but without the host's figures, which nothing here asks for."""
    return table.with_columns(
        origin=pl.when(pl.col("origin").is_not_null()).then(pl.lit(Origin.SIMULATED.value)),
        mean_cpu_cores=None,
        peak_host_memory_mib=None,
    )


def predictions(tested: pl.DataFrame) -> pl.DataFrame:
    return tested.select(
        job_id="label",
        runtime_s=pl.col("predicted_s").round().clip(1).cast(pl.Int64),
        runtime_bound_s=pl.col("bound_s").ceil().cast(pl.Int64),
        gpu_memory_bound_mib="bound_mib",
    )
