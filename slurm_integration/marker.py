r"""The word in a job's AdminComment that carries its original request with it.

    gputrim:seen;ticket=5f0c1e9a7b3d2c48
    gputrim:trimmed;ticket=5f0c1e9a7b3d2c48;asked=gpu:a100:1;given=shard:8;minutes=60;longer=75

Everyone can read AdminComment, so the word holds only resource figures and a random ticket. Only
administrators can write it, and `job_submit.lua` defuses look-alikes that a site's own script
copies in from a user. The site's text stays in front of the word. A shell recognises a trimmed
job by `*gputrim:trimmed\;*`.
"""

import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from gputrim.slurm_integration.gres import parse_gres

GRES_LIST = r"[\w.:,+-]+"
_WORD = re.compile(r"(?:^| )gputrim:(seen|trimmed|rerun)((?:;\w+=[\w.:,+@-]+)+)(?!\S)", re.ASCII)


class Stage(StrEnum):
    SEEN = "seen"  # runs as requested; the ticket links it to its workload
    TRIMMED = "trimmed"
    RERUN = "rerun"  # back at its original request, and never to be rerun or trimmed again


class Cause(StrEnum):
    FAILED = "failed"
    TIMEOUT = "timeout"
    GPU_MEMORY = "gpu_memory"
    HOST_MEMORY = "host_memory"
    EVICTED = "evicted"  # by the agent's guard


@dataclass(frozen=True, slots=True)
class Miss:
    """The trimmed attempt that went wrong. Slurm's own record of it reads only REQUEUED."""

    cause: Cause
    started_at: int

    def __str__(self) -> str:
        return f"{self.cause}@{self.started_at}"

    @classmethod
    def read(cls, text: str) -> "Miss":
        cause, _, started_at = text.partition("@")
        return cls(Cause(cause), int(started_at))


@dataclass(frozen=True, slots=True, kw_only=True)
class Marker:
    """Every trimmed job has one node, and keeps its CPUs and host memory whatever its GRES.

    So `scontrol update Gres=ASKED TimeLimit=MINUTES` undoes any trim.
    """

    stage: Stage
    ticket: str
    asked: str | None = None  # the node's whole GRES list, as `--gres` spells it
    given: str | None = None
    time_limit_min: int | None = None  # the original limit, if the trim slows the job
    longer_limit_min: int | None = None  # what the service then raises it to
    miss: Miss | None = None
    # A job that is only seen has `asked` and these if it may be moved to shards while it waits.
    default_time_limit_min: int | None = None  # if its owner named none
    cpus: int | None = None  # what it has only by way of its GPU, and must keep
    cpus_per_task: int | None = None
    memory_mib: int | None = None

    def __str__(self) -> str:
        values = ((word, getattr(self, name)) for word, (name, _) in _FIELDS.items())
        pairs = (f";{word}={value}" for word, value in values if value is not None)
        return f"gputrim:{self.stage}{''.join(pairs)}"

    def trims(self, tres_per_node: str) -> bool:
        """Whether the job still has what gputrim gave it. An owner who edits that takes over."""
        if self.stage is not Stage.TRIMMED or self.given is None:
            return False
        return _amounts(self.given) == _amounts(tres_per_node)


def _amounts(gres_list: str) -> set[tuple[str, str | None, int]]:
    return {(gres.name, gres.kind, gres.amount) for gres in parse_gres(gres_list)}


_FIELDS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "ticket": ("ticket", str),
    "asked": ("asked", str),
    "given": ("given", str),
    "minutes": ("time_limit_min", int),
    "longer": ("longer_limit_min", int),
    "miss": ("miss", Miss.read),
    "default_minutes": ("default_time_limit_min", int),
    "cpus": ("cpus", int),
    "per_task": ("cpus_per_task", int),
    "mem": ("memory_mib", int),
}


def new_ticket() -> str:
    return secrets.token_hex(8)


def read_marker(admin_comment: str | None) -> Marker | None:
    """Fields of a later release are skipped, so that nodes may be upgraded one by one."""
    found = _WORD.search(admin_comment or "")
    if found is None:
        return None
    words = dict(pair.split("=") for pair in found[2][1:].split(";"))
    try:
        known = {name: read(words[word]) for word, (name, read) in _FIELDS.items() if word in words}
        return Marker(stage=Stage(found[1]), **known) if "ticket" in known else None
    except ValueError:
        return None


def write_marker(admin_comment: str | None, marker: Marker) -> str:
    """The comment with `marker` in place of any earlier one, and the site's text kept."""
    return f"{_WORD.sub('', admin_comment or '')} {marker}".strip()
