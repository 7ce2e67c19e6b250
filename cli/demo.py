"""gputrim demo"""

import importlib
import time
from typing import Annotated

import typer
from rich.console import Console

from gputrim.cli.options import JsonOption, print_json
from gputrim.sandbox.demo import Mix, show


def command(
    slurm: Annotated[bool, typer.Option("--slurm", help="Use real Slurm. Needs root.")] = False,
    mix: Annotated[Mix, typer.Option(help="With `heavy`, no job can share a card.")] = Mix.MIXED,
    as_json: JsonOption = False,
) -> None:
    """Run one set of jobs on the stock scheduler and then with gputrim, on simulated GPUs."""
    started_s = time.monotonic()

    def say(line: str) -> None:
        typer.echo(f"{time.monotonic() - started_s:4.0f}s  {line}", err=True)

    scheduler = importlib.import_module(f"gputrim.sandbox.demo_{'slurm' if slurm else 'ray'}")
    result = scheduler.run(mix, say)
    if as_json:
        print_json(result.as_json())
    else:
        typer.echo()
        show(result, Console())
    typer.echo("\n".join(result.notes), err=as_json)
