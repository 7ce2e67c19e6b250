"""What a cluster must have before its jobs may be trimmed.

The submit process holds back on these, and `gputrim doctor` says how to mend them.
"""

from gputrim.slurm_integration.commands import TRIMS_FROM
from gputrim.slurm_integration.install import HOOKS
from gputrim.slurm_integration.rules import Hardware, Partition, Rules

SPLITS_SHARES = "MULTIPLE_SHARING_GRES_PJ"
LEAST_EPILOG_TIMEOUT_S = 60  # gputrim's part may take 45
_ROUNDING = 0.99  # a weight of 100/48 is written 2.08


def against_trimming(rules: Rules) -> str | None:
    if rules.version < TRIMS_FROM:
        return "this Slurm is older than {}.{}, and could not undo it".format(*TRIMS_FROM)
    if rules.federated:
        return "it may run on another cluster of the federation, which might not rerun it"
    if missing_hooks(rules) or not has_accounting(rules) or short_epilog_timeout(rules):
        return "this cluster is not set up to rerun a trimmed job; `gputrim doctor` says more"
    if plugins_after_lua(rules):
        return "another submit plugin might refuse the result; `gputrim doctor` says more"
    return None


def against_sharing(rules: Rules) -> str | None:
    if "shard" not in rules.listed("GresTypes"):
        return "these GPUs are not set up for sharing"
    if mps_follows_shard(rules):
        return "shard jobs would see no GPU here"
    if SPLITS_SHARES in rules.listed("SelectTypeParameters"):
        return "Slurm might split its share over two cards"
    if "gres/shard" not in rules.listed("AccountingStorageTRES"):
        return "shards are not accounted for here"
    return None


def missing_hooks(rules: Rules) -> list[str]:
    return [
        setting
        for setting, (name, _) in HOOKS.items()
        if not any(path.endswith(f"/gputrim/{name}") for path in rules.listed(setting))
    ]


def short_epilog_timeout(rules: Rules) -> str | None:
    """The setting that would cut a rerun short, and drain the node. The first is from 25.05."""
    for setting in ("EpilogTimeout", "PrologEpilogTimeout"):
        seconds = rules.settings.get(setting, "").partition(" ")[0]
        if seconds.isdecimal():
            return setting if 0 < int(seconds) < LEAST_EPILOG_TIMEOUT_S else None
    return None


def plugins_after_lua(rules: Rules) -> list[str]:
    """They would judge the trimmed request, and might move it to another partition."""
    names = [name.removeprefix("job_submit/") for name in rules.listed("JobSubmitPlugins")]
    return names[names.index("lua") + 1 :] if "lua" in names else []


def has_accounting(rules: Rules) -> bool:
    return rules.settings.get("AccountingStorageType", "").endswith("slurmdbd")


def tracks_memory(rules: Rules) -> bool:
    return "MEMORY" in rules.settings.get("SelectTypeParameters", "").upper()


def mps_follows_shard(rules: Rules) -> bool:
    types = rules.listed("GresTypes")
    return "shard" in types and "mps" in types[types.index("shard") :]


def underbills_shards(partition: Partition, hardware: Hardware) -> bool:
    """Whether all of a card's shards cost less than the card."""
    shards = hardware.shards_per_gpu * partition.weight("shard", hardware.gpu_type)
    gpu = partition.weight("gpu", hardware.gpu_type)
    return hardware.shards_per_gpu > 0 and shards < gpu * _ROUNDING
