"""The shape of a throw-away Slurm cluster, and its configuration files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gputrim.slurm_integration.commands import Version

HOOKS = {"Prolog": "prolog", "Epilog": "epilog", "TaskProlog": "task_prolog"}
_FIRST_NODE_PORT = 17001


@dataclass(frozen=True, slots=True)
class NodeSpec:
    name: str
    gpus: int = 2
    gpu_type: str = "a100"
    gpu_memory_gib: int = 80  # and as many shards
    cpus: int = 32
    memory_mib: int = 256_000


@dataclass(frozen=True, slots=True, kw_only=True)
class ClusterSpec:
    nodes: Sequence[NodeSpec] = (NodeSpec("n1"), NodeSpec("n2"))
    extra_conf: str = ""  # slurm.conf lines; a later line overrides an earlier one
    partition_options: str = ""  # added to the line of the default partition, "gpu"
    hooked: bool = True  # slurm.conf names job_submit.lua and the hooks, which start out empty


def write_conf(spec: ClusterSpec, folder: Path, version: Version) -> None:
    etc = folder / "etc"
    (etc / "slurm.conf").write_text(_slurm_conf(spec, folder))
    (etc / "gres.conf").write_text("".join(map(_gres_conf, spec.nodes)))
    if version >= (24, 11):  # it would set up cgroups although no plugin asks for them
        (etc / "cgroup.conf").write_text("CgroupPlugin=disabled\n")
    (etc / "slurmdbd.conf").touch(0o600)
    (etc / "slurmdbd.conf").write_text(
        "DbdHost=localhost\nSlurmUser=root\nStorageType=accounting_storage/mysql\n"
        "StorageHost=127.0.0.1\nStorageUser=root\n"
    )


def device_file(index: int) -> str:
    return f"/run/nvidia{index}"


def _gres_conf(node: NodeSpec) -> str:
    files = ",".join(map(device_file, range(node.gpus)))
    return (
        f"NodeName={node.name} Name=gpu Type={node.gpu_type} File={files}\n"
        f"NodeName={node.name} Name=shard Count={node.gpus * node.gpu_memory_gib}\n"
    )


def _slurm_conf(spec: ClusterSpec, folder: Path) -> str:
    typed = "".join(sorted({f",gres/gpu:{node.gpu_type}" for node in spec.nodes}))
    nodes = "\n".join(
        f"NodeName={node.name} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} "
        f"CPUs={node.cpus} RealMemory={node.memory_mib} Gres=gpu:{node.gpu_type}:{node.gpus},"
        f"shard:{node.gpu_type}:{node.gpus * node.gpu_memory_gib}"
        for port, node in enumerate(spec.nodes, _FIRST_NODE_PORT)
    )
    hooks = [f"{key}={folder}/etc/gputrim/{name}" for key, name in HOOKS.items()]
    plugins = "\n".join(["JobSubmitPlugins=lua", *hooks]) if spec.hooked else ""
    return f"""\
ClusterName=sandbox
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
StateSaveLocation=/var/lib/slurmctld
SlurmdSpoolDir=/var/lib/slurmd-%n
SlurmdPidFile=/run/slurmd-%n.pid
SlurmdLogFile={folder}/log/steps-%n.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/linux
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=1000
SlurmdParameters=config_overrides
SchedulerParameters=bf_interval=2,sched_interval=1,batch_sched_delay=0
ReturnToService=2
KillWait=2
GresTypes=gpu,shard
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStorageTRES=gres/gpu,gres/shard{typed}
AccountingStorageEnforce=associations,limits
PriorityType=priority/multifactor
PriorityWeightFairshare=10000
PriorityWeightAge=1000
{plugins}
{nodes}
PartitionName=gpu Nodes=ALL Default=YES MaxTime=1-0 DefaultTime=60 \
TRESBillingWeights="CPU=1,GRES/gpu=80,GRES/shard=1" {spec.partition_options}
{spec.extra_conf}
"""
