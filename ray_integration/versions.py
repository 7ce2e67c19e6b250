"""The releases of Ray whose private interfaces gputrim is known to fit."""

import os
import re

OLDEST, NEWEST = (2, 52), (2, 61)
TRUST_VARIABLE = "GPUTRIM_TRUSTED_RAY_VERSION"


def is_known(version: str, trusted: str | None = None) -> bool:
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    return OLDEST <= release <= NEWEST or version in (trusted, os.environ.get(TRUST_VARIABLE))
