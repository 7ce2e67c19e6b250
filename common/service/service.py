"""The control loop: look at the scheduler, fold samples, store runs, decide, act."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge
from sqlalchemy.exc import DBAPIError

from gputrim.common.config.root import Config
from gputrim.common.errors import GputrimError
from gputrim.common.predict.history import History
from gputrim.common.records.jobs import Snapshot
from gputrim.common.scheduler import Scheduler
from gputrim.common.service.executor import Executor
from gputrim.common.service.feature import Feature
from gputrim.common.service.learner import Learner
from gputrim.common.service.notify import Notifier
from gputrim.common.service.submissions import Submissions
from gputrim.common.service.tracker import Tracker
from gputrim.common.store.leadership import Leadership
from gputrim.common.store.store import Store

log = logging.getLogger(__name__)
F = TypeVar("F", bound=Feature)

_FOLD_EVERY_S = 1.0
_PRUNE_EVERY_S = 3600
_FORGET_NODES_AFTER_S = 2 * 86400  # an autoscaler never uses a name again


class AnotherServiceError(GputrimError):
    def __init__(self, cluster: str) -> None:
        super().__init__(f"another gputrim service is acting for cluster {cluster!r} in this store")


class Service:
    def __init__(
        self, config: Config, scheduler: Scheduler, features: Sequence[type[Feature]] = ()
    ) -> None:
        self.config = config
        self.scheduler = scheduler
        self.store = Store.open(config)
        self._leadership = Leadership(self.store)
        if not self._leadership.hold():
            self.store.close()
            raise AnotherServiceError(config.cluster)
        self._started_at, self._started_s = time.time(), time.monotonic()
        self._saved_s = self._pruned_s = self._started_s
        self.registry = CollectorRegistry()
        self.notifier = Notifier(config.notify)
        self.tracker = Tracker(self.store, config, self._started_at)
        self.executor = Executor(self.store.journal, scheduler, self.notifier, self.registry)
        self.snapshot = Snapshot(at=0)  # until the scheduler first answers
        self._learner = Learner(self.store, config.predict)
        self._submissions = Submissions(self.store.journal)
        self._errors = Counter(
            "gputrim_errors",
            "Steps of the control loop that failed.",
            ["step"],
            registry=self.registry,
        )
        self._tick_s = Gauge(
            "gputrim_tick_duration_seconds",
            "Time that the control loop's last pass took.",
            registry=self.registry,
        )
        self._last_error: dict[str, str] = {}
        self.features: list[Feature] = []
        for kind in features:
            self.features.append(kind(self))

    @property
    def history(self) -> History:
        return self._learner.history

    def feature(self, kind: type[F]) -> F:
        return next(feature for feature in self.features if isinstance(feature, kind))

    def run(self, stop: threading.Event) -> None:
        try:
            for feature in self.features:
                feature.start()
            next_tick_s = 0.0
            while not stop.is_set():
                if time.monotonic() >= next_tick_s:
                    next_tick_s = time.monotonic() + self.config.service.interval_s
                    self.tick()
                else:
                    with self._step("samples"):
                        self.tracker.fold(time.time())
                stop.wait(min(_FOLD_EVERY_S, max(next_tick_s - time.monotonic(), 0.02)))
        finally:
            self.close()

    def tick(self) -> None:
        with self._tick_s.time(), self._step("look"):
            if not self._leadership.hold():
                raise AnotherServiceError(self.config.cluster)
            self._learner.catch_up()
            since = self.tracker.ask_since(time.time())
            snapshot = self.snapshot = self._submissions.join(self.scheduler.snapshot(since))
            self.tracker.reconcile(snapshot)
            self.tracker.fold(time.time())
            with self._step("save"):
                due = time.monotonic() - self._saved_s >= self.config.service.save_interval_s
                self._save(snapshot.at, everything=due)
            for feature in self.features:
                with self._step(type(feature).__name__):
                    if entries := self.executor.execute(feature.decide(snapshot)):
                        feature.decided(entries)
            self.notifier.send_digests(time.monotonic())
            self._prune()

    def close(self) -> None:
        with self._step("save"):
            if self.snapshot.at and self._leadership.hold():
                self._save(self.snapshot.at, everything=True)
        for feature in self.features:
            with self._step(type(feature).__name__):
                feature.stop()
        self.notifier.close()
        self._leadership.release()
        self.store.close()

    def _save(self, now: float, *, everything: bool) -> None:
        finished = self.tracker.finished(now)
        self._learner.learn(finished)
        changes = self.tracker.changes(finished, everything=everything)
        self._learner.add_to(changes)
        self.store.save(changes)
        self.tracker.saved(changes)
        self._learner.saved(changes)
        if everything:
            self._saved_s = time.monotonic()
        for feature in self.features:
            with self._step(f"{type(feature).__name__}.run_closed"):
                for run in finished:
                    feature.run_closed(run)

    def _prune(self) -> None:
        if time.monotonic() - self._pruned_s < _PRUNE_EVERY_S:
            return
        self._pruned_s = time.monotonic()
        # A clock that jumps ahead must not expire the whole store.
        now = min(time.time(), self._started_at + self._pruned_s - self._started_s)
        keep = self.config.store
        self.store.prune(
            runs_before=now - keep.keep_runs_s, details_before=now - keep.keep_details_s
        )
        self.tracker.inbox.forget_nodes(silent_since=now - _FORGET_NODES_AFTER_S)

    @contextmanager
    def _step(self, name: str) -> Iterator[None]:
        """A failure is counted each time and logged when it is new; the loop goes on."""
        try:
            yield
        except AnotherServiceError:
            raise
        except Exception as error:
            self._errors.labels(name).inc()
            # A database error's own text quotes the statement, with users' data in it.
            cause = str(error.orig if isinstance(error, DBAPIError) else error)
            if self._last_error.get(name) != cause:
                expected = isinstance(error, GputrimError | DBAPIError | OSError)
                log.error("%s failed: %s", name, cause, exc_info=not expected)
            self._last_error[name] = cause
        else:
            if self._last_error.pop(name, None) is not None:
                log.info("%s works again", name)
