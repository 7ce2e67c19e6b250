"""Reading Slurm's queue and changing jobs. Standard library only, for the epilog's sake."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Protocol

from gputrim.slurm_integration.commands import SlurmCommands, SlurmRefusedError
from gputrim.slurm_integration.formats import (
    Tres,
    is_unset,
    parse_duration_s,
    parse_state,
    parse_tres,
)
from gputrim.slurm_integration.marker import Marker, read_marker

log = logging.getLogger(__name__)

Row = Mapping[str, str]

_QUEUE_FIELDS = (
    *("JobID", "ArrayJobID", "ArrayTaskID", "UserName", "Account", "Partition", "QOS"),
    *("Reservation", "Name", "State", "Reason", "BatchFlag", "Requeue", "PriorityLong"),
    *("SubmitTime", "StartTime", "EndTime", "TimeLimit", "Deadline", "NodeList", "HetJobID"),
    *("tres-alloc", "tres-per-node", "tres-per-job", "admin_comment"),
)
_JOBS_PER_COMMAND = 500


@dataclass(frozen=True, slots=True, kw_only=True)
class JobRecord:
    """One attempt in Slurm's own terms, or all of an array's tasks that have not started."""

    id: str  # raw. An array's own id is also its last task's, so commands take `label`.
    array_id: str | None = None
    tasks: str | None = None  # "7" or "3-9,12"
    user: str
    account: str = ""
    partition: str = ""
    qos: str = ""
    reservation: str = ""
    name: str = ""
    state: str
    reason: str = ""
    is_batch: bool = True
    requeueable: bool = False
    priority: int | None = None
    submitted_at: int
    started_at: int | None = None  # of a pending job, only an estimate
    ended_at: int | None = None  # of a running job, when its time is up
    time_limit_s: int | None = None
    deadline: int | None = None
    is_het: bool = False  # a component of a heterogeneous job
    nodes: str = ""
    tres: Tres  # what it holds, or waits for
    tres_per_node: str = ""
    tres_per_job: str = ""
    admin_comment: str = ""

    def __post_init__(self) -> None:
        parse_state(self.state)

    @property
    def label(self) -> str:
        """Names exactly this record to Slurm's commands."""
        if self.tasks is None:
            return self.id
        return f"{self.array_id}_{self.tasks if self.tasks.isdecimal() else f'[{self.tasks}]'}"

    @property
    def marker(self) -> Marker | None:
        return read_marker(self.admin_comment)


class SlurmClient(Protocol):
    commands: SlurmCommands

    def queue(self, job_ids: Sequence[str] | None = None) -> list[JobRecord]:
        """What the controller remembers, lately ended jobs included: all, or these raw ids."""

    def update(self, jobs: Sequence[JobRecord], fields: Mapping[str, str]) -> list[bool]:
        """Gives each job these `scontrol update` fields, and says of each whether Slurm agreed."""


class CommandLineClient:
    def __init__(self, commands: SlurmCommands) -> None:
        self.commands = commands

    def queue(self, job_ids: Sequence[str] | None = None) -> list[JobRecord]:
        return parse_rows(remembered(self.commands, _QUEUE_FIELDS, job_ids), parse_queue_row)

    def update(self, jobs: Sequence[JobRecord], fields: Mapping[str, str]) -> list[bool]:
        settings = [f"{name}={value}" for name, value in fields.items()]

        def accepted(batch: Sequence[JobRecord]) -> list[bool]:
            try:
                labels = ",".join(job.label for job in batch)
                self.commands.run("scontrol", "update", f"JobId={labels}", *settings)
            except SlurmRefusedError as error:
                if len(batch) == 1:
                    log.info("job %s was not updated: %s", batch[0].label, error)
                    return [False]
                # Updates can be repeated, so halving finds the few jobs that were refused.
                return accepted(batch[: len(batch) // 2]) + accepted(batch[len(batch) // 2 :])
            return [True] * len(batch)

        starts = range(0, len(jobs), _JOBS_PER_COMMAND)
        return [ok for at in starts for ok in accepted(jobs[at : at + _JOBS_PER_COMMAND])]


def remembered(
    commands: SlurmCommands, fields: Sequence[str], job_ids: Sequence[str] | None
) -> list[Row]:
    """The rows of these raw ids, or of all jobs, whatever their state. It takes one call."""
    # For several ids, squeue fetches the whole queue anyway.
    choice = [f"--jobs={job_ids[0]}"] if job_ids and len(job_ids) == 1 else []
    rows = squeue(commands, fields, "--states=all", *choice)
    wanted = set(job_ids or ())
    return [row for row in rows if job_ids is None or row["JobID"] in wanted]


def squeue(commands: SlurmCommands, fields: Sequence[str], *options: str) -> list[Row]:
    """One row for each of the controller's records. `fields` must include JobID.

    Left to itself, squeue merges pending tasks whose requests differ into one row. So it lists
    every task, and only those that share a record are put together again.
    """
    end = new_terminator()
    layout = "--Format=" + ",".join(f"{field}:{end}" for field in fields)
    try:
        text = commands.run("squeue", "--all", "--array", "--noheader", layout, *options)
    except SlurmRefusedError as error:
        if "Invalid job id" in str(error):  # the controller has forgotten it
            return []
        raise
    by_id: defaultdict[str, list[Row]] = defaultdict(list)
    for row in split_rows(text, fields, end):
        by_id[row["JobID"]].append(row)
    return [rows[0] if len(rows) == 1 else _together(rows) for rows in by_id.values()]


def _together(rows: Sequence[Row]) -> Row:
    tasks = sorted(int(row["ArrayTaskID"]) for row in rows if "ArrayTaskID" in row)
    runs = [list(run) for _, run in groupby(enumerate(tasks), lambda pair: pair[1] - pair[0])]
    spans = (f"{run[0][1]}-{run[-1][1]}" if run[1:] else str(run[0][1]) for run in runs)
    return {**rows[0], "ArrayTaskID": ",".join(spans)}


def new_terminator() -> str:
    """Ends each field. Users' text may hold bars and newlines, but nobody can guess this."""
    return f"|{os.urandom(4).hex()}|"


def split_rows(text: str, fields: Sequence[str], terminator: str) -> list[Row]:
    *cells, _ = text.split(terminator)
    width = len(fields)
    cells[::width] = [cell.removeprefix("\n") for cell in cells[::width]]
    starts = range(0, len(cells), width)
    return [dict(zip(fields, cells[at : at + width], strict=True)) for at in starts]


def parse_rows(rows: Iterable[Row], parse: Callable[[Row], JobRecord]) -> list[JobRecord]:
    """A row that cannot be read costs only itself."""
    records = []
    for row in rows:
        try:
            records.append(parse(row))
        except ValueError as error:
            log.warning("skipped job %r: %s", row["JobID"], error)
    return records


def parse_queue_row(row: Row) -> JobRecord:
    tasks = plain_tasks(text_of(row["ArrayTaskID"]))
    return JobRecord(
        id=row["JobID"],
        array_id=row["ArrayJobID"] if tasks else None,
        tasks=tasks or None,
        user=row["UserName"],
        account=text_of(row["Account"]),
        partition=row["Partition"],
        qos=text_of(row["QOS"]),
        reservation=text_of(row["Reservation"]),
        name=row["Name"],
        state=row["State"],
        reason=row["Reason"],
        is_batch=row["BatchFlag"] != "0",
        requeueable=row["Requeue"] == "1",
        priority=int(row["PriorityLong"]),
        submitted_at=int(row["SubmitTime"]),
        started_at=time_of(row["StartTime"]),
        ended_at=time_of(row["EndTime"]),
        time_limit_s=parse_duration_s(row["TimeLimit"]),
        deadline=time_of(row["Deadline"]),
        is_het=bool(text_of(row["HetJobID"])),
        nodes=text_of(row["NodeList"]),
        tres=parse_tres(row["tres-alloc"]),
        tres_per_node=text_of(row["tres-per-node"]),
        tres_per_job=text_of(row["tres-per-job"]),
        admin_comment=text_of(row["admin_comment"]),
    )


def plain_tasks(tasks: str) -> str:
    """Slurm prints every other task as "0-8:2" and a throttle as "%2", but takes neither back."""

    def listed(found: re.Match[str]) -> str:
        first, last, step = map(int, found.groups())
        return ",".join(map(str, range(first, last + 1, step)))

    return re.sub(r"(\d+)-(\d+):(\d+)", listed, tasks.partition("%")[0])


def text_of(cell: str) -> str:
    return "" if is_unset(cell) else cell


def time_of(cell: str) -> int | None:
    return int(cell) if cell.isdecimal() else None
