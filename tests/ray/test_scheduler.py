"""RayScheduler against live Ray. It runs in the driver, which holds the cluster's token."""

import os

import pytest
import ray

from gputrim.sandbox.waiting import wait_for
from support.ray_driver import drive

SETTINGS = {"idle": {"mode": "observe"}, "fair_share": {"mode": "observe"}}


def test_what_a_finished_job_left_behind_is_told_apart_and_released(cluster, site):
    def leave_behind():
        ray.init(namespace="left")

        @ray.remote(num_gpus=0.5, accelerator_type="A100")
        class Left:
            pass

        actors = [Left.options(lifetime="detached", name=name).remote() for name in (None, "kept")]
        group = ray.util.placement_group([{"GPU": 1}], name="spare", lifetime="detached")
        ray.get([group.ready(), *(actor.__ray_ready__.remote() for actor in actors)])

    def operator():
        from dataclasses import replace

        from support.ray_scheduler import look, release, restarted

        ray.init()
        own = ray.remote(num_gpus=0.25)(type("Own", (), {})).remote()
        waiting = ray.remote(num_gpus=2)(lambda: None).remote()

        def all_seen():
            seen = look()
            placed = [
                job for job in seen.running if job.slots and job.abandoned == (job.name != "Own")
            ]
            return len(placed) == 4 and seen.pending and seen

        seen = wait_for("the leftovers", all_seen)
        facts = sorted([job.name, job.kind, job.user, job.holds_state] for job in seen.running)
        assert [(job.requested.gpus, job.blocked) for job in seen.pending] == [(2, False)]
        assert {node.name: node.gpus for node in seen.nodes} == {"head": 2, "small": 1}
        assert sum(node.free_gpus for node in seen.nodes) == 0

        assert release(seen.running) == [True] * 4
        with pytest.raises(ray.exceptions.ActorDiedError):
            ray.get(own.__ray_ready__.remote())
        ray.get(waiting)
        assert release(seen.running) == [False] * 4  # they are no longer what was judged
        ended = {job.id: job.state for job in look().ended}
        assert {ended[job.id] for job in seen.running if job.kind == "actor"} == {"cancelled"}

        # Ray may give another start now than it did at first, which would make a second run.
        stored = [
            replace(j, started_at=j.started_at - 1) for j in look().ended if j.kind == "actor"
        ]
        assert {job.key for job in restarted(stored).ended} >= {job.key for job in stored}
        return facts

    drive(cluster, leave_behind, GPUTRIM_USER="alice")
    facts, told = drive(cluster, operator, GPUTRIM_USER="bob")
    assert facts == [
        ["Left", "actor", "alice", False],
        ["Left", "actor", "alice", True],
        ["Own", "actor", "bob", True],
        ["spare", "reservation", "alice", False],
    ]
    assert any("Own" in line and "it is idle" in line for line in told)


def test_a_group_is_listed_only_while_unused_and_a_short_task_is_not_missed(cluster, site):
    def user():
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        from support.ray_scheduler import look, release

        ray.init()
        group = ray.util.placement_group([{"GPU": 1, "CPU": 1}])
        inside = {"num_gpus": 1, "scheduling_strategy": PlacementGroupSchedulingStrategy(group)}
        [unused] = wait_for("the group", lambda: look().running)

        ray.get(ray.remote(lambda: None).options(name="short", **inside).remote())
        [short] = wait_for("the task", lambda: [j for j in look().ended if j.name == "short"])
        assert (short.state, short.requested.gpus) == ("completed", 1)
        assert release([unused]) == [False]  # it has been used since

        actor = ray.remote(type("Inside", (), {})).options(**inside).remote()
        ray.get(actor.__ray_ready__.remote())
        [running] = wait_for("the actor", lambda: [j for j in look().running if j.kind == "actor"])
        return running.slots[0].gpu_index >= 0, len(look().running)

    assert drive(cluster, user)[0] == [True, 1]


def test_a_serve_deployment_is_trimmed_scaled_to_zero_and_answers_again(cluster, site):
    def user():
        from ray import serve

        from support.ray_scheduler import look, release

        ray.init()
        serve.start(proxy_location="Disabled")
        stated = {"num_gpus": 1, "runtime_env": {"env_vars": {"GPUTRIM": "4G"}}}

        @serve.deployment(ray_actor_options=stated, graceful_shutdown_wait_loop_s=0.1)
        class Model:
            def __call__(self):
                return os.getpid(), ray.get_runtime_context().get_assigned_resources()["GPU"]

        try:
            handle = serve.run(Model.bind(), route_prefix=None)
            first_pid, held = handle.remote().result()
            [replica] = wait_for("the replica", lambda: look().running)
            assert (replica.kind, replica.abandoned, replica.holds_state) == ("service", 0, 0)
            assert release([replica]) == [True]
            wait_for("every card", lambda: ray.available_resources().get("GPU") == 3)
            assert handle.remote().result()[0] != first_pid
        finally:
            serve.shutdown()
        return held

    assert drive(cluster, user)[0] < 0.3


def test_a_job_is_stopped_through_ray(cluster, site):
    def user(dashboard):
        from ray.job_submission import JobSubmissionClient

        from support.ray_scheduler import look, release

        client = JobSubmissionClient(dashboard)
        name = client.submit_job(entrypoint="sleep 200", entrypoint_num_gpus=1)
        wait_for("its start", lambda: client.get_job_status(name) == "RUNNING")
        [job] = look().running
        assert (job.kind, job.label, job.holds_state) == ("batch", name, True)
        assert release([job]) == [True]
        wait_for("its end", lambda: not look().running)
        return client.get_job_status(name)

    assert drive(cluster, user, cluster.dashboard_url)[0] == "STOPPED"
