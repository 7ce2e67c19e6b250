"""The metrics, rules and dashboard, against real Prometheus and promtool."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from gputrim.common.config.root import Config
from gputrim.common.records.decisions import Action, Decision, Mode, Policy
from gputrim.common.records.jobs import Resources, Slot, Snapshot
from gputrim.common.records.samples import DeviceReading, NodeSample
from gputrim.common.report.metrics import device_metrics, owner_metrics
from gputrim.common.report.top import job_now, types_now
from gputrim.sandbox.waiting import wait_for
from support.needs import need
from support.prometheus import prometheus, query
from support.records import T0, job, node

ROOT = Path(__file__).parents[2]
RULES = ROOT / "plugins/prometheus/rules.yml"
DASHBOARD = ROOT / "plugins/grafana/dashboard.json"


def promtool(*arguments, text=None):
    command = [need("promtool", package="prometheus"), *arguments]
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def scrape(cluster, token):
    url = f"http://127.0.0.1:{cluster.service.config.service.port}/metrics"
    return httpx.get(url, headers={"authorization": f"Bearer {token}"}, trust_env=False).text


def samples_of(families):
    return [sample for family in families for sample in family.samples]


def test_the_rules_are_valid_and_fire_when_they_should():
    promtool("check", "rules", RULES)
    promtool("test", "rules", Path(__file__).with_name("alerts.yml"))


def test_names_follow_the_rules_and_users_text_stays_in_its_label(cluster):
    text = scrape(cluster, cluster.token)
    promtool("check", "metrics", text=text)
    users = {
        sample.labels.get("user") for sample in samples_of(text_string_to_metric_families(text))
    }
    assert users == {None, "alice", r'=1+1 \x1b[2J[red]:smile:"\\n'}
    assert "job_id" not in text
    assert "alice" not in scrape(cluster, "another")


def test_every_dashboard_query_returns_data(cluster, tmp_path):
    service = cluster.service
    advice = {"policy": Policy.RIGHTSIZE, "action": Action.TRIM, "mode": Mode.ADVISE}
    service.executor.record([Decision(job=job("3"), at=time.time(), reason="small", **advice)])
    panels = json.loads(DASHBOARD.read_text())["panels"]
    expressions = [target["expr"] for panel in panels for target in panel.get("targets", ())]
    assert len(expressions) > 15
    token = {"authorization": {"credentials": cluster.token}}
    with prometheus(tmp_path, "gputrim", service.config.service.port, **token) as url:
        for expression in expressions:
            filled = re.sub(r"\$(instance|node)", ".*", expression).replace("$__range", "1h")
            wait_for(filled, lambda filled=filled: query(url, filled))
        assert query(url, 'gputrim_gpus{state="unallocated"}') == [1]
        assert query(url, 'gputrim_node_last_sample_timestamp_seconds{node="n2"}') == [0]


def test_the_page_is_current_and_has_every_metric_that_the_rules_use():
    command = [sys.executable, ROOT / "scripts/metrics_page.py"]
    page = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert (ROOT / "docs/metrics.md").read_text() == page, "run `make docs`"
    for name in re.findall(r"gputrim_\w+", RULES.read_text()):
        assert f"| `{name}` |" in page


def test_series_stay_bounded_however_many_jobs_and_users_there_are():
    config = Config.model_validate({"report": {"max_owner_series": 10, "max_job_series": 5}})
    jobs = [job_now(job(str(n), user=f"u{n}"), (), None, config, T0) for n in range(2000)]
    samples = samples_of(owner_metrics(jobs, config))
    assert len(samples) == 3 * (10 + 1) + 3
    assert sum(sample.value for sample in samples if "user" in sample.labels) == 2000


@pytest.mark.parametrize(("age_s", "expected"), [(5, [0]), (600, [])])
def test_a_missing_or_stale_reading_has_no_series(age_s, expected):
    devices = (DeviceReading(uuid="a", gpu_index=0, busy=0), DeviceReading(uuid="b", gpu_index=1))
    newest = {"n1": NodeSample(sequence=1, at=T0 - age_s, interval_s=10, devices=devices)}
    samples = samples_of(device_metrics(Snapshot(at=T0), newest, Config(), T0))
    assert [sample.value for sample in samples if "busy" in sample.name] == expected


def test_the_rest_of_a_shared_card_is_unallocated_and_a_drained_card_is_not():
    shares = tuple(job(str(n), requested=Resources(0.25), slots=(Slot("n1", 0),)) for n in (1, 2))
    nodes = (node("n1", free_gpus=1), node("n2", free_gpus=2, available=False))
    (a100,) = types_now(Snapshot(at=T0, nodes=nodes, running=shares))
    assert (a100.allocated_gpus, a100.unallocated_gpus, a100.unavailable_gpus) == (0.5, 1.5, 2)
