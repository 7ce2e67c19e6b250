"""What only Slurm's accounting and fair-share plugins know."""

import math
import re
import time

from gputrim.common.records.jobs import Account, PriorityWeights
from gputrim.slurm_integration.client import (
    JobRecord,
    Row,
    new_terminator,
    parse_rows,
    plain_tasks,
    split_rows,
    text_of,
    time_of,
)
from gputrim.slurm_integration.commands import SlurmCommands, SlurmRefusedError
from gputrim.slurm_integration.formats import parse_duration_s, parse_tres
from gputrim.slurm_integration.rules import parse_config

_FIELDS = (
    *("JobID", "JobIDRaw", "User", "Account", "Partition", "QOS", "Reservation", "JobName"),
    *("State", "Submit", "Start", "End", "Timelimit", "NodeList", "ReqTRES", "AllocTRES"),
    *("AdminComment", "SubmitLine"),
)
_ENDINGS = "BF,CA,CD,DL,F,NF,OOM,PR,RQ,TO"
_ARRAY_LABEL = re.compile(r"(\d+)_\[?([^\]%]+)")
_INTERACTIVE = re.compile(r"(\S*/)?(srun|salloc)\b")


def ended_since(commands: SlurmCommands, since: float) -> list[JobRecord]:
    """Every attempt, also those that were requeued, which the controller forgets at once."""
    window = [f"--starttime=now-{max(math.ceil(time.time() - since), 1)}", "--endtime=now"]
    rows = sacct(commands, _FIELDS, "--duplicates", f"--state={_ENDINGS}", *window)
    return parse_rows(rows, parse_accounting_row)


def latest_attempts(commands: SlurmCommands, job: str) -> list[JobRecord]:
    """Of one job, or of each task of an array."""
    return parse_rows(sacct(commands, _FIELDS, f"--jobs={job}"), parse_accounting_row)


def sacct(commands: SlurmCommands, fields: tuple[str, ...], *options: str) -> list[Row]:
    end = new_terminator()
    layout = ["--noheader", "--parsable", f"--delimiter={end}", f"--format={','.join(fields)}"]
    text = commands.run("sacct", "--allusers", "--allocations", *layout, *options)
    return split_rows(text, fields, end)


def parse_accounting_row(row: Row) -> JobRecord:
    array = _ARRAY_LABEL.match(row["JobID"])
    named_type = parse_tres(row["ReqTRES"]).gpu_type
    return JobRecord(
        id=row["JobIDRaw"],
        array_id=array[1] if array else None,
        tasks=plain_tasks(array[2]) if array else None,
        user=row["User"],
        account=row["Account"],
        partition=row["Partition"],
        qos=row["QOS"],
        reservation=row["Reservation"],
        name=row["JobName"],
        state=row["State"].partition(" ")[0],
        is_batch=not _INTERACTIVE.match(row["SubmitLine"]),
        submitted_at=int(row["Submit"]),
        started_at=time_of(row["Start"]),
        ended_at=time_of(row["End"]),
        time_limit_s=parse_duration_s(row["Timelimit"]),
        nodes=text_of(row["NodeList"]),
        tres=parse_tres(row["AllocTRES"]),
        tres_per_job=f"gpu:{named_type}" if named_type else "",
        admin_comment=row["AdminComment"],
    )


def site_factors(commands: SlurmCommands) -> dict[str, int]:
    """Of pending jobs, by raw id."""
    text = _from_multifactor(commands, "sprio", "--noheader", "--format=%i %S")
    return {job_id: int(factor) for job_id, factor in map(str.split, text.splitlines())}


def priority_weights(commands: SlurmCommands) -> PriorityWeights | None:
    # Releases differ in how they capitalise "Fairshare".
    settings = parse_config(commands.run("scontrol", "show", "config").lower())
    if settings["prioritytype"] != "priority/multifactor":
        return None
    return PriorityWeights(
        age=int(settings["priorityweightage"]),
        fair_share=int(settings["priorityweightfairshare"]),
        job_size=int(settings["priorityweightjobsize"]),
        max_age_s=parse_duration_s(settings["prioritymaxage"]) or 1,
    )


def account_tree(commands: SlurmCommands) -> dict[str, Account]:
    layout = "--format=Account,User,RawShares"
    return parse_shares(_from_multifactor(commands, "sshare", "--parsable2", layout))


def parse_shares(text: str) -> dict[str, Account]:
    """`sshare` indents an account by one space for each level above it."""
    header, *rows = (line.split("|") for line in text.splitlines() or [""])
    accounts = {}
    path: list[str] = []
    for row in (dict(zip(header, cells, strict=True)) for cells in rows):
        if row["User"]:
            continue
        name = row["Account"].lstrip()
        path[len(row["Account"]) - len(name) :] = [name]
        shares = int(row["RawShares"]) if row["RawShares"].isdecimal() else 1
        accounts[name] = Account(name, path[-2] if len(path) > 1 else None, shares)
    return accounts


def _from_multifactor(commands: SlurmCommands, program: str, *arguments: str) -> str:
    """Under priority/basic there are no factors and no shares."""
    try:
        return commands.run(program, *arguments)
    except SlurmRefusedError:
        return ""
