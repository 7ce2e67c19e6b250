"""Idle release, keeps and the ledger inside the service, across restarts."""

import time
from dataclasses import replace

import pytest
from fastapi.testclient import TestClient

from gputrim.common.records.decisions import Action
from gputrim.common.records.jobs import Kind, PriorityWeights, Resources, Slot, State
from gputrim.common.records.runs import Run
from gputrim.common.records.samples import NodeSample, SampleBatch
from gputrim.common.service.access import Caller, identify
from gputrim.common.service.api import build_api
from gputrim.common.service.features.fair_share import FairShare
from gputrim.common.service.features.idle import IdleRelease
from gputrim.common.service.features.keep import Keeps
from gputrim.common.service.features.priority import Priority
from gputrim.common.service.service import Service
from support.idling import card, host, running, waiting
from support.records import T0, job, node
from support.service import ScriptedScheduler, config_in


class Site:
    """A service whose clock the test moves, one tick and one silent sample a minute."""

    def __init__(self, folder, monkeypatch):
        self.now = T0
        monkeypatch.setattr(time, "time", lambda: self.now)
        self.config = config_in(folder, mode="enforce", service={"interval_s": 60})
        self.scheduler = ScriptedScheduler()
        self.show(running(label="7_1", array_id="7"))
        self.start()

    def show(self, *jobs):
        self.scheduler.show(nodes=(node("n1", gpus=1),), running=jobs, pending=waiting())

    def start(self):
        self.service = Service(
            self.config, self.scheduler, [Keeps, IdleRelease, FairShare, Priority]
        )
        self.service.tick()

    def restart(self):
        self.service.close()
        self.start()

    def run(self, minutes, found=("1",)):
        for _ in range(minutes):
            self.now += 60
            sequence = round(self.now - T0) // 60
            hosts = tuple(replace(host(), job_id=id) for id in found)
            sample = NodeSample(
                sequence=sequence,
                at=self.now,
                interval_s=60,
                devices=(card(memory_mib=400, processes=()),),
                jobs=hosts,
            )
            batch = SampleBatch(node="n1", after=sequence - 1, samples=(sample,))
            self.service.tracker.inbox.receive(batch, self.now)
            self.service.tick()
        return [(round((d.at - T0) / 60), d.action) for d in self.scheduler.applied]

    def keep(self, caller, **request):
        api = build_api(self.service)
        api.dependency_overrides[identify] = lambda: caller
        return TestClient(api).post(
            "/v1/keep", json={"job": "7_1", "for_s": 3600, "reason": "data"} | request
        )


@pytest.fixture
def site(tmp_path, monkeypatch):
    started = Site(tmp_path, monkeypatch)
    yield started
    started.service.close()


def test_the_idle_clock_and_the_warning_survive_restarts(site):
    for _ in range(3):
        site.restart()
        steps = site.run(10)
    assert steps == [(10, Action.WARN), (25, Action.RELEASE)]


def test_time_that_nobody_measured_voids_the_warning(site):
    site.run(20)
    site.now += 3600
    site.restart()
    assert [action for _, action in site.run(20)] == [Action.WARN, Action.WITHDRAW]


def test_a_warning_that_did_not_go_out_does_not_count(site):
    site.scheduler.accepts = False
    assert Action.RELEASE not in dict(map(reversed, site.run(40)))
    site.scheduler.accepts = True
    assert site.run(16)[-2:] == [(41, Action.WARN), (56, Action.RELEASE)]


def test_a_signal_sent_just_before_a_crash_counts_and_is_not_repeated(site, monkeypatch):
    site.show(running(wants_checkpoint=True))
    site.run(24)
    monkeypatch.setattr(site.service.feature(IdleRelease), "decided", lambda entries: None)
    site.run(1)
    site.restart()
    assert site.run(10) == [(10, Action.WARN), (25, Action.CHECKPOINT), (30, Action.RELEASE)]


def test_time_on_hold_earns_no_boost_after_a_restart(site):
    held = job("2", submitted_at=T0, priority=1, blocked=True)
    site.scheduler.show(pending=(held,), priority_weights=PriorityWeights())
    site.now += 30 * 86400
    site.service.tick()
    site.scheduler.show(pending=(replace(held, blocked=False),), priority_weights=PriorityWeights())
    site.restart()
    assert [decision.evidence["waited"] for decision in site.scheduler.applied] == [0]


def test_an_agent_that_finds_no_batch_jobs_processes_is_not_believed_about_an_salloc(site):
    salloc = running(kind=Kind.INTERACTIVE)
    site.show(salloc, running("2", slots=(Slot("n1", 1),)))
    assert site.run(60, found=()) == []
    site.show(salloc)
    assert Action.RELEASE in dict(map(reversed, site.run(50, found=())))


@pytest.mark.parametrize("name", ["1", "7_1", "7"])
def test_a_keep_survives_a_restart_and_expires(site, name):
    assert site.keep(Caller("alice"), job=name).json()["until"] == T0 + 3600
    site.restart()
    assert site.run(75) == [(60, Action.WARN), (75, Action.RELEASE)]
    assert "by alice: data" in site.service.store.journal.find(["1"])[0].decision.reason


@pytest.mark.parametrize(
    ("caller", "request_", "status", "words"),
    [
        (Caller("bob"), {"job": "1"}, 404, "no GPU job '1' of yours"),
        (Caller("bob"), {"job": "999"}, 425, "no GPU job '999' of yours"),
        (Caller("bob", is_operator=True), {}, 200, "bob"),
        (Caller("alice"), {"for_s": 86401}, 400, "at most 1d"),
        (Caller("alice"), {"reason": " "}, 400, "give a reason"),
    ],
)
def test_who_may_keep_and_for_how_long(site, caller, request_, status, words):
    response = site.keep(caller, **request_)
    assert response.status_code == status
    assert words in response.text


def test_the_penalty_for_idling_survives_a_restart(site):
    site.scheduler.show(running=(running(),))
    site.run(120)
    site.restart()
    assert site.service.feature(FairShare).penalty(running()) == 0.05


def test_a_rerun_is_charged_what_slurms_billing_misses(site):
    share = Resources(gpus=0.25, gpu_memory_mib=20480)
    first = running(
        granted=share, trimmed=True, state=State.FAILED, started_at=T0 - 99, ended_at=T0 - 9
    )
    site.service.store.import_runs([Run(first)])
    site.show(running(is_rerun=True))
    site.now += 12 * 3600
    site.service.tick()
    # 0.75 GPUs for 12 hours is 7.6 GPU-hours after decay, and 7.6 / (7.6 + 24) is 0.24.
    assert site.service.feature(FairShare).penalty(first) == 0.25
