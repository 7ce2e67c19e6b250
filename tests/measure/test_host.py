import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gputrim.common.measure.finder import LocalJob
from gputrim.common.measure.host import HostMeter

LOAD_AND_WORK = """
import mmap, os, sys, time
loaded = mmap.mmap(os.open(sys.argv[1], os.O_RDWR), 0)
print(flush=True)
sys.stdin.readline()
until_s = time.process_time() + 0.2
while time.process_time() < until_s:
    pass
open("/dev/zero", "rb").read(8 << 20)
print(flush=True)
sys.stdin.readline()
"""


def start(tmp_path, library, environment):
    path = tmp_path / library
    path.parent.mkdir(exist_ok=True)
    path.write_text("a stand-in for a shared library")
    command = [sys.executable, "-c", LOAD_AND_WORK, path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    process = subprocess.Popen(command, env=os.environ | environment, **pipes)
    process.stdout.readline()
    return process


def read(meter, process, now):
    (reading,) = meter.jobs([LocalJob("1", frozenset({process.pid}))], {process.pid}, 1, now)
    return reading


def test_cpu_and_io_are_counted_when_they_happen(tmp_path):
    meter = HostMeter()
    with start(tmp_path, "torch/lib.so", {}) as process:
        read(meter, process, 1)
        process.stdin.write(b"\n")
        process.stdout.readline()
        working, resting = read(meter, process, 2), read(meter, process, 3)
    assert working.cpu_cores >= 0.15
    assert working.io_mib_s >= 8
    assert (resting.cpu_cores, resting.io_mib_s) == pytest.approx((0, 0), abs=0.03)


def test_a_loader_that_ends_is_not_counted_a_second_time(tmp_path):
    (tmp_path / "lib.so").write_text("a stand-in for a shared library")
    loader = [sys.executable, "-c", LOAD_AND_WORK, tmp_path / "lib.so"]
    command = ["sh", "-c", '"$@"; echo; read -r _', "sh", *loader]
    meter = HostMeter()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as job:
        readings = []
        job.stdout.readline()
        pids = frozenset({job.pid, psutil.Process(job.pid).children()[0].pid})
        for now in (1, 2):
            job.stdin.write(b"\n")
            job.stdout.readline()
            readings += meter.jobs([LocalJob("1", pids)], set(), 1, now)
    assert readings[1].io_mib_s < 1
    assert readings[1].cpu_cores < 0.15


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.text("() \n1Sé", min_size=1, max_size=15))
@example(") S 1 (")
def test_a_process_of_any_name_is_read(name):
    comm = Path("/proc/self/comm")
    usual = comm.read_bytes().rstrip()
    try:
        comm.write_text(name, encoding="utf-8")
        reading = read(HostMeter(), psutil.Process(), 1)
    finally:
        comm.write_bytes(usual)
    resident_mib = psutil.Process().memory_info().rss / 2**20
    assert reading.host_memory_mib == pytest.approx(resident_mib, rel=0.2)


@pytest.mark.parametrize(
    ("library", "environment", "reserves"),
    [
        ("torch/lib.so", {}, False),
        ("jaxlib/lib.so", {}, True),
        ("jaxlib/lib.so", {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, False),
        ("tf/libtensorflow_framework.so", {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, True),
    ],
)
def test_a_framework_that_reserves_memory_is_recognised(tmp_path, library, environment, reserves):
    with start(tmp_path, library, environment) as process:
        assert read(HostMeter(), process, 1).reserves_pool is reserves
