"""The report on one job: what it asked for, used and cost, why, and what to change."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gputrim.common.config.root import Config
from gputrim.common.decide.supply import Pool
from gputrim.common.records.jobs import Job, State
from gputrim.common.records.runs import GpuUsage, Origin, Run, Series, Timeline
from gputrim.common.report.advice import Advice, Findings, advise, gpu_name
from gputrim.common.report.diagnosis import Diagnosis, diagnose
from gputrim.common.report.hours import (
    Hours,
    hours_of,
    is_placeholder,
    mean_cards,
    runtime_s,
    summed,
)
from gputrim.common.report.phases import Phase, mean_series, peak_series
from gputrim.common.report.request import request_line
from gputrim.common.report.signals import Signals, signals_of

_PRICED_PER = {"tokens": 1_000_000, "samples": 1_000_000, "requests": 1000, "steps": 1000}
_SAME_JOB_WITHIN_S = 86400  # a longer gap between attempts means that the number was reused
_MOST_OTHERS = 20


@dataclass(frozen=True, slots=True, kw_only=True)
class GpuReport:
    name: str
    usage: GpuUsage
    unused: bool
    busy: Series


@dataclass(frozen=True, slots=True, kw_only=True)
class Work:
    unit: str
    total: float
    per_s: float  # over the time in which the job was working
    priced_per: int
    cost: float  # of `priced_per` of them, idle time included


@dataclass(frozen=True, slots=True, kw_only=True)
class Layers:
    """One value for each step. GPU figures are means over the cards; memory is the fullest's."""

    step_s: float
    phases: tuple[Phase, ...]
    series: Mapping[str, Series]
    work_unit: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class OtherRun:
    id: str
    state: State
    started_at: float
    runtime_s: float
    hours: Hours


@dataclass(frozen=True, slots=True, kw_only=True)
class JobReport:
    job: Job
    at: float
    origin: Origin | None
    currency: str
    price_is_placeholder: bool
    queued_s: float
    runtime_s: float
    hours: Hours
    energy_kwh: float | None
    diagnosis: Diagnosis
    advice: tuple[Advice, ...]
    request: str | None  # the corrected sbatch line or Ray options
    gpus: tuple[GpuReport, ...]
    shared: bool
    reserves_pool: bool
    mean_cpu_cores: float | None
    peak_host_memory_mib: int | None
    seconds: Mapping[Phase, float]
    work: tuple[Work, ...]
    layers: Layers | None
    # Its other attempts, and the other tasks of an array that was asked for as a whole.
    other_runs: tuple[OtherRun, ...]  # the latest of them
    all_runs: int
    all_runs_hours: Hours | None


def pick_runs(name: str, runs: Sequence[Run]) -> tuple[Run, list[Run]]:
    """The run that `name` most likely means, and the others that belong with it, oldest first."""
    ordered = sorted(runs, key=lambda run: run.job.started_at or run.job.submitted_at)
    family = [ordered.pop()]
    earliest_at = family[0].job.submitted_at
    for run in reversed(ordered):
        left_at = run.job.ended_at or earliest_at
        if run.job.user == family[0].job.user and earliest_at - left_at <= _SAME_JOB_WITHIN_S:
            family.append(run)
            earliest_at = min(earliest_at, run.job.submitted_at)
    started = [run for run in family if run.job.started_at is not None] or family[:1]
    main = next((run for run in started if run.job.display_id == name), started[0])
    return main, [run for run in reversed(started) if run is not main]


def job_report(
    run: Run,
    timeline: Timeline | None,
    config: Config,
    now: float,
    *,
    others: Sequence[Run] = (),
    pools: Sequence[Pool] = (),
) -> JobReport:
    job, usage = run.job, run.usage
    gpus = usage.gpus if usage else ()
    if timeline and len(timeline.gpus) != len(gpus):
        timeline = None  # a running job gained a card between the two reads
    elapsed_s = runtime_s(run, now)
    hours = _hours([(run, timeline)], config, now)
    signals = signals_of(run, timeline, elapsed_s)
    diagnosis = diagnose(run, signals)
    advice: tuple[Advice, ...] = ()
    corrected = None
    if usage:
        findings = Findings(
            run=run,
            usage=usage,
            signals=signals,
            diagnosis=diagnosis,
            runtime_s=elapsed_s,
            cost=hours.cost,
            pools=[pool for pool in pools if pool.serves(job.partition)],
            config=config,
        )
        advice, corrected = advise(findings)
    energy_j = [gpu.energy_j for gpu in gpus if gpu.energy_j is not None]
    everything = [(run, timeline), *((other, None) for other in others)]
    return JobReport(
        job=job,
        at=now,
        origin=usage.origin if usage else None,
        currency=config.prices.currency,
        price_is_placeholder=is_placeholder(config.prices),
        queued_s=max((job.started_at or job.ended_at or now) - job.submitted_at, 0),
        runtime_s=elapsed_s,
        hours=hours,
        energy_kwh=sum(energy_j) / 3.6e6 if energy_j else None,
        diagnosis=diagnosis,
        advice=advice,
        request=request_line(config.scheduler, corrected, job.requested) if corrected else None,
        gpus=tuple(
            GpuReport(
                name=gpu_name(gpu, position),
                usage=gpu,
                unused=position in signals.unused,
                busy=timeline.gpus[position].get("busy", ()) if timeline else (),
            )
            for position, gpu in enumerate(gpus)
        ),
        shared=bool(usage and usage.shared),
        reserves_pool=bool(usage and usage.reserves_pool),
        mean_cpu_cores=usage.mean_cpu_cores if usage else None,
        peak_host_memory_mib=usage.peak_host_memory_mib if usage else None,
        seconds=signals.seconds,
        work=_work(usage.work, signals, elapsed_s, hours.cost) if usage else (),
        layers=_layers(timeline, signals) if timeline else None,
        other_runs=tuple(_other(other, config, now) for other in others[-_MOST_OTHERS:]),
        all_runs=len(everything),
        all_runs_hours=_hours(everything, config, now) if others else None,
    )


def _hours(runs: Sequence[tuple[Run, Timeline | None]], config: Config, now: float) -> Hours:
    seconds, priced = [], []
    for run, timeline in runs:
        seconds.append(mean_cards(run, timeline, now).times(runtime_s(run, now)))
        priced.append(seconds[-1].times(config.prices.per_hour(run.job.held.gpu_type)))
    return hours_of(summed(seconds), summed(priced))


def _other(run: Run, config: Config, now: float) -> OtherRun:
    return OtherRun(
        id=run.job.display_id,
        state=run.job.state,
        started_at=run.job.key.started_at,
        runtime_s=runtime_s(run, now),
        hours=_hours([(run, None)], config, now),
    )


def _work(
    totals: Mapping[str, float], signals: Signals, elapsed_s: float, cost: float
) -> tuple[Work, ...]:
    working_s = signals.seconds[Phase.WORKING] + signals.seconds[Phase.WAITING] or elapsed_s
    measured_cost = cost * (signals.coverage or 1)  # work is counted only while it is measured
    return tuple(
        Work(
            unit=unit,
            total=total,
            per_s=total / working_s,
            priced_per=_PRICED_PER.get(unit, 1),
            cost=measured_cost / total * _PRICED_PER.get(unit, 1),
        )
        for unit, total in totals.items()
        if total > 0 and working_s
    )


def _layers(timeline: Timeline, signals: Signals) -> Layers:
    series = {
        name: mean_series(gpu.get(name, ()) for gpu in timeline.gpus)
        for name in ("busy", "sm_activity", "tensor_activity")
    }
    series["memory_mib"] = peak_series(gpu.get("memory_mib", ()) for gpu in timeline.gpus)
    series |= timeline.host
    return Layers(
        step_s=timeline.step_s,
        phases=tuple(signals.phases),
        series={name: one for name, one in series.items() if any(v is not None for v in one)},
        work_unit=timeline.work_unit,
    )
