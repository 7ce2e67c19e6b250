"""gputrim top"""

from typing import Annotated

import typer

from gputrim.cli.options import ConfigOption, JsonOption
from gputrim.cli.reporting import fetch, print_record
from gputrim.common.config.root import load_config
from gputrim.common.report.terminal import show, top_parts
from gputrim.common.report.top import TopReport
from gputrim.common.service.client import ServiceClient

_TABLE_ROWS = 20


def command(
    rows: Annotated[
        int | None, typer.Option(min=1, help="The most jobs to list. Default: 20; all in JSON.")
    ] = None,
    as_json: JsonOption = False,
    config_file: ConfigOption = None,
) -> None:
    """Show the cluster now: unallocated GPUs, then running jobs with the most waste first."""
    most_rows = rows or (None if as_json else _TABLE_ROWS)
    client = ServiceClient(load_config(config_file))
    report = fetch(client, TopReport, "/v1/top", most_rows=most_rows)
    if as_json:
        print_record(report)
    else:
        show(top_parts(report))
