from dataclasses import replace

import pytest

from gputrim.common.measure.attribution import moment_of
from gputrim.common.records.jobs import Resources, Slot
from gputrim.common.records.samples import DeviceReading, NodeSample, ProcessReading
from support.records import T0, job

WHOLE = job("1", started_at=T0, slots=(Slot("n1", 0),))
SHARE = replace(WHOLE, granted=Resources(gpus=0.25, gpu_memory_mib=20480))


def card(*processes, index=0, busy=0.9):
    readings = tuple(
        ProcessReading(pid=pid, job_id=owner, memory_mib=mib, busy=own_busy)
        for pid, (owner, mib, own_busy) in enumerate(processes)
    )
    total = sum(process.memory_mib or 0 for process in readings)
    return DeviceReading(
        uuid=f"GPU-{index}", gpu_index=index, busy=busy, memory_mib=total, processes=readings
    )


def sample(*devices, at=T0 + 60):
    return NodeSample(sequence=1, at=at, interval_s=10, devices=devices)


@pytest.mark.parametrize(
    ("attempt", "devices", "memory_and_busy"),
    [
        pytest.param(WHOLE, [card(("1", 500, 0.5))], (500, 0.9), id="alone: the card's figures"),
        pytest.param(WHOLE, [card(busy=0)], (0, 0), id="allocated with no process: idle"),
        pytest.param(
            SHARE, [card(("1", 500, 0.0), ("2", 900, 0.9))], (500, 0), id="idle beside a busy one"
        ),
        pytest.param(SHARE, [card(("2", 900, 0.9))], (0, 0), id="only a neighbour runs"),
        pytest.param(
            SHARE,
            [card(("1", 500, None), ("2", 900, None))],
            (500, None),
            id="no busy figure for each process",
        ),
        pytest.param(
            SHARE, [replace(card(), processes=None)], (None, None), id="no process list on a share"
        ),
        pytest.param(
            WHOLE,
            [card(("1", 500, 0.2), (None, 30000, 0.7))],
            (500, 0.2),
            id="an orphan's use is kept off the next job",
        ),
        pytest.param(
            WHOLE, [card((None, 30000, 0.9))], (None, None), id="an unowned process may be its own"
        ),
        pytest.param(
            WHOLE,
            [card(busy=0), card(("1", 500, 0.9), index=1)],
            (None, None),
            id="it works on a card that it was not given",
        ),
        pytest.param(
            WHOLE, [replace(card(), memory_mib=30000)], (30000, 0.9), id="its processes are hidden"
        ),
        pytest.param(
            SHARE, [replace(card(), memory_mib=30000)], (None, None), id="sharers are hidden"
        ),
        pytest.param(
            WHOLE,
            [card(("1", 500, 0.0), (None, 30, 0.9))],
            (500, None),
            id="an MPS server is credited with its work",
        ),
        pytest.param(SHARE, [card()], (0, None), id="a busy card lists no process"),
        pytest.param(WHOLE, [card(index=1)], (None, None), id="its card did not answer"),
    ],
)
def test_a_jobs_own_part(attempt, devices, memory_and_busy):
    (gpu,) = moment_of(attempt, "n1", sample(*devices)).gpus
    assert (gpu.memory_mib, gpu.busy) == memory_and_busy


def test_a_run_is_shared_only_while_both_are_on_the_card():
    assert moment_of(SHARE, "n1", sample(card(("1", 1, 0), ("2", 1, 0)))).shared
    assert not moment_of(SHARE, "n1", sample(card(("2", 1, 0)))).shared
    assert not moment_of(SHARE, "n1", sample(card(("1", 1, 0), ("2", 0, 0)))).shared


def test_only_the_time_within_the_attempt_counts():
    ended = replace(WHOLE, ended_at=T0 + 53)
    assert moment_of(ended, "n1", sample(card(), at=T0 + 4)).interval_s == 4
    assert moment_of(ended, "n1", sample(card(), at=T0 + 60)).interval_s == 3
    assert moment_of(ended, "n1", sample(card(), at=T0 + 70)) is None
    assert moment_of(ended, "n1", sample(card(), at=T0 - 1)) is None


def test_with_no_slots_known_its_cards_are_those_that_it_touches():
    moment = moment_of(replace(WHOLE, slots=()), "n1", sample(card(), card(("1", 5, 1), index=1)))
    assert [gpu.gpu_index for gpu in moment.gpus] == [1]
