import gc
import random
import sys
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gputrim.common.config.predict import PredictSettings
from gputrim.common.decide.time_limit import advised_limit_s, time_limit_notice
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

    def __init__(self, runs=1 << 12, **options):
        self.history, self.now = History(PredictSettings(**options), runs), T0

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


def with_cards(*changes):
    def change(ended):
        cards = tuple(replace(ended.usage.gpus[0], **fields) for fields in changes)
        return Run(ended.job, replace(ended.usage, gpus=cards))

    return change


def test_a_card_that_worked_without_memory_is_no_basis():
    assert Site().ran(5, memory_mib=0, busy=0.2).forecast().gpu_memory_mib is None
    assert Site().ran(5, memory_mib=0, busy=0).forecast().gpu_memory_mib.basis is Basis.OWN_RUNS


def test_with_one_cards_memory_unknown_the_peak_is_only_a_lower_bound():
    site = Site().ran(5, with_cards({}, {}, {}, {"peak_memory_mib": None}), gpus=4)
    assert site.forecast(gpus=4).gpu_memory_mib.basis is Basis.RELATIVES


def test_a_busy_share_that_few_samples_gave_is_not_learnt():
    forecast = Site().ran(5, with_cards({"measured_s": 10})).forecast()
    assert (forecast.gpu_memory_mib.basis, forecast.busy) == (Basis.OWN_RUNS, None)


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
    spare = {"peak_memory_mib": 0, "mean_busy": 0, "peak_busy": 0}
    forecast = Site().ran(3, with_cards({}, spare), gpus=2).forecast(gpus=2)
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


def size_of(root):
    seen, found = {}, [root]
    while found:
        each = found.pop()
        if id(each) not in seen and not callable(each):
            seen[id(each)] = sys.getsizeof(each)
            found += gc.get_referents(each)
    return sum(seen.values())


def test_memory_stays_flat_while_users_names_and_workloads_keep_changing():
    site, sizes = Site(runs=64, max_workloads=4), []
    for number in range(2560):
        name = "".join(chr(ord("a") + int(digit)) for digit in str(number // 8))
        site.ran(user=name, name=name, workload=Workload(name, name + "s"), memory_mib=900 + number)
        if number in (2047, 2559):
            sizes.append(size_of(site.history))
    assert sizes[1] < sizes[0] * 1.05


RUNS = st.fixed_dictionaries(
    {
        "memory_mib": st.none() | st.integers(64, 80_000),
        "busy": st.none() | st.floats(0, 1),
        "runtime_s": st.integers(0, 9000),
        "state": st.sampled_from([State.COMPLETED] * 6 + list(State)[3:]),
        "trimmed": st.sampled_from([False, False, False, True]),
        "usage": st.sampled_from(
            [{}] * 6 + [{"shared": True}, {"coverage": 0.3}, {"origin": Origin.SACCT}]
        ),
    }
)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(RUNS, max_size=12))
def test_only_whole_runs_allow_a_trim_and_its_bound_covers_them_and_all_since(runs):
    site, good, since_failure, highest_mib = Site(), 0, 3, 0
    for fields in runs:
        forecast = site.ran(**fields).forecast()
        memory, runtime = forecast.gpu_memory_mib, forecast.runtime_s
        assert not runtime or 0 < runtime.point <= runtime.bound <= 7200
        assert not forecast.busy or 0 <= forecast.busy.point <= forecast.busy.bound <= 1
        if "origin" in fields["usage"]:
            continue
        state, mib = fields["state"], fields["memory_mib"]
        whole = bool(
            state is State.COMPLETED and mib and not (fields["trimmed"] or fields["usage"])
        )
        failed = state not in (State.COMPLETED, State.CANCELLED, State.INTERRUPTED)
        good, since_failure = good + whole, 0 if failed else since_failure + whole
        highest_mib = max(highest_mib, mib or 0) if good else 0
        assert (memory is not None and memory.basis is Basis.OWN_RUNS) == (good >= 3)
        assert forecast.suspended or since_failure >= 3
        assert not good or memory.bound >= 1.15 * highest_mib


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.none() | st.integers(1, 10**6), st.floats(1, 10**6), st.integers(0, 24))
def test_an_advised_limit_is_at_least_twice_the_bound_and_at_most_half(limit_s, bound_s, runs):
    advised_s = advised_limit_s(job(requested=Resources(time_limit_s=limit_s)), bound_s, runs)
    assert advised_s is None or (runs >= 10 and 2 * bound_s <= advised_s <= limit_s / 2)


@pytest.mark.parametrize("count", [3, 4, 6, 8])
def test_precedents_know_what_had_ended_by_any_time(count):
    precedents = Precedents(width=1, capacity=4)
    for number in range(count):
        precedents.add([number], ended_at=10 * number, groups=[7])
    kept = range(max(count - 4, 0), count)
    for at in range(0, 10 * count, 5):
        known = precedents.latest(7, 9, precedents.count_before(at))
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
