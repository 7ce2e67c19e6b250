"""A request, written the way that its owner would type it."""

import math
import shlex

from gputrim.common.records.jobs import Resources
from gputrim.common.report.text import printable


def request_line(scheduler: str, resources: Resources, original: Resources | None = None) -> str:
    """`scheduler` is the setting of that name."""
    return (ray_options if scheduler == "ray" else sbatch_line)(resources, original)


def sbatch_line(resources: Resources, original: Resources | None = None) -> str:
    """The GPUs, and whatever else is known and differs from `original`."""
    before = original or Resources()
    nodes = max(resources.nodes, 1)
    words = ["sbatch"]
    if nodes != before.nodes:
        words.append(f"--nodes={nodes}")
    words.append(_gpu_option(resources, nodes))
    if resources.cpus and resources.cpus != before.cpus:
        words.append(_cpu_option(resources.cpus, resources.gpus))
    if resources.host_memory_mib and resources.host_memory_mib != before.host_memory_mib:
        words.append(f"--mem={math.ceil(resources.host_memory_mib / nodes / 1024)}G")
    if resources.time_limit_s and resources.time_limit_s != before.time_limit_s:
        words.append(f"--time={_slurm_time(resources.time_limit_s)}")
    return shlex.join(printable(word) for word in words)


def ray_options(resources: Resources, original: Resources | None = None) -> str:
    """The same for a Ray task or actor."""
    before = original or Resources()
    options = [f"num_gpus={resources.gpus:g}"]
    if resources.gpu_type and resources.gpu_type != before.gpu_type:
        options.append(f"accelerator_type={resources.gpu_type!a}")
    if resources.cpus and resources.cpus != before.cpus:
        options.append(f"num_cpus={resources.cpus:g}")
    return f"@ray.remote({', '.join(options)})"


def _gpu_option(resources: Resources, nodes: int) -> str:
    if resources.gpu_memory_mib is not None:
        return f"--gres=shard:{math.ceil(resources.gpu_memory_mib / 1024)}"
    cards = math.ceil(resources.gpus)
    if not cards:
        return "--gres=none"
    kind = f"{resources.gpu_type}:" if resources.gpu_type else ""
    # --gres counts for each node, so it cannot say five cards on two nodes.
    return f"--gpus={kind}{cards}" if cards % nodes else f"--gres=gpu:{kind}{cards // nodes}"


def _cpu_option(cpus: float, gpus: float) -> str:
    # A job with several cards may run one task or many; only a count for each GPU suits both.
    if gpus > 1:
        return f"--cpus-per-gpu={math.ceil(cpus / gpus)}"
    return f"--cpus-per-task={math.ceil(cpus)}"


def _slurm_time(seconds: int) -> str:
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    days, hours = divmod(hours, 24)
    return f"{days}-{hours:02}:{minutes:02}:00".removeprefix("0-")
