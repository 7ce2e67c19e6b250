"""What `gputrim doctor` reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum


class Verdict(StrEnum):
    OK = "ok"
    WARN = "warn"  # gputrim works, but does less than it could
    FAIL = "fail"  # jobs, quotas or measurements suffer, or gputrim cannot work


@dataclass(frozen=True, slots=True)
class Finding:
    check: str
    verdict: Verdict
    message: str
    fix: Sequence[str] = ()  # lines to paste; one that begins with # says where
