"""The cluster now: what is unallocated, and who wastes what is allocated."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from gputrim.common.config.root import Config
from gputrim.common.decide.activity import Activity
from gputrim.common.decide.supply import supply_of
from gputrim.common.records.jobs import Job, Node, Slot, Snapshot
from gputrim.common.records.samples import Moment


@dataclass(frozen=True, slots=True, kw_only=True)
class JobNow:
    job: Job
    activity: Activity | None
    busy: tuple[float | None, ...]  # of each card
    memory_mib: int | None  # on the fullest
    effective_gpus: float
    wasted_gpus: float
    not_measured_gpus: float
    wasted_per_hour: float | None
    simulated: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class TypeNow:
    gpu_type: str
    allocated_gpus: float
    unallocated_gpus: float
    unavailable_gpus: float  # on nodes that are down or draining, and not held
    waiting_gpus: float


@dataclass(frozen=True, slots=True, kw_only=True)
class TopReport:
    at: float
    currency: str
    types: tuple[TypeNow, ...]
    running_jobs: int
    pending_jobs: int
    effective_gpus: float
    wasted_gpus: float
    not_measured_gpus: float
    wasted_per_hour: float
    simulated: bool
    jobs: tuple[JobNow, ...]  # those that the caller may see, most waste first


def is_fresh(at: float, config: Config, now: float) -> bool:
    """Samples wait for the next look at the scheduler before they are attached to a job."""
    return now - at <= 2 * config.service.interval_s + 3 * config.agent.interval_s + 5


def job_now(
    job: Job, moments: Iterable[Moment], activity: Activity | None, config: Config, now: float
) -> JobNow:
    readings = {
        Slot(moment.node, gpu.gpu_index): gpu
        for moment in moments
        if is_fresh(moment.at, config, now)
        for gpu in moment.gpus
    }
    gpus = [readings.get(slot) for slot in job.slots or readings]
    busy = tuple(gpu.busy if gpu else None for gpu in gpus)
    known = [value for value in busy if value is not None]
    part = job.held.gpus / max(len(busy), job.held.gpus, 1)
    effective = 0.0 if activity is Activity.HUNG else sum(min(value, part) for value in known)
    wasted = max(part * len(known) - effective, 0)
    memory = [gpu.memory_mib for gpu in gpus if gpu and gpu.memory_mib is not None]
    return JobNow(
        job=job,
        activity=activity,
        busy=busy,
        memory_mib=max(memory, default=None),
        effective_gpus=effective,
        wasted_gpus=wasted,
        not_measured_gpus=job.held.gpus - part * len(known),
        wasted_per_hour=wasted * config.prices.per_hour(job.held.gpu_type) if known else None,
        simulated=any(gpu.simulated for gpu in readings.values()),
    )


def spare_gpus(snapshot: Snapshot) -> Mapping[Node, float]:
    """What nothing holds on each node, the rest of a shared card included."""
    taken: dict[Slot, float] = defaultdict(float)
    types = {}
    for job in snapshot.running:
        if job.held.is_share and job.slots:
            taken[job.slots[0]] += job.held.gpus
            types[job.slots[0]] = job.held.gpu_type
    spare = {node: float(node.free_gpus) for node in snapshot.nodes if node.gpus}
    by_name = defaultdict(list)
    for node in spare:
        by_name[node.name].append(node)
    for slot, share in taken.items():
        if nodes := by_name[slot.node]:
            node = next((node for node in nodes if node.gpu_type == types[slot]), nodes[0])
            spare[node] = min(spare[node] + max(1 - share, 0), node.gpus)
    return spare


def types_now(snapshot: Snapshot) -> tuple[TypeNow, ...]:
    nodes = defaultdict(list)
    for node, spare in spare_gpus(snapshot).items():
        nodes[node.gpu_type].append((node, spare))
    pools = supply_of(snapshot).pools
    return tuple(
        TypeNow(
            gpu_type=gpu_type or "",
            allocated_gpus=sum(node.gpus - spare for node, spare in alike),
            unallocated_gpus=sum(spare for node, spare in alike if node.available),
            unavailable_gpus=sum(spare for node, spare in alike if not node.available),
            waiting_gpus=sum(pool.waiting_gpus for pool in pools if pool.gpu_type == gpu_type),
        )
        for gpu_type, alike in sorted(nodes.items(), key=lambda item: item[0] or "")
    )


def worst_first(jobs: Iterable[JobNow]) -> list[JobNow]:
    return sorted(jobs, key=lambda now: (-(now.wasted_per_hour or 0), -now.job.held.gpus))


def top_report(
    snapshot: Snapshot, everyone: Sequence[JobNow], shown: Sequence[JobNow], currency: str
) -> TopReport:
    return TopReport(
        at=snapshot.at,
        currency=currency,
        types=types_now(snapshot),
        running_jobs=len(snapshot.running),
        pending_jobs=len(snapshot.pending),
        effective_gpus=sum(now.effective_gpus for now in everyone),
        wasted_gpus=sum(now.wasted_gpus for now in everyone),
        not_measured_gpus=sum(now.not_measured_gpus for now in everyone),
        wasted_per_hour=sum(now.wasted_per_hour or 0 for now in everyone),
        simulated=any(now.simulated for now in everyone),
        jobs=tuple(shown),
    )
