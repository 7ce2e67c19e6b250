"""A real Prometheus on loopback."""

import json
import subprocess
from contextlib import contextmanager

import httpx

from gputrim.sandbox.ports import free_port
from support.needs import need


@contextmanager
def prometheus(folder, job_name, port, **scrape):
    """Scrapes one local port every second, and yields its own URL."""
    program, address = need("prometheus", package="prometheus"), f"127.0.0.1:{free_port()}"
    targets = [{"targets": [f"127.0.0.1:{port}"]}]
    scrape |= {"job_name": job_name, "scrape_interval": "1s", "static_configs": targets}
    (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [scrape]}))
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command = [program, *options, f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as server:
        try:
            yield f"http://{address}"
        finally:
            server.kill()


def query(url, expression):
    """The values, which are none until Prometheus is ready."""
    try:
        response = httpx.get(f"{url}/api/v1/query", params={"query": expression}, trust_env=False)
    except httpx.TransportError:
        return []
    if response.status_code == 503:
        return []
    assert response.is_success, f"{expression}: {response.text}"
    return [float(series["value"][1]) for series in response.json()["data"]["result"]]
