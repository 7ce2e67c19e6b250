"""gputrim estimate"""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from gputrim.cli.options import ConfigOption, JsonOption, print_json
from gputrim.common.config.root import load_config
from gputrim.common.errors import GputrimError
from gputrim.common.estimate import presentation, sizing
from gputrim.common.estimate.dry_run import Limits, trace_command
from gputrim.common.estimate.probe.protocol import MIN_STEPS
from gputrim.common.estimate.recipe import Optimizer, Precision, Recipe, Use, trace_model
from gputrim.common.report.terminal import show
from gputrim.common.units import parse_duration_s, parse_size_mib

Number = TypeVar("Number", int, float)

# Everything from the program's name on is the program's own.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def command(
    program: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND]", help="Such as: python train.py")
    ] = None,
    gpu: Annotated[
        list[str] | None,
        typer.Option(metavar="TYPE", help="A GPU type; repeat for several. Default: the site's."),
    ] = None,
    assume_steady: Annotated[
        bool,
        typer.Option(
            "--assume-steady",
            help="You know that no evaluation or longer batch comes after the steps followed.",
        ),
    ] = False,
    min_steps: Annotated[
        int, typer.Option(min=MIN_STEPS, help="Follow at least this many steps.")
    ] = MIN_STEPS,
    model: Annotated[
        Path | None,
        typer.Option(help="A Hugging Face config.json or model folder, in place of a command."),
    ] = None,
    mode: Annotated[Use | None, typer.Option(help="With --model. Default: train.")] = None,
    batch: Annotated[int | None, typer.Option(min=1, help="With --model. Default: 1.")] = None,
    seq_len: Annotated[
        int | None, typer.Option(min=1, help="With a text --model: tokens in each sample.")
    ] = None,
    precision: Annotated[
        Precision | None, typer.Option(help="With --model. Default: fp32.")
    ] = None,
    optimizer: Annotated[
        Optimizer | None, typer.Option(help="With --model. Default: adamw.")
    ] = None,
    checkpointing: Annotated[
        bool, typer.Option("--checkpointing", help="With --model: gradient checkpointing.")
    ] = False,
    lora_rank: Annotated[
        int | None, typer.Option(min=1, help="With --mode lora. Default: 16.")
    ] = None,
    time_limit: Annotated[str, typer.Option(help="For the dry run.")] = "2m",
    memory_limit: Annotated[str, typer.Option(help="Of this machine's memory.")] = "4G",
    scratch_limit: Annotated[str, typer.Option(help="For the files that it writes.")] = "1G",
    config_file: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Predict a PyTorch program's GPU memory and step time, with no GPU.

    The program runs on tensors without data. It can change none of your files and reach no network.
    """
    limits = Limits(
        _positive("--time-limit", parse_duration_s, time_limit),
        _positive("--memory-limit", parse_size_mib, memory_limit),
        _positive("--scratch-limit", parse_size_mib, scratch_limit),
    )
    choices: dict[str, Any] = {
        "use": mode,
        "batch": batch,
        "seq_len": seq_len,
        "precision": precision,
        "optimizer": optimizer,
        "checkpointing": checkpointing,
        "lora_rank": lora_rank,
    }
    chosen = {name: value for name, value in choices.items() if value}
    config = load_config(config_file)
    offers = sizing.offers(config.prices, gpu or ())
    if model and not program:
        trace = trace_model(model, Recipe(**chosen), limits)
    elif model or not program:
        raise GputrimError("give either a command, as in `-- python train.py`, or --model")
    elif chosen:
        raise GputrimError(
            "--mode, --batch, --seq-len and the like describe a --model; "
            "a program's own options go after its name"
        )
    else:
        trace = trace_command(program, limits, min_steps, assume_steady)

    estimate = sizing.size(trace, offers)
    if as_json:
        print_json(presentation.as_json(estimate, config))
    else:
        show(presentation.terminal_parts(estimate, config))


def _positive(option: str, parse: Callable[[str], Number], text: str) -> Number:
    try:
        value = parse(text)
    except ValueError as error:
        raise GputrimError(f"{option}: {error}") from error
    if not value:
        raise GputrimError(f"{option} must be more than nothing")
    return value
