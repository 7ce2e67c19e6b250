"""Job names, as a weak sign of "the same thing again"."""

import re
from functools import lru_cache

from gputrim.common.records.jobs import Job

_DIGITS = re.compile(r"\d+")


@lru_cache(maxsize=4096)
def name_pattern(name: str) -> str:
    """The same for "run-7" and "run-12"."""
    return _DIGITS.sub("#", name)


def name_key(job: Job) -> str:
    """Accounting holds no scripts, so a live job finds its imported history by this."""
    return f"{job.user}/{name_pattern(job.name)}"
