"""What drivers and `gputrim ray submit` say to the service."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Any

from pydantic import Field

from gputrim.common.records.jobs import Kind

GATE_PATH = "/v1/ray/gate"
JOBS_PATH = "/v1/ray/jobs"
CANCEL_PATH = "/v1/ray/jobs/cancel"

Amount = Annotated[float, Field(ge=0, le=1e6, allow_inf_nan=False)]


@dataclass(frozen=True, slots=True, kw_only=True)
class Tenant:
    user: str
    account: str
    priority_class: str = ""


@dataclass(frozen=True, slots=True)
class Ticket:
    number: int
    kind: Kind
    gpus: Amount


@dataclass(frozen=True, slots=True)
class Holding:
    kind: Kind
    gpus: Amount
    count: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Knock:
    """A driver's whole state, so that a restarted service needs to remember nothing."""

    driver: str  # its job id
    tenant: Tenant
    waiting: tuple[Ticket, ...] = ()  # the first few that are ready to run
    holding: tuple[Holding, ...] = ()  # admitted, and not finished


@dataclass(frozen=True, slots=True, kw_only=True)
class Answer:
    gated: bool = False
    admitted: tuple[int, ...] = ()
    notice: str | None = None
    notice_about: str = ""  # a notice is shown once for each of these


@dataclass(frozen=True, slots=True, kw_only=True)
class JobOrder:
    id: str
    tenant: Tenant
    entrypoint: str
    runtime_env: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    gpus: Amount = 0.0  # for the entrypoint itself
    task_gpus: Amount = 0.0  # for its tasks and actors
    cpus: Amount | None = None

    @property
    def all_gpus(self) -> float:
        return self.gpus + self.task_gpus


class Stage(StrEnum):
    QUEUED = "queued"
    PENDING = "pending"  # its turn has come, and Ray has yet to start it
    SUBMITTED = "submitted"
    REFUSED = "refused"  # by Ray
    CANCELLED = "cancelled"

    @property
    def is_waiting(self) -> bool:
        return self in (Stage.QUEUED, Stage.PENDING)


@dataclass(frozen=True, slots=True, kw_only=True)
class JobStatus:
    id: str
    stage: Stage
    reason: str = ""
    held_by: str | None = None  # an account and its quota
    needs_service: bool = False  # it would stay queued if the service died now
