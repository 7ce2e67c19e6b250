"""One pass of idle release and fair share over 10,000 running and 50,000 pending generated jobs."""

import argparse
import json
import random
import time
from dataclasses import replace

from gputrim.common.config.root import Config
from gputrim.common.decide.activity import assess
from gputrim.common.decide.fair_share import Standing, admit
from gputrim.common.decide.idle import IdleState, review_idle
from gputrim.common.decide.ledger import Ledger
from gputrim.common.decide.quotas import Quotas
from gputrim.common.decide.watch import Watch
from gputrim.common.records.jobs import Job, Node, Resources, Slot, Snapshot, State

START = 1_800_000_000.0
ACCOUNTS, USERS = 200, 2000
PASSES = 6
PASS_EVERY_S = 900


def generated_job(number: int, draw: random.Random) -> Job:
    user = draw.randrange(USERS)
    return Job(
        id=str(number),
        user=f"user{user}",
        account=f"team{user % ACCOUNTS}",
        submitted_at=START - draw.uniform(0, 86400),
        requested=Resources(gpus=draw.choice([1, 1, 1, 2, 4, 8]), time_limit_s=86400),
    )


def cluster(
    running: int, pending: int
) -> tuple[tuple[Node, ...], tuple[Job, ...], tuple[Job, ...]]:
    draw, jobs, node, used = random.Random(1), [], 0, 0
    for number in range(running):
        job = generated_job(number, draw)
        gpus = int(job.held.gpus)
        node, used = (node + 1, 0) if used + gpus > 8 else (node, used)
        slots = tuple(Slot(f"n{node}", used + index) for index in range(gpus))
        used += gpus
        jobs.append(replace(job, state=State.RUNNING, started_at=START, slots=slots))
    nodes = (
        Node(name=f"n{n}", gpu_type="a100", gpus=8, gpu_memory_mib=81920, free_gpus=0)
        for n in range(node + 1)
    )
    waiting = (generated_job(running + number, draw) for number in range(pending))
    return tuple(nodes), tuple(jobs), tuple(waiting)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--running", type=int, default=10_000)
    parser.add_argument("--pending", type=int, default=50_000)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    accounts = {f"school{n}": {"weight": n + 1} for n in range(10)} | {
        f"team{n}": {"parent": f"school{n % 10}", "max_gpus": 150, "max_gpu_hours": 1e6}
        for n in range(ACCOUNTS)
    }
    config = Config.model_validate({"mode": "enforce", "fair_share": {"accounts": accounts}})
    nodes, running, pending = cluster(options.running, options.pending)
    watches = {job.key: Watch() for job in running}
    ledger, state, passes = Ledger(config.fair_share), IdleState(), []
    capacity = sum(job.held.gpus for job in running) * 1.02
    for number in range(1, PASSES + 1):
        now = START + number * PASS_EVERY_S
        for job in running:  # one in ten falls idle, so that the later passes warn and release
            busy = 0.0 if int(job.id) % 10 == 0 and number > 1 else 0.9
            for slot in job.slots:
                watches[job.key].see_card(slot, now, PASS_EVERY_S, {"busy": busy}, config.idle)
            host = {"cpu_cores": busy, "io_mib_s": 0}
            watches[job.key].see_host(job.slots[0].node, now, PASS_EVERY_S, host, config.idle)
        snapshot = Snapshot(at=now, nodes=nodes, running=running, pending=pending)

        wall_s, cpu_s = time.perf_counter(), time.process_time()
        assessments = {job.key: assess(job, watches[job.key], config.idle, now) for job in running}
        review = review_idle(snapshot, assessments, (), state, config)
        ledger.charge(snapshot, review.idle_gpus)
        penalties = [ledger.penalty(job) for job in pending]
        standing = Standing.of(config.fair_share, ledger, snapshot)
        admitted = admit(pending, running, capacity, standing, now)
        quotas = Quotas(standing.rules, running, now)
        held = sum(quotas.hold(job) is not None for job in pending)
        passes.append(
            {
                "seconds": round(time.perf_counter() - wall_s, 3),
                "cpu_seconds": round(time.process_time() - cpu_s, 3),
                "idle_decisions": len(review.decisions),
                "admitted": len(admitted),
                "held_by_quota": held,
                "penalised": sum(map(bool, penalties)),
            }
        )
        state = review.state
    result = {
        "slowest_seconds": max(each["seconds"] for each in passes),
        "slowest_cpu_seconds": max(each["cpu_seconds"] for each in passes),
        "passes": passes,
    }
    lines = [*map(str, passes), f"slowest: {result['slowest_seconds']} s"]
    print(json.dumps(result, indent=2) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()
