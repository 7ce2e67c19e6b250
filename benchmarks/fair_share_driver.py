"""The ordinary Ray programs that fair_share.py runs. They know nothing of gputrim."""

import json
import random
import sys
import time
from pathlib import Path

import ray


@ray.remote(num_gpus=1, max_calls=0)  # workers are reused, so that a few cores keep up
def work(name: str, log: str, seconds: float) -> None:
    with Path(log).open("a") as lines:
        print(json.dumps([name, time.time(), time.time() + seconds]), file=lines)
    time.sleep(seconds)


def tenant(name: str, log: str, backlog: int, mean_s: float) -> None:
    lengths = random.Random(name)
    waiting = []
    while True:
        while len(waiting) < backlog:
            waiting.append(work.remote(name, log, mean_s * lengths.uniform(0.5, 1.5)))
        _, waiting = ray.wait(waiting)


def observer(seconds: float) -> None:
    total, started_at = ray.cluster_resources()["GPU"], time.time()
    free = []
    while time.time() < started_at + seconds:
        free.append(ray.available_resources().get("GPU", 0))
        time.sleep(0.1)
    print(json.dumps([started_at, time.time(), 1 - sum(free) / len(free) / total]))


if __name__ == "__main__":
    ray.init(logging_level="ERROR", log_to_driver=False)
    role, *arguments = json.loads(sys.argv[1])
    {"tenant": tenant, "observer": observer}[role](*arguments)
