"""The figures that a diagnosis weighs, taken while the job worked and on the cards that it used.

Means over the whole run would blur a slow start, an unused card and a starved loop into one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gputrim.common.records.runs import Run, Series, Timeline
from gputrim.common.report.phases import Phase, gpu_phases, job_phases, mean, peak_series, split

_GPU_SIGNALS = (
    "busy",
    "sm_activity",
    "sm_occupancy",
    "tensor_activity",
    "memory_bandwidth",
    "memory_busy",
    "power_share",
    "throttled",
    "pcie_mib_s",
    "nvlink_mib_s",
)
_FEWEST_STEPS = 3
_HOST_SIGNALS = ("cpu_cores", "io_mib_s", "network_mib_s")


@dataclass(frozen=True, slots=True, kw_only=True)
class Signals:
    means: Mapping[str, float]  # by series; one that was not measured is absent
    used_gpus: int
    unused: tuple[int, ...]  # positions of the cards that were watched and never ran a kernel
    seconds: Mapping[Phase, float]
    phases: Sequence[Phase] = ()  # one for each step
    too_short: bool = False  # so few samples may all have missed the work

    def share(self, *phases: Phase) -> float:
        """Of the time that was measured."""
        measured_s = sum(self.seconds.values()) - self.seconds[Phase.NOT_MEASURED]
        return sum(self.seconds[phase] for phase in phases) / measured_s if measured_s > 0 else 0.0

    @property
    def is_enough(self) -> bool:
        return self.coverage >= 0.5 and not self.too_short

    @property
    def coverage(self) -> float:
        total_s = sum(self.seconds.values())
        return 1 - self.seconds[Phase.NOT_MEASURED] / total_s if total_s else 0.0


def signals_of(run: Run, timeline: Timeline | None, runtime_s: float) -> Signals:
    gpus = run.usage.gpus if run.usage else ()
    unused = tuple(
        position
        for position, gpu in enumerate(gpus)
        if (gpu.mean_busy if gpu.peak_busy is None else gpu.peak_busy) == 0
        and (not gpu.measured_s or gpu.measured_s >= runtime_s / 2)
    )
    used = [position for position, gpu in enumerate(gpus) if gpu.mean_busy or gpu.peak_busy]
    if timeline is None:
        return _from_summary(run, used, unused, runtime_s)

    cards = [gpu_phases(timeline, position) for position in range(len(timeline.gpus))]
    phases = job_phases(cards)
    means = {
        name: mean(
            value
            for gpu, card in zip(timeline.gpus, cards, strict=True)
            for value in _while_working(gpu.get(name, ()), card)
        )
        for name in _GPU_SIGNALS
    }
    for name in _HOST_SIGNALS:
        means[name] = mean(_while_working(timeline.host.get(name, ()), phases))
    busiest = peak_series(gpu.get("busy", ()) for gpu in timeline.gpus)
    too_short = len(phases) < _FEWEST_STEPS
    return Signals(
        means={name: value for name, value in means.items() if value is not None},
        used_gpus=len(used),
        unused=() if too_short else unused,
        seconds=split(phases, busiest, timeline.step_s, runtime_s),
        phases=phases,
        too_short=too_short,
    )


def _while_working(series: Series, phases: Sequence[Phase]) -> list[float | None]:
    return [value for value, phase in zip(series, phases, strict=False) if phase is Phase.WORKING]


def _from_summary(run: Run, used: list[int], unused: tuple[int, ...], runtime_s: float) -> Signals:
    """For an imported run, or one whose timeline has expired."""
    seconds = dict.fromkeys(Phase, 0.0)
    means = {}
    gpus = run.usage.gpus if run.usage else ()
    busiest = max(gpus, key=lambda gpu: gpu.mean_busy or 0, default=None)
    if busiest and busiest.mean_busy:
        measured_s = min(busiest.measured_s or runtime_s, runtime_s)
        seconds[Phase.WORKING] = measured_s * busiest.mean_busy
        seconds[Phase.IDLE] = min(busiest.idle_s, measured_s - seconds[Phase.WORKING])
        seconds[Phase.WAITING] = measured_s - sum(seconds.values())
        active = (seconds[Phase.WORKING] + seconds[Phase.WAITING]) / (measured_s or 1)
        means["busy"] = min((mean(gpus[at].mean_busy for at in used) or 0) / (active or 1), 1)
    elif unused and not used:
        seconds[Phase.IDLE] = runtime_s
    seconds[Phase.NOT_MEASURED] = max(runtime_s - sum(seconds.values()), 0)
    if run.usage and run.usage.mean_cpu_cores is not None:
        means["cpu_cores"] = run.usage.mean_cpu_cores
    return Signals(means=means, used_gpus=len(used), unused=unused, seconds=seconds)
