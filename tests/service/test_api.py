"""The API over TCP: tokens, TLS, limits, and what /metrics shows to whom."""

import subprocess

import httpx
import pytest
from prometheus_client import Gauge

from gputrim.common.errors import GputrimError
from gputrim.common.service.access import Gatekeeper
from gputrim.common.service.api import MOST_BODY_BYTES
from gputrim.common.service.client import RefusedError, ServiceClient, ServiceUnavailableError
from gputrim.common.service.features.why import Why
from gputrim.sandbox.ports import free_port
from support.needs import need
from support.service import ScriptedScheduler, config_in, running_service

BATCH = {"node": "n1", "after": 0, "samples": [{"sequence": 5, "at": 1.0, "interval_s": 10}]}
TOKEN = {"Authorization": "Bearer operator-secret"}


def settings_in(folder, scheme="http", **more):
    port = free_port()
    (folder / "token").write_text("operator-secret\n")
    (folder / "metrics").write_text("metrics-secret\n")
    files = {"token_file": folder / "token", "metrics_token_file": folder / "metrics"}
    return {"port": port, "url": f"{scheme}://127.0.0.1:{port}"} | files | more


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    folder = tmp_path_factory.mktemp("api")
    config = config_in(folder, service=settings_in(folder))
    with running_service(config, ScriptedScheduler(), [Why]) as service:
        Gauge("held", "", ["user"], registry=service.registry).labels("alice").set(1)
        with httpx.Client(base_url=config.service.url, trust_env=False, timeout=60) as client:
            yield client


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Authorization": "Bearer wrong"},
        {"Authorization": "Bearer metrics-secret"},
        {"Authorization": "Munge nonsense"},
        {"X-Forwarded-For": "uid=0"},
    ],
)
def test_a_caller_without_proof_is_refused(http, headers):
    assert http.post("/v1/samples", json=BATCH, headers=headers).status_code == 401
    assert http.get("/v1/why", params={"job": "1"}, headers=headers).status_code == 401


def test_metrics_name_users_only_to_a_token_holder(http):
    assert "gputrim_tick_duration_seconds" in http.get("/metrics").text
    assert "alice" not in http.get("/metrics").text
    assert "alice" in http.get("/metrics", headers={"Authorization": "Bearer metrics-secret"}).text


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b" " * (MOST_BODY_BYTES + 1), 413, "over 4 MiB"),
        (b'{"extra":' + b"[" * 100_000, 422, "recursion limit"),
        (b'{"node": "n1", "after": "x", "samples": []}', 422, "after"),
        (b'{"node":"n","after":0,"samples":[{"sequence":1,"at":NaN,"interval_s":1}]}', 422, "time"),
        (iter([b"{}"]), 411, "length"),
    ],
    ids=["size", "nesting", "type", "range", "no length"],
)
def test_input_past_a_limit_gets_a_refusal_that_names_it(http, body, status, cause):
    response = http.post("/v1/samples", content=body, headers=TOKEN)
    assert response.status_code == status
    assert cause in response.json()["detail"]


def test_an_ordinary_user_is_rationed(tmp_path):
    gatekeeper = Gatekeeper(config_in(tmp_path))
    with pytest.raises(Exception, match="429: more than 20 requests a second"):
        for _ in range(10_000):
            assert not gatekeeper._admit(61234).is_operator


def test_an_agent_on_another_host_uses_tls_and_the_token(tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=head"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    openssl = need("openssl", package="openssl")
    subprocess.run([openssl, *request.split(), *names], check=True, capture_output=True)
    settings = settings_in(tmp_path, "https", tls_certificate=certificate, tls_key=key)

    def client(**changes):
        return ServiceClient(config_in(tmp_path / "elsewhere", service=settings | changes))

    (tmp_path / "wrong").write_text("guess")
    with running_service(config_in(tmp_path, service=settings), ScriptedScheduler()):
        assert client(tls_ca=certificate).post("/v1/samples", BATCH)["received"] == 5
        with pytest.raises(ServiceUnavailableError, match="CERTIFICATE_VERIFY_FAILED"):
            client().post("/v1/samples", BATCH)
        with pytest.raises(RefusedError):
            client(tls_ca=certificate, token_file=tmp_path / "wrong").post("/v1/samples", BATCH)


@pytest.mark.parametrize(
    "settings", [{"token_file": "/none"}, {"tls_key": "/none"}, {"tls_certificate": "/none"}]
)
def test_a_wrong_setting_is_named(tmp_path, settings):
    config = config_in(tmp_path, service=settings)
    with (
        pytest.raises(GputrimError, match=f"service.{next(iter(settings))}"),
        running_service(config, ScriptedScheduler()),
    ):
        pass


@pytest.mark.parametrize("secret", [b"\xff\x00secret", b"secret\nsecret\n"])
def test_a_token_that_cannot_be_sent_is_refused_without_showing_it(tmp_path, secret):
    config = config_in(tmp_path, service=settings_in(tmp_path))
    config.service.token_file.write_bytes(secret)
    with pytest.raises(GputrimError, match="must hold one line of plain text") as caught:
        ServiceClient(config).get("/health")
    assert "secret" not in str(caught.value).removeprefix(str(tmp_path))


@pytest.mark.parametrize("job", ["", "7\x00", "7" * 201])
def test_what_cannot_name_a_job_is_refused(http, job):
    response = http.get("/v1/why", params={"job": job}, headers=TOKEN)
    assert (response.status_code, response.json()["detail"][:9]) == (422, "query.job")
