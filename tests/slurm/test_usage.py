"""Reports on real Slurm, against its own accounting."""

import json
import re
from collections import Counter

import pytest

from gputrim.sandbox.waiting import wait_for
from support.slurm_jobs import output, submit_trimmed, train

SETTINGS = {"report": {"append_summary": True}}
SHARDS_IN_A_CARD = 80


@pytest.fixture(scope="module")
def jobs(cluster, site):
    """Two GPUs for one, an array asked for with --gpus, and a trimmed job that has to rerun."""
    fails_once = f'{train(seconds=2)}\n[ -z "$SLURM_SHARDS_ON_NODE" ]'
    submitted = {
        "rerun": submit_trimmed(cluster, "rerun", fails_once),
        "wide": cluster.sbatch("--gres=gpu:2", "--wrap", train(busy=0.9, seconds=4)),
        "array": cluster.sbatch("--gpus=1", "--array=0-1", "--wrap", "sleep 2", user="bob"),
    }
    cluster.wait_until_ended(*submitted.values())
    return submitted


def accounted_hours(cluster, job_ids):
    hours = Counter()
    for row in cluster.attempts(",".join(job_ids), "User", "ElapsedRaw", "AllocTRES"):
        held = {kind: int(n) for kind, n in re.findall(r"gres/(\w+)=(\d+)", row["AllocTRES"])}
        cards = held.get("gpu") or held["shard"] / SHARDS_IN_A_CARD
        hours[row["User"]] += cards * int(row["ElapsedRaw"]) / 3600
    return dict(hours)


def test_usage_agrees_with_sacct_within_one_percent(cluster, site, jobs):
    expected = accounted_hours(cluster, jobs.values())

    def agrees():
        rows = json.loads(site.gputrim("usage", "--json"))["rows"]
        found = {row["name"]: row["hours"]["allocated_gpu_hours"] for row in rows}
        return sum(row["runs"] for row in rows) == 5 and found == pytest.approx(expected, rel=0.01)

    wait_for(f"usage to show {expected}", agrees)
    assert agrees()  # and it stays there, which a job that was still counted would not


def test_a_rerun_job_is_charged_for_both_attempts(cluster, site, jobs):
    def charged():
        hours = json.loads(site.gputrim("report", jobs["rerun"], "--json"))["all_runs_hours"]
        return hours and hours["rerun_gpu_hours"] and hours["allocated_gpu_hours"] == expected

    expected = pytest.approx(accounted_hours(cluster, [jobs["rerun"]])["alice"], rel=0.01)
    wait_for("both attempts", charged)


def test_the_summary_reaches_the_end_of_the_jobs_output(cluster, jobs):
    wide = jobs["wide"]
    wait_for("the summary", lambda: f"gputrim report {wide}" in output(cluster, wide))
    assert "(simulated GPUs)" in output(cluster, wide)
