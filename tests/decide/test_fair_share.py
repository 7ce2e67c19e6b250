import heapq
import random
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from gputrim.common.config.fair_share import FairShareSettings
from gputrim.common.decide.fair_share import Standing, admit
from gputrim.common.decide.ledger import Ledger
from gputrim.common.decide.quotas import Quota, Quotas
from gputrim.common.records.jobs import Account, Kind, Resources, Snapshot, State
from support.records import T0, job, node

HOUR = 3600


def rules(**fields):
    return FairShareSettings.model_validate(fields)


def weights(**by_name):
    return rules(accounts={name: {"weight": weight} for name, weight in by_name.items()})


def standing(settings, ledger=None, **snapshot):
    return Standing.of(
        settings, ledger or Ledger(settings), Snapshot(at=T0, nodes=(node(),), **snapshot)
    )


def queue(account, count=1, **fields):
    return [job(f"{account}{n}", account=account, **fields) for n in range(count)]


def started(jobs, at=T0):
    return [replace(each, state=State.RUNNING, started_at=at) for each in jobs]


def charged(settings, jobs, hours, idle=None, since=T0):
    ledger = Ledger(settings)
    for at in (since, since + hours * HOUR):
        ledger.charge(Snapshot(at=at, running=tuple(jobs)), idle or {})
    return ledger


def split(admitted):
    gpus = Counter()
    for each in admitted:
        gpus[each.account] += each.held.gpus
    return gpus


TREE = rules(accounts={"lab": {}, "x": {"parent": "lab"}, "y": {"parent": "lab", "weight": 3}})
SPLITS = {
    "by weight": (weights(a=1, b=1, c=2), {"a": 99, "b": 99, "c": 99}, {"a": 2, "b": 2, "c": 4}),
    "unused share is lent": (weights(a=1, b=1, c=2), {"a": 99, "c": 1}, {"a": 7, "c": 1}),
    "down the tree": (TREE, {"x": 99, "y": 99, "z": 99}, {"x": 1, "y": 3, "z": 4}),
    "lent to a sibling first": (TREE, {"x": 99, "z": 99}, {"x": 4, "z": 4}),
    "weight 0 gets what is left": (weights(a=0, b=1), {"a": 99, "b": 6}, {"a": 2, "b": 6}),
    "weights of 0 take turns": (weights(a=0, b=0), {"a": 99, "b": 99}, {"a": 4, "b": 4}),
}


@pytest.mark.parametrize(("settings", "asked", "given"), SPLITS.values(), ids=SPLITS)
def test_how_eight_gpus_are_split(settings, asked, given):
    waiting = [each for account, count in asked.items() for each in queue(account, count)]
    assert split(admit(waiting, [], 8, standing(settings), T0)) == given


def test_the_schedulers_own_accounts_hold():
    known = standing(weights(a=1), accounts={"a": Account("a", weight=3)})
    assert split(admit(queue("a", 9) + queue("b", 9), [], 8, known, T0)) == {"a": 6, "b": 2}


def test_users_share_their_account():
    waiting = queue("a", 9) + queue("a", 9, user="bob", submitted_at=T0 + 1)
    users = Counter(each.user for each in admit(waiting, [], 8, standing(rules()), T0))
    assert users == {"alice": 4, "bob": 4}


def test_a_share_of_a_card_counts_as_that_share():
    admitted = admit(queue("a", 99, gpus=0.25) + queue("b", 99), [], 8, standing(rules()), T0)
    assert Counter(each.account for each in admitted) == {"a": 16, "b": 4}
    ledger = charged(rules(), started(queue("a", gpus=0.25)), hours=8)
    assert ledger.period_gpu_hours() == {"a": 2}


def test_past_use_counts_and_fades():
    ledger = charged(rules(), started(queue("a", gpus=4)), hours=240)
    both = queue("a", 9) + queue("b", 9)
    assert split(admit(both, [], 8, standing(rules(), ledger), T0)) == {"a": 2, "b": 6}
    ledger.charge(Snapshot(at=T0 + 264 * HOUR), {})
    assert ledger.mean_gpus()["a", "alice"] == pytest.approx(2, rel=0.01)


def test_a_job_is_charged_once_even_if_it_ran_while_the_service_was_away():
    ledger = charged(rules(), [], hours=1)
    ended = replace(started(queue("a"), T0 + 2 * HOUR)[0], ended_at=T0 + 5 * HOUR)
    for hours in (6, 7, 3, 4):  # with a clock that is set back
        ledger.charge(Snapshot(at=T0 + hours * HOUR, ended=(ended,)), {})
    assert ledger.period_gpu_hours() == {"a": 3}


def test_idling_lowers_priority_and_work_does_not_raise_it():
    [idle] = started(queue("a", gpus=4))
    busy = replace(idle, id="busy", requested=Resources(gpus=64))
    alone = charged(rules(), [idle], 8, {idle.key: 4}).penalty(idle)
    assert alone == charged(rules(), [idle, busy], 8, {idle.key: 4}).penalty(idle) == 0.55
    assert charged(rules(), [busy], 8).penalty(idle) == 0
    assert charged(rules(), [idle], 8, {idle.key: 4}).penalty(replace(idle, user="bob")) == 0


def test_a_class_goes_first_only_for_the_accounts_that_may_use_it():
    known = standing(rules(classes={"urgent": {"rank": 1, "accounts": ["a"]}, "low": {"rank": -1}}))
    waiting = queue("d", qos="low") + queue("c") + queue("b", qos="urgent", submitted_at=T0 + 1)
    waiting += queue("a", 2, qos="urgent", submitted_at=T0 + 2)
    assert [each.account for each in admit(waiting, [], 8, known, T0)] == list("aacbd")


@pytest.mark.parametrize(
    ("waited_s", "kind", "passed"),
    [(0, Kind.TASK, 4), (600, Kind.TASK, 0), (600, Kind.ACTOR, 4)],
)
def test_small_work_stops_passing_a_wide_job_that_can_be_served(waited_s, kind, passed):
    holding = started(queue("b", 4, kind=kind))
    waiting = queue("a", gpus=8) + queue("b", 9)
    assert len(admit(waiting, holding, 8, standing(rules()), T0 + waited_s)) == passed


def hold(limits, wanted, holding=(), ledger=None):
    settings = rules(accounts={"lab": limits, "x": {"parent": "lab"}})
    return Quotas(standing(settings, ledger).rules, holding, T0).hold(wanted)


def test_a_gpu_quota_covers_the_subtree_and_clears_as_jobs_reach_their_limits():
    holding = started(queue("x"), T0 - HOUR) + started(queue("lab"))
    assert hold({"max_gpus": 3}, queue("x")[0], holding) is None
    assert hold({"max_gpus": 2}, queue("x")[0], holding).clears_at == T0 + HOUR
    assert hold({"max_gpus": 2}, queue("x", gpus=2)[0], holding).reason == (
        "It waits for account lab's quota of 2 GPUs, with 2 GPUs used. "
        "That should clear by 2027-01-15 10:00 UTC, as running jobs end."
    )
    assert hold({"max_gpus": 2}, queue("x", gpus=3)[0]).never


def test_a_memory_quota_counts_whole_cards_and_shares():
    limits, holding = {"max_gpu_memory_mib": "100G"}, started(queue("x"))
    small = job(account="x", requested=Resources(gpus=0.25, gpu_memory_mib=20480))
    assert hold(limits, small, holding) is None
    assert hold(limits, queue("x")[0], holding).quota is Quota.GPU_MEMORY


def test_gpu_hours_clear_with_the_period():
    ledger = charged(rules(), started(queue("x", gpus=2)), hours=5)
    assert hold({"max_gpu_hours": 11}, queue("x")[0], ledger=ledger) is None
    february = datetime(2027, 2, 1, tzinfo=UTC).timestamp()
    assert hold({"max_gpu_hours": 10}, queue("x")[0], ledger=ledger).clears_at == february
    ledger.charge(Snapshot(at=february + HOUR, running=tuple(started(queue("x")))), {})
    assert ledger.period_gpu_hours() == {"x": 1}


@pytest.mark.parametrize(
    ("accounts", "complaint"),
    [
        ({"a": {"parent": "b"}}, "'b' is not among"),
        ({"a": {"parent": "b"}, "b": {"parent": "a"}}, "a -> b -> a"),
    ],
)
def test_accounts_must_form_a_tree(accounts, complaint):
    with pytest.raises(ValidationError, match=complaint):
        rules(accounts=accounts)


@pytest.mark.parametrize(
    ("by_name", "sizes", "gpus"),
    [
        ({"a": 1, "b": 1, "c": 2}, (1, 1, 1), 8),
        ({"a": 1, "b": 1, "c": 2}, (1, 1, 1), 3),
        ({"a": 1, "b": 1, "c": 2}, (1, 1, 1), 9.7),
        ({"a": 1, "b": 3}, (1, 1), 5),
        ({"a": 1, "b": 1}, (4, 8), 8),
        ({"a": 0, "b": 0}, (4, 8), 8),
    ],
)
@pytest.mark.parametrize("task_s", [1, HOUR])
def test_steady_demand_settles_at_the_shares(by_name, sizes, gpus, task_s):
    settings, lengths = weights(**by_name), random.Random(1)
    ledger, running, now, held_s = Ledger(settings), [], T0, Counter()
    waiting = [
        each
        for name, size in zip(by_name, sizes, strict=True)
        for each in queue(name, 8, gpus=size, submitted_at=T0 - HOUR)
    ]
    carry = {}
    for number in range(1500):
        holding = [each for _, _, each in running]
        for each in admit(waiting, holding, gpus, standing(settings, ledger), now, carry):
            seconds = lengths.uniform(0.5, 1.5) * task_s
            held_s[each.account] += seconds * each.held.gpus * (number > 300)
            heapq.heappush(
                running,
                (now + seconds, number, replace(each, id=str(now + seconds), started_at=now)),
            )
        now = running[0][0]
        ledger.charge(Snapshot(at=now, running=tuple(each for _, _, each in running)), {})
        heapq.heappop(running)
    total = sum(by_name.values())
    for name, weight in by_name.items():
        due = weight / total if total else 1 / len(by_name)
        assert held_s[name] / held_s.total() == pytest.approx(due, rel=0.05)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.lists(
        st.tuples(st.sampled_from(["x", "y", "z"]), st.sampled_from([0.25, 1, 2, 8])), max_size=30
    ),
    st.integers(0, 16),
    st.integers(0, 8),
)
def test_admission_keeps_within_the_cluster_and_the_quota_and_wastes_nothing(asked, gpus, quota):
    accounts = {"lab": {"max_gpus": quota}, "x": {"parent": "lab"}, "y": {"parent": "lab"}}
    waiting = [job(str(n), account=name, gpus=size) for n, (name, size) in enumerate(asked)]
    admitted = admit(waiting, [], gpus, standing(rules(accounts=accounts)), T0)
    given = split(admitted)
    room, allowance = gpus - given.total(), quota - given["x"] - given["y"]
    assert room >= 0
    assert allowance >= 0
    assert len(set(admitted)) == len(admitted)
    for left in set(waiting) - set(admitted):
        assert left.held.gpus > (room if left.account == "z" else min(room, allowance))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.sampled_from([0.25, 1, 2]), min_size=1, max_size=3),
    st.integers(1, 4),
    st.sampled_from([(4, 99), (99, 4), (6, 5)]),
    st.sampled_from(["x", "y"]),
)
def test_a_stream_of_small_work_starves_no_wide_job(sizes, width, room, account):
    gpus, quota = room
    accounts = {"lab": {"max_gpus": quota}, "x": {"parent": "lab"}, "y": {"parent": "lab"}}
    known = standing(rules(accounts=accounts))
    wide, running = job("wide", account="x", gpus=width, user="bob"), []
    small = [job(str(n), account=account, gpus=sizes[n % len(sizes)]) for n in range(20)]
    for minute in range(40):
        now = T0 + 60 * minute
        waiting = [replace(each, submitted_at=now) for each in small] + [wide] * bool(minute)
        running = running[1:] + admit(waiting, running[1:], gpus, known, now)
        if wide in running:
            break
    assert wide in running


def test_a_quota_is_not_kept_for_a_job_that_actors_leave_too_little():
    known = standing(rules(accounts={"a": {"max_gpus": 4}}))
    waiting = [job("wide", account="a", gpus=4), *queue("a", 9), *queue("b", 2)]
    for kind, admitted in ((Kind.ACTOR, {"a": 3, "b": 2}), (Kind.TASK, {"b": 2})):
        holding = started(queue("a", kind=kind))
        assert split(admit(waiting, holding, 8, known, T0 + HOUR)) == admitted


def test_charging_goes_on_after_a_clock_was_a_year_ahead():
    jobs = started(queue("a"))
    ledger = charged(rules(), jobs, hours=365 * 24)
    for hours in (1, 3):
        ledger.charge(Snapshot(at=T0 + hours * HOUR, running=tuple(jobs)), {})
    assert ledger.period_gpu_hours() == {"a": 2}


def test_owners_that_have_left_are_forgotten():
    ledger, carry = charged(rules(), started(queue("a") + queue("b")), hours=1), {}
    admit(queue("a", 9) + queue("b", 9), [], 3, standing(rules(), ledger), T0, carry)
    assert carry
    for days in (20, 40):
        ledger.charge(Snapshot(at=T0 + days * 24 * HOUR), {})
    admit(queue("c"), [], 3, standing(rules(), ledger), T0, carry)
    assert (ledger.books.balances, carry) == ({}, {})


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.integers(1, 99), max_size=6), st.integers(0, 40), st.integers(1, 60))
def test_a_charge_does_not_depend_on_when_the_ledger_looks(looks, start, hours):
    [running] = started(queue("a", gpus=2), T0 + start * HOUR)
    ended = replace(running, ended_at=T0 + (start + hours) * HOUR)

    def after(looks):
        ledger = Ledger(rules())
        for at in (T0 + hour * HOUR for hour in (0, *sorted(looks), 100)):
            listed = {"ended": (ended,)} if at >= ended.ended_at else {"running": (running,)}
            ledger.charge(Snapshot(at=at, **listed), {running.key: 1})
        return ledger.period_gpu_hours()["a"], ledger.mean_gpus()["a", "alice"]

    assert after(looks) == pytest.approx((2 * hours, after([])[1]))
