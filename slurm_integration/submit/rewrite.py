"""A decision as edits to a request. The script stays as its owner wrote it."""

import math
from dataclasses import replace

from gputrim.common.records.jobs import Resources
from gputrim.slurm_integration.gres import Gres, format_gres, parse_gres
from gputrim.slurm_integration.marker import Marker, Stage
from gputrim.slurm_integration.submit.request import Per
from gputrim.slurm_integration.submit.setting import SHARD_MIB, Setting

# With `--overcommit`, which Lua cannot see, Slurm ignores a minimum of CPUs unless the job asks for
# something for each task. This asks for what it has anyway.
ONE_CPU_PER_TASK = "cpu=1"


def trim_edits(setting: Setting, given: Resources, ticket: str) -> dict[str, str]:
    """Whatever the form, the result is a list of GRES for one node."""
    request = setting.request
    marker = trimmed_marker(_marker(setting, ticket), setting.resources, given)
    edits = {"marker": str(marker)}
    if (per := request.asks[0].per) is not Per.NODE:
        others = [item for item in request.text(per).split(",") if not _is_gpu(item)]
        edits |= {per: ",".join(others), "tres_bind": ""}
    edits[Per.NODE] = format_gres(parse_gres(marker.given or ""), prefix="gres/")
    if request.tasks > 1:
        edits |= {"min_nodes": "1", "max_nodes": "1"}
    loses_gpus = given.is_share or given.gpus < request.count
    if loses_gpus and (cpus := setting.pinned_cpus):
        # CPUs per task must be set, or DefCpuPerGPU still applies and may leave the job waiting
        # for ever. Set here, they reach neither the job's environment nor its steps.
        per_task = _cpus_per_task(setting)
        edits |= {"cpus_per_tres": "", "min_cpus": str(cpus), "cpus_per_task": str(per_task or 1)}
        if per_task is None:
            edits["pn_min_cpus"] = str(cpus)
            if not edits.get(Per.TASK, request.text(Per.TASK)):
                edits[Per.TASK] = ONE_CPU_PER_TASK
    if loses_gpus and (memory_mib := setting.pinned_memory_mib):
        edits |= {"mem_per_tres": "", "min_mem_per_node": str(memory_mib)}
    # Tells the hooks, without a call to Slurm, that this job was trimmed and from how many GPUs.
    edits["trimmed_from"] = str(request.count)
    return edits


def shareable_later(setting: Setting, ticket: str) -> Marker | None:
    """A marker that says how to share the job while it waits, if `scontrol update` could."""
    request = setting.request
    per_gpu = request.text("cpus_per_tres") or request.text("mem_per_tres")
    if per_gpu or request.count > 1 or request.asks[0].per is Per.TASK:
        return None
    if request.tasks > 1 and request.asks[0].per is Per.JOB and not request.number("max_nodes"):
        return None
    if request.has_unseen_needs or (setting.pinned_cpus and request.text(Per.TASK)):
        return None
    named_limit = request.number("time_limit") is not None
    return replace(
        _marker(setting, ticket),
        default_time_limit_min=None if named_limit else minutes(setting.resources) or None,
        cpus=setting.pinned_cpus,
        cpus_per_task=_cpus_per_task(setting),
        memory_mib=setting.pinned_memory_mib,
    )


def trimmed_marker(seen: Marker, asked: Resources, given: Resources) -> Marker:
    gres = Gres("gpu", given.gpu_type, int(given.gpus))
    if shards := shards_in(given):
        gres = Gres("shard", given.gpu_type, shards)
    others = [item for item in parse_gres(seen.asked or "") if item.name != "gpu"]
    lengthened = given.time_limit_s is not None and given.time_limit_s != asked.time_limit_s
    return Marker(
        stage=Stage.TRIMMED,
        ticket=seen.ticket,
        asked=seen.asked,
        given=format_gres([gres, *others]),
        time_limit_min=minutes(asked) if lengthened else None,
        longer_limit_min=minutes(given) if lengthened else None,
    )


def shards_in(resources: Resources) -> int:
    return math.ceil((resources.gpu_memory_mib or 0) / SHARD_MIB)


def minutes(resources: Resources) -> int:
    return math.ceil((resources.time_limit_s or 0) / 60)


def asked_gres(setting: Setting) -> str:
    request = setting.request
    others = [item for item in parse_gres(request.text(Per.NODE)) if item.name != "gpu"]
    return format_gres([Gres("gpu", setting.resources.gpu_type, request.count), *others])


def _marker(setting: Setting, ticket: str) -> Marker:
    return Marker(stage=Stage.SEEN, ticket=ticket, asked=asked_gres(setting))


def _cpus_per_task(setting: Setting) -> int | None:
    """Slurm refuses a minimum of CPUs that a job's named tasks would not use.

    Where none are named, the minimum is better: it leaves each CPU free to be a task.
    """
    if setting.pinned_cpus and setting.request.names_tasks:
        return setting.pinned_cpus // setting.request.tasks
    return None


def _is_gpu(item: str) -> bool:
    return parse_gres(item)[0].name == "gpu"
