"""What a scheduler knows: requests, jobs and nodes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple


class State(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    TIMEOUT = "timeout"
    OUT_OF_GPU_MEMORY = "out_of_gpu_memory"
    OUT_OF_HOST_MEMORY = "out_of_host_memory"
    CANCELLED = "cancelled"
    INTERRUPTED = "interrupted"  # requeued, preempted, or its node failed


class Kind(StrEnum):
    BATCH = "batch"  # sbatch, a Ray job
    INTERACTIVE = "interactive"  # salloc, srun, a notebook
    TASK = "task"
    ACTOR = "actor"
    SERVICE = "service"  # answers requests: a Serve replica, an inference server
    RESERVATION = "reservation"  # a placement group


@dataclass(frozen=True, slots=True)
class Resources:
    """Totals over all of a job's nodes."""

    gpus: float = 0.0  # in cards: a quarter of one is 0.25
    gpu_type: str | None = None
    gpu_memory_mib: int | None = None  # set only for a share of one card
    cpus: float | None = None
    host_memory_mib: int | None = None
    nodes: int = 1
    time_limit_s: int | None = None

    @property
    def is_share(self) -> bool:
        return self.gpu_memory_mib is not None or 0 < self.gpus < 1


@dataclass(frozen=True, slots=True)
class Workload:
    """Keyed hashes that say "the same user running the same thing"."""

    key: str  # user, program and the arguments that change what it needs
    family: str  # user and program: its relatives, which support advice only


class Slot(NamedTuple):
    """One card that the scheduler gave to a job, in whole or in part."""

    node: str
    gpu_index: int  # the scheduler's number for it on that node


class RunKey(NamedTuple):
    """One attempt within a cluster. Ids are reused and requeued, so the start is part of it."""

    job_id: str
    started_at: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """One attempt, as the scheduler sees it: waiting, running or ended."""

    id: str  # the raw id; empty at submission
    user: str
    submitted_at: float
    requested: Resources  # what the owner asked for, before any trimming
    state: State = State.PENDING
    label: str = ""  # the id that people type, where it differs: "120_7"
    array_id: str | None = None  # shared by the tasks of an array or a sweep
    name: str = ""
    account: str = ""
    partition: str = ""
    qos: str = ""
    reservation: str = ""
    kind: Kind = Kind.BATCH
    workload: Workload | None = None
    granted: Resources | None = None  # what it holds or waits for, if not what it requested
    trimmed: bool = False  # gputrim made `granted` what it is
    is_rerun: bool = False  # this attempt follows a trimmed one that went wrong
    started_at: float | None = None
    ended_at: float | None = None
    slots: tuple[Slot, ...] = ()
    ticket: str | None = None  # links it to what was decided at submission, before it had an id
    pending_reason: str = ""
    blocked: bool = False  # pending, but not for want of resources: held, a dependency, a limit
    priority: int | None = None  # the scheduler's own, `priority_offset` included
    priority_offset: int = 0  # gputrim's current adjustment
    wants_checkpoint: bool = False  # it asked for a signal before it is stopped
    abandoned: bool = False  # Ray: the job that made it has ended
    holds_state: bool = False  # a Ray actor with a live owner or a name; part of a Slurm het job

    @property
    def held(self) -> Resources:
        return self.granted or self.requested

    @property
    def key(self) -> RunKey:
        return RunKey(self.id, self.started_at or 0.0)

    @property
    def display_id(self) -> str:
        return self.label or self.id

    @property
    def runtime_s(self) -> float | None:
        if self.started_at is None or self.ended_at is None:
            return None
        return self.ended_at - self.started_at


@dataclass(frozen=True, slots=True, kw_only=True)
class Node:
    """A node's cards of one type. A node with two types appears twice."""

    name: str
    gpu_type: str | None
    gpus: int
    gpu_memory_mib: int | None  # of one card
    free_gpus: int  # cards that nothing holds any part of
    cpus: float | None = None
    host_memory_mib: int | None = None
    partitions: tuple[str, ...] = ()
    shareable: bool = False
    available: bool = True  # not down or draining
    can_stop: bool = False  # paid for by the hour, and stopped once empty


@dataclass(frozen=True, slots=True)
class Account:
    """A node of the fair-share tree."""

    name: str
    parent: str | None = None
    weight: float = 1.0


@dataclass(frozen=True, slots=True)
class PriorityWeights:
    """The most points that each factor adds to a waiting job's priority."""

    age: int = 1000
    fair_share: int = 0
    job_size: int = 0
    max_age_s: float = 7 * 86400


@dataclass(frozen=True, slots=True, kw_only=True)
class Snapshot:
    at: float
    nodes: tuple[Node, ...] = ()
    running: tuple[Job, ...] = ()
    pending: tuple[Job, ...] = ()
    ended: tuple[Job, ...] = ()  # since the time asked for; repeats are harmless
    ended_complete: bool = True  # False when accounting did not answer: ask for them again
    accounts: Mapping[str, Account] = field(default_factory=dict)
    priority_weights: PriorityWeights | None = None  # None: priorities cannot be adjusted
