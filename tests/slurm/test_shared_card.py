"""One card, from a workload's first run to its sharing, its overrun and its rerun."""

import json

import pytest

from gputrim.common.records.jobs import State
from gputrim.sandbox.slurm_conf import ClusterSpec, NodeSpec
from gputrim.sandbox.waiting import wait_for
from support.slurm_jobs import (
    WHILE_TRIMMED,
    history,
    output,
    submit_trimmed,
    train,
    wait_for_file,
)

SPEC = ClusterSpec(nodes=[NodeSpec("n1", gpus=3)])
RERUN = [("REQUEUED", "shard"), ("COMPLETED", "gpu")]
# Claims memory, says so, and holds it until it is told to go on.
HOLD = """python -c '
import os, sys, time
from gputrim.sandbox.gpu import SimulatedGpu
gpu = SimulatedGpu.visible()[0]
gpu.allocate(int(sys.argv[1]))
open("holds-" + os.environ["SLURM_JOB_ID"], "w").close()
while "SLURM_SHARDS_ON_NODE" in os.environ and not os.path.exists(sys.argv[2]):
    gpu.compute(float(sys.argv[3]))
    time.sleep(0.05)
' """


@pytest.fixture(autouse=True)
def no_rerun_in_flight(cluster, site):
    """While a user has one, nothing else of theirs is trimmed."""
    probe = cluster.write_script("probe.sh", "#GPUTRIM gpu-memory=1G")
    for user in ("alice", "bob"):
        wait_for("trimming", lambda user=user: "given" in dry_run(cluster, probe, user))


def dry_run(cluster, script, user="alice"):
    return cluster.run("sbatch", "--test-only", "--gres=gpu:1", script, user=user).stderr


def runs_of(site, job, count):
    def closed():
        runs = [run for run in site.wait_for_runs(1) if run.job.id == job]
        return len(runs) == count and sorted(runs, key=lambda run: run.job.started_at)

    return wait_for(f"the runs of job {job}", closed, every_s=0.3)


def test_a_light_job_is_learned_shared_reported_and_rerun_when_it_grows(cluster, site):
    (cluster.work / "settings").write_text("6144")
    script = cluster.write_script("train.sh", train('"$(cat settings)"', 0.2, 4))

    def sbatch(script=script):
        done = cluster.run("sbatch", "--parsable", "--gres=gpu:1", script, user="alice")
        return done.stdout.strip(), done.stderr

    lessons = [sbatch() for _ in range(3)]
    assert [said for _, said in lessons] == [""] * 3
    wait_for("gputrim to learn", lambda: "given" in dry_run(cluster, script), every_s=0.5)
    assert [history(cluster, job) for job, _ in lessons] == [[("COMPLETED", "gpu")]] * 3
    assert dry_run(cluster, script, "bob").count("gputrim") == 0
    opted_out = cluster.write_script("off.sh", "#GPUTRIM off\n" + script.read_text())
    assert dry_run(cluster, opted_out).count("gputrim") == 0

    (job, said), (neighbour, _) = sbatch(), sbatch()
    [line] = said.splitlines()
    assert "asked for 1 GPU, given" in line and "3 earlier runs used 6 GiB" in line
    assert "#GPUTRIM off" in line
    [run], [beside] = runs_of(site, job, 1), runs_of(site, neighbour, 1)
    assert history(cluster, job) == [("COMPLETED", "shard")]
    assert run.job.slots == beside.job.slots and run.usage.shared
    assert run.usage.peak_gpu_memory_mib == 6144  # its own, not the card's
    report = site.gputrim("report", job, user="alice")
    assert all(word in report for word in ("6 GiB", "Busy", "GPU-hours", "USD"))
    why = json.loads(site.gputrim("why", job, "--json", user="alice"))
    assert '"predicted_gpu_memory_mib": 6144' in json.dumps(why)

    # Its settings are edited, which the submission does not show.
    (cluster.work / "settings").write_text("80000")
    grown, said = sbatch()
    assert "given" in said
    first, second = runs_of(site, grown, 2)
    assert history(cluster, grown) == RERUN
    assert (first.job.state, second.job.is_rerun) == (State.OUT_OF_GPU_MEMORY, True)
    wait_for("trimming to stop", lambda: "given" not in dry_run(cluster, script))


def test_the_job_that_overran_gives_way_even_if_its_script_exits_0(cluster, site):
    modest = submit_trimmed(cluster, "modest", HOLD + "2000 done 0.05", user="bob")
    quiet = submit_trimmed(cluster, "quiet", HOLD + "1000 done 0", user="bob")
    for job in (modest, quiet):
        wait_for_file(cluster, f"holds-{job}")
    greedy = submit_trimmed(cluster, "greedy", HOLD + "76000 never 0; true")
    cluster.wait_until_ended(greedy)
    (cluster.work / "done").touch()
    [busy], [idle] = runs_of(site, modest, 1), runs_of(site, quiet, 1)

    assert history(cluster, greedy) == RERUN
    assert "outgrew its share" in output(cluster, greedy, f".trimmed-{greedy}")
    assert history(cluster, modest) == history(cluster, quiet) == [("COMPLETED", "shard")]
    assert (busy.usage.peak_gpu_memory_mib, idle.usage.peak_gpu_memory_mib) == (2000, 1000)
    assert busy.usage.mean_busy > 0 and idle.usage.mean_busy == 0


def test_a_job_harmed_by_its_neighbour_reruns_ahead_of_later_jobs(cluster, site):
    """The neighbour chose shards itself, so it has no rerun to fall back on and is not stopped."""
    wrap = f"--wrap={HOLD} 80000 enough 0"
    hog = cluster.sbatch("--gres=shard:1", wrap, user="bob")
    others = cluster.sbatch("--gres=gpu:2", "--wrap=sleep 600", user="bob")
    wait_for_file(cluster, f"holds-{hog}")
    body = f"{WHILE_TRIMMED} until [ -e go ]; do sleep 0.1; done; {train(4000, seconds=0.2)}"
    harmed = submit_trimmed(cluster, "harmed", "touch started; " + body)
    wait_for_file(cluster, "started")
    later = [cluster.sbatch("--gres=gpu:1", "--wrap=true") for _ in range(2)]
    cluster.run("scontrol", "update", f"JobId={later[0]}", "SiteFactor=333")
    (cluster.work / "go").touch()

    def waits_for_a_card():
        [row] = cluster.queue("RestartCnt", "Reason", jobs=harmed)
        return row["RestartCnt"] == "1" and row["Reason"] in ("Resources", "Priority")

    wait_for("the rerun to queue", waits_for_a_card)
    (cluster.work / "enough").touch()
    cluster.wait_until_ended(harmed, hog, *later)
    cluster.run("scancel", others)

    assert history(cluster, harmed) == RERUN
    assert history(cluster, hog) == [("COMPLETED", "shard")]
    rerun_end = int(cluster.attempts(harmed, "End")[-1]["End"])
    assert all(int(cluster.attempts(job, "Start")[0]["Start"]) >= rerun_end for job in later)


def test_memory_left_by_an_orphan_is_not_charged_to_the_next_job(cluster, site):
    cluster.cancel_all()
    variables = [f"GPUTRIM_SIMULATED_GPUS={cluster.cards('n1')}", "CUDA_VISIBLE_DEVICES=0"]
    # Its environment names the next job, which proves nothing.
    upcoming = str(int(cluster.sbatch("--wrap=true")) + 1)
    variables += [f"SLURM_JOB_ID={upcoming}", "SLURM_SHARDS_ON_NODE=1"]
    cluster.start("orphan", "env", *variables, "sh", "-c", f"exec {HOLD} 30000 never 0")
    wait_for_file(cluster, f"holds-{upcoming}")
    job = cluster.sbatch("--gres=gpu:1", f"--wrap={train(5000, seconds=3)}")
    [run] = runs_of(site, job, 1)
    cluster.stop("orphan")
    assert (job, run.usage.peak_gpu_memory_mib) == (upcoming, 5000)
