"""gputrim ray submit"""

import json
import shlex
import sys
import uuid
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from gputrim.cli.options import ConfigOption, JsonOption, print_json
from gputrim.common.config.root import load_config
from gputrim.common.errors import GputrimError
from gputrim.common.report.text import printable
from gputrim.ray_integration.admission.messages import JobOrder, JobStatus, Tenant
from gputrim.ray_integration.admission.queue_client import QueueClient
from gputrim.ray_integration.owner import metadata_from_environment, owner_of

CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def command(
    entrypoint: Annotated[list[str] | None, typer.Argument(help="The command, after --.")] = None,
    gpus: Annotated[float, typer.Option(min=0, help="GPUs for the command itself.")] = 0,
    task_gpus: Annotated[float, typer.Option(min=0, help="GPUs for its tasks and actors.")] = 0,
    cpus: Annotated[float | None, typer.Option(min=0, help="CPUs for the command itself.")] = None,
    account: Annotated[str | None, typer.Option(help="Default: $GPUTRIM_ACCOUNT.")] = None,
    priority_class: Annotated[str, typer.Option("--class", help="A priority class.")] = "",
    working_dir: Annotated[
        Path | None, typer.Option(exists=True, help="A folder to upload and run in.")
    ] = None,
    runtime_env_json: Annotated[str, typer.Option(help="Ray's runtime environment.")] = "{}",
    address: Annotated[str | None, typer.Option(help="The dashboard's URL.")] = None,
    wait: Annotated[bool, typer.Option(help="Stay, show its output and exit as it does.")] = True,
    cancel: Annotated[str | None, typer.Option(help="Take this job out of the queue.")] = None,
    config_file: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Queue a job under fair share: gputrim ray submit --gpus 1 -- python train.py

    A job that states GPUs waits for them as a whole. In one that states none, each GPU task and
    actor waits for its own turn.
    """
    queue = QueueClient(load_config(config_file), address, say=_say)
    if cancel:
        return _show(queue.cancel(cancel), as_json)
    if not entrypoint:
        raise GputrimError("name the command to run, after --")
    if gpus > 1 and not gpus.is_integer():
        raise GputrimError(f"--gpus {gpus:g}: above 1, Ray gives out only whole GPUs")
    metadata = metadata_from_environment()
    owner = owner_of(metadata)
    order = JobOrder(
        id=f"gputrim_{uuid.uuid4().hex[:16]}",
        tenant=Tenant(
            user=owner.user, account=account or owner.account, priority_class=priority_class
        ),
        entrypoint=shlex.join(entrypoint),
        runtime_env=queue.upload(_runtime_env(runtime_env_json, working_dir)),
        metadata=metadata,
        gpus=gpus,
        task_gpus=task_gpus,
        cpus=cpus,
    )
    status = queue.submit(order, until_started=wait)
    if not wait:
        return _show(status, as_json)
    outcome = queue.follow(order.id, sys.stderr if as_json else sys.stdout)
    if as_json:
        print_json(outcome)
    if outcome["status"] != "SUCCEEDED":
        _say(f"job {order.id} {outcome['status'].lower()}: {outcome['message']}")
        raise typer.Exit(outcome["exit_code"] or 1)
    return None


def _runtime_env(text: str, working_dir: Path | None) -> dict[str, Any]:
    try:
        runtime_env = json.loads(text)
    except ValueError as error:
        raise GputrimError(f"--runtime-env-json is not JSON: {error}") from error
    if not isinstance(runtime_env, dict):
        raise GputrimError('--runtime-env-json must be an object, like {"pip": ["torch"]}')
    return runtime_env | ({"working_dir": str(working_dir)} if working_dir else {})


def _show(status: JobStatus, as_json: bool) -> None:
    if as_json:
        print_json(asdict(status))
    else:
        print(printable(f"Job {status.id} is {status.stage}. {status.reason}").rstrip())


def _say(line: str) -> None:
    print(f"gputrim: {printable(line)}", file=sys.stderr, flush=True)
