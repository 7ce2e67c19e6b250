"""A service and an agent at work on two simulated GPUs, for the commands and the metrics."""

import os
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from gputrim.common.config.root import load_config
from gputrim.common.config.writing import write_toml
from gputrim.common.measure.agent import Agent
from gputrim.common.measure.finder import LocalJob
from gputrim.common.records.jobs import Resources, Slot, State
from gputrim.common.service.features.listed import FEATURES
from gputrim.common.service.service import Service
from gputrim.sandbox.gpu import ENVIRONMENT_VARIABLE, create_cards
from gputrim.sandbox.gpu_source import SimulatedSource
from gputrim.sandbox.ports import free_port
from gputrim.sandbox.waiting import wait_for
from support.records import job, node, run
from support.service import ScriptedScheduler, running_service

TRAIN = """
import time
from gputrim import progress
from gputrim.sandbox.gpu import SimulatedGpu
gpu = SimulatedGpu.visible()[0]
gpu.allocate(6144)
while True:
    gpu.compute(0.1)
    progress.add(samples=32)
    time.sleep(0.05)
"""
ODD_TEXT = '=1+1 \x1b[2J[red]:smile:"\\\n'


@dataclass
class Cluster:
    service: Service
    config_file: Path
    odd_text: str = ODD_TEXT
    token: str = "a-token-for-the-metrics-test"


@dataclass
class OneJob:
    pid: int
    node: str = "n1"

    def jobs(self):
        return [LocalJob("1", frozenset({self.pid}))]

    def gpu_index(self, minor, position):
        return position


def scheduler_at(now):
    """Alice's job 1 uses one of its two GPUs. Job 2 has no agent, 3 waits, and 4 has ended."""
    started = {"state": State.RUNNING, "submitted_at": now, "started_at": now, "partition": "gpu"}
    odd = {"user": ODD_TEXT, "account": ODD_TEXT, "name": ODD_TEXT, "qos": ODD_TEXT}
    two = Resources(gpus=2, gpu_type="a100", cpus=4)
    ended = run("4", started_at=now - 200, runtime_s=60, granted=Resources(0.25), trimmed=True).job
    return ScriptedScheduler(
        nodes=(node("n1", partitions=("gpu",)), node("n2", partitions=("gpu",), free_gpus=1)),
        running=(
            job("1", requested=two, slots=(Slot("n1", 0), Slot("n1", 1)), **started),
            job("2", slots=(Slot("n2", 0),), **started | odd),
        ),
        pending=(job("3", gpus=2, submitted_at=now - 60, pending_reason="Resources"),),
        ended=(replace(ended, partition="gpu"),),
    )


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "token").write_text(Cluster.token)
    (folder / "token").chmod(0o600)
    service = {"port": free_port(), "interval_s": 0.25, "save_interval_s": 0.25}
    write_toml(
        folder / "gputrim.toml",
        {
            "state_dir": str(folder / "state"),
            "run_dir": str(folder / "run"),
            "service": service | {"metrics_token_file": str(folder / "token")},
            "agent": {"interval_s": 0.25},
        },
    )
    config = load_config(folder / "gputrim.toml")
    create_cards(folder / "cards")
    job_settings = {ENVIRONMENT_VARIABLE: str(folder / "cards"), "SLURM_JOB_ID": "1"}
    environment = os.environ | job_settings | {"CUDA_VISIBLE_DEVICES": "0"}
    stop = threading.Event()
    with (
        subprocess.Popen([sys.executable, "-c", TRAIN], env=environment) as trainer,
        running_service(config, scheduler := scheduler_at(time.time()), FEATURES) as running,
    ):
        agent = Agent(config, SimulatedSource(folder / "cards"), OneJob(trainer.pid))
        sampling = threading.Thread(target=agent.run, args=(stop,))
        sampling.start()

        def has_worked():
            seen = running.tracker.run(scheduler.state.running[0].key)
            usage = seen and seen.usage
            return usage and usage.work and usage.gpus[0].measured_s > 0.7 * age_s(seen.job)

        try:
            wait_for("measured work", has_worked)
            yield Cluster(running, folder / "gputrim.toml")
        finally:
            stop.set()
            sampling.join()
            trainer.kill()


def age_s(started):
    return time.time() - started.started_at
