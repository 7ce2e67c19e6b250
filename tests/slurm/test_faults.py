"""Faults in mid-run. No job is lost or held, no node drains, and nothing counts or happens twice.

One cluster suffers them in turn. During each, a trimmed job fails and another is submitted, while
one job works through them all, and would be released after seconds if it ever looked idle.
"""

import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, contextmanager
from functools import partial
from math import isclose
from signal import Signals
from unittest.mock import patch

import pytest

from gputrim.common.records.decisions import Action
from gputrim.common.records.jobs import State
from gputrim.common.service.client import ServiceClient
from gputrim.common.store.store import Store
from gputrim.sandbox.gpu_source import blocked
from gputrim.sandbox.slurm_conf import ClusterSpec, NodeSpec
from gputrim.sandbox.waiting import wait_for
from support.clock import MovableClock
from support.disk import filled, small_disk
from support.slurm_jobs import (
    SMALL,
    WHILE_TRIMMED,
    final_state,
    history,
    output,
    submit_trimmed,
    train,
    wait_for_file,
)

SPEC = ClusterSpec(nodes=[NodeSpec("n1", gpus=8)])
SETTINGS = {
    "idle": {
        "account_modes": {"physics": "observe"},  # alice's jobs wait for their cue
        "only_when_needed": False,
        "never_used_after_s": 5,
        "abandoned_after_s": 5,
        "grace_s": 1,
    }
}
DAY_S = 86400
FAULTS = (
    "service dead",
    "service hung",
    "slurmdbd dead",
    "slurmdbd hung",
    "slurmctld dead",
    "slurmctld hung",
    "agent dead",
    "agent hung",
    "disk full",
    "driver blocked",
    "clock ahead",
    "clock behind",
    "epilog broken",
)
# It works from the moment that it exists, however slowly Python then starts.
WORK = f"""(while :; do head -c 100000 /dev/zero >/dev/null; sleep 0.2; done) &
{train(busy=0.5, seconds=9000)} &
until [ -e over ]; do sleep 0.5; done"""


@pytest.fixture(scope="module", autouse=True)
def disk(slurm_root):
    """Holds the store, the spool, the sockets, the logs and the jobs' output."""
    with small_disk() as folder, patch.object(tempfile, "tempdir", str(folder)):
        yield folder


class Ordeal:
    def __init__(self, cluster, site):
        self.cluster, self.site = cluster, site
        self.worker = cluster.sbatch("--gres=gpu:1", "--wrap", WORK, user="bob")
        self.trimmed = {fault: self._submit_to_fail(fault) for fault in FAULTS}
        self.others = [
            cluster.sbatch(f"-dafterok:{job}", "--wrap=true") for job in self.trimmed.values()
        ]
        self._small = cluster.write_script("small.sh", SMALL)
        for job in self.trimmed.values():
            wait_for_file(cluster, f"waits-{job}")

    def _submit_to_fail(self, fault):
        wait = f'echo first; touch "waits-$SLURM_JOB_ID"; read -r _ <"{fault}"'
        fail = f'{train(seconds=2)}; touch "fails-$SLURM_JOB_ID"; exit 1'
        self.cluster.run("mkfifo", "-m666", fault)
        body = f'{WHILE_TRIMMED} {{ {wait}; {fail}; }}; touch "reran-$SLURM_JOB_ID"'
        return submit_trimmed(self.cluster, fault.replace(" ", "-"), body)

    def fail(self, *faults):
        for fault in faults:
            (self.cluster.work / fault).write_text("\n")
        for fault in faults:
            wait_for_file(self.cluster, f"fails-{self.trimmed[fault]}")

    def life_goes_on(self, *faults):
        """A new job is taken, and those that fail are rerun, before the fault is mended."""
        self.others.append(self.cluster.sbatch("--gres=gpu:1", self._small, user="bob"))
        self.fail(*faults)
        self.await_reruns(*faults)

    def await_reruns(self, *faults):
        for fault in faults:
            wait_for_file(self.cluster, f"reran-{self.trimmed[fault]}")

    def await_accounting(self, *faults):
        self.cluster.wait_until_ended(*(self.trimmed[fault] for fault in faults))

    @contextmanager
    def hung(self, daemon):
        self.cluster.signal(daemon, Signals.SIGSTOP)
        yield
        self.cluster.signal(daemon, Signals.SIGCONT)

    @contextmanager
    def dead(self, daemon, environment=()):
        self.cluster.stop(daemon, Signals.SIGKILL)
        yield
        with patch.dict(self.cluster.jail.environment, environment):
            self.cluster.start(daemon)

    def await_metric(self, name, holds):
        """Shows that the fault has reached the service."""

        def value():
            with closing(ServiceClient(self.site.config)) as client:
                lines = client.send("GET", "/metrics").decode().splitlines()
            return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

        wait_for(name, lambda: holds(value()), every_s=0.25)

    def await_log(self, daemon, words):
        wait_for(f"{words!r} from {daemon}", lambda: words in self.cluster.log(daemon).read_text())


@pytest.fixture(scope="module")
def ordeal(cluster, site, disk):
    o = Ordeal(cluster, site)
    services_clock, nodes_clock = (MovableClock(cluster.folder / f"clock{n}") for n in range(2))

    with o.dead("service", services_clock.environment):
        o.life_goes_on("service dead")
    site.wait_until_ready()

    with o.hung("service"), o.dead("slurmdbd"):
        o.life_goes_on("service hung", "slurmdbd dead")
    # Killed any sooner, the controller would lose the records that it has kept for slurmdbd.
    cluster.wait_until_ready("slurmdbd", lambda: cluster.run("sacct", check=False).stdout)
    o.await_accounting("service hung", "slurmdbd dead")

    with o.dead("agent-n1", nodes_clock.environment):
        with o.dead("slurmctld"):
            o.fail("agent dead", "slurmctld dead")
        o.await_reruns("agent dead", "slurmctld dead")

    with o.hung("slurmctld"):
        o.fail("slurmctld hung")
    with o.hung("agent-n1"), o.hung("slurmdbd"):
        o.life_goes_on("agent hung", "slurmdbd hung")
    o.await_reruns("slurmctld hung")

    with blocked(cluster.cards("n1")):
        o.life_goes_on("driver blocked")
        o.await_log("agent-n1", "cannot read the GPUs")

    with filled(disk):
        o.life_goes_on("disk full")
        o.await_metric('gputrim_errors_total{step="save"}', bool)

    for fault, ahead_s in (("clock ahead", DAY_S), ("clock behind", -DAY_S)):
        nodes_clock.set_ahead(-ahead_s)
        services_clock.set_ahead(ahead_s)
        o.life_goes_on(fault)
        o.await_metric("gputrim_last_look", partial(isclose, time.time() + ahead_s, abs_tol=600))
    services_clock.set_ahead(0)

    # As if the node had lost its Python.
    o.await_accounting(*FAULTS[:-1])
    epilog = cluster.folder / "etc/gputrim/epilog.part"
    epilog.write_text(epilog.read_text().replace("python=", "python=/missing"))
    o.life_goes_on("epilog broken")

    (cluster.work / "over").touch()
    cluster.wait_until_ended(o.worker, *o.trimmed.values(), *o.others)
    return o


@pytest.fixture(scope="module")
def runs(site, ordeal):
    """By job, in order of ending. One job was submitted during each fault that allowed it."""
    submitted = len(ordeal.others) - len(FAULTS)
    by_job = {}
    for run in site.wait_for_runs(2 * len(FAULTS) + submitted + 1):
        by_job.setdefault(run.job.id, []).append(run)
    return by_job


@pytest.fixture(scope="module")
def journal(site):
    with closing(Store.open(site.config)) as store:
        yield store.journal


@pytest.mark.parametrize("fault", FAULTS)
def test_a_trimmed_job_reruns_once_and_keeps_its_first_output(cluster, ordeal, fault):
    job = ordeal.trimmed[fault]
    [(_, first), second] = history(cluster, job)
    assert (first, second) == ("shard", ("COMPLETED", "gpu"))
    assert output(cluster, job, f".trimmed-{job}").startswith("first\n")


@pytest.mark.parametrize("fault", FAULTS)
def test_each_run_and_each_rerun_is_recorded_once(ordeal, runs, journal, fault):
    job = ordeal.trimmed[fault]
    assert [run.job.state for run in runs[job]] == [State.FAILED, State.COMPLETED]

    def reruns():
        return Counter(entry.decision.action for entry in journal.find([job]))[Action.RERUN]

    assert wait_for("the journal", reruns) == 1


def test_every_other_job_completes_and_no_node_drains(cluster, ordeal):
    assert {final_state(cluster, job) for job in ordeal.others} == {"COMPLETED"}
    assert cluster.run("sinfo", "-h", "--list-reasons").stdout == ""


def test_a_working_job_is_never_taken_for_idle_nor_measured_twice(ordeal, runs, journal):
    [run] = runs[ordeal.worker]
    assert run.job.state is State.COMPLETED
    actions = {entry.decision.action for entry in journal.find([ordeal.worker])}
    assert not actions & {Action.WARN, Action.RELEASE}
    assert 0 < run.usage.gpus[0].measured_s < run.job.runtime_s


@pytest.mark.parametrize("fault", ["service dead", "disk full"])
def test_samples_that_could_not_be_delivered_or_stored_arrive_later(ordeal, runs, fault):
    peak_mib = runs[ordeal.trimmed[fault]][0].usage.peak_gpu_memory_mib
    assert peak_mib == 4000


def test_a_second_service_leaves_the_first_alone(cluster, site, ordeal):
    second = cluster.run(sys.executable, "-m", "gputrim.cli", "serve", check=False)
    assert (second.returncode, "another gputrim service" in second.stderr) == (1, True)
    assert "running" in site.gputrim("top", "--json")
