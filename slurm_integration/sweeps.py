"""Trims and restores jobs that are already waiting, as their siblings' results come in."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING

from gputrim.common.decide.rightsize import Terms, notice
from gputrim.common.decide.sweep import sweep
from gputrim.common.records.decisions import Action, Decision, JournalEntry, Mode, Outcome, Policy
from gputrim.common.records.jobs import Job, Snapshot
from gputrim.common.service.feature import Feature
from gputrim.slurm_integration.client import JobRecord, squeue, text_of, time_of
from gputrim.slurm_integration.commands import SlurmCommands
from gputrim.slurm_integration.gres import count_by_type, parse_gres
from gputrim.slurm_integration.marker import Marker, Stage, read_marker, write_marker
from gputrim.slurm_integration.submit import obstacles
from gputrim.slurm_integration.submit.desk import draw_for
from gputrim.slurm_integration.submit.feature import SubmitFeature, rerunning_users
from gputrim.slurm_integration.submit.request import Per, Request
from gputrim.slurm_integration.submit.rewrite import (
    ONE_CPU_PER_TASK,
    asked_gres,
    minutes,
    trimmed_marker,
)
from gputrim.slurm_integration.submit.setting import Setting, setting_of

if TYPE_CHECKING:
    from gputrim.common.service.service import Service

_ONLY_AT_SUBMISSION = "that can be done only at submission"
# What an owner may have edited since, and a snapshot does not show: squeue's names and Lua's.
_EDITABLE = {
    "tres-per-node": Per.NODE,
    "tres-per-job": Per.JOB,
    "Feature": "features",
    "ReqNodes": "req_nodes",
    "Requeue": "requeue",
}


class SweepFeature(Feature):
    def __init__(self, service: "Service") -> None:
        super().__init__(service)
        self._commands = SlurmCommands(service.config.slurm.bin_dir, service.config.slurm.conf)
        self._untold: dict[str | None, str] = {}  # by ticket

    def decide(self, snapshot: Snapshot) -> Iterable[Decision]:
        return [*self._tell_owners(snapshot), *self._judge(snapshot)]

    def decided(self, entries: Sequence[JournalEntry]) -> None:
        settings = self.service.config.notify
        if settings.smtp_host or settings.webhook_file:
            return
        for entry in entries:
            if entry.decision.action is Action.TRIM and entry.outcome is Outcome.DONE:
                self._untold[entry.decision.job.ticket] = notice(entry.decision) or ""

    def _tell_owners(self, snapshot: Snapshot) -> Iterator[Decision]:
        """Where no mail is sent, a job that was trimmed while it waited is told once it runs."""
        live = {job.ticket for job in (*snapshot.running, *snapshot.pending)}
        self._untold = {ticket: line for ticket, line in self._untold.items() if ticket in live}
        for job in snapshot.running:
            if job.trimmed and (line := self._untold.get(job.ticket)):
                yield Decision(
                    policy=Policy.RIGHTSIZE,
                    action=Action.REPORT,
                    job=job,
                    at=snapshot.at,
                    mode=Mode.ENFORCE,
                    reason=line.removeprefix("gputrim: "),
                )

    def _judge(self, snapshot: Snapshot) -> Iterator[Decision]:
        rerunning = rerunning_users(snapshot)
        waiting = cache(self._waiting)  # asked for only if some job is worth trimming
        settings: dict[str, Setting] = {}

        def terms_for(job: Job) -> Terms | None:
            found = None if job.user in rerunning else waiting().get(job.id)
            if found is None or (setting := self._setting(job, *found)) is None:
                return None
            settings[job.id], marker = setting, found[0]
            return Terms(
                cannot_reduce=_ONLY_AT_SUBMISSION,
                cannot_retype=_ONLY_AT_SUBMISSION,
                max_time_limit_s=setting.max_time_s,
                time_limit_is_default=marker.default_time_limit_min == minutes(job.requested),
                draw=1 if job.array_id else draw_for(marker.ticket),  # an array has had controls
            )

        for decision in sweep(
            snapshot, self.service.history.forecast, terms_for, self.service.config
        ):
            given = decision.resources if decision.action is Action.TRIM else None
            if not (given and obstacles.against_result(settings[decision.job.id], given)):
                yield decision

    def _waiting(self) -> Mapping[str, tuple[Marker, Mapping[str, str], str]]:
        """By id, those that may be shared: the marker, editable fields and submitted partition."""
        columns = ("JobID", "admin_comment", "Deadline", *_EDITABLE)
        marked = [
            (row, read_marker(row["admin_comment"]))
            for row in squeue(self._commands, columns, "--states=PENDING")
            if time_of(row["Deadline"]) is None
        ]
        open_ = [(row, m) for row, m in marked if m and m.stage is Stage.SEEN and m.asked]
        submissions = self.service.store.journal.submissions(list({m.ticket for _, m in open_}))
        return {
            row["JobID"]: (
                marker,
                {name: text_of(row[column]) for column, name in _EDITABLE.items()},
                submissions[marker.ticket].job.partition,
            )
            for row, marker in open_
            if marker.ticket in submissions
        }

    def _setting(
        self, job: Job, marker: Marker, edited: Mapping[str, str], submitted_to: str
    ) -> Setting | None:
        """The job as it is now, under the site's rules as they are now, if it can be shared."""
        site = self.service.feature(SubmitFeature).site
        # The CPUs and memory that the marker keeps are the defaults of its first partition.
        if site is None or job.partition != submitted_to:
            return None
        asked = job.requested
        if marker.cpus and (asked.cpus or 0) > marker.cpus:
            return None
        fields = {
            "script": "",
            "user_name": job.user,
            "account": job.account,
            "partition": job.partition,
            "qos": job.qos,
            "reservation": job.reservation,
            "min_nodes": asked.nodes,
            "time_limit": minutes(asked),
            "cpus_per_task": marker.cpus or int(asked.cpus or 1),
            "min_mem_per_node": max(asked.host_memory_mib or 0, marker.memory_mib or 0),
        }
        request = Request.read({name: str(value) for name, value in fields.items()} | dict(edited))
        if not request.asks:
            return None
        setting = setting_of(request, *site)
        barred = obstacles.against_any_change(setting) or obstacles.against_sharing(setting)
        return None if barred or asked_gres(setting) != marker.asked else setting


def update_fields(decision: Decision, job: JobRecord) -> dict[str, str] | None:
    """What `scontrol update` must set on a pending job, unless it has changed meanwhile."""
    marker, given = job.marker, decision.resources
    if marker is None or given is None or marker.ticket != decision.job.ticket:
        return None
    if decision.action is Action.RESTORE:
        # The marker stays. A task that starts just now takes the new comment but not the new
        # GRES, and still needs its rerun.
        # It has the longer limit only if Slurm requeued it late in a run.
        lengthened = job.time_limit_s == (marker.longer_limit_min or 0) * 60
        fields = {"Gres": marker.asked, "TimeLimit": marker.time_limit_min if lengthened else None}
        return _set(fields, job.admin_comment, marker) if marker.trims(job.tres_per_node) else None

    if marker.stage is not Stage.SEEN or marker.asked is None:
        return None
    asked = decision.job.requested
    trimmed = trimmed_marker(marker, asked, given)
    fields = {
        "Gres": trimmed.given,
        "TresPerJob": None if count_by_type(parse_gres(job.tres_per_node), "gpu") else "",
        "TresPerTask": ONE_CPU_PER_TASK if marker.cpus and not marker.cpus_per_task else None,
        "CPUsPerTask": marker.cpus_per_task,
        "NumCPUs" if marker.cpus_per_task else "MinCPUsNode": marker.cpus,
        # Its owner may have raised this since.
        "MinMemoryNode": marker.memory_mib and max(marker.memory_mib, asked.host_memory_mib or 0),
    }
    return _set(fields, job.admin_comment, trimmed)


def _set(fields: Mapping[str, str | int | None], comment: str, marker: Marker) -> dict[str, str]:
    named = {name: str(value) for name, value in fields.items() if value is not None}
    return named | {"AdminComment": write_marker(comment, marker)}
