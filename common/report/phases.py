"""Where a run's wall-clock time went, read from its timeline."""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from itertools import groupby, zip_longest

from gputrim.common.decide.watch import is_stuck
from gputrim.common.records.runs import Series, Timeline

_QUIET_BELOW = 0.005
HUNG_AFTER_S = 600


class Phase(StrEnum):
    STARTING = "starting"  # before the first kernel
    WORKING = "working"
    WAITING = "waiting"  # the gaps between kernels
    IDLE = "idle"
    HUNG = "hung"
    NOT_MEASURED = "not_measured"


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def mean_series(each: Iterable[Series]) -> Series:
    return tuple(mean(step) for step in zip_longest(*each))


def peak_series(each: Iterable[Series]) -> Series:
    steps = zip_longest(*each)
    return tuple(max((v for v in step if v is not None), default=None) for step in steps)


def hung_steps(timeline: Timeline, position: int) -> set[int]:
    """Long spells in which the card spun on a kernel and the job counted no work."""
    gpu = timeline.gpus[position]
    counted = {step for step, rate in enumerate(timeline.host.get("work_per_s", ())) if rate}
    stuck = [
        step not in counted and is_stuck(dict(zip(gpu, values, strict=True)))
        for step, values in enumerate(zip_longest(*gpu.values()))
    ]
    hung: set[int] = set()
    for spins, steps in groupby(range(len(stuck)), stuck.__getitem__):
        spell = list(steps)
        if spins and len(spell) * timeline.step_s >= HUNG_AFTER_S:
            hung.update(spell)
    return hung


def hung_share(timeline: Timeline, position: int) -> float:
    """Of the time for which that card was measured."""
    if position >= len(timeline.gpus) or not (hung := hung_steps(timeline, position)):
        return 0.0
    return len(hung) / sum(busy is not None for busy in timeline.gpus[position]["busy"])


def gpu_phases(timeline: Timeline, position: int) -> list[Phase]:
    """A step in which any kernel ran is WORKING here; `split` sets its gaps apart."""
    busy = timeline.gpus[position].get("busy", ())
    hung = hung_steps(timeline, position)
    active = [value is not None and value >= _QUIET_BELOW for value in busy]
    first = active.index(True) if any(active) else 0

    def phase(step: int) -> Phase:
        if busy[step] is None:
            return Phase.NOT_MEASURED
        if active[step]:
            return Phase.HUNG if step in hung else Phase.WORKING
        return Phase.STARTING if step < first else Phase.IDLE

    return [phase(step) for step in range(len(busy))]


def job_phases(cards: Sequence[Sequence[Phase]]) -> list[Phase]:
    """The job is working while any of its cards is, and idle only when all are known to be."""
    order = (Phase.WORKING, Phase.HUNG, Phase.NOT_MEASURED, Phase.STARTING, Phase.IDLE)
    measured = [card for card in cards if any(phase is not Phase.NOT_MEASURED for phase in card)]
    steps = zip_longest(*measured or cards, fillvalue=Phase.NOT_MEASURED)
    phases = [min(step, key=order.index) for step in steps]
    if Phase.WORKING in phases:  # a card that joins in late does not make a later pause a start
        first = phases.index(Phase.WORKING)
        phases[first:] = [Phase.IDLE if p is Phase.STARTING else p for p in phases[first:]]
    return phases


def split(
    phases: Sequence[Phase], busiest: Series, step_s: float, runtime_s: float
) -> dict[Phase, float]:
    """Seconds in each phase. They add up to the runtime."""
    seconds = dict.fromkeys(Phase, 0.0)
    for step, (phase, busy) in enumerate(zip(phases, busiest, strict=True)):
        length_s = max(min(step_s, runtime_s - step * step_s), 0)
        gaps_s = length_s * (1 - min(busy or 0, 1)) if phase is Phase.WORKING else 0
        seconds[phase] += length_s - gaps_s
        seconds[Phase.WAITING] += gaps_s
    seconds[Phase.NOT_MEASURED] += max(runtime_s - len(phases) * step_s, 0)
    return seconds
