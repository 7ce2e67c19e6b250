"""Corners of the safety net that a live cluster does not reach at will."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry

from gputrim.common.records.jobs import Slot, Snapshot, State
from gputrim.common.records.samples import HostReading, NodeSample
from gputrim.common.scheduler import SchedulerUnavailableError
from gputrim.slurm_integration.client import JobRecord
from gputrim.slurm_integration.commands import SlurmCommands, SlurmRefusedError
from gputrim.slurm_integration.formats import Tres
from gputrim.slurm_integration.marker import Cause
from gputrim.slurm_integration.node_watch import NodeWatch
from gputrim.slurm_integration.safety.output import expand
from gputrim.slurm_integration.safety.rerun import cause_of, is_covered, restore
from gputrim.slurm_integration.time_limits import lengthen
from support.records import T0, job

TRIMMED = JobRecord(
    id="41",
    user="alice",
    name="train",
    state="COMPLETING",
    requeueable=True,
    submitted_at=0,
    started_at=100,
    ended_at=160,
    time_limit_s=4500,
    tres=Tres(shards=8),
    tres_per_node="gres/shard:8",
    admin_comment="ours gputrim:trimmed;ticket=1f;asked=gpu:1;given=shard:8;minutes=60;longer=75",
)


def output(exit_code="0:0", out_of_memory=False):
    return SimpleNamespace(exit_code=exit_code, reports_out_of_memory=lambda: out_of_memory)


def test_an_owner_who_edits_the_job_takes_it_over():
    assert is_covered(TRIMMED)
    assert not is_covered(replace(TRIMMED, tres_per_node="gres/shard:16"))
    assert not is_covered(replace(TRIMMED, requeueable=False))


@pytest.mark.parametrize("state", ["CANCELLED", "PREEMPTED", "NODE_FAIL", "PENDING", "RUNNING"])
def test_endings_that_trimming_cannot_cause(state):
    assert cause_of(TRIMMED, state, output(out_of_memory=True), evicted=True) is None


def test_a_signal_near_the_time_limit_is_not_taken_for_a_cancellation():
    assert cause_of(TRIMMED, "FAILED", output("0:15")) is None
    assert cause_of(TRIMMED, "FAILED", output("0:9")) is Cause.FAILED
    assert cause_of(replace(TRIMMED, ended_at=4400), "FAILED", output("0:15")) is Cause.FAILED


@pytest.mark.parametrize(
    ("accepts", "last_step"),
    [
        (lambda fields: True, {"Gres", "TimeLimit", "AdminComment"}),
        (lambda fields: "Gres" not in fields, {"AdminComment"}),
        (lambda fields: False, {"scancel", "--state=PENDING", "41"}),
    ],
)
def test_a_job_cannot_rerun_for_ever_even_if_slurm_refuses_updates(accepts, last_step):
    steps = []
    client = SimpleNamespace(
        update=lambda _, fields: [steps.append(fields) or accepts(fields)],
        commands=SimpleNamespace(run=lambda *argv: steps.append(argv)),
    )
    restore(client, TRIMMED, Cause.TIMEOUT)
    assert set(steps[-1]) == last_step
    assert steps[0]["AdminComment"].startswith("ours gputrim:rerun;")


@pytest.mark.parametrize(
    ("minutes", "restored"), [(75, "60"), (60, "60"), (1, "60"), (70, None), (None, None)]
)
def test_a_rerun_keeps_time_that_somebody_else_added(minutes, restored):
    updates = []
    client = SimpleNamespace(update=lambda _, fields: [not updates.append(fields)])
    restore(client, replace(TRIMMED, time_limit_s=minutes and minutes * 60), Cause.FAILED)
    assert [fields.get("TimeLimit") for fields in updates] == [restored]


@pytest.mark.parametrize(
    ("changes", "now", "lengthened"),
    [
        ({}, 1900, True),
        ({}, 1899, False),
        ({"state": "PENDING"}, 1900, False),
        ({"time_limit_s": 3000}, 1900, False),
        ({"tres_per_node": "gres/gpu:1"}, 1900, False),
    ],
)
def test_the_longer_limit_comes_half_way_and_only_to_an_unedited_job(changes, now, lengthened):
    updates = []
    client = SimpleNamespace(update=lambda _, fields: updates.append(fields))
    lengthen(
        client, [replace(TRIMMED, **{"state": "RUNNING", "time_limit_s": 3600} | changes)], now
    )
    assert updates == [{"TimeLimit": "75"}] * lengthened


@pytest.mark.parametrize(
    ("complaint", "is_refusal"),
    [
        ("Invalid generic resource (gres) specification", True),
        ("Slurm backup controller in standby mode", False),
        ("Rate limit exceeded, please retry later", False),
        ("Job can not be altered now, try again later", False),
        ("Message receive failure", False),
        ("Unexpected missing socket error", False),
    ],
)
def test_a_passing_fault_is_no_refusal_since_two_refusals_cancel_a_rerun(complaint, is_refusal):
    with pytest.raises(SchedulerUnavailableError) as raised:
        SlurmCommands().run("sh", "-c", 'echo "$0" >&2; exit 1', complaint)
    assert isinstance(raised.value, SlurmRefusedError) == is_refusal


def test_commands_stay_on_this_cluster_whatever_the_shell_says(monkeypatch):
    monkeypatch.setenv("SLURM_CLUSTERS", "other")
    monkeypatch.setenv("SQUEUE_FEDERATION", "1")
    show = "echo $SLURM_CLUSTERS $SQUEUE_FEDERATION local=$SQUEUE_LOCAL"
    assert SlurmCommands().run("sh", "-c", show) == "local=1\n"


@pytest.mark.parametrize(
    ("pattern", "path"),
    [
        ("/w%j/logs/%x.%3j", "/w%j/logs/train.041"),
        ("/logs/%A_%a-%b.%N.%s%%", "/logs/40_17-7.n1.batch%"),
        ("/w%j/as\\%j", "/w%j/as%j"),
        ("relative-%u-%q", "/w%j/relative-alice-%q"),
    ],
)
def test_output_patterns(pattern, path):
    task = replace(TRIMMED, array_id="40", tasks="17")
    assert (
        expand(pattern, task, {"WorkDir": "/w%j", "RestartCnt": "0", "Name": "train"}, "n1") == path
    )


def test_an_agent_that_finds_no_job_raises_the_alarm():
    def sample(at, *jobs):
        return NodeSample(sequence=1, at=at, interval_s=10, jobs=jobs)

    samples = {
        "blind": sample(T0 + 600),
        "sighted": sample(T0 + 600, HostReading(job_id="sighted")),
        "starting": sample(T0 + 5),
    }
    service = SimpleNamespace(
        registry=CollectorRegistry(),
        tracker=SimpleNamespace(devices=lambda: samples),
        scheduler=SimpleNamespace(),
    )
    running = [job(n, state=State.RUNNING, started_at=T0, slots=(Slot(n, 0),)) for n in samples]
    NodeWatch(service).decide(Snapshot(at=T0 + 600, running=tuple(running)))
    assert service.registry.get_sample_value("gputrim_blind_nodes") == 1
