import csv
import json
import subprocess
import sys

import pytest
from fastapi.testclient import TestClient

from gputrim.common.config.writing import write_toml
from gputrim.common.service.access import Caller, identify
from gputrim.common.service.api import build_api
from gputrim.common.store.store import Changes, Store
from support.measured import starved_fine_tune
from support.service import config_in


def gputrim(config_file, *arguments):
    command = [sys.executable, "-m", "gputrim.cli", *arguments, "--config", config_file]
    return subprocess.run(command, capture_output=True, text=True)


def output(config_file, *arguments):
    result = gputrim(config_file, *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def no_service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    config = config_in(folder)
    run, timeline = starved_fine_tune(started_at=1_700_000_000.0)
    store = Store.open(config)
    store.save(Changes(closed_runs=[run], timelines={run.job.key: timeline}))
    store.close()
    places = {"state_dir": str(config.state_dir), "run_dir": str(config.run_dir)}
    write_toml(folder / "gputrim.toml", places)
    return folder / "gputrim.toml"


def test_a_running_job_is_reported_card_by_card_with_its_work(cluster):
    report = json.loads(output(cluster.config_file, "report", "1", "--json"))
    assert (report["job"]["state"], report["origin"]) == ("running", "simulated")
    assert [(gpu["name"], gpu["unused"]) for gpu in report["gpus"]] == [
        ("n1:0", False),
        ("n1:1", True),
    ]
    assert report["gpus"][0]["usage"]["peak_memory_mib"] == 6144
    assert report["work"][0]["unit"] == "samples"
    assert report["request"].startswith("sbatch --gres=gpu:a100:1")


def test_a_waiting_job_says_what_it_waits_for(cluster):
    assert "(Resources).\nIt asks for 2 GPUs." in output(cluster.config_file, "report", "3")


def test_top_leads_with_unallocated_gpus_and_then_the_worst_job(cluster):
    top = json.loads(output(cluster.config_file, "top", "--json"))
    (a100,) = top["types"]
    assert [a100[f"{kind}_gpus"] for kind in ("unallocated", "allocated", "waiting")] == [1, 3, 2]
    assert [one["job"]["id"] for one in top["jobs"]] == ["1", "2"]
    assert top["jobs"][1]["wasted_per_hour"] is None


@pytest.mark.parametrize("command", [("report", "2"), ("usage",), ("top",)], ids=str)
def test_a_terminal_gets_users_text_as_text(cluster, command):
    shown = output(cluster.config_file, *command)
    assert r"=1+1 \x1b[2J" in shown
    assert "\x1b" not in shown
    assert "\N{SMILING FACE WITH OPEN MOUTH AND SMILING EYES}" not in shown


def test_csv_holds_no_formula_and_leaves_what_was_not_measured_empty(cluster):
    rows = csv.DictReader(output(cluster.config_file, "usage", "--csv").splitlines())
    by_user = {row["user"]: row for row in rows}
    odd = by_user.pop("'" + r'=1+1 \x1b[2J[red]:smile:"\\n')
    assert (odd["effective_gpu_hours"], odd["runs"]) == ("", "1")
    assert float(by_user["alice"]["freed_gpu_hours"]) == pytest.approx(0.75 / 60)


def test_freed_hours_on_owned_hardware_are_not_called_cash(cluster):
    shown = output(cluster.config_file, "usage", "--by", "gpu-type")
    assert "That is capacity for other jobs, not cash saved." in shown
    assert "GPU-hours were unallocated in the" in shown


def test_a_user_sees_only_their_own_jobs(cluster):
    app = build_api(cluster.service)
    app.dependency_overrides[identify] = lambda: Caller("alice")
    alice, always = TestClient(app), {"since": 0, "until": 1e10}
    usage = alice.get("/v1/usage", params=always | {"by": "account"}).json()
    assert [row["name"] for row in usage["rows"]] == ["physics"]
    assert [one["job"]["id"] for one in alice.get("/v1/top").json()["jobs"]] == ["1"]
    assert alice.get("/v1/usage", params=always | {"user": "bob"}).status_code == 403
    theirs, none = (alice.get("/v1/report", params={"job": job}).text for job in "28")
    assert theirs == none.replace("8", "2")


def test_without_the_service_the_store_answers(no_service, tmp_path):
    shown = output(no_service, "report", "48213")
    assert "gpu01:2      0%     0 MiB of 80 GiB  never used" in shown
    assert "Diagnosis: starved by input." in shown
    period = ("--since", "2023-11-01", "--until", "2023-12-01T00:00Z")
    page = tmp_path / "usage.html"
    total = json.loads(output(no_service, "usage", *period, "--json", "--html", page))["total"]
    assert total["hours"]["allocated_gpu_hours"] == pytest.approx(4 * 367 / 60)
    assert "GPU usage by user" in page.read_text()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (("report", "404"), "no GPU job '404'"),
        (("report", ""), "'' is not a name"),
        (("usage", "--user", "caf\udce9"), r"'caf\udce9' is not a name"),
        (("report", "48213", "--html", "/nowhere/page.html"), "cannot write /nowhere/page.html"),
        (("usage", "--since", "yesterday"), "--since: 'yesterday' is not a time"),
        (("usage", "--since", "1d", "--until", "2d"), "--since must lie before --until"),
        (("top",), "is `gputrim serve` running?"),
    ],
    ids=str,
)
def test_an_error_names_its_cause(no_service, command, cause):
    result = gputrim(no_service, *command)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("gputrim: ")
    assert cause in result.stderr
