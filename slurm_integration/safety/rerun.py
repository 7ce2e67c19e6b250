"""Sends a trimmed job back to the queue with its original request, once."""

import logging
import math
import time
from dataclasses import replace

from gputrim.slurm_integration.client import JobRecord, SlurmClient
from gputrim.slurm_integration.formats import parse_duration_s
from gputrim.slurm_integration.marker import Cause, Marker, Miss, Stage, write_marker
from gputrim.slurm_integration.rules import parse_config
from gputrim.slurm_integration.safety.dependants import mend_dependants
from gputrim.slurm_integration.safety.output import Output

log = logging.getLogger(__name__)

_CAUSES = {"FAILED": Cause.FAILED, "TIMEOUT": Cause.TIMEOUT, "OUT_OF_MEMORY": Cause.HOST_MEMORY}
_WHAT_HAPPENED = {
    Cause.FAILED: "failed",
    Cause.TIMEOUT: "reached its time limit",
    Cause.GPU_MEMORY: "ran out of GPU memory",
    Cause.HOST_MEMORY: "ran out of host memory",
    Cause.EVICTED: "outgrew its share of a full GPU and was stopped",
}
_HANGUP_INTERRUPT_TERMINATE = (":1", ":2", ":15")
_REQUEUE_PAUSE_S = 121


def explain(cause: Cause) -> str:
    return f"it {_WHAT_HAPPENED[cause]} while trimmed, so it runs once more as requested"


def is_covered(job: JobRecord) -> bool:
    marker = job.marker
    return marker is not None and marker.trims(job.tres_per_node) and job.requeueable


def cause_of(job: JobRecord, state: str, output: Output, *, evicted: bool = False) -> Cause | None:
    """Why an attempt that ended so must run again. Slurm itself answers for lost nodes."""
    if state != "COMPLETED" and state not in _CAUSES:
        return None
    if state == "FAILED" and _was_stopped_by_hand(job, output.exit_code):
        return None
    if evicted:
        return Cause.EVICTED
    return Cause.GPU_MEMORY if output.reports_out_of_memory() else _CAUSES.get(state)


def _was_stopped_by_hand(job: JobRecord, exit_code: str) -> bool:
    """As by `scancel --full --signal=TERM`. Late in a run, `--signal` may have sent the same."""
    ran_s = (job.ended_at or 0) - (job.started_at or 0)
    early = job.time_limit_s is None or ran_s < job.time_limit_s / 2
    return early and exit_code.endswith(_HANGUP_INTERRUPT_TERMINATE)


def requeue(client: SlurmClient, job: JobRecord, cause: Cause, output: Output) -> None:
    """Slurm starts a requeued job two minutes later at the soonest, which leaves time to finish."""
    client.commands.run("scontrol", "requeue", job.label)
    try:
        restore(client, job, cause)
    finally:
        output.append(f"gputrim: job {job.label}: {explain(cause)}.")
        output.keep()


def restore(client: SlurmClient, job: JobRecord, cause: Cause) -> None:
    """The request and the marker change together, so no later failure can be taken for a first."""
    marker = job.marker
    assert marker and marker.asked and job.started_at
    rerun = replace(marker, stage=Stage.RERUN, miss=Miss(cause, job.started_at))
    marked = {"AdminComment": write_marker(job.admin_comment, rerun)}
    original = {"Gres": marker.asked}
    if marker.time_limit_min and not _was_given_more_time(job, marker):
        original["TimeLimit"] = str(marker.time_limit_min)
    if job.deadline:  # the rerun gets the time to spare that the trimmed attempt had
        original["Deadline"] = f"now+{job.deadline - job.started_at + _REQUEUE_PAUSE_S}"
    if client.update([job], original | marked) == [True]:
        return
    log.error("Slurm refused job %s its original request", job.label)
    if client.update([job], marked) != [True]:  # unmarked, it could fail and rerun for ever
        client.commands.run("scancel", "--state=PENDING", job.label)


def _was_given_more_time(job: JobRecord, marker: Marker) -> bool:
    """By an administrator, or by its owner while it waited."""
    limit_min = (job.time_limit_s or math.inf) / 60
    return limit_min > (marker.time_limit_min or 0) and limit_min != marker.longer_limit_min


def resume(client: SlurmClient, job: JobRecord) -> None:
    """For a requeued job that has stopped completing. `job` is the attempt that went wrong."""
    _keep_place(client, job)
    # Any sooner, and the node would refuse it as the attempt that it has just ended.
    client.update([job], {"StartTime": "now+2"})
    mend_dependants(client, [job.label], [job.array_id] if job.array_id else [])


def rerun_late(client: SlurmClient, job: JobRecord) -> bool:
    """For a job that its epilog missed. It works while the controller remembers the job."""
    if job.state not in _CAUSES or not is_covered(job):
        return False
    output = Output.of(client.commands, job)
    cause = cause_of(job, job.state, output)
    if cause:
        requeue(client, job, cause, output)
        resume(client, job)
    return cause is not None


def _keep_place(client: SlurmClient, attempt: JobRecord) -> None:
    """Requeueing resets a job's age, so its priority is made up to what it would be by now.

    That is what it started with, plus what waiting would have added since. It also goes ahead of
    its owner's other jobs, and gets one point to win ties. As a SiteFactor, it goes on ageing.
    """
    settings = parse_config(client.commands.run("scontrol", "show", "config"))
    if settings["PriorityType"] != "priority/multifactor":
        client.update([attempt], {"Priority": str(attempt.priority)})
        return
    client.update([attempt], {"SiteFactor": "0"})
    priorities = {
        job.id: job.priority or 0
        for job in client.queue()
        if job.state == "PENDING" and _queue_of(job) == _queue_of(attempt)
    }
    ran_s = time.time() - (attempt.started_at or 0)
    full_age_s = parse_duration_s(settings["PriorityMaxAge"]) or ran_s
    aged = round(int(settings["PriorityWeightAge"]) * min(ran_s / full_age_s, 1))
    due = max([(attempt.priority or 0) + aged, *priorities.values()]) + 1
    if bare := priorities.get(attempt.id):
        client.update([attempt], {"SiteFactor": str(due - bare)})


def _queue_of(job: JobRecord) -> tuple[str, ...]:
    return job.user, job.account, job.qos
