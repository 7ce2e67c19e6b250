"""What `audit`, `backtest`, `replay` and `import` share. Polars loads only once there is work."""

import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gputrim.common.config.root import Config
from gputrim.common.errors import GputrimError
from gputrim.common.report.text import printable
from gputrim.common.units import parse_size_mib
from gputrim.slurm_integration.exports.columns import Need

if TYPE_CHECKING:
    import polars as pl

    from gputrim.common.replay.attempts import Attempts

HistoryArgument = Annotated[
    Path | None,
    typer.Argument(
        metavar="[FILE]",
        help="An export from sacct; - is standard input. Default: a pipe, else the live sacct.",
    ),
]
DaysOption = Annotated[
    int, typer.Option(min=1, max=36500, help="How far back to ask the live sacct.")
]
ShardsOption = Annotated[
    int | None, typer.Option(min=1, help="Shards on one card, to count jobs that held shards.")
]
GpuMemoryOption = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="One card's memory, such as 80G. Default: as Jobstats says."),
]
OutOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write a CSV row for each job.")
]

_MOST_WARNINGS = 10
_PROGRESS_EVERY = 500


def read_history(
    file: Path | None, days: int, config: Config, *needs: Need, shards_per_gpu: int | None = None
) -> "Attempts":
    from gputrim.slurm_integration.exports import source
    from gputrim.slurm_integration.exports.history import attempts_of

    if file is None and _has_piped_input():
        file = Path("-")
    if file is None:
        print(f"gputrim: asking sacct for the last {days} days", file=sys.stderr)
    with progress("Reading", None):
        attempts = attempts_of(
            source.read_file(file) if file else source.read_live(config.slurm, days),
            needs,
            shards_per_gpu,
        )
    warnings = attempts.warnings
    for warning in warnings[:_MOST_WARNINGS]:
        print(f"gputrim: {printable(warning)}", file=sys.stderr)
    if (more := len(warnings) - _MOST_WARNINGS) > 0:
        print(f"gputrim: and {more:,} more; `gputrim audit --json` lists them all", file=sys.stderr)
    return attempts


def _has_piped_input() -> bool:
    """Cron, ssh and the like give a command an input that is no terminal, but is empty."""
    if sys.stdin is None:
        return False
    mode = os.fstat(sys.stdin.fileno()).st_mode
    if not (stat.S_ISFIFO(mode) or stat.S_ISREG(mode)):
        return False
    return bool(sys.stdin.buffer.peek(1))  # type: ignore[union-attr]


def card_mib(size: str | None) -> int | None:
    try:
        return (parse_size_mib(size) or None) if size else None
    except ValueError as error:
        raise GputrimError(f"--gpu-memory: {error}") from error


@contextmanager
def progress(title: str, total: int | None) -> Iterator[Callable[[], None]]:
    """Gives the function to call for each unit of work. Only a terminal gets a bar."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task, done = bar.add_task(title, total=total), 0

        def advance() -> None:
            nonlocal done
            done += 1
            if done % _PROGRESS_EVERY == 0:
                bar.update(task, completed=done)

        yield advance


def check_out(out: Path | None, history: Path | None) -> None:
    """Before the work, so that neither it nor the history is lost."""
    if out is None:
        return
    if history and history.exists() and out.exists() and out.samefile(history):
        raise GputrimError(f"--out would overwrite the history {history}")
    if out.is_dir() or not os.access(out if out.exists() else out.parent, os.W_OK):
        raise GputrimError(
            f"cannot write {out}: it is a folder, or its folder is missing or closed"
        )


def write_csv(rows: "pl.DataFrame", out: Path | None) -> None:
    """Job ids start with a digit, so no cell can be taken for a formula."""
    if out is None:
        return
    try:
        with out.open("wb") as file:
            rows.write_csv(file)
    except OSError as error:
        raise GputrimError(f"cannot write {out}: {error.strerror or error}") from error
