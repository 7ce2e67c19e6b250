"""What the hook and the service say to each other."""

from dataclasses import dataclass

from gputrim.common.records.jobs import Kind, Resources

REPORT_PATH = "/v1/ray/report"
GRANTS_PATH = "/v1/ray/grants"


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    name: str
    code: str  # a digest of what it runs
    arguments: str  # a digest of those that may change what it needs
    kind: Kind
    user: str
    account: str
    resources: Resources
    opted_out: bool = False
    stated_memory_mib: int | None = None
    cannot_change: str | None = None
    constrained: bool = False  # its owner said where it may run, so gputrim must not
    reruns: bool = False  # as it asked, if it fails on a share

    @property
    def may_change(self) -> bool:
        return not (self.opted_out or self.cannot_change)


@dataclass(frozen=True, slots=True)
class LeftAlone:
    """Tasks or actors that went to Ray as they asked. With no ids it only asks for advice."""

    request: Request
    ids: dict[str, list[str]]  # by `arguments`, in place of the request's own


@dataclass(frozen=True, slots=True)
class Started:
    """A task or an actor that went to Ray after a grant."""

    ticket: str | None
    id: str
    is_rerun: bool = False
    failed: bool = False  # a Tune trial, whose actor ends alike whether it failed or not


@dataclass(frozen=True, slots=True)
class Report:
    left_alone: list[LeftAlone]
    started: list[Started]
    id: str = ""  # it is sent again if its answer is lost, and must count once


@dataclass(frozen=True, slots=True)
class Advice:
    """The answer to one LeftAlone."""

    # By `arguments`: those for which it is worth asking for a grant, and about how much it is.
    trimmed_gpus: dict[str, float]
    notice: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Grant:
    """The decision about one task or actor. Without `gpus`, it goes as it asked."""

    ticket: str | None = None
    notice: str | None = None
    gpus: float | None = None
    share_mib: int | None = None
    gpu_type: str | None = None  # set where the fraction holds for one type only
    node_id: str | None = None
