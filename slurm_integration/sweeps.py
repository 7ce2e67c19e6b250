"""Trims and restores jobs that are already waiting, as their siblings' results come in."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import TYPE_CHECKING

from gputrim.common.decide.rightsize import Terms
from gputrim.common.decide.sweep import sweep
from gputrim.common.records.decisions import Action, Decision
from gputrim.common.records.jobs import Job, Snapshot
from gputrim.common.service.feature import Feature
from gputrim.slurm_integration.commands import SlurmCommands
from gputrim.slurm_integration.gres import parse_gres
from gputrim.slurm_integration.marker import Marker, Stage, read_marker, write_marker
from gputrim.slurm_integration.submit.desk import draw_for
from gputrim.slurm_integration.submit.feature import SubmitFeature, rerunning_users
from gputrim.slurm_integration.submit.rewrite import minutes, shards_in, trimmed_marker

if TYPE_CHECKING:
    from gputrim.common.service.service import Service

_ONLY_AT_SUBMISSION = "that can be done only at submission"


class SweepFeature(Feature):
    def __init__(self, service: "Service") -> None:
        super().__init__(service)
        self._commands = SlurmCommands(service.config.slurm.bin_dir, service.config.slurm.conf)

    def decide(self, snapshot: Snapshot) -> Iterable[Decision]:
        rerunning = rerunning_users(snapshot)
        markers = cache(self._shareable)  # read only if some job is worth trimming
        ready = self.service.feature(SubmitFeature).can_share

        def terms_for(job: Job) -> Terms | None:
            if (
                not ready
                or job.user in rerunning
                or not (marker := markers().get(job.ticket or ""))
            ):
                return None
            return Terms(
                cannot_reduce=_ONLY_AT_SUBMISSION,
                cannot_retype=_ONLY_AT_SUBMISSION,
                max_time_limit_s=marker.max_time_limit_min and marker.max_time_limit_min * 60,
                time_limit_is_default=marker.default_time_limit_min is not None,
                # An array's first tasks are its controls.
                draw=1 if job.array_id else draw_for(marker.ticket),
            )

        return sweep(snapshot, self.service.history.forecast, terms_for, self.service.config)

    def _shareable(self) -> Mapping[str, Marker]:
        listed = self._commands.run("squeue", "-ah", "--states=PENDING", "-O", "admin_comment:")
        markers = filter(None, map(read_marker, listed.splitlines()))
        return {marker.ticket: marker for marker in markers if marker.max_shards}


def update_fields(
    decision: Decision, admin_comment: str, tres_per_node: str
) -> dict[str, str] | None:
    """What `scontrol update` must set on a pending job, unless it has changed meanwhile."""
    marker, given = read_marker(admin_comment), decision.resources
    if marker is None or marker.asked is None or marker.ticket != decision.job.ticket:
        return None
    if decision.action is Action.RESTORE:
        if not marker.trims(tres_per_node):
            return None
        restored = Marker(stage=Stage.SEEN, ticket=marker.ticket)
        fields = {"Gres": marker.asked, "TimeLimit": marker.time_limit_min}
        return _set(fields, admin_comment, restored)

    if given is None or marker.stage is not Stage.SEEN:
        return None
    if not 0 < shards_in(given) <= (marker.max_shards or 0):
        return None
    trimmed = trimmed_marker(marker, decision.job.requested, given)
    per_node = any(gres.name == "gpu" for gres in parse_gres(tres_per_node))
    fields = {
        "Gres": trimmed.given,
        "TresPerJob": None if per_node else "",
        "TimeLimit": trimmed.time_limit_min and minutes(given),
        "MinCPUsNode": marker.cpus,
        "MinMemoryNode": marker.memory_mib,
    }
    return _set(fields, admin_comment, trimmed)


def _set(fields: Mapping[str, str | int | None], comment: str, marker: Marker) -> dict[str, str]:
    named = {name: str(value) for name, value in fields.items() if value is not None}
    return named | {"AdminComment": write_marker(comment, marker)}
