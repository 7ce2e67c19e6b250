"""Three tenants weighted 1:1:2 on a live local Ray cluster, with gputrim and with stock Ray.

    scripts/offline .venv/bin/python benchmarks/fair_share.py

The first tenant floods the cluster before the others arrive; they keep a short backlog. The GPUs
are simulated and the tasks sleep. Shares come from the times that the tasks record themselves, and
`allocated` from sampling Ray's own count of free GPUs.
"""

import argparse
import contextlib
import json
import subprocess
import sys
from pathlib import Path

from gputrim.sandbox.ray_cluster import RayCluster, RayNode
from gputrim.sandbox.ray_site import RaySite
from gputrim.sandbox.waiting import wait_for

WEIGHTS = {"flood": 1, "small": 1, "large": 2}
FLOOD_TASKS = 2000
WARM_UP_S = 45
DRIVER = Path(__file__).resolve().with_name("fair_share_driver.py")


def driver(*arguments: object) -> list[str]:
    return [sys.executable, str(DRIVER), json.dumps(arguments)]


def least_served(log: Path) -> int:
    return min(map(log.read_text().count, WEIGHTS))


def measure(options: argparse.Namespace, *, with_gputrim: bool) -> dict:
    node = RayNode(gpu_memory_mib=(81920,) * options.gpus, cpus=4 * options.gpus)
    settings = {
        "rightsize": {"mode": "observe"},
        "agent": {"interval_s": 10},
        "service": {"interval_s": 5},
        "fair_share": {"accounts": {name: {"weight": w} for name, w in WEIGHTS.items()}},
    }
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(RayCluster([node], hooked=with_gputrim))
        if with_gputrim:
            stack.enter_context(RaySite(cluster, settings))
        log = cluster.folder / "tasks.jsonl"
        log.touch()
        for name in WEIGHTS:
            backlog = FLOOD_TASKS if name == "flood" else 2 * options.gpus
            command = driver("tenant", name, str(log), backlog, options.task_seconds)
            tenant = cluster.spawn(
                *command, environment={"GPUTRIM_ACCOUNT": name}, stdout=subprocess.DEVNULL
            )
            stack.callback(tenant.wait)
            stack.callback(tenant.kill)
            wait_for("the flood", lambda: log.read_text().count("flood") >= options.gpus, 300)
        # Until each tenant's workers have started. Stock Ray may never get that far.
        with contextlib.suppress(TimeoutError):
            wait_for("all tenants", lambda: least_served(log) >= 2 * options.gpus, WARM_UP_S)
        observed = cluster.run(
            *driver("observer", options.seconds), timeout_s=options.seconds + 120
        )
        start, end, allocated = json.loads(observed.stdout.splitlines()[-1])
        held_s = dict.fromkeys(WEIGHTS, 0.0)
        for name, started_at, ended_at in map(json.loads, log.read_text().splitlines()):
            held_s[name] += max(0.0, min(end, ended_at) - max(start, started_at))
    shares = {name: seconds / sum(held_s.values()) for name, seconds in held_s.items()}
    due = {name: weight / sum(WEIGHTS.values()) for name, weight in WEIGHTS.items()}
    return {
        # Relative: 0.05 means that a tenant due 25% got 23.75% or 26.25%.
        "worst_share_error": round(max(abs(shares[name] / due[name] - 1) for name in due), 4),
        "allocated": round(allocated, 4),
        "running_tasks": round(sum(held_s.values()) / (end - start) / options.gpus, 4),
        "shares": {name: round(share, 4) for name, share in shares.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=60, help="how long to measure each")
    parser.add_argument("--task-seconds", type=float, default=1.5)
    parser.add_argument("--no-stock", action="store_true")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    result = measure(options, with_gputrim=True)
    if not options.no_stock:
        result["stock_ray"] = measure(options, with_gputrim=False)
    lines = (f"{name}: {value}" for name, value in result.items())
    print(json.dumps(result, indent=2) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()
