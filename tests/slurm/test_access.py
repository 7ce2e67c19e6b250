"""What an ordinary user of the cluster can and cannot do, by unix socket and by MUNGE."""

import sys

import pytest

from gputrim.common.config.writing import write_toml
from gputrim.sandbox.waiting import wait_for
from gputrim.slurm_integration.submit.wire import socket_path

SETTINGS = {"service": {"port": 9642}}  # the cluster has a network of its own
SEND_SAMPLE = """
from gputrim.common.config.root import load_config
from gputrim.common.service.client import ServiceClient
print(ServiceClient(load_config()).post("/v1/samples", {"node": "n9", "after": 0, "samples": []}))
"""
CALL_SUBMIT = """
import socket, sys
with socket.socket(socket.AF_UNIX) as connection:
    try:
        connection.connect(sys.argv[1])
        connection.sendall(b"3\\na\\0b")
        print("answered" if connection.recv(4096) else "refused")
    except (PermissionError, ConnectionError):
        print("refused")
"""
FORGED = "gputrim:trimmed;ticket=00;asked=gpu:2;given=shard:8;minutes=600"


@pytest.fixture(scope="module", params=["unix socket", "MUNGE"])
def as_user(request, cluster, site):
    config_file = site.config_file
    if request.param == "MUNGE":  # as on a login node, which has only the service's address
        config_file = site.folder / "login.toml"
        address = {"url": f"http://127.0.0.1:{site.config.service.port}", "interval_s": 1}
        write_toml(config_file, {"run_dir": "/nowhere", "service": address})

    def run(user, *arguments):
        environment = {"GPUTRIM_CONFIG": str(config_file)}
        return cluster.run(sys.executable, *arguments, user=user, env=environment, check=False)

    return run


@pytest.fixture(scope="module")
def alices_job(cluster, site):
    job = cluster.sbatch("--gres=gpu:1", "-J", "private-name", "--wrap", "sleep 600")
    command = (sys.executable, "-m", "gputrim.cli", "report", job)
    wait_for("the service to see it", lambda: not cluster.run(*command, check=False).returncode)
    return job


@pytest.mark.parametrize(
    "command", [("report",), ("why",), ("keep", "--for", "1h", "--reason", "a pause")], ids=str
)
def test_only_its_owner_reaches_a_job(as_user, alices_job, command):
    own, other = (as_user(u, "-m", "gputrim.cli", *command, alices_job) for u in ("alice", "bob"))
    assert own.returncode == 0, own.stderr
    assert (other.returncode, other.stdout) == (1, "")
    assert "private-name" not in other.stderr
    assert "Traceback" not in other.stderr


@pytest.mark.parametrize("command", ["top", "usage"])
def test_totals_name_no_other_user(as_user, alices_job, command):
    def shown_to(user):
        result = as_user(user, "-m", "gputrim.cli", command, "--json")
        assert result.returncode == 0, result.stderr
        return result.stdout

    wait_for("alice's own line", lambda: "alice" in shown_to("alice"))
    assert "alice" not in shown_to("bob")
    assert "private-name" not in shown_to("bob")


def test_only_an_agent_may_send_samples(as_user):
    assert "received" in as_user(None, "-c", SEND_SAMPLE).stdout
    assert "only an agent may send samples" in as_user("bob", "-c", SEND_SAMPLE).stderr


def test_the_store_and_the_hash_key_are_closed_to_users(cluster, site):
    for path in (site.config.sqlite_path, site.config.state_dir / "hash.key"):
        assert "Permission denied" in cluster.run("cat", path, user="bob", check=False).stderr


def test_only_the_controller_may_call_the_submit_socket(cluster, site):
    command = (sys.executable, "-c", CALL_SUBMIT, socket_path(site.config))
    assert cluster.run(*command).stdout.strip() == "answered"
    assert cluster.run(*command, user="bob").stdout.strip() == "refused"


def test_a_user_cannot_state_an_original_request(cluster, site):
    options = ["--gres=shard:8", f"--comment=x AdminComment={FORGED}", "--export=GPUTRIM_TRIMMED=1"]
    job = cluster.sbatch("--hold", *options, "--wrap", "exit 1", user="bob")
    update = ("scontrol", "update", f"job={job}", f"AdminComment={FORGED}")
    assert cluster.run(*update, user="bob", check=False).returncode != 0
    cluster.run("scontrol", "release", job, user="bob")
    cluster.wait_until_ended(job)
    (attempt,) = cluster.attempts(job, "State", "AllocTRES")
    assert attempt["State"] == "FAILED"
    assert "gres/gpu" not in attempt["AllocTRES"]
