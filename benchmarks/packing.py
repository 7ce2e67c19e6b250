"""Packs a pod list onto a node list, by the protocol of Weng et al. (FGD, USENIX ATC 2023).

    python benchmarks/packing.py NODES.csv PODS.csv --seeds 10 --json

Pods arrive in random order until they ask for 130% of the GPUs, and never leave. gputrim is told
nothing about the mix in advance. Best fit runs beside it. Where the list has times, both also
replay its real arrivals and departures on nodes that stop once empty.
"""

import argparse
import csv
import gzip
import json
import math
import random
import statistics
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gputrim.common.decide.demand import CARD, Demand, Host, steps_of
from gputrim.common.decide.pack import Packer, Placement

FIRST_SEED = 42


class Pod(NamedTuple):
    demand: Demand
    created_at: float | None
    deleted_at: float | None


def read_rows(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def read_hosts(path):
    return [
        Host(
            name=row["sn"],
            gpus=int(row["gpu"]),
            gpu_type=row["model"],
            cpus=int(row["cpu_milli"]) / 1000,
            host_memory_mib=float(row["memory_mib"]),
        )
        for row in read_rows(path)
    ]


def read_pods(path):
    return [
        Pod(
            Demand(
                gpus=int(row["num_gpu"]) * int(row["gpu_milli"]) / 1000,
                cpus=int(row["cpu_milli"]) / 1000,
                host_memory_mib=float(row["memory_mib"] or 0),
                gpu_types=frozenset(filter(None, row.get("gpu_spec", "").split("|"))),
            ),
            *(float(row[k]) if row.get(k) else None for k in ("creation_time", "deletion_time")),
        )
        for row in read_rows(path)
    ]


class BestFit:
    """As in the FGD simulator: the node with the least left, and its tightest card."""

    def __init__(self, hosts):
        self.hosts = hosts
        self.index = {host.name: index for index, host in enumerate(hosts)}
        self.types = np.array([host.gpu_type for host in hosts])
        self.free = np.array([(host.cpus, host.host_memory_mib) for host in hosts]).T.copy()
        widest = max(host.gpus for host in hosts)
        self.cards = (np.arange(widest)[:, None] < [host.gpus for host in hosts]) * CARD

    def place(self, demand, **_):
        steps, count = min(steps_of(demand.gpus), CARD), math.ceil(demand.gpus)
        fits = (self.cards >= steps).sum(axis=0) >= count
        fits &= (self.free + 1e-6 >= [[demand.cpus], [demand.host_memory_mib]]).all(axis=0)
        if demand.gpu_types:
            fits &= np.isin(self.types, list(demand.gpu_types))
        if not fits.any():
            return None
        left = (self.free[0] - demand.cpus) / 128 + (
            self.cards.sum(axis=0) / CARD - demand.gpus
        ) / 8
        host = int(np.where(fits, np.trunc(100 - 50 * left), -np.inf).argmax())
        cards = [c for c in self.cards[:, host].argsort() if self.cards[c, host] >= steps][:count]
        placement = Placement(demand, self.hosts[host].name, tuple(cards), steps)
        self.release(placement, sign=-1)
        return placement

    def release(self, placement, sign=1):
        host, demand = self.index[placement.host], placement.demand
        self.cards[list(placement.cards), host] += sign * placement.steps
        self.free[:, host] += (sign * demand.cpus, sign * demand.host_memory_mib)


def arrivals(pods, capacity, rng):
    demands = [pod.demand for pod in pods]
    arriving = rng.sample(demands, len(demands))
    asked, limit = sum(demand.gpus for demand in arriving), 1.3 * capacity
    if asked > limit:
        while asked > limit:
            asked -= arriving.pop(rng.randrange(len(arriving))).gpus
        return arriving
    while asked + (extra := rng.choice(demands)).gpus <= limit:
        arriving.append(extra)
        asked += extra.gpus
    return arriving


def check(hosts, placements):
    """Adds the placements up again, apart from the packer's own books."""
    by_name, cards, cpus, memory = {host.name: host for host in hosts}, *(Counter() for _ in "123")
    for placement in placements:
        host, demand = by_name[placement.host], placement.demand
        assert len(set(placement.cards)) == math.ceil(demand.gpus)
        assert not demand.gpu_types or host.gpu_type in demand.gpu_types
        cpus[host] += demand.cpus
        memory[host] += demand.host_memory_mib
        assert cpus[host] <= host.cpus + 1e-5 and memory[host] <= host.host_memory_mib + 1e-5
        for card in placement.cards:
            cards[host, card] += min(demand.gpus, 1)
            assert card < host.gpus and cards[host, card] <= 1 + 1e-9


def fill(policy, hosts, pods, seed):
    rng = random.Random(seed)
    hosts = rng.sample(hosts, len(hosts))
    capacity = sum(host.gpus for host in hosts)
    demands = arrivals(pods, capacity, rng)
    packer = policy(hosts)
    started_s = time.process_time()
    placements = [packer.place(demand) for demand in demands]
    cpu_s = time.process_time() - started_s
    check(hosts, filter(None, placements))

    gpus = np.array([demand.gpus for demand in demands])
    arrived = np.rint(100 * gpus.cumsum() / capacity)
    allocated = 100 * (gpus * [each is not None for each in placements]).cumsum() / capacity
    figures = {}
    for percent in (100, 130):
        distance = abs(arrived - percent)  # a small cluster may step over the very percentage
        figures[f"allocated_at_{percent}"] = allocated[distance == distance.min()].mean()
    # Refusals are quicker than placements, and are charged to them.
    return figures | {"ms_per_placement": 1000 * cpu_s / max(1, sum(map(bool, placements)))}


def replay(policy, hosts, pods, seed, runtime_error=None):
    """`runtime_error`: the packer is told runtimes that are off by up to this factor either way."""
    rng = random.Random(seed)
    hosts = [replace(host, can_stop=True) for host in rng.sample(hosts, len(hosts))]
    gpus = {host.name: host.gpus for host in hosts}
    events = sorted(
        (at, is_arrival, index)
        for index, pod in enumerate(pods)
        if None not in pod and pod.deleted_at > pod.created_at
        for at, is_arrival in ((pod.created_at, True), (pod.deleted_at, False))
    )
    packer, running, tenants = policy(hosts), {}, Counter()
    totals, before = Counter(node_hours=0, gpu_hours=0, dropped=0), 0
    for at, is_arrival, index in events:
        tenants = +tenants
        totals["node_hours"] += len(tenants) * (at - before) / 3600
        totals["gpu_hours"] += sum(gpus[name] for name in tenants) * (at - before) / 3600
        before, pod = at, pods[index]
        if is_arrival:
            factor = runtime_error and runtime_error ** rng.uniform(-1, 1)
            ends_at = factor and at + (pod.deleted_at - at) * factor
            if placement := packer.place(pod.demand, now=at, ends_at=ends_at):
                running[index] = placement
                tenants[placement.host] += 1
            else:
                totals["dropped"] += 1
        elif placement := running.pop(index, None):
            packer.release(placement)
            tenants[placement.host] -= 1
    return totals


def means(runs):
    runs = list(runs)
    return {name: round(statistics.fmean(run[name] for run in runs), 3) for name in runs[0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("nodes", type=Path)
    parser.add_argument("pods", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    try:
        hosts, pods = read_hosts(given.nodes), read_pods(given.pods)
    except (OSError, ValueError, TypeError, KeyError) as error:
        sys.exit(f"cannot read the lists, which need the FGD simulator's columns: {error!r}")
    if given.seeds < 1 or not any(h.gpus for h in hosts) or not any(p.demand.gpus for p in pods):
        sys.exit("it takes a seed, a node with a GPU, and a pod that asks for one")

    seeds = range(FIRST_SEED, FIRST_SEED + given.seeds)
    result = means(fill(Packer, hosts, pods, seed) for seed in seeds)
    result["best_fit"] = means(fill(BestFit, hosts, pods, seed) for seed in seeds)
    if any(None not in pod for pod in pods):
        result["with_departures"] = {
            "gputrim": means([replay(Packer, hosts, pods, FIRST_SEED)]),
            "gputrim_with_runtimes_within_2x": means([replay(Packer, hosts, pods, FIRST_SEED, 2)]),
            "best_fit": means([replay(BestFit, hosts, pods, FIRST_SEED)]),
        }
    if given.json:
        print(json.dumps(result, indent=2))
        return
    for name, row in {"gputrim": result, "best fit": result["best_fit"]}.items():
        print(
            f"{name:9} {row['allocated_at_100']:.2f}% at 100%, {row['allocated_at_130']:.2f}% at "
            f"130%, {row['ms_per_placement']:.2f} ms of CPU a placement"
        )
    for name, row in result.get("with_departures", {}).items():
        print(
            f"with departures, {name.replace('_', ' ')}: {row['node_hours']:,.0f} node-hours, "
            f"{row['gpu_hours']:,.0f} GPU-hours up, {row['dropped']:.0f} dropped"
        )


if __name__ == "__main__":
    main()
