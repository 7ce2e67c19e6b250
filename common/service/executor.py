"""The one place where decisions are carried out: journal first, then act, then tell the owner."""

import logging
import threading
from collections.abc import Iterable, Sequence

from prometheus_client import CollectorRegistry, Counter

from gputrim.common.records.decisions import Action, Decision, JournalEntry, Mode, Outcome
from gputrim.common.scheduler import Scheduler, SchedulerUnavailableError
from gputrim.common.service.notify import Notifier
from gputrim.common.store.journal import Journal, fingerprint

log = logging.getLogger(__name__)

_NOT_WORTH_A_MESSAGE = {Action.LEAVE, Action.PRIORITIZE, Action.ADMIT}
_MOST_REMEMBERED = 200_000


class Executor:
    def __init__(
        self,
        journal: Journal,
        scheduler: Scheduler,
        notifier: Notifier,
        registry: CollectorRegistry,
    ) -> None:
        self._journal = journal
        self._scheduler = scheduler
        self._notifier = notifier
        self._lock = threading.Lock()
        self._settled: set[str] = set()  # spares the store the repeats; the journal is the truth
        self._count = Counter(
            "gputrim_decisions",
            "Decisions, by what came of them.",
            ["policy", "action", "outcome"],
            registry=registry,
        )

    def execute(self, decisions: Iterable[Decision]) -> list[JournalEntry]:
        """If the journal cannot be written, this raises and nothing is done."""
        with self._lock:
            fresh = self._fresh(decisions)
            claimed = self._journal.claim(
                JournalEntry(d, _first_outcome(d)) for d in fresh.values()
            )
            started = [entry.decision for entry in claimed if entry.outcome is Outcome.STARTED]
            advised = [entry for entry in claimed if entry.outcome is Outcome.ADVISED]
            self._apply([e.decision for e in advised if e.decision.action is Action.REPORT])
            carried_out = self._apply(started)
            self._journal.settle(carried_out)
            skipped = {fingerprint(e.decision) for e in carried_out if e.outcome is Outcome.SKIPPED}
            self._settled |= fresh.keys() - skipped
        return self._announce(advised + carried_out)

    def record(self, decisions: Iterable[Decision]) -> list[JournalEntry]:
        """Journals what was carried out elsewhere, such as a rerun by the epilog."""
        with self._lock:
            fresh = self._fresh(decisions)
            recorded = self._journal.record(fresh.values())
            self._settled |= fresh.keys()
        return self._announce(recorded)

    def _fresh(self, decisions: Iterable[Decision]) -> dict[str, Decision]:
        if len(self._settled) > _MOST_REMEMBERED:
            self._settled.clear()
        marked = ((fingerprint(d), d) for d in decisions if d.mode is not Mode.OBSERVE)
        return {mark: decision for mark, decision in marked if mark not in self._settled}

    def _apply(self, decisions: Sequence[Decision]) -> list[JournalEntry]:
        if not decisions:
            return []
        try:
            outcomes = [
                Outcome.DONE if worked else Outcome.SKIPPED
                for worked in self._scheduler.apply(decisions)
            ]
        except SchedulerUnavailableError as error:
            # They may have taken effect, so they are never tried again.
            log.warning("%d decisions have an unknown outcome: %s", len(decisions), error)
            outcomes = [Outcome.STARTED] * len(decisions)
        return [JournalEntry(*pair) for pair in zip(decisions, outcomes, strict=True)]

    def _announce(self, entries: list[JournalEntry]) -> list[JournalEntry]:
        for entry in entries:
            self._count.labels(entry.decision.policy, entry.decision.action, entry.outcome).inc()
        self._notifier.tell(entry.decision for entry in entries if _is_news(entry))
        return entries


def _first_outcome(decision: Decision) -> Outcome:
    acts = decision.mode is Mode.ENFORCE and decision.action is not Action.LEAVE
    return Outcome.STARTED if acts else Outcome.ADVISED


def _is_news(entry: JournalEntry) -> bool:
    decision = entry.decision
    if entry.outcome is Outcome.ADVISED:
        return decision.action is Action.REPORT
    told_at_submission = decision.action is Action.TRIM and (
        not decision.job.id or decision.job.started_at is not None
    )
    return (
        entry.outcome is Outcome.DONE
        and decision.action not in _NOT_WORTH_A_MESSAGE
        and not told_at_submission
    )
