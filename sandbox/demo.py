"""The demo's jobs and its result, which are the same on Ray and on Slurm."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any

from rich.console import Console
from rich.table import Table

CARDS_MIB = (81920, 81920)
# Control runs are drawn by chance, and in so few jobs one would swing the result.
SETTINGS = {"rightsize": {"control_every": 0}}
JOBS_FILE = "demo-jobs.json"  # in the home folder of whoever runs them

Say = Callable[[str], None]


class Mix(StrEnum):
    MIXED = "mixed"
    HEAVY = "heavy"  # no job can share a card


@dataclass(frozen=True, slots=True)
class DemoJob:
    """Asks for a whole card. `name` is all that a submission shows of what it needs."""

    name: str
    memory_mib: int
    busy: float
    seconds: float


@dataclass(frozen=True, slots=True)
class Plan:
    lessons: tuple[DemoJob, ...]  # run once under gputrim, before either side is timed
    timed: tuple[DemoJob, ...]


def plan(mix: Mix) -> Plan:
    heavy = DemoJob("heavy", 60 * 1024, 0.95, 6)
    if mix is Mix.HEAVY:
        return Plan(lessons=(heavy,) * 3, timed=(heavy,) * 10)
    light = DemoJob("light", 6 * 1024, 0.1, 6)
    bursty = DemoJob("bursty", 12 * 1024, 0.2, 6)
    # The same submission as `light`, whose input has grown: it now needs nearly a whole card.
    outgrown = DemoJob("light", 78 * 1024, 0.1, 6)
    return Plan(
        lessons=(light, bursty) * 3,
        timed=(heavy, *[light] * 3, outgrown, *[light] * 7, *[bursty] * 2),
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class Side:
    jobs_submitted: int
    jobs_completed: int
    makespan_s: float
    gpu_seconds: float  # card-seconds held: a quarter of a card for 4 s is 1
    jobs_trimmed: int = 0
    jobs_rerun: int = 0


@dataclass(frozen=True, slots=True)
class Result:
    scheduler: str  # "Ray" or "Slurm"
    lessons: int
    stock: Side
    gputrim: Side

    @property
    def notes(self) -> list[str]:
        return [
            "The GPUs are simulated; the scheduler, the jobs and the times are real.",
            f"{self.lessons} earlier jobs taught gputrim the history, outside the timed part.",
            "The gain depends on the share of light jobs: --mix heavy has none.",
        ]

    def as_json(self) -> dict[str, Any]:
        return {"stock": asdict(self.stock), "gputrim": asdict(self.gputrim)}


def show(result: Result, console: Console) -> None:
    table = Table("", f"stock {result.scheduler}", "with gputrim", box=None)
    for column in table.columns[1:]:
        column.justify = "right"
    for label, cell in (
        ("Jobs completed", "{0.jobs_completed} of {0.jobs_submitted}"),
        ("Jobs trimmed", "{0.jobs_trimmed}"),
        ("Rerun as requested", "{0.jobs_rerun}"),
        ("Makespan", "{0.makespan_s:.1f} s"),
        ("Card-seconds held", "{0.gpu_seconds:.1f}"),
    ):
        table.add_row(label, cell.format(result.stock), cell.format(result.gputrim))
    console.print(table)
    ratio = result.gputrim.makespan_s / result.stock.makespan_s
    console.print(f"\nWith gputrim the same jobs took {ratio:.0%} of the time.", highlight=False)
