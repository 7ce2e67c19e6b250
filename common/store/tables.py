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


runs = Table(
    "runs",
    metadata,
    *_run_key(),
    Column("ended_at", Double),
    Column("label", Text),
    Column("array_id", Text),
    Column("closed", Boolean, nullable=False),  # ended, and no more samples are awaited
    Column("record", Text, nullable=False),
    Index("runs_by_label", "label"),
    Index("runs_by_array", "array_id"),
    Index("runs_by_end", "cluster", "closed", "ended_at"),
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
    Column("outcome", Text, nullable=False),
    Column("record", Text, nullable=False),
    Index("decisions_by_job", "job_id"),
    Index("decisions_by_label", "label"),
    Index("decisions_by_ticket", "ticket"),
    Index("decisions_by_time", "at"),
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
