"""The DCGM source against a real Prometheus, which scrapes text in dcgm-exporter's format."""

import json
import socket
import subprocess
from contextlib import suppress

import httpx
import pytest
from prometheus_client import CollectorRegistry, Gauge, start_http_server

from gputrim.common.measure.dcgm import DcgmSource
from gputrim.sandbox.waiting import wait_for
from support.needs import need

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
    prometheus, folder = need("prometheus", package="prometheus"), tmp_path_factory.mktemp("dcgm")
    registry, gauges = CollectorRegistry(), {}
    for labels, values in SERIES.items():
        for name, value in values.items():
            if name not in gauges:
                gauges[name] = Gauge(f"DCGM_FI_{name}", "", LABELS, registry=registry)
            gauges[name].labels(*labels).set(value)
    exporter, _ = start_http_server(0, "127.0.0.1", registry)
    targets = [{"targets": [f"127.0.0.1:{exporter.server_port}"]}]
    scrape = {"job_name": "dcgm", "scrape_interval": "1s", "static_configs": targets}
    (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [scrape]}))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command = [prometheus, *options, f"--web.listen-address={address}"]

    def has_scraped():
        with suppress(httpx.HTTPError):
            return DcgmSource(f"http://{address}", "Hostname", "n1").read().cards

    with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for("the first scrape", has_scraped)
            yield f"http://{address}"
        finally:
            server.kill()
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
