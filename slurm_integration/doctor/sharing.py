"""Whether GPUs can be shared safely: how shards are declared, counted, billed and limited."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from gputrim.common.findings import Finding, Verdict
from gputrim.common.service.checkup import some_of
from gputrim.slurm_integration import readiness
from gputrim.slurm_integration.commands import TRIMS_FROM
from gputrim.slurm_integration.limits import Limit, Limits
from gputrim.slurm_integration.rules import Hardware, Partition, Rules

_UNKNOWN_GIB = "GIB_OF_ONE_CARD"
_SUGGESTED_GPU_WEIGHT = 80
_LEAST_SHARDS_PER_GIB = 0.9  # a site may hold some memory back


@dataclass(frozen=True, slots=True)
class Cards:
    """What the agents have measured."""

    sizes_mib: Mapping[str, Sequence[int]]  # by node
    fold_hosts: Callable[[Iterable[str]], str]

    def gib(self, hardware: Hardware) -> dict[int | None, list[str]]:
        """Its nodes by the size of their cards. Unknown where none or several were seen."""
        nodes: dict[int | None, list[str]] = {}
        for node in sorted(hardware.nodes):
            sizes = {round(mib / 1024) for mib in self.sizes_mib.get(node, ())}
            nodes.setdefault(sizes.pop() if len(sizes) == 1 else None, []).append(node)
        return nodes


def check_sharing(rules: Rules, limits: Limits, cards: Cards) -> Iterator[Finding]:
    has_shards = any(hardware.shards_per_gpu for hardware in rules.hardware)
    if rules.version < TRIMS_FROM:
        if has_shards:
            message = "this Slurm gives a card to a whole-GPU job while shard jobs still run on it"
            fix = ["# slurm.conf and gres.conf: remove the shards, or upgrade to 24.11"]
            yield Finding("shards", Verdict.FAIL, message, fix)
        return
    yield from _or_fine("shards", _declarations(rules, cards), "one shard per GiB, by type")
    if has_shards:
        yield from _or_fine("placement", _placement(rules), "a share stays on one card")
        yield from _or_fine("billing", _billing(rules), "a card's shards cost what the card does")
        yield from _or_fine("quotas", _quotas(rules, limits), "shards get past no GPU limit")
    else:
        # Users can ask for shards as soon as they are declared, so these are best mended first.
        sizes = ((h, min(filter(None, cards.gib(h)), default=0)) for h in rules.hardware)
        planned = replace(
            rules, hardware=tuple(replace(h, shards_per_gpu=n) for h, n in sizes if n)
        )
        if planned.hardware:
            for finding in (*_billing(planned), *_quotas(planned, limits)):
                yield replace(finding, verdict=Verdict.WARN)


def _or_fine(check: str, findings: Iterable[Finding], message: str) -> list[Finding]:
    return list(findings) or [Finding(check, Verdict.OK, message)]


def _declarations(rules: Rules, cards: Cards) -> Iterator[Finding]:
    if not rules.hardware:
        yield Finding("shards", Verdict.WARN, "no node declares a GPU")
    elif "shard" not in rules.listed("GresTypes"):
        fix = ["# slurm.conf", _list_line(rules, "GresTypes", add=["shard"])]
        fix.append(_list_line(rules, "AccountingStorageTRES", add=["gres/gpu", "gres/shard"]))
        yield Finding("shards", Verdict.WARN, "Slurm knows no shards, so no GPU is shared", fix)
    elif readiness.mps_follows_shard(rules):
        line = _list_line(rules, "GresTypes", drop=["shard"], add=["shard"])
        message = "with mps after shard in GresTypes, shard jobs see no GPU"
        yield Finding("shards", Verdict.FAIL, message, ["# slurm.conf", line])
    for hardware in rules.hardware:
        for gib, nodes in cards.gib(hardware).items():
            where, shards = some_of(nodes), hardware.shards_per_gpu
            if not shards:
                verdict, message = Verdict.WARN, f"no shards on {where}, so nothing is shared there"
            elif gib is not None and not _LEAST_SHARDS_PER_GIB * gib <= shards <= gib:
                verdict = Verdict.FAIL
                message = f"{where}: {shards} shards for a card of {gib} GiB; it takes one per GiB"
            elif not hardware.shards_typed:
                verdict = Verdict.FAIL
                message = f"the shards on {where} have no type, so srun fails in a typed shard job"
            else:
                continue
            lines = _shard_lines(hardware, cards.fold_hosts(nodes), gib or shards or None)
            yield Finding("shards", verdict, message, lines)


def _shard_lines(hardware: Hardware, nodes: str, gib: int | None) -> list[str]:
    count = hardware.gpus * gib if gib else f"<{hardware.gpus} x {_UNKNOWN_GIB}>"
    kind = f":{hardware.gpu_type}" if hardware.gpu_type else ""
    return [
        f"# slurm.conf, in the Gres of NodeName={nodes}",
        f"Gres=gpu{kind}:{hardware.gpus},shard{kind}:{count}",
        "# gres.conf",
        f"NodeName={nodes} Name=shard Count={count}",
    ]


def _placement(rules: Rules) -> Iterator[Finding]:
    harms = {
        readiness.SPLITS_SHARES: (Verdict.FAIL, "may split one share over two cards"),
        "LL_SHARED_GRES": (Verdict.WARN, "spreads shares, so that each blocks a whole GPU"),
    }
    for option, (verdict, harm) in harms.items():
        if option in rules.listed("SelectTypeParameters"):
            line = _list_line(rules, "SelectTypeParameters", drop=list(harms))
            yield Finding("placement", verdict, f"{option} {harm}", ["# slurm.conf", line])


def _billing(rules: Rules) -> Iterator[Finding]:
    if not {"gres/gpu", "gres/shard"} <= set(rules.listed("AccountingStorageTRES")):
        line = _list_line(rules, "AccountingStorageTRES", add=["gres/gpu", "gres/shard"])
        message = "accounting does not count both GPUs and shards, so nothing is shared"
        yield Finding("billing", Verdict.FAIL, message, ["# slurm.conf", line])
    for partition in rules.partitions.values():
        cards = [h for h in rules.hardware if partition.name in h.partitions and h.shards_per_gpu]
        if any(readiness.underbills_shards(partition, hardware) for hardware in cards):
            verdict, message = Verdict.FAIL, "shards cost less than GPUs, so nothing is shared"
        elif not all(partition.weight("gpu", hardware.gpu_type) for hardware in cards):
            verdict, message = Verdict.WARN, "GPUs are not billed, so fair share ignores them"
        else:
            continue
        fix = [f"# slurm.conf, on the line of PartitionName={partition.name}"]
        fix.append(f'TRESBillingWeights="{_weights(partition, cards)}"')
        yield Finding("billing", verdict, f"in partition {partition.name}, {message}", fix)


def _weights(partition: Partition, cards: Sequence[Hardware]) -> str:
    """One weight for every shard, since an untyped request may land on any card."""
    weights = [w for w in partition.weights_text.split(",") if w and "/shard" not in w.lower()]
    unbilled = not any(partition.weight("gpu", hardware.gpu_type) for hardware in cards)
    if unbilled:
        weights = [*(weights or ["CPU=1"]), f"GRES/gpu={_SUGGESTED_GPU_WEIGHT}"]
    per_shard = max(
        (_SUGGESTED_GPU_WEIGHT if unbilled else partition.weight("gpu", h.gpu_type))
        / h.shards_per_gpu
        for h in cards
    )
    return ",".join([*weights, f"GRES/shard={math.ceil(per_shard * 1e4) / 1e4:g}"])


def _quotas(rules: Rules, limits: Limits) -> Iterator[Finding]:
    weights = [
        rules.partitions[name].weight("gpu", hardware.gpu_type)
        for hardware in rules.hardware
        for name in hardware.partitions & rules.partitions.keys()
        if hardware.shards_per_gpu
    ]
    weight = min(filter(None, weights), default=0)
    if leaky := [limit for limit in limits.all() if limit.lets_shards_past(weight)]:
        message = (
            "shards do not count against gres/gpu, so jobs under these limits are not shared: "
            + some_of(
                [f"{limit.setting} of {limit.holder.replace('where ', '')}" for limit in leaky]
            )
        )
        fix = ["# billing caps both; raise a figure to allow for billed CPUs and memory"]
        fix += [_billing_limit(limit, weight or _SUGGESTED_GPU_WEIGHT) for limit in leaky]
        yield Finding("quotas", Verdict.FAIL, message, fix)


def _billing_limit(limit: Limit, gpu_weight: float) -> str:
    gpus = limit.of("gpu")
    if 0 in gpus.values():
        return f"sacctmgr modify {limit.holder} set {limit.setting}=gres/shard=0"
    cleared = "".join(f"{name}=-1," for name in gpus)
    billing = math.floor(min(gpus.values()) * gpu_weight)
    return f"sacctmgr modify {limit.holder} set {limit.setting}={cleared}billing={billing}"


def _list_line(
    rules: Rules, setting: str, *, add: Sequence[str] = (), drop: Sequence[str] = ()
) -> str:
    # Slurm lists the TRES that it always tracks, which slurm.conf need not name.
    implied = {"cpu", "mem", "energy", "node", "billing", "fs/disk", "vmem", "pages"}
    implied |= {"gres/gpumem", "gres/gpuutil"}
    kept = [value for value in rules.listed(setting) if value not in {*drop, *implied}]
    return f"{setting}={','.join(dict.fromkeys([*kept, *add]))}"
