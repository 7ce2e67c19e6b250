"""What rightsizing adds to `.remote()`, beside stock Ray in the same driver.

Bursts alternate between Ray's own method and the hooked one. The cluster is full, so no task
runs meanwhile. `added` compares the calling thread's CPU time, with gputrim's reports to the
service counted in. The supervisor's time, which the caller does not wait for, is given apart.
"""

import argparse
import json
import operator
import statistics
import sys
import time

from gputrim.sandbox.ray_cluster import RayCluster, RayNode
from gputrim.sandbox.ray_site import RaySite
from gputrim.sandbox.waiting import wait_for

CASES = ("no_gpu", "left_alone", "every_call_new", "trimmed")


def measure(case, calls, rounds):
    import psutil
    import ray
    from ray.remote_function import RemoteFunction

    from gputrim.ray_integration.api import gpu
    from gputrim.ray_integration.link import link

    ray.init(logging_level="error", log_to_driver=False)
    plug = ray.remote(num_cpus=8, num_gpus=1)(type("Plug", (), {})).remote()
    ray.get(plug.__ray_ready__.remote())
    options = {"no_gpu": {"num_cpus": 1}, "trimmed": gpu(memory="8G")}.get(case, {"num_gpus": 1})

    @ray.remote(**options)
    def train(seed, width, model="resnet"):
        pass

    def supervisor_cpu_s():
        workers = (p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"])
        found = (p for p in workers if p.info["cmdline"][0].startswith("ray::Supervisor"))
        return sum(sum(process.cpu_times()[:2]) for process in found)

    def supervisor_is_busy():
        before_s = supervisor_cpu_s()
        time.sleep(0.3)
        return supervisor_cpu_s() - before_s > 0.05

    def burst(widths):
        """Microseconds a call. Reports are sent from this thread, so that they are counted."""
        started_s = time.thread_time()
        with link()._flushing:
            kept.extend(train.remote(seed, each, model="vit") for seed, each in enumerate(widths))
        link().flush()
        return (time.thread_time() - started_s) / calls * 1e6

    hooked = RemoteFunction._remote
    methods = {"stock": hooked.stock, "gputrim": hooked}
    cost_us, kept = {side: [] for side in methods}, []
    for number in range(rounds + 1):
        new = range(number * calls, (number + 1) * calls)
        for side in sorted(methods, reverse=bool(number % 2)):
            RemoteFunction._remote = methods[side]
            cost_us[side].append(burst(new if case == "every_call_new" else [64] * calls))
            if case == "trimmed":
                wait_for("the supervisor", lambda: not supervisor_is_busy())

    stock, ours = (cost_us[side][1:] for side in methods)  # the first round warms up
    result = {
        "stock_us": round(statistics.median(stock), 1),
        "gputrim_us": round(statistics.median(ours), 1),
        "added": round(statistics.median(map(operator.truediv, ours, stock)) - 1, 3),
    }
    if case == "trimmed":
        assert supervisor_cpu_s(), "nothing was trimmed"
        result["supervisor_us"] = round(supervisor_cpu_s() / len(kept) * 2e6)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1500, help="in each burst")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--case", choices=CASES, action="append")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--driver", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.driver:
        print(json.dumps(measure(arguments.case[0], arguments.calls, arguments.rounds)))
        return

    settings = {"fair_share": {"mode": "observe"}, "service": {"interval_s": 5}}
    sizes = ["--calls", str(arguments.calls), "--rounds", str(arguments.rounds)]
    results = {}
    with (
        RayCluster([RayNode(gpu_memory_mib=(81920,), cpus=8)]) as cluster,
        RaySite(cluster, settings),
    ):
        for case in arguments.case or CASES:
            done = cluster.run(sys.executable, __file__, "--driver", "--case", case, *sizes)
            results[case] = json.loads(done.stdout.splitlines()[-1])
    if arguments.json:
        print(json.dumps(results, indent=2))
        return
    for case, figures in results.items():
        line = "{stock_us:6.1f} us stock, {gputrim_us:6.1f} us with gputrim ({added:+.1%})"
        print(f"{case:15}", line.format(**figures))


if __name__ == "__main__":
    main()
