"""Generated readings, shaped as the counters' definitions imply. None is from a real card."""

import pytest

from gputrim.common.config.root import Config
from gputrim.common.records.jobs import Kind, Resources
from gputrim.common.records.runs import GpuUsage, Origin, Run, Usage
from gputrim.common.report.diagnosis import Bottleneck
from gputrim.common.report.job import job_report
from gputrim.common.report.phases import Phase
from support.measured import QUIET, Stretch, measured
from support.records import T0, run

FULL = {"busy": 0.98, "sm_activity": 0.9, "tensor_activity": 0.6, "memory_bandwidth": 0.35}
STUCK = {"busy": 1.0, "memory_busy": 0.0, "power_w": 110}
ONE_CORE = {"cpu_cores": 1.0, "io_mib_s": 0.1}
SCENARIOS = {
    "loaders at their limit": (
        [{"busy": 0.35, "sm_activity": 0.3}],
        {"cpu_cores": 7.8},
        Bottleneck.INPUT,
    ),
    "a slow file system": ([{"busy": 0.2}], {"cpu_cores": 0.4, "io_mib_s": 90}, Bottleneck.INPUT),
    "no loader workers": ([{"busy": 0.2, "memory_busy": 0.11}], ONE_CORE, Bottleneck.INPUT),
    "small kernels with gaps": ([{"busy": 0.3, "sm_activity": 0.03}], ONE_CORE, Bottleneck.LAUNCH),
    "the same with no SM counters": (
        [{"busy": 0.3, "memory_busy": 0.01, "power_w": 120}],
        ONE_CORE,
        Bottleneck.LAUNCH,
    ),
    "small kernels back to back": (
        [{"busy": 0.9, "sm_activity": 0.1}],
        ONE_CORE,
        Bottleneck.LAUNCH,
    ),
    "decoding": (
        [FULL | {"tensor_activity": 0.05, "memory_bandwidth": 0.8}],
        ONE_CORE,
        Bottleneck.MEMORY,
    ),
    "streaming with no SM counters": ([{"busy": 1, "memory_busy": 0.95}], {}, Bottleneck.MEMORY),
    "large products": ([FULL], ONE_CORE, Bottleneck.COMPUTE),
    "low occupancy is no fault": ([FULL | {"sm_occupancy": 0.12}], {}, Bottleneck.COMPUTE),
    "hot with no SM counters": (
        [{"busy": 1, "memory_busy": 0.4, "power_w": 650}],
        {},
        Bottleneck.COMPUTE,
    ),
    "all-reduce": (
        [{"busy": 0.99, "sm_activity": 0.22, "nvlink_mib_s": 60000}] * 4,
        {"cpu_cores": 4},
        Bottleneck.COMMUNICATION,
    ),
    "a healthy job also exchanges data": (
        [FULL | {"nvlink_mib_s": 20000}] * 4,
        {"cpu_cores": 4},
        Bottleneck.COMPUTE,
    ),
    "too hot": ([FULL | {"throttle_reasons": ("thermal",)}], {}, Bottleneck.THROTTLED),
    "never used": ([QUIET], {"cpu_cores": 1}, Bottleneck.IDLE),
    "a stuck collective": ([STUCK] * 4, {"cpu_cores": 4}, Bottleneck.HUNG),
    "a MIG slice with no counter": ([{"memory_mib": 4000}], {}, Bottleneck.UNKNOWN),
    "busy and nothing more": ([{"busy": 0.95}], {}, Bottleneck.UNKNOWN),
    "gaps that nothing explains": ([{"busy": 0.3}], {"cpu_cores": 0.1}, Bottleneck.UNKNOWN),
}


def report_of(*stretches, **fields):
    return job_report(*measured(*stretches, **fields), Config(), T0 + 1e6)


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_bottleneck_is_named(name):
    gpus, host, expected = SCENARIOS[name]
    assert report_of(Stretch(60, gpus, host), noise=0.01).diagnosis.bottleneck is expected


def test_a_slow_start_and_an_unused_card_do_not_blur_the_evidence():
    report = report_of(Stretch(45, [QUIET, QUIET], {"cpu_cores": 3}), Stretch(120, [FULL, QUIET]))
    assert report.diagnosis.bottleneck is Bottleneck.COMPUTE
    assert report.diagnosis.evidence["busy"] == pytest.approx(0.98, abs=0.02)
    assert report.seconds[Phase.STARTING] == pytest.approx(45 * 60, abs=130)
    assert sum(report.seconds.values()) == pytest.approx(report.runtime_s)


def test_a_hang_is_not_counted_as_effective():
    report = report_of(Stretch(180, [FULL] * 2), Stretch(30, [STUCK] * 2))
    assert report.diagnosis.bottleneck is Bottleneck.HUNG
    assert report.hours.effective_gpu_hours == pytest.approx(2 * 3 * 0.98, rel=0.02)
    assert report.hours.idle_gpu_hours == pytest.approx(1, rel=0.1)


def test_a_short_barrier_or_counted_work_is_no_hang():
    barrier = report_of(Stretch(60, [FULL]), Stretch(5, [STUCK]))
    counting = report_of(Stretch(60, [STUCK], {"work_per_s": {"steps": 9}}))
    assert barrier.seconds[Phase.HUNG] == counting.seconds[Phase.HUNG] == 0


def test_used_once_and_left_is_idle():
    report = report_of(Stretch(5, [FULL]), Stretch(360, [QUIET]), kind=Kind.INTERACTIVE)
    assert report.diagnosis.bottleneck is Bottleneck.IDLE
    assert "End the session" in report.advice[0].detail


def test_time_without_samples_is_neither_idle_nor_wasted():
    report = report_of(Stretch(20, [QUIET]), Stretch(100, None))
    assert report.diagnosis.bottleneck is Bottleneck.UNKNOWN
    assert report.hours.not_measured_gpu_hours == pytest.approx(100 / 60)
    assert report.hours.wasted_cost == pytest.approx(2 * 20 / 60)
    assert report.advice == ()


@pytest.mark.parametrize(("peak", "expected"), [(1.0, Bottleneck.UNKNOWN), (0.0, Bottleneck.IDLE)])
def test_a_peak_from_accounting_shows_only_that_a_gpu_was_never_used(peak, expected):
    usage = Usage(origin=Origin.SACCT, gpus=(GpuUsage(peak_busy=peak),))
    imported = Run(run(requested=Resources(gpus=1)).job, usage)
    report = job_report(imported, None, Config(), T0)
    assert report.diagnosis.bottleneck is expected
    assert report.hours.wasted_cost == (None if peak else report.hours.cost)
