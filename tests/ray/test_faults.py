"""Ray goes on as stock Ray when gputrim does not, and gputrim recovers when Ray does."""

import os
import signal

import ray

from gputrim.common.records.jobs import State
from gputrim.sandbox.ray_cluster import RayCluster
from gputrim.sandbox.ray_site import RaySite
from gputrim.sandbox.waiting import wait_for
from gputrim.sandbox.workload import train
from support.ray_driver import drive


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
    site.processes["service"].send_signal(signal.SIGSTOP)
    try:
        held, told = drive(cluster, stated_work, GPUTRIM="4G", GPUTRIM_CONFIG=str(impatient))
    finally:
        site.processes["service"].send_signal(signal.SIGCONT)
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


def test_service_and_agent_outlive_the_head_and_a_dead_agent_measures_nothing():
    def user(name):
        ray.init()

        def work():
            train(5000, 0.5, 2)

        work.__name__ = name
        ray.get(ray.remote(num_gpus=1)(work).remote())

    def run_of(name):
        runs = (*site.store.closed_runs(), *site.store.open_runs())
        return next((run for run in runs if run.job.name == name and run.job.ended_at), None)

    with RayCluster() as cluster, RaySite(cluster) as site:
        cluster.stop()
        wait_for("the service to notice", lambda: "did not answer" in site.log("service"))
        cluster.start()
        wait_for("the service to recover", lambda: "works again" in site.log("service"))
        drive(cluster, user, "measured")
        wait_for("its readings", lambda: list(site.store.closed_runs()))
        assert run_of("measured").usage.peak_gpu_memory_mib == 5000

        site.kill("head")
        drive(cluster, user, "unmeasured")
        run = wait_for("its end", lambda: run_of("unmeasured"))
        assert run.job.state is State.COMPLETED
        assert run.usage is None or run.usage.peak_gpu_memory_mib is None
