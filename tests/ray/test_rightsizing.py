"""Users' programs under the hook, on two 80 GiB cards and one of 16 GiB."""

import os
import time
from pathlib import Path

import pytest
import ray

from gputrim.common.records.jobs import State
from gputrim.sandbox.waiting import wait_for
from gputrim.sandbox.workload import train
from support.ray_driver import drive


def closed_runs(site, name, count):
    def found():
        runs = [run for run in site.store.closed_runs() if run.job.name == name]
        return len(runs) >= count and runs

    return wait_for(f"{count} runs of {name}", found)


def test_an_unchanged_task_is_trimmed_once_its_need_is_known(cluster, site):
    def user():
        ray.init()

        @ray.remote(num_gpus=1)
        def fit(seed, batch_size=8):
            train(6000, 0.1, 2 if batch_size == 8 else 0)
            return ray.get_runtime_context().get_assigned_resources()["GPU"]

        rounds = []
        while not rounds or min(rounds[-1]) == 1:
            assert len(rounds) < 20
            rounds.append(ray.get([fit.remote(3 * len(rounds) + seed) for seed in range(3)]))
        opted_out = fit.options(runtime_env={"env_vars": {"GPUTRIM": "off"}}).remote(0)
        left = [fit.remote(0, batch_size=64), fit.options(max_retries=0).remote(0), opted_out]
        return rounds[0], ray.get(left)

    (unknown, left), told = drive(cluster, user, GPUTRIM_USER="alice", GPUTRIM_ACCOUNT="physics")
    assert unknown == left == [1, 1, 1]
    [notice] = [line for line in told if "given" in line]
    assert "fit asked for 1 GPU, given" in notice
    assert "used 5.9 GiB" in notice
    assert "GPUTRIM=off" in notice
    job = wait_for("a trim", lambda: [r.job for r in site.store.closed_runs() if r.job.trimmed])[0]
    assert (job.user, job.account, job.requested.gpus) == ("alice", "physics", 1)
    assert job.held.gpu_memory_mib > 6000
    assert "earlier runs used 5.9 GiB" in cluster.run("gputrim", "why", job.label).stdout


def test_stated_memory_becomes_a_fraction_of_each_model_and_sharers_are_told_apart(cluster, site):
    def user():
        import contextlib

        from gputrim.common.config.root import load_config
        from gputrim.common.service.client import RefusedError, ServiceClient
        from gputrim.ray_integration.api import gpu

        ray.init()

        @ray.remote(**gpu(memory="7G"))
        class Model:
            def load(self, memory_mib):
                from gputrim.sandbox.gpu import SimulatedGpu

                SimulatedGpu.visible()[0].allocate(memory_mib)
                context = ray.get_runtime_context()
                card = Path(os.environ["GPUTRIM_SIMULATED_GPUS"]).name, ray.get_gpu_ids()
                return context.get_assigned_resources()["GPU"], *card

        models = [Model.options(accelerator_type=kind).remote() for kind in ("T4", "T4", "A100")]
        models.append(Model.options(**gpu(memory="30G")).remote())
        held = ray.get([model.load.remote(1000 * n) for n, model in enumerate(models, 1)])
        client = ServiceClient(load_config())

        def measured():
            with contextlib.suppress(RefusedError):  # until the service has seen them
                reports = [client.get("/v1/report", job=m._actor_id.hex()) for m in models]
                return all(
                    any(g["usage"].get("peak_memory_mib") for g in r["gpus"]) for r in reports
                )

        wait_for("the readings", measured)
        return held

    held, told = drive(cluster, user)
    assert [each[:2] for each in held] == [
        [0.475, "small"],
        [0.475, "small"],
        [0.1, "head"],
        [0.4, "head"],
    ]
    assert "reruns" not in told[0]
    peaks = {run.usage.peak_gpu_memory_mib for run in closed_runs(site, "Model", 4)}
    assert peaks == {1000, 2000, 3000, 4000}


def test_a_task_that_runs_out_of_memory_on_its_share_reruns_as_asked(cluster, site):
    def user():
        ray.init()

        @ray.remote(num_gpus=1, accelerator_type="A100", num_returns=2)
        def grow(base, *, scale):
            held = ray.get_runtime_context().get_assigned_resources()["GPU"]
            train(90_000 if held < 1 else 70_000, 0.1, 0)
            return held, base * scale

        return ray.get(grow.remote(ray.put(6), scale=ray.put(7)))

    result, _ = drive(cluster, user, GPUTRIM="8G")
    assert result == [1, 42]
    first, second = (run.job for run in closed_runs(site, "grow", 2))
    assert (first.state, first.trimmed, first.held.gpus) == (State.OUT_OF_GPU_MEMORY, True, 0.125)
    assert (second.state, second.is_rerun, second.held.gpus) == (State.COMPLETED, True, 1)
    wait_for("the record", lambda: "ran out" in cluster.run("gputrim", "why", first.label).stdout)


def test_the_guard_stops_the_task_that_overran_and_spares_its_neighbour(cluster, site):
    def user():
        from gputrim.sandbox.gpu import SimulatedGpu

        ray.init()

        @ray.remote(num_gpus=1, accelerator_type="T4")
        def share(memory_mib):
            held = ray.get_runtime_context().get_assigned_resources()["GPU"]
            SimulatedGpu.visible()[0].allocate(memory_mib)
            Path(f"greedy-{memory_mib}").write_text(str(os.getpid()))
            if memory_mib < 4096:
                greedy = wait_for("it", lambda: next(Path().glob("greedy-13000"), None))
                pid = wait_for("its pid", greedy.read_text)
                wait_for("the guard", lambda: not Path("/proc", pid).exists())
            elif held < 1:
                time.sleep(200)
            return held

        return ray.get([share.remote(3000), share.remote(13000)])

    assert drive(cluster, user, GPUTRIM="4G")[0] == [0.275, 1]


def test_a_trimmed_task_behaves_as_a_task_does(cluster, site):
    def user():
        import numpy as np

        ray.init()

        class OwnError(Exception):
            pass

        class OddError(Exception):
            def __init__(self, _cannot, _be_unpickled):
                super().__init__("odd input")

        def held():
            return ray.get_runtime_context().get_assigned_resources()["GPU"]

        @ray.remote(num_gpus=1, accelerator_type="A100")
        def work(what, value=None):
            if what == "echo":
                return held(), value
            with Path(what).open("a") as starts:
                starts.write(f"{os.getpid()}\n")
            if what == "raise":
                raise OwnError("bad input")
            if what == "odd":
                raise OddError(1, 2)
            if what == "crash" and held() < 1:
                os._exit(1)
            while what.startswith("wait"):
                time.sleep(0.1)
            return held()

        @ray.remote(num_gpus=1)
        def stream():
            yield held()

        @ray.remote
        def parent():
            return ray.get(work.remote("echo"))[0]

        array = np.arange(500_000)
        echo = work.remote("echo", {"array": array, "inner": ray.put("inside")})
        raising, waits = work.remote("raise"), [work.remote("wait-1"), work.remote("wait-2")]
        downstream, nested = work.remote("echo", raising), parent.remote()

        share, value = ray.get(echo)
        assert share == ray.get(nested) == 0.125
        assert (value["array"] == array).all()
        assert ray.get(value["inner"]) == "inside"
        assert ray.get(ray.remote(lambda pair: pair[0]).remote(echo)) == 0.125

        for failing in (raising, downstream):
            with pytest.raises(OwnError, match="bad input") as caught:
                ray.get(failing)
            assert "in work" in str(caught.value)
            assert "upervisor" not in str(caught.value)
        with pytest.raises(ray.exceptions.UnserializableException, match="odd input"):
            ray.get(work.remote("odd"))
        assert [len(Path(name).read_text().split()) for name in ("raise", "odd")] == [1, 1]
        with pytest.raises(TypeError, match="what"):
            work.remote()

        for wait, name, force in zip(waits, ("wait-1", "wait-2"), (False, True), strict=True):
            wait_for("its start", lambda name=name: Path(name).exists() and Path(name).read_text())
            ray.cancel(wait, force=force)
            with pytest.raises(ray.exceptions.TaskCancelledError):
                ray.get(wait)
        assert ray.get(work.remote("crash")) == 1
        assert ray.get(next(stream.remote())) == 1
        wait_for("every card", lambda: ray.available_resources().get("GPU") == 3)
        return [len(Path(name).read_text().split()) for name in ("wait-1", "wait-2")]

    starts, told = drive(cluster, user, GPUTRIM="8G")
    assert starts == [1, 1]
    assert any("already yielded" in line for line in told)


def test_no_task_is_lost_where_workers_cannot_import_gputrim(cluster, site, tmp_path):
    def user(folder):
        lacking = {"env_vars": {"PYTHONPATH": folder}}
        held = []
        for of_job, of_task in ((None, lacking), (lacking, None)):
            ray.init(runtime_env=of_job)

            @ray.remote(num_gpus=1, runtime_env=of_task)
            def work():
                with pytest.raises(ImportError):
                    import gputrim  # noqa: F401
                return ray.get_runtime_context().get_assigned_resources()["GPU"]

            held.append(ray.get(work.remote()))
            ray.shutdown()
        return held

    (tmp_path / "gputrim.py").write_text("raise ImportError('it is not installed')")
    (trimmed, whole), told = drive(cluster, user, str(tmp_path), GPUTRIM="4G")
    assert trimmed < whole == 1
    assert any("cannot start" in line for line in told)


def test_a_tune_trial_shrinks_with_its_group_and_gets_it_back_after_a_failure(cluster, site):
    def user():
        from ray import tune

        ray.init()

        def trial(config):
            group = ray.util.get_current_placement_group().bundle_specs[0]["GPU"]
            if config["grows"] and group < 1:
                train(90_000, 0.1, 0)
            held = ray.get_runtime_context().get_assigned_resources()["GPU"]
            tune.report({"group": group, "held": held})

        results = tune.Tuner(
            tune.with_resources(trial, {"gpu": 1, "cpu": 1}),
            param_space={"grows": tune.grid_search([False, True])},
            run_config=tune.RunConfig(verbose=0),
        ).fit()
        assert not results.errors
        return [[result.metrics["group"], result.metrics["held"]] for result in results]

    assert drive(cluster, user, GPUTRIM="4G")[0] == [[0.275, 0.275], [1, 1]]
    jobs = [run.job for run in closed_runs(site, "trial", 3)]
    assert sorted((job.trimmed, job.state) for job in jobs) == [
        (False, State.COMPLETED),
        (True, State.COMPLETED),
        (True, State.FAILED),
    ]


def test_a_job_is_trimmed_only_if_its_owner_asks(cluster, site):
    def user(dashboard):
        from ray.job_submission import JobSubmissionClient

        client = JobSubmissionClient(dashboard)
        sizes = "--memory-mib 900 --busy 0 --seconds 3"
        for name, metadata in (("asks", {"gputrim": "4G"}), ("plain", {"gputrim_user": "bob"})):
            client.submit_job(
                entrypoint="python -m gputrim.sandbox.workload " + sizes,
                submission_id=name,
                entrypoint_num_gpus=1,
                metadata=metadata,
            )

    drive(cluster, user, cluster.dashboard_url)
    runs = {run.job.label: run for run in closed_runs(site, "job", 2)}
    assert runs["asks"].job.trimmed
    assert runs["asks"].job.held.gpus < 0.3
    plain = runs["plain"]
    assert (plain.job.user, plain.job.held.gpus, plain.job.state) == ("bob", 1, State.COMPLETED)
    assert plain.job.held.gpu_type in ("A100", "T4")  # it is priced by where it ran
    assert plain.usage.peak_gpu_memory_mib == 900
