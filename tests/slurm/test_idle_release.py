"""Idle release and quota notices on real Slurm, with the waits cut to seconds."""

import subprocess
import sys

import pytest

from gputrim.common.config.root import Config
from gputrim.common.findings import Verdict
from gputrim.sandbox.slurm_conf import ClusterSpec, NodeSpec
from gputrim.sandbox.waiting import wait_for
from gputrim.slurm_integration.accounting import account_tree
from gputrim.slurm_integration.doctor.fair_share import check_fair_share
from gputrim.slurm_integration.limits import read_limits
from gputrim.slurm_integration.rules import read_rules

SPEC = ClusterSpec(nodes=[NodeSpec("n1", gpus=3)])
SETTINGS = {
    "rightsize": {"mode": "observe"},
    "idle": {"never_used_after_s": 3, "abandoned_after_s": 3, "grace_s": 2, "checkpoint_s": 2},
}
# It works from the moment that it exists, however slowly Python then starts.
WORK = f"""(while :; do head -c 100000 /dev/zero >/dev/null; sleep 0.2; done) &
exec {sys.executable} -m gputrim.sandbox.workload --memory-mib 1024 --busy 0.5 --seconds 900"""


@pytest.fixture(autouse=True)
def empty_queue(cluster, site):
    yield
    cluster.cancel_all()


def states(cluster):
    return {row["JobArrayID"]: row["State"] for row in cluster.queue("JobArrayID", "State")}


def await_words(site, job, words, user="alice"):
    def told():
        done = site.cluster.run(
            sys.executable, "-m", "gputrim.cli", "why", job, user=user, check=False
        )
        return words in " ".join(done.stdout.split())

    wait_for(f"{words!r} about job {job}", told, every_s=0.5)


def test_one_idle_task_of_an_array_is_warned_signalled_and_released_once_someone_waits(
    cluster, site
):
    idle = "trap 'echo saved' USR1; sleep 900 & while :; do wait; done"
    script = cluster.write_script(
        "sweep", f'[ "$SLURM_ARRAY_TASK_ID" != 2 ] || {{ {idle}; }}\n{WORK}'
    )
    array = cluster.sbatch(
        "--array=0-2", "--gpus=1", "--signal=B:USR1", "-t60", "-o", "%a.out", script
    )
    output = cluster.work / "2.out"
    wait_for("the warning", lambda: output.exists() and "gputrim keep" in output.read_text())
    assert set(states(cluster).values()) == {"RUNNING"}

    waiter = cluster.sbatch("--gpus=1", "--wrap=true", user="bob")
    cluster.wait_until_ended(waiter)
    assert states(cluster) == {f"{array}_0": "RUNNING", f"{array}_1": "RUNNING"}
    assert "saved" in output.read_text()
    await_words(site, f"{array}_2", "another job is waiting")


def test_a_forgotten_salloc_is_released_once_its_keep_has_ended(cluster, site):
    terminal = cluster.folder / "terminal"
    command = cluster.jail.command("salloc", "--gpus=3", "sleep", "900", user="alice")
    with terminal.open("w") as output:
        salloc = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        wait_for("the warning", lambda: "gputrim keep" in terminal.read_text())
        [job] = states(cluster)
        keep = ("keep", job, "--reason", "waiting for data", "--for")
        assert "will not be released" in site.gputrim(*keep, "2h", user="alice")
        refused = cluster.run(
            sys.executable, "-m", "gputrim.cli", *keep, "0s", user="bob", check=False
        )
        assert "no GPU job" in refused.stderr
        wait_for("the withdrawal", lambda: "it is exempt" in terminal.read_text())

        waiter = cluster.sbatch("--gpus=1", "--wrap=true", user="bob")
        site.gputrim(*keep, "0s", user="alice")
        cluster.wait_until_ended(waiter)
        assert terminal.read_text().count("gputrim keep") == 2
    finally:
        salloc.kill()
        salloc.wait()


def test_the_printed_limits_make_slurm_hold_a_job_which_is_told_why(cluster, site):
    accounts = {"bio": {"max_gpus": 1, "weight": 3}, "new": {"max_gpu_memory_mib": "160G"}}
    wanted = {"accounts": accounts, "classes": {"urgent": {"rank": 5, "accounts": ["physics"]}}}
    settings = Config.model_validate({"fair_share": wanted}).fair_share

    def finding():
        rules = read_rules(cluster.commands)
        limits, tree = read_limits(cluster.commands, rules), account_tree(cluster.commands)
        [found] = check_fair_share(settings, rules, limits, tree, 81920)
        return found

    for line in finding().fix:
        cluster.run("sh", "-c", line.replace("sacctmgr", "sacctmgr -i"))
    wait_for("Slurm to take the limits", lambda: finding().verdict is Verdict.OK)

    script = cluster.write_script("work", WORK)
    first = cluster.sbatch("--gpus=1", "-t60", script, user="bob")
    wait_for("the first job", lambda: states(cluster)[first] == "RUNNING")
    second = cluster.sbatch("--gpus=1", "-t60", script, user="bob")
    reason = "account bio's quota of 1 GPU, with 1 GPU used. That should clear by"
    await_words(site, second, reason, user="bob")
