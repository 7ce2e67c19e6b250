"""Real processes count work, and the meter reads it as the agent would."""

import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Counter, generate_latest

from gputrim import progress
from gputrim.common.measure import inference_server
from gputrim.common.measure.finder import LocalJob
from gputrim.common.measure.work import WorkMeter
from gputrim.sandbox.ports import free_port

# Runs each line that it is sent, and answers with the value of `answer`.
PUPPET = """
import os, sys
from gputrim import progress
answer = None
for line in sys.stdin:
    exec(line)
    print(answer, flush=True)
"""
SERVER = """
import http.server, threading, time
served, calls, delay_s, padding = 0, 0, 0, 0
class Metrics(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        global calls
        calls += 1
        time.sleep(delay_s)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f'''# TYPE vllm:request_success_total counter
vllm:request_success_total{{finished_reason="stop",model_name="a}} 9"}} {served}.0
vllm:request_success_total{{finished_reason="length"}} {served}.0
vllm:request_success_created{{finished_reason="stop"}} 1.8e+09
vllm:generation_tokens_total {served * 100:e}
{"#" * padding}
'''.encode())
server = http.server.ThreadingHTTPServer(("127.0.0.1", port), Metrics)
threading.Thread(target=server.serve_forever, daemon=True).start()
answer = server.server_port
"""


class Puppet:
    def __init__(self, *arguments, **environment):
        self.process = subprocess.Popen(
            [sys.executable, "-c", PUPPET, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=environment,
        )
        self.run("pass")

    def run(self, code):
        print(f"exec({code!r})", file=self.process.stdin, flush=True)
        return self.process.stdout.readline().strip()


@pytest.fixture
def start():
    started = []

    def start(*arguments, **environment):
        started.append(Puppet(*arguments, **environment))
        return started[-1]

    yield start
    for puppet in started:
        puppet.process.kill()
        puppet.process.communicate()


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(inference_server, "SCRAPE_DEADLINE_S", 60)


def job_of(*puppets, id="1"):
    return LocalJob(id, frozenset(puppet.process.pid for puppet in puppets))


def test_ranks_add_up_and_other_jobs_get_nothing(start):
    ranks = [start(SLURM_JOB_ID="1"), start(SLURM_JOB_ID="1")]
    job, other = job_of(*ranks), job_of(start(SLURM_JOB_ID="1"), id="2")
    meter = WorkMeter()
    assert meter.rates(job, 0) == meter.rates(other, 0) == {}
    for rank in ranks:
        rank.run("progress.add(samples=50, tokens=1000)")
    assert meter.rates(job, 10) == {"tokens": 200, "samples": 10}
    assert meter.rates(other, 10) == {}
    assert meter.rates(job, 20) == {"tokens": 0, "samples": 0}


def test_a_new_agent_does_not_count_old_work_again(start):
    trainer = start(RAY_RAYLET_PID="1")
    trainer.run("progress.add(samples=1e6)")
    meter = WorkMeter()
    meter.rates(job_of(trainer), 0)
    trainer.run("progress.add(samples=10)")
    assert meter.rates(job_of(trainer), 10) == {"samples": 1}
    meter.rates(job_of(), 20)  # its process was missing from one listing
    assert meter.rates(job_of(trainer), 30) == {"samples": 0}


def test_a_forked_loader_neither_repeats_nor_loses_counts(start):
    trainer = start(SLURM_JOB_ID="1")
    meter = WorkMeter()
    meter.rates(job_of(trainer), 0)
    child = trainer.run(
        "progress.add(samples=10)\n"
        "(done, tell), (wait, hold) = os.pipe(), os.pipe()\n"
        "if not (answer := os.fork()):\n"
        "    progress.add(samples=5); os.write(tell, b'x'); os.close(hold); os.read(wait, 1)\n"
        "    os._exit(0)\n"
        "os.read(done, 1)"
    )
    both = LocalJob("1", frozenset({trainer.process.pid, int(child)}))
    assert meter.rates(both, 1) == {"samples": 15}


def test_outside_a_cluster_it_does_nothing(start):
    laptop = start()
    before = laptop.run("answer = sorted(os.listdir('/proc/self/fd'))")
    laptop.run("progress.add(samples=1)")
    assert laptop.run("answer = sorted(os.listdir('/proc/self/fd'))") == before


def test_nonsense_is_ignored_and_named_once(start):
    trainer = start(SLURM_JOB_ID="1")
    meter = WorkMeter()
    meter.rates(job_of(trainer), 0)
    trainer.run("for _ in range(3): progress.add(images=1, samples=2, tokens=float('nan'))")
    trainer.run("progress.add(samples=-5, steps=None, epochs=float('inf'))")
    assert meter.rates(job_of(trainer), 1) == {"samples": 6}
    assert trainer.process.communicate()[1].count("ignores images=") == 1


def test_a_job_that_is_out_of_descriptors_goes_on(start):
    trainer = start(SLURM_JOB_ID="1")
    trainer.run("import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))")
    assert trainer.run("progress.add(samples=1); answer = 'alive'") == "alive"


@pytest.mark.parametrize("make", [os.mkfifo, lambda path: path.write_bytes(b"\x40" * 64)])
def test_only_a_memory_file_is_read(start, tmp_path, make):
    make(path := tmp_path / "other")
    trainer = start(SLURM_JOB_ID="1")
    trainer.run(f"os.dup2(os.open({str(path)!r}, os.O_RDWR), {progress.FIRST_DESCRIPTOR})")
    meter = WorkMeter()
    meter.rates(job_of(trainer), 0)
    trainer.run("progress.add(steps=3)")
    assert meter.rates(job_of(trainer), 1) == {"steps": 3}


@pytest.fixture
def port():
    return str(free_port())


def serve(puppet, port):
    assert puppet.run(f"port = {port}{SERVER}") == port
    return puppet


@pytest.mark.parametrize("how", ["vllm", "sglang", "module", "variable"])
def test_a_server_in_the_job_is_scraped(start, port, how):
    server = serve(
        {
            "vllm": lambda: start("/opt/bin/vllm", "serve", "model", "--port", port),
            "sglang": lambda: start("/opt/bin/sglang", "serve", "--port", port),
            "module": lambda: start("vllm.entrypoints.openai.api_server", f"--port={port}"),
            "variable": lambda: start(GPUTRIM_METRICS_PORT=port),
        }[how](),
        port,
    )
    meter = WorkMeter()
    server.run("served = 1000")
    assert meter.rates(job_of(server), 0) == {}
    server.run("served += 10")
    assert meter.rates(job_of(server), 10) == {"tokens": 100, "requests": 2}
    assert meter.rates(job_of(server), 20) == {"tokens": 0, "requests": 0}


def test_a_port_that_the_job_did_not_name_or_does_not_hold_is_never_called(start, port):
    unnamed = serve(start(), port)
    borrower = start(GPUTRIM_METRICS_PORT=port)
    meter = WorkMeter()
    for now in (0, 10, 60):
        assert meter.rates(job_of(unnamed), now) == meter.rates(job_of(borrower, id="2"), now) == {}
    assert unnamed.run("answer = calls") == "0"


@pytest.mark.parametrize("fault", ["delay_s = 600", "padding = 2_000_000"])
def test_a_slow_or_endless_answer_is_missing_not_zero(start, port, monkeypatch, fault):
    server = serve(start(GPUTRIM_METRICS_PORT=port), port)
    meter = WorkMeter()
    meter.rates(job_of(server), 0)
    server.run(f"served = 50; {fault}")
    with monkeypatch.context() as hurried:
        hurried.setattr(inference_server, "SCRAPE_DEADLINE_S", 0.2)
        assert meter.rates(job_of(server), 10) == {}
    server.run("delay_s = padding = 0")
    assert meter.rates(job_of(server), 20) == {"tokens": 500, "requests": 10}


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.sampled_from(["vllm:", "sglang:", "sglang_"]),
    st.dictionaries(st.text('{}"\\ \n,=9é'), st.integers(0, 2**40), min_size=1, max_size=4),
)
def test_counters_add_up_whatever_their_labels_hold(prefix, tokens_by_model):
    registry = CollectorRegistry()
    for name in ("generation_tokens", "prompt_tokens"):
        counter = Counter(f"{prefix}{name}", "", ["model_name"], registry=registry)
        for model, tokens in tokens_by_model.items():
            counter.labels(model).inc(tokens)
    counts = inference_server.counters_in(generate_latest(registry))
    assert counts == {"tokens": sum(tokens_by_model.values())}
