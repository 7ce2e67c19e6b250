"""The service's queue of jobs: it takes each from its order to its end."""

import logging
import threading
import time
from collections import deque
from dataclasses import replace

from gputrim.common.errors import GputrimError
from gputrim.common.records.jobs import Job, Kind
from gputrim.ray_integration.admission import standby
from gputrim.ray_integration.admission.book import Book, Entry
from gputrim.ray_integration.admission.desk import Desk, job_of
from gputrim.ray_integration.admission.jobs import JobRefusedError, last_line, offer
from gputrim.ray_integration.admission.messages import JobOrder, Stage
from gputrim.ray_integration.private.dashboard import job_client
from gputrim.ray_integration.private.gcs import Gcs
from gputrim.ray_integration.tables import SubmissionRow

log = logging.getLogger(__name__)

_REMEMBER_ENDED_S = 3600
_PIN_EVERY_S = 3600
_RETRY_STANDBY_S = 60


def job_in(entry: Entry) -> Job:
    order = entry.order
    return job_of(order.tenant, order.id, Kind.BATCH, order.all_gpus, entry.at)


class JobQueue:
    """`lock` guards the desk, which says whose turn has come."""

    def __init__(self, gcs: Gcs, desk: Desk, lock: threading.RLock) -> None:
        self.handed_over: deque[tuple[Job, float]] = deque()  # each with when, to be journalled
        self.has_standby = False
        self._gcs, self._book, self._desk, self._lock = gcs, Book(gcs), desk, lock
        self._entries: dict[str, Entry] = {}
        self._is_loaded = False
        self._is_written = True
        self._handing = threading.Lock()  # so that no job is cancelled on its way to Ray
        self._pin_s = self._standby_s = 0.0  # when each is next due

    def beat(self) -> None:
        self._load()
        if self._book.beat():
            self._is_written = self.has_standby = False
        if not self._is_written:  # the head has restarted
            with self._lock:
                for entry in self._entries.values():
                    self._book.write(entry)
                self._is_written, self._standby_s = True, 0.0

    def find(self, job_id: str) -> Entry | None:
        self._load()
        return self._entries.get(job_id)

    def add(self, entry: Entry) -> None:
        self._gcs.dashboard_url()  # without one it could never start
        self._gcs.pin(entry.order.runtime_env)
        with self._lock:
            if not self.find(entry.order.id):
                self._save(entry)

    def cancel(self, job_id: str) -> None:
        with self._handing:
            entry = self._entries[job_id]
            row = self._gcs.submissions([job_id]).get(job_id)
            started = row and row.status != "PENDING" and not row.was_given_up
            if started or not entry.stage.is_waiting:
                raise GputrimError(
                    f"job {job_id} is not queued; `ray job stop` stops a running job"
                )
            self._save(replace(entry, stage=Stage.CANCELLED, ended_at=time.time()))
            if row:
                self._gcs.withdraw(job_id)

    def step(self) -> None:
        self._load()
        with self._lock:
            live = [entry.order for entry in self._entries.values() if entry.ended_at is None]
            admitted = set(self._desk.started)
        rows = self._gcs.submissions([order.id for order in live])
        for order in live:
            # Ray may also have it from the standby, or from a command that gave up on the service.
            if order.id in admitted or order.id in rows:
                with self._handing:
                    self._advance(self._entries[order.id], rows.get(order.id))
        if self._desk.queued:
            self._keep_standby()
        self._keep_house(live)

    def _advance(self, entry: Entry, row: SubmissionRow | None) -> None:
        now = time.time()
        if not entry.stage.is_waiting:
            if entry.ended_at is None and (row is None or row.has_ended):
                self._save(replace(entry, ended_at=now))
            return
        try:
            started = offer(job_client(self._gcs.dashboard_url()), entry.order, row)
        except JobRefusedError as error:
            changed = replace(entry, stage=Stage.REFUSED, reason=str(error), ended_at=now)
        except (OSError, RuntimeError) as error:
            changed = replace(entry, reason=f"Ray has not taken it yet: {last_line(error)}.")
        else:
            changed = replace(entry, stage=Stage.SUBMITTED if started else Stage.PENDING, reason="")
            if entry.stage is Stage.QUEUED and row is None:
                self.handed_over.append((job_in(entry), now))
        if changed != entry:
            self._save(changed)

    def _keep_standby(self) -> None:
        job_id = self._book.standby()
        row = self._gcs.submissions([job_id]).get(job_id)
        self.has_standby = bool(row and not row.has_ended)
        if not self.has_standby and time.monotonic() >= self._standby_s:
            if row and row.status == "FAILED":
                log.warning("the job queue's standby failed: %s", row.message)
            client = job_client(self._gcs.dashboard_url())
            standby.start(client, self._book.new_standby(), self._gcs.head())
            self.has_standby, self._standby_s = True, time.monotonic() + _RETRY_STANDBY_S

    def _keep_house(self, live: list[JobOrder]) -> None:
        if time.monotonic() < self._pin_s:
            return
        for order in live:
            self._gcs.pin(order.runtime_env)
        with self._lock:
            for job_id, entry in list(self._entries.items()):
                if entry.ended_at and time.time() - entry.ended_at > _REMEMBER_ENDED_S:
                    self._book.erase(job_id)
                    del self._entries[job_id]
        self._pin_s = time.monotonic() + _PIN_EVERY_S

    def _load(self) -> None:
        if not self._is_loaded:
            entries = self._book.entries()
            with self._lock:
                for entry in () if self._is_loaded else entries:
                    self._enter(entry)
                self._is_loaded = True

    def _save(self, entry: Entry) -> None:
        """The head first, so that nothing is promised that a restart would forget."""
        if not entry.stage.is_waiting:
            # Commands and environments may hold secrets, and are kept no longer than needed.
            order = replace(entry.order, entrypoint="", runtime_env={}, metadata={})
            entry = replace(entry, order=order)
        with self._lock:
            self._book.write(entry)
            self._enter(entry)

    def _enter(self, entry: Entry) -> None:
        job_id = entry.order.id
        self._entries[job_id] = entry
        self._desk.queued.pop(job_id, None)
        was_admitted = self._desk.started.pop(job_id, None)
        if entry.ended_at is None:
            waits = entry.stage is Stage.QUEUED and not was_admitted
            (self._desk.queued if waits else self._desk.started)[job_id] = job_in(entry)
