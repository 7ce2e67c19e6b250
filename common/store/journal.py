"""Every decision, written before it is carried out so that none is carried out twice."""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import Engine, bindparam, select, union

from gputrim.common.records.codec import decode, encode
from gputrim.common.records.decisions import Action, Decision, JournalEntry, Mode, Outcome
from gputrim.common.store.database import in_batches, insert
from gputrim.common.store.tables import decisions as table


def fingerprint(decision: Decision) -> str:
    job = decision.job
    # A pending job has no start, and its id may be an old one reused.
    attempt = job.started_at or job.submitted_at
    parts = (job.id or job.ticket, float(attempt), decision.policy, decision.action, decision.mode)
    text = "\0".join(map(str, (*parts, decision.occasion)))
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


class Journal:
    def __init__(self, engine: Engine, cluster: str) -> None:
        self._engine = engine
        self._cluster = cluster

    def claim(self, entries: Iterable[JournalEntry]) -> list[JournalEntry]:
        """Writes and returns the entries that are new, or that were skipped before."""
        unique = {fingerprint(entry.decision): entry for entry in entries}
        if not unique:
            return []
        rows = [self._row(mark, entry) for mark, entry in unique.items()]
        with self._engine.begin() as connection:
            statement = insert(connection, table)
            again = {name: statement.excluded[name] for name in ("at", "outcome", "record")}
            claiming = statement.on_conflict_do_update(
                table.primary_key, set_=again, where=table.c.outcome == Outcome.SKIPPED.value
            )
            claimed = set(connection.scalars(claiming.returning(table.c.fingerprint), rows))
        return [entry for mark, entry in unique.items() if mark in claimed]

    def settle(self, entries: Sequence[JournalEntry]) -> None:
        if not entries:
            return
        rows = [{"mark": fingerprint(e.decision), "result": e.outcome.value} for e in entries]
        this = table.update().filter_by(cluster=self._cluster, fingerprint=bindparam("mark"))
        with self._engine.begin() as connection:
            connection.execute(this.values(outcome=bindparam("result")), rows)

    def record(self, decisions: Iterable[Decision]) -> list[JournalEntry]:
        """Writes what has already happened elsewhere, as at submission. Returns what is new."""
        return self.claim(JournalEntry(d, _outcome_elsewhere(d)) for d in decisions)

    def submissions(self, tickets: Sequence[str]) -> Mapping[str, Decision]:
        """What was decided about these jobs before they had an id."""
        found = {}
        c = table.c
        with self._engine.connect() as connection:
            for batch in in_batches(tickets):
                query = select(c.cluster, c.job_id, c.ticket, c.record).where(c.ticket.in_(batch))
                for cluster, job_id, ticket, record in connection.execute(query):
                    if cluster == self._cluster and job_id is None:
                        found[ticket] = decode(Decision, record)
        return found

    def find(self, names: Collection[str], tickets: Collection[str] = ()) -> list[JournalEntry]:
        """Decisions about jobs with these ids or labels, and those submissions; oldest first."""
        c = table.c
        columns = select(c.at, c.cluster, c.outcome, c.record)
        queries = [columns.where(c.ticket.in_(tickets), c.job_id.concat("").is_(None))]
        for batch in in_batches(list(names)):
            queries += [columns.where(c.job_id.in_(batch)), columns.where(c.label.in_(batch))]
        with self._engine.connect() as connection:
            rows = sorted(map(tuple, connection.execute(union(*queries))))
        return [
            JournalEntry(decode(Decision, record), Outcome(outcome))
            for _, cluster, outcome, record in rows
            if cluster == self._cluster
        ]

    def _row(self, mark: str, entry: JournalEntry) -> dict[str, Any]:
        job = entry.decision.job
        return {
            "cluster": self._cluster,
            "fingerprint": mark,
            "at": entry.decision.at,
            "job_id": job.id or None,
            "label": job.label or None,
            "ticket": job.ticket,
            "action": entry.decision.action.value,
            "outcome": entry.outcome.value,
            "record": encode(entry.decision),
        }


def _outcome_elsewhere(decision: Decision) -> Outcome:
    acted = decision.mode is Mode.ENFORCE or decision.action is Action.LEAVE
    return Outcome.DONE if acted else Outcome.ADVISED
