import json

from gputrim.sandbox.slurm_conf import ClusterSpec, NodeSpec
from gputrim.sandbox.waiting import wait_for

SPEC = ClusterSpec(nodes=(NodeSpec("n1", gpus=1),))


def site_factors(cluster):
    rows = cluster.run("sprio", "--noheader", "--format=%i %S").stdout.splitlines()
    return {job: int(factor) for job, factor in map(str.split, rows)}


def test_a_short_job_is_lifted_over_a_long_one_and_a_sharer_is_not(cluster, site):
    holder = cluster.sbatch("--gres=gpu:1", "--wrap=sleep 600")
    wait_for("the GPU to be taken", lambda: cluster.queue("State") == [{"State": "RUNNING"}])
    long = cluster.sbatch("--gres=gpu:1", "--time=9:00:00", "--wrap=sleep 1")
    sharer = cluster.sbatch("--gres=shard:8", "--time=1", "--wrap=sleep 1")
    short = cluster.sbatch("--gres=gpu:1", "--time=1", "--job-name=a|b\nc", "--wrap=sleep 1 | cat")
    expected = {long: 100, sharer: 100, short: 1000}
    wait_for("the boosts", lambda: site_factors(cluster) == expected)

    # Cancelled in its first second, it would read as a job that never ran.
    wait_for(
        "a second's use", lambda: cluster.queue("TimeUsed", jobs=holder)[0]["TimeUsed"] != "0:00"
    )
    cluster.run("scancel", holder)
    cluster.wait_until_ended(long, sharer, short)
    starts = [int(cluster.attempts(job, "Start")[0]["Start"]) for job in (short, long, sharer)]
    assert starts == sorted(set(starts))

    audit = json.loads(site.gputrim("audit", "--json", "--shards-per-gpu=80"))
    assert (audit["jobs"], audit["gpu_jobs"], audit["warnings"]) == (4, 4, [])
