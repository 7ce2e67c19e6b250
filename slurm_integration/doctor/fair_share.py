"""Whether Slurm holds the accounts, quotas and classes that [fair_share] asks for."""

import math
import shlex
from collections.abc import Iterator, Mapping

from gputrim.common.config.fair_share import AccountSettings, FairShareSettings, Period
from gputrim.common.findings import Finding, Verdict
from gputrim.common.records.jobs import Account
from gputrim.slurm_integration.limits import Holder, Limits
from gputrim.slurm_integration.rules import Rules

_CHECK = "fair share"
_RESET = {Period.DAY: "DAILY", Period.WEEK: "WEEKLY", Period.MONTH: "MONTHLY"}


def check_fair_share(
    settings: FairShareSettings,
    rules: Rules,
    limits: Limits,
    accounts: Mapping[str, Account],
    largest_card_mib: int | None,
) -> Iterator[Finding]:
    if not settings.accounts and not settings.classes:
        return
    if not limits.associations:
        fix = ["# slurm.conf", "AccountingStorageEnforce=associations,limits,qos"]
        yield Finding(_CHECK, Verdict.FAIL, "Slurm enforces no limits", fix)
        return
    wanted = settings.accounts.values()
    if largest_card_mib is None and any(a.max_gpu_memory_mib is not None for a in wanted):
        message = "a GPU memory quota needs the cards' size: start the agents, and ask again"
        yield Finding(_CHECK, Verdict.WARN, message)
    weights = (
        p.weight("gpu", h.gpu_type) for p in rules.partitions.values() for h in rules.hardware
    )
    gpu_weight = min(filter(None, weights), default=0)
    fix = []
    for name, account in settings.accounts.items():
        holder = limits.associations.get((name.lower(), "", ""))
        changes = list(_limits(account, holder or Holder(), gpu_weight, largest_card_mib))
        known = accounts.get(name.lower())
        if "weight" in account.model_fields_set and (
            not known or known.weight != round(account.weight)
        ):
            changes.append(f"Fairshare={round(account.weight)}")
        if holder is None:
            parent = [f"Parent={account.parent}"] if account.parent else []
            fix.append(shlex.join(["sacctmgr", "add", "account", name, *parent, *changes]))
        elif changes:
            fix.append(
                shlex.join(
                    ["sacctmgr", "modify", "account", "where", f"name={name}", "set", *changes]
                )
            )
    fix += _classes(settings, limits)
    reset = _RESET[settings.period]
    is_periodic = rules.settings.get("PriorityUsageResetPeriod") == reset
    if not is_periodic and any(account.max_gpu_hours is not None for account in wanted):
        fix += [
            "# slurm.conf: hours for each period, not decayed. Fair Tree then counts the same way",
            f"PriorityUsageResetPeriod={reset}",
            "PriorityDecayHalfLife=0",
        ]
    if fix:
        yield Finding(_CHECK, Verdict.FAIL, "Slurm lacks some of what [fair_share] asks for", fix)
    else:
        yield Finding(_CHECK, Verdict.OK, "Slurm enforces what [fair_share] asks for")


def _limits(
    account: AccountSettings, holder: Holder, gpu_weight: float, largest_card_mib: int | None
) -> Iterator[str]:
    cards = [] if account.max_gpus is None else [account.max_gpus]
    if account.max_gpu_memory_mib is not None and largest_card_mib:
        # Slurm cannot add up GPU memory, so every card counts as the largest.
        cards.append(account.max_gpu_memory_mib / largest_card_mib)
    minutes = None if account.max_gpu_hours is None else account.max_gpu_hours * 60
    for setting, amount in (("GrpTRES", min(cards, default=None)), ("GrpTRESMins", minutes)):
        if amount is None:
            continue
        most = math.floor(amount)
        tres = next((limit.tres for limit in holder.limits if limit.setting == setting), {})
        # Where there are shards, a billing limit stands in. It may allow for CPUs on top.
        by_billing = gpu_weight and most <= tres.get("billing", -1) / gpu_weight < 2 * most
        if tres.get("gres/gpu") != most and not by_billing:
            yield f"{setting}=gres/gpu={most}"


def _classes(settings: FairShareSettings, limits: Limits) -> Iterator[str]:
    # A QOS's priority cannot be negative.
    lowest = min([0, *(each.rank for each in settings.classes.values())])
    missing = {
        name: each for name, each in settings.classes.items() if name.lower() not in limits.qos
    }
    for name, each in missing.items():
        yield shlex.join(["sacctmgr", "add", "qos", name, f"Priority={each.rank - lowest}"])
        accounts = ",".join(sorted(each.accounts)) or "root"
        yield shlex.join(
            ["sacctmgr", "modify", "account", "where", f"name={accounts}", "set", f"QOS+={name}"]
        )
    if missing and lowest:
        yield f"sacctmgr modify qos where name=normal set Priority={-lowest}"
