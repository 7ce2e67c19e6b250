"""What gputrim costs `sbatch` on real Slurm, with the service busy and with it hung.

Two clusters run side by side, one with no submit plugin, and take short turns at sequential
submissions. gputrim's has a store of generated runs, and simulated agents keep sending its
service samples. Every submission to it is of a known workload, and is trimmed. Needs root.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import load
from reports import generated_runs

from gputrim.common.config.root import Config
from gputrim.common.records.codec import encode
from gputrim.common.records.forecasts import Basis, Estimate, Forecast
from gputrim.common.records.samples import SampleBatch
from gputrim.common.service.client import ServiceClient
from gputrim.common.store.store import Changes, Store
from gputrim.sandbox.slurm import SlurmCluster
from gputrim.sandbox.slurm_conf import ClusterSpec
from gputrim.sandbox.slurm_site import SlurmSite
from gputrim.sandbox.waiting import wait_for
from gputrim.slurm_integration.marker import read_marker
from gputrim.slurm_integration.submit.wire import socket_path

TURN = 10
WORKLOADS = 100_000
LIGHT = Forecast(
    gpu_memory_mib=Estimate(6144, 7300, 5, Basis.OWN_RUNS),
    busy=Estimate(0.1, 0.12, 5, Basis.OWN_RUNS),
)
SCRIPT = """\
#SBATCH --job-name=finetune
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --mem=16G
#SBATCH --time=04:00:00
set -euo pipefail
module purge
module load cuda/12.4 python/3.11
source "$HOME/envs/vision/bin/activate"
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
cd "$SLURM_SUBMIT_DIR"
# The seed differs in each submission, and the workload does not.
srun python train.py --model resnet50 --batch-size 64 --epochs 30 --lr 3e-4 \\
    --data /scratch/imagenet --seed "$1" --output-dir "runs/$SLURM_JOB_ID"
"""
# Runs inside a cluster, so that entering it is not timed. Each line in asks for one turn.
DRIVER = f"""
import itertools, os, sys, time
seeds = itertools.count()
quiet = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
for _ in sys.stdin:
    times = []
    for seed in itertools.islice(seeds, {TURN}):
        argv = ["sbatch", "--hold", "train.sh", str(seed)]
        started = time.perf_counter()
        pid = os.posix_spawn("/usr/bin/sbatch", argv, os.environ, file_actions=quiet)
        assert os.waitpid(pid, 0)[1] == 0
        times.append(time.perf_counter() - started)
    print(*times, flush=True)
"""


def fill_store(config: Config, runs: int) -> int:
    """Keeps what an earlier run has left there. Returns how many runs the store holds."""
    with closing(Store.open(config)) as store:
        if (held := store.get_state("benchmark_runs")) is None:
            held = store.import_runs(generated_runs(runs, 30, time.time()))
            store.save(Changes(forecasts={f"key{n}": LIGHT for n in range(WORKLOADS)}))
            store.put_state("benchmark_runs", held)
        return held


def teach(cluster: SlurmCluster, config: Config) -> None:
    """Stores a forecast under the hash that the submit process gives the script."""

    def comment() -> str:
        job_id = cluster.sbatch("--hold", "train.sh", 0)
        return cluster.queue("admin_comment", jobs=job_id)[0]["admin_comment"]

    ticket = wait_for("a marked job", lambda: read_marker(comment()), every_s=1).ticket
    with closing(Store.open(config)) as store:
        stored = wait_for("its submission", lambda: store.journal.submissions([ticket]))
        store.save(Changes(forecasts={stored[ticket].job.workload.key: LIGHT}))
    wait_for("a trimmed job", lambda: "gputrim:trimmed" in comment(), every_s=1)
    cluster.cancel_all()


def send_samples(config: Config, agents: int, sent) -> None:
    site, client, started_s = load.Site(agents, 100_000), ServiceClient(config), time.monotonic()
    for number in itertools.count():
        time.sleep(max(started_s + number * load.INTERVAL_S / agents - time.monotonic(), 0))
        sample = site.sample(number % agents, number // agents + 1)
        batch = SampleBatch(node=f"simulated{number % agents}", after=0, samples=(sample,))
        client.send("POST", "/v1/samples", encode(batch).encode())
        sent.value += 1


@contextmanager
def driver(cluster: SlurmCluster) -> Iterator[subprocess.Popen]:
    command = cluster.jail.command(sys.executable, "-c", DRIVER, user="alice")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, bufsize=1, **pipes) as process:
        yield process


def compare(stock: SlurmCluster, ours: SlurmCluster, submissions: int) -> dict[str, float]:
    times_s: list[list[float]] = [[], []]
    with driver(stock) as first, driver(ours) as second:
        for _ in range(submissions // TURN):
            for process, side in zip((first, second), times_s, strict=True):
                process.stdin.write("\n")
                side += map(float, process.stdout.readline().split())
    comments = [row["admin_comment"] for row in ours.queue("admin_comment")]
    assert len(comments) == len(stock.queue("JobID")) == len(times_s[0]) == len(times_s[1])
    stock.cancel_all()
    ours.cancel_all()
    stock_ms, ours_ms = (1000 * statistics.median(side) for side in times_s)
    return {
        "ratio": round(sum(times_s[0]) / sum(times_s[1]), 3),
        "stock_median_ms": round(stock_ms, 2),
        "added_median_ms": round(ours_ms - stock_ms, 2),
        "trimmed_share": sum("gputrim:trimmed" in text for text in comments) / len(comments),
    }


def measure(arguments: argparse.Namespace) -> dict[str, float]:
    settings = {
        "rightsize": {"only_when_contended": False, "control_every": 0},
        "service": {"interval_s": 5},
        "slurm": {"submit_timeout_s": Config().slurm.submit_timeout_s},
    }
    with ExitStack() as stack:
        stock = stack.enter_context(SlurmCluster(ClusterSpec(extra_conf='JobSubmitPlugins=""')))
        assert "lua" not in stock.run("scontrol", "show", "config").stdout
        ours = stack.enter_context(SlurmCluster())
        site = SlurmSite(ours, settings)
        filled = site.config
        if arguments.keep:
            filled = filled.model_copy(update={"state_dir": arguments.keep})
        runs = fill_store(filled, arguments.runs)
        if arguments.keep:
            subprocess.run(["cp", "-aT", arguments.keep, site.config.state_dir], check=True)
        for cluster in (stock, ours):
            cluster.write_script("train.sh", SCRIPT)
        site.install_hooks()
        site.start_service()
        wait_for("the service to read its store", socket_path(site.config).exists, 1200)
        teach(ours, site.config)

        sent = multiprocessing.RawValue("q")
        agents = multiprocessing.Process(
            target=send_samples, args=(site.config, arguments.agents, sent)
        )
        agents.start()
        started_s = time.monotonic()
        try:
            busy = compare(stock, ours, arguments.submissions)
        finally:
            agents.terminate()
        samples_per_s = sent.value / (time.monotonic() - started_s)
        ours.run("kill", "-STOP", "--", -ours.pid("service"))  # and its submit process
        hung = compare(stock, ours, arguments.submissions)
    return {
        **{f"busy_{name}": value for name, value in busy.items()},
        **{f"hung_{name}": value for name, value in hung.items()},
        "submissions": arguments.submissions,
        "runs_in_store": runs,
        "samples_per_s": round(samples_per_s),
        "load_average": round(os.getloadavg()[0], 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--submissions", type=int, default=1500, help="for each side and case")
    parser.add_argument("--runs", type=int, default=1_000_000)
    parser.add_argument("--agents", type=int, default=1250, help="each with 8 GPUs")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the store between runs")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    result = measure(arguments)
    if arguments.json:
        print(json.dumps(result, indent=2))
    else:
        print("\n".join(f"{name:<24}{value}" for name, value in result.items()))


if __name__ == "__main__":
    main()
