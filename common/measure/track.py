"""Several series over one run, in bounded space: when the steps run out, they double."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from pydantic import ConfigDict

MOST_STEPS = 128
Row = Sequence[float | None]


@dataclass(slots=True)
class Track:
    __pydantic_config__ = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    step_s: float  # a power of two, so that any two tracks can be brought to the same step
    width: int
    peak_column: int  # this one keeps its highest value; the others keep their mean
    done: bytes = b""  # finished steps as 32-bit floats, NaN where nothing was measured
    sums: list[float] = field(default_factory=list)  # of the step under way
    counts: list[int] = field(default_factory=list)

    def add(self, from_s: float, to_s: float, row: Row) -> None:
        while to_s >= self.step_s * MOST_STEPS:
            self.double()
        last = int(to_s / self.step_s)
        for step in range(min(int(from_s / self.step_s) + 1, last), last + 1):
            self._move_to(step)
            for column, value in enumerate(row):
                if value is None:
                    continue
                if column == self.peak_column:
                    self.sums[column], self.counts[column] = max(self.sums[column], value), 1
                else:
                    self.sums[column] += value
                    self.counts[column] += 1

    def columns(self, step_s: float) -> list[list[float]]:
        values = array("f", self.done + self._current())
        columns = [values[column :: self.width].tolist() for column in range(self.width)]
        for _ in range(round(math.log2(step_s / self.step_s))):
            columns = [_halved(c, i == self.peak_column) for i, c in enumerate(columns)]
        return columns

    def double(self) -> None:
        *finished, current = list(zip(*self.columns(self.step_s * 2), strict=True)) or [()]
        self.step_s *= 2
        self.done = array("f", [value for row in finished for value in row]).tobytes()
        self.sums = [0.0 if math.isnan(value) else value for value in current]
        self.counts = [int(not math.isnan(value)) for value in current]

    def _move_to(self, step: int) -> None:
        row_bytes = 4 * self.width
        if self.sums and step <= len(self.done) // row_bytes:
            return
        self.done += self._current()
        skipped = step - len(self.done) // row_bytes
        self.done += array("f", [math.nan] * (self.width * skipped)).tobytes()
        self.sums, self.counts = [0.0] * self.width, [0] * self.width

    def _current(self) -> bytes:
        pairs = zip(self.sums, self.counts, strict=True)
        return array("f", [total / n if n else math.nan for total, n in pairs]).tobytes()


def _halved(values: list[float], keep_peak: bool) -> list[float]:
    merged = []
    for first, second in zip(values[::2], [*values[1::2], math.nan], strict=False):
        if math.isnan(first) or math.isnan(second):
            merged.append(second if math.isnan(first) else first)
        else:
            merged.append(max(first, second) if keep_peak else (first + second) / 2)
    return merged
