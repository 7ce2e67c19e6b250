"""`gputrim slurm install`"""

from pathlib import Path
from typing import Annotated

import typer

from gputrim.cli.doctor import print_findings
from gputrim.cli.options import ConfigOption
from gputrim.common.config.root import Config, config_path, load_config
from gputrim.common.errors import GputrimError
from gputrim.common.findings import Verdict
from gputrim.common.service.checkup import ask_service
from gputrim.slurm_integration.doctor.examine import examine_sharing
from gputrim.slurm_integration.file_changes import carry_out
from gputrim.slurm_integration.install import Plan, Site, find_site, plan_install
from gputrim.slurm_integration.rules import read_rules

DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Say what would be done.")]
SlurmConfOption = Annotated[
    Path | None,
    typer.Option(help="slurm.conf. Default: `conf` in [slurm], $SLURM_CONF, or the controller's."),
]


def command(
    config_file: ConfigOption = None,
    dry_run: DryRunOption = False,
    slurm_conf: SlurmConfOption = None,
    units_dir: Annotated[Path, typer.Option(help="Where the systemd units go.")] = Path(
        "/etc/systemd/system"
    ),
    units: Annotated[bool, typer.Option(help="Write the systemd units.")] = True,
) -> None:
    """Add the hooks beside the site's own, and print the lines that slurm.conf needs.

    slurm.conf and gres.conf are not edited. Run it again after an upgrade.
    """
    config = load_config(config_file)
    site = find_site(config, config_path(config_file), slurm_conf, units_dir if units else None)
    plan = plan_install(site, config)
    apply(plan, dry_run=dry_run)
    if plan.add_lines or plan.remove_lines:
        print(f"\nEvery node needs {site.hooks_dir} first: a missing prolog drains its node.")
        print_conf_lines(site, plan)
    _print_sharing(site, config)
    if units:
        print("\nThen start it:\n  systemctl daemon-reload")
        print("  systemctl enable --now gputrim        # on the controller's host")
        print("  systemctl enable --now gputrim-agent  # on each GPU node")
    print("\n`gputrim doctor` checks the result.")


def apply(plan: Plan, *, dry_run: bool) -> None:
    if not dry_run:
        carry_out(plan.changes)
    for change in plan.changes:
        print(f"would {change}" if dry_run else change)


def print_conf_lines(site: Site, plan: Plan) -> None:
    print(f"Edit {site.slurm_conf} on every node, and run `scontrol reconfigure`:")
    print("\n".join(f"  {line}" for line in plan.conf_lines()))


def _print_sharing(site: Site, config: Config) -> None:
    try:
        findings = examine_sharing(site.commands, read_rules(site.commands), ask_service(config))
        needed = [finding for finding in findings if finding.verdict is not Verdict.OK]
    except GputrimError:
        print("\nSlurm did not answer. To share GPUs, declare one shard per GiB, for example:")
        print("  GresTypes=gpu,shard                          # slurm.conf")
        print("  NodeName=n1 Gres=gpu:a100:4,shard:a100:320   # slurm.conf")
        print("  NodeName=n1 Name=shard Count=320             # gres.conf")
        return
    if needed:
        print("\nBefore GPUs can be shared (measuring and advice need none of this):")
        print_findings(needed)
