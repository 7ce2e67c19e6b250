"""Lets a job tell gputrim how much useful work it has done.

    from gputrim import progress
    progress.add(samples=len(batch))

The counts go to a few bytes of the process's own memory, which the node's agent reads. There is
no thread, socket or file to wait for. This module needs only the standard library, so it can be
copied into an environment that lacks gputrim.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
from typing import SupportsFloat

__all__ = ["add"]

# The agent looks for a memory file of this name, holding one double for each unit, among the
# descriptors that follow FIRST_DESCRIPTOR: a place that is cheap to check in every process.
UNITS = ("tokens", "samples", "requests", "steps", "epochs")
PAGE_NAME = "gputrim-progress"
PAGE_BYTES = 8 * len(UNITS)
FIRST_DESCRIPTOR = 900

_POSITIONS = {unit: position for position, unit in enumerate(UNITS)}
_SET_IN_A_CLUSTER = ("SLURM_JOB_ID", "RAY_RAYLET_PID", "RAY_JOB_ID")
_MFD_CLOEXEC = 1


def add(**amounts: SupportsFloat) -> None:
    """Count work just done: any of `tokens`, `samples`, `requests`, `steps` and `epochs`.

    It does nothing outside a Slurm job or a Ray worker, and never raises. Pass Python numbers:
    reading a tensor makes the caller wait for its GPU.
    """
    counts = _counts()
    if counts is None:
        return
    for unit, amount in amounts.items():
        try:
            number = float(amount)
            if 0 < number < math.inf:
                counts[_POSITIONS[unit]] += number
        except Exception:
            _complain_once(unit)


def memory_file() -> int:
    import ctypes  # conda's Python has no os.memfd_create

    descriptor: int = ctypes.CDLL(None).memfd_create(PAGE_NAME.encode(), _MFD_CLOEXEC)
    return descriptor


@functools.cache
def _counts() -> memoryview[float] | None:
    if not any(name in os.environ for name in _SET_IN_A_CLUSTER):
        return None
    try:
        import fcntl
        import mmap

        with os.fdopen(memory_file(), "r+b", buffering=0) as page:
            page.write(bytes(PAGE_BYTES))
            fcntl.fcntl(page, fcntl.F_DUPFD_CLOEXEC, FIRST_DESCRIPTOR)
            os.register_at_fork(after_in_child=_counts.cache_clear)  # a child counts on its own
            return memoryview(mmap.mmap(page.fileno(), PAGE_BYTES)).cast("d")
    except Exception:
        return None


@functools.cache
def _complain_once(unit: str) -> None:
    with contextlib.suppress(Exception):
        known = ", ".join(UNITS)
        print(f"gputrim: progress.add ignores {unit}=; give a number of {known}", file=sys.stderr)
