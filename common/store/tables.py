"""The schema. Columns are what queries need; `record` holds the whole value as JSON."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    LargeBinary,
    MetaData,
    Table,
    Text,
)

metadata = MetaData()


def _run_key() -> list[Column[str] | Column[float]]:
    return [
        Column("cluster", Text, primary_key=True),
        Column("job_id", Text, primary_key=True),
        Column("started_at", Double, primary_key=True),
    ]


def _owners(*, primary_key: bool) -> list[Column[str]]:
    names = ("user", "account", "partition", "gpu_type", "qos", "workload")
    return [Column(name, Text, primary_key=primary_key, nullable=False) for name in names]


def _figures(*names: str) -> list[Column[float]]:
    gpu_time = ("allocated", "effective", "underused", "idle", "freed", "rerun")
    return [Column(name, Double, nullable=False) for name in (*names, *gpu_time)]


runs = Table(
    "runs",
    metadata,
    *_run_key(),
    Column("ended_at", Double),
    Column("label", Text),
    Column("array_id", Text),
    Column("closed", Boolean, nullable=False),  # ended, and no more samples are awaited
    *_owners(primary_key=False),
    Column("name", Text, nullable=False),
    *_figures("wait_s", "simulated"),  # GPU time in cards, as a mean over the run
    Column("record", Text, nullable=False),
    Index("runs_by_label", "label"),
    Index("runs_by_array", "array_id"),
    Index("runs_by_end", "cluster", "closed", "ended_at", "started_at"),
)

# Closed runs, summed over one day and over blocks of days: see totals.py.
totals = Table(
    "totals",
    metadata,
    Column("cluster", Text, primary_key=True),
    Column("by_workload", Boolean, primary_key=True),
    Column("days", BigInteger, primary_key=True),
    Column("first_day", BigInteger, primary_key=True),
    *_owners(primary_key=True),
    Column("name", Text, nullable=False),
    *_figures("pieces", "runs", "wait_s", "long_waits", "simulated"),  # GPU time in card-seconds
    sqlite_with_rowid=False,
)

vacancies = Table(
    "vacancies",
    metadata,
    Column("cluster", Text, primary_key=True),
    Column("started_at", Double, primary_key=True),
    Column("gpu_type", Text, primary_key=True),
    Column("partitions", Text, primary_key=True),
    Column("ended_at", Double, nullable=False),
    Column("gpu_s", Double, nullable=False),
)

timelines = Table(
    "timelines",
    metadata,
    *_run_key(),
    Column("ended_at", Double, nullable=False),
    Column("record", LargeBinary, nullable=False),  # zlib
    Index("timelines_by_end", "ended_at"),
)

# The running sums of runs that are still open.
meters = Table("meters", metadata, *_run_key(), Column("record", Text, nullable=False))

decisions = Table(
    "decisions",
    metadata,
    Column("cluster", Text, primary_key=True),
    Column("fingerprint", Text, primary_key=True),
    Column("at", Double, nullable=False),
    Column("job_id", Text),
    Column("label", Text),
    Column("ticket", Text),
    Column("action", Text, nullable=False),
    Column("outcome", Text, nullable=False),
    Column("record", Text, nullable=False),
    Index("decisions_by_job", "job_id"),
    Index("decisions_by_label", "label"),
    Index("decisions_by_ticket", "ticket"),
    Index("decisions_by_time", "at"),
    Index("decisions_by_action", "action", "at"),
)

forecasts = Table(
    "forecasts",
    metadata,
    Column("cluster", Text, primary_key=True),
    Column("workload", Text, primary_key=True),
    Column("revision", BigInteger, nullable=False),
    Column("at", Double, nullable=False),
    Column("record", Text, nullable=False),
    Index("forecasts_by_revision", "cluster", "revision"),
)

state = Table(
    "state",
    metadata,
    Column("cluster", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("record", Text, nullable=False),
)
