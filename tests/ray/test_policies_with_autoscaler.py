"""The gate and idle release on a cluster that starts with no GPU node."""

import os
from pathlib import Path

import pytest

from gputrim.ray_integration.hook_path import HOOK_DIR
from gputrim.sandbox.ray_site import RaySite
from support.autoscaling import ScalingCluster, node_type

SETTINGS = {
    "rightsize": {"mode": "observe"},
    "idle": {"abandoned_after_s": 2, "grace_s": 1},
    "fair_share": {"accounts": {"default": {"max_gpus": 4}}},
}


@pytest.fixture(scope="module")
def scaling(tmp_path_factory):
    hooked = {"PYTHONPATH": os.pathsep.join(map(str, [HOOK_DIR, Path(__file__).parents[1]]))}
    types = {"gated": (node_type(2, gated=1), 1), "left": (node_type(1, left=1), 1)}
    with (
        ScalingCluster(tmp_path_factory.mktemp("scaling"), types, hooked) as cluster,
        RaySite(cluster, SETTINGS),
    ):
        yield cluster


def test_gated_demand_reaches_the_autoscaler_as_far_as_its_quota(scaling):
    done = scaling.drive("""
        workers = start(8, "gated", num_gpus=1)
        assert len(set(places(workers[:4]))) == 4
    """)
    assert "quota of 4 GPUs" in done.stderr
    assert scaling.launched("gated") == {"gated": 2}


def test_an_unused_placement_group_is_removed_and_its_paid_node_goes(scaling):
    scaling.drive("ray.get(placement_group([{'GPU': 1, 'left': 1}], lifetime='detached').ready())")
    scaling.drive("wait_for('the node to go', lambda: not nodes('left'))")
