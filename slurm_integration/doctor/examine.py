"""Gathers what the checks need from a live cluster, and runs them."""

from collections.abc import Iterable, Iterator

from gputrim.common.config.root import Config
from gputrim.common.errors import GputrimError
from gputrim.common.findings import Finding, Verdict
from gputrim.common.service.checkup import Checkup
from gputrim.slurm_integration.accounting import account_tree
from gputrim.slurm_integration.commands import SlurmCommands
from gputrim.slurm_integration.doctor.cluster import (
    check_cluster,
    check_device_files,
    check_isolation,
)
from gputrim.slurm_integration.doctor.fair_share import check_fair_share
from gputrim.slurm_integration.doctor.hooks import check_hooks, check_path
from gputrim.slurm_integration.doctor.sharing import Cards, check_sharing
from gputrim.slurm_integration.install import Site
from gputrim.slurm_integration.limits import read_limits
from gputrim.slurm_integration.rules import Rules, read_rules


def examine(site: Site, config: Config, seen: Checkup | GputrimError) -> Iterator[Finding]:
    try:
        rules = read_rules(site.commands)
        yield from check_cluster(rules)
        yield from check_device_files(site.slurm_conf.with_name("gres.conf"))
        yield from check_isolation(rules, site.slurm_conf.with_name("cgroup.conf"))
        yield from check_hooks(site, config, rules)
        yield check_path(site, config, rules)
        yield from examine_sharing(site.commands, rules, seen)
        yield from _examine_fair_share(site.commands, rules, config, seen)
    except GputrimError as error:
        yield Finding("slurm", Verdict.FAIL, str(error))


def examine_sharing(
    commands: SlurmCommands, rules: Rules, seen: Checkup | GputrimError
) -> Iterator[Finding]:
    def fold(hosts: Iterable[str]) -> str:
        return commands.run("scontrol", "show", "hostlistsorted", ",".join(hosts)).strip()

    nodes = seen.nodes if isinstance(seen, Checkup) else {}
    cards = Cards({name: node.card_sizes_mib for name, node in nodes.items()}, fold)
    return check_sharing(rules, read_limits(commands, rules), cards)


def _examine_fair_share(
    commands: SlurmCommands, rules: Rules, config: Config, seen: Checkup | GputrimError
) -> Iterator[Finding]:
    nodes = seen.nodes.values() if isinstance(seen, Checkup) else ()
    largest_mib = max((mib for node in nodes for mib in node.card_sizes_mib), default=None)
    limits, accounts = read_limits(commands, rules), account_tree(commands)
    return check_fair_share(config.fair_share, rules, limits, accounts, largest_mib)
