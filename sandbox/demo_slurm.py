"""The demo on Slurm: the same `sbatch` commands on a stock cluster, and on one with gputrim."""

import time
from collections.abc import Sequence
from dataclasses import replace

from gputrim.common.records.jobs import State
from gputrim.sandbox.demo import CARDS_MIB, SETTINGS, DemoJob, Mix, Result, Say, Side, plan
from gputrim.sandbox.slurm import SlurmCluster
from gputrim.sandbox.slurm_conf import ClusterSpec, NodeSpec
from gputrim.sandbox.slurm_root import find_root
from gputrim.sandbox.slurm_site import SlurmSite
from gputrim.sandbox.waiting import wait_for
from gputrim.slurm_integration.client import CommandLineClient
from gputrim.slurm_integration.scheduler import SlurmScheduler

_SPEC = ClusterSpec(nodes=[NodeSpec("n1", len(CARDS_MIB), gpu_memory_gib=CARDS_MIB[0] // 1024)])
# Slurm starts jobs on whole seconds, so longer ones keep that from deciding the result.
_STRETCH = 1.5
# What a job needs is in its input, as it is in real life, and not in what is submitted.
_SCRIPT = """echo {name}
while read -r phase; do
    python -m gputrim.sandbox.workload $phase || exit
done <"input-$SLURM_JOB_ID"
"""


def run(mix: Mix, say: Say) -> Result:
    jobs, root = plan(mix), find_root(build=True)
    say(f"Stock Slurm: {len(jobs.timed)} jobs on {len(CARDS_MIB)} simulated GPUs")
    with SlurmCluster(replace(_SPEC, hooked=False), root) as cluster:
        stock = _run_jobs(cluster, jobs.timed, say)
    say(f"With gputrim: {len(jobs.lessons)} untimed jobs teach it the history")
    with SlurmCluster(_SPEC, root) as cluster, SlurmSite(cluster, SETTINGS) as site:
        _run_jobs(cluster, jobs.lessons, say)
        site.wait_for_runs(len(jobs.lessons))
        say(f"With gputrim: the same {len(jobs.timed)} jobs")
        trimmed = _run_jobs(cluster, jobs.timed, say)
    return Result("Slurm", len(jobs.lessons), stock, trimmed)


def _run_jobs(cluster: SlurmCluster, jobs: Sequence[DemoJob], say: Say) -> Side:
    # An empty job shows that Slurm has begun to schedule, and which id comes next.
    previous_id = cluster.sbatch("--wrap=true")
    cluster.wait_until_ended(previous_id)
    job_ids = [str(int(previous_id) + place) for place in range(1, len(jobs) + 1)]
    for job_id, job in zip(job_ids, jobs, strict=True):
        cluster.write_script(f"{job.name}.sh", _SCRIPT.format(name=job.name))
        usual = next(other for other in jobs if other.name == job.name)
        (cluster.work / f"input-{job_id}").write_text(_phases(job, usual))

    since, started_s = time.time(), time.monotonic()
    notices = set()
    for job in jobs:
        done = cluster.run("sbatch", "--gres=gpu:1", "--time=10", f"{job.name}.sh", user="alice")
        if done.stderr and done.stderr not in notices:
            notices.add(done.stderr)
            say(f"  {done.stderr.removeprefix('sbatch: ').strip()}")
    for left in (*range(len(jobs) - 5, 0, -5), 0):
        _wait_for_queue(cluster, left)
        say(f"  {len(jobs) - left} of {len(jobs)} done")
    makespan_s = time.monotonic() - started_s

    cluster.wait_until_ended(*job_ids)
    ended = SlurmScheduler(CommandLineClient(cluster.commands)).snapshot(since - 1).ended
    attempts = [attempt for attempt in ended if attempt.id in job_ids]
    return Side(
        jobs_submitted=len(jobs),
        jobs_completed=len({a.id for a in attempts if a.state is State.COMPLETED}),
        makespan_s=round(makespan_s, 2),
        gpu_seconds=round(sum(a.held.gpus * (a.runtime_s or 0) for a in attempts), 2),
        jobs_trimmed=sum(attempt.trimmed for attempt in attempts),
        jobs_rerun=sum(attempt.is_rerun for attempt in attempts),
    )


def _phases(job: DemoJob, usual: DemoJob) -> str:
    """A job that outgrows its history starts out as usual, and grows a third of the way in."""
    parts = [(job, 1.0)] if job == usual else [(usual, 1 / 3), (job, 2 / 3)]
    return "".join(
        f"--memory-mib {like.memory_mib} --busy {job.busy} "
        f"--seconds {job.seconds * _STRETCH * part}\n"
        for like, part in parts
    )


def _wait_for_queue(cluster: SlurmCluster, length: int) -> None:
    wait_for("the jobs", lambda: len(cluster.queue("JobID")) <= length, timeout_s=240)
