"""A Ray cluster for each test module, so that none sees what another left behind.

Tests never call `ray.init` themselves: each user's program is a driver in its own process.
"""

import pytest

from gputrim.sandbox.ray_cluster import RayCluster, RayNode
from gputrim.sandbox.ray_site import RaySite

NODES = (RayNode("head", (81920, 81920), "A100"), RayNode("small", (16384,), "T4"))
SETTINGS = {"rightsize": {"only_when_contended": False, "control_every": 0}}


@pytest.fixture(scope="module")
def cluster(request):
    environment = getattr(request.module, "ENVIRONMENT", {})
    with RayCluster(NODES, dashboard=True, environment=environment) as started:
        yield started


@pytest.fixture(scope="module")
def site(cluster, request):
    """The service and agents, enforcing, with the test module's own SETTINGS if it has any."""
    with RaySite(cluster, SETTINGS | getattr(request.module, "SETTINGS", {})) as started:
        yield started
