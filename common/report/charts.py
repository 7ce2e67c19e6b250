"""Series as SVG paths, in a box of WIDTH by HEIGHT that a page stretches to fit."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TypeVar

from gputrim.common.records.runs import Series
from gputrim.common.units import format_duration

WIDTH, HEIGHT = 1000, 100
_TICK_STEPS_S = (1, 2, 5, 15, 30, 60, 120, 300, 900, 1800, 3600, 7200, 21600, 43200, 86400)
_MOST_TICKS = 7

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class TimeAxis:
    step_s: float
    length_s: float

    def x(self, step: int) -> float:
        return round(WIDTH * min(step * self.step_s / self.length_s, 1), 1)

    def ticks(self) -> list[tuple[float, str]]:
        """Each as a percentage of the width, with its label."""
        least_s = self.length_s / _MOST_TICKS
        whole_days_s = math.ceil(least_s / 86400) * 86400
        every_s = next((step_s for step_s in _TICK_STEPS_S if step_s >= least_s), whole_days_s)
        return [
            (round(100 * at_s / self.length_s, 2), format_duration(at_s) if at_s else "start")
            for at_s in range(0, math.ceil(self.length_s * 0.95), every_s)
        ]

    def spans(self, values: Sequence[T]) -> Iterator[tuple[float, float, T, int]]:
        """Where each stretch of equal values starts, its width, the value, and its first step."""
        for value, group in groupby(range(len(values)), values.__getitem__):
            steps = list(group)
            left = self.x(steps[0])
            yield left, round(self.x(steps[-1] + 1) - left, 1), value, steps[0]

    def path(self, series: Series, top: float, *, filled: bool) -> str:
        """A step for each value, and a break wherever nothing was measured."""
        pieces = []
        for known, stretch in groupby(enumerate(series), lambda step: step[1] is not None):
            if not known:
                continue
            steps = [(at, HEIGHT * (1 - min((value or 0) / top, 1))) for at, value in stretch]
            first_at, first_y = steps[0]
            pieces.append(f"M{self.x(first_at)} {HEIGHT if filled else first_y:.1f}")
            pieces += (f"V{y:.1f}H{self.x(at + 1)}" for at, y in steps)
            pieces.append(f"V{HEIGHT}Z" if filled else "")
        return "".join(pieces)


def highest(series: Series, at_least: float | None = None) -> float:
    return max(*(value or 0 for value in series), at_least or 0, 0) or 1
