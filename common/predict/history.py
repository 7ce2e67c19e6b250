"""Forecasts from the runs that have ended: the workload's own, else its relatives', else none."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter

from gputrim.common.config.predict import PredictSettings
from gputrim.common.predict.ledger import Ledger
from gputrim.common.predict.lesson import Lesson, lesson_of
from gputrim.common.predict.names import name_key
from gputrim.common.predict.recent import Recent
from gputrim.common.predict.runtime import RuntimeModel
from gputrim.common.predict.tally import Tally
from gputrim.common.predict.track_record import Margin, TrackRecord
from gputrim.common.records.forecasts import Basis, Estimate, Forecast
from gputrim.common.records.jobs import Job, State
from gputrim.common.records.runs import Origin, Run

_LEDGERS_PER_WORKLOAD = 3
_MEMORY_HEADROOM_MIB = 256  # small jobs vary by a context or a buffer, not by a factor
_BUSY_HEADROOM = 0.01
_IMPORTED = (Origin.JOBSTATS, Origin.SACCT)

_Sources = Sequence[tuple[Ledger, Basis]]
_Quantity = Callable[[Ledger], Tally]
_GPU_MEMORY: _Quantity = attrgetter("gpu_memory_mib")
_HOST_MEMORY: _Quantity = attrgetter("host_memory_mib")


class History:
    """One thread may learn while others ask for forecasts."""

    def __init__(self, settings: PredictSettings, runs: int = 1 << 18) -> None:
        """Runtimes are predicted from the latest `runs`."""
        self.track_record = TrackRecord(settings.miss_budget)
        self._settings = settings
        self.runtimes = RuntimeModel(runs)
        self._ledgers: Recent[Ledger] = Recent(settings.max_workloads * _LEDGERS_PER_WORKLOAD)
        self._has_imported = False
        # Half the budget, so that chance alone seldom takes the record over it.
        self._margins: dict[Hashable, Margin] = defaultdict(
            lambda: Margin(settings.memory_margin, settings.miss_budget / 2)
        )

    def learn(self, run: Run) -> None:
        """Runs must come in the order in which they ended."""
        self.learn_runtime(run)
        self.learn_needs(run)

    def learn_runtime(self, run: Run) -> None:
        job, usage = run.job, run.usage
        slowed = usage.shared if usage else job.held.is_share
        cut_short = job.state is State.INTERRUPTED or (
            job.trimmed and job.state is not State.COMPLETED
        )
        if not slowed and not cut_short:
            self.runtimes.learn(job)

    def learn_needs(self, run: Run) -> None:
        job, usage = run.job, run.usage
        sources = self._sources(job)
        if job.runtime_s is None or (usage is None and not sources):
            return
        lesson = lesson_of(run, self._settings.min_coverage)
        if sources:
            self._check_bounds(run, lesson, sources)
        imported = usage is not None and usage.origin in _IMPORTED
        self._has_imported |= imported
        for key in _imported_keys(job) if imported else _measured_keys(job):
            ledger = self._ledgers.get(key) or Ledger()
            ledger.learn(run, lesson, self._settings.min_runs)
            self._ledgers.put(key, ledger)

    def forecast(self, job: Job) -> Forecast:
        sources = self._sources(job)
        runtime, runtime_s = self.runtimes.predict(job), None
        if runtime and not runtime.newcomer:
            found = self._best(sources, attrgetter("busy"))
            basis = found[1] if found else Basis.RELATIVES
            runtime_s = Estimate(runtime.point_s, runtime.bound_s, runtime.runs, basis)
        runs_to_limit = bool(runtime_s and runtime and runtime.limit_chance > 0.5)
        if not sources:
            return Forecast(runtime_s=runtime_s, runs_to_limit=runs_to_limit)
        nearest, basis = sources[0]
        own = nearest if basis is Basis.OWN_RUNS else None
        return Forecast(
            runtime_s=runtime_s,
            gpu_memory_mib=self._memory(sources, _GPU_MEMORY),
            host_memory_mib=self._memory(sources, _HOST_MEMORY),
            busy=self._estimate(
                sources,
                attrgetter("busy"),
                lambda tally: min(1, tally.likely_ceiling() + _BUSY_HEADROOM),
            ),
            cpu_cores=self._estimate(sources, attrgetter("cpu_cores"), Tally.likely_ceiling),
            gpus_used=self._estimate(sources, attrgetter("gpus_used"), attrgetter("highest")),
            runtime_by_gpu_type_s=own.runtime_by_gpu_type_s if own else {},
            runs_to_limit=runs_to_limit,
            reserves_pool=nearest.reserves_pool,
            serves_requests=nearest.serves_requests,
            hosts_ray=nearest.hosts_ray,
            suspended=(own.suspended if own else None) or self.track_record.suspended,
            last_run_at=nearest.last_run_at,
        )

    def gpu_memory(self, job: Job) -> tuple[Estimate | None, bool]:
        """The GPU memory alone, and whether a trim could rest on it now."""
        sources = self._sources(job)
        if not (estimate := self._memory(sources, _GPU_MEMORY)):
            return None, False
        nearest = sources[0][0]
        stopped = nearest.suspended or nearest.reserves_pool or self.track_record.suspended
        return estimate, estimate.basis is Basis.OWN_RUNS and not stopped

    def _sources(self, job: Job) -> _Sources:
        """What is known, nearest first."""
        keys = _measured_keys(job) + (_imported_keys(job) if self._has_imported else ())
        return [(ledger, key[0]) for key in keys if (ledger := self._ledgers.get(key))]

    def _best(self, sources: _Sources, quantity: _Quantity) -> tuple[Tally, Basis] | None:
        """The nearest ledger that has seen this quantity. Too few own runs count as relatives."""
        for ledger, basis in sources:
            tally = quantity(ledger)
            if tally.seen:
                too_few = basis is Basis.OWN_RUNS and len(tally.exact) < self._settings.min_runs
                return tally, Basis.RELATIVES if too_few else basis
        return None

    def _estimate(
        self, sources: _Sources, quantity: _Quantity, bound: Callable[[Tally], float]
    ) -> Estimate | None:
        if not (found := self._best(sources, quantity)):
            return None
        tally, basis = found
        return Estimate(tally.typical, bound(tally), len(tally.values), basis)

    def _memory(self, sources: _Sources, quantity: _Quantity) -> Estimate | None:
        if not (found := self._best(sources, quantity)):
            return None
        tally, basis = found
        bound = _with_margin(tally.safe_ceiling(), self._margin(quantity, tally, basis))
        return Estimate(tally.typical, bound, len(tally.values), basis)

    def _margin(self, quantity: _Quantity, tally: Tally, basis: Basis) -> Margin:
        """Each kind of evidence has its own record, and so its own margin."""
        return self._margins[quantity, basis, len(tally.values) >= self._settings.min_runs]

    def _check_bounds(self, run: Run, lesson: Lesson, sources: _Sources) -> None:
        """Holds the bounds that stood before this run against what it used."""
        job, usage = run.job, run.usage
        gpu_mib = lesson.gpu_memory.mib if lesson.gpu_memory else None
        host_mib = usage.peak_host_memory_mib if usage else None
        ran_out = job.state is State.OUT_OF_GPU_MEMORY or (usage is not None and usage.evicted)
        missed = None
        for quantity, peak_mib in ((_GPU_MEMORY, gpu_mib), (_HOST_MEMORY, host_mib)):
            if peak_mib is None or not (found := self._best(sources, quantity)):
                continue
            tally, basis = found
            nearest = sources[0][0]
            if quantity is _GPU_MEMORY and nearest.reserves_pool:
                continue
            ceiling_mib, margin = tally.safe_ceiling(), self._margin(quantity, tally, basis)
            if quantity is _GPU_MEMORY and basis is Basis.OWN_RUNS and not nearest.suspended:
                missed = ran_out or peak_mib > _with_margin(ceiling_mib, margin)
            margin.observe((peak_mib - _MEMORY_HEADROOM_MIB) / max(ceiling_mib, 1))
        # A share that was really given is judged as it was, whatever has been learned since.
        share_mib = job.held.gpu_memory_mib
        if job.trimmed and share_mib is not None and missed is not None:
            missed = ran_out or (gpu_mib or 0) > share_mib
        if missed is not None and job.ended_at is not None:
            self.track_record.observe(job.ended_at, missed=missed)


def _with_margin(ceiling_mib: float, margin: Margin) -> float:
    return round(ceiling_mib * margin.factor + _MEMORY_HEADROOM_MIB)


_Key = tuple[Basis, Hashable]


def _measured_keys(job: Job) -> tuple[_Key, ...]:
    if job.workload is None:
        return ()
    return (Basis.OWN_RUNS, job.workload.key), (Basis.RELATIVES, job.workload.family)


def _imported_keys(job: Job) -> tuple[_Key, ...]:
    by_name = (Basis.IMPORTED, name_key(job))
    if job.workload is None:
        return (by_name,)
    return (Basis.IMPORTED, job.workload.key), (Basis.IMPORTED, job.workload.family), by_name
