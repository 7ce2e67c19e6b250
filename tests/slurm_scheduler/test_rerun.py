"""Corners of the safety net that a live cluster does not reach at will."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry

from gputrim.common.records.jobs import Slot, Snapshot, State
from gputrim.common.records.samples import HostReading, NodeSample
from gputrim.slurm_integration.client import JobRecord
from gputrim.slurm_integration.formats import Tres
from gputrim.slurm_integration.marker import Cause
from gputrim.slurm_integration.node_watch import NodeWatch
from gputrim.slurm_integration.safety.output import expand
from gputrim.slurm_integration.safety.rerun import cause_of, is_covered, restore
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
    admin_comment="site text gputrim:trimmed;ticket=1f;asked=gpu:1;given=shard:8;minutes=60",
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
    assert steps[0]["AdminComment"].startswith("site text gputrim:rerun;")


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
    assert expand(pattern, task, {"WorkDir": "/w%j", "RestartCnt": "0"}, "n1") == path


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
