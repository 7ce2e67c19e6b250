"""What owners get without asking: a summary in each job's output, and a weekly digest."""

from typing import TYPE_CHECKING

from gputrim.common.records.decisions import Action, Decision, Mode, Policy
from gputrim.common.records.jobs import Snapshot
from gputrim.common.records.runs import Run
from gputrim.common.report.job import job_report
from gputrim.common.report.usage import GroupBy, UsageQuery
from gputrim.common.report.wording import digest, job_summary
from gputrim.common.service.feature import Feature
from gputrim.common.store.reports import read_usage

if TYPE_CHECKING:
    from gputrim.common.service.service import Service

WEEK_S = 7 * 86400
_FIRST_MONDAY_AT = 4 * 86400  # of Unix time
_DIGESTED_UNTIL = "digested_until"
_DIGESTS_PER_TICK = 20
_DIGEST_ROWS = 5


class Summaries(Feature):
    def __init__(self, service: "Service") -> None:
        super().__init__(service)
        self._ended: list[Run] = []
        self._digested_until = service.store.get_state(_DIGESTED_UNTIL) or 0.0
        self._owed: list[str] = []

    def run_closed(self, run: Run) -> None:
        if self.service.config.report.append_summary and run.usage:
            self._ended.append(run)

    def decide(self, snapshot: Snapshot) -> tuple[Decision, ...]:
        ended, self._ended = self._ended, []
        if ended:
            # Past the executor, which would also journal and mail one for every job.
            self.service.scheduler.apply([self._summary(run, snapshot.at) for run in ended])
        if self.service.config.report.weekly_digest:
            self._send_digests(snapshot.at - (snapshot.at - _FIRST_MONDAY_AT) % WEEK_S)
        return ()

    def _summary(self, run: Run, now: float) -> Decision:
        timeline = self.service.store.timeline(run.job.key)
        return Decision(
            policy=Policy.RIGHTSIZE,
            action=Action.REPORT,
            job=run.job,
            at=now,
            mode=Mode.ADVISE,
            reason=job_summary(job_report(run, timeline, self.service.config, now)),
            occasion="summary",
        )

    def _send_digests(self, until: float) -> None:
        store, config, since = self.service.store, self.service.config, until - WEEK_S
        if until > self._digested_until + WEEK_S / 2:
            week = read_usage(store, config, UsageQuery(by=GroupBy.USER, since=since, until=until))
            # Marked first: a restart may lose some digests, but never repeats one.
            store.put_state(_DIGESTED_UNTIL, until)
            self._digested_until = until
            self._owed = [
                row.name
                for row in week.rows
                if row.hours.wasted_gpu_hours > config.report.digest_above_gpu_hours
            ]
        users, self._owed = self._owed[:_DIGESTS_PER_TICK], self._owed[_DIGESTS_PER_TICK:]
        for user in users:
            query = UsageQuery(
                by=GroupBy.WORKLOAD, since=since, until=until, user=user, most_rows=_DIGEST_ROWS
            )
            self.service.notifier.send(user, *digest(read_usage(store, config, query)))
