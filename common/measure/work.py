"""How much useful work a job does: what it counts itself, and what its inference server counts."""

import contextlib
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gputrim import progress
from gputrim.common.measure.finder import LocalJob
from gputrim.common.measure.inference_server import ServerWatch

_PAGE_LINK = f"/memfd:{progress.PAGE_NAME} (deleted)"
_COUNTS = struct.Struct(f"{len(progress.UNITS)}d")
_MOST_LOOKS = 4096  # descriptors of one job in one sample
_MOST_PAGES = 256
_MOST_PLAUSIBLE = 1e18
_FORGET_AFTER_S = 600

Counts = dict[str, float]  # running totals, by unit


@dataclass(slots=True)
class _Seen:
    at: float
    server: ServerWatch
    pages: dict[int, Counts]  # by inode


class WorkMeter:
    """A job is credited only with what is read from its own processes."""

    def __init__(self) -> None:
        self._jobs: dict[str, _Seen] = {}
        with os.fdopen(progress.memory_file(), "rb") as page:
            self._memory_mount = _mount_of(page.fileno())

    def rates(self, job: LocalJob, now: float) -> dict[str, float]:
        """Work a second since the last call for this job, in the units that it counts."""
        before = self._jobs.get(job.job_id)
        if before is None:
            self._jobs = {
                job_id: seen
                for job_id, seen in self._jobs.items()
                if now - seen.at < _FORGET_AFTER_S
            }
        server = before.server if before else ServerWatch(now)
        pages = dict(self._pages(job))
        served = server.gained(job.pids, now)
        # A page that one sample misses must not count from zero in the next.
        remembered = before.pages if before and len(before.pages) < _MOST_PAGES else {}
        self._jobs[job.job_id] = _Seen(now, server, remembered | pages)
        if before is None or now <= before.at:
            return {}
        gained: Counts = {}
        for inode, counts in pages.items():
            for unit, count in counts.items():
                earlier = before.pages.get(inode, {}).get(unit, 0)
                gained[unit] = gained.get(unit, 0) + max(count - earlier, 0)
        gained = served | gained  # a job that counts in both ways did the work once
        return {unit: gained[unit] / (now - before.at) for unit in progress.UNITS if unit in gained}

    def _pages(self, job: LocalJob) -> Iterator[tuple[int, Counts]]:
        looks = iter(range(_MOST_LOOKS))
        for pid in job.pids:
            # The first descriptor that is not open ends the search; so does the process's exit.
            with contextlib.suppress(OSError, struct.error):
                for offset, _ in enumerate(looks):
                    link = f"/proc/{pid}/fd/{progress.FIRST_DESCRIPTOR + offset}"
                    if os.readlink(link) == _PAGE_LINK:  # noqa: PTH115 (Path is three times slower)
                        yield self._read(link)

    def _read(self, link: str) -> tuple[int, Counts]:
        # The job can swap the descriptor at any moment, and the agent is root. O_PATH pins what
        # is there without opening it, so that only a memory file is ever read.
        pinned = os.open(link, os.O_PATH)
        try:
            held = Path(f"/proc/self/fd/{pinned}")
            if _mount_of(pinned) != self._memory_mount or str(held.readlink()) != _PAGE_LINK:
                raise PermissionError(link)
            with os.fdopen(os.open(held, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as page:
                counts = zip(progress.UNITS, _COUNTS.unpack(page.read(_COUNTS.size)), strict=True)
            plausible = {unit: count for unit, count in counts if 0 < count < _MOST_PLAUSIBLE}
            return os.fstat(pinned).st_ino, plausible
        finally:
            os.close(pinned)


def _mount_of(descriptor: int) -> bytes:
    details = Path(f"/proc/self/fdinfo/{descriptor}").read_bytes()
    return details.partition(b"mnt_id:")[2].partition(b"\n")[0]
