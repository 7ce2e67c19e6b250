"""Trimming loses no job. The scenarios run side by side, with the service down throughout."""

from types import SimpleNamespace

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
    wait_for_file,
)

SPEC = ClusterSpec(
    nodes=[NodeSpec(name, gpus=4) for name in ("n1", "n2")],
    extra_conf="DefCpuPerGPU=2\nDefMemPerGPU=4000",
)
RERUN = [("REQUEUED", "shard"), ("COMPLETED", "gpu")]
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"


@pytest.fixture(scope="module")
def jobs(cluster, site):
    def trimmed(name, body, *options):
        return submit_trimmed(cluster, name, body, "--time=20", *options)

    def after(dependency, *options):
        return cluster.sbatch(f"--dependency={dependency}", *options, "--wrap=echo ran")

    cluster.run("scontrol", "update", "PartitionName=gpu", "State=DOWN")
    (cluster.work / "secret").write_text(f"for root alone: {OUT_OF_MEMORY}\n")
    (cluster.work / "secret").chmod(0o600)
    fails = f'echo "attempt ${{SLURM_RESTART_COUNT:-0}}"; {WHILE_TRIMMED} exit 1'
    hangs = f'{WHILE_TRIMMED} {{ touch "started-$SLURM_JOB_ID"; sleep 600; }}'
    task_fails = f'[ "$SLURM_ARRAY_TASK_ID" != {{}} ] || {WHILE_TRIMMED} exit 1'
    swap = 'ln -sf secret "slurm-$SLURM_JOB_ID.out"'
    j = SimpleNamespace(
        timeout=trimmed("timeout", hangs),
        cancelled=trimmed("cancelled", f"echo '{OUT_OF_MEMORY}'; {hangs}"),
        signalled=trimmed("signalled", hangs),
        exit_1=trimmed("exit_1", fails),
        exit_0=trimmed("exit_0", f"{WHILE_TRIMMED} echo '{OUT_OF_MEMORY}' >&2", "--error=e-%j"),
        fine=trimmed("fine", "echo fine $XLA_PYTHON_CLIENT_PREALLOCATE"),
        capped=trimmed("capped", f"echo cap=$XLA_PYTHON_CLIENT_PREALLOCATE; {fails}"),
        broken=trimmed("broken", "exit 3"),
        odd_name=trimmed("odd", fails, "--job-name=a b;$(touch run)", "-o", "%x-%N-%5j-%u%%.log"),
        latin=trimmed("latin", fails, "--output=caf\udce9-%j"),
        no_output=trimmed("no_output", fails, "--output=/dev/null"),
        array=trimmed("array", task_fails.format(1), "--array=0-3%2"),
        last_task=trimmed("last_task", task_fails.format(2), "--array=0-2"),
        bad_array=trimmed("bad_array", '[ "$SLURM_ARRAY_TASK_ID" != 1 ]', "--array=0-2"),
        swapped=trimmed("swapped", swap),
        swapped_fails=trimmed("swapped_fails", f"{WHILE_TRIMMED} {{ {swap}; exit 1; }}"),
        untrimmed=cluster.sbatch("--gres=gpu:1", "--wrap=exit 1"),
        own_shards=cluster.sbatch("--gres=shard:4", "--wrap=exit 1"),
    )
    strict = "--kill-on-invalid-dep=yes"
    j.after_ok = after(f"afterok:{j.exit_1}")
    j.after_ok_strict = after(f"afterok:{j.timeout}", strict)
    j.after_any = after(f"afterany:{j.exit_1}")
    j.after_not_ok = after(f"afternotok:{j.exit_1}", strict)
    j.after_array = after(f"afterok:{j.array},afterok:{j.fine}", strict)
    j.after_last_task = after(f"afterok:{j.last_task}")
    j.after_array_not_ok = after(f"afternotok:{j.array}", strict)
    j.after_bad_array = after(f"afterok:{j.bad_array}", strict)
    j.after_bad_array_not_ok = after(f"afternotok:{j.bad_array}", strict)
    cluster.stop("service")
    cluster.run("scontrol", "update", "PartitionName=gpu", "State=UP")

    for job in (j.timeout, j.cancelled, j.signalled):
        wait_for_file(cluster, f"started-{job}")
    cluster.run("scontrol", "update", f"JobId={j.timeout}", "EndTime=now+2")
    cluster.run("scancel", j.cancelled, user="alice")
    cluster.run("scancel", "--full", "--signal=TERM", j.signalled, user="alice")
    cluster.wait_until_ended(*vars(j).values())
    return j


@pytest.mark.parametrize("name", ["exit_1", "exit_0", "timeout", "odd_name", "no_output"])
def test_a_trimmed_job_that_goes_wrong_runs_again_as_requested(cluster, jobs, name):
    job = getattr(jobs, name)
    assert history(cluster, job) == RERUN
    rerun = cluster.attempts(job, "Timelimit", "AllocTRES")[-1]
    assert rerun["Timelimit"] == "00:20:00"
    assert {"cpu=2", "mem=4000M", "gres/gpu=1"} <= set(rerun["AllocTRES"].split(","))


def test_the_rerun_does_not_sit_out_slurms_two_minute_pause(cluster, jobs):
    requeued = cluster.attempts(jobs.exit_1, "Submit", "Eligible")[-1]
    assert int(requeued["Eligible"]) - int(requeued["Submit"]) < 100


def test_the_first_output_survives_and_both_tell_the_owner(cluster, jobs):
    job = jobs.exit_1
    first, second = output(cluster, job, f".trimmed-{job}"), output(cluster, job)
    assert first.startswith("attempt 0\n") and "failed while trimmed" in first
    assert second.startswith("attempt 1\n") and f"slurm-{job}.out.trimmed-{job}" in second
    assert (cluster.work / f"slurm-{job}.out.trimmed-{job}").stat().st_uid == 52001


def test_notices_stay_out_of_a_separate_standard_output(cluster, jobs):
    job = jobs.exit_0
    assert output(cluster, job) == ""
    kept = (cluster.work / f"e-{job}.trimmed-{job}").read_text()
    assert OUT_OF_MEMORY in kept and "ran out of GPU memory" in kept


def test_output_patterns_are_expanded_and_never_run(cluster, jobs):
    job = jobs.odd_name
    kept = cluster.work / f"a b;$(touch run)-localhost-{job:0>5}-alice%.log.trimmed-{job}"
    assert kept.read_text().startswith("attempt 0\n")
    assert not (cluster.work / "run").exists()
    assert (cluster.work / f"caf\udce9-{jobs.latin}.trimmed-{jobs.latin}").exists()  # not UTF-8


def test_pool_caps_apply_only_while_trimmed(cluster, jobs):
    assert output(cluster, jobs.capped, f".trimmed-{jobs.capped}").startswith("cap=false\n")
    assert output(cluster, jobs.capped).startswith("cap=\n")


def test_a_good_run_is_left_alone(cluster, jobs):
    assert history(cluster, jobs.fine) == [("COMPLETED", "shard")]
    assert [path.name for path in cluster.work.glob(f"slurm-{jobs.fine}.*")] == [
        f"slurm-{jobs.fine}.out"
    ]


def test_nothing_reruns_twice(cluster, jobs):
    assert history(cluster, jobs.broken) == [("REQUEUED", "shard"), ("FAILED", "gpu")]


def test_a_job_that_its_owner_stopped_never_reruns(cluster, jobs):
    assert history(cluster, jobs.cancelled) == [("CANCELLED", "shard")]
    assert len(history(cluster, jobs.signalled)) == 1


def test_jobs_that_gputrim_did_not_trim_never_rerun(cluster, jobs):
    assert history(cluster, jobs.untrimmed) == [("FAILED", "gpu")]
    assert history(cluster, jobs.own_shards) == [("FAILED", "shard")]


@pytest.mark.parametrize(("name", "task", "tasks"), [("array", 1, 4), ("last_task", 2, 3)])
def test_only_the_task_that_failed_reruns(cluster, jobs, name, task, tasks):
    rows = cluster.attempts(getattr(jobs, name), "JobID", "State")
    assert [r["JobID"] for r in rows if r["State"] != "COMPLETED"] == [
        f"{getattr(jobs, name)}_{task}"
    ]
    assert len(rows) == tasks + 1


@pytest.mark.parametrize(
    ("dependant", "parent"),
    [
        ("after_ok", "exit_1"),
        ("after_any", "exit_1"),
        ("after_ok_strict", "timeout"),
        ("after_array", "array"),
        ("after_last_task", "last_task"),
        ("after_bad_array_not_ok", "bad_array"),
    ],
)
def test_dependants_wait_for_the_rerun(cluster, jobs, dependant, parent):
    [ran] = cluster.attempts(getattr(jobs, dependant), "State", "Start")
    assert ran["State"] == "COMPLETED"
    attempts = cluster.attempts(getattr(jobs, parent), "End", "AdminComment")
    reruns = [row for row in attempts if "gputrim:rerun" in row["AdminComment"]]
    assert int(ran["Start"]) >= max(int(row["End"]) for row in reruns)


@pytest.mark.parametrize("dependant", ["after_not_ok", "after_array_not_ok", "after_bad_array"])
def test_dependants_go_by_the_reruns_result(cluster, jobs, dependant):
    assert final_state(cluster, getattr(jobs, dependant)) == "CANCELLED"


def test_files_are_touched_only_with_the_owners_rights(cluster, jobs):
    """Both jobs turn their output into a link to a file of root's that holds an error."""
    assert history(cluster, jobs.swapped) == [("COMPLETED", "shard")]
    assert history(cluster, jobs.swapped_fails)[0] == ("REQUEUED", "shard")
    assert (cluster.work / "secret").read_text() == f"for root alone: {OUT_OF_MEMORY}\n"
    copies = [path for path in cluster.work.glob("*.trimmed-*") if not path.is_symlink()]
    assert not any("for root alone" in path.read_text() for path in copies)


def test_no_node_drains_and_no_note_is_left(cluster, site, jobs):
    assert cluster.run("sinfo", "-h", "--list-reasons").stdout == ""
    assert list((site.config.run_dir / "jobs").iterdir()) == []


def test_the_service_catches_up_when_it_returns(cluster, site, jobs):
    site.start_service()
    site.wait_until_ready()
    store = Store.open(site.config)

    def runs(job):
        def both_closed():
            found = store.find_runs(job)
            return len(found) == 2 and all(run.job.ended_at for run in found) and found

        found = wait_for(f"the runs of job {job}", both_closed)
        found = sorted((run.job for run in found), key=lambda job: job.started_at)
        return [(job.state, job.trimmed, job.is_rerun) for job in found]

    rerun = (State.COMPLETED, False, True)
    assert runs(jobs.exit_0) == [(State.OUT_OF_GPU_MEMORY, True, False), rerun]
    assert runs(jobs.timeout) == [(State.TIMEOUT, True, False), rerun]
    assert runs(jobs.exit_1) == [(State.FAILED, True, False), rerun]

    def journalled():
        entries = store.journal.find([jobs.exit_0])
        return [e.decision.reason for e in entries if e.decision.action is Action.RERUN]

    [reason] = wait_for("the rerun to be journalled", journalled)
    assert "ran out of GPU memory" in reason
    store.close()
    assert "ran out of GPU memory" in site.gputrim("why", jobs.exit_0, user="alice")
    assert len(history(cluster, jobs.signalled)) == 1


def test_a_dependant_submitted_after_an_arrays_rerun_still_runs(cluster, jobs):
    late = cluster.sbatch(f"--dependency=afterok:{jobs.array}", "--wrap=true")
    cluster.wait_until_ended(late)
    assert final_state(cluster, late) == "COMPLETED"
