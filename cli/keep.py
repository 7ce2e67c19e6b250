"""gputrim keep"""

import time
from datetime import datetime
from http import HTTPStatus
from typing import Annotated, Any

import typer

from gputrim.cli.options import ConfigOption, JsonOption, print_json
from gputrim.common.config.root import load_config
from gputrim.common.errors import GputrimError
from gputrim.common.service.client import RefusedError, ServiceClient
from gputrim.common.units import parse_duration_s


def command(
    job: Annotated[str, typer.Argument(help="A job, one task like 120_7, or a whole array.")],
    duration: Annotated[str, typer.Option("--for", help="How long, like 2h. 0s ends it.")],
    reason: Annotated[str, typer.Option(help="Why it will be idle.")],
    config_file: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Exempt a job from idle release for a while. Asking again replaces the exemption."""
    try:
        request = {"job": job, "for_s": parse_duration_s(duration), "reason": reason}
    except ValueError as error:
        raise GputrimError(f"--for: {error}") from error
    config = load_config(config_file)
    keep = _ask(ServiceClient(config), request, config.service.interval_s + 5)
    if as_json:
        print_json(keep)
    else:
        until = datetime.fromtimestamp(keep["until"]).astimezone()
        print(f"Job {job} will not be released as idle before {until:%Y-%m-%d %H:%M %Z}.")


def _ask(client: ServiceClient, request: object, patience_s: float) -> Any:
    """A job that has only just been submitted is unknown until the service's next look."""
    deadline = time.monotonic() + patience_s
    told = False
    while True:
        try:
            return client.post("/v1/keep", request)
        except RefusedError as error:
            if error.status != HTTPStatus.TOO_EARLY or time.monotonic() > deadline:
                raise
        if not told:
            typer.echo("No such job yet; waiting for the next look at the queue.", err=True)
            told = True
        time.sleep(0.5)
