"""The Scheduler and its clients, with no service, on each Slurm release that is here."""

import pickle
import subprocess
import time
from dataclasses import replace
from signal import Signals

import pytest

from gputrim.common.records.decisions import Action, Decision, Mode, Policy
from gputrim.common.records.jobs import Kind, Slot, State
from gputrim.common.scheduler import SchedulerUnavailableError
from gputrim.sandbox.waiting import wait_for
from gputrim.slurm_integration.client import CommandLineClient
from gputrim.slurm_integration.commands import SlurmCommands
from gputrim.slurm_integration.scheduler import SlurmScheduler
from support.slurm_jobs import history, output, wait_for_file

SLEEP = '--wrap=touch "started-$SLURM_JOB_ID"; sleep 600'


@pytest.fixture(params=["cluster", "old_cluster"])
def slurm(request):
    cluster = request.getfixturevalue(request.param)
    yield cluster
    cluster.cancel_all()


@pytest.fixture(params=["commands", "pyslurm"])
def client(request, slurm):
    if request.param == "commands":
        return CommandLineClient(slurm.commands)
    pytest.importorskip("pyslurm", reason="pyslurm builds only against Slurm 25.11")
    if slurm.version != (25, 11):
        pytest.skip("pyslurm was built for another Slurm release")
    return ClientInside(slurm)


class ClientInside:
    """A library must run in the cluster's own network, so each call is a process there."""

    CALL = """
import pickle, pyslurm, sys
from gputrim.slurm_integration.commands import SlurmCommands
from gputrim.slurm_integration.pyslurm_client import PyslurmClient
method, arguments = pickle.load(sys.stdin.buffer)
pickle.dump(getattr(PyslurmClient(SlurmCommands(), pyslurm), method)(*arguments), sys.stdout.buffer)
"""

    def __init__(self, cluster):
        self._command = cluster.jail.command("python", "-c", self.CALL)

    def __getattr__(self, method):
        return lambda *arguments: pickle.loads(
            subprocess.check_output(self._command, input=pickle.dumps((method, arguments)))
        )


@pytest.fixture
def scheduler(slurm):
    return SlurmScheduler(CommandLineClient(slurm.commands))


def look(scheduler, where, ready=lambda jobs: True, since=None):
    """One list of the snapshot, by the ids that people type, once it is ready."""

    def listed():
        snapshot = scheduler.snapshot(since or time.time() - 600)
        jobs = {job.display_id: job for job in getattr(snapshot, where)}
        return ready(jobs) and jobs

    return wait_for(f"the {where} jobs", listed, every_s=0.3)


def decision(action, job, **fields):
    return Decision(
        policy=Policy.IDLE,
        action=action,
        job=job,
        at=0,
        mode=Mode.ENFORCE,
        **{"reason": ""} | fields,
    )


def test_clients_read_and_change_exactly_the_records_named(slurm, client):
    name = "a|b\nJobId=1 gputrim:trimmed;ticket=1"
    plain = slurm.sbatch("--hold", "--gres=gpu:a100:2", "-t90", "-J", name, "--wrap=true")
    array = slurm.sbatch("--hold", "--gpus=1", "--array=0-8:2%2", "--wrap=true", user="bob")
    slurm.run("scontrol", "update", f"JobId={array}_0", "TimeLimit=5")
    records = {r.label: r for r in client.queue() if r.state == "PENDING"}
    assert records.keys() == {plain, f"{array}_0", f"{array}_[2,4,6,8]"}
    first = records[plain]
    assert (first.name, first.user, first.time_limit_s, first.marker) == (name, "alice", 5400, None)
    assert (first.tres.gpus, first.tres.gpu_type, first.requeueable) == (2, "a100", True)
    assert [record.label for record in client.queue([array])] == [f"{array}_[2,4,6,8]"]
    assert client.queue(["99999"]) == []

    gone = replace(first, id="99999")
    changed = [first, gone, records[f"{array}_[2,4,6,8]"]]
    assert client.update(changed, {"TimeLimit": "7"}) == [True, False, True]
    limits = {r.label: r.time_limit_s for r in client.queue() if r.state == "PENDING"}
    assert limits == {plain: 420, f"{array}_0": 300, f"{array}_[2,4,6,8]": 420}
    assert client.update([first, gone], {"SiteFactor": "9"}) == [True, False]


def test_every_way_to_ask_is_counted_from_what_slurm_allocated(slurm, scheduler):
    wide = slurm.sbatch("--nodes=2", "--gpus-per-node=1", SLEEP)
    look(scheduler, "running", lambda jobs: wide in jobs)
    forged = f"x\nJobId={wide} JobName=y Nodes=n1 CPU_IDs=0 Mem=1 GRES=gpu:1(IDX:1) MinCPUsNode=1"
    shard = slurm.sbatch("--gres=shard:20", "-w", "n1", f"--comment={forged}", "-J", forged, SLEEP)
    by_job = slurm.sbatch("--gpus=1", "-w", "n2", SLEEP, user="bob")
    waiting = slurm.sbatch("--gres=gpu:2", SLEEP)
    held = slurm.sbatch("--gpus-per-task=1", "-n1", "--hold", SLEEP)
    slurm.sbatch(SLEEP)

    look(scheduler, "running", lambda jobs: len(jobs) == 3)
    snapshot = SlurmScheduler(scheduler.client).snapshot(time.time())
    assert {job.id: (job.held.gpus, job.slots) for job in snapshot.running} == {
        wide: (2, (Slot("n1", 0), Slot("n2", 0))),  # n2 has no process of it
        shard: (0.25, (Slot("n1", 1),)),
        by_job: (1, (Slot("n2", 1),)),
    }
    assert {job.id: job.blocked for job in snapshot.pending} == {waiting: False, held: True}
    assert [(node.name, node.free_gpus) for node in snapshot.nodes] == [("n1", 0), ("n2", 0)]
    assert all(node.shareable == (slurm.version >= (24, 11)) for node in snapshot.nodes)
    assert snapshot.accounts["bio"].parent == "root"


def test_a_component_of_a_heterogeneous_job_is_not_offered_for_release(slurm, scheduler):
    slurm.sbatch("--hold", "--gres=gpu:1", ":", "--gres=gpu:1", SLEEP)
    slurm.sbatch("--hold", "--gres=gpu:1", SLEEP)
    jobs = sorted(look(scheduler, "pending").values(), key=lambda job: int(job.id))
    assert [job.holds_state for job in jobs] == [True, True, False]


def test_a_decision_reaches_one_attempt_of_one_task(slurm, scheduler):
    array = slurm.sbatch("--gres=gpu:1", "--array=0-2", SLEEP)
    before = look(scheduler, "running", lambda jobs: len(jobs) == 3)
    first, last = before[f"{array}_0"], before[f"{array}_2"]
    assert last.id == array  # so its raw id would name the whole array
    for job in before.values():
        wait_for_file(slurm, f"started-{job.id}")

    warning = decision(Action.WARN, last, reason="idle \x1b[2J for 1h")
    assert scheduler.apply([warning]) == [True]
    wait_for("the warning", lambda: r"gputrim: idle \x1b[2J for 1h" in output(slurm, f"{array}_2"))
    assert output(slurm, f"{array}_0") == ""

    wait_for("a later second", lambda: time.time() > first.started_at + 1)
    slurm.run("scontrol", "requeue", f"{array}_0")
    look(scheduler, "pending", lambda jobs: f"{array}_0" in jobs)
    slurm.run("scontrol", "update", f"JobId={array}_0", "StartTime=now+2")
    look(scheduler, "running", lambda jobs: f"{array}_0" in jobs)
    releases = [decision(Action.RELEASE, job) for job in (first, last)]
    assert scheduler.apply(releases) == [False, True]

    ended = look(scheduler, "ended", lambda jobs: {f"{array}_0", f"{array}_2"} <= jobs.keys())
    assert (ended[f"{array}_0"].key, ended[f"{array}_0"].state) == (first.key, State.INTERRUPTED)
    assert ended[f"{array}_2"].state is State.CANCELLED
    assert look(scheduler, "running").keys() == {f"{array}_0", f"{array}_1"}

    summary = decision(Action.REPORT, ended[f"{array}_2"], reason="it used nothing")
    wait_for("the summary", lambda: scheduler.apply([summary]) == [True])
    assert output(slurm, f"{array}_2").endswith("gputrim: it used nothing\n")


def test_a_job_gets_the_signal_that_it_asked_for_before_release(slurm, scheduler):
    body = "#SBATCH --signal=B:USR1@60\ntrap 'touch saved' USR1; touch trapping\n"
    script = slurm.write_script("saves.sh", body + "while :; do sleep 1; done")
    job_id = slurm.sbatch("--gres=gpu:1", script)
    wait_for_file(slurm, "trapping")
    job = look(scheduler, "running")[job_id]
    assert scheduler.apply([decision(Action.RELEASE, job)]) == [False]
    assert look(scheduler, "running")[job_id].wants_checkpoint
    assert scheduler.apply([decision(Action.CHECKPOINT, job)]) == [True]
    wait_for_file(slurm, "saved")
    assert scheduler.apply([decision(Action.RELEASE, job)]) == [True]
    slurm.wait_until_ended(job_id)
    assert history(slurm, job_id) == [("CANCELLED", "gpu")]


def offsets_of(jobs):
    return {job.id: job.priority_offset for job in jobs}


def test_calls_do_not_grow_with_the_number_of_jobs(slurm, scheduler, monkeypatch):
    slurm.sbatch("--nodes=2", "--gres=gpu:2", SLEEP)
    look(scheduler, "running")
    slurm.run(
        "sh", "-c", "for i in $(seq 30); do sbatch --gres=gpu:1 --wrap=true; done", user="bob"
    )
    slurm.sbatch("--gres=gpu:1", "--array=1-200", "--wrap=true")
    calls, run = [], SlurmCommands.run
    monkeypatch.setattr(SlurmCommands, "run", lambda s, *a: calls.append(a[0]) or run(s, *a))
    pending = scheduler.snapshot(time.time()).pending
    offsets = {job.id: -50 if place % 2 else 70 for place, job in enumerate(pending)}
    changes = [decision(Action.PRIORITIZE, j, priority_offset=offsets[j.id]) for j in pending]
    assert scheduler.apply(changes) == [True] * 31
    assert calls == ["sacct", "squeue", "scontrol", "sprio", "squeue", "scontrol", "scontrol"]
    look(scheduler, "pending", lambda jobs: offsets == offsets_of(jobs.values()))


def test_without_accounting_the_controller_still_tells_what_ended(cluster):
    scheduler = SlurmScheduler(CommandLineClient(replace(cluster.commands, timeout_s=20)))
    cluster.stop("slurmdbd", Signals.SIGKILL)
    cluster.run("srun", "--gres=gpu:1", "--job-name=alone", "false", user="alice", check=False)
    ended = look(scheduler, "ended", lambda jobs: any(j.name == "alone" for j in jobs.values()))
    [job] = (job for job in ended.values() if job.name == "alone")
    assert (job.state, job.kind) == (State.FAILED, Kind.INTERACTIVE)
    assert not scheduler.snapshot(0).ended_complete
    cluster.start("slurmdbd")
    wait_for("accounting", lambda: scheduler.snapshot(time.time() - 60).ended_complete)

    cluster.signal("slurmctld", Signals.SIGSTOP)
    with pytest.raises(SchedulerUnavailableError, match="no answer"):
        SlurmScheduler(CommandLineClient(replace(cluster.commands, timeout_s=1))).snapshot(0)
    cluster.signal("slurmctld", Signals.SIGCONT)
