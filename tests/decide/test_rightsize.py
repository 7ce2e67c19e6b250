from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gputrim.common.config.root import Config
from gputrim.common.decide.rightsize import Terms, notice, rightsize
from gputrim.common.decide.sharing import share_of_card, slowdown
from gputrim.common.decide.supply import supply_of
from gputrim.common.records.decisions import Action, Mode
from gputrim.common.records.forecasts import Basis, Estimate, Forecast
from gputrim.common.records.jobs import Kind, Snapshot
from support.records import CARD_MIB, T0, job, node

ENFORCE = Config(mode="enforce", prices={"by_gpu_type": {"a100": 4, "l4": 1, "3g.40gb": 2}})


def own(value, basis=Basis.OWN_RUNS):
    return Estimate(value, value, 5, basis)


def forecast(memory_mib=6144, busy=0.2, **fields):
    known = {"gpu_memory_mib": own(memory_mib), "busy": own(busy), "last_run_at": T0}
    return Forecast(**known | fields)


LIGHT = forecast()


def asking(**changes):
    return replace(job(), requested=replace(job().requested, **changes))


def decide(attempt=None, expected=LIGHT, nodes=(), pending=(), config=ENFORCE, now=T0, **terms):
    supply = supply_of(Snapshot(at=T0, nodes=nodes or (node(),), pending=pending))
    return rightsize(attempt or job(), expected, supply, Terms(**terms), config, now)


def test_a_light_job_gets_a_share_sized_by_its_busy_time_and_a_longer_limit():
    decision = decide()
    assert (decision.action, decision.mode) == (Action.TRIM, Mode.ENFORCE)
    assert decision.resources == replace(
        job().requested, gpus=0.2, gpu_memory_mib=16384, time_limit_s=9000
    )
    assert notice(decision) == (
        "gputrim: asked for 1 GPU, given 16 GiB of a shared GPU for up to 2h 30m: 5 earlier runs "
        "used 6 GiB and kept the GPU 20% busy. If it fails it reruns as asked. To opt out, add "
        "'#GPUTRIM off' to the script."
    )


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ({"expected": None}, "not measured enough"),
        ({"expected": replace(LIGHT, busy=None)}, "how busy"),
        ({"expected": forecast(busy=0.9)}, "most of a GPU"),
        ({"expected": forecast(memory_mib=60000)}, "most of a GPU"),
        ({"expected": forecast(suspended="it failed")}, "it failed"),
        ({"expected": forecast(reserves_pool=True)}, "up front"),
        ({"expected": forecast(reserves_pool=True), "stated_memory_mib": 4096}, "up front"),
        ({"expected": forecast(last_run_at=T0 - 90 * 86400)}, "has not run"),
        ({"opted_out": True}, "opted out"),
        ({"attempt": job(is_rerun=True)}, "rerun"),
        ({"attempt": job(gpus=0.5)}, "less than a whole"),
        ({"attempt": job(gpus=4)}, "several GPUs"),
        ({"nodes": (node(free_gpus=2),)}, "not scarce"),
        ({"nodes": (node(gpu_memory_mib=None),)}, "not known"),
        ({"now": T0 + 3600}, "no recent view"),
        ({"now": T0 - 3600}, "no recent view"),
        ({"draw": 0.01}, "one run in 20"),
    ],
)
def test_left_as_it_is(case, reason):
    decision = decide(**case)
    assert (decision.action, notice(decision)) == (Action.LEAVE, None)
    assert reason in decision.reason


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ({"expected": forecast(gpu_memory_mib=own(6144, Basis.RELATIVES))}, "this very workload"),
        ({"expected": forecast(gpu_memory_mib=own(6144, Basis.IMPORTED))}, "this very workload"),
        ({"expected": forecast(hosts_ray=True)}, "Ray cluster"),
        ({"expected": forecast(runs_to_limit=True)}, "time limit"),
        ({"attempt": job(kind=Kind.SERVICE)}, "answers requests"),
        ({"attempt": asking(cpus=16)}, "16 CPUs"),
        ({"attempt": asking(host_memory_mib=120_000)}, "host memory"),
        ({"nodes": (node(shareable=False),)}, "not set up"),
        ({"cannot_change": "it is not requeueable"}, "not requeueable"),
        ({"max_time_limit_s": 7200}, "partition or QOS"),
    ],
)
def test_only_advised_even_when_enforcing(case, reason):
    decision = decide(**case)
    assert (decision.action, decision.mode) == (Action.TRIM, Mode.ADVISE)
    assert reason in notice(decision)


def test_a_default_limit_that_cannot_grow_is_kept_if_the_job_is_far_inside_it():
    terms = {"max_time_limit_s": 7200, "time_limit_is_default": True}
    short = decide(expected=forecast(runtime_s=own(600)), **terms)
    assert (short.mode, short.resources.time_limit_s) == (Mode.ENFORCE, 7200)
    assert decide(expected=forecast(runtime_s=own(6000)), **terms).mode is Mode.ADVISE


def test_waiting_jobs_and_a_burst_both_make_gpus_scarce():
    idle = (node(free_gpus=2),)
    assert decide(nodes=idle, pending=(job("2"), job("3"))).action is Action.TRIM
    assert decide(nodes=idle, pending=(job("2", gpus=2, blocked=True),)).action is Action.LEAVE
    assert decide(nodes=idle, unseen_gpus=8).action is Action.TRIM


def test_a_stated_need_places_a_first_run_but_never_below_what_was_measured():
    first = decide(expected=None, nodes=(node(free_gpus=2),), stated_memory_mib=12288)
    assert first.resources.gpu_memory_mib == 13 * 1024  # with its part of the driver's memory
    wrong = decide(expected=forecast(memory_mib=30000), stated_memory_mib=12288)
    assert wrong.resources.gpu_memory_mib > 30000


def test_untouched_gpus_are_dropped():
    assert decide(job(gpus=8), forecast(busy=0.9, gpus_used=own(2))).resources.gpus == 2
    assert decide(asking(gpus=8, nodes=2), forecast(gpus_used=own(2))).mode is Mode.ADVISE


def test_a_stated_need_drops_no_gpus_on_old_runs_nor_without_controls():
    def given(last_run_at=T0, **terms):
        expected = forecast(gpus_used=own(2), last_run_at=last_run_at)
        return decide(job(gpus=8), expected, stated_memory_mib=9000, **terms).resources

    assert (given().gpus, given(T0 - 90 * 86400), given(draw=0.01)) == (2, None, None)


class TestHardwareChoice:
    HEAVY = forecast(
        busy=0.9, runtime_s=own(1000), runtime_by_gpu_type_s={"a100": 1000, "l4": 1200}
    )

    def nodes(self, free=2, memory_mib=24000):
        return node(), node("n2", gpu_type="l4", gpu_memory_mib=memory_mib, free_gpus=free)

    def test_the_cheapest_that_fits(self):
        given = decide(expected=self.HEAVY, nodes=self.nodes()).resources
        assert (given.gpu_type, given.time_limit_s) == ("l4", 8640)

    def test_not_into_a_queue_a_small_card_or_an_unmeasured_slowdown(self):
        assert decide(expected=self.HEAVY, nodes=self.nodes(free=0)).action is Action.LEAVE
        assert decide(expected=self.HEAVY, nodes=self.nodes(memory_mib=6500)).action is Action.LEAVE
        assert decide(expected=forecast(busy=0.9), nodes=self.nodes()).action is Action.LEAVE

    def test_a_named_type_is_only_advised_on(self):
        decision = decide(asking(gpu_type="a100"), self.HEAVY, self.nodes())
        assert (decision.resources.gpu_type, decision.mode) == ("l4", Mode.ADVISE)

    def test_a_light_job_takes_a_mig_profile(self):
        whole = node(shareable=False)
        mig = node("n2", gpu_type="3g.40gb", gpu_memory_mib=40000, free_gpus=2, shareable=False)
        assert decide(nodes=(whole, mig)).resources.gpu_type == "3g.40gb"


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 90000), st.floats(0, 1)), min_size=1, max_size=40))
def test_shares_that_fit_a_card_neither_overfill_it_nor_slow_anyone_too_much(needs):
    limits, placed, free_mib = ENFORCE.rightsize, [], CARD_MIB
    for memory_mib, busy in needs:
        given_mib = (
            decide(expected=forecast(memory_mib, busy)).resources or job().held
        ).gpu_memory_mib
        if given_mib and given_mib <= free_mib:
            free_mib -= given_mib
            placed.append((memory_mib, busy))
    assert sum(mib for mib, _ in placed) <= CARD_MIB - limits.driver_reserve_mib
    for _, busy in placed:
        assert slowdown(busy, sum(b for _, b in placed) - busy) <= limits.max_slowdown + 1e-6


CARDS = st.lists(st.sampled_from([4864, 16384, 24576, 81920]), min_size=1, max_size=3, unique=True)
BASES = st.sampled_from([Basis.OWN_RUNS] * 4 + list(Basis))


def sized_nodes(cards_mib):
    return tuple(node(str(mib), gpu_type=str(mib), gpu_memory_mib=mib) for mib in cards_mib)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(CARDS, st.integers(1, 40_000), st.sampled_from([0, 0.01, 0.1, 0.3]))
def test_a_share_covers_the_need_on_every_card_that_it_fits(cards_mib, memory_mib, busy):
    given = decide(expected=forecast(memory_mib, busy), nodes=sized_nodes(cards_mib)).resources
    share_mib = given and given.gpu_memory_mib
    for mib in (mib for mib in cards_mib if share_mib and share_mib <= mib):
        assert share_of_card(memory_mib, busy, mib, ENFORCE.rightsize) * mib <= share_mib + 1e-6


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.builds(
        forecast,
        gpu_memory_mib=st.builds(own, st.integers(1, 30_000), BASES) | st.none(),
        busy=st.floats(0, 0.4),
        gpus_used=st.none() | st.builds(own, st.integers(0, 4), BASES),
        suspended=st.sampled_from([None] * 5 + ["it failed"]),
        reserves_pool=st.sampled_from([False] * 5 + [True]),
        last_run_at=st.sampled_from([T0] * 5 + [0]),
    ),
    st.fixed_dictionaries(
        {},
        optional={
            "stated_memory_mib": st.integers(1, 90_000),
            "cannot_change": st.sampled_from([None, None, "it is not requeueable"]),
            "max_time_limit_s": st.integers(60, 20_000),
            "time_limit_is_default": st.booleans(),
        },
    ),
    st.sampled_from([1, 1, 4]),
    CARDS,
)
def test_a_trim_rests_on_own_runs_or_a_stated_need_and_never_shortens_a_limit(
    expected, terms, gpus, cards_mib
):
    decision = decide(job(gpus=gpus), expected, sized_nodes(cards_mib), **terms)
    if decision.action is Action.LEAVE:
        assert (decision.resources, bool(decision.reason)) == (None, True)
        return
    given, memory = decision.resources, expected.gpu_memory_mib
    assert given.time_limit_s >= 7200
    assert 0 < given.gpus <= gpus
    assert ("not applied" in decision.reason) == (decision.mode is Mode.ADVISE)
    if decision.mode is Mode.ENFORCE:
        assert not (expected.suspended or expected.reserves_pool or terms.get("cannot_change"))
        assert given.time_limit_s <= max(7200, terms.get("max_time_limit_s", given.time_limit_s))
        measured = memory and memory.basis is Basis.OWN_RUNS and expected.last_run_at
        assert measured or "stated_memory_mib" in terms
        if given.gpus < gpus and not given.is_share:
            assert (expected.gpus_used.basis, expected.last_run_at) == (Basis.OWN_RUNS, T0)


def test_two_thousand_mib_fits_a_46068_mib_card_fewer_than_24_times():
    assert 1 // share_of_card(2000, None, 46068, ENFORCE.rightsize) == 22
