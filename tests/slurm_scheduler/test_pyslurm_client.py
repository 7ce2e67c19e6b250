"""pyslurm builds only against its own Slurm release, so these objects stand in for its jobs.

Their attributes follow pyslurm 25.11.2's source. tests/slurm/test_scheduler.py runs the real one.
"""

import sys
from types import SimpleNamespace as Fields

import pytest

from gputrim.slurm_integration.client import CommandLineClient
from gputrim.slurm_integration.commands import SlurmCommands
from gputrim.slurm_integration.formats import Tres
from gputrim.slurm_integration.pyslurm_client import PyslurmClient, best_client


def job(**fields):
    one = Fields(count=1)
    tres = Fields(cpu=one, mem=Fields(count=64000.0), node=one, gres={"gpu": one, "gpu:t4": one})
    unset = "array_id array_task_id array_tasks_waiting account partition qos reservation name"
    unset += " start_time end_time allocated_nodes allocated_tres admin_comment"
    unset += " deadline heterogeneous_id"
    usual = {"id": 12, "user_name": "alice", "state": "PENDING", "state_reason": "Priority"}
    usual |= {"is_batch_job": True, "is_requeueable": True, "priority": 5, "submit_time": 100}
    usual |= {"time_limit": 90, "requested_tres": tres, "gres_per_node": {"gres/gpu:t4": 1}}
    return Fields(**dict.fromkeys(unset.split()) | usual | fields)


def queue(*jobs):
    pyslurm = Fields(Jobs=Fields(load=lambda: dict(enumerate(jobs))))
    return PyslurmClient(SlurmCommands(), pyslurm).queue()


def test_units_and_gres():
    [record] = queue(job())
    assert record.tres == Tres(gpus=1, gpu_type="t4", cpus=1, memory_mib=64000, nodes=1)
    assert (record.time_limit_s, record.tres_per_node) == (5400, "gres/gpu:t4:1")


def test_squeue_stands_in_when_a_job_cannot_be_read(monkeypatch):
    monkeypatch.setattr(CommandLineClient, "queue", lambda _: "by squeue")
    assert queue(job(state="EXPEDITING")) != "by squeue"
    assert queue(job(), job(state="?")) == "by squeue"
    marker = "gputrim:trimmed;ticket=1;given=gpu:t4:1,scratch:20G"
    assert queue(job(admin_comment=marker)) == "by squeue"


def test_task_zero_is_not_taken_for_a_whole_array():
    jobs = job(), job(array_id=12), job(array_id=12, array_tasks_waiting="3-7:2")
    assert [record.label for record in queue(*jobs)] == ["12", "12_0", "12_[3,5,7]"]


@pytest.mark.parametrize(
    ("module", "chosen"),
    [
        (Fields(__version__="25.11.2"), PyslurmClient),
        (Fields(__version__="24.11.0"), CommandLineClient),
        (None, CommandLineClient),
    ],
)
def test_it_is_used_only_where_it_imports_and_matches(monkeypatch, module, chosen):
    monkeypatch.setitem(sys.modules, "pyslurm", module)
    monkeypatch.setattr(SlurmCommands, "run", lambda *_: "slurm 25.11.7\n")
    assert type(best_client(SlurmCommands())) is chosen
