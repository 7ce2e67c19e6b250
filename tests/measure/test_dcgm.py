"""The DCGM source against a real Prometheus, which scrapes text in dcgm-exporter's format."""

import pytest
from prometheus_client import CollectorRegistry, Gauge, start_http_server

from gputrim.common.measure.dcgm import DcgmSource
from gputrim.sandbox.waiting import wait_for
from support.prometheus import prometheus, query

LABELS = ("Hostname", "gpu", "UUID", "device", "GPU_I_ID")
SERIES = {
    ("n1", "0", "GPU-a", "nvidia2", ""): {
        "DEV_GPU_UTIL": 98,
        "PROF_GR_ENGINE_ACTIVE": 0,
        "DEV_FB_USED": 6000,
        "DEV_FB_FREE": 75920,
        "DEV_POWER_USAGE": 310,
    },
    ("n2", "0", "GPU-b", "nvidia0", "7"): {"DEV_FB_USED": 100, "DEV_POWER_USAGE": 200},
    ("n2", "0", "GPU-b", "nvidia0", "11"): {"DEV_FB_USED": 200, "PROF_GR_ENGINE_ACTIVE": 0.4},
}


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


def test_a_profiling_counter_stuck_at_zero_does_not_hide_work(url):
    (card,) = DcgmSource(url, "Hostname", "n1").read().cards
    gpu = card.reading
    assert (gpu.busy, gpu.memory_mib, gpu.memory_total_mib, gpu.power_w) == (0.98, 6000, 81920, 310)
    assert (card.minor, gpu.processes, gpu.sm_activity) == (2, None, None)


def test_mig_instances_get_their_own_figures_or_none(url):
    readings = [card.reading for card in DcgmSource(url, "Hostname", "n2").read().cards]
    found = [(r.uuid, r.gpu_index, r.busy, r.power_w) for r in readings]
    assert found == [("GPU-b/7", 0, None, None), ("GPU-b/11", 1, 0.4, None)]


def test_a_nodes_name_stays_text_in_the_query(url):
    assert DcgmSource(url, "Hostname", 'n1",gpu="0').read().cards == ()
