"""What a policy wants done, and why."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from gputrim.common.records.jobs import Job, Resources


class Mode(StrEnum):
    OBSERVE = "observe"  # measure only
    ADVISE = "advise"  # also say what would be done
    ENFORCE = "enforce"  # do it


class Policy(StrEnum):
    RIGHTSIZE = "rightsize"
    IDLE = "idle"
    FAIR_SHARE = "fair_share"
    PRIORITY = "priority"


class Action(StrEnum):
    LEAVE = "leave"  # no change; the reason says why not
    TRIM = "trim"  # to `resources`
    RESTORE = "restore"  # a pending job goes back to `resources`, its original request
    RERUN = "rerun"  # a trimmed attempt went wrong and runs again as requested
    REPORT = "report"  # tell the owner, and do nothing more
    WARN = "warn"
    WITHDRAW = "withdraw"  # a warning no longer stands
    CHECKPOINT = "checkpoint"  # send the signal that the job asked for
    RELEASE = "release"
    PRIORITIZE = "prioritize"  # set gputrim's offset to `priority_offset`
    HOLD = "hold"  # a quota keeps it waiting
    ADMIT = "admit"


class Outcome(StrEnum):
    ADVISED = "advised"
    STARTED = "started"  # journalled before acting; if it stays so, the service died meanwhile
    DONE = "done"
    SKIPPED = "skipped"  # the job had changed, or the scheduler refused


Evidence = Mapping[str, float | int | str | bool | None]


@dataclass(frozen=True, slots=True, kw_only=True)
class Decision:
    policy: Policy
    action: Action
    job: Job
    at: float
    mode: Mode
    reason: str  # one sentence for the job's owner
    evidence: Evidence = field(default_factory=dict)
    resources: Resources | None = None
    priority_offset: int | None = None
    # The same action on the same attempt is taken once for each occasion. A policy that may
    # rightly repeat one (a second idle spell) names the occasion.
    occasion: str = ""


@dataclass(frozen=True, slots=True)
class JournalEntry:
    decision: Decision
    outcome: Outcome


@dataclass(frozen=True, slots=True)
class Explanation:
    job: str
    entries: tuple[JournalEntry, ...]
