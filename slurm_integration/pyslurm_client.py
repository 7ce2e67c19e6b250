"""pyslurm, where it is installed and was built for this Slurm release.

It reads the whole queue and sets priorities. The commands do what it cannot: it rewrites GRES
lists, cannot name some of an array's tasks, and takes a SiteFactor of 0 for "no change".
"""

import importlib
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any

from gputrim.common.scheduler import SchedulerUnavailableError
from gputrim.slurm_integration.client import (
    CommandLineClient,
    JobRecord,
    SlurmClient,
    plain_tasks,
)
from gputrim.slurm_integration.commands import SlurmCommands, parse_version
from gputrim.slurm_integration.formats import Tres, parse_tres
from gputrim.slurm_integration.marker import Stage

log = logging.getLogger(__name__)


def best_client(commands: SlurmCommands) -> SlurmClient:
    # The library reads the process's own SLURM_CONF, and knows no other installation.
    if commands.bin_dir or commands.conf:
        return CommandLineClient(commands)
    try:
        pyslurm = importlib.import_module("pyslurm")
    except ImportError:
        return CommandLineClient(commands)
    if parse_version(pyslurm.__version__) != parse_version(commands.run("scontrol", "--version")):
        log.warning("pyslurm %s is for another Slurm release, and is not used", pyslurm.__version__)
        return CommandLineClient(commands)
    return PyslurmClient(commands, pyslurm)


class PyslurmClient(CommandLineClient):
    def __init__(self, commands: SlurmCommands, pyslurm: ModuleType) -> None:
        super().__init__(commands)
        self._pyslurm = pyslurm

    def queue(self, job_ids: Sequence[str] | None = None) -> list[JobRecord]:
        if job_ids is not None:  # before a change, which needs the GRES list to the letter
            return super().queue(job_ids)
        try:
            jobs = self._pyslurm.Jobs.load()
        except self._pyslurm.RPCError as error:
            raise SchedulerUnavailableError(f"slurmctld did not list its jobs: {error}") from error
        # It drops or misreads a GRES such as "scratch:20G", and a trim would then look undone.
        with suppress(ValueError):
            records = [_record(job) for job in jobs.values()]
            if not any(map(_seems_edited, records)):
                return records
        return super().queue()

    def update(self, jobs: Sequence[JobRecord], fields: Mapping[str, str]) -> list[bool]:
        factor = int(fields["SiteFactor"]) if fields.keys() == {"SiteFactor"} else 0
        if not factor or any(job.array_id for job in jobs):
            return super().update(jobs, fields)
        return [self._set_site_factor(job, factor) for job in jobs]

    def _set_site_factor(self, job: JobRecord, factor: int) -> bool:
        change = self._pyslurm.JobSubmitDescription(site_factor=factor)
        try:
            self._pyslurm.Job(int(job.id)).modify(change)
        except self._pyslurm.RPCError as error:
            log.info("job %s was not updated: %s", job.label, error)
            return False
        return True


def _seems_edited(job: JobRecord) -> bool:
    marker = job.marker
    return bool(marker and marker.stage is Stage.TRIMMED and not marker.trims(job.tres_per_node))


def _record(job: Any) -> JobRecord:
    # pyslurm gives task 0 as None.
    tasks = plain_tasks(job.array_tasks_waiting or str(job.array_task_id or 0))
    return JobRecord(
        id=str(job.id),
        array_id=str(job.array_id) if job.array_id else None,
        tasks=tasks if job.array_id else None,
        user=job.user_name,
        account=job.account or "",
        partition=job.partition or "",
        qos=job.qos or "",
        reservation=job.reservation or "",
        name=job.name or "",
        state=job.state,
        reason=job.state_reason,
        is_batch=job.is_batch_job,
        requeueable=job.is_requeueable,
        priority=job.priority,
        submitted_at=job.submit_time,
        started_at=job.start_time,
        ended_at=job.end_time,
        time_limit_s=job.time_limit and job.time_limit * 60,
        deadline=job.deadline,
        is_het=bool(job.heterogeneous_id),
        nodes=job.allocated_nodes or "",
        tres=_tres(job.allocated_tres or job.requested_tres),
        # Its `tres_per_node` looks for "=", and so reads "gres/gpu:1" as empty.
        tres_per_node=",".join(f"{name}:{count}" for name, count in job.gres_per_node.items()),
        admin_comment=job.admin_comment or "",
    )


def _tres(tres: Any) -> Tres:
    if tres is None:
        return Tres()
    items = {name: getattr(tres, name) for name in ("cpu", "mem", "node")}
    items |= {f"gres/{name}": item for name, item in tres.gres.items()}
    return parse_tres(",".join(f"{name}={item.count}" for name, item in items.items() if item))
