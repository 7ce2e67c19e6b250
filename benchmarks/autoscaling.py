"""The cost of the nodes chosen for a demand, and the time to choose them, beside Ray's scheduler.

    python benchmarks/autoscaling.py --json

No cluster runs. Demands are generated from seeds, each for one GPU model. Where stock Ray's nodes
cannot hold the demand card by card, Ray is asked again for the rest, so that both sides place all
of it; on a live cluster that rest would wait for ever. The optimum comes from listing every way to
load each node type, and shares no code with gputrim.
"""

import argparse
import itertools
import json
import logging
import math
import random
import statistics
import time
from collections import Counter

import numpy as np
from scipy.optimize import LinearConstraint, milp

from gputrim.ray_integration.autoscaler.choice import choose
from gputrim.ray_integration.autoscaler.cluster_file import Cluster, NodeType
from gputrim.ray_integration.autoscaler.compare import gputrim_bill, left_waiting
from gputrim.ray_integration.autoscaler.view import Shape
from gputrim.ray_integration.private import autoscaler as private

GIB = 2**30
# Illustrative, in the manner of AWS's on-demand list: GPUs, CPUs, GiB, and dollars an hour.
PRICE_LIST = {
    "T4": [(1, 4, 16, 0.526), (1, 8, 32, 0.752), (1, 16, 64, 1.204), (1, 32, 128, 2.176),
           (4, 48, 192, 3.912), (8, 96, 384, 7.824)],
    "A10G": [(1, 4, 16, 1.006), (1, 8, 32, 1.212), (1, 16, 64, 1.624), (1, 32, 128, 2.448),
             (4, 48, 192, 5.672), (4, 96, 384, 8.144), (8, 192, 768, 16.288)],
    "L4": [(1, 4, 16, 0.805), (1, 8, 32, 0.978), (1, 16, 64, 1.323), (1, 32, 128, 2.014),
           (4, 48, 192, 4.602), (4, 96, 384, 6.675), (8, 192, 768, 13.35)],
    "L40S": [(1, 4, 32, 1.861), (1, 8, 64, 2.242), (1, 16, 128, 3.004), (1, 32, 256, 4.529),
             (4, 48, 384, 10.493), (4, 96, 768, 15.066), (8, 192, 1536, 30.131)],
    "V100": [(1, 8, 61, 3.06), (4, 32, 244, 12.24), (8, 64, 488, 24.48)],
}  # fmt: skip
GPU_SIZES = (0.1, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.75, 1, 1, 1, 2, 4)
UNLIMITED = 100_000


def cluster_of(model, max_workers=UNLIMITED):
    def node_type(resources, price, most):
        return NodeType(
            resources=resources,
            labels={},
            min_workers=0,
            max_workers=most,
            price_per_hour=price,
            gpu_type=model,
            gpu_memory_mib=None,
        )

    types = {
        f"{gpus}x{model}-{cpus}": node_type(
            {"GPU": gpus, "CPU": cpus, "memory": gib * GIB}, price, UNLIMITED
        )
        for gpus, cpus, gib, price in PRICE_LIST[model]
    }
    types["head"] = node_type({}, 0, 0)
    return Cluster(
        text="",
        complete={},
        settings=None,
        node_types=types,
        head_type="head",
        max_workers=max_workers,
    )


def shape_of(rng):
    gpus = rng.choice(GPU_SIZES)
    cpus = math.ceil(gpus * rng.choice((1, 2, 4, 8)))
    return Shape.of({"GPU": gpus, "CPU": cpus, "memory": cpus * rng.choice((0, 2, 4, 6)) * GIB})


def stock_cost(cluster, demand):
    """With everything placed, and whether that took asking again."""
    nodes, left, rounds = Counter(), demand, 0
    while left:
        nodes += private.stock_launches(private.dry_request(cluster, left))
        left, rounds = left_waiting(cluster, demand, nodes), rounds + 1
    return sum(cluster.node_types[name].price_per_hour * n for name, n in nodes.items()), rounds > 1


def fullest_loads(node, shapes, counts):
    """Every count of each shape that one node holds and to which nothing can be added."""
    needs = {name: np.array([shape.get(name, 0) for shape in shapes]) for name in node}
    most = [
        min(count, *(int(node[name] / amount + 1e-9) for name, amount in shape.items()))
        for shape, count in zip(shapes, counts, strict=True)
    ]
    gpus = needs["GPU"]
    on_a_card = itertools.product(*(range(int(1 / g + 1e-9) + 1 if g < 1 else 1) for g in gpus))
    moves = [(1, load) for load in on_a_card if gpus @ load <= 1 + 1e-9]
    moves += [(int(g), np.eye(len(gpus), dtype=int)[i]) for i, g in enumerate(gpus) if g >= 1]
    reach = [np.zeros([m + 1 for m in most], dtype=bool) for _ in range(node["GPU"] + 1)]
    reach[0].flat[0] = True
    for cards, (taken, load) in itertools.product(range(1, len(reach)), moves):
        if taken <= cards and all(n <= m for n, m in zip(load, most, strict=True)):
            source = tuple(slice(m + 1 - n) for n, m in zip(load, most, strict=True))
            reach[cards][tuple(slice(n, None) for n in load)] |= reach[cards - taken][source]
    fits, grid = reach[-1], np.indices(reach[-1].shape, sparse=True)
    for name, amounts in needs.items():
        fits &= sum(a * axis for a, axis in zip(amounts, grid, strict=True)) <= node[name] + 1e-6
    fullest = fits.copy()
    for axis in range(fits.ndim):
        np.moveaxis(fullest, axis, 0)[:-1] &= ~np.moveaxis(fits, axis, 0)[1:]
    return np.argwhere(fullest)


def least_cost(cluster, demand):
    """The solver's proven lower bound, which is the optimum to within 0.01% once it finishes."""
    shapes, counts = [dict(shape.resources) for shape in demand], list(demand.values())
    types = [each for each in cluster.node_types.values() if each.gpus]
    loads = [fullest_loads(each.resources, shapes, counts) for each in types]
    prices = np.repeat([each.price_per_hour for each in types], [len(each) for each in loads])
    covered = LinearConstraint(np.concatenate(loads).T, lb=counts)
    result = milp(prices, constraints=covered, integrality=1, options={"time_limit": 20})
    return result.mip_dual_bound


def costs(mixes, first_seed):
    rows = []
    for seed in range(first_seed, first_seed + mixes):
        rng = random.Random(seed)
        cluster = cluster_of(rng.choice(list(PRICE_LIST)))
        shapes = [shape_of(rng) for _ in range(rng.randint(1, 4))]
        demand = Counter({shape: round(200 ** rng.random()) for shape in shapes})
        ours = gputrim_bill(cluster, demand)
        assert not ours.unplaced
        stock, hung = stock_cost(cluster, demand)
        least = least_cost(cluster, demand)
        assert ours.cost_per_hour >= least * (1 - 1e-6), "cheaper than is possible"
        rows.append((ours.cost_per_hour / stock, ours.cost_per_hour / least, least / stock, hung))
    to_stock, to_optimum, optimum_to_stock, hung = zip(*rows, strict=True)
    return {
        "mixes": mixes,
        "median_ratio_to_stock": round(statistics.median(to_stock), 3),
        "best_ratio_to_stock": round(min(to_stock), 3),
        "worst_ratio_to_stock": round(max(to_stock), 3),
        "median_ratio_of_optimum_to_stock": round(statistics.median(optimum_to_stock), 3),
        "worst_percent_over_optimum": round(100 * (max(to_optimum) - 1), 2),
        "mean_percent_over_optimum": round(100 * (statistics.fmean(to_optimum) - 1), 2),
        "mixes_where_stock_leaves_work_waiting": sum(hung),
    }


def speed(shape_count, max_workers, seed):
    """From Ray's request to Ray's reply, on both sides."""
    rng = random.Random(seed)
    cluster = cluster_of(rng.choice(list(PRICE_LIST)), max_workers)
    shapes = set()
    while len(shapes) < shape_count:
        shapes.add(shape_of(rng))
    demand = Counter(rng.choices(sorted(shapes, key=repr), k=10_000))
    request = private.dry_request(cluster, demand)
    prices = {name: each.price_per_hour for name, each in cluster.node_types.items()}

    started_s = time.process_time()
    view = private.view_of(request, prices, {})
    reply = private.carry_out(private.ResourceDemandScheduler(), request, view, choose(view))
    ours_s = time.process_time() - started_s
    assert reply.to_launch and (max_workers < UNLIMITED or not reply.infeasible_resource_requests)
    started_s = time.process_time()
    private.stock_launches(request)
    return ours_s, time.process_time() - started_s


def speeds(shape_count, max_workers, runs):
    times = [speed(shape_count, max_workers, seed) for seed in range(runs)]
    ours_s, stock_s = zip(*times, strict=True)
    return {
        "gputrim_cpu_s": round(statistics.median(ours_s), 3),
        "stock_cpu_s": round(statistics.median(stock_s), 3),
        "median_times_faster": round(statistics.median(s / o for o, s in times), 1),
        "least_times_faster": round(min(s / o for o, s in times), 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mixes", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--speed-runs", type=int, default=1)
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    logging.disable(logging.INFO)
    result = {"cost": costs(given.mixes, given.first_seed)}
    for shapes, most in ((5, UNLIMITED), (5, 100), (20, 100)) if given.speed_runs else ():
        title = f"10000_demands_of_{shapes}_shapes" + f"_on_{most}_nodes" * (most < UNLIMITED)
        result[title] = speeds(shapes, most, given.speed_runs)
    if given.json:
        print(json.dumps(result, indent=2))
        return
    for title, figures in result.items():
        print(title.replace("_", " "))
        for name, value in figures.items():
            print(f"  {name.replace('_', ' '):42}{value}")


if __name__ == "__main__":
    main()
