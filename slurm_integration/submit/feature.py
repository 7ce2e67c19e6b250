"""The service's side of the submit process: starts it, keeps it informed, stores its decisions."""

import logging
import queue
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from sqlalchemy.exc import SQLAlchemyError

from gputrim.common.config.root import Config
from gputrim.common.decide.supply import supply_of
from gputrim.common.records.decisions import Decision, Mode
from gputrim.common.records.jobs import Snapshot
from gputrim.common.scheduler import SchedulerUnavailableError
from gputrim.common.service.feature import Feature
from gputrim.slurm_integration.commands import SlurmCommands
from gputrim.slurm_integration.limits import Limits, read_limits
from gputrim.slurm_integration.rules import Rules, read_rules
from gputrim.slurm_integration.submit.desk import View

if TYPE_CHECKING:
    from gputrim.common.service.service import Service

log = logging.getLogger(__name__)

_RULES_EVERY_LOOKS = 5
_MOST_UNSAVED = 100_000
_RETRY_S = 1.0
_HUNG_AFTER_LOOKS = 10


class SubmitFeature(Feature):
    def __init__(self, service: "Service") -> None:
        super().__init__(service)
        self._commands = SlurmCommands(service.config.slurm.bin_dir, service.config.slurm.conf)
        self.site: tuple[Rules, Limits] | None = None  # until Slurm first answers
        self._looks = 0
        self._child: _Child | None = None
        self._unsaved: queue.SimpleQueue[list[Decision] | None] = queue.SimpleQueue()
        self._saver = threading.Thread(target=self._save, name="submissions", daemon=True)
        self._can_store = True

    def start(self) -> None:
        self._saver.start()
        self._child = _Child(self.service.config, self._unsaved)

    def decide(self, snapshot: Snapshot) -> Iterable[Decision]:
        if self.site is None or self._looks % _RULES_EVERY_LOOKS == 0:
            self._read_site()
        self._looks += 1
        if self._child and not self._child.is_well():
            log.warning("the submit process has died or hung; starting another")
            self._child.close()
            self._child = _Child(self.service.config, self._unsaved)
        if self._child and self.site:
            view = View(
                rules=self.site[0],
                limits=self.site[1],
                supply=supply_of(snapshot),
                rerunning_users=rerunning_users(snapshot),
                can_store=self._can_store,
            )
            self._child.show(view)
        return ()

    def stop(self) -> None:
        if self._child:
            self._child.close()
            self._unsaved.put(None)
            self._saver.join(10)

    def _read_site(self) -> None:
        try:
            rules = read_rules(self._commands)
            self.site = rules, read_limits(self._commands, rules)
        except SchedulerUnavailableError:
            if self.site is None:
                raise

    def _save(self) -> None:
        """Keeps what the store does not take, and tries again. Meanwhile nothing is trimmed."""
        waiting: list[Decision] = []
        while True:
            batch: list[Decision] | None = []
            with suppress(queue.Empty):
                batch = self._unsaved.get(timeout=_RETRY_S if waiting else None)
            waiting += (batch or [])[: _MOST_UNSAVED - len(waiting)]
            if batch is not None and not self._unsaved.empty():
                continue
            try:
                # Observed decisions are not announced, but they name each job's workload.
                self.service.store.journal.record(d for d in waiting if d.mode is Mode.OBSERVE)
                self.service.executor.record(waiting)
                waiting, self._can_store = [], True
            except (SQLAlchemyError, OSError):
                if self._can_store:
                    log.warning("cannot store submissions; nothing is trimmed until that mends")
                self._can_store = False
            if batch is None:
                return


def rerunning_users(snapshot: Snapshot) -> frozenset[str]:
    """Slurm bills a rerun at the trimmed rate, so one user may have only so many of them."""
    return frozenset(job.user for job in (*snapshot.running, *snapshot.pending) if job.is_rerun)


class _Child:
    """Neither direction may block the control loop, so each has a thread."""

    def __init__(
        self, config: Config, decisions: "queue.SimpleQueue[list[Decision] | None]"
    ) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "gputrim.slurm_integration.submit.process"]
            self._process = subprocess.Popen(command, stdin=theirs.fileno())
        self._connection = Connection(self._socket.dup().detach())
        self._decisions = decisions
        self._unsent: queue.SimpleQueue[Config | View | None] = queue.SimpleQueue()
        self._unsent.put(config)
        self._threads = [threading.Thread(target=f, daemon=True) for f in (self._send, self._read)]
        for thread in self._threads:
            thread.start()

    def show(self, view: View) -> None:
        self._unsent.put(view)

    def is_well(self) -> bool:
        return self._process.poll() is None and self._unsent.qsize() < _HUNG_AFTER_LOOKS

    def close(self) -> None:
        self._unsent.put(None)
        self._socket.shutdown(socket.SHUT_WR)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._process.kill()
        self._process.wait()
        for thread in self._threads:
            thread.join()
        self._connection.close()
        self._socket.close()

    def _send(self) -> None:
        with suppress(OSError):
            while message := self._unsent.get():
                self._connection.send(message)

    def _read(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._decisions.put(self._connection.recv())
