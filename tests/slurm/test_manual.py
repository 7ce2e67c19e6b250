"""The manual's commands, as they are written, on a live cluster."""

import re

import pytest

from gputrim.sandbox.slurm_conf import ClusterSpec, NodeSpec
from gputrim.sandbox.waiting import wait_for
from support.manual import blocks, examples
from support.slurm_jobs import submit_trimmed, train
from support.wheel import ROOT

SPEC = ClusterSpec(nodes=[NodeSpec("n1")])
EXAMPLES = sorted(examples("slurm"), key=lambda example: example.command == "slurm uninstall")


@pytest.fixture(scope="module")
def job(cluster, site):
    """It runs, after one that has ended."""
    cluster.wait_until_ended(submit_trimmed(cluster, "ended", train()))
    job = submit_trimmed(cluster, "running", train(seconds=900))
    wait_for("accounting", lambda: {"State": "RUNNING"} in cluster.attempts(job, "State"))
    wait_for("the service to see it", lambda: f'"{job}"' in site.gputrim("top", "--json"))
    return job


def test_the_export_for_another_machine_can_be_audited(cluster, site, job):
    [export] = (text for text in blocks(ROOT / "docs/history.md", "sh") if "sacct -" in text)
    cluster.run("sh", "-c", export)
    assert "2 jobs ran, 2 with GPUs" in site.gputrim("audit", "history.txt")


@pytest.mark.parametrize("example", EXAMPLES, ids=str)
def test_an_example_runs(cluster, job, example):
    line = re.sub(r"(?<=^gputrim )(report|why|keep) (JOB|\d+)", rf"\1 {job}", example.line)
    is_for_users = example.command in ("report", "why", "keep", "usage", "top")
    done = cluster.run("sh", "-c", line, user="alice" if is_for_users else None, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout or "Wrote" in done.stderr
