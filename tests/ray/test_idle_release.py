"""Idle release on real Ray, with the waits cut to seconds."""

import textwrap

# An idle Ray worker's own heartbeats look large when it is sampled twice a second.
SETTINGS = {
    "rightsize": {"mode": "observe"},
    "idle": {
        "never_used_after_s": 2,
        "abandoned_after_s": 2,
        "server_after_s": 3,
        "grace_s": 1,
        "cpu_cores_above": 0.15,
    },
}
PRELUDE = """
import ray
from ray.util import placement_group
ray.init(namespace="test")
"""


def drive(cluster, body):
    return cluster.run("python", "-c", PRELUDE + textwrap.dedent(body))


def test_what_a_finished_job_left_behind_makes_way_for_waiting_work(cluster, site):
    drive(
        cluster,
        """
        @ray.remote(num_gpus=1, lifetime="detached")
        class Holder:
            def ping(self):
                return "alive"

        named = Holder.options(name="cache", accelerator_type="T4").remote()
        anonymous = Holder.options(accelerator_type="A100").remote()
        ray.get([named.ping.remote(), anonymous.ping.remote()])
        ray.get(placement_group([{"GPU": 1}], lifetime="detached").ready())
        """,
    )
    drive(
        cluster,
        """
        cache = ray.get_actor("cache")
        try:
            assert ray.get(ray.remote(num_gpus=2)(lambda: "ran").remote(), timeout=150) == "ran"
            # It has a name, by which someone may yet come for its state.
            assert ray.get(cache.ping.remote()) == "alive"
        finally:
            ray.kill(cache)
        """,
    )


def test_an_idle_deployment_is_scaled_to_zero_and_answers_its_next_request(cluster, site):
    drive(
        cluster,
        """
        from ray import serve

        @serve.deployment(ray_actor_options={"num_gpus": 2}, graceful_shutdown_wait_loop_s=0.1)
        class Model:
            def __call__(self):
                return "answer"

        serve.start(proxy_location="Disabled")
        try:
            model = serve.run(Model.bind(), route_prefix=None)
            assert model.remote().result() == "answer"
            assert ray.get(ray.remote(num_gpus=2)(lambda: "ran").remote(), timeout=150) == "ran"
            assert model.remote().result(timeout_s=120) == "answer"
        finally:
            serve.shutdown()
        """,
    )
