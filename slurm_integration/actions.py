"""Carries out decisions, each on exactly the attempt that it was made about."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from gputrim.common.records.decisions import Action, Decision
from gputrim.common.records.jobs import Job, RunKey, State
from gputrim.common.report.text import printable
from gputrim.common.scheduler import SchedulerUnavailableError
from gputrim.slurm_integration.accounting import sacct
from gputrim.slurm_integration.client import JobRecord, SlurmClient
from gputrim.slurm_integration.commands import SlurmRefusedError
from gputrim.slurm_integration.formats import parse_state
from gputrim.slurm_integration.safety.output import Output
from gputrim.slurm_integration.safety.rerun import rerun_late
from gputrim.slurm_integration.sweeps import update_fields

log = logging.getLogger(__name__)

_SIGNAL = re.compile(r"(?<!\S)--signal[= ]+[\"']?(?:([BR]{1,2}):)?(\w+)", re.IGNORECASE)
_DIRECTIVE = re.compile(r"^#SBATCH[^#\n]*", re.MULTILINE)
_MOST_SIGNALS = 10_000
_MESSAGES = (Action.REPORT, Action.WITHDRAW)


@dataclass(frozen=True, slots=True)
class WarningSignal:
    """What `--signal` asked for."""

    name: str
    to_shell: bool


class Actions:
    def __init__(self, client: SlurmClient) -> None:
        self._client = client
        # No listing shows `--signal`, so it is looked up only for a job that may be released.
        self.signals: dict[RunKey, WarningSignal] = {}

    def apply(self, decisions: Sequence[Decision]) -> list[bool]:
        job_ids = sorted({decision.job.id for decision in decisions})
        records = {record.id: record for record in self._client.queue(job_ids)}
        worked = [False] * len(decisions)
        alike: defaultdict[tuple[tuple[str, str], ...], list[int]] = defaultdict(list)
        last_words: list[tuple[JobRecord, str]] = []
        for place, decision in enumerate(decisions):
            record = records.get(decision.job.id)
            if record is None or not _is_unchanged(decision.job, record):
                continue
            if fields := _update_for(decision, record):
                alike[tuple(fields.items())].append(place)
                continue
            if decision.action in _MESSAGES and _has_left_output(record):
                last_words.append((record, decision.reason))
            try:
                worked[place] = self._act(decision, record)
            except SlurmRefusedError as error:
                log.info("Slurm refused to %s job %s: %s", decision.action, record.label, error)
        for settings, places in alike.items():
            jobs = [records[decisions[place].job.id] for place in places]
            for place, ok in zip(places, self._client.update(jobs, dict(settings)), strict=True):
                worked[place] = ok
        outputs = Output.of_each(self._client.commands, [record for record, _ in last_words])
        for record, reason in last_words:
            if output := outputs.get(record.id):
                output.append(_line(reason))
        return worked

    def _act(self, decision: Decision, record: JobRecord) -> bool:
        key, run = decision.job.key, self._client.commands.run
        running = record.state == "RUNNING"
        match decision.action:
            case action if action in _MESSAGES:
                self._tell(record, decision.reason)
            case Action.WARN if running:
                self._learn_signal(key, record)
                self._tell(record, decision.reason)
            case Action.CHECKPOINT if running and (signal := self.signals.get(key)):
                self._tell(record, decision.reason)
                shell = ["--batch"] if signal.to_shell else []
                run("scancel", f"--signal={signal.name}", *shell, record.label)
            case Action.RELEASE if running:
                if self._learn_signal(key, record):  # a restart made this service forget it
                    return False
                self._tell(record, decision.reason)
                run("scancel", "--state=RUNNING", record.label)
            case Action.RERUN:
                return rerun_late(self._client, record)
            case _:  # holding and admitting are left to Slurm's own limits
                return False
        return True

    def _tell(self, record: JobRecord, reason: str) -> None:
        """Best effort. Slurm writes to a running job's terminal or its error file."""
        try:
            if record.state == "RUNNING":
                self._client.commands.run("scontrol", "notify", record.id, _line(reason))
        except SlurmRefusedError as error:
            log.info("could not tell job %s: %s", record.label, error)

    def _learn_signal(self, key: RunKey, record: JobRecord) -> bool:
        """Whether the job turns out to have asked for one."""
        if key in self.signals:
            return False
        commands = self._client.commands
        options = []
        if record.is_batch:
            script = commands.run("scontrol", "write", "batch_script", record.id, "-")
            options += _DIRECTIVE.findall(script)
        with suppress(SchedulerUnavailableError):  # a warning must not wait for slurmdbd
            rows = sacct(commands, ("JobIDRaw", "SubmitLine"), f"--jobs={record.label}")
            options += [row["SubmitLine"] for row in rows if row["JobIDRaw"] == record.id]
        signal = parse_signal(" ".join(options))
        if signal:
            self.signals[key] = signal
            if len(self.signals) > _MOST_SIGNALS:
                del self.signals[next(iter(self.signals))]
        return signal is not None


def parse_signal(options: str) -> WarningSignal | None:
    """The last one counts, as in sbatch."""
    found = _SIGNAL.findall(options)
    return WarningSignal(found[-1][1].upper(), "B" in found[-1][0].upper()) if found else None


def _line(reason: str) -> str:
    return f"gputrim: {printable(reason.removeprefix('gputrim: '))}"


def _has_left_output(record: JobRecord) -> bool:
    """A pending job has none yet; its owner gets mail."""
    return record.is_batch and bool(record.nodes) and record.state not in ("PENDING", "RUNNING")


def _is_unchanged(job: Job, record: JobRecord) -> bool:
    state = parse_state(record.state)
    if job.user != record.user or job.submitted_at != record.submitted_at:
        return False
    if job.state is State.PENDING:
        return state is State.PENDING
    same_phase = (job.state is State.RUNNING) == (state is State.RUNNING)
    return same_phase and state is not State.PENDING and job.started_at == record.started_at


def _update_for(decision: Decision, record: JobRecord) -> dict[str, str] | None:
    if record.state != "PENDING":
        return None
    if decision.action in (Action.TRIM, Action.RESTORE):
        return update_fields(decision, record)
    # A rerun's SiteFactor is what keeps its place in the queue.
    if decision.action is Action.PRIORITIZE and not decision.job.is_rerun:
        return {"SiteFactor": str(decision.priority_offset or 0)}
    return None
