import json
import subprocess
import sys

import pytest

from gputrim.common.errors import GputrimError
from gputrim.common.records.decisions import Action, Decision, Mode, Policy
from gputrim.common.records.jobs import Resources
from gputrim.common.service.features.why import Why
from gputrim.common.store.explain import explain
from gputrim.common.store.store import Store
from support.records import T0, job, run
from support.service import ScriptedScheduler, config_in, running_service

TRIM = Decision(
    policy=Policy.RIGHTSIZE,
    action=Action.TRIM,
    job=job("", ticket="t"),
    at=T0,
    mode=Mode.ENFORCE,
    reason="3 earlier runs used little \x1b[2J",
    evidence={"bound_gpu_memory_mib": 7168, "predicted_busy": 0.2},
    resources=Resources(gpus=0.2, gpu_memory_mib=16384),
)


@pytest.fixture
def config(tmp_path):
    made = config_in(tmp_path)
    store = Store.open(made)
    store.journal.record([TRIM])
    store.save_runs([run("7", ticket="t")])
    store.close()
    (tmp_path / "gputrim.toml").write_text(
        f'state_dir="{made.state_dir}"\nrun_dir="{made.run_dir}"'
    )
    return made


def why(config, *arguments):
    settings = config.state_dir.with_name("gputrim.toml")
    command = [sys.executable, "-m", "gputrim.cli", "why", *arguments, "--config", settings]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_evidence_is_the_same_from_the_service_and_from_the_store(config):
    with running_service(config, ScriptedScheduler(), [Why]):
        served = why(config, "7").stdout
    assert served == why(config, "7").stdout
    assert "1 GPU -> 16 GiB of a shared GPU" in served
    assert "bound gpu memory  7 GiB" in served
    assert "\x1b" not in served
    (decision,) = json.loads(why(config, "7", "--json").stdout)["decisions"]
    assert (decision["action"], decision["given"]["gpu_memory_mib"]) == ("trim", 16384)


def test_a_pending_job_is_explained_and_another_users_looks_like_none(config):
    store, queue = Store.open(config), [job("9", ticket="t")]
    assert explain(store, "9", queue, "alice".__eq__).entries[0].decision == TRIM
    for name in ("7", "9", "404"):
        with pytest.raises(GputrimError, match=f"no GPU job '{name}' of yours"):
            explain(store, name, queue, "bob".__eq__)


def test_an_unknown_job_is_an_error_without_a_traceback(config):
    result = why(config, "404")
    assert result.returncode == 1
    assert result.stderr.startswith("gputrim: no GPU job '404'")
