"""What one ended run may teach about the needs of those like it."""

from typing import NamedTuple

from gputrim.common.records.jobs import Job, State
from gputrim.common.records.runs import GpuUsage, Run, Usage

_FAILURES = {
    State.FAILED: "failed",
    State.TIMEOUT: "reached its time limit",
    State.OUT_OF_GPU_MEMORY: "ran out of GPU memory",
    State.OUT_OF_HOST_MEMORY: "ran out of host memory",
}
_UNTOUCHED_MIB = 64  # less than any CUDA context


class Peak(NamedTuple):
    mib: int  # what was seen or, for a run that ran out, the room that was not enough
    is_basis: bool  # otherwise it is a glimpse, which may only raise a bound
    exact: bool  # otherwise it is a lower bound


class Lesson(NamedTuple):
    failure: str | None
    covered: bool  # by enough samples
    alone: bool  # it completed, with its cards to itself
    own_need: bool  # and untrimmed, so that no pool was capped
    gpu_memory: Peak | None
    host_memory: Peak | None
    cards_used: int | None = None
    busy: float | None = None  # of the busiest card
    cpu_cores: float | None = None
    card_mib: int | None = None  # the size of the fullest card


def lesson_of(run: Run, min_coverage: float) -> Lesson:
    job, usage = run.job, run.usage
    gpus = usage.gpus if usage else ()
    failure = "overran its share of a card" if usage and usage.evicted else _FAILURES.get(job.state)
    covered = usage is not None and usage.coverage >= min_coverage
    shared = usage is not None and usage.shared
    alone = covered and job.state is State.COMPLETED and not failure and not shared
    own_need = alone and not job.trimmed

    peak_mib = card_mib = None
    used, credible, complete = 0, covered, own_need
    for gpu in gpus:
        mib = gpu.peak_memory_mib
        if mib is None:
            complete = False
        elif peak_mib is None or mib > peak_mib:
            peak_mib, card_mib = mib, gpu.memory_total_mib
        if mib is None or mib >= _UNTOUCHED_MIB:
            used += 1
        elif gpu.peak_busy or gpu.mean_busy:  # work without memory: one of the two is wrong
            used, credible = used + 1, False
    gpu_memory = _gpu_memory(job, gpus, peak_mib, credible, complete and credible)
    host_memory = _host_memory(job, usage, covered, own_need)
    if not usage or not covered:
        return Lesson(failure, covered, alone, own_need, gpu_memory, host_memory)
    return Lesson(
        failure,
        covered,
        alone,
        own_need,
        gpu_memory,
        host_memory,
        used if gpus and len(gpus) >= job.held.gpus else None,
        None if shared else _busiest(gpus, usage.coverage * (job.runtime_s or 0)),
        None if shared else usage.mean_cpu_cores,
        card_mib,
    )


def _gpu_memory(
    job: Job, gpus: tuple[GpuUsage, ...], peak_mib: int | None, is_basis: bool, exact: bool
) -> Peak | None:
    if job.state is not State.OUT_OF_GPU_MEMORY:
        return None if peak_mib is None else Peak(peak_mib, is_basis, exact)
    held = job.held
    rooms = [held.gpu_memory_mib] if held.is_share else [gpu.memory_total_mib for gpu in gpus]
    known = [mib for mib in (peak_mib, *rooms) if mib is not None]
    return Peak(max(known), is_basis=True, exact=False) if known else None


def _host_memory(job: Job, usage: Usage | None, is_basis: bool, exact: bool) -> Peak | None:
    peak_mib = usage.peak_host_memory_mib if usage else None
    if job.state is State.OUT_OF_HOST_MEMORY:
        peak_mib, is_basis = max(peak_mib or 0, job.held.host_memory_mib or 0) or None, True
    return None if peak_mib is None else Peak(peak_mib, is_basis, exact)


def _busiest(gpus: tuple[GpuUsage, ...], sampled_s: float) -> float | None:
    """Coverage counts samples of memory, and a card may have told its busy share in few of them.

    An imported figure comes with no time.
    """
    busiest = None
    for gpu in gpus:
        if 0 < gpu.measured_s < sampled_s / 2:
            return None
        if gpu.mean_busy is not None and (busiest is None or gpu.mean_busy > busiest):
            busiest = gpu.mean_busy
    return busiest
