import random
from dataclasses import replace

import pytest

from gputrim.common.config.predict import PredictSettings
from gputrim.common.decide.time_limit import time_limit_notice
from gputrim.common.predict.history import History
from gputrim.common.predict.precedents import Precedents
from gputrim.common.records.forecasts import Basis, Forecast
from gputrim.common.records.jobs import Resources, State, Workload
from gputrim.common.records.runs import Origin, Run
from support.records import T0, job, run

SHARE = Resources(gpus=0.1, gpu_memory_mib=8192)
TRIMMED = {"trimmed": True, "granted": SHARE}


class Site:
    """Runs one job after another."""

    def __init__(self, runs=1 << 12, **settings):
        self.history, self.now = History(PredictSettings(**settings), runs), T0

    def ran(self, times=1, change=lambda ended: ended, **fields):
        for _ in range(times):
            ended = run(started_at=self.now, **fields)
            self.history.learn(change(ended))
            self.now = ended.job.ended_at + 60
        return self

    def forecast(self, **fields):
        return self.history.forecast(job(submitted_at=self.now, **fields))


def test_nothing_is_known_at_first_or_of_a_newcomer():
    assert Site().forecast() == Forecast()
    assert Site().ran(5).forecast(user="bob", workload=Workload("new", "new")) == Forecast()


def test_three_agreeing_runs_give_tight_bounds():
    site = Site().ran(busy=0.18).ran(busy=0.21)
    assert site.forecast().gpu_memory_mib.basis is Basis.RELATIVES
    forecast = site.ran(busy=0.2).forecast()
    memory, busy = forecast.gpu_memory_mib, forecast.busy
    assert (memory.basis, memory.runs, memory.point) == (Basis.OWN_RUNS, 3, 6144)
    assert 6144 * 1.15 <= memory.bound <= 7.5 * 1024
    assert (busy.point, forecast.runtime_s.point, forecast.suspended) == (0.2, 600, None)
    assert 0.21 < busy.bound < 0.25


def test_runs_that_disagree_give_a_bound_far_above_them():
    site = Site().ran(memory_mib=4000).ran(memory_mib=6000).ran(memory_mib=8000)
    assert site.forecast().gpu_memory_mib.bound > 30_000


def test_the_bound_rises_at_once_and_falls_slowly():
    site = Site().ran(5).ran(memory_mib=20_000)
    assert site.forecast().gpu_memory_mib.bound > 23_000
    assert site.ran(10).forecast().gpu_memory_mib.bound > 23_000
    assert site.ran(40).forecast().gpu_memory_mib.bound < 8000


def test_a_shared_run_may_raise_memory_and_teaches_nothing_else():
    site = Site().ran(3)
    before = site.forecast()
    site.ran(50, memory_mib=1000, busy=0.6, runtime_s=900, usage={"shared": True}, **TRIMMED)
    after = site.forecast()
    assert (after.gpu_memory_mib, after.busy) == (before.gpu_memory_mib, before.busy)
    assert after.runtime_s.point == 600
    site.ran(memory_mib=9000, usage={"shared": True})
    assert site.forecast().gpu_memory_mib.bound > 9000 * 1.15


def test_a_glimpse_is_no_basis_but_may_raise_a_bound():
    glimpse = {"usage": {"coverage": 0.2}}
    assert Site().ran(5, **glimpse).forecast().gpu_memory_mib is None
    memory = Site().ran(3).ran(memory_mib=30_000, **glimpse).forecast().gpu_memory_mib
    assert (memory.runs, memory.point, memory.bound > 30_000) == (3, 6144, True)


@pytest.mark.parametrize("state", [State.FAILED, State.TIMEOUT, State.OUT_OF_GPU_MEMORY])
def test_a_failure_suspends_until_relearned(state):
    site = Site().ran(3).ran(state=state, memory_mib=100, **TRIMMED)
    assert site.ran(2).forecast().suspended
    forecast = site.ran().forecast()
    assert (forecast.suspended, forecast.gpu_memory_mib.point) == (None, 6144)


def test_dying_before_the_first_sample_teaches_a_lower_bound_that_does_not_snowball():
    site = Site().ran(3)
    site.ran(4, lambda ended: Run(ended.job), state=State.OUT_OF_GPU_MEMORY, **TRIMMED)
    memory = site.forecast().gpu_memory_mib
    assert (memory.point, memory.runs) == (6144, 3)
    assert 8192 < memory.bound < 8192 * 1.25


def test_relatives_and_imported_runs_only_advise():
    relative = Site().ran(9).forecast(workload=Workload("larger", "train-family"))
    assert relative.gpu_memory_mib.basis is relative.busy.basis is Basis.RELATIVES
    imported = Site().ran(9, name="run-7", usage={"origin": Origin.JOBSTATS})
    for workload in (job().workload, Workload("live", "live")):
        forecast = imported.forecast(name="run-12", workload=workload)
        assert forecast.gpu_memory_mib.basis is forecast.runtime_s.basis is Basis.IMPORTED
    assert imported.ran(name="run-7").forecast().gpu_memory_mib.basis is not Basis.OWN_RUNS


@pytest.mark.parametrize(("on_small_card_mib", "reserves"), [(22_000, True), (72_000, False)])
def test_a_peak_that_scales_with_the_card_is_a_reservation(on_small_card_mib, reserves):
    def on_other_card(ended):
        card = replace(ended.usage.gpus[0], memory_total_mib=24_576 if reserves else 144_000)
        return Run(ended.job, replace(ended.usage, gpus=(card,)))

    site = Site().ran(memory_mib=73_700).ran(1, on_other_card, memory_mib=on_small_card_mib)
    assert site.forecast().reserves_pool is reserves


def test_cards_that_were_never_touched_are_not_counted():
    def with_spare_card(ended):
        (card,) = ended.usage.gpus
        spare = replace(card, peak_memory_mib=0, mean_busy=0, peak_busy=0)
        return Run(ended.job, replace(ended.usage, gpus=(card, spare)))

    forecast = Site().ran(3, with_spare_card, gpus=2).forecast(gpus=2)
    assert (forecast.gpus_used.bound, forecast.busy.point) == (1, 0.2)


def test_too_many_misses_stop_all_trimming_until_the_record_recovers():
    site = Site().ran(3)
    for number in range(5):
        assert site.forecast().suspended is None
        other = Workload(str(number), str(number))
        site.ran(3, workload=other).ran(workload=other, memory_mib=9000 * 2**number, **TRIMMED)
    assert "5 of the site's last 5" in site.forecast().suspended
    assert (site.history.track_record.checked, site.history.track_record.missed) == (5, 5)
    assert site.ran(500).forecast().suspended is None


def test_only_so_much_is_remembered():
    site = Site(runs=16, max_workloads=2).ran(3)
    for number in range(50):
        site.ran(user=str(number), workload=Workload(str(number), str(number)))
    assert site.forecast() == Forecast()
    assert site.forecast(user="49", workload=Workload("49", "49")).runtime_s.point == 600


@pytest.mark.parametrize("count", [3, 4, 6, 8])
def test_precedents_know_what_had_ended_by_any_time(count):
    precedents = Precedents(width=1, capacity=4)
    for number in range(count):
        precedents.add([number], ended_at=10 * number, groups=["all"])
    kept = range(max(count - 4, 0), count)
    for at in range(0, 10 * count, 5):
        known = precedents.latest("all", 9, precedents.count_before(at))
        assert list(known) == [number for number in kept if 10 * number < at]


def test_runtime_picks_a_hump_and_its_bound_covers_95_percent():
    rng, site, points, covered = random.Random(0), Site(), [], []
    for _ in range(3000):
        runtime_s = rng.uniform(5, 15) if rng.random() < 0.3 else rng.lognormvariate(7, 0.4)
        if predicted := site.forecast().runtime_s:
            points.append(predicted.point)
            covered.append(runtime_s <= predicted.bound)
        site.ran(runtime_s=runtime_s)
    assert sum(700 < point < 1700 for point in points[500:]) > 0.95 * len(points[500:])
    assert 0.94 <= sum(covered[500:]) / len(covered[500:]) <= 0.97


def test_a_timeout_is_a_lower_bound():
    site = Site().ran(3, state=State.TIMEOUT, runtime_s=7200)
    forecast = site.forecast(requested=Resources(gpus=1, time_limit_s=20_000))
    assert (forecast.runtime_s.point, forecast.runs_to_limit) == (20_000, True)


def test_a_shorter_limit_is_advised_only_on_a_long_record():
    site = Site().ran(9)
    assert time_limit_notice(job(), site.forecast()) is None
    assert "--time=30 " in time_limit_notice(job(), site.ran().forecast())
