"""The parsers, on what three Slurm releases printed for one small cluster."""

import csv
from datetime import UTC, datetime
from pathlib import Path

import pytest

from gputrim.common.records.jobs import Account, Slot, State
from gputrim.slurm_integration.accounting import parse_accounting_row, parse_shares
from gputrim.slurm_integration.client import parse_queue_row
from gputrim.slurm_integration.jobs import Cards, job_of
from gputrim.slurm_integration.nodes import parse_nodes, parse_slots, split_jobs

RECORDED = Path(__file__).with_name("recorded")


@pytest.fixture(params=sorted(path.name for path in RECORDED.iterdir() if path.is_dir()))
def release(request):
    return request.param


def read(release, name):
    return (RECORDED / release / f"{name}.txt").read_text()


def rows(release, name):
    return list(csv.DictReader(read(release, name).splitlines(), delimiter="|", quoting=3))


def seconds(text):
    """The recordings have calendar times, where gputrim asks for Unix seconds."""
    if not text[:1].isdigit():
        return text
    return str(int(datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()))


def cards(release):
    return Cards(parse_nodes(read(release, "scontrol-node"), {"n1": 81920, "n2": 81920}))


def test_nodes(release):
    n1, n2 = (entry.node for entry in parse_nodes(read(release, "scontrol-node"), {}))
    assert (n1.name, n1.gpu_type, n1.gpus, n1.free_gpus) == ("n1", "a100", 2, 0)
    assert (n2.name, n2.gpu_type, n2.gpus, n2.free_gpus) == ("n2", "h100", 2, 2)
    assert (n1.cpus, n1.host_memory_mib, n1.partitions, n1.available) == (16, 64000, ("gpu",), True)
    assert n1.shareable == (release != "22.05.8")


def test_eight_shards_on_an_80_gib_card_are_not_gib(release):
    n1, _ = (entry.node for entry in parse_nodes(read(release, "scontrol-node"), {"n1": 81920}))
    assert (n1.shareable, n1.gpu_memory_mib) == (False, 81920)


@pytest.mark.parametrize("name", ["scontrol-job-oneline", "scontrol-job"])
def test_slots(release, name):
    records = split_jobs(read(release, name), [])
    slots = {job: parse_slots(record, "n[1-2]") for job, [record] in records.items()}
    assert len(slots) > 25
    assert {job: held for job, held in slots.items() if held} == {
        "29": (Slot("n1", 0),),
        "30": (Slot("n1", 1),),
    }


def test_accounts(release):
    assert parse_shares(read(release, "sshare")) == {
        "root": Account("root"),
        "bio": Account("bio", "root"),
        "physics": Account("physics", "root"),
    }


def test_queue(release):
    names = {"JobID": "JOBID", "ArrayJobID": "ARRAY_JOB_ID", "ArrayTaskID": "ARRAY_TASK_ID"}
    names |= {"UserName": "USER", "Account": "ACCOUNT", "State": "STATE", "Reason": "REASON"}
    names |= {"TimeLimit": "TIME_LIMIT", "NodeList": "NODELIST", "tres-alloc": "TRES_ALLOC"}
    names |= {"tres-per-node": "TRES_PER_NODE", "tres-per-job": "TRES_PER_JOB", "Name": "NAME"}
    names |= {"admin_comment": "ADMIN_COMMENT"}
    unrecorded = dict.fromkeys(
        ["Partition", "QOS", "Reservation", "EndTime", "Deadline", "HetJobID"], ""
    )
    unrecorded |= dict.fromkeys(["BatchFlag", "Requeue", "PriorityLong", "SubmitTime"], "1")
    jobs = {}
    for row in rows(release, "squeue"):
        row = {ours: row[theirs] for ours, theirs in names.items()} | {
            "StartTime": seconds(row["START_TIME"])
        }
        job = job_of(parse_queue_row(unrecorded | row), cards(release), None)
        jobs[job.display_id] = job
    assert {label: (job.state, job.held.gpus) for label, job in jobs.items()} == {
        "29": (State.RUNNING, 1),
        "30": (State.RUNNING, 3 / 8),
        "31_[0-5]": (State.PENDING, 1),
        "32": (State.PENDING, 1),
        "33": (State.PENDING, 2),
    }
    assert (jobs["29"].requested.gpu_type, jobs["29"].held.time_limit_s) == ("a100", 1200)
    assert (jobs["30"].requested.gpu_type, jobs["30"].held.gpu_memory_mib) == (None, 30720)
    assert jobs["32"].started_at is None  # Slurm prints an estimate


def test_accounting(release):
    unrecorded = dict.fromkeys(["Partition", "QOS", "Reservation"], "")
    jobs = []
    for row in rows(release, "sacct"):
        if "." not in row["JobID"]:
            times = {name: seconds(row[name]) for name in ("Submit", "Start", "End")}
            row |= unrecorded | times | {"Timelimit": row["TimelimitRaw"]}
            jobs.append(job_of(parse_accounting_row(row), cards(release), None))
    first, second = (job for job in jobs if job.id == "1")
    assert first.key != second.key
    restored = release != "22.05.8"  # which cannot change shards back to a GPU
    assert (first.held.gpus, second.held.gpus) == (1 / 8, 1 if restored else 1 / 8)
    [wide] = (job for job in jobs if job.id == "26")
    assert (wide.state, wide.held.gpus, wide.held.nodes) == (State.CANCELLED, 4, 2)
    assert [job.label for job in jobs if job.array_id] == ["31_[0-5]"]
