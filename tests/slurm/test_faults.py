"""Daemons die and hang in mid-run. No job is lost or held, no node drains, no run counts twice."""

from collections import Counter
from contextlib import closing
from signal import Signals

import pytest

from gputrim.common.records.decisions import Action
from gputrim.common.records.jobs import State
from gputrim.common.store.store import Store
from gputrim.sandbox.slurm_conf import ClusterSpec, NodeSpec
from gputrim.sandbox.waiting import wait_for
from support.slurm_jobs import (
    WHILE_TRIMMED,
    final_state,
    history,
    output,
    submit_trimmed,
    train,
    wait_for_file,
)

SPEC = ClusterSpec(nodes=[NodeSpec("n1", gpus=4)])


def fails_on_cue(cue):
    wait = f'touch "waits-$SLURM_JOB_ID"; until [ -e {cue} ]; do sleep 0.1; done'
    return f'{WHILE_TRIMMED} {{ {wait}; {train(seconds=2)}; exit 1; }}; touch "reran-$SLURM_JOB_ID"'


@pytest.fixture(scope="module")
def jobs(cluster, site):
    """One job for each fault, all running before the first fault."""
    cues = ["service_dead", "service_hung", "agent", "slurmdbd", "slurmctld", "epilog"]
    jobs = {cue: submit_trimmed(cluster, cue, fails_on_cue(cue)) for cue in cues}
    dependants = [cluster.sbatch(f"-dafterok:{job}", "--wrap=true") for job in jobs.values()]
    for job in jobs.values():
        wait_for_file(cluster, f"waits-{job}")

    def fail(cue):
        (cluster.work / cue).touch()

    def reran(cue):
        wait_for_file(cluster, f"reran-{jobs[cue]}")

    cluster.stop("service", Signals.SIGKILL)
    fail("service_dead")
    reran("service_dead")
    site.start_service()
    site.wait_until_ready()

    cluster.signal("service", Signals.SIGSTOP)
    cluster.stop("slurmdbd", Signals.SIGKILL)
    fail("service_hung")
    fail("slurmdbd")
    reran("service_hung")
    reran("slurmdbd")
    cluster.signal("service", Signals.SIGCONT)
    cluster.start("slurmdbd")
    # Killed any sooner, the controller would lose the records that it has kept for slurmdbd.
    cluster.wait_until_ready("slurmdbd", lambda: cluster.run("sacct", check=False).stdout)
    cluster.wait_until_ended(jobs["service_hung"], jobs["slurmdbd"])

    cluster.stop("agent-n1", Signals.SIGKILL)
    cluster.stop("slurmctld", Signals.SIGKILL)
    fail("agent")
    fail("slurmctld")
    cluster.start("slurmctld")
    reran("agent")
    reran("slurmctld")
    site.start_agent("n1")

    # As if the node had lost its Python.
    cluster.wait_until_ended(jobs["agent"], jobs["slurmctld"])
    epilog = cluster.folder / "etc/gputrim/epilog.part"
    epilog.write_text(epilog.read_text().replace("python=", "python=/missing"))
    fail("epilog")
    reran("epilog")
    cluster.wait_until_ended(*jobs.values(), *dependants)
    assert [final_state(cluster, job) for job in dependants] == ["COMPLETED"] * len(cues)
    return jobs


def test_every_job_reruns_once_and_completes(cluster, jobs):
    for cue, job in jobs.items():
        [(_, first), second] = history(cluster, job)
        assert (first, second) == ("shard", ("COMPLETED", "gpu")), cue
        assert "failed while trimmed" in output(cluster, job, f".trimmed-{job}"), cue
    assert cluster.run("sinfo", "-h", "--list-reasons").stdout == ""


def test_each_run_and_each_rerun_is_recorded_once(site, jobs):
    runs = site.wait_for_runs(2 * len(jobs))
    assert Counter((run.job.id, run.job.state) for run in runs) == {
        (job, state): 1 for job in jobs.values() for state in (State.FAILED, State.COMPLETED)
    }
    with closing(Store.open(site.config)) as store:

        def reruns():
            entries = store.journal.find(list(jobs.values()))
            found = [e.decision.job.id for e in entries if e.decision.action is Action.RERUN]
            return len(found) >= len(jobs) and found

        assert sorted(wait_for("the journal", reruns)) == sorted(jobs.values())


def test_samples_taken_while_the_service_was_dead_arrive(site, jobs):
    runs = site.wait_for_runs(2 * len(jobs))
    [first] = (run for run in runs if run.job.id == jobs["service_dead"] and run.job.trimmed)
    assert first.usage.peak_gpu_memory_mib == 4000
