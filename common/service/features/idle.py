"""Idle release in the service: watches every attempt, and remembers warnings across restarts."""

import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from prometheus_client import Gauge

from gputrim.common.decide.activity import Assessment, assess
from gputrim.common.decide.idle import Case, IdleState, review_idle
from gputrim.common.decide.watch import Watch
from gputrim.common.records.codec import decode, encode
from gputrim.common.records.decisions import Action, Decision, JournalEntry, Mode, Outcome
from gputrim.common.records.jobs import Kind, RunKey, Snapshot
from gputrim.common.records.samples import Moment
from gputrim.common.service.feature import Feature
from gputrim.common.service.features.keep import Keeps
from gputrim.common.store.journal import fingerprint

if TYPE_CHECKING:
    from gputrim.common.service.service import Service

log = logging.getLogger(__name__)

_STATE = "idle"


@dataclass(frozen=True, slots=True)
class _Saved:
    watches: tuple[tuple[RunKey, Watch], ...] = ()
    cases: tuple[tuple[RunKey, Case], ...] = ()
    releases: tuple[tuple[float, Mode], ...] = ()
    halted: bool = False
    outage: tuple[float, float] = (0.0, 0.0)


class IdleRelease(Feature):
    def __init__(self, service: "Service") -> None:
        super().__init__(service)
        self.assessments: Mapping[RunKey, Assessment] = {}
        self.idle_gpus: Mapping[RunKey, float] = {}
        self._settings = service.config.idle
        self._stored = service.store.get_state(_STATE) or encode(_Saved())
        saved = decode(_Saved, self._stored)
        self._watches = dict(saved.watches)
        self._state = IdleState(dict(saved.cases), saved.releases, saved.halted, saved.outage)
        self._unconfirmed: dict[RunKey, Case] = {}
        self._may_be_vacant: set[RunKey] = set()
        self._halted = Gauge(
            "gputrim_idle_release_halted",
            "1 while so many jobs fell silent together that none is warned or released.",
            registry=service.registry,
        )
        self._contradicted = Gauge(
            "gputrim_contradicted_jobs",
            "Running jobs whose GPU counters disagree on whether they are busy.",
            registry=service.registry,
        )
        service.tracker.listen(self._see)

    def decide(self, snapshot: Snapshot) -> Iterable[Decision]:
        self._assess(snapshot)
        keeps = self.service.feature(Keeps).current()
        review = review_idle(snapshot, self.assessments, keeps, self._state, self.service.config)
        self.idle_gpus = review.idle_gpus
        self._halted.set(review.state.halted)
        if review.state.halted and not self._state.halted:
            log.warning("many jobs fell silent together: idle release waits until that has passed")

        # A warning or a signal counts only once it is known to have gone out.
        cases = dict(review.state.cases)
        steps = (
            d.job.key for d in review.decisions if d.action in (Action.WARN, Action.CHECKPOINT)
        )
        self._unconfirmed = {key: cases[key] for key in steps}
        for key, case in self._unconfirmed.items():
            warned = case.warned if case.warned and case.warned.signalled_at else None
            cases[key] = replace(case, warned=warned and replace(warned, signalled_at=None))
        self._commit(replace(review.state, cases=cases))
        self._recall_signals([d for d in review.decisions if d.action is Action.CHECKPOINT])
        return review.decisions

    def decided(self, entries: Sequence[JournalEntry]) -> None:
        confirmed = {
            entry.decision.job.key: self._unconfirmed[entry.decision.job.key]
            for entry in entries
            if _went_out(entry)
        }
        if confirmed:
            self._commit(replace(self._state, cases={**self._state.cases, **confirmed}))

    def _recall_signals(self, signals: Sequence[Decision]) -> None:
        """One that was sent just before a crash is in the journal, and will not be sent again."""
        if marks := set(map(fingerprint, signals)):
            entries = self.service.store.journal.find([signal.job.id for signal in signals])
            self.decided([entry for entry in entries if fingerprint(entry.decision) in marks])

    def _see(self, moment: Moment) -> None:
        watch = self._watches.get(moment.key) or self._watches.setdefault(moment.key, Watch())
        watch.see(moment, self._settings, may_be_vacant=moment.key in self._may_be_vacant)

    def _assess(self, snapshot: Snapshot) -> None:
        settings, now = self._settings, snapshot.at
        watches = {job.key: self._watches.get(job.key) or Watch() for job in snapshot.running}
        self._watches = watches
        blind: set[str] = set()
        for job in snapshot.running:
            watch = watches[job.key]
            if job.kind is Kind.RESERVATION:
                watch.empty.see(
                    now, self.service.config.service.interval_s, False, settings.max_gap_s
                )
            elif job.kind is not Kind.INTERACTIVE and now - watch.found_at > settings.max_gap_s:
                blind.update(slot.node for slot in job.slots)
        # An salloc has no process between its steps. That is believed except on nodes where the
        # agent does not find the processes of batch jobs either.
        self._may_be_vacant = {
            job.key
            for job in snapshot.running
            if job.kind is Kind.INTERACTIVE and not any(slot.node in blind for slot in job.slots)
        }
        # Freshness goes by the clock: a snapshot that took minutes must not make samples look new.
        clock = max(now, time.time())
        self.assessments = {
            job.key: assess(job, watches[job.key], settings, clock) for job in snapshot.running
        }
        recently = now - settings.abandoned_after_s
        self._contradicted.set(sum((w.contradicted_at or 0) > recently for w in watches.values()))

    def _commit(self, state: IdleState) -> None:
        """Only watches of jobs that are not at work are kept: the others have nothing to lose."""
        watches = tuple(
            (key, self._watches[key])
            for key, seen in self.assessments.items()
            if seen.unused or seen.silent_s or key in state.cases
        )
        record = encode(
            _Saved(watches, tuple(state.cases.items()), state.releases, state.halted, state.outage)
        )
        if record != self._stored:
            self.service.store.put_state(_STATE, record)
        self._state, self._stored = state, record


def _went_out(entry: JournalEntry) -> bool:
    if entry.decision.action is Action.CHECKPOINT:
        return entry.outcome is not Outcome.SKIPPED  # it is never sent twice
    return entry.decision.action is Action.WARN and entry.outcome in (Outcome.DONE, Outcome.ADVISED)
