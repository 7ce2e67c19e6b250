"""What gputrim asks of slurmctld follows its looks at the cluster, and not the number of jobs."""

import re
from collections import Counter

import pytest

from gputrim.sandbox.slurm_conf import ClusterSpec, NodeSpec
from support.slurm_jobs import SMALL

SPEC = ClusterSpec(nodes=[NodeSpec(name, gpus=16, cpus=64) for name in ("n1", "n2")])
# Slurm has no call that updates many jobs, so each change of priority is one, up to a cap.
SETTINGS = {"report": {"append_summary": True}, "priority": {"mode": "advise"}}
# What Slurm's own commands and daemons send to run a job.
SLURMS_OWN = re.compile("MESSAGE_|ACCOUNTING_|REQUEST_(SUBMIT|COMPLETE|STEP_COMPLETE|STATS|PING)")
# The epilog's four, and the agent's one. With each, squeue also lists the partitions.
READS_OF_A_TRIMMED_JOB = 5
# The queue, the cards, sprio's list, and two for all of the summaries. Each may name one job.
READS_OF_A_LOOK = 5


@pytest.mark.parametrize(("jobs", "trimmed"), [(2, False), (32, False), (16, True)])
def test_only_a_trimmed_job_costs_calls_of_its_own(cluster, site, jobs, trimmed):
    script = cluster.write_script("job.sh", f"{SMALL if trimmed else '#GPUTRIM off'}\nsleep 1")
    earlier = len(site.wait_for_runs(0))
    cluster.run("sdiag", "--reset")

    submit = f"for i in $(seq {jobs}); do sbatch --gres=gpu:1 {script}; done"
    told = cluster.run("sh", "-c", submit, user="alice").stderr
    site.wait_for_runs(earlier + jobs)  # which asks the store, and not the controller

    counts = re.findall(r"([A-Z_]+) +\( *\d+\) count:(\d+)", cluster.run("sdiag").stdout)
    calls = Counter({name: int(count) for name, count in counts})
    assert (calls["REQUEST_SUBMIT_BATCH_JOB"], told.count(", given ")) == (jobs, jobs * trimmed)
    looks = calls.pop("REQUEST_NODE_INFO") + 1  # one may have been under way
    whole, single = calls.pop("REQUEST_JOB_INFO"), calls.pop("REQUEST_JOB_INFO_SINGLE", 0)
    assert whole <= READS_OF_A_LOOK * looks
    assert single <= 2 * looks + READS_OF_A_TRIMMED_JOB * jobs * trimmed
    assert calls.pop("REQUEST_PARTITION_INFO") <= whole + single + 2 * looks
    assert sum(n for name, n in calls.items() if not SLURMS_OWN.match(name)) <= 2 * looks
