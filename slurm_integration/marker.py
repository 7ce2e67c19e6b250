r"""The word in a job's AdminComment that carries its original request with it.

    gputrim:seen;ticket=5f0c1e9a7b3d2c48
    gputrim:trimmed;ticket=5f0c1e9a7b3d2c48;asked=gpu:a100:1;given=shard:8;minutes=120

Everyone can read AdminComment, so the word holds only resource figures and a random ticket. Only
administrators can write it, and `job_submit.lua` defuses look-alikes that a site's own script
copies in from a user. The site's text stays in front of the word. A shell recognises a trimmed
job by `*gputrim:trimmed\;*`.
"""

import re
import secrets
from dataclasses import dataclass, replace
from enum import StrEnum

GRES_LIST = r"[\w.:,+-]+"
_WORD = re.compile(
    r"(?:^| )gputrim:(?P<stage>seen|trimmed|rerun);ticket=(?P<ticket>[0-9a-f]+)"
    rf"(?:;asked=(?P<asked>{GRES_LIST});given=(?P<given>{GRES_LIST}))?"
    r"(?:;minutes=(?P<minutes>\d+))?(?!\S)",
    re.ASCII,
)
_GRES_PREFIX = re.compile(r"gres[:/]")


class Stage(StrEnum):
    SEEN = "seen"  # runs as requested; the ticket links it to its workload
    TRIMMED = "trimmed"
    RERUN = "rerun"  # back at its original request, and never to be rerun or trimmed again


@dataclass(frozen=True, slots=True, kw_only=True)
class Marker:
    """Every trimmed job has one node, and keeps its CPUs and host memory whatever its GRES.

    So `scontrol update Gres=ASKED TimeLimit=MINUTES` undoes any trim.
    """

    stage: Stage
    ticket: str
    asked: str | None = None  # the node's whole GRES list, as `--gres` spells it
    given: str | None = None
    time_limit_min: int | None = None  # the original limit, if gputrim lengthened it

    def __str__(self) -> str:
        fields = {
            "ticket": self.ticket,
            "asked": self.asked,
            "given": self.given,
            "minutes": self.time_limit_min,
        }
        pairs = (f";{name}={value}" for name, value in fields.items() if value is not None)
        return f"gputrim:{self.stage}{''.join(pairs)}"

    def at(self, stage: Stage) -> "Marker":
        return replace(self, stage=stage)

    def trims(self, tres_per_node: str) -> bool:
        """Whether the job still has what gputrim gave it. An owner who edits that takes over."""
        if self.stage is not Stage.TRIMMED or self.given is None:
            return False
        return set(self.given.split(",")) == set(_GRES_PREFIX.sub("", tres_per_node).split(","))


def new_ticket() -> str:
    return secrets.token_hex(8)


def read_marker(admin_comment: str | None) -> Marker | None:
    found = _WORD.search(admin_comment or "")
    if found is None:
        return None
    return Marker(
        stage=Stage(found["stage"]),
        ticket=found["ticket"],
        asked=found["asked"],
        given=found["given"],
        time_limit_min=int(found["minutes"]) if found["minutes"] else None,
    )


def write_marker(admin_comment: str | None, marker: Marker) -> str:
    """The comment with `marker` in place of any earlier one, and the site's text kept."""
    return f"{_WORD.sub('', admin_comment or '')} {marker}".strip()
