"""`gputrim doctor`"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict

import typer

from gputrim.cli.options import ConfigOption, JsonOption, print_json
from gputrim.common.config.root import config_path, load_config
from gputrim.common.errors import GputrimError
from gputrim.common.findings import Finding, Verdict
from gputrim.common.report.text import printable
from gputrim.common.service.checkup import ask_service, check_service
from gputrim.ray_integration.doctor import check_ray
from gputrim.slurm_integration.doctor.examine import examine
from gputrim.slurm_integration.install import find_site

_COLOURS = {Verdict.OK: "green", Verdict.WARN: "yellow", Verdict.FAIL: "red"}


def command(config_file: ConfigOption = None, as_json: JsonOption = False) -> None:
    """Check the site's configuration and say what to fix. Changes nothing.

    Exits with status 1 if a check fails. On Slurm, run it on the controller's host.
    """
    config = load_config(config_file)
    seen = ask_service(config)
    findings = list(check_service(config, seen))
    if config.scheduler == "ray":
        findings.append(check_ray())
    else:
        try:
            findings += examine(find_site(config, config_path(config_file)), config, seen)
        except GputrimError as error:
            findings.append(Finding("slurm", Verdict.FAIL, str(error)))
    count = Counter(finding.verdict for finding in findings)
    if as_json:
        print_json({"ok": not count[Verdict.FAIL], "findings": [asdict(f) for f in findings]})
    else:
        print_findings(findings)
        print(f"\n{count[Verdict.FAIL]} to fix, {count[Verdict.WARN]} to consider.")
    raise typer.Exit(1 if count[Verdict.FAIL] else 0)


def print_findings(findings: Iterable[Finding]) -> None:
    for finding in findings:
        verdict = typer.style(f"{finding.verdict:<5}", fg=_COLOURS[finding.verdict])
        typer.echo(f"{verdict}{finding.check:<11}{printable(finding.message)}")
        for line in finding.fix:
            typer.echo(f"{'':<18}{printable(line)}")
