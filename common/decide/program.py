"""A linear or integer program, written term by term and solved by HiGHS."""

import contextlib
import ctypes
import math
import os
import time
from collections.abc import Iterable, Iterator

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, linprog, milp
from scipy.sparse import csc_array

Terms = Iterable[tuple[int, float]]  # a row, and the coefficient in it


class Program:
    """Minimizes the cost of variables from zero up, under rows of the form `sum <= limit`."""

    def __init__(self) -> None:
        self._limits: list[float] = []
        self._costs: list[float] = []
        self._most: list[float] = []
        self._entries: list[tuple[int, int, float]] = []

    def row(self, limit: float = 0) -> int:
        self._limits.append(limit)
        return len(self._limits) - 1

    def variable(self, terms: Terms, cost: float = 0, most: float = math.inf) -> int:
        index = len(self._costs)
        self._costs.append(cost)
        self._most.append(most)
        self._entries.extend((row, index, factor) for row, factor in terms if factor)
        return index

    def relaxed(self) -> tuple[float, list[float], list[float]]:
        """With fractions allowed: the cost, the variables, and what each row's limit is worth."""
        result = linprog(
            self._costs, self._matrix(), self._limits, bounds=[(0, most) for most in self._most]
        )
        return result.fun, result.x.tolist(), (-result.ineqlin.marginals).tolist()

    def whole(self, deadline: float, gap: float) -> list[int] | None:
        """The best whole numbers found by the deadline, on the monotonic clock."""
        time_left_s = deadline - time.monotonic()
        if time_left_s <= 0:
            return None
        with _output_to_stderr():
            result = milp(
                self._costs,
                constraints=LinearConstraint(self._matrix(), ub=self._limits),
                integrality=1,
                bounds=Bounds(0, self._most),
                options={"time_limit": time_left_s, "mip_rel_gap": gap},
            )
        return None if result.x is None else [round(value) for value in result.x]

    def _matrix(self) -> csc_array:
        rows, columns, factors = zip(*self._entries, strict=True)
        places = np.array([rows, columns], dtype=np.int32)
        return csc_array((factors, tuple(places)), shape=(len(self._limits), len(self._costs)))


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Now and then HiGHS prints a line from C, whatever its options, which would spoil JSON."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(stdout, 1)
        os.close(stdout)
