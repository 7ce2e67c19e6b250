"""The DCGM source against a real Prometheus, which scrapes text in dcgm-exporter's format."""

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Gauge, start_http_server

from gputrim.common.errors import GputrimError
from gputrim.common.measure.dcgm import DcgmSource
from gputrim.common.measure.source import within_range
from gputrim.sandbox.waiting import wait_for
from support.prometheus import prometheus, query

LABELS = ("gpu", "UUID", "device", "GPU_I_ID")
SERIES = {
    ("0", "GPU-a", "nvidia0", ""): {
        "DEV_GPU_UTIL": 98,
        "PROF_GR_ENGINE_ACTIVE": 0,
        "DEV_FB_USED": 6000,
        "DEV_FB_FREE": 75920,
        "DEV_POWER_USAGE": 310,
    },
    ("0", "GPU-b", "nvidia0", "7"): {"DEV_FB_USED": 100, "DEV_POWER_USAGE": 200},
    ("0", "GPU-b", "nvidia0", "11"): {"DEV_FB_USED": 200, "PROF_GR_ENGINE_ACTIVE": 0.4},
    ("1", "GPU-c", "nvidia1", "7"): {"DEV_FB_USED": 100},
}
INFORMATION = (
    "Model: \t\t NVIDIA H100\nIRQ:   \t\t 205\nGPU UUID: \t {}\nBus Type: \t PCIe\n"
    "Device Minor: \t {}\nGPU Excluded:\t No\n"
)
BLANKS = (0x7FFFFFF0, 0x7FFFFFFFFFFFFFF2, 140737488355328.0)  # DCGM's, for its three types


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    registry, gauges = CollectorRegistry(), {}
    for labels, values in SERIES.items():
        for name, value in values.items():
            if name not in gauges:
                gauges[name] = Gauge(f"DCGM_FI_{name}", "", LABELS, registry=registry)
            gauges[name].labels(*labels).set(value)
    exporter, _ = start_http_server(0, "127.0.0.1", registry)
    with prometheus(tmp_path_factory.mktemp("dcgm"), "dcgm", exporter.server_port) as address:
        wait_for("the first scrape", lambda: query(address, "DCGM_FI_DEV_FB_USED"))
        yield address
    exporter.shutdown()


def source_for(folder, uuid, minor=0, url="http://127.0.0.1"):
    (folder / "0000:18:00.0").mkdir(exist_ok=True)
    (folder / "0000:18:00.0/information").write_text(INFORMATION.format(uuid, minor))
    return DcgmSource(url, folder)


def reading_of(source, *series):
    """As if Prometheus answered with these: (metric, when, value)."""
    result = [
        {
            "metric": {"__name__": f"DCGM_FI_{name}", "gpu": "0", "UUID": "GPU-a"},
            "values": [[at, str(value)]],
        }
        for name, at, value in series
    ]
    answer = httpx.MockTransport(lambda _: httpx.Response(200, json={"data": {"result": result}}))
    source._http = httpx.Client(base_url="http://127.0.0.1", transport=answer)
    return source.read().cards[0].reading


def test_a_profiling_counter_stuck_at_zero_does_not_hide_work(url, tmp_path):
    (card,) = source_for(tmp_path, "GPU-a", url=url).read().cards
    gpu = card.reading
    assert (gpu.busy, gpu.memory_mib, gpu.memory_total_mib, gpu.power_w) == (0.98, 6000, 81920, 310)
    assert (gpu.processes, gpu.sm_activity) == (None, None)


def test_the_minor_is_the_drivers_and_not_the_exporters(url, tmp_path):
    assert [card.minor for card in source_for(tmp_path, "GPU-a", 2, url).read().cards] == [2]


def test_mig_instances_get_their_own_figures_or_none(url, tmp_path):
    readings = [card.reading for card in source_for(tmp_path, "GPU-b", url=url).read().cards]
    found = [(r.uuid, r.gpu_index, r.busy, r.power_w) for r in readings]
    assert found == [("GPU-b/7", 0, None, None), ("GPU-b/11", 1, 0.4, None)]


def test_mig_instances_after_a_missing_card_have_no_known_place(url, tmp_path):
    assert source_for(tmp_path, "GPU-c", url=url).read().cards == ()


@pytest.mark.parametrize(
    ("uuid", "complaint"), [("GPU-d", "no fresh DCGM series"), ("GPU-????-??", "lists no GPU")]
)
def test_no_readings_at_all_are_an_error_that_says_why(url, tmp_path, uuid, complaint):
    with pytest.raises(GputrimError, match=complaint):
        source_for(tmp_path, uuid, url=url).read()


def test_an_xid_counts_when_it_appears_and_not_against_later_jobs(tmp_path):
    source = source_for(tmp_path, "GPU-a")
    xids = [31, 31, 79, 79, BLANKS[1], 79]
    found = [reading_of(source, ("DEV_XID_ERRORS", 1, xid)).xid_errors for xid in xids]
    assert found == [(), (), (79,), (), (), ()]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return source_for(tmp_path_factory.mktemp("driver"), "GPU-a")


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 100) | st.sampled_from([*BLANKS, "NaN", "+Inf", -1]), min_size=1))
def test_the_newest_value_is_read_and_a_blank_one_is_missing(source, values):
    names = ("DEV_GPU_UTIL", "DEV_FB_USED", "DEV_GPU_TEMP")
    series = [(name, -age, value) for name in names for age, value in enumerate(values)]
    gpu, _ = within_range(reading_of(source, *series))
    newest = values[0]
    expected = (newest / 100, newest, newest) if newest in range(101) else (None, None, None)
    assert (gpu.busy, gpu.memory_mib, gpu.temperature_c) == expected
