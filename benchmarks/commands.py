"""Times every command and route on a generated input, and on one ten times as large.

    scripts/offline .venv/bin/python benchmarks/commands.py [files] [service] [slurm] [ray]

Commands are timed whole, from outside. `slurm` needs root.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import subprocess
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import generated_history
import load
from reports import GPUTRIM, configure, generated_runs

from gputrim.common.config.root import load_config
from gputrim.common.records.codec import encode
from gputrim.common.records.jobs import State
from gputrim.common.records.samples import SampleBatch
from gputrim.common.service.client import ServiceClient
from gputrim.common.store.store import Store
from gputrim.sandbox.ray_cluster import RayCluster, RayNode
from gputrim.sandbox.ray_site import RaySite
from gputrim.sandbox.slurm import SlurmCluster
from gputrim.sandbox.slurm_site import SlurmSite
from gputrim.sandbox.waiting import wait_for
from gputrim.slurm_integration.site import scheduler


def seconds(step, repeats=3):
    def once():
        started_s = time.perf_counter()
        step()
        return time.perf_counter() - started_s

    return statistics.median(once() for _ in range(repeats))


def command_s(config_file, line, repeats=3):
    run = partial(
        subprocess.run,
        [*GPUTRIM, *line.split()],
        cwd=config_file.parent,
        env=os.environ | {"GPUTRIM_CONFIG": str(config_file)},
        capture_output=True,
        check=True,
    )
    return seconds(run, repeats)


def cluster_file(types, chance):
    nodes = {
        f"type{n}": {
            "node_config": {"InstanceType": f"type{n}"},
            "resources": {"CPU": 8 * (gpus := chance.choice((1, 2, 4, 8))), "GPU": gpus},
            "max_workers": 1000,
        }
        for n in range(types)
    }
    head = {"node_config": {"InstanceType": "head"}, "resources": {"CPU": 4}}
    cluster = {
        "cluster_name": "timed",
        "max_workers": 10_000,
        "provider": {"type": "aws", "region": "us-east-1"},
        "auth": {"ssh_user": "ubuntu"},
        "available_node_types": nodes | {"head": head},
        "head_node_type": "head",
    }
    prices = (
        f"--price {name}={node['resources']['GPU'] * chance.uniform(0.8, 1.2):.2f}"
        for name, node in nodes.items()
    )
    return json.dumps(cluster), " ".join(prices)


def files(folder, scale, seed):
    timed = partial(command_s, configure(folder, {}))
    generated_history.write(folder / "history.txt", 30_000 * scale, seed=seed)
    history, shape = f"{30_000 * scale:,} rows", "--nodes 64 --gpus-per-node 4"
    yield "audit", history, timed(f"audit history.txt {shape}")
    yield "backtest", history, timed("backtest history.txt", 1)
    yield "replay", history, timed(f"replay history.txt {shape}", 1)
    yield "import", history, timed("import history.txt", 1)

    text, prices = cluster_file(3 * scale, random.Random(seed))
    (folder / "cluster.yaml").write_text(text)
    sizes = " ".join(f"--gpu-memory type{n}=24G" for n in range(3 * scale))
    types = f"{3 * scale} node types"
    yield "ray config", types, timed(f"ray config cluster.yaml --force {prices} {sizes}")
    demand = " ".join(f"--demand {50 * scale}x{gpus}" for gpus in (0.3, 0.45, 1, 2))
    tasks = f"{types}, {200 * scale:,} tasks"
    yield "ray plan", tasks, timed(f"ray plan cluster.yaml {prices} {demand}")

    model = {"model_type": "llama", "hidden_size": 2048, "num_hidden_layers": 4 * scale}
    (folder / "config.json").write_text(json.dumps(model))
    yield "estimate", f"{4 * scale} layers", timed("estimate --model config.json --seq-len 512", 1)


class QueuedSite(load.Site):
    """Five jobs wait for each one that runs."""

    def snapshot(self, since):
        snapshot = super().snapshot(since)
        waits = {"state": State.PENDING, "started_at": None, "slots": ()}
        pending = (
            replace(job, id=f"{job.id}{n}", **waits) for job in snapshot.running for n in range(5)
        )
        return replace(snapshot, pending=tuple(pending))


def service(folder, scale, _seed):
    config_file = configure(folder, {"service": {"port": 0, "interval_s": 15}})
    config, site = load_config(config_file), QueuedSite(125 * scale, 10_000 * scale)
    with closing(Store.open(config)) as store:
        store.import_runs(generated_runs(30_000 * scale, 30, time.time()))
    size = f"{site.gpus:,} GPUs, {30_000 * scale:,} runs"
    counters = multiprocessing.RawValue("q"), multiprocessing.RawValue("d")
    process = multiprocessing.Process(target=load.serve, args=(config, site, *counters))
    client = ServiceClient(config)

    def start():
        process.start()
        wait_for("a socket", config.api_socket.exists)
        wait_for("a look", lambda: client.get("/health")["looked_at"], timeout_s=600)

    def send_samples():
        for node in range(site.nodes):
            batch = SampleBatch(node=f"n{node}", after=0, samples=(site.sample(node, 1),))
            client.send("POST", "/v1/samples", encode(batch).encode())

    try:
        yield "serve, until its first look", size, seconds(start, 1)
        yield "/v1/samples", size, seconds(send_samples, 1) / site.nodes
        wait_for("the samples", lambda: counters[0].value == site.nodes)
        job = site.job(site.gpus // 2, time.time()).id
        for path in ("/health", "/metrics", "/v1/checkup"):
            yield path, size, seconds(partial(client.send, "GET", path), 5)
        for line in ("top", "usage", f"report {job}", f"why {job}"):
            yield line.split()[0], size, command_s(config_file, line, 5)
        yield "keep", size, command_s(config_file, f"keep {job} --for 1h --reason timing", 5)
    finally:
        process.terminate()
        process.join()


def slurm(_folder, scale, _seed):
    size = f"{500 * scale:,} jobs waiting"
    with SlurmCluster() as cluster, SlurmSite(cluster, {"service": {"interval_s": 30}}) as site:
        cluster.wait_until_ended(cluster.sbatch("--gres=gpu:1", "--wrap=true"))
        submit = "sbatch --quiet --begin=tomorrow --gres=gpu:1 --wrap=true"
        cluster.run("sh", "-c", f"for n in $(seq {500 * scale}); do {submit}; done", user="alice")
        look = partial(scheduler(site.config).snapshot, time.time())
        yield "the service's look at Slurm", size, seconds(look)
        for line in ("doctor", "audit", "slurm install", "slurm uninstall"):
            run = partial(cluster.run, *GPUTRIM, *line.split(), check=line != "doctor")
            yield f"{line}, live", size, seconds(run, 1 if "install" in line else 3)


def ray(folder, scale, seed):
    chance = random.Random(seed)
    for number in range(200 * scale):
        (folder / f"{number}.py").write_text(chance.randbytes(4096).hex())
    line = ("gputrim", "ray", "submit", "--no-wait", "--working-dir", str(folder), "--", "true")
    nodes = [RayNode("head", (81920,), "A100")]
    with RayCluster(nodes, dashboard=True) as cluster, RaySite(cluster):
        yield "ray submit", f"{200 * scale:,} files", seconds(partial(cluster.run, *line))


def main():
    groups = {group.__name__: group for group in (files, service, slurm, ray)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=list(groups), help=", ".join(groups))
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    print("seed", options.seed)
    for name in options.groups:
        sizes = []
        for scale in (1, 10):
            with tempfile.TemporaryDirectory() as folder:
                sizes.append(list(groups[name](Path(folder), scale, options.seed)))
        for (what, _, small_s), (_, size, large_s) in zip(*sizes, strict=True):
            print(f"{what:30}{small_s:8.3f} s{large_s:8.3f} s   the second with {size}", flush=True)


if __name__ == "__main__":
    main()
