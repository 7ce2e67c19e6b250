"""How a run's GPU time is accounted for. Every report, total and metric rests on this.

allocated = effective + underused + idle + not measured, and wasted = underused + idle.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from gputrim.common.config.service import Prices
from gputrim.common.records.jobs import State
from gputrim.common.records.runs import GpuUsage, Run, Timeline
from gputrim.common.report.phases import hung_share

# A trimmed attempt that ends in any other way runs again, and its hours bought nothing.
_NOT_RERUN = (State.RUNNING, State.COMPLETED, State.CANCELLED)


class GpuTime(NamedTuple):
    """In cards for the mean over a run, and in card-seconds once multiplied by a time."""

    allocated: float = 0.0  # a share of a card counts as that share
    effective: float = 0.0  # a kernel ran, and the job was not hung
    underused: float = 0.0  # the gaps between kernels
    idle: float = 0.0  # whole samples in which nothing ran, or the job was hung
    freed: float = 0.0  # asked for, and trimmed away
    rerun: float = 0.0  # held by a trimmed attempt that had to run again

    def times(self, factor: float) -> "GpuTime":
        return GpuTime(*[part * factor for part in self])


@dataclass(frozen=True, slots=True, kw_only=True)
class Hours:
    allocated_gpu_hours: float
    effective_gpu_hours: float | None
    underused_gpu_hours: float | None
    idle_gpu_hours: float | None
    not_measured_gpu_hours: float
    freed_gpu_hours: float  # net of reruns
    rerun_gpu_hours: float
    cost: float
    wasted_cost: float | None
    freed_cost: float

    @property
    def wasted_gpu_hours(self) -> float:
        return (self.underused_gpu_hours or 0) + (self.idle_gpu_hours or 0)

    @property
    def efficiency(self) -> float | None:
        """The effective part of what was measured."""
        measured = self.allocated_gpu_hours - self.not_measured_gpu_hours
        if self.effective_gpu_hours is None or measured <= 0:
            return None
        return min(self.effective_gpu_hours / measured, 1)


def summed(times: Iterable[GpuTime]) -> GpuTime:
    return GpuTime(*map(sum, zip(*times, strict=True)))


def hours_of(seconds: GpuTime, priced: GpuTime) -> Hours:
    """`priced` holds the same card-seconds, each multiplied by its card's price for an hour."""
    time, money = seconds.times(1 / 3600), priced.times(1 / 3600)
    measured = time.effective + time.underused + time.idle
    known = measured > 1e-7  # sums that runs were taken out of again leave some dust
    return Hours(
        allocated_gpu_hours=time.allocated,
        effective_gpu_hours=time.effective if known else None,
        underused_gpu_hours=time.underused if known else None,
        idle_gpu_hours=time.idle if known else None,
        not_measured_gpu_hours=max(time.allocated - measured, 0),
        freed_gpu_hours=time.freed - time.rerun,
        rerun_gpu_hours=time.rerun,
        cost=money.allocated,
        wasted_cost=money.underused + money.idle if known else None,
        freed_cost=money.freed - money.rerun,
    )


def is_placeholder(prices: Prices) -> bool:
    return prices.model_fields_set.isdisjoint({"gpu_hour", "by_gpu_type"})


def runtime_s(run: Run, now: float) -> float:
    job = run.job
    if job.started_at is None:
        return 0.0
    return max((now if job.ended_at is None else job.ended_at) - job.started_at, 0.0)


def mean_cards(run: Run, timeline: Timeline | None, now: float) -> GpuTime:
    job, held = run.job, run.job.held.gpus
    effective = idle = measured = 0.0
    if run.usage and run.usage.gpus:
        gpus, elapsed_s = run.usage.gpus, runtime_s(run, now)
        part = held / max(len(gpus), math.ceil(held))
        for position, gpu in enumerate(gpus):
            if (busy := _mean_busy(gpu)) is None:
                continue
            covered = run.usage.coverage  # imported summaries have no samples to count
            quiet = float(busy == 0)
            if gpu.measured_s:
                covered = gpu.measured_s / max(elapsed_s, gpu.measured_s)
                quiet = max(quiet, gpu.idle_s / gpu.measured_s)
            hung = hung_share(timeline, position) if timeline else 0.0
            quiet = min(quiet + hung, 1)
            measured += covered * part
            idle += covered * part * quiet
            effective += covered * min(max(busy - hung, 0), part * (1 - quiet))
    lost = job.trimmed and job.state not in _NOT_RERUN
    return GpuTime(
        allocated=held,
        effective=effective,
        underused=max(measured - effective - idle, 0),
        idle=idle,
        freed=job.requested.gpus - held if job.trimmed and not lost else 0.0,
        rerun=held if lost else 0.0,
    )


def _mean_busy(gpu: GpuUsage) -> float | None:
    """A peak says nothing of the mean, unless it is zero."""
    return 0.0 if gpu.mean_busy is None and gpu.peak_busy == 0 else gpu.mean_busy
