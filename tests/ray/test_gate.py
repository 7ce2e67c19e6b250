"""The admission gate, on the shared cluster's three GPUs."""

import subprocess
import textwrap
from contextlib import contextmanager

from gputrim.sandbox.waiting import wait_for

SETTINGS = {
    "rightsize": {"mode": "observe"},
    "fair_share": {"accounts": {"capped": {"max_gpus": 1}, "barred": {"max_gpus": 0}}},
}


def program(body):
    return ("python", "-c", "import os, time, ray\nray.init()\n" + textwrap.dedent(body))


def as_account(name):
    return {"environment": {"GPUTRIM_ACCOUNT": name, "GPUTRIM_USER": name}}


@contextmanager
def held_driver(cluster, body):
    """Runs a driver until it has been told that a quota holds its work."""
    log = cluster.folder / "held.log"
    with log.open("w") as output:
        driver = cluster.spawn(
            *program(body), stdout=output, stderr=subprocess.STDOUT, **as_account("barred")
        )
    try:
        wait_for("the notice", lambda: "is held" in log.read_text() or driver.poll() is not None)
        assert driver.poll() is None, log.read_text()
        yield driver, log
    finally:
        driver.kill()
        driver.wait()


def test_a_quota_caps_a_flood_and_says_so(cluster, site):
    done = cluster.run(
        *program("""
        @ray.remote(num_gpus=1, max_calls=0)
        def work():
            started_at = time.time()
            time.sleep(0.2)
            return started_at, time.time()

        spans = sorted(ray.get([work.remote() for _ in range(6)]))
        assert all(a[1] <= b[0] for a, b in zip(spans, spans[1:])), spans
        """),
        **as_account("capped"),
    )
    assert "account capped's quota of 1 GPU" in done.stderr


def test_gated_calls_behave_as_ray_calls_do(cluster, site):
    cluster.run(
        *program("""
        @ray.remote(num_gpus=1, max_calls=0)
        def echo(*args, **kwargs):
            return args, kwargs

        @ray.remote(num_gpus=1, max_calls=0)
        def count(n):
            for i in range(n):
                yield i

        @ray.remote(num_gpus=1)
        class Holder:
            def __init__(self):
                self.cards = ray.get_gpu_ids()

            def held(self):
                return len(self.cards)

        holder = Holder.remote()
        assert ray.get(holder.held.remote()) == 1
        def doubled(x):
            return x

        doubled.__ray_invocation_decorator__ = lambda call: lambda a, k: call([2 * a[0]], {})
        decorated = ray.remote(num_gpus=1, max_calls=0)(doubled)
        assert ray.get(decorated.remote(2)) == 4
        cancelled, plain = echo.remote(), echo.remote()
        chained = echo.remote(plain, key=ray.put(2))
        pair = echo.options(num_returns=2).remote(3)
        counted = count.remote(3)
        try:
            count.remote()
        except TypeError:
            pass
        else:
            raise SystemExit("a call with a missing argument was accepted")
        ray.cancel(cancelled)
        del holder  # it held the whole quota
        assert ray.get(chained) == ((((), {}),), {"key": 2})
        assert ray.get(pair) == [(3,), {}]
        assert ray.get(list(counted)) == [0, 1, 2]
        try:
            ray.get(cancelled)
        except ray.exceptions.TaskCancelledError:
            pass
        else:
            raise SystemExit("a cancelled task ran")
        """),
        **as_account("capped"),
    )


def test_children_of_admitted_work_are_never_gated(cluster, site):
    """The parent holds the whole quota, so a gated child would never start."""
    cluster.run(
        *program("""
        @ray.remote(num_gpus=1)
        def child():
            return "done"

        @ray.remote(num_gpus=1)
        def parent():
            return ray.get([child.remote(), child.remote()])

        assert ray.get(parent.remote(), timeout=120) == ["done", "done"]
        """),
        **as_account("capped"),
    )


def test_gates_open_when_the_service_dies(cluster, site):
    body = """
        @ray.remote(num_gpus=1, max_calls=0)
        def work(n):
            return n

        many = list(range(600))  # more than the gate's actor takes at once
        assert ray.get([work.remote(n) for n in many]) == many
        assert ray.get(work.remote(4)) == 4
        """
    with held_driver(cluster, body) as (driver, log):
        assert "whole quota of 0 GPUs" in log.read_text()
        site.kill("service")
        try:
            assert driver.wait(120) == 0, log.read_text()
        finally:
            site.start_service()
