"""The scheduler that stands in for Ray's, and the provider that puts it there."""

import sys
from collections import Counter

import pytest
import ray
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler

from gputrim.ray_integration.autoscaler import planner, priced
from gputrim.ray_integration.autoscaler.cluster_file import read_cluster
from gputrim.ray_integration.autoscaler.provider import Provider
from gputrim.ray_integration.autoscaler.view import Shape
from gputrim.ray_integration.private.autoscaler import dry_request
from support.autoscaling import FAKE_PROVIDER, cluster_file, node_type

STOCK, CHEAPEST = {"big": 1}, {"small": 4}


@pytest.fixture
def said(monkeypatch):
    lines = []
    monkeypatch.setattr(priced.logger, "handle", lambda record: lines.append(record.getMessage()))
    return lines


@pytest.fixture
def launches(tmp_path, monkeypatch):
    monkeypatch.setattr(planner, "_SETTLE_S", 0)
    path = cluster_file(tmp_path, {"small": node_type(1), "big": node_type(4, 16)})
    request = dry_request(read_cluster(path), Counter({Shape.of({"GPU": 1}): 4}))
    prices = {"small": {"price_per_hour": 0.5}, "big": {"price_per_hour": 16}}

    def after_two_updates(**changes):
        settings = {"wraps": {"type": "aws"}, "node_types": prices, **changes}
        scheduler = priced.PricedScheduler(
            ResourceDemandScheduler(), lambda: {"gputrim": settings}, "unused"
        )
        scheduler.schedule(request)
        return {each.instance_type: each.count for each in scheduler.schedule(request).to_launch}

    return after_two_updates


def test_ray_is_told_to_launch_the_cheapest_nodes(launches, said):
    assert (launches(), said) == (CHEAPEST, [])


def test_an_error_leaves_the_choice_to_ray_and_is_said_once(launches, said, monkeypatch):
    monkeypatch.setattr(planner, "choose", lambda view: 1 / 0)
    assert (launches(), said) == (STOCK, ["gputrim failed, so Ray chooses nodes as usual."])


def test_so_does_a_mistake_in_the_settings(launches, said):
    assert launches(node_types={"small": {"price_per_hour": "cheap"}}) == STOCK
    assert len(said) == 1


@pytest.mark.parametrize("version", ["2.51.0", "2.99.0", "3.0.0.dev0"])
def test_so_does_an_unknown_ray_unless_it_is_trusted(launches, said, monkeypatch, version):
    monkeypatch.setattr(ray, "__version__", version)
    assert launches() == STOCK
    assert launches(trusted_ray_version=version) == CHEAPEST
    assert [version in line for line in said] == [True]


def test_missing_prices_are_said_once(launches, said):
    launches(node_types={})
    assert said == ["gputrim has no price for big, small, and goes by size."]


def test_the_provider_is_made_even_if_gputrim_cannot_start(monkeypatch, said):
    monkeypatch.setenv("RAY_FAKE_CLUSTER", "1")
    monkeypatch.setattr(sys, "argv", ["ray/autoscaler/v2/monitor.py"])
    monkeypatch.setattr(priced, "install", lambda: 1 / 0)
    wrapper = {
        "type": "external",
        "module": "any",
        "gputrim": {"wraps": {"type": "fake_multinode"}},
    }
    provider = Provider(FAKE_PROVIDER | wrapper, "test")
    assert type(provider).__name__ == "FakeMultiNodeProvider"
    assert provider.provider_config == FAKE_PROVIDER
    assert said == ["gputrim could not start, so Ray chooses nodes as usual."]
