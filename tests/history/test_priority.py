from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from gputrim.common.config.root import Config
from gputrim.common.decide.priority import count_blocked, prioritize
from gputrim.common.predict.runtime import RuntimeModel
from gputrim.common.records.decisions import Mode
from gputrim.common.records.jobs import PriorityWeights, Resources, Snapshot
from support.records import T0, job, run

SHARE = Resources(gpus=0.1, gpu_memory_mib=8192, time_limit_s=7200)
ENFORCE = Config(mode=Mode.ENFORCE)
WEIGHTS = PriorityWeights()
RUNTIMES = RuntimeModel(64)
for number in range(20):
    name, runtime_s = ("quick", 30) if number % 2 else ("slow", 7000)
    RUNTIMES.learn(run(name=name, runtime_s=runtime_s, started_at=T0 - 8000 * (20 - number)).job)


def waiting(id, name, **fields):
    return job(id, name=name, **{"priority": 5000} | fields)


def offsets(*pending, config=ENFORCE, penalty=0.0, weights=WEIGHTS, blocked_s=None):
    snapshot = Snapshot(at=T0, pending=pending, priority_weights=weights)
    decisions = prioritize(snapshot, RUNTIMES, lambda _: penalty, blocked_s or {}, config)
    return {decision.job.id: decision.priority_offset for decision in decisions}


def test_history_and_not_the_limit_says_which_job_is_short():
    found = offsets(waiting("1", "slow"), waiting("2", "quick"))
    assert found["1"] < 500 < 800 < found["2"] <= 1000


def test_waiting_earns_the_whole_boost():
    assert offsets(waiting("1", "slow", submitted_at=T0 - 48 * 3600)) == {"1": 1000}


def test_a_long_queue_gets_only_the_largest_changes_and_sharers_rise_last():
    queue = [
        waiting(f"{name}{number}", name, granted=granted)
        for name, granted in (("slow", None), ("quick", None), ("quick", SHARE))
        for number in range(150 * bool(granted), 150 + 150 * bool(granted))
    ]
    first = [f"quick{number}" for number in range(150)] + [f"slow{number}" for number in range(50)]
    assert list(offsets(*queue)) == first


def test_the_penalty_is_taken_off():
    plain, fined = (offsets(waiting("1", "slow"), penalty=p)["1"] for p in (0, 1))
    assert fined == plain - 1000


def test_the_boost_and_the_penalty_follow_their_own_modes():
    old, enforce = waiting("1", "slow", submitted_at=0), {"mode": "enforce"}
    assert offsets(old, penalty=0.5, config=Config(priority=enforce)) == {"1": 1000}
    assert offsets(old, penalty=0.5, config=Config(fair_share=enforce)) == {"1": -500}


def test_time_on_hold_earns_nothing():
    freed = waiting("1", "slow", submitted_at=T0 - 48 * 3600)
    blocked_s = count_blocked({}, [replace(freed, blocked=True)], 47 * 3600)
    assert offsets(freed, blocked_s=count_blocked(blocked_s, [freed], 3600))["1"] < 500


def test_the_scale_follows_the_sites_weights():
    old = waiting("1", "slow", submitted_at=0)
    assert offsets(old, weights=PriorityWeights(age=0, fair_share=200_000)) == {"1": 20_000}
    assert offsets(old, weights=None) == {}
    assert offsets(old, config=Config(mode=Mode.ENFORCE, priority={"max_points": 0})) == {}


def test_what_is_settled_or_not_ours_is_left_alone():
    quick = waiting("1", "quick")
    assert not offsets(
        replace(quick, priority_offset=offsets(quick)["1"]),
        waiting("2", "quick", priority_offset=99_000),
        waiting("3", "quick", priority_offset=123),
        waiting("4", "quick", is_rerun=True),
        waiting("5", "quick", blocked=True),
    )


def test_an_offset_does_not_flicker_between_two_steps():
    def moved(hours, offset):
        old = waiting("1", "slow", submitted_at=T0 - hours * 3600, priority_offset=offset)
        return offsets(old).get("1")

    assert [moved(37.1, 800), moved(37.3, 750), moved(37.9, 750)] == [None, None, 800]


def test_a_change_that_does_not_take_is_not_a_new_decision_at_every_look():
    def occasion(after_s):
        pending = (waiting("1", "quick"),)
        snapshot = Snapshot(at=T0 + after_s, pending=pending, priority_weights=WEIGHTS)
        return prioritize(snapshot, RUNTIMES, lambda _: 0, {}, ENFORCE)[0].occasion

    assert occasion(0) == occasion(30) != occasion(600)


@settings(derandomize=True, deadline=None)
@given(st.integers(-20, 20), st.integers(48, 999), st.sampled_from(["quick", "slow"]))
def test_no_boost_lifts_a_job_over_one_that_has_waited_long_enough(step, hours, name):
    old = waiting("1", "slow", submitted_at=T0 - hours * 3600, priority_offset=50 * step)
    found = offsets(old, waiting("2", name))
    assert found.get("1", old.priority_offset) == 1000 >= found["2"]


@settings(derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["quick", "slow"]),
            st.booleans(),
            st.integers(4000, 4200),
            st.sampled_from([0, 500, -1000]),
            st.sampled_from(["physics", "advised"]),
        ),
        max_size=8,
    ),
    st.floats(0, 1),
)
def test_bounded_and_no_sharer_is_lifted_over_a_whole_gpu_job(queue, penalty):
    jobs = [
        waiting(
            str(id),
            name,
            granted=SHARE if shares else None,
            priority=base + offset,
            priority_offset=offset,
            account="physics" if shares else account,
        )
        for id, (name, shares, base, offset, account) in enumerate(queue)
    ]
    advised = {"account_modes": {"advised": "advise"}}
    config = Config(mode=Mode.ENFORCE, priority=advised, fair_share=advised)
    changed = offsets(*jobs, config=config, penalty=penalty)
    assert all(abs(offset) <= 1000 for offset in changed.values())

    def before(one):
        return one.priority - one.priority_offset

    def after(one):
        enforced = one.account != "advised" and one.id in changed
        return before(one) + changed[one.id] if enforced else one.priority

    for sharer in (one for one in jobs if one.granted):
        ahead = [one for one in jobs if not one.granted and before(one) >= before(sharer)]
        assert all(after(one) >= after(sharer) for one in ahead)
