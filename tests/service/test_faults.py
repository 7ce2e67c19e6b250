"""Restarts, a full disk, a lost database and a moved clock: nothing is lost or done twice."""

import resource
import time
from contextlib import contextmanager
from dataclasses import replace

import pytest

from gputrim.common.records.decisions import Action, Decision, Mode, Outcome, Policy
from gputrim.common.records.jobs import Slot, State
from gputrim.common.records.samples import DeviceReading, NodeSample, ProcessReading, SampleBatch
from gputrim.common.scheduler import SchedulerUnavailableError
from gputrim.common.service import service as service_module
from gputrim.common.service.feature import Feature
from gputrim.common.service.service import AnotherServiceError, Service
from gputrim.common.store.forecast_cache import ForecastCache
from gputrim.sandbox.waiting import wait_for
from support.records import job, run
from support.service import ScriptedScheduler, config_in


class ReleaseAll(Feature):
    def decide(self, snapshot):
        for attempt in snapshot.running:
            mode = self.service.config.mode_for(self.service.config.idle, attempt)
            yield Decision(
                policy=Policy.IDLE,
                action=Action.RELEASE,
                job=attempt,
                at=snapshot.at,
                mode=mode,
                reason="idle",
            )


class Broken(Feature):
    def decide(self, snapshot):
        raise ZeroDivisionError


class Site:
    """One job on one node, which ran for the last 100 seconds and was sampled every 10."""

    def __init__(self, config):
        self.config = config.model_copy(update={"mode": Mode.ENFORCE})
        self.start_at = time.time() - 100
        self.job = job("7", state=State.RUNNING, started_at=self.start_at, slots=(Slot("n1", 0),))
        self.scheduler = ScriptedScheduler(running=(self.job,))
        self.service = None

    def start(self, *features):
        self.service = wait_for("the lock", lambda: self._try(features))
        return self.service

    def _try(self, features):
        try:
            return Service(self.config, self.scheduler, features)
        except AnotherServiceError:
            return None

    def crash(self):
        """What the kernel does on kill -9: locks go, and nothing is saved."""
        self.service._leadership.release()
        self.service.store.close()

    def end_job(self):
        ended = replace(self.job, state=State.COMPLETED, ended_at=self.start_at + 100)
        self.scheduler.show(ended=(ended,))

    def send(self, first, last, after=0):
        own = (ProcessReading(pid=1, memory_mib=500, job_id="7"),)
        card = DeviceReading(uuid="GPU-0", gpu_index=0, busy=0.5, processes=own)
        samples = tuple(
            NodeSample(sequence=n, at=self.start_at + 10 * n, interval_s=10, devices=(card,))
            for n in range(first, last + 1)
        )
        batch = SampleBatch(node="n1", after=after, samples=samples)
        receipt = self.service.tracker.inbox.receive(batch, time.time())
        return receipt.received, receipt.saved

    def measured_s(self):
        (stored,) = self.service.store.find_runs("7")
        assert stored.job.state is State.COMPLETED
        return stored.usage.gpus[0].measured_s


@pytest.fixture
def site(store_config):
    made = Site(store_config)
    yield made
    made.service.close()


@pytest.fixture
def sqlite_site(tmp_path):
    made = Site(config_in(tmp_path))
    yield made
    made.service.close()


@contextmanager
def full_disk():
    """The kernel refuses every write, as it does with no space left."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_every_sample_counts_once_across_a_restart_and_a_crash(site):
    site.start()
    site.send(1, 3)
    site.service.tick()
    site.service.close()
    site.start()
    assert site.send(1, 6) == (6, 3)
    site.service.tick()
    site.crash()
    site.end_job()
    site.start().tick()
    assert site.send(7, 10, after=6) == (3, 3), "the agent is sent back for what was lost"
    assert site.send(4, 10, after=3) == (10, 3)
    site.service.tick()
    assert site.measured_s() == 100


def test_a_run_is_learnt_once_though_the_scheduler_repeats_it_and_the_service_restarts(site):
    site.end_job()
    site.start()
    site.send(1, 10)
    for _ in range(2):
        site.service.tick()
        site.service.tick()
        site.crash()
        site.start().tick()
    cache = ForecastCache()
    cache.refresh(site.service.store)
    assert site.measured_s() == 100
    assert cache.get(site.job).gpu_memory_mib.runs == 1
    assert site.service.history.forecast(site.job).gpu_memory_mib.runs == 1


def test_a_run_waits_for_samples_that_an_absent_agent_has_spooled(site):
    site.start()
    site.send(1, 2)
    site.end_job()
    site.service.tick()
    assert list(site.service.store.closed_runs()) == []
    site.send(3, 10, after=2)
    site.service.tick()
    assert site.measured_s() == 100


def test_a_job_that_leaves_the_queue_waits_for_accounting_to_say_how_it_ended(site):
    site.start().tick()
    site.send(1, 10)
    site.scheduler.show(ended_complete=False)
    site.service.tick()
    site.service.tick()
    assert list(site.service.store.closed_runs()) == []
    site.end_job()
    site.service.tick()
    assert site.measured_s() == 100


def test_an_action_is_taken_once_across_ticks_and_restarts(site):
    for _ in range(2):
        site.start(Broken, ReleaseAll).tick()
        site.service.tick()
        site.crash()
    assert len(site.scheduler.applied) == 1


def test_an_action_with_an_unknown_outcome_is_not_repeated(site, monkeypatch):
    def lose_the_reply(decisions):
        site.scheduler.applied += decisions
        raise SchedulerUnavailableError("no answer")

    monkeypatch.setattr(site.scheduler, "apply", lose_the_reply)
    site.start(ReleaseAll).tick()
    site.crash()
    site.start(ReleaseAll).tick()
    assert len(site.scheduler.applied) == 1
    assert [entry.outcome for entry in site.service.store.journal.find({"7"})] == [Outcome.STARTED]


@pytest.mark.parametrize(("mode", "outcomes"), [("observe", []), ("advise", [Outcome.ADVISED])])
def test_only_enforce_acts(sqlite_site, mode, outcomes):
    site = sqlite_site
    site.config = site.config.model_copy(update={"mode": Mode(mode)})
    site.start(ReleaseAll).tick()
    assert site.scheduler.applied == []
    assert [entry.outcome for entry in site.service.store.journal.find({"7"})] == outcomes


def test_a_second_service_does_not_act(site):
    site.start()
    with pytest.raises(AnotherServiceError):
        Service(site.config, site.scheduler, [ReleaseAll])
    assert site.scheduler.applied == []


def test_on_a_full_disk_nothing_is_done_and_afterwards_nothing_is_missing(sqlite_site):
    site = sqlite_site
    site.start(ReleaseAll)
    site.send(1, 10)
    with full_disk():
        site.service.tick()
        site.end_job()
        site.service.tick()
    assert site.scheduler.applied == []
    assert site.service.registry.get_sample_value("gputrim_errors_total", {"step": "save"}) == 2
    site.service.tick()
    assert site.measured_s() == 100
    assert site.service.history.forecast(site.job).gpu_memory_mib.runs == 1


def test_the_service_outlasts_its_database(postgres, tmp_path):
    site = Site(config_in(tmp_path, store={"url": postgres.new_database()}))
    site.start(ReleaseAll)
    postgres.stop()
    try:
        site.send(1, 10)
        site.service.tick()
    finally:
        postgres.start()
    assert site.scheduler.applied == []
    site.end_job()
    site.service.tick()
    assert site.measured_s() == 100
    site.service.close()


def test_a_clock_that_jumps_ahead_expires_nothing(sqlite_site, monkeypatch):
    service = sqlite_site.start()
    service.store.save_runs([run("1", started_at=time.time() - 1000)])
    monkeypatch.setattr(service_module, "_PRUNE_EVERY_S", 0)
    later = time.time() + 5 * 365 * 86400
    monkeypatch.setattr(time, "time", lambda: later)
    service.tick()
    assert service.store.find_runs("1")


def test_a_run_that_ends_after_the_clock_came_back_is_still_stored(sqlite_site, monkeypatch):
    site = sqlite_site
    site.start()
    with monkeypatch.context() as patch:
        later = time.time() + 86400
        patch.setattr(time, "time", lambda: later)
        site.scheduler.show()
        site.service.tick()
    site.end_job()
    site.send(1, 10)
    site.service.tick()
    assert site.measured_s() == 100


def test_a_run_that_left_while_the_clock_was_ahead_gets_its_true_end(sqlite_site, monkeypatch):
    site, true_now = sqlite_site, time.time()
    site.start().tick()
    site.send(1, 10)
    site.end_job()
    for elapsed_s, ahead_s in ((0, 86400), (1000, 86400), (1030, 0), (1060, 0)):
        monkeypatch.setattr(time, "time", lambda at=true_now + elapsed_s + ahead_s: at)
        site.service.tick()
    assert site.measured_s() == 100


def test_a_sample_dated_in_the_future_is_dropped_and_holds_up_no_other(sqlite_site):
    site = sqlite_site
    site.start()
    site.start_at += 86400
    site.send(1, 2)
    site.start_at -= 86400
    site.send(3, 10, after=2)
    site.service.tick()
    site.end_job()
    site.service.tick()
    assert site.measured_s() == 80
    assert site.service.tracker.inbox.faults == 2


def test_a_node_that_is_long_gone_is_forgotten_but_not_its_unsaved_samples(sqlite_site):
    site = sqlite_site
    inbox = site.start().tracker.inbox
    site.send(1, 3)
    site.service.tick()
    inbox.forget_nodes(silent_since=time.time())
    assert list(inbox.newest()) == ["n1"]
    inbox.mark_saved(inbox.positions())
    inbox.forget_nodes(silent_since=time.time())
    assert inbox.newest() == inbox.positions() == {}
    assert [site.send(4, 5, after=3), site.send(4, 5)] == [(0, 0), (5, 0)]
