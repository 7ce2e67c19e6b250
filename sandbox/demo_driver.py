"""The demo's user program: plain Ray code that asks for a whole GPU for every job.

It prints a line for each job that ends, and then its side's result as JSON.
"""

import json
import os
import time
from dataclasses import asdict
from pathlib import Path

import ray

from gputrim.sandbox import workload
from gputrim.sandbox.demo import JOBS_FILE, Side
from gputrim.sandbox.waiting import wait_for

_LOADING_MIB = 4096
_LOADING_S = 1.0


@ray.remote(num_gpus=1)  # type: ignore[untyped-decorator]
def train(name: str, index: int) -> None:
    """What it needs depends on its input, which its submission does not show."""
    job = json.loads((Path.home() / JOBS_FILE).read_text())[index]
    workload.train(_LOADING_MIB, job["busy"], _LOADING_S)
    workload.train(job["memory_mib"], job["busy"], job["seconds"] - _LOADING_S)


def main() -> None:
    jobs = json.loads((Path.home() / JOBS_FILE).read_text())
    ray.init(logging_level="warning")
    started_s = time.monotonic()
    waiting = [train.remote(job["name"], index) for index, job in enumerate(jobs)]
    completed = 0
    while waiting:
        ended, waiting = ray.wait(waiting)
        completed += ended[0].future().exception() is None
        print(completed, flush=True)
    print(json.dumps(asdict(_side(len(jobs), completed, time.monotonic() - started_s))))


def _side(submitted: int, completed: int, makespan_s: float) -> Side:
    """What each attempt held, and for how long, comes from Ray's own record of its tasks."""
    from gputrim.ray_integration.private.gcs import Gcs
    from gputrim.ray_integration.tables import Stage, WorkRow

    gcs, job_id = Gcs(os.environ["RAY_ADDRESS"]), ray.get_runtime_context().get_job_id()

    def attempts() -> list[WorkRow] | None:
        own = [task for task in gcs.work()[0] if task.job_id == job_id]
        finished = sum(task.stage is Stage.FINISHED for task in own)
        return own if finished >= completed and all(task.ended_at for task in own) else None

    tasks = wait_for("Ray's record of the tasks", attempts)
    return Side(
        jobs_submitted=submitted,
        jobs_completed=completed,
        makespan_s=round(makespan_s, 2),
        gpu_seconds=round(
            sum(
                t.asked["GPU"] * (t.ended_at - t.started_at)
                for t in tasks
                if t.started_at and t.ended_at
            ),
            2,
        ),
        jobs_trimmed=sum(task.asked["GPU"] < 1 for task in tasks),
        jobs_rerun=len(tasks) - submitted,
    )


if __name__ == "__main__":
    main()
