"""How much the desk lets into Ray. The live side is in tests/ray."""

from unittest.mock import Mock

import pytest

from gputrim.common.config.fair_share import FairShareSettings
from gputrim.common.decide.fair_share import Standing
from gputrim.common.decide.ledger import Ledger
from gputrim.common.records.jobs import Kind, Snapshot
from gputrim.ray_integration.admission.desk import Desk
from gputrim.ray_integration.admission.jobs import JobRefusedError, offer
from gputrim.ray_integration.admission.lag import Lag
from gputrim.ray_integration.admission.messages import Holding, JobOrder, Knock, Tenant, Ticket
from gputrim.ray_integration.tables import Gpus
from support.records import T0, job

SETTINGS = FairShareSettings.model_validate({"accounts": {"capped": {"max_gpus": 4}}})
STANDING = Standing.of(SETTINGS, Ledger(SETTINGS), Snapshot(at=T0))
FULL, EMPTY = Gpus(total=8, free=0), Gpus(total=8, free=8)


def knock(desk, gpus, account="a", *, waiting=(1,) * 40, holding=(), at=T0):
    """Returns how many are admitted."""
    tickets = tuple(Ticket(n, Kind.TASK, size) for n, size in enumerate(waiting))
    held = tuple(Holding(Kind.TASK, size, 1) for size in holding)
    tenant = Tenant(user="alice", account=account)
    desk.hear(Knock(driver=account, tenant=tenant, waiting=tickets, holding=held), at)
    desk.observe(gpus, STANDING, at)
    desk.admit(STANDING, at)
    return len(desk.granted(account))


def test_ray_gets_a_little_more_than_it_can_run_and_an_answer_can_be_repeated():
    desk = Desk()
    assert [knock(desk, EMPTY), knock(desk, EMPTY)] == [9, 9]


def test_the_autoscaler_sees_all_that_it_could_serve():
    assert knock(Desk(), Gpus(total=0, free=0, most=24)) == 24
    assert knock(Desk(), Gpus(total=0, free=0, most=24), "capped") == 4


def test_work_wider_than_the_cluster_goes_to_ray_and_blocks_nobody():
    desk = Desk()
    assert knock(desk, EMPTY, "wide", waiting=[64]) == 1
    assert knock(desk, EMPTY) == 9


def test_admitted_work_that_cannot_run_does_not_leave_gpus_free_for_long():
    desk = Desk()
    for second in range(3):
        knock(desk, EMPTY, "stuck", waiting=(), holding=[1] * 9, at=T0 + second)
        admitted = knock(desk, EMPTY, at=T0 + second + 0.5)
    assert admitted >= 8


def test_nothing_small_is_sent_past_a_wide_task_that_waits_inside_ray():
    desk = Desk()
    knock(desk, Gpus(total=8, free=7), "wide", waiting=(), holding=[8])
    assert knock(desk, Gpus(total=8, free=7), holding=[1]) == 0


def test_a_driver_that_vanishes_gives_its_room_back():
    desk = Desk()
    knock(desk, FULL, "gone", waiting=(), holding=[1] * 10)
    assert [knock(desk, FULL, at=T0 + 5), knock(desk, FULL, at=T0 + 11)] == [0, 9]


def test_work_that_passed_no_gate_counts_against_the_quota():
    desk = Desk()
    desk.reconcile(Snapshot(at=T0, running=(job(account="capped", gpus=3),)))
    assert knock(desk, EMPTY, "capped") == 1


def test_time_spent_waiting_inside_ray_is_not_taken_for_use():
    lag = Lag()
    running = (job(gpus=3, started_at=T0),)
    for at in range(0, 100, 10):
        lag.observe({("physics", "alice"): 4, ("stuck", "bob"): 10}, T0 + at)
        lag.compare(Snapshot(at=T0 + at, running=running))
    assert lag.gpus == pytest.approx({("physics", "alice"): 1, ("stuck", "bob"): 3}, rel=0.01)


@pytest.mark.parametrize(
    ("answer", "raised"),
    [
        ("500: No available agent to submit job, please try again later.", RuntimeError),
        ("502: Bad Gateway", RuntimeError),
        ("500: Traceback\nRuntimeError: Request failed with status code 400: no", JobRefusedError),
    ],
)
def test_a_job_is_given_up_only_if_ray_calls_it_invalid(answer, raised):
    client = Mock()
    client.submit_job.side_effect = RuntimeError(f"Request failed with status code {answer}.")
    order = JobOrder(id="job", tenant=Tenant(user="alice", account="a"), entrypoint="true")
    with pytest.raises(raised):
        offer(client, order, None)
