import pytest

from gputrim.common.decide.activity import Activity
from gputrim.common.records.jobs import Slot
from gputrim.common.records.samples import ProcessReading
from support.idling import (
    CPU_ONLY,
    LOADING,
    NO_SAMPLE,
    SILENT,
    STUCK,
    UNTOUCHED,
    WORK,
    Idling,
    card,
    host,
    running,
)

SERVER = card(), host(serves_requests=True)
MIG_SLICE = card(None, power_w=None), host()


@pytest.mark.parametrize(
    ("phases", "activity"),
    [
        ([(45, LOADING)], Activity.STARTING),
        ([(45, LOADING), (1, WORK)], Activity.WORKING),
        ([(125, LOADING)], Activity.NEVER_USED),
        ([(20, UNTOUCHED)], Activity.NEVER_USED),
        ([(20, WORK), (200, CPU_ONLY)], Activity.CPU_PAUSE),
        ([(5, WORK), (40, SILENT)], Activity.ABANDONED),
        ([(5, WORK), (30, STUCK)], Activity.HUNG),
        ([(5, WORK), (20, STUCK)], Activity.WORKING),
        ([(5, WORK), (60, (STUCK[0], host(1, io_mib_s=5)))], Activity.WORKING),
        ([(5, WORK), (60, (card(1.0, memory_busy=None), host(1)))], Activity.WORKING),
        ([(5, WORK), (60, SERVER)], Activity.SERVER_WAITING),
        ([(60, MIG_SLICE)], Activity.NOT_MEASURED),
        ([(60, (card(None, power_w=None, sm_activity=0.4), host()))], Activity.WORKING),
        ([(5, WORK), (5, NO_SAMPLE)], Activity.NOT_MEASURED),
        ([(60, (card(), None))], Activity.NOT_MEASURED),
        ([(60, (card(), host(io_mib_s=None)))], Activity.NOT_MEASURED),
        ([(60, NO_SAMPLE), (40, UNTOUCHED)], Activity.ABANDONED),
    ],
)
def test_what_a_job_is_doing(phases, activity):
    cluster = Idling(mode="observe")
    for minutes, doing in phases:
        cluster.run(minutes, doing)
    assert cluster.seen.activity is activity


def test_unused_cards_are_named():
    cluster = Idling(running(gpus=4)).run(40, ([WORK[0], card(), WORK[0], card()], host(2)))
    assert cluster.seen.activity is Activity.PARTLY_USED
    assert cluster.seen.unused == (Slot("n1", 1), Slot("n1", 3))
    assert cluster.seen.gpus[Slot("n1", 0)] is Activity.WORKING


def test_a_node_without_a_process_is_still_seen():
    two_nodes = running(gpus=2, slots=(Slot("a", 0), Slot("b", 0)))
    cluster = Idling(two_nodes).run(40, ([WORK[0], card()], {"a": host(2)}))
    assert cluster.seen.unused == (Slot("b", 0),)
    assert cluster.run(46, (card(), {"a": host()})).released == ["1"]


def test_a_node_is_not_vacant_while_the_job_has_a_process_on_its_card():
    two_nodes = running(gpus=2, slots=(Slot("a", 0), Slot("b", 0)))
    held = card(processes=(ProcessReading(pid=7, job_id="1"),))
    cluster = Idling(two_nodes).run(60, (held, {"a": host()}))
    assert cluster.seen.activity is Activity.NOT_MEASURED


def test_counters_that_disagree_are_noted():
    cluster = Idling().run(1, (card(0.99, sm_activity=0.0), host()))
    assert cluster.seen.activity is Activity.WORKING
    assert cluster.watches[running().key].contradicted_at == cluster.now
