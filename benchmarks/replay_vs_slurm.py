"""Runs one small workload on real Slurm, replays its sacct export, and compares the waits.

    scripts/offline .venv/bin/python benchmarks/replay_vs_slurm.py

It needs root and takes about three minutes: Slurm's time limits are whole minutes. The GPUs are
simulated, and the jobs sleep.
"""

import argparse
import json
import random
import time

import polars as pl

from gputrim.common.config.root import Config
from gputrim.common.config.slurm import SlurmSettings
from gputrim.common.replay.comparison import replay, replayable
from gputrim.common.replay.slurm_model import Site
from gputrim.sandbox.slurm import SlurmCluster
from gputrim.sandbox.slurm_conf import ClusterSpec, NodeSpec
from gputrim.slurm_integration.exports.history import attempts_of
from gputrim.slurm_integration.exports.source import read_live

NODES, GPUS_PER_NODE, SHARDS = 3, 2, 80
REQUESTS = (
    *[["--gres=gpu:1"]] * 3,
    *[["--gres=gpu:2"]] * 2,
    ["--gres=gpu:2", "--nodes=2"],
    ["--gres=shard:20"],
    ["--gres=shard:40"],
)
BY_AGE = """
PriorityWeightFairshare=0
SchedulerParameters=bf_interval=1,bf_resolution=1,sched_interval=1,batch_sched_delay=0
"""


def run_on_slurm(jobs, seed):
    rng = random.Random(seed)
    nodes = [NodeSpec(f"n{number}", GPUS_PER_NODE) for number in range(NODES)]
    with SlurmCluster(ClusterSpec(nodes=nodes, extra_conf=BY_AGE)) as cluster:
        ids = []
        for _ in range(jobs):
            options = [*rng.choice(REQUESTS), f"--time={rng.choice((1, 1, 2, 5))}"]
            ids.append(cluster.sbatch(*options, f"--wrap=sleep {rng.randint(8, 35)}"))
            time.sleep(rng.uniform(0.5, 2))
        cluster.wait_until_ended(*ids, timeout_s=900)
        settings = SlurmSettings(bin_dir=cluster.commands.bin_dir, conf=cluster.conf)
        return attempts_of(read_live(settings, days=1), [], SHARDS).table, cluster.version


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=30)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    table, version = run_on_slurm(options.jobs, options.seed)
    site = Site(NODES, GPUS_PER_NODE)
    jobs, _ = replayable(table, site)
    waits = pl.DataFrame(
        {
            "real": jobs["started_at"] - jobs["submitted_at"],
            "simulated": replay(jobs, site, Config()).filter(policy="stock")["wait_s"],
        }
    )
    error_s = (pl.col("simulated") - pl.col("real")).abs()
    figures = waits.select(
        slurm=pl.lit("{}.{:02}".format(*version)),
        jobs=pl.len(),
        real_mean_wait_s=pl.col("real").mean(),
        simulated_mean_wait_s=pl.col("simulated").mean(),
        real_longest_wait_s=pl.col("real").max(),
        simulated_longest_wait_s=pl.col("simulated").max(),
        median_error_s=error_s.median(),
        mean_error_s=error_s.mean(),
        largest_error_s=error_s.max(),
        correlation=pl.corr("real", "simulated"),
    ).row(0, named=True)
    if options.json:
        print(json.dumps(figures))
    else:
        print(*(f"{name}: {value}" for name, value in figures.items()), sep="\n")


if __name__ == "__main__":
    main()
