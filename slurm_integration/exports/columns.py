"""The `sacct` columns that gputrim knows, and what a cell of each looks like."""

import re
from enum import Enum

USED = (
    *("JobID", "JobIDRaw", "Cluster", "User", "UID", "Account", "Partition", "QOS", "JobName"),
    *("State", "ExitCode", "Submit", "Eligible", "Start", "End", "Elapsed", "ElapsedRaw"),
    *("Timelimit", "TimelimitRaw", "AllocTRES", "ReqTRES", "AllocGRES", "NNodes", "AllocNodes"),
    *("NCPUS", "AllocCPUS", "NTasks", "NodeList", "MaxRSS", "TRESUsageInMax", "TRESUsageInAve"),
    *("TRESUsageInTot", "AdminComment", "WorkDir", "SubmitLine"),
)
IDS = ("JobID", "JobIDRaw")
TIMES = ("Submit", "Eligible", "Start", "End")
# Whatever a user typed, delimiters and newlines included. sacct quotes none of it.
FREE_TEXT = frozenset(
    {"JobName", "SubmitLine", "WorkDir", "Comment", "AdminComment", "SystemComment", "Extra"}
    | {"Constraints", "WCKey", "Container", "StdIn", "StdOut", "StdErr"}
)
COMMA_LISTS = frozenset({"NodeList", "Partition", "Flags"})

_BY_LOWER_CASE = {name.lower(): name for name in (*USED, *FREE_TEXT, *COMMA_LISTS)}
_UNSET = r"|[A-Za-z_]+\+?"
_SHAPES = {
    r"\d+(?:_[^\s.]+|\+\d+)?(?:\.[\w+]*)?\+?": IDS,
    r"\d[\d\-/.]{4,}(?:[T ][\d:.+\-Z APM]+)?" + _UNSET: TIMES,
    r"[\d:.,\-]*" + _UNSET: (
        *("Elapsed", "ElapsedRaw", "Timelimit", "TimelimitRaw", "ExitCode", "UID"),
    ),
    r"[\d.]*K?": ("NNodes", "AllocNodes", "NCPUS", "AllocCPUS", "NTasks"),
    r"(?:[A-Z_]+(?: by \S+)?\+?)?": ("State",),
    r"(?:\S+=\S*)?": [name for name in USED if "TRES" in name],
    r"[^\s]*": ("User", "Account", "Partition", "QOS", "Cluster"),
    r"(?s:/.*)?": ("WorkDir",),
    r"(?s:\S+.*)?": ("SubmitLine",),
    r"(?s:.*)": sorted(FREE_TEXT - {"WorkDir", "SubmitLine"}),
    r"": ("",),  # after the last delimiter of `sacct -p`
}
_SHAPE_OF = {name: re.compile(shape) for shape, names in _SHAPES.items() for name in names}
_ONE_LINE = re.compile(".*")


class Need(Enum):
    """What a command cannot do without, and the sets of columns that would each give it."""

    ID = (("JobID",), ("JobIDRaw",))
    RUNTIME = (("Start", "End"), ("ElapsedRaw",), ("Elapsed",))
    START = (("Start",), ("End", "ElapsedRaw"), ("End", "Elapsed"))
    SUBMIT = (("Submit",),)
    USER = (("User",), ("UID",))
    GPUS = (("AllocTRES",), ("ReqTRES",), ("AllocGRES",))
    SIZE = (("AllocTRES",), ("ReqTRES",), ("AllocGRES",), ("NNodes",), ("AllocNodes",))


def canonical(heading: str, *, cut: bool = False) -> str:
    """sacct's own spelling. A heading that filled its column may have been `cut` short."""
    lower = re.sub("[ _]", "", heading.strip().lower())
    if lower in _BY_LOWER_CASE or not cut:
        return _BY_LOWER_CASE.get(lower, heading.strip())
    longer = [name for known, name in _BY_LOWER_CASE.items() if known.startswith(lower)]
    return longer[0] if len(longer) == 1 else heading.strip()


def shape(column: str) -> re.Pattern[str]:
    """Loose, but enough to tell where a row's cells belong when some hold the delimiter."""
    return _SHAPE_OF.get(column, _ONE_LINE)
