"""A real agent and service, watching real processes on simulated cards."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import replace

import pytest

from gputrim.common.measure import agent as agent_module
from gputrim.common.measure.agent import Agent
from gputrim.common.measure.finder import LocalJob
from gputrim.common.measure.host import HostMeter
from gputrim.common.measure.source import Card, Readings
from gputrim.common.measure.spool import Spool
from gputrim.common.records.jobs import Slot, State
from gputrim.common.records.runs import Origin
from gputrim.common.records.samples import DeviceReading, HostReading, ProcessReading
from gputrim.common.service.client import ServiceClient, ServiceUnavailableError
from gputrim.sandbox.gpu import ENVIRONMENT_VARIABLE, create_cards
from gputrim.sandbox.gpu_source import SimulatedSource
from gputrim.sandbox.waiting import wait_for
from support.records import job
from support.service import ScriptedScheduler, config_in, running_service

HOLD = """
import sys
from gputrim.sandbox.gpu import SimulatedGpu
gpu = SimulatedGpu.visible()[0]
gpu.allocate(int(sys.argv[1]))
print(flush=True)
gpu.compute(float(sys.argv[2]))
sys.stdin.read()
"""


class Node:
    node = "n1"

    def __init__(self, folder):
        self.cards = folder / "cards"
        create_cards(self.cards)
        self.config = config_in(folder, agent={"interval_s": 0.05})
        self.source = SimulatedSource(self.cards)
        self.local = []
        self.processes = []

    def start(self, job_id, memory_mib, work_s=0, share_mib=None):
        process = subprocess.Popen(
            [sys.executable, "-c", HOLD, str(memory_mib), str(work_s)],
            env=os.environ | {ENVIRONMENT_VARIABLE: str(self.cards), "CUDA_VISIBLE_DEVICES": "0"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.processes.append(process)
        self.local.append(LocalJob(job_id, frozenset({process.pid}), share_mib))
        process.stdout.readline()
        return process

    def jobs(self):
        return list(self.local)

    def evict(self, job, gpu_pids):
        for pid in gpu_pids:
            os.kill(pid, signal.SIGKILL)

    def gpu_index(self, minor, position):
        return position

    @contextmanager
    def agent(self):
        stop = threading.Event()
        thread = threading.Thread(target=Agent(self.config, self.source, self).run, args=(stop,))
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()


@pytest.fixture
def node(tmp_path):
    made = Node(tmp_path)
    yield made
    for process in made.processes:
        process.kill()
        process.communicate()


def running(job_id):
    return job(job_id, state=State.RUNNING, started_at=time.time(), slots=(Slot("n1", 0),))


def measured_s(service, attempt):
    run = service.tracker.run(attempt.key)
    return run.usage.gpus[0].measured_s if run and run.usage else 0


def test_a_run_is_measured_stored_and_labelled_simulated(node):
    node.start("7", 6144, work_s=600)
    attempt = running("7")
    scheduler = ScriptedScheduler(running=(attempt,))
    with running_service(node.config, scheduler) as service, node.agent():
        wait_for("samples", lambda: measured_s(service, attempt) > 0.5)
        scheduler.show(ended=(replace(attempt, state=State.COMPLETED, ended_at=time.time()),))
        timeline = wait_for("the run to close", lambda: service.store.timeline(attempt.key))
        (run,) = service.store.find_runs("7")
    assert run.usage.origin is Origin.SIMULATED
    assert run.usage.peak_gpu_memory_mib == 6144
    assert run.usage.gpus[0].peak_busy == 1
    assert run.usage.peak_host_memory_mib > 0
    assert 6144 in timeline.gpus[0]["memory_mib"]


def test_samples_from_before_the_service_and_from_an_earlier_agent_arrive(node):
    node.start("7", 1000)
    attempt = running("7")
    agent = Agent(node.config, node.source, node)
    agent.courier.deliver(*(agent.sample() for _ in range(120)))
    with running_service(node.config, ScriptedScheduler(running=(attempt,))) as service:
        successor = Agent(node.config, node.source, node)
        successor.courier.deliver()
        assert service.tracker.inbox.samples_received == 120
        wait_for("the samples to be folded", lambda: measured_s(service, attempt))


def test_a_hung_service_pauses_no_sample(node, monkeypatch):
    reads, answer, read = [], threading.Event(), node.source.read

    def hang(*_):
        if reads:
            answer.wait()
        raise ServiceUnavailableError("no answer")

    monkeypatch.setattr(node.source, "read", lambda: reads.append(1) or read())
    monkeypatch.setattr(ServiceClient, "send", hang)
    with node.agent():
        try:
            wait_for("more samples", lambda: len(reads) > 5)
        finally:
            answer.set()
    assert len(Spool(node.config.state_dir / "spool-n1.db", 1).after(0, 1000)) == len(reads)


def test_the_job_that_overran_its_share_gives_way_on_a_full_card(node):
    modest = node.start("1", 9000, share_mib=10240)
    greedy = node.start("2", 71000, share_mib=10240)
    sample = Agent(node.config, node.source, node).sample()
    assert sample.evicted == ("2",)
    assert greedy.wait(30) == -signal.SIGKILL
    assert modest.poll() is None


@pytest.mark.parametrize(
    "jobs",
    [
        pytest.param([(9000, 10240), (40000, 10240)], id="the card has room"),
        pytest.param([(39000, 40960), (40000, 40960)], id="each is within its share"),
        pytest.param([(9000, 10240), (71000, None)], id="it would not be rerun"),
    ],
)
def test_the_guard_leaves_alone(node, jobs):
    for number, (memory_mib, share_mib) in enumerate(jobs):
        node.start(str(number), memory_mib, share_mib=share_mib)
    assert Agent(node.config, node.source, node).sample().evicted == ()


def test_a_blocked_driver_costs_the_gpu_readings_and_nothing_else(node, monkeypatch):
    node.start("7", 1000)
    monkeypatch.setattr(agent_module, "_READ_TIMEOUT_S", 0.2)
    unblock, read = threading.Event(), node.source.read
    monkeypatch.setattr(node.source, "read", lambda: unblock.wait() and read())
    agent = Agent(node.config, node.source, node)
    for sample in (agent.sample(), agent.sample()):
        assert (sample.devices, sample.faults) == ((), 1)
        assert [host.job_id for host in sample.jobs] == ["7"]
    unblock.set()
    assert wait_for("readings", lambda: agent.sample().devices)[0].memory_mib == 1000


def test_a_blocked_proc_file_leaves_the_host_unknown_and_starts_no_thread(node, monkeypatch):
    node.local.append(LocalJob("7", frozenset({os.getpid()})))
    monkeypatch.setattr(agent_module, "_READ_TIMEOUT_S", 0.2)
    unblock, agent = threading.Event(), Agent(node.config, node.source, node)
    monkeypatch.setattr(HostMeter, "jobs", lambda *_: unblock.wait())
    threads = set(threading.enumerate())
    assert wait_for("GPU readings", lambda: agent.sample().devices)
    assert agent.sample().jobs == (HostReading(job_id="7"),)
    assert set(threading.enumerate()) <= threads
    unblock.set()


def test_cards_are_not_called_quiet_while_the_jobs_cannot_be_listed(node, monkeypatch):
    monkeypatch.setattr(node, "jobs", lambda: 1 / 0)
    sample = Agent(node.config, node.source, node).sample()
    assert (sample.devices, sample.faults) == ((), 1)


def sample_of(node, monkeypatch, processes, **card):
    reading = DeviceReading(uuid="GPU-a", gpu_index=0, processes=processes)
    monkeypatch.setattr(node.source, "read", lambda: Readings((Card(reading, **card),)))
    return Agent(node.config, node.source, node).sample()


def test_a_jobs_renderer_counts_and_the_nodes_display_server_does_not(node, monkeypatch):
    node.local.append(LocalJob("7", frozenset({11})))
    processes = tuple(ProcessReading(pid=pid) for pid in (11, 12, 13))
    (device,) = sample_of(node, monkeypatch, processes, drawing_pids=frozenset({11, 12})).devices
    assert [(p.pid, p.job_id) for p in device.processes] == [(11, "7"), (13, None)]


def test_a_pool_is_recognised_where_the_source_names_no_process(node, monkeypatch):
    command = [sys.executable, "-c", "print(flush=True); input()", "vllm"]
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    node.processes.append(server)
    server.stdout.readline()
    node.local.append(LocalJob("7", frozenset({server.pid})))
    assert sample_of(node, monkeypatch, None).jobs[0].reserves_pool


def test_samples_are_kept_when_another_program_answers(node, monkeypatch):
    monkeypatch.setattr(ServiceClient, "send", lambda *_: b"<html>")
    agent = Agent(node.config, node.source, node)
    agent.courier.deliver(agent.sample())
    assert (node.config.state_dir / "spool-n1.db").exists()


def test_an_agent_with_a_wrong_clock_takes_the_services(node, monkeypatch):
    with running_service(node.config, ScriptedScheduler()):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: 1000.0)
            agent = Agent(node.config, node.source, node)
        agent.courier.deliver()
        assert agent.sample().at == pytest.approx(time.time(), abs=30)
