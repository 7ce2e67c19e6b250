"""Real Slurm for the tests in this folder. A cluster starts in a few seconds."""

import pytest

from gputrim.sandbox.slurm import SlurmCluster
from gputrim.sandbox.slurm_root import NATIVE, SlurmMissingError, find_root, native_version
from gputrim.sandbox.slurm_site import SlurmSite
from gputrim.slurm_integration.commands import TRIMS_FROM
from support.needs import unavailable

SETTINGS = {
    "rightsize": {"only_when_contended": False, "control_every": 0},
    "predict": {"miss_budget": 1},
}


@pytest.fixture(scope="session")
def slurm_root():
    try:
        return find_root()
    except SlurmMissingError as error:
        unavailable(str(error))


@pytest.fixture(scope="module")
def cluster(slurm_root, request):
    """Slurm 24.11 or later, shaped by the test module's SPEC if it has one."""
    with SlurmCluster(getattr(request.module, "SPEC", None), slurm_root) as started:
        yield started


@pytest.fixture(scope="module")
def site(cluster, request):
    """Hooks, service and agents, enforcing, with the test module's own SETTINGS if it has any."""
    with SlurmSite(cluster, SETTINGS | getattr(request.module, "SETTINGS", {})) as started:
        yield started


@pytest.fixture(scope="module")
def old_cluster(slurm_root):
    """This machine's own Slurm, where that is too old to share GPUs."""
    version = native_version()
    if version is None or version >= TRIMS_FROM:
        pytest.skip("this machine has no Slurm older than 24.11")
    with SlurmCluster(root=NATIVE) as started:
        yield started
