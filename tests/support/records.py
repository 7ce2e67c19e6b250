"""Short ways to write records in scenarios."""

from gputrim.common.records.jobs import Job, Node, Resources, State, Workload
from gputrim.common.records.runs import GpuUsage, Origin, Run, Usage

T0 = 1_800_000_000.0
CARD_MIB = 81920


def job(id="1", *, gpus=1, **fields):
    defaults = {
        "user": "alice",
        "account": "physics",
        "submitted_at": T0,
        "requested": Resources(gpus=gpus, cpus=2, host_memory_mib=8192, time_limit_s=7200),
        "workload": Workload("train", "train-family"),
    }
    return Job(id=id, **defaults | fields)


def run(id="1", *, memory_mib=6144, busy=0.2, runtime_s=600, started_at=T0, usage=None, **fields):
    """An ended, measured run on one card. `usage` holds further fields of Usage."""
    gpu = GpuUsage(
        node="n1",
        model="A100",
        memory_total_mib=CARD_MIB,
        peak_memory_mib=memory_mib,
        mean_busy=busy,
        peak_busy=busy,
        measured_s=runtime_s,
    )
    times = {
        "submitted_at": started_at,
        "started_at": started_at,
        "ended_at": started_at + runtime_s,
        "state": State.COMPLETED,
    }
    measured = Usage(**{"origin": Origin.MEASURED, "gpus": (gpu,)} | (usage or {}))
    return Run(job(id, **times | fields), measured)


def node(name="n1", **fields):
    defaults = {
        "gpu_type": "a100",
        "gpus": 2,
        "gpu_memory_mib": CARD_MIB,
        "free_gpus": 0,
        "cpus": 32,
        "host_memory_mib": 256_000,
        "shareable": True,
    }
    return Node(name=name, **defaults | fields)
