"""gputrim usage"""

import sys
import time
from dataclasses import asdict
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from gputrim.cli.asking import ask
from gputrim.cli.options import ConfigOption, JsonOption
from gputrim.cli.reporting import HtmlOption, fetch, plain_name, print_record, write_page
from gputrim.common.config.root import load_config
from gputrim.common.errors import GputrimError
from gputrim.common.report.usage import GroupBy, UsageQuery, UsageReport
from gputrim.common.units import parse_duration_s

if TYPE_CHECKING:
    from gputrim.common.store.store import Store

_TABLE_ROWS = 25
_PAGE_ROWS = 200


def command(
    by: Annotated[GroupBy, typer.Option(help="What each row is.")] = GroupBy.USER,
    since: Annotated[str, typer.Option(help="How long ago, or a date: 30d, 2027-01-01.")] = "30d",
    until: Annotated[str | None, typer.Option(help="The same for the end. Default: now.")] = None,
    user: Annotated[str | None, typer.Option(help="Only this user's jobs.")] = None,
    account: Annotated[str | None, typer.Option(help="Only this account's jobs.")] = None,
    rows: Annotated[
        int | None,
        typer.Option(min=1, help="Sum up the rest. Default: 25; 200 on a page; all in CSV, JSON."),
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: JsonOption = False,
    html: HtmlOption = None,
    config_file: ConfigOption = None,
) -> None:
    """Total GPU-hours, cost and waste over a period, most waste first."""
    if as_csv and as_json:
        raise GputrimError("choose one of --csv and --json")
    config, now = load_config(config_file), time.time()
    default_rows = None if as_csv or as_json else _PAGE_ROWS if html else _TABLE_ROWS
    query = UsageQuery(
        by=by,
        since=_moment("--since", since, now),
        until=min(_moment("--until", until, now), now) if until else now,
        user=plain_name(user),
        account=plain_name(account),
        most_rows=rows or default_rows,
    )
    if query.since >= query.until:
        raise GputrimError("--since must lie before --until, and in the past")

    def from_store(store: "Store") -> UsageReport:
        from gputrim.common.store.reports import read_usage

        return read_usage(store, config, query)

    report = ask(
        config,
        lambda client: fetch(client, UsageReport, "/v1/usage", **asdict(query)),
        from_store,
    )
    if html:
        from gputrim.common.report.pages import usage_page

        write_page(html, usage_page(report))
    if as_json:
        print_record(report)
    elif as_csv:
        from gputrim.common.report.spreadsheet import write_csv

        write_csv(report, sys.stdout)
    elif not html:
        from gputrim.common.report.terminal import show, usage_parts

        show(usage_parts(report))


def _moment(option: str, text: str, now: float) -> float:
    """A date with no zone is local, as it is for sacct."""
    try:
        if text.strip()[-1:].lower() in "smhdw":
            return max(now - parse_duration_s(text), 0)
        return max(datetime.fromisoformat(text.strip()).timestamp(), 0)
    except (ValueError, OverflowError) as error:
        raise GputrimError(
            f"{option}: {text!r} is not a time; write it like 30d, 12h or 2027-01-31T18:00"
        ) from error
