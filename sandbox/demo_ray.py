"""The demo on Ray: the same jobs on a stock cluster, and on one with gputrim."""

import json
import re
import subprocess
from collections.abc import Sequence
from dataclasses import asdict

from gputrim.common.errors import GputrimError
from gputrim.common.predict.history import History
from gputrim.common.records.forecasts import Basis
from gputrim.sandbox.demo import (
    CARDS_MIB,
    JOBS_FILE,
    SETTINGS,
    DemoJob,
    Mix,
    Result,
    Say,
    Side,
    plan,
)
from gputrim.sandbox.ray_cluster import RayCluster, RayNode
from gputrim.sandbox.ray_site import RaySite
from gputrim.sandbox.waiting import wait_for

_NODES = (RayNode(gpu_memory_mib=CARDS_MIB, cpus=32),)
_SETTINGS = {
    **SETTINGS,
    "fair_share": {"mode": "observe"},  # with one user it has nothing to put in order
    "agent": {"interval_s": 1},
    "service": {"interval_s": 2},
}
_FURTHER_ROUNDS = 3
_NOTICE = re.compile(r"gputrim: .*")


def run(mix: Mix, say: Say) -> Result:
    jobs = plan(mix)
    say(f"Stock Ray: {len(jobs.timed)} jobs on {len(CARDS_MIB)} simulated GPUs")
    with RayCluster(_NODES, hooked=False) as cluster:
        stock = _run_jobs(cluster, jobs.timed, say)
    say(f"With gputrim: {len(jobs.lessons)} untimed jobs teach it the history")
    with RayCluster(_NODES) as cluster, RaySite(cluster, _SETTINGS) as site:
        lessons = _teach(site, jobs.lessons, say)
        say(f"With gputrim: the same {len(jobs.timed)} jobs")
        trimmed = _run_jobs(cluster, jobs.timed, say)
    return Result("Ray", lessons, stock, trimmed)


def _teach(site: RaySite, lessons: Sequence[DemoJob], say: Say) -> int:
    """Returns how many jobs it took: on a busy machine a run may be measured too poorly."""
    taught = 0
    for jobs in (lessons, *[tuple(dict.fromkeys(lessons))] * _FURTHER_ROUNDS):
        _run_jobs(site.cluster, jobs, say)
        taught += len(jobs)
        if _knows_all(site, taught):
            break
    return taught


def _knows_all(site: RaySite, runs_so_far: int) -> bool:
    wait_for("the history", lambda: len(list(site.store.closed_runs())) >= runs_so_far)
    history, runs = History(site.config.predict), list(site.store.closed_runs())
    for run in runs:
        history.learn(run)
    estimates = (history.forecast(run.job).busy for run in runs)
    return all(estimate and estimate.basis is Basis.OWN_RUNS for estimate in estimates)


def _run_jobs(cluster: RayCluster, jobs: Sequence[DemoJob], say: Say) -> Side:
    (cluster.folder / JOBS_FILE).write_text(json.dumps([asdict(job) for job in jobs]))
    command = ("python", "-m", "gputrim.sandbox.demo_driver")
    output = []
    with cluster.spawn(*command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as driver:
        try:
            for line in driver.stdout or ():
                output.append(line)
                if line.startswith("{"):
                    return Side(**json.loads(line))
                if notice := _NOTICE.search(line):
                    say(f"  {notice[0]}")
                elif line.strip().isdecimal() and (int(line) % 5 == 0 or int(line) == len(jobs)):
                    say(f"  {int(line)} of {len(jobs)} done")
        finally:
            driver.kill()
    raise GputrimError(f"the demo's jobs failed:\n{''.join(output[-40:])}")
