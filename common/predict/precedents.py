"""The site's latest runs as rows of numbers, and those of them that bear on a job."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_NONE = array("q")


class Precedents:
    """Rows are numbered as they come, and the oldest are overwritten. A group is a hash."""

    def __init__(self, width: int, capacity: int) -> None:
        self.count = self._oldest = 0
        self._capacity = capacity
        self._rows = np.zeros((capacity, width))
        self._ended_at = np.zeros(capacity)
        self._numbers: dict[int, array[int]] = {}

    def add(self, row: Sequence[float], ended_at: float, groups: Sequence[int]) -> None:
        place = self.count % self._capacity
        self._rows[place], self._ended_at[place] = row, ended_at
        for group in groups:
            if numbers := self._numbers.get(group):
                numbers.append(self.count)
            else:
                self._numbers[group] = array("q", [self.count])
        self.count += 1
        self._oldest = oldest = max(self.count - self._capacity, 0)
        if place == self._capacity - 1:
            self._numbers = {
                group: numbers[bisect_left(numbers, oldest) :]
                for group, numbers in self._numbers.items()
                if numbers[-1] >= oldest
            }

    def count_before(self, at: float) -> int:
        """What `count` was at that time."""
        split = self.count % self._capacity
        newer, older = self._ended_at[:split], self._ended_at[split:]
        if self.count < self._capacity or (split and newer[0] < at):
            return self.count - split + int(newer.searchsorted(at))
        return self._oldest + int(older.searchsorted(at))

    def latest(self, group: int, most: int, count: int) -> "array[int]":
        """The numbers of the group's last rows among the first `count`, oldest first."""
        numbers = self._numbers.get(group, _NONE)
        end = len(numbers) if count == self.count else bisect_left(numbers, count)
        found = numbers[end - most if end > most else 0 : end]
        if found and found[0] < self._oldest:
            return found[bisect_left(found, self._oldest) :]
        return found

    def cell(self, number: int, column: int) -> float:
        return self._rows.item(number % self._capacity, column)

    def rows(self, numbers: "array[int]") -> Array:
        return self._rows.take(np.frombuffer(numbers, np.int64) % self._capacity, axis=0)
