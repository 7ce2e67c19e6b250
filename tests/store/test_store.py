import stat
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

from gputrim.common.errors import GputrimError
from gputrim.common.records.decisions import Action, Decision, JournalEntry, Mode, Outcome, Policy
from gputrim.common.records.forecasts import Forecast
from gputrim.common.records.jobs import State, Workload
from gputrim.common.records.runs import Run, Timeline
from gputrim.common.store import forecast_cache, tables
from gputrim.common.store.database import SCHEMA_VERSION
from gputrim.common.store.forecast_cache import EVERY_WORKLOAD, ForecastCache
from gputrim.common.store.hash_key import hash_key
from gputrim.common.store.leadership import Leadership
from gputrim.common.store.store import Changes, Store
from gputrim.sandbox.waiting import wait_for
from support.records import T0, job, run
from support.service import config_in

DAY = 86400


@pytest.fixture
def store(store_config):
    opened = Store.open(store_config)
    yield opened
    opened.close()


def decision(attempt, action=Action.RELEASE, at=T0, **fields):
    common = {"policy": Policy.IDLE, "mode": Mode.ENFORCE, "reason": "idle"}
    return Decision(action=action, job=attempt, at=at, **common | fields)


def test_the_migrations_build_the_schema_that_the_code_uses(store):
    with store.engine.connect() as connection:
        context = MigrationContext.configure(connection)
        assert context.get_current_revision() == SCHEMA_VERSION
        assert compare_metadata(context, tables.metadata) == []


def test_a_store_from_a_newer_release_is_refused_untouched(store, store_config):
    with store.engine.begin() as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(GputrimError, match="newer gputrim"):
        Store.open(store_config)


def test_attempts_and_reused_ids_are_separate_runs_and_text_stays_text(store):
    name = "'; DROP TABLE runs; --\n\x00é"
    attempts = [
        run("7", started_at=T0 + n * DAY, label="5_2", array_id="5", name=name) for n in range(3)
    ]
    store.save_runs([*attempts, *attempts, run("8")])
    assert store.find_runs("7") == store.find_runs("5_2") == store.find_runs("5") == attempts
    assert store.find_runs("' OR '1'='1") == []


def test_clusters_that_share_a_database_see_only_their_own(store, store_config):
    other = Store(store.engine, "other")
    other.save_runs([run("7", label="5_2")])
    other.journal.record([decision(job("7", ticket="t"))])
    assert store.find_runs("7") == store.find_runs("5_2") == store.journal.find({"7"}) == []


def test_importing_twice_changes_nothing_and_never_overwrites_a_measurement(store):
    measured = run("1")
    store.save_runs([measured])
    history = [Run(measured.job), Run(run("2").job)]
    assert [store.import_runs(history), store.import_runs(history)] == [1, 0]
    assert store.find_runs("1") == [measured]


def test_closing_a_run_replaces_its_running_sums_with_its_timeline(store):
    ended = run("1")
    key = ended.job.key
    running = Run(replace(ended.job, state=State.RUNNING, ended_at=None))
    store.save(Changes(open_runs=[running], meters={key: "{}"}))
    assert (store.open_runs(), store.meters()) == ([running], {key: "{}"})
    timeline = Timeline(started_at=T0, step_s=8, gpus=({"busy": (0.5, None)},), host={})
    store.save(Changes(closed_runs=[ended], timelines={key: timeline}))
    assert (store.open_runs(), store.meters(), store.timeline(key)) == ([], {}, timeline)


def test_the_latest_runs_come_in_order_of_ending(store):
    store.save_runs(run(str(n), runtime_s=100 - n) for n in range(10))
    assert [each.job.id for each in store.closed_runs(most=3)] == ["2", "1", "0"]


def test_retention_drops_old_runs_and_details_but_never_a_running_job(store):
    old, new = run("1"), run("2", started_at=T0 + 9 * DAY)
    running = Run(job("3", started_at=T0, state=State.RUNNING))
    store.save_runs([old, new, running])
    store.journal.record([decision(old.job), decision(new.job, at=T0 + 9 * DAY)])
    store.prune(runs_before=T0 + 5 * DAY, details_before=T0 + 5 * DAY)
    assert [store.find_runs(n) for n in "123"] == [[], [new], [running]]
    assert [entry.decision.job.id for entry in store.journal.find({"1", "2"})] == ["2"]


def test_a_clock_that_is_years_ahead_from_the_start_costs_only_the_oldest_day(store):
    runs = [run(str(n), started_at=T0 + 2 * n * DAY) for n in range(3)]
    store.save_runs(runs)
    store.journal.record(decision(each.job, at=each.job.ended_at) for each in runs)
    store.prune(runs_before=T0 + 999 * DAY, details_before=T0 + 999 * DAY)
    assert list(store.closed_runs()) == runs[1:]
    assert [entry.decision.job.id for entry in store.journal.find({"0", "1", "2"})] == ["1", "2"]


def test_an_action_is_claimed_once_unless_it_was_skipped(store):
    entry = JournalEntry(decision(run("1").job), Outcome.STARTED)
    later = replace(entry, decision=replace(entry.decision, at=T0 + 60))
    assert [len(store.journal.claim([each, each])) for each in (entry, later)] == [1, 0]
    store.journal.settle([replace(entry, outcome=Outcome.SKIPPED)])
    assert store.journal.claim([later]) == [later]
    next_attempt = JournalEntry(decision(run("1", started_at=T0 + DAY).job), Outcome.STARTED)
    assert store.journal.claim([later, next_attempt]) == [next_attempt]


def test_a_submission_is_found_by_its_ticket_without_other_tasks_decisions(store):
    submitted = decision(job("", ticket="t"), Action.TRIM)
    store.journal.record([submitted, decision(job("2", ticket="t"))])
    assert store.journal.submissions(["t", "unknown"]) == {"t": submitted}
    assert [entry.decision for entry in store.journal.find({"1"}, {"t"})] == [submitted]


def test_the_cache_follows_changes_falls_back_to_relatives_and_obeys_the_site_wide_stop(store):
    cache, own, family = ForecastCache(), Forecast(last_run_at=1), Forecast(last_run_at=2)
    store.save(Changes(forecasts={"train": own, "train-family": family}))
    cache.refresh(store)
    assert cache.get(job()) == own
    assert cache.get(job(workload=Workload("new", "train-family"))) == family
    assert cache.get(job(workload=Workload("new", "new"))) is None
    for reason in ("too many misses", None):
        store.save(Changes(forecasts={EVERY_WORKLOAD: Forecast(suspended=reason)}))
        cache.refresh(store)
        assert cache.get(job()).suspended == reason


def test_a_full_cache_keeps_the_latest_forecasts_and_the_site_wide_stop(store, monkeypatch):
    monkeypatch.setattr(forecast_cache, "_MOST_FORECASTS", 2)
    store.save(Changes(forecasts={EVERY_WORKLOAD: Forecast(suspended="too many misses")}))
    following, restarted = ForecastCache(), ForecastCache()
    for key in "abac":
        store.save(Changes(forecasts={key: Forecast(last_run_at=1)}))
        following.refresh(store)
    restarted.refresh(store)
    for cache in (following, restarted):
        found = [cache.get(job(workload=Workload(key, ""))) for key in "abc"]
        assert [forecast.last_run_at for forecast in found] == [1, None, 1]
        assert {forecast.suspended for forecast in found} == {"too many misses"}


def test_one_service_leads_at_a_time(store):
    first, second = Leadership(store), Leadership(store)
    assert [first.hold(), second.hold(), first.hold()] == [True, False, True]
    first.release()
    wait_for("the lock to pass", second.hold)
    second.release()


def test_users_that_start_together_get_one_key(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        keys = set(pool.map(hash_key, [config_in(tmp_path)] * 8))
    assert len(keys) == 1
    assert len(keys.pop()) == 32


def test_the_store_and_the_key_are_private(tmp_path):
    config = config_in(tmp_path)
    store = Store.open(config)
    store.save_runs([run()])
    hash_key(config)
    assert {stat.S_IMODE(path.stat().st_mode) for path in config.state_dir.iterdir()} == {0o600}
    store.close()


@pytest.mark.parametrize(
    "url", ["mysql://u:secret@h/db", "secret", "postgresql://u:secret@/d?host=/none"]
)
def test_a_wrong_address_is_a_clear_error_that_keeps_the_password(tmp_path, url):
    with pytest.raises(GputrimError, match="store") as caught:
        Store.open(config_in(tmp_path, store={"url": url}))
    assert "secret" not in str(caught.value)
