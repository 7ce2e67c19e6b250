"""Lists of generic resources, in every spelling that requests and nodes use."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

_SOCKETS = re.compile(r"\([^)]*\)")
_SHARDS_IN_K = re.compile(r"(\bshard(?::[^,:]+)?:)(\d+)K(?=[(,]|$)")  # how a node lists 1024
_ITEM = re.compile(r"(?:gres[:/])?([^:=]+)(?::(?!\d+$)([^=]+?))?(?:[:=](\d+))?")


@dataclass(frozen=True, slots=True)
class Gres:
    name: str
    kind: str | None = None  # Slurm's "type": a100. For other GRES, whatever is not a plain count.
    count: int | None = None

    @property
    def amount(self) -> int:
        return 1 if self.count is None else self.count

    def __str__(self) -> str:
        """As `--gres` spells it."""
        return ":".join(
            str(part) for part in (self.name, self.kind, self.count) if part is not None
        )


@lru_cache(maxsize=1024)
def parse_gres(text: str) -> tuple[Gres, ...]:
    """Reads "gres:gpu:2", "cpu=2,gres/gpu:a100=1" or "gpu:a100:4(S:0-1),shard:a100:320"."""
    items = []
    text = _SHARDS_IN_K.sub(lambda found: f"{found[1]}{int(found[2]) * 1024}", text)
    for item in filter(None, _SOCKETS.sub("", text).split(",")):
        found = _ITEM.fullmatch(item)
        if found is None:
            raise ValueError(f"{item!r} is not a generic resource")
        items.append(Gres(found[1], found[2], int(found[3]) if found[3] else None))
    return tuple(items)


def count_by_type(items: Iterable[Gres], name: str) -> dict[str | None, int]:
    """A node lists a type once for each socket."""
    counts: dict[str | None, int] = {}
    for item in items:
        if item.name == name and item.amount:
            counts[item.kind] = counts.get(item.kind, 0) + item.amount
    return counts


def format_gres(items: Iterable[Gres], prefix: str = "") -> str:
    return ",".join(f"{prefix}{item}" for item in items)
