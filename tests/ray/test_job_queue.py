"""`gputrim ray submit`."""

import json
import re

import pytest

from gputrim.common.errors import GputrimError
from gputrim.common.service.client import ServiceClient
from gputrim.ray_integration.admission.messages import JOBS_PATH
from gputrim.sandbox.waiting import wait_for
from support.manual import examples

SETTINGS = {
    "rightsize": {"mode": "observe"},
    "fair_share": {"max_jobs": 1, "accounts": {"capped": {"max_gpus": 1}}},
}
ENVIRONMENT = {"RAY_JOB_START_TIMEOUT_SECONDS": "20"}  # less than the standby waits


def submit(cluster, *arguments):
    return cluster.run("gputrim", "ray", "submit", "--account", "capped", *arguments)


def enqueue(cluster, *arguments):
    return json.loads(submit(cluster, "--no-wait", "--json", *arguments).stdout)["id"]


def status(site, job_id):
    return ServiceClient(site.config).get(JOBS_PATH, job=job_id)


def until(path):
    return "--", "sh", "-c", f"touch {path}.started; until [ -e {path} ]; do sleep 0.1; done"


def test_the_manuals_examples_run(cluster, site, tmp_path):
    (tmp_path / "train.py").write_text("print('trained')")
    wait, no_wait, cancel = (f"cd {tmp_path} && {example.line}" for example in examples("ray"))
    assert "trained" in cluster.run("sh", "-c", wait).stdout
    enqueue(cluster, *until(tmp_path / "ahead"))  # so that the next one is still there to cancel
    wait_for("the job ahead", (tmp_path / "ahead.started").exists)
    job_id = re.compile(r"gputrim_\w+")
    queued = job_id.search(cluster.run("sh", "-c", no_wait).stdout)[0]
    assert "cancelled" in cluster.run("sh", "-c", job_id.sub(queued, cancel)).stdout
    (tmp_path / "ahead").touch()


def test_a_queued_job_and_its_files_survive_a_restart(cluster, site, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "run.sh").write_text(f'echo "$1" >{tmp_path}/second')
    enqueue(cluster, "--gpus", "1", *until(tmp_path / "first"))
    wait_for("the first job", (tmp_path / "first.started").exists)
    in_project = ("--working-dir", str(tmp_path / "project"))
    second = enqueue(cluster, "--gpus", "1", *in_project, "--", "sh", "run.sh", "a b; $HOME")
    (tmp_path / "project" / "run.sh").unlink()

    site.kill("service")
    site.start_service()
    assert "account capped's quota of 1 GPU" in status(site, second)["reason"]
    (tmp_path / "first").touch()
    output = tmp_path / "second"
    assert (
        wait_for("the second job", lambda: output.exists() and output.read_text()) == "a b; $HOME\n"
    )


def test_a_burst_of_jobs_without_gpus_takes_turns(cluster, site, tmp_path):
    enqueue(cluster, *until(tmp_path / "first"))
    second = enqueue(cluster, "--", "true")
    wait_for("the first job", (tmp_path / "first.started").exists)
    assert status(site, second)["stage"] == "queued"
    assert "cancelled" in submit(cluster, "--cancel", second).stdout
    (tmp_path / "first").touch()


def test_an_admitted_jobs_tasks_are_not_gated_and_its_exit_code_comes_back(cluster, site):
    """The job holds the whole quota, so a gated task would never start."""
    program = "import ray; print(ray.get(ray.remote(num_gpus=1)(lambda: 6 * 7).remote())); exit(3)"
    with pytest.raises(GputrimError, match=r"(?s)\n42\n.*exit code 3"):
        submit(cluster, "--task-gpus", "1", "--", "python", "-c", program)


def test_a_job_that_could_never_start_is_refused(cluster, site):
    with pytest.raises(GputrimError, match="more than account capped's whole quota of 1 GPU"):
        submit(cluster, "--gpus", "2", "--", "true")


def test_with_no_service_every_job_still_runs_once(cluster, site, tmp_path):
    """One is queued behind a quota, one waits in Ray past its patience, and one comes later."""
    both_cards = ("--account", "free", "--gpus", "2")
    ran = {name: tmp_path / name for name in ("pending", "queued", "cancelled")}

    def once(name):
        return "--", "sh", "-c", f"echo ran >>{ran[name]}"

    enqueue(cluster, *both_cards, *until(tmp_path / "wide"))
    wait_for("the wide job", (tmp_path / "wide.started").exists)
    enqueue(cluster, "--gpus", "1", *until(tmp_path / "narrow"))
    wait_for("the narrow job", (tmp_path / "narrow.started").exists)
    cancelled = enqueue(cluster, *both_cards, *once("cancelled"))
    wait_for("its turn", lambda: status(site, cancelled)["stage"] == "pending")
    assert "cancelled" in submit(cluster, "--cancel", cancelled).stdout
    pending = enqueue(cluster, *both_cards, *once("pending"))
    wait_for("its turn", lambda: status(site, pending)["stage"] == "pending")
    queued = enqueue(cluster, "--task-gpus", "1", *once("queued"))
    assert status(site, queued)["stage"] == "queued"

    site.kill("service")
    done = submit(cluster, "--task-gpus", "2", "--", "echo", "it ran")
    assert "it ran" in done.stdout
    assert "straight to Ray" in done.stderr
    wait_for("the queued job", ran["queued"].exists)
    (tmp_path / "wide").touch()
    wait_for("the pending job", ran["pending"].exists)

    site.start_service()
    for job_id in (pending, queued):
        wait_for("its stage", lambda job_id=job_id: status(site, job_id)["stage"] == "submitted")
    assert [path.read_text() for path in ran.values() if path.exists()] == ["ran\n"] * 2
    assert not ran["cancelled"].exists()
