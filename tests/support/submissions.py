"""A site as `scontrol show` prints it, and submissions as `job_submit.lua` sends them."""

from gputrim.common.config.root import Config
from gputrim.common.decide.supply import supply_of
from gputrim.common.records.forecasts import Basis, Estimate, Forecast
from gputrim.common.records.jobs import Snapshot
from gputrim.slurm_integration.limits import parse_limits
from gputrim.slurm_integration.nodes import parse_nodes
from gputrim.slurm_integration.rules import parse_rules
from gputrim.slurm_integration.submit.desk import Desk, View
from support.records import T0

SETTINGS = {
    "AccountingStorageTRES": "cpu,mem,energy,node,billing,gres/gpu,gres/shard",
    "AccountingStorageType": "accounting_storage/slurmdbd",
    "DefMemPerCPU": "1000",
    "Epilog[0]": "/etc/slurm/gputrim/epilog",
    "GresTypes": "gpu,shard",
    "JobDefaults": "(null)",
    "JobRequeue": "1",
    "MinJobAge": "300 sec",
    "PriorityType": "priority/multifactor",
    "Prolog[0]": "/etc/slurm/gputrim/prolog",
    "SelectType": "select/cons_tres",
    "SelectTypeParameters": "CR_CORE_MEMORY",
    "SlurmUser": "root(0)",
    "SLURM_VERSION": "24.11.5",
    "TaskPlugin": "task/cgroup",
    "TaskProlog": "/etc/slurm/gputrim/task_prolog",
}
PARTITION = {
    "Default": "YES",
    "QoS": "N/A",
    "DefaultTime": "01:00:00",
    "MaxTime": "1-00:00:00",
    "OverSubscribe": "NO",
    "JobDefaults": "(null)",
    "DefMemPerNode": "UNLIMITED",
    "TRESBillingWeights": "CPU=1,GRES/gpu=80,GRES/shard=1",
}
A100 = "Gres=gpu:a100:4(S:0-1),shard:a100:320(S:0-1)"


def nodes_text(nodes):
    rest = "CPUTot=64 RealMemory=512000 State=IDLE Partitions=gpu"
    return "".join(f"NodeName=n{number} {node} {rest}\n" for number, node in enumerate(nodes, 1))


def rules(nodes=(A100,), partition=None, **settings):
    config = "".join(f"{name:<23} = {value}\n" for name, value in (SETTINGS | settings).items())
    options = " ".join(f"{name}={value}" for name, value in (PARTITION | (partition or {})).items())
    return parse_rules(config, f"PartitionName=gpu {options}\n", nodes_text(nodes))


def limits(account=None, user=None, qos=None):
    """Columns of `sacctmgr show` for account physics, its user alice, and their QOS."""
    empty = dict.fromkeys(("User", "Partition", "ParentName", "DefaultQOS", "MaxWall"), "")
    physics = empty | {"Account": "physics", "QOS": "normal"}
    return parse_limits(
        [physics | (account or {}), physics | {"User": "alice"} | (user or {})],
        [{"Name": "normal", "MaxWall": ""} | (qos or {})],
    )


def view(nodes=(A100,), partition=None, settings=None, quota=None, card_mib=None, **fields):
    parsed = parse_nodes(nodes_text(nodes), card_mib or {})
    return View(
        rules=rules(nodes, partition, **settings or {}),
        limits=quota or limits(),
        supply=supply_of(Snapshot(at=T0, nodes=tuple(entry.node for entry in parsed))),
        **fields,
    )


def forecast(memory_mib=6144, busy=0.1, **fields):
    def own(point, bound):
        return Estimate(point, bound, 3, Basis.OWN_RUNS)

    return Forecast(
        gpu_memory_mib=own(memory_mib, memory_mib * 1.15), busy=own(busy, busy), **fields
    )


def fields(script="python train.py", **named):
    unset = dict.fromkeys(("het_job_offset", "time_limit", "min_nodes", "num_tasks"), 4294967294)
    usual = {
        "user_name": "alice",
        "default_account": "physics",
        "work_dir": "/home/alice",
        "tres_per_node": "gres/gpu:1",
        "script": script and f"#!/bin/bash\n{script}\n",
        "requeue": 65534,
        "shared": 65534,
        "cpus_per_task": 65534,
    }
    return {name: str(v) for name, v in (unset | usual | named).items() if v is not None}


def desk(known=None, mode="enforce", **rightsize):
    settings = {"only_when_contended": False, "control_every": 0} | rightsize
    prices = {"by_gpu_type": {"a100": 4, "1g.10gb": 1.5}}
    config = Config.model_validate({"mode": mode, "rightsize": settings, "prices": prices})
    return Desk(config, b"key", lambda _: known or forecast())


def answer(site=None, known=None, mode="enforce", **named):
    return desk(known, mode).answer(fields(**named), site or view(), T0)
