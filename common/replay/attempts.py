"""A site's history: a table with a row for each attempt that ran, in order of submission."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import polars as pl

from gputrim.common.errors import GputrimError
from gputrim.common.identity import identify
from gputrim.common.predict.names import name_pattern
from gputrim.common.records.jobs import Job, Kind, Resources, State, Workload
from gputrim.common.records.runs import GpuUsage, Origin, Run, Usage
from gputrim.common.report.text import printable

CARD = pl.Struct(
    {
        "node": pl.String,
        "gpu_index": pl.Int64,
        "mean_busy": pl.Float64,
        "peak_memory_mib": pl.Int64,
        "memory_total_mib": pl.Int64,
    }
)
# Named as in Job, Resources and Usage. `cards` come from Jobstats; without them, `peak_busy` and
# `peak_gpu_memory_mib` are accounting's peaks for one card. `gpus` includes shards only where
# the number of shards on a card is known.
COLUMNS = (
    *("cluster", "id", "label", "array_id", "user", "account", "partition", "qos", "name"),
    *("command", "work_dir", "interactive", "state"),
    *("submitted_at", "eligible_at", "started_at", "ended_at", "runtime_s", "time_limit_s"),
    *("gpus", "shards", "gpu_type", "cpus", "host_memory_mib", "nodes"),
    *("origin", "cards", "peak_busy", "peak_gpu_memory_mib"),
    *("mean_cpu_cores", "peak_host_memory_mib"),
)
HAS_GPUS = (pl.col("gpus") > 0) | (pl.col("shards") > 0)
NAME_PATTERN = pl.col("name").str.replace_all(r"\d+", "#")  # as `name_pattern` does it

_STATES = {state.value: state for state in State}
_MOST_CARDS = 100_000


@dataclass(frozen=True, slots=True)
class Attempts:
    table: pl.DataFrame
    problems: list[str] = field(default_factory=list)  # rows that were left out, each named
    never_ran: int = 0
    repeats: int = 0
    damaged_summaries: int = 0

    @property
    def warnings(self) -> list[str]:
        counted = {
            "rows repeat an attempt, and were counted once": self.repeats,
            "Jobstats summaries are damaged or cut short": self.damaged_summaries,
        }
        notes = [f"left out {problem}" for problem in self.problems]
        if len(self.table) and (self.table["user"] == "").all():
            notes.append("there is no User column, so all jobs count as one user's")
        return notes + [f"{count:,} {text}" for text, count in counted.items() if count]


def ended_gpu_jobs(table: pl.DataFrame, cluster: str) -> pl.DataFrame:
    """What belongs in one cluster's store."""
    names = table["cluster"].unique().sort().to_list()
    if len(names) > 1:
        if cluster not in names:
            raise GputrimError(
                f"the history holds the clusters {printable(', '.join(names))}; "
                "set `cluster` in the configuration to the one to import"
            )
        table = table.filter(cluster=cluster)
    return table.filter(HAS_GPUS, pl.col("ended_at").is_not_null())


def runs_of(table: pl.DataFrame, hash_key: bytes = b"") -> Iterator[Run]:
    """Commands and directories leave here only as hashes."""

    @lru_cache(maxsize=1 << 16)
    def workload(user: str, name: str, command: str | None, place: str, gpus: float) -> Workload:
        pattern = name_pattern(name)
        context = (place, str(gpus), pattern if command else name)
        return identify(hash_key, user, argv=[command or pattern], context=context)

    resources = lru_cache(maxsize=1 << 12)(Resources)
    for row in table.iter_rows(named=True):
        gpus = row["gpus"]
        job = Job(
            id=row["id"],
            label=row["label"] if row["label"] != row["id"] else "",
            array_id=row["array_id"],
            user=row["user"],
            account=row["account"],
            partition=row["partition"],
            qos=row["qos"],
            name=row["name"],
            kind=Kind.INTERACTIVE if row["interactive"] else Kind.BATCH,
            workload=workload(row["user"], row["name"], row["command"], row["work_dir"], gpus),
            state=_STATES[row["state"]],
            requested=resources(
                gpus,
                row["gpu_type"],
                row["shards"] * 1024 if row["shards"] and not gpus else None,
                row["cpus"],
                row["host_memory_mib"],
                row["nodes"],
                row["time_limit_s"],
            ),
            submitted_at=row["submitted_at"],
            started_at=row["started_at"],
            ended_at=row["ended_at"],
        )
        if row["origin"] is None:
            yield Run(job)
            continue
        if row["cards"]:
            cards = tuple(_card(card, row["runtime_s"]) for card in row["cards"])
        else:
            peaks = GpuUsage(peak_busy=row["peak_busy"], peak_memory_mib=row["peak_gpu_memory_mib"])
            cards = (peaks,) * min(math.ceil(gpus), _MOST_CARDS)
        usage = Usage(
            origin=Origin(row["origin"]),
            gpus=cards,
            shared=bool(row["shards"]),
            mean_cpu_cores=row["mean_cpu_cores"],
            peak_host_memory_mib=row["peak_host_memory_mib"],
        )
        yield Run(job, usage)


def _card(figures: dict[str, Any], runtime_s: float) -> GpuUsage:
    busy = figures["mean_busy"]
    measured_s = 0 if busy is None else runtime_s
    return GpuUsage(**figures, measured_s=measured_s, idle_s=measured_s if busy == 0 else 0)


def as_if_measured(run: Run) -> Run:
    """A rehearsal supposes that an agent had been there, and had seen what accounting saw.

    Where only a peak of the busy share is known, the mean is taken to be that high.
    """
    if run.usage is None:
        return run
    gpus = run.usage.gpus
    if gpus and gpus[0].peak_busy is not None:
        gpus = (replace(gpus[0], mean_busy=gpus[0].peak_busy),) * len(gpus)
    return Run(run.job, replace(run.usage, origin=Origin.SIMULATED, gpus=gpus))
