"""The job queue as Ray's head keeps it, beside its own jobs and their uploaded files.

There it outlives the service and needs no disk, and the standby can read it.
"""

import secrets
from dataclasses import dataclass

from gputrim.common.records.codec import decode, encode
from gputrim.ray_integration.admission.messages import JobOrder, Stage
from gputrim.ray_integration.private.gcs import Gcs

_ENTRIES, _PULSE, _STANDBY = "queue/", "pulse", "standby"


@dataclass(frozen=True, slots=True)
class Entry:
    order: JobOrder
    at: float
    stage: Stage = Stage.QUEUED
    reason: str = ""
    ended_at: float | None = None


class Book:
    def __init__(self, gcs: Gcs) -> None:
        self._gcs = gcs

    def entries(self) -> list[Entry]:
        """Oldest first."""
        entries = (decode(Entry, value) for value in self._gcs.get_all(_ENTRIES))
        return sorted(entries, key=lambda entry: entry.at)

    def write(self, entry: Entry) -> None:
        self._gcs.put(_ENTRIES + entry.order.id, encode(entry).encode())

    def erase(self, job_id: str) -> None:
        self._gcs.delete(_ENTRIES + job_id)

    def beat(self) -> bool:
        """Shows that the service lives. True if this head had never heard from it."""
        return self._gcs.put(_PULSE, secrets.token_bytes(8))

    def pulse(self) -> bytes | None:
        return self._gcs.get(_PULSE)

    def standby(self) -> str:
        """The id of the job that was last started as the standby."""
        return (self._gcs.get(_STANDBY) or b"").decode()

    def new_standby(self) -> str:
        job_id = f"gputrim_standby_{secrets.token_hex(4)}"
        self._gcs.put(_STANDBY, job_id.encode())
        return job_id
