"""gputrim report"""

from typing import TYPE_CHECKING

from gputrim.cli.asking import ask
from gputrim.cli.options import ConfigOption, JsonOption
from gputrim.cli.reporting import HtmlOption, JobArgument, fetch, print_record, write_page
from gputrim.common.config.root import load_config
from gputrim.common.report.job import JobReport

if TYPE_CHECKING:
    from gputrim.common.store.store import Store


def command(
    job: JobArgument,
    as_json: JsonOption = False,
    html: HtmlOption = None,
    config_file: ConfigOption = None,
) -> None:
    """Show what a job asked for, used and cost, what held it back, and what to change."""
    config = load_config(config_file)

    def from_store(store: "Store") -> JobReport:
        from gputrim.common.store.reports import read_job

        return read_job(store, config, job)

    report = ask(
        config,
        lambda client: fetch(client, JobReport, "/v1/report", job=job),
        from_store,
    )
    if html:
        from gputrim.common.report.pages import job_page

        write_page(html, job_page(report))
    if as_json:
        print_record(report)
    elif not html:
        from gputrim.common.report.terminal import job_parts, show

        show(job_parts(report))
