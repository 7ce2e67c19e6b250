"""Rows of Ray's own tables, as plain values. Ids are in hex, and amounts are in Ray's units."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

Amounts = Mapping[str, float]
AttemptKey = tuple[str, int, str | None]


def gpu_type_in(amounts: Amounts) -> str | None:
    types = (name.partition("accelerator_type:")[2] for name in amounts)
    return next(filter(None, types), None)


class Stage(Enum):
    BLOCKED = auto()  # on its arguments
    WAITING = auto()  # for resources
    RUNNING = auto()
    FINISHED = auto()
    STOPPED = auto()  # on purpose
    RAISED = auto()
    CRASHED = auto()
    OUT_OF_HOST_MEMORY = auto()
    LOST = auto()  # with its node or its owner


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeRow:
    id: str
    name: str
    ip: str
    port: int
    socket: str
    total: Amounts
    autoscaled: bool

    @property
    def label(self) -> str:
        """Its name, which is its address unless the site chose one. Loopback names are shared."""
        return f"{self.name}-{self.id[-6:]}" if self.name.startswith("127.") else self.name

    @property
    def gpu_type(self) -> str | None:
        return gpu_type_in(self.total)


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerRow:
    id: str
    pid: int
    actor_id: str | None
    # By resource name: the index and amount of each instance that it holds.
    held: Mapping[str, tuple[tuple[int, float], ...]]

    @property
    def job_id(self) -> str:
        """The id under which the agent and the scheduler both know its work."""
        return self.actor_id or self.id

    @property
    def cards(self) -> tuple[int, ...]:
        """Within a placement group, Ray calls a GPU "GPU_group_ID"."""
        held = (slots for name, slots in self.held.items() if name.partition("_group_")[0] == "GPU")
        return tuple(sorted({index for slots in held for index, _ in slots}))


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkRow:
    """One attempt of a task or an actor."""

    id: str
    attempt: int
    job_id: str
    name: str
    asked: Amounts
    stage: Stage
    submitted_at: float | None = None
    started_at: float | None = None
    ended_at: float | None = None
    node_id: str | None = None
    worker_id: str | None = None
    group_id: str | None = None
    error: str = ""
    actor_name: str = ""
    detached: bool = False

    @property
    def key(self) -> AttemptKey:
        return self.id, self.attempt, self.worker_id  # a restarted cluster uses the same task ids


@dataclass(frozen=True, slots=True, kw_only=True)
class JobRow:
    id: str
    alive: bool
    metadata: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class SubmissionRow:
    """A job that came through Ray's job API."""

    status: str = ""
    message: str = ""
    metadata: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, info: Mapping[str, Any]) -> "SubmissionRow":
        return cls(str(info["status"]), info.get("message") or "", info.get("metadata") or {})

    @property
    def has_ended(self) -> bool:
        return self.status not in ("PENDING", "RUNNING")

    @property
    def was_given_up(self) -> bool:
        """Ray fails a job that has waited 15 minutes, and frees its name a moment later."""
        signs = ("Job supervisor actor failed to start within", "is already taken")
        is_rays = self.message.startswith(("Job supervisor actor", "Failed to start supervisor"))
        return self.status == "FAILED" and is_rays and any(sign in self.message for sign in signs)


@dataclass(frozen=True, slots=True)
class Gpus:
    total: float
    free: float
    most: float | None = None  # with every node that the autoscaler may add, if it says


@dataclass(frozen=True, slots=True, kw_only=True)
class GroupRow:
    id: str
    job_id: str
    name: str
    placed: bool
    created_at: float
    bundles: tuple[tuple[str, Amounts], ...]  # node id and resources
