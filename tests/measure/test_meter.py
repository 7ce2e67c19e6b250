from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gputrim.common.measure.meter import Meter
from gputrim.common.measure.track import MOST_STEPS
from gputrim.common.records.codec import decode, encode
from gputrim.common.records.jobs import Slot
from gputrim.common.records.samples import DeviceReading, HostReading, Moment
from support.records import T0, job

JOB = job(started_at=T0, slots=(Slot("n1", 0),))


def moment(tick, node="n1", host=None, **fields):
    gpu = DeviceReading(uuid="GPU-0", gpu_index=0, **fields)
    return Moment(key=JOB.key, node=node, at=T0 + 10 * tick, interval_s=10, gpus=(gpu,), host=host)


def meter_of(moments):
    meter = Meter()
    for each in moments:
        meter.add(each, 10)
    return meter


def test_a_gap_stays_missing_and_lowers_coverage_not_the_mean():
    meter = meter_of(moment(t, busy=0.5, memory_mib=100) for t in [*range(1, 11), *range(31, 41)])
    usage = meter.usage(JOB)
    assert (usage.mean_busy, usage.coverage) == (0.5, 0.5)
    assert set(meter.timeline(JOB).gpus[0]["busy"][14:37]) == {None}


def test_a_node_that_never_reported_is_listed_as_not_measured():
    wide = replace(JOB, slots=(Slot("n1", 0), Slot("n2", 0)))
    meter = meter_of(moment(t, busy=1, memory_mib=100) for t in range(1, 5))
    assert [gpu.mean_busy for gpu in meter.usage(wide).gpus] == [1, None]
    assert set(meter.timeline(wide).gpus[1]["busy"]) == {None}


def test_host_figures_add_up_over_nodes():
    host = HostReading(job_id="1", cpu_cores=2, host_memory_mib=100, work_per_s={"tokens": 5})
    meter = meter_of(moment(t, node, host) for t in (1, 2) for node in ("n1", "n2"))
    usage = meter.usage(JOB)
    assert (usage.mean_cpu_cores, usage.peak_host_memory_mib) == (4, 200)
    assert usage.work == {"tokens": 200}
    assert meter.timeline(JOB).host["cpu_cores"][-1] == 4


def test_energy_follows_the_counter_and_survives_its_reset():
    counter = [5000, 6000, 8000, 10, 1010]
    meter = meter_of(moment(t, energy_j=j, power_w=50) for t, j in enumerate(counter, 1))
    assert meter.usage(JOB).gpus[0].energy_j == 500 + 1000 + 2000 + 500 + 1000


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 4000), st.integers(0, 80000)), min_size=1, max_size=200))
def test_a_timeline_is_bounded_keeps_its_peak_and_survives_saving(steps):
    tick, whole, restarted = 0, Meter(), Meter()
    for gap, memory_mib in steps:
        tick += gap
        whole.add(moment(tick, memory_mib=memory_mib, busy=0.25), 10)
        restarted = decode(Meter, encode(restarted))
        restarted.add(moment(tick, memory_mib=memory_mib, busy=0.25), 10)
    timeline = whole.timeline(JOB)
    series = timeline.gpus[0]
    assert len(series["busy"]) <= MOST_STEPS
    assert len(series["busy"]) * timeline.step_s == pytest.approx(10 * tick, abs=timeline.step_s)
    assert max(filter(None, series["memory_mib"]), default=0) == max(mib for _, mib in steps)
    assert set(series["busy"]) <= {0.25, None}
    assert (restarted.timeline(JOB), restarted.usage(JOB)) == (timeline, whole.usage(JOB))
