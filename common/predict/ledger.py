"""What a group of runs has shown about its needs."""

from statistics import median

from gputrim.common.predict.lesson import Lesson, Peak
from gputrim.common.predict.tally import WINDOW, Tally
from gputrim.common.records.runs import Run, Usage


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

    def learn(self, run: Run, lesson: Lesson, runs_to_relearn: int) -> None:
        job, peak = run.job, lesson.gpu_memory
        self.runs += 1
        if lesson.failure:
            self._failure, self._runs_to_relearn = lesson.failure, runs_to_relearn
        if run.usage:
            self._note_flags(run.usage)
        if lesson.covered:
            self.last_run_at = job.ended_at
        if peak:
            _note_peak(self.gpu_memory_mib, peak)
        if lesson.host_memory:
            _note_peak(self.host_memory_mib, lesson.host_memory)
        if lesson.cards_used is not None:
            self.gpus_used.add(lesson.cards_used, exact=lesson.own_need)
        if lesson.busy is not None:
            self.busy.add(lesson.busy, exact=lesson.alone)
        if lesson.cpu_cores is not None:
            self.cpu_cores.add(lesson.cpu_cores, exact=lesson.alone)
        # Replaced, not changed, since another thread may be reading them.
        if lesson.alone and (gpu_type := job.held.gpu_type):
            times = (*self._runtimes_by_type_s.get(gpu_type, ())[-4:], job.runtime_s or 0)
            self._runtimes_by_type_s = self._runtimes_by_type_s | {gpu_type: times}
        if peak and peak.exact:
            self._runs_to_relearn = max(0, self._runs_to_relearn - 1)
            if lesson.card_mib and peak.mib:
                self._peak_by_card_mib = self._peak_by_card_mib | {lesson.card_mib: peak.mib}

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

    def _scales_with_card(self) -> bool:
        """It took about the same part of a small card and of a large one."""
        peaks = self._peak_by_card_mib
        if len(peaks) < 2:
            return False
        small, large = min(peaks), max(peaks)
        growth, room = peaks[large] / peaks[small], large / small
        return room >= 1.25 and growth >= 1 + 0.7 * (room - 1)


def _note_peak(tally: Tally, peak: Peak) -> None:
    if peak.is_basis or (tally.seen and peak.mib > tally.highest):
        tally.add(peak.mib, exact=peak.exact)
