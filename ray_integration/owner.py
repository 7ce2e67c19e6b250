"""Whose work this is, and what its owner said about trimming it.

Ray knows no users, so both travel in the job's metadata, where the hook puts the driver's
environment variables.
"""

import getpass
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from gputrim.common.units import parse_size_mib
from gputrim.ray_integration.private import process

CHOICE_VARIABLE = "GPUTRIM"
CHOICE_KEY = "gputrim"  # in a job's metadata, and in a task's or an actor's labels
USER_KEY = "gputrim_user"
ACCOUNT_KEY = "gputrim_account"


@dataclass(frozen=True, slots=True)
class Owner:
    user: str
    account: str
    choice: str


@dataclass(frozen=True, slots=True)
class Choice:
    opted_out: bool = False
    opted_in: bool = False  # trim it even though Ray would not run it again
    memory_mib: int | None = None


def owner_of(metadata: Mapping[str, str]) -> Owner:
    return Owner(
        user=metadata.get(USER_KEY) or "ray",
        account=metadata.get(ACCOUNT_KEY) or "default",
        choice=metadata.get(CHOICE_KEY, ""),
    )


def current_owner() -> Owner:
    return owner_of(process.job_metadata())


def metadata_from_environment() -> dict[str, str]:
    try:
        login = getpass.getuser()
    except (KeyError, OSError):  # a container's uid may have no name
        login = ""
    values = {
        USER_KEY: os.environ.get("GPUTRIM_USER") or login,
        ACCOUNT_KEY: os.environ.get("GPUTRIM_ACCOUNT"),
        CHOICE_KEY: os.environ.get(CHOICE_VARIABLE),
    }
    return {key: value for key, value in values.items() if value}


@lru_cache
def parse_choice(text: str) -> Choice:
    """Reads "", "off", "on" or a size. Raises ValueError for anything else."""
    word = text.strip().lower()
    if word in ("", "on", "off"):
        return Choice(opted_out=word == "off", opted_in=word == "on")
    try:
        memory_mib = parse_size_mib(word)
    except ValueError:
        memory_mib = 0
    if not memory_mib:
        raise ValueError(f"{CHOICE_VARIABLE}={text!r} is not on, off or a size such as 12G")
    return Choice(opted_in=True, memory_mib=memory_mib)
