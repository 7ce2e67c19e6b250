"""Backtests runtime on the public traces, and GPU memory on PAI and on generated histories.

python benchmarks/predictions.py
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import generated_history
import polars as pl
import traces

from gputrim.common.config.predict import PredictSettings
from gputrim.common.predict.history import History
from gputrim.common.replay.attempts import as_if_measured, runs_of
from gputrim.common.replay.backtest import backtest
from gputrim.common.replay.scores import score
from gputrim.slurm_integration.exports.history import attempts_of
from gputrim.slurm_integration.exports.source import read_file


def table_of(path):
    return attempts_of(read_file(path), []).table


def runtime(path):
    scores = score(backtest(table_of(path), PredictSettings()))
    ours, *baselines = scores.runtime
    return {
        "scored_jobs": scores.scored_jobs,
        "accuracy": ours.accuracy,
        "best_simple_rule": max(rule.accuracy for rule in baselines),
        "mean_error_h": ours.mean_error_h,
        "coverage": scores.runtime_bound[0].coverage,
        "slack": scores.runtime_bound[0].slack,
    }


def memory(path):
    scores = score(backtest(table_of(path), PredictSettings()))
    return {
        rule.name: {
            "answered": rule.jobs / scores.jobs_with_gpu_memory,
            "missed": 1 - rule.coverage,
            "slack": rule.slack,
        }
        for rule in scores.gpu_memory_bound
    }


def forecast_us(path):
    """CPU time of whole forecasts, for workloads that have every kind of figure."""
    runs = [as_if_measured(run) for run in runs_of(table_of(path).sort("ended_at"))]
    history, took_us = History(PredictSettings()), []
    for run in runs:
        started_ns = time.thread_time_ns()
        history.forecast(run.job)
        took_us.append((time.thread_time_ns() - started_ns) / 1000)
        history.learn(run)
    return {"median": pl.Series(took_us).median(), "p99": pl.Series(took_us).quantile(0.99)}


def show(figures, indent=""):
    for name, value in figures.items():
        if all(isinstance(inner, dict) for inner in value.values()):
            print(f"{indent}{name}")
            show(value, indent + "  ")
        else:
            print(f"{indent}{name}:", ", ".join(f"{key} {v:.4g}" for key, v in value.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--generated-jobs", type=int, default=15_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    figures = {"runtime": {}, "gpu_memory": {}}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "history.txt"
        for name in ("lonestar6", "thetagpu", "philly"):
            traces.convert(name, path)
            figures["runtime"][name] = runtime(path)
        traces.convert("pai", path)
        figures["gpu_memory"]["pai"] = memory(path)
        for kinds in (*zip(generated_history.KINDS), generated_history.KINDS):
            generated_history.write(
                path, options.generated_jobs, kinds=kinds, steps=False, seed=options.seed
            )
            figures["gpu_memory"][f"generated: {', '.join(kinds)}"] = memory(path)
        figures["forecast_us"] = forecast_us(path)
    print(json.dumps(figures)) if options.json else show(figures)


if __name__ == "__main__":
    main()
