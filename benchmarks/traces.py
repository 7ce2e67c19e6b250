"""Converts public traces into `sacct -P` files.

    python benchmarks/traces.py lonestar6 > lonestar6.txt

The traces, with their credits and licences, are kept in ../shared/data. `--file` reads another
period of the same trace.
"""

import argparse
import sys
from pathlib import Path

import polars as pl

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
PAI_EPOCH = 1_590_000_000  # the trace counts seconds from an undisclosed day in 2020


def _time(seconds):
    return pl.from_epoch(seconds.round().cast(pl.Int64)).dt.strftime("%Y-%m-%dT%H:%M:%S")


def _whole(name):
    return pl.col(name).cast(pl.Float64).cast(pl.Int64)


def lonestar6(path):
    """TACC's A100 nodes, which are given out whole and have three GPUs."""
    trace = pl.read_csv(path, separator="\t", quote_char=None, infer_schema=False)
    return trace.filter(pl.col("End") > pl.col("Start")).select(
        *("JobID", "JobName", "Submit", "Start", "End", "ExitCode"),
        User="UID",
        TimelimitRaw="TimelimitR",
        AllocTRES=pl.format("gres/gpu={},node={}", _whole("NNodes") * 3, "NNodes"),
    )


def thetagpu(path):
    """Argonne's ThetaGPU. The project stands in for the name."""
    start = pl.col("submit_time") + pl.col("wait_time")
    states = {"Pass": "COMPLETED", "Failed": "FAILED", "Killed": "CANCELLED"}
    return (
        pl.read_csv(path)
        .filter(pl.col("run_time") > 0)
        .select(
            JobID="job",
            # Names are compared with their digits masked, so the number is spelled in letters.
            JobName=_whole("project")
            .cast(pl.String)
            .str.replace_many(list("0123456789"), list("abcdefghij")),
            User=_whole("user"),
            Submit=_time(pl.col("submit_time")),
            Start=_time(start),
            End=_time(start + pl.col("run_time")),
            State=pl.col("new_status").replace_strict(states),
            TimelimitRaw=(pl.col("wall_time") / 60).ceil().cast(pl.Int64),
            AllocTRES=pl.format("gres/gpu={},node={}", _whole("gpu_num"), _whole("node_num")),
        )
    )


def philly(path):
    """Microsoft's Philly. The tenant stands in for the user, and no job waits."""
    submit = pl.col("timestamp").str.to_datetime().dt.epoch("s").cast(pl.Float64)
    return (
        pl.read_csv(path, schema_overrides={"cluster": pl.String})
        .filter(pl.col("duration") > 0)
        .sort("timestamp", maintain_order=True)
        .select(
            JobID=pl.int_range(1, pl.len() + 1),
            JobName=pl.format("gpus-{}", "num_gpus"),
            User="cluster",
            Account="cluster",
            Submit=_time(submit),
            Start=_time(submit),
            End=_time(submit + pl.col("duration")),
            AllocTRES=pl.format("gres/gpu={},node={}", "num_gpus", (pl.col("num_gpus") + 7) // 8),
        )
    )


def pai(path):
    """Alibaba's PAI sample: instances that ask for at most one GPU. The group is the program."""
    start, end = pl.col("start_time") + PAI_EPOCH, pl.col("end_time") + PAI_EPOCH
    peak_mib = (pl.col("max_gpu_wrk_mem") * 1024).ceil().cast(pl.Int64)
    return (
        pl.read_csv(path)
        .filter(pl.col("plan_gpu").is_between(0, 100, closed="right"))
        .sort("start_time")
        .select(
            JobID=pl.int_range(1, pl.len() + 1),
            JobName="workload",
            User="user",
            Submit=_time(start),
            Start=_time(start),
            End=_time(end),
            State=pl.lit("COMPLETED"),
            AllocTRES=pl.format("gres/gpu:{}=1,gres/gpu=1,node=1", "gpu_type"),
            TRESUsageInMax=pl.format("gres/gpumem={}M", peak_mib),
            SubmitLine=pl.format("sbatch {}.sh {}", "workload", "group"),
        )
    )


TRACES = {
    "lonestar6": (lonestar6, "jobs/tacc_ls6_a100.tsv.gz"),
    "thetagpu": (thetagpu, "jobs/alcf_thetagpu.csv.gz"),
    "philly": (philly, "jobs/philly.csv.gz"),
    "pai": (pai, "gpu_memory/pai2020_sample.csv.gz"),
}


def convert(name, out, source=None):
    read, default = TRACES[name]
    source = source or DATA / default
    if not source.exists():
        sys.exit(f"{source} is absent")
    read(source).write_csv(out, separator="|", quote_style="never")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", choices=TRACES)
    parser.add_argument("--file", type=Path)
    arguments = parser.parse_args()
    convert(arguments.trace, sys.stdout.buffer, arguments.file)
