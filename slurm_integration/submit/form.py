"""All that follows from a job's options and script, whatever its arguments are.

The jobs of a sweep have one form, so it is worked out once for all of them.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from gputrim.common.decide.supply import Supply
from gputrim.common.records.jobs import Kind, Resources
from gputrim.slurm_integration.limits import Limits
from gputrim.slurm_integration.marker import Marker, Stage
from gputrim.slurm_integration.rules import Rules
from gputrim.slurm_integration.submit import obstacles
from gputrim.slurm_integration.submit.request import Request
from gputrim.slurm_integration.submit.rewrite import shareable_later, trim_edits
from gputrim.slurm_integration.submit.script import Hazards, find_hazards, read_directives
from gputrim.slurm_integration.submit.setting import setting_of

# Stands in a form's edits where each job's own ticket goes.
TICKET = "TICKET"
CLOSED_MARKER = str(Marker(stage=Stage.SEEN, ticket=TICKET))


class Form:
    def __init__(self, request: Request, rules: Rules, limits: Limits, supply: Supply) -> None:
        self.request = request
        self.directives = read_directives(request.text("script"))
        self.setting = setting = setting_of(request, rules, limits)
        self.user = request.text("user_name") or request.text("user_id")
        self.partition = ",".join(p.name for p in setting.partitions) or request.text("partition")
        is_batch = request.is_batch or request.number("het_job_offset") is not None
        self.kind = Kind.BATCH if is_batch else Kind.INTERACTIVE
        # A script that is given more GPUs or tasks than before may well use them.
        shape = f"{request.count} {request.nodes} {request.tasks} {request.text('het_job_offset')}"
        self.context = (request.text("work_dir"), shape)
        # Only the cards that its constraints leave it count as its choices.
        kinds = {(hardware.gpu_type or "").lower() for hardware in setting.hardware}
        pools = tuple(pool for pool in supply.pools if (pool.gpu_type or "").lower() in kinds)
        self.supply = replace(supply, pools=pools) if pools else supply
        self.cannot_change = obstacles.against_any_change(setting)
        self.cannot_share = self.cannot_change or obstacles.against_sharing(setting)
        self.cannot_retype = obstacles.against_retyping(setting)
        self._hazards: tuple[str, Hazards] | None = None
        self._trims: dict[Resources, dict[str, str] | str] = {}

    def hazards(self, argv: Sequence[str]) -> Hazards:
        arguments = " ".join(word for word in argv if not word.isdecimal())
        if self._hazards is None or self._hazards[0] != arguments:
            self._hazards = arguments, find_hazards(self.request.text("script"), arguments)
        return self._hazards[1]

    def trim(self, given: Resources) -> dict[str, str] | str:
        """The edits, or the reason against them."""
        if given not in self._trims:
            obstacle = obstacles.against_result(self.setting, given)
            self._trims[given] = obstacle or trim_edits(self.setting, given, TICKET)
        return self._trims[given]

    @cached_property
    def open_marker(self) -> str:
        """For a job that is left for now, and may be shared while it waits."""
        return str(shareable_later(self.setting, TICKET) or CLOSED_MARKER)
