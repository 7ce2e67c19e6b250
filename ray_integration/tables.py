"""Rows of Ray's own tables, as plain values. Ids are in hex, and amounts are in Ray's units."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

Amounts = Mapping[str, float]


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


@dataclass(frozen=True, slots=True, kw_only=True)
class JobRow:
    id: str
    alive: bool
    metadata: Mapping[str, str]


@dataclass(frozen=True, slots=True, kw_only=True)
class GroupRow:
    id: str
    job_id: str
    name: str
    placed: bool
    created_at: float
    bundles: tuple[tuple[str, Amounts], ...]  # node id and resources
