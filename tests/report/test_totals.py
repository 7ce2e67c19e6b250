"""The store's running totals, against sums worked out from the runs themselves."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from sqlalchemy import func, select

from gputrim.common.records.decisions import Action, Decision, Mode, Policy
from gputrim.common.records.jobs import Resources, State, Workload
from gputrim.common.records.runs import Run
from gputrim.common.report.usage import GroupBy, UsageQuery, Vacancy
from gputrim.common.store import tables
from gputrim.common.store.reports import read_usage
from gputrim.common.store.store import Changes, Store
from support.measured import Stretch, measured
from support.records import T0, job, run

HOUR, DAY = 3600, 86400
MIDNIGHT = T0 - T0 % DAY
NAMES = {
    GroupBy.USER: lambda job: job.user,
    GroupBy.ACCOUNT: lambda job: job.account,
    GroupBy.WORKLOAD: lambda job: f"{job.user}: {job.name}",
    GroupBy.PARTITION: lambda job: job.partition,
    GroupBy.GPU_TYPE: lambda job: job.held.gpu_type or "",
}


@pytest.fixture
def store(store_config):
    opened = Store.open(store_config)
    yield opened
    opened.close()


@pytest.fixture
def usage(store, store_config):
    def usage(since=0, until=T0 + 999 * DAY, by=GroupBy.USER, **prices_and_filters):
        prices = store_config.prices.model_copy(update=prices_and_filters.pop("prices", {}))
        query = UsageQuery(by=by, since=since, until=until, **prices_and_filters)
        return read_usage(store, store_config.model_copy(update={"prices": prices}), query)

    return usage


def some_moment(chance):
    return MIDNIGHT + chance.randrange(70) * DAY + chance.choice([0, chance.uniform(0, DAY)])


def random_runs(count):
    chance = random.Random(3)
    return [
        run(
            str(number % 150),
            started_at=some_moment(chance) + number // 150,
            runtime_s=chance.choice([0, 90, DAY, chance.uniform(0, 40 * DAY)]),
            user=chance.choice(["alice", "bob"]),
            account=chance.choice(["physics", "bio"]),
            partition=chance.choice(["gpu", "debug"]),
            name=(name := chance.choice(["train", "serve"])),
            workload=Workload(str(number), name),
            requested=Resources(chance.choice([0.25, 1, 8]), chance.choice(["a100", None])),
        )
        for number in range(count)
    ]


def test_any_period_and_grouping_matches_the_runs(store, usage):
    runs, chance = random_runs(300), random.Random(4)
    store.import_runs(runs[:200])
    store.save_runs(runs[100:])
    store.import_runs(runs)
    for by in list(GroupBy) * 6:
        since = some_moment(chance)
        until = chance.choice([since + chance.uniform(1, 2 * DAY), some_moment(chance) + 70 * DAY])
        hours, started = Counter(), Counter()
        for one in (stored.job for stored in runs):
            inside_s = max(min(one.ended_at, until) - max(one.started_at, since), 0)
            hours[NAMES[by](one)] += one.held.gpus * inside_s / HOUR
            started[NAMES[by](one)] += since <= one.started_at < until
        rows = usage(since, until, by).rows
        found = Counter({row.name: row.hours.allocated_gpu_hours for row in rows})
        assert dict(+found) == pytest.approx(dict(+hours))
        assert +Counter({row.name: row.runs for row in rows}) == +started


def test_a_run_counts_once_from_start_to_correction_to_expiry(store, usage):
    ended = run(runtime_s=3 * DAY, busy=0.5)
    store.save_runs([Run(replace(ended.job, ended_at=None, state=State.RUNNING))])
    store.totals.save_vacancies([Vacancy(T0, T0 + HOUR, "", "", 0)])
    assert usage().total.hours.allocated_gpu_hours == 1  # until the service last saw it
    store.save_runs([Run(ended.job)])
    assert (usage().total.hours.cost, usage().total.hours.wasted_cost) == (144, None)
    store.save_runs([ended, ended])
    assert (usage().total.runs, usage().total.hours.wasted_cost) == (1, 72)
    store.prune(runs_before=T0 + 9 * DAY, details_before=0)
    with store.engine.connect() as connection:
        assert connection.scalar(select(func.count()).select_from(tables.totals)) == 0


def test_an_import_beside_the_service_counts_nothing_twice(store, usage):
    runs = random_runs(60)
    writers = [store.import_runs, store.save_runs] * 3
    with ThreadPoolExecutor(len(writers)) as pool:
        list(pool.map(lambda write: write(runs), writers))
    assert usage().total.runs == 60


def test_a_new_price_applies_to_the_past(store, usage):
    store.save_runs([run(runtime_s=2 * DAY, requested=Resources(1, "h100"))])
    assert usage(prices={"by_gpu_type": {"h100": 5}}).total.hours.cost == 240


def test_a_hang_stays_out_of_the_effective_total(store, usage):
    hung, timeline = measured(Stretch(60, [{"busy": 1, "memory_busy": 0, "power_w": 90}]))
    store.save(Changes(closed_runs=[hung], timelines={hung.job.key: timeline}))
    assert usage().total.hours.effective_gpu_hours == 0


def test_waits_releases_and_freed_hours_follow_the_filter(store, usage):
    share = {"granted": Resources(0.25), "trimmed": True, "runtime_s": 4 * HOUR}
    store.save_runs(
        [
            run("1", qos="high", submitted_at=T0 - 60, **share),
            run("2", qos="low", submitted_at=T0 - 3 * HOUR, state=State.TIMEOUT, **share),
            run("3", qos="low", submitted_at=T0 - HOUR, user="bob"),
        ]
    )
    idle = job("3", user="bob", started_at=T0)
    facts = {"policy": Policy.IDLE, "job": idle, "at": T0 + 1800, "reason": "idle"}
    store.journal.record(Decision(action=Action.RELEASE, mode=mode, **facts) for mode in Mode)
    everyone, alice = usage(), usage(user="alice")
    waits = [(q.qos, q.runs, q.mean_wait_s, q.waited_over_an_hour) for q in everyone.queues]
    assert waits == [("high", 1, 60, 0), ("low", 2, 2 * HOUR, 1)]
    assert (everyone.released_jobs, everyone.released_gpu_hours_at_most) == (1, 1.5)
    assert (alice.released_jobs, alice.total.runs, alice.total.hours.freed_gpu_hours) == (0, 2, 2)


def test_unallocated_hours_are_clipped_and_belong_to_no_user(store, usage):
    spell = T0, T0 + HOUR
    store.totals.save_vacancies(
        [Vacancy(*spell, "a100", "gpu,debug", 4 * HOUR), Vacancy(*spell, "l4", "debug", 2 * HOUR)]
    )
    report = usage(T0 + HOUR / 2, by=GroupBy.PARTITION)
    assert {row.name: row.unallocated_gpu_hours for row in report.rows} == {"gpu": 2, "debug": 3}
    assert (report.total.unallocated_gpu_hours, report.watched_s) == (3, HOUR / 2)
    assert usage(user="alice").total.unallocated_gpu_hours is None


def test_rows_beyond_the_most_are_summed_not_dropped(store, usage):
    store.save_runs(run(str(n), user=f"u{n}", runtime_s=n * HOUR) for n in range(1, 6))
    report = usage(most_rows=2)
    assert [row.name for row in report.rows] == ["u5", "u4"]
    assert (report.rest.name, report.rest.hours.allocated_gpu_hours) == ("3 more", 6)
