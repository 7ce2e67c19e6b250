"""The limits that Slurm's accounting puts on associations and QOSs, as they bear on trimming."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from gputrim.slurm_integration.commands import SlurmCommands
from gputrim.slurm_integration.formats import parse_duration_s, split_tres
from gputrim.slurm_integration.rules import Partition, Rules

# Limits on all of a holder's jobs together. Shards count towards none that names only GPUs.
_GROUP = ("GrpTRES", "GrpTRESMins", "GrpTRESRunMins")
_GROUP_OF_QOS = ("MaxTRESPU", "MaxTRESPA", "MaxTRESRunMinsPU", "MaxTRESRunMinsPA")
_PER_JOB = ("MaxTRES", "MaxTRESPerNode", "MaxTRESMins")
_ASSOCIATION_TRES = (*_GROUP, *_PER_JOB)
_QOS_TRES = (*_ASSOCIATION_TRES, *_GROUP_OF_QOS, "MinTRES")
_ASSOCIATION = ("Account", "User", "Partition", "ParentName", "DefaultQOS", "QOS", "MaxWall")
_QOS = ("Name", "MaxWall")


@dataclass(frozen=True, slots=True)
class Limit:
    holder: str  # as `sacctmgr modify` names it: "account where name=bio"
    setting: str
    tres: Mapping[str, int]  # counts, by lower-case name

    def of(self, gres: str) -> dict[str, int]:
        """Its figures for this GRES, typed or not."""
        return {n: most for n, most in self.tres.items() if n.partition(":")[0] == f"gres/{gres}"}

    def lets_shards_past(self, gpu_weight: float) -> bool:
        """Whether a holder could use more cards through shards than it may have GPUs."""
        if not (gpus := self.of("gpu")) or self.setting == "MinTRES":
            return False
        if 0 in gpus.values():
            return self.tres.get("gres/shard") != 0
        if self.setting in ("MaxTRES", "MaxTRESPerNode"):
            return False  # a share is less than any one job may have
        billing = self.tres.get("billing")
        return billing is None or not gpu_weight or billing > min(gpus.values()) * gpu_weight


@dataclass(frozen=True, slots=True)
class Holder:
    """An association or a QOS."""

    limits: tuple[Limit, ...] = ()
    max_wall_s: int | None = None
    parent: str | None = None  # the account above it
    default_qos: str = "normal"


@dataclass(frozen=True, slots=True)
class Limits:
    associations: Mapping[tuple[str, str, str], Holder] = field(default_factory=dict)
    qos: Mapping[str, Holder] = field(default_factory=dict)

    def holders(self, user: str, account: str, qos: str, partition: Partition) -> Iterator[Holder]:
        """Everything whose limits bind such a job. Slurm folds names to lower case."""
        find, user, account = self.associations.get, user.lower(), account.lower()
        own = find((account, user, partition.name.lower())) or find((account, user, ""))
        for name in (*(qos or (own or Holder()).default_qos).split(","), partition.qos):
            if name and (holder := self.qos.get(name.lower())):
                yield holder
        above = own or find((account, "", ""))
        while above:
            yield above
            above = find((above.parent, "", "")) if above.parent else None

    def all(self) -> list[Limit]:
        holders = (*self.associations.values(), *self.qos.values())
        return [limit for holder in holders for limit in holder.limits]


def read_limits(commands: SlurmCommands, rules: Rules) -> Limits:
    if {"limits", "safe", "all"}.isdisjoint(rules.listed("AccountingStorageEnforce")):
        return Limits()

    def show(*what: str, columns: Sequence[str]) -> list[dict[str, str]]:
        text = commands.run("sacctmgr", "-nP", "show", *what, f"format={','.join(columns)}")
        return [dict(zip(columns, row.split("|"), strict=True)) for row in text.splitlines()]

    here = f"cluster={rules.settings['ClusterName']}"
    associations = show("assoc", here, columns=(*_ASSOCIATION, *_ASSOCIATION_TRES))
    return parse_limits(associations, show("qos", columns=(*_QOS, *_QOS_TRES)))


def parse_limits(
    associations: Sequence[Mapping[str, str]], qos: Sequence[Mapping[str, str]]
) -> Limits:
    return Limits(
        {
            (r["Account"], r["User"].lower(), r["Partition"].lower()): _association(r)
            for r in associations
        },
        {
            row["Name"].lower(): Holder(
                _limits(f"qos where name={row['Name']}", row), parse_duration_s(row["MaxWall"])
            )
            for row in qos
        },
    )


def _association(row: Mapping[str, str]) -> Holder:
    name = f"account where name={row['Account']}"
    if row["User"]:
        name = f"user where name={row['User']} account={row['Account']}"
        name += f" partition={row['Partition']}" if row["Partition"] else ""
    only_qos = "" if "," in row["QOS"] else row["QOS"]
    return Holder(
        _limits(name, row),
        parse_duration_s(row["MaxWall"]),
        parent=row["Account"] if row["User"] else row["ParentName"] or None,
        default_qos=row["DefaultQOS"] or only_qos or "normal",
    )


def _limits(holder: str, row: Mapping[str, str]) -> tuple[Limit, ...]:
    def counts(text: str) -> dict[str, int]:
        return {name: int(value) for name, value in split_tres(text).items() if value.isdecimal()}

    return tuple(Limit(holder, name, counts(row[name])) for name in _QOS_TRES if row.get(name))
