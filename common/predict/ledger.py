"""What a group of runs has shown about its needs, and which runs may show what."""

from statistics import median

from gputrim.common.config.predict import PredictSettings
from gputrim.common.predict.tally import WINDOW, Tally
from gputrim.common.records.jobs import Job, State
from gputrim.common.records.runs import GpuUsage, Run, Usage

_FAILURES = {
    State.FAILED: "failed",
    State.TIMEOUT: "reached its time limit",
    State.OUT_OF_GPU_MEMORY: "ran out of GPU memory",
    State.OUT_OF_HOST_MEMORY: "ran out of host memory",
}
_UNTOUCHED_MIB = 64  # less than any CUDA context


class Ledger:
    def __init__(self) -> None:
        self.gpu_memory_mib = Tally()
        self.host_memory_mib = Tally()
        self.busy = Tally()
        self.cpu_cores = Tally()
        self.gpus_used = Tally()
        self.runs = 0
        self.last_run_at: float | None = None
        self._failure = ""
        self._runs_to_relearn = 0
        # Each flag holds until the run with this number.
        self._pool_until = self._serving_until = self._ray_until = 0
        self._peak_by_card_mib: dict[int, int] = {}
        self._runtimes_by_type_s: dict[str, tuple[float, ...]] = {}

    def learn(self, run: Run, settings: PredictSettings) -> None:
        job, usage = run.job, run.usage
        evicted = usage is not None and usage.evicted
        failure = "overran its share of a card" if evicted else _FAILURES.get(job.state)
        if failure:
            self._failure, self._runs_to_relearn = failure, settings.min_runs
        self.runs += 1
        covered = usage is not None and usage.coverage >= settings.min_coverage
        whole = covered and job.state is State.COMPLETED and not failure
        # Neighbours slow a run down, and a trimmed one may have had its pool capped.
        alone = whole and usage is not None and not usage.shared
        own_need = alone and not job.trimmed
        for tally, mib, exact, ran_out in (
            (self.gpu_memory_mib, least_gpu_memory_mib(run), own_need, State.OUT_OF_GPU_MEMORY),
            (self.host_memory_mib, _least_host_memory_mib(run), own_need, State.OUT_OF_HOST_MEMORY),
        ):
            # A glimpse of a run is no basis for a bound, but it may raise one.
            if mib is not None and (
                covered or job.state is ran_out or (tally.seen and mib > tally.highest)
            ):
                tally.add(mib, exact=exact)
        if usage is None:
            return
        self._note_flags(usage)
        if not covered:
            return
        self.last_run_at = job.ended_at
        if (used := _cards_used(job, usage)) is not None:
            self.gpus_used.add(used, exact=own_need)
        if not usage.shared:
            self._note_pace(job, usage, exact=alone)
        if own_need and usage.peak_gpu_memory_mib is not None:
            self._runs_to_relearn = max(0, self._runs_to_relearn - 1)
            self._note_card(usage)

    @property
    def suspended(self) -> str | None:
        if not self._runs_to_relearn:
            return None
        return f"a recent run {self._failure} (good runs still needed: {self._runs_to_relearn})"

    @property
    def reserves_pool(self) -> bool:
        return self.runs < self._pool_until or self._scales_with_card()

    @property
    def serves_requests(self) -> bool:
        return self.runs < self._serving_until

    @property
    def hosts_ray(self) -> bool:
        return self.runs < self._ray_until

    @property
    def runtime_by_gpu_type_s(self) -> dict[str, float]:
        return {name: median(times) for name, times in self._runtimes_by_type_s.items()}

    def _note_flags(self, usage: Usage) -> None:
        if usage.reserves_pool:
            self._pool_until = self.runs + WINDOW
        if usage.serves_requests:
            self._serving_until = self.runs + WINDOW
        if usage.hosts_ray:
            self._ray_until = self.runs + WINDOW

    def _note_pace(self, job: Job, usage: Usage, *, exact: bool) -> None:
        if means := [gpu.mean_busy for gpu in usage.gpus if gpu.mean_busy is not None]:
            self.busy.add(max(means), exact=exact)
        if usage.mean_cpu_cores is not None:
            self.cpu_cores.add(usage.mean_cpu_cores, exact=exact)
        if exact and (gpu_type := job.held.gpu_type) and job.runtime_s is not None:
            times = (*self._runtimes_by_type_s.get(gpu_type, ())[-4:], job.runtime_s)
            self._runtimes_by_type_s = self._runtimes_by_type_s | {gpu_type: times}

    def _note_card(self, usage: Usage) -> None:
        card = max(usage.gpus, key=lambda gpu: gpu.peak_memory_mib or 0)
        if card.memory_total_mib and card.peak_memory_mib:
            latest = {card.memory_total_mib: card.peak_memory_mib}
            self._peak_by_card_mib = self._peak_by_card_mib | latest

    def _scales_with_card(self) -> bool:
        """It took about the same part of a small card and of a large one."""
        peaks = self._peak_by_card_mib
        if len(peaks) < 2:
            return False
        small, large = min(peaks), max(peaks)
        growth, room = peaks[large] / peaks[small], large / small
        return room >= 1.25 and growth >= 1 + 0.7 * (room - 1)


def least_gpu_memory_mib(run: Run) -> int | None:
    """The peak that was seen or, for a run that ran out, the room that was not enough."""
    known = [run.usage.peak_gpu_memory_mib if run.usage else None]
    if run.job.state is State.OUT_OF_GPU_MEMORY:
        if run.job.held.is_share:
            known.append(run.job.held.gpu_memory_mib)
        elif run.usage:
            known += (gpu.memory_total_mib for gpu in run.usage.gpus)
    return max((mib for mib in known if mib is not None), default=None)


def _least_host_memory_mib(run: Run) -> int | None:
    peak = run.usage.peak_host_memory_mib if run.usage else None
    if run.job.state is State.OUT_OF_HOST_MEMORY:
        return max(peak or 0, run.job.held.host_memory_mib or 0) or None
    return peak


def _cards_used(job: Job, usage: Usage) -> int | None:
    if not usage.gpus or len(usage.gpus) < job.held.gpus:
        return None
    return sum(not _untouched(gpu) for gpu in usage.gpus)


def _untouched(gpu: GpuUsage) -> bool:
    """A card that was not measured counts as used."""
    no_memory = gpu.peak_memory_mib is not None and gpu.peak_memory_mib < _UNTOUCHED_MIB
    return no_memory and not (gpu.peak_busy or gpu.mean_busy)
