"""The site's latest runs as rows of numbers, and those of them that bear on a job."""

from array import array
from bisect import bisect_left
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_NONE = array("q")


class Precedents:
    """Rows are numbered as they come, and the oldest are overwritten."""

    def __init__(self, width: int, capacity: int) -> None:
        self.count = 0
        self._capacity = capacity
        self._rows = np.zeros((capacity, width))
        self._ended_at = np.zeros(capacity)
        self._numbers: dict[int, array[int]] = {}

    def add(self, row: Sequence[float], ended_at: float, groups: Sequence[Hashable]) -> None:
        place = self.count % self._capacity
        self._rows[place], self._ended_at[place] = row, ended_at
        for group in map(hash, groups):
            self._numbers.setdefault(group, array("q")).append(self.count)
        self.count += 1
        if place == self._capacity - 1:
            oldest = self._oldest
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

    def latest(self, group: Hashable, most: int, count: int) -> "array[int]":
        """The numbers of the group's last rows among the first `count`, oldest first."""
        numbers = self._numbers.get(hash(group), _NONE)
        end = len(numbers) if count == self.count else bisect_left(numbers, count)
        found = numbers[max(end - most, 0) : end]
        if found and found[0] < self._oldest:
            return found[bisect_left(found, self._oldest) :]
        return found

    def row(self, number: int) -> list[float]:
        values: list[float] = self._rows[number % self._capacity].tolist()
        return values

    def rows(self, numbers: "array[int]") -> Array:
        return self._rows.take(np.frombuffer(numbers, np.int64) % self._capacity, axis=0)

    @property
    def _oldest(self) -> int:
        return max(self.count - self._capacity, 0)
