"""`gputrim slurm uninstall`"""

from gputrim.cli.options import ConfigOption
from gputrim.cli.slurm_install import DryRunOption, SlurmConfOption, apply, print_conf_lines
from gputrim.common.config.root import config_path, load_config
from gputrim.slurm_integration.install import find_site, plan_uninstall


def command(
    config_file: ConfigOption = None,
    dry_run: DryRunOption = False,
    slurm_conf: SlurmConfOption = None,
) -> None:
    """Remove the hooks and restore the site's own. The store is kept.

    Stop the service and the agents first. Files that slurm.conf still names stay until it no
    longer does.
    """
    site = find_site(load_config(config_file), config_path(config_file), slurm_conf)
    plan = plan_uninstall(site)
    apply(plan, dry_run=dry_run)
    if plan.remove_lines:
        print(
            "\nThe other files stay while slurm.conf names them, and trimmed jobs need the epilog."
        )
        print("Wait until this prints 0:\n  squeue -ah -O admin_comment: | grep -c gputrim:trimmed")
        print_conf_lines(site, plan)
        print("Then run `gputrim slurm uninstall` again.")
