"""Times `report` and `usage` as whole commands on a large store, and weighs the agent.

The runs are generated, and by default all lie inside the 30 days that `usage` covers. The agent
is the real command at its default interval, on 8 simulated GPUs with 8 jobs of 5 processes; a
script stands in for `scontrol listpids`, and its CPU time is counted too.
"""

import argparse
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from pathlib import Path

import psutil

from gputrim.common.config.root import load_config
from gputrim.common.config.writing import Settings, write_toml
from gputrim.common.records.decisions import Decision
from gputrim.common.records.jobs import Job, Resources, Snapshot, State, Workload
from gputrim.common.records.runs import (
    GPU_SERIES,
    HOST_SERIES,
    GpuUsage,
    Origin,
    Run,
    Timeline,
    Usage,
)
from gputrim.common.report.usage import GroupBy
from gputrim.common.service.api import build_api
from gputrim.common.service.features.listed import FEATURES
from gputrim.common.service.server import serving
from gputrim.common.service.service import Service
from gputrim.common.store.store import Changes, Store
from gputrim.sandbox.gpu import ENVIRONMENT_VARIABLE, create_cards
from gputrim.sandbox.waiting import wait_for

GPUTRIM = (sys.executable, "-m", "gputrim.cli")
USERS, ACCOUNTS, WORKLOADS = 500, 60, 10_000
PARTITIONS = {"a100": "a100", "h100": "h100", "debug": "l4", "preempt": "a100"}
REPORTED_JOB = "0"
TRAINER = """
import os, sys, time
from gputrim import progress
from gputrim.sandbox.gpu import SimulatedGpu
gpu = SimulatedGpu.visible()[0]
gpu.allocate(20000)
loaders = [os.fork() or os._exit(len(sys.stdin.read())) for _ in range(4)]
print(os.getpid(), *loaders, flush=True)
while True:
    gpu.compute(0.5)
    progress.add(samples=32)
    time.sleep(0.5)
"""


def generated_runs(count: int, days: float, now: float) -> Iterator[Run]:
    """A few workloads make most runs. Each run draws its own partition, QOS and length."""
    chance = random.Random(1)
    weights = list(accumulate(1 / rank for rank in range(1, WORKLOADS + 1)))
    for number, kind in enumerate(chance.choices(range(WORKLOADS), cum_weights=weights, k=count)):
        ended_at = now - days * 86400 * (1 - number / count)
        runtime_s = min(chance.lognormvariate(math.log(1200), 1.5), 3 * 86400)
        partition, busy = chance.choice(list(PARTITIONS)), round(chance.random(), 3)
        gpu = GpuUsage(peak_memory_mib=20000, mean_busy=busy, peak_busy=1, measured_s=runtime_s)
        job = Job(
            id=str(number + 1),
            user=f"user{kind % USERS}",
            account=f"account{kind % USERS % ACCOUNTS}",
            name=f"train{kind}",
            partition=partition,
            qos=chance.choice(("normal", "high", "low")),
            workload=Workload(f"key{kind}", f"family{kind}"),
            requested=Resources(gpus=1, gpu_type=PARTITIONS[partition], cpus=8),
            submitted_at=ended_at - runtime_s - chance.expovariate(1 / 1800),
            started_at=ended_at - runtime_s,
            ended_at=ended_at,
            state=State.COMPLETED,
        )
        yield Run(job, Usage(origin=Origin.SIMULATED, gpus=(gpu,)))


def reported_job(now: float) -> Changes:
    """Eight cards, with a timeline as long as they get."""
    steps, step_s = 128, 256
    series = tuple(round(random.random(), 4) for _ in range(steps))
    started_at = now - steps * step_s
    job = Job(
        id=REPORTED_JOB,
        user="user0",
        requested=Resources(gpus=8, cpus=64, host_memory_mib=500_000, time_limit_s=86400),
        submitted_at=started_at,
        started_at=started_at,
        ended_at=now,
        state=State.COMPLETED,
    )
    gpu = GpuUsage(node="n1", peak_memory_mib=20000, mean_busy=0.5, measured_s=steps * step_s)
    timeline = Timeline(
        started_at=started_at,
        step_s=step_s,
        gpus=(dict.fromkeys(GPU_SERIES, series),) * 8,
        host=dict.fromkeys(HOST_SERIES, series),
        work_unit="samples",
    )
    run = Run(job, Usage(origin=Origin.SIMULATED, gpus=(gpu,) * 8))
    return Changes(closed_runs=[run], timelines={job.key: timeline})


class EmptyScheduler:
    def snapshot(self, since: float) -> Snapshot:
        return Snapshot(at=time.time())

    def apply(self, decisions: Sequence[Decision]) -> Sequence[bool]:
        return [False] * len(decisions)


def configure(folder: Path, more: Settings) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    places = {"state_dir": str(folder / "state"), "run_dir": str(folder / "run")}
    write_toml(folder / "gputrim.toml", {**places, "service": {"port": 0}, **more})
    return folder / "gputrim.toml"


@contextmanager
def service(config_file: Path) -> Iterator[Service]:
    config, stop = load_config(config_file), threading.Event()
    running = Service(config, EmptyScheduler(), FEATURES)
    loop = threading.Thread(target=running.run, args=(stop,))
    with serving(build_api(running), config):
        loop.start()
        try:
            wait_for("the service's first look", lambda: running.snapshot.at, timeout_s=600)
            yield running
        finally:
            stop.set()
            loop.join()


def time_commands(config_file: Path, days: float, repeats: int) -> dict[str, float]:
    since = ("--since", f"{days}d")
    commands = {"report": ("report", REPORTED_JOB)}
    commands |= {f"usage_by_{by}": ("usage", "--by", by, *since) for by in GroupBy}

    # An installed package has its bytecode, even where a checkout is told to keep none.
    bytecode = {
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(config_file.parent / "pyc"),
    }

    def seconds(arguments: Sequence[str]) -> float:
        started_s = time.perf_counter()
        command = [*GPUTRIM, *arguments, "--config", str(config_file)]
        subprocess.run(
            command, check=True, stdout=subprocess.DEVNULL, env=os.environ | bytecode, timeout=120
        )
        return time.perf_counter() - started_s

    for arguments in list(commands.values())[:2]:
        seconds(arguments)  # writes that bytecode
    return {
        name: round(statistics.median(seconds(arguments) for _ in range(repeats)), 3)
        for name, arguments in commands.items()
    }


@contextmanager
def watched_agent(folder: Path, figures: dict[str, float]) -> Iterator[None]:
    """Measures an agent, from its first sample, while the caller does other things."""
    cards, scontrol = folder / "cards", folder / "scontrol"
    create_cards(cards, [81920] * 8)
    agent = {"node": "n1", "source": "simulated", "simulated_gpus_dir": str(cards)}
    slurm = {"bin_dir": str(folder), "conf": str(folder / "slurm.conf")}
    config_file = configure(folder, {"agent": agent, "slurm": slurm})
    with ExitStack() as stack:

        def start(*command: str, **environment: str) -> "subprocess.Popen[str]":
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = subprocess.Popen(command, env=os.environ | environment, text=True, **pipes)
            stack.enter_context(process)
            stack.callback(process.terminate)
            return process

        listed = []
        for index in map(str, range(8)):
            places = {ENVIRONMENT_VARIABLE: str(cards), "CUDA_VISIBLE_DEVICES": index}
            trainer = start(sys.executable, "-c", TRAINER, SLURM_JOB_ID=index, **places)
            listed += [f"{pid} {index} batch 0 0\n" for pid in trainer.stdout.readline().split()]
        scontrol.write_text(f"#!/bin/sh\nprintf '{''.join(listed)}'\n")
        scontrol.chmod(0o755)
        tracker = stack.enter_context(service(config_file)).tracker
        process = psutil.Process(start(*GPUTRIM, "agent", "--config", str(config_file)).pid)
        sample = wait_for("a sample", lambda: tracker.devices().get("n1"), timeout_s=120)
        if (len(sample.devices), len(sample.jobs)) != (8, 8):
            sys.exit("the agent does not see all 8 GPUs and jobs")
        cpu_s, started_s = sum(process.cpu_times()[:4]), time.monotonic()
        yield
        time.sleep(max(30 - (time.monotonic() - started_s), 0))
        used_s = sum(process.cpu_times()[:4]) - cpu_s
        figures["agent_cpu_share"] = round(used_s / (time.monotonic() - started_s), 5)
        figures["agent_memory_mb"] = round(process.memory_info().rss / 1e6, 1)


def measure(folder: Path, runs: int, days: float, repeats: int) -> dict[str, object]:
    config_file, agent = configure(folder, {}), {}
    with tempfile.TemporaryDirectory() as node, watched_agent(Path(node), agent):
        store, now = Store.open(load_config(config_file)), time.time()
        if not store.find_runs(REPORTED_JOB):
            store.import_runs(generated_runs(runs, days, now))
            store.save(reported_job(now))
        store.close()
    from_store = time_commands(config_file, days, repeats)
    with service(config_file):
        from_service = time_commands(config_file, days, repeats)
    both = [*from_service.items(), *from_store.items()]
    return {
        "runs": runs,
        "days": days,
        # The slowest of each: either way of asking, and any grouping.
        "report_s": max(seconds for name, seconds in both if name == "report"),
        "usage_s": max(seconds for name, seconds in both if name != "report"),
        **agent,
        "through_the_service_s": from_service,
        "from_the_store_s": from_store,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000_000)
    parser.add_argument("--days", type=float, default=30, help="spread and ask over this long")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="keep the store in this folder, and reuse it")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        figures = measure(
            options.keep or Path(scratch), options.runs, options.days, options.repeats
        )
    if options.json:
        print(json.dumps(figures, indent=2))
    else:
        print("\n".join(f"{name}: {value}" for name, value in figures.items()))


if __name__ == "__main__":
    main()
