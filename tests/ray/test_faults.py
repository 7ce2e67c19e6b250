"""Ray goes on as stock Ray when gputrim does not, and gputrim recovers when Ray does."""

import json
import os
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import ray

from gputrim.common.records.decisions import Action
from gputrim.common.records.jobs import State
from gputrim.common.service.client import ServiceClient
from gputrim.sandbox.gpu_source import blocked
from gputrim.sandbox.ray_cluster import RayCluster
from gputrim.sandbox.ray_site import RaySite
from gputrim.sandbox.waiting import wait_for
from gputrim.sandbox.workload import train
from support.clock import MovableClock
from support.disk import filled, small_disk
from support.ray_driver import drive, program

SETTINGS = {
    "rightsize": {"only_when_contended": False, "control_every": 0},
    "fair_share": {"accounts": {"capped": {"max_gpus": 1.5}}},
}


@pytest.fixture(scope="module")
def cluster():
    with RayCluster() as started:
        yield started


@pytest.fixture(scope="module")
def disk():
    with small_disk() as folder:
        yield folder


@pytest.fixture(scope="module")
def clock(cluster):
    return MovableClock(cluster.folder / "clock")


@pytest.fixture(scope="module")
def site(cluster, disk, clock):
    with RaySite(cluster, SETTINGS, disk=disk, environment=clock.environment) as started:
        yield started


@contextmanager
def hung(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def three_tasks(folder, seconds):
    """Two run until they are told to go on, and the quota gates the third behind them."""
    from gputrim.sandbox.gpu import SimulatedGpu

    ray.init()

    def work(role):
        with Path(folder, role).open("a") as starts:
            starts.write("started\n")
        SimulatedGpu.visible()[0].allocate(500)
        wait_for("the word", Path(folder, "go").exists)
        train(1500, 0.1, seconds if role == "trimmed" else 0)
        return ray.get_runtime_context().get_assigned_resources()["GPU"]

    work.__name__ = Path(folder).name
    task = ray.remote(num_gpus=1)(work)
    stated = task.options(runtime_env={"env_vars": {"GPUTRIM": "4G"}})
    held = ray.get([stated.remote("trimmed"), task.remote("whole"), task.remote("gated")])
    assert held[0] < 1 == held[1] == held[2]
    Path(folder, "done").touch()
    if input():
        ray.get(stated.remote("later"))


class MidRun:
    """On leaving it, every task has run once and is recorded once, and so is the trim."""

    def __init__(self, site, name, seconds=0):
        self.site, self.name, self.folder = site, name, site.cluster.folder / name
        self.folder.mkdir()
        self._command = program(three_tasks, str(self.folder), seconds)
        self._logged = {name: len(site.log(name)) for name in site.processes}
        self.roles = ["trimmed", "whole", "gated"]

    def __enter__(self):
        self._driver = self.site.cluster.spawn(
            *self._command, environment={"GPUTRIM_ACCOUNT": "capped"}, stdin=subprocess.PIPE
        )
        self._until("two runs", lambda: len(self._own(self.site.store.open_runs())) == 2)
        self._until("their start", lambda: self.starts()[:2] == [1, 1])
        return self

    def __exit__(self, failure, *_):
        with self._driver:
            try:
                if not failure:
                    self._driver.communicate("\n".join(self.roles[3:]) + "\n", timeout=120)
                    assert self._driver.returncode == 0
                    self._check()
            finally:
                self._driver.kill()
                print(*map(self.site.log, self._logged), sep="\n")

    def starts(self):
        paths = (self.folder / role for role in self.roles)
        return [len(path.read_text().split()) if path.exists() else 0 for path in paths]

    def notice(self, daemon, text):
        wait_for(text, lambda: text in self.site.log(daemon)[self._logged[daemon] :])

    def finish(self):
        (self.folder / "go").touch()
        self._until("the tasks", (self.folder / "done").exists)

    def runs(self):
        """Those that have ended, oldest first."""
        store = self.site.store
        runs = {run.job.key: run for run in self._own([*store.open_runs(), *store.closed_runs()])}
        ended = (run for run in runs.values() if run.job.ended_at)
        return sorted(ended, key=lambda run: run.job.started_at)

    def _check(self):
        wait_for("the runs", lambda: len(self.runs()) >= len(self.roles))
        next_look(self.site)
        jobs = [run.job for run in self.runs()]
        assert [job.state for job in jobs] == [State.COMPLETED] * len(self.roles)
        assert self.starts() == [1] * len(self.roles)
        trimmed = next(job for job in jobs if job.trimmed)
        entries = self.site.store.journal.find([trimmed.label], [trimmed.ticket])
        assert [entry.decision.action for entry in entries] == [Action.TRIM]

    def _own(self, runs):
        return [run for run in runs if run.job.name == self.name]

    def _until(self, what, condition):
        wait_for(what, lambda: self._driver.poll() is not None or condition())
        assert self._driver.poll() is None


def next_look(site, ahead_s=0):
    client, since = ServiceClient(site.config), time.time() + ahead_s - 1
    wait_for("a look", lambda: 0 < (client.get("/health")["looked_at"] or 0) - since < 600)


def peak_mib(run):
    return run.usage and run.usage.peak_gpu_memory_mib


def doctor(cluster):
    with cluster.spawn("gputrim", "doctor", "--json", stdout=subprocess.PIPE) as process:
        findings = json.load(process.stdout)["findings"]
    return process.returncode, {each["check"]: each["verdict"] for each in findings}


def test_doctor_sees_the_service_the_agent_and_ray(cluster, site):
    assert doctor(cluster) == (0, {"service": "ok", "agents": "ok", "version": "ok"})


def test_a_hung_head_a_blocked_driver_and_a_hung_agent_hold_up_nothing(cluster, site):
    with MidRun(site, "hung") as run, blocked(cluster.cards_dir(cluster.nodes[0])):
        with hung(cluster.head_process()):
            run.notice("service", "did not answer")
            run.notice("head", "cannot read the GPUs")
        with hung(site.processes["head"]):
            run.finish()
    assert peak_mib(run.runs()[-1]) is None


def test_a_second_service_on_the_same_store_does_not_start(cluster, site):
    with cluster.spawn("gputrim", "serve", stderr=subprocess.PIPE) as second:
        assert "another gputrim service" in second.communicate(timeout=120)[1]
    assert second.returncode
    next_look(site)


def test_a_moved_clock_neither_opens_a_gate_nor_keeps_it_shut(site, clock):
    with MidRun(site, "moved") as run:
        try:
            for ahead_s in (7200, 0, 7200):
                clock.set_ahead(ahead_s)
                next_look(site, ahead_s)
            assert run.starts() == [1, 1, 0]
            run.finish()
            wait_for("the runs", lambda: len(run.runs()) >= 3)
        finally:
            clock.set_ahead(0)
    assert all(each.job.ended_at < time.time() for each in run.runs())


def test_samples_and_the_next_task_are_recorded_after_a_full_disk_and_an_outage(
    cluster, site, disk
):
    with MidRun(site, "full", seconds=2) as run:
        next_look(site)
        with filled(disk):
            run.notice("service", "full")
            site.kill("service")
            run.notice("head", "cannot use the spool")
            assert doctor(cluster) == (1, {"service": "fail", "version": "ok"})
            run.finish()
        site.start_service()
        run.roles.append("later")
    wait_for("the samples", lambda: 2000 in [peak_mib(each) for each in run.runs()[:2]])
    assert all(each.job.workload for each in run.runs())


def stated_work():
    ray.init()

    def held(*_):
        return ray.get_runtime_context().get_assigned_resources()["GPU"]

    task = ray.remote(num_gpus=1)(held)
    actor = ray.remote(num_gpus=1)(type("Model", (), {"held": held})).remote()
    return ray.get([task.remote(), task.remote(), actor.held.remote()])


def test_requests_pass_unchanged_while_the_service_hangs(cluster, site):
    impatient = cluster.folder / "impatient.toml"
    impatient.write_text(
        cluster.config_file.read_text().replace('timeout_s" = 20', 'timeout_s" = 1')
    )
    with hung(site.processes["service"]):
        held, told = drive(cluster, stated_work, GPUTRIM="4G", GPUTRIM_CONFIG=str(impatient))
    assert held == [1, 1, 1]
    assert sum("pass unchanged" in line for line in told) == 1


def test_a_rerun_needs_no_service_and_later_requests_pass_unchanged(cluster, site):
    def user(service_pid):
        ray.init()

        @ray.remote(num_gpus=1)
        def fit(first):
            held = ray.get_runtime_context().get_assigned_resources()["GPU"]
            if first and held < 1:
                os.kill(service_pid, 9)
                train(90_000, 0.1, 0)
            return held

        return ray.get(fit.remote(True)), ray.get([fit.remote(False) for _ in range(2)])

    service = site.processes["service"]
    try:
        assert drive(cluster, user, service.pid, GPUTRIM="4G")[0] == [1, [1, 1]]
        assert service.poll() == -signal.SIGKILL
    finally:
        site.kill("service")
        site.start_service()


def test_a_choice_that_cannot_be_read_changes_nothing_and_is_named(cluster, site):
    held, [line] = drive(cluster, stated_work, GPUTRIM="12")
    assert held == [1, 1, 1]
    assert "GPUTRIM='12' is not on, off or a size such as 12G" in line


def test_service_and_agent_outlive_the_head_and_a_dead_agent_measures_nothing(cluster, site):
    def user(name):
        ray.init()

        def work():
            train(5000, 0.5, 2)

        work.__name__ = name
        ray.get(ray.remote(num_gpus=1)(work).remote())

    def run_of(name):
        runs = (*site.store.closed_runs(), *site.store.open_runs())
        return next((run for run in runs if run.job.name == name and run.job.ended_at), None)

    earlier = len(site.log("service"))
    cluster.stop()
    wait_for("the service to notice", lambda: "did not answer" in site.log("service")[earlier:])
    cluster.start()
    next_look(site)
    drive(cluster, user, "measured")
    wait_for("its readings", lambda: "measured" in {r.job.name for r in site.store.closed_runs()})
    assert peak_mib(run_of("measured")) == 5000

    site.kill("head")
    drive(cluster, user, "unmeasured")
    run = wait_for("its end", lambda: run_of("unmeasured"))
    assert run.job.state is State.COMPLETED
    assert peak_mib(run) is None
