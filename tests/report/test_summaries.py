from contextlib import contextmanager

from gputrim.common.records.jobs import Snapshot
from gputrim.common.service.features.summaries import WEEK_S, Summaries
from gputrim.common.service.service import Service
from support.records import run
from support.service import ScriptedScheduler, config_in

MONDAY = 1_799_625_600.0  # 2027-01-11 00:00 UTC


@contextmanager
def summaries(folder, sent, **report):
    service = Service(config_in(folder, report=report), ScriptedScheduler(), [Summaries])
    service.notifier.send = lambda *message: sent.append(message)
    try:
        yield service.feature(Summaries)
    finally:
        service.close()


def test_each_owner_who_wasted_enough_gets_one_digest_a_week_across_restarts(tmp_path):
    last_week = {"started_at": MONDAY - 3 * 86400, "runtime_s": 20 * 3600}
    runs = [run("1", name="sweep", **last_week), run("2", user="bob", busy=0.95, **last_week)]
    sent = []
    for now in (MONDAY + 60, MONDAY + 86400, MONDAY + WEEK_S + 60):
        with summaries(tmp_path, sent, weekly_digest=True) as feature:
            feature.service.store.save_runs(runs)
            feature.decide(Snapshot(at=now))
    ((user, subject, text),) = sent
    assert (user, subject) == ("alice", "gputrim: 32.00 of 40.00 USD wasted last week")
    assert "alice: sweep: 32.00 of 40.00 USD wasted" in text
    assert "bob" not in text


def test_nothing_is_sent_or_appended_by_default(tmp_path):
    sent, ended = [], run(started_at=MONDAY - 3 * 86400, runtime_s=86400)
    with summaries(tmp_path, sent) as feature:
        feature.service.store.save_runs([ended])
        feature.run_closed(ended)
        feature.decide(Snapshot(at=MONDAY + 60))
        assert sent == feature.service.scheduler.applied == []
