"""Why a request cannot be rewritten. Each reason completes "not applied, because"."""

import math
import re

from gputrim.common.records.jobs import Resources
from gputrim.slurm_integration import readiness
from gputrim.slurm_integration.gres import format_gres, parse_gres
from gputrim.slurm_integration.marker import GRES_LIST
from gputrim.slurm_integration.submit.request import Per, Request
from gputrim.slurm_integration.submit.rewrite import shards_in
from gputrim.slurm_integration.submit.setting import Setting

_SEE_DOCTOR = "; `gputrim doctor` says more"
# Slurm shows Lua no deadline. One from the command line is found later, by `time_limits`.
_HAS_DEADLINE = re.compile(r"^#SBATCH.*\s--deadline\b", re.MULTILINE)


def against_any_change(setting: Setting) -> str | None:
    """Whatever is changed must be undone by one `scontrol update`, and run either way."""
    return (
        readiness.against_trimming(setting.rules)
        or _against_rerun(setting)
        or _against_form(setting.request)
        or _against_place(setting)
    )


def against_sharing(setting: Setting) -> str | None:
    if problem := readiness.against_sharing(setting.rules):
        return problem + _SEE_DOCTOR
    if not setting.max_shards():
        return "the GPUs that it could get are not set up for sharing"
    if setting.resources.host_memory_mib is None and readiness.tracks_memory(setting.rules):
        return "it takes all of a node's host memory, so no neighbour would fit; set --mem"
    for partition in setting.partitions:
        cards = [h for h in setting.hardware if partition.name in h.partitions]
        if any(readiness.underbills_shards(partition, hardware) for hardware in cards):
            return "shards are billed less than GPUs here" + _SEE_DOCTOR
        weight = min(partition.weight("gpu", hardware.gpu_type) for hardware in cards)
        if any(limit.lets_shards_past(weight) for limit in setting.limits):
            return "shards would not count against its GPU quota" + _SEE_DOCTOR
    if _least_gpus(setting):
        return "its QOS requires a whole GPU"
    return None


def against_retyping(setting: Setting) -> str | None:
    if any(":" in name for limit in setting.limits for name in limit.of("gpu")):
        return "its quota depends on the GPU type"
    if setting.request.has_unseen_needs:
        return "gputrim cannot tell which nodes have all else that it asks for"
    return None


def against_result(setting: Setting, given: Resources) -> str | None:
    """What Slurm would refuse, or never start."""
    if shards := shards_in(given):
        if shards > setting.max_shards():
            return "no card that it could get has that many shards for it"
    elif given.gpus < _least_gpus(setting):
        return "its QOS requires more GPUs"
    elif not setting.has_cards(given.gpu_type, int(given.gpus)):
        return "no node that it could get has that GPU type"
    lengthened = given.time_limit_s != setting.resources.time_limit_s
    if lengthened and any(limit.setting == "MaxTRESMins" for limit in setting.limits):
        return "a longer time limit might not fit its MaxTRESMins"
    return None


def _least_gpus(setting: Setting) -> int:
    minimums = (limit.of("gpu") for limit in setting.limits if limit.setting == "MinTRES")
    return max((least for figures in minimums for least in figures.values()), default=0)


def _against_rerun(setting: Setting) -> str | None:
    request = setting.request
    if request.number("het_job_offset") is not None:
        return "it is part of a heterogeneous job, which cannot be rerun by itself"
    if not request.is_batch:
        return "it is interactive, so it could not be rerun"
    requeue = request.number("requeue")
    if requeue == 0 or (requeue is None and setting.rules.settings.get("JobRequeue") == "0"):
        return "it is not requeueable, so it could not be rerun"
    return None


def _against_form(request: Request) -> str | None:
    if len(request.asks) > 1:
        return "it asks for GPUs in more than one way"
    per = request.asks[0].per
    if per is Per.SOCKET:
        return "it asks for GPUs by socket"
    if request.number("ntasks_per_tres"):
        return "its number of tasks follows its number of GPUs"
    if request.overcommits:
        return "it overcommits its CPUs, so their number depends on its GPUs"
    if per is Per.TASK and request.tasks > 1:
        return "each of its tasks has a GPU of its own"
    # Slurm adds this binding by itself to every --gpus-per-task.
    implied = per is Per.TASK and re.fullmatch(
        r"(gres/)?gpu:per_task:\d+", request.text("tres_bind")
    )
    if (request.text("tres_bind") and not implied) or request.text("tres_freq"):
        return "it binds tasks to GPUs or sets their frequency"
    most_nodes = request.number("max_nodes")
    if request.nodes > 1 or (most_nodes or 1) > 1:
        return "it spans several nodes"
    on_one_node = (
        most_nodes
        or request.tasks <= (request.number("ntasks_per_node") or 1)
        or (per is Per.JOB and request.count == 1)
    )
    if not on_one_node:
        return "its tasks may be spread over several nodes; --nodes=1 rules that out"
    per_node = format_gres([*parse_gres(request.text(Per.NODE)), request.asks[0].gres])
    if not re.fullmatch(GRES_LIST, per_node, re.ASCII):
        return "its --gres is not one that gputrim could restore"
    return None


def _against_place(setting: Setting) -> str | None:
    request, partitions, asked = setting.request, setting.partitions, setting.resources
    if request.number("shared") == 0 or any(partition.exclusive for partition in partitions):
        return "it takes a whole node, with all of its GPUs"
    if any(partition.min_nodes > 1 for partition in partitions):
        return "its partition gives each job several nodes"
    if any(limit.setting == "MinTRES" and "billing" in limit.tres for limit in setting.limits):
        return "its QOS might refuse a job that is billed less"
    if request.text("reservation"):
        return "it runs in a reservation"
    if _HAS_DEADLINE.search(request.text("script")):
        return "a rerun or a longer time limit might not fit its deadline"
    if len({(p.defaults, p.default_time_s) for p in partitions}) > 1:
        return "its partitions have different defaults"
    if not partitions or not setting.has_cards(asked.gpu_type, int(asked.gpus)):
        return "gputrim cannot tell which nodes it could run on"
    per_job = (limit for limit in setting.limits if limit.setting in ("MaxTRES", "MaxTRESPerNode"))
    if any(limit.tres.get("gres/gpu", asked.gpus) < asked.gpus for limit in per_job):
        return "it asks for more GPUs than its limits allow"
    if setting.pinned_cpus and (
        setting.pinned_cpus % request.tasks
        or request.number("ntasks_per_socket")
        or (request.number("pn_min_cpus") or 1) > request.tasks
    ):
        return "its CPUs could not be kept exactly; --cpus-per-task would settle them"
    per_cpu_mib = (setting.pinned_memory_mib or 0) / (asked.cpus or 1)
    if any(per_cpu_mib > (p.max_memory_per_cpu_mib or math.inf) for p in partitions):
        return "its memory for each GPU cannot be kept within MaxMemPerCPU; set --mem"
    return None
