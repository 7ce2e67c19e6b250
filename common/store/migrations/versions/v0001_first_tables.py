"""The first tables."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, LargeBinary, Text

revision = "0001"
down_revision = None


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


def upgrade() -> None:
    op.create_table(
        "runs",
        *_run_key(),
        Column("ended_at", Double),
        Column("label", Text),
        Column("array_id", Text),
        Column("closed", Boolean, nullable=False),
        *_owners(primary_key=False),
        Column("name", Text, nullable=False),
        *_figures("wait_s", "simulated"),
        Column("record", Text, nullable=False),
    )
    op.create_index("runs_by_label", "runs", ["label"])
    op.create_index("runs_by_array", "runs", ["array_id"])
    op.create_index("runs_by_end", "runs", ["cluster", "closed", "ended_at", "started_at"])
    op.create_table(
        "totals",
        Column("cluster", Text, primary_key=True),
        Column("by_workload", Boolean, primary_key=True),
        Column("days", BigInteger, primary_key=True),
        Column("first_day", BigInteger, primary_key=True),
        *_owners(primary_key=True),
        Column("name", Text, nullable=False),
        *_figures("pieces", "runs", "wait_s", "long_waits", "simulated"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "vacancies",
        Column("cluster", Text, primary_key=True),
        Column("started_at", Double, primary_key=True),
        Column("gpu_type", Text, primary_key=True),
        Column("partitions", Text, primary_key=True),
        Column("ended_at", Double, nullable=False),
        Column("gpu_s", Double, nullable=False),
    )
    op.create_table(
        "timelines",
        *_run_key(),
        Column("ended_at", Double, nullable=False),
        Column("record", LargeBinary, nullable=False),
    )
    op.create_index("timelines_by_end", "timelines", ["ended_at"])
    op.create_table("meters", *_run_key(), Column("record", Text, nullable=False))
    op.create_table(
        "decisions",
        Column("cluster", Text, primary_key=True),
        Column("fingerprint", Text, primary_key=True),
        Column("at", Double, nullable=False),
        Column("job_id", Text),
        Column("label", Text),
        Column("ticket", Text),
        Column("action", Text, nullable=False),
        Column("outcome", Text, nullable=False),
        Column("record", Text, nullable=False),
    )
    op.create_index("decisions_by_job", "decisions", ["job_id"])
    op.create_index("decisions_by_label", "decisions", ["label"])
    op.create_index("decisions_by_ticket", "decisions", ["ticket"])
    op.create_index("decisions_by_time", "decisions", ["at"])
    op.create_index("decisions_by_action", "decisions", ["action", "at"])
    op.create_table(
        "forecasts",
        Column("cluster", Text, primary_key=True),
        Column("workload", Text, primary_key=True),
        Column("revision", BigInteger, nullable=False),
        Column("at", Double, nullable=False),
        Column("record", Text, nullable=False),
    )
    op.create_index("forecasts_by_revision", "forecasts", ["cluster", "revision"])
    op.create_table(
        "state",
        Column("cluster", Text, primary_key=True),
        Column("name", Text, primary_key=True),
        Column("record", Text, nullable=False),
    )
