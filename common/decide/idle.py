"""Idle release: warn, signal for a checkpoint, look again, release.

Invariants, held by the property tests: nothing is released without a warning that stood for the
whole grace period on the same attempt; any sign of work or gap in the measurements withdraws the
warning; and no more than the cap is released in any hour.
"""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from gputrim.common.config.idle import IdleSettings
from gputrim.common.config.root import Config
from gputrim.common.decide import idle_notices as notices
from gputrim.common.decide.activity import Activity, Assessment
from gputrim.common.decide.relief import Relief, reliefs
from gputrim.common.records.decisions import Action, Decision, Mode, Policy
from gputrim.common.records.jobs import Job, Kind, RunKey, Snapshot

_HOUR_S = 3600
_MAX_REPRIEVES = 3
_RETRY_S = 900  # a warning that keeps failing to go out is one decision for this long
_SILENT = (Activity.NEVER_USED, Activity.ABANDONED, Activity.SERVER_WAITING)
# These live and die with their siblings; the tasks of a Slurm array do not.
_SOCIAL = (Kind.ACTOR, Kind.SERVICE, Kind.RESERVATION)


@dataclass(frozen=True, slots=True, kw_only=True)
class Keep:
    """An exemption that someone asked for."""

    job_ref: str  # a job's id or label, or an array's id
    owner: str
    until: float
    reason: str
    by: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Warned:
    at: float
    mode: Mode  # a warning that was only advised was never delivered
    since: float  # the idle spell that it is about
    occasion: str
    signalled_at: float | None = None
    released_at: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Case:
    """What the policy remembers about one attempt."""

    warned: Warned | None = None
    lapsed: int = 0  # warnings that no longer stand
    reprieves: int = 0  # warnings that it answered with work; each doubles the patience
    reported: tuple[Activity, ...] = ()

    def unwarned(self) -> "Case":
        return replace(self, warned=None, lapsed=self.lapsed + 1)


@dataclass(frozen=True, slots=True)
class IdleState:
    cases: Mapping[RunKey, Case] = field(default_factory=dict)
    releases: tuple[tuple[float, Mode], ...] = ()  # in the last hour
    halted: bool = False
    outage: tuple[float, float] = (0.0, 0.0)  # the last time that a halt saw no GPU work at all


@dataclass(frozen=True, slots=True)
class Review:
    decisions: list[Decision]
    state: IdleState
    idle_gpus: dict[RunKey, float]  # what fair share should charge as idle


def review_idle(
    snapshot: Snapshot,
    assessments: Mapping[RunKey, Assessment],
    keeps: Iterable[Keep],
    state: IdleState,
    config: Config,
) -> Review:
    return _Pass(snapshot, assessments, keeps, state, config).run()


def _is_mass_idle(
    running: Sequence[Job], assessments: Mapping[RunKey, Assessment], settings: IdleSettings
) -> bool:
    """Many jobs that fall silent together point to a dead counter or file system, not to them."""
    measured, working = set(), set()
    fell_silent: dict[str, float] = {}
    # With dead GPU counters most hosts work on, and only a few light jobs look silent.
    gpus_stopped: dict[str, float] = {}
    for job in running:
        seen = assessments.get(job.key)
        if seen is None or seen.activity is Activity.NOT_MEASURED:
            continue
        family = job.array_id or job.id
        measured.add(family)
        if not seen.rested_s:
            working.add(family)
        if seen.silent_s >= settings.never_used_after_s / 2:
            fell_silent[family] = seen.sign_at or job.started_at or 0.0
        if seen.worked_at and seen.rested_s >= settings.never_used_after_s:
            gpus_stopped[family] = seen.worked_at
    many = max(settings.mass_idle_jobs, settings.mass_idle_share * len(measured))
    window_s = settings.mass_idle_window_s
    if _most_within(fell_silent.values(), window_s) >= many:
        return True
    # CPU stages coincide by chance, so these must also outnumber the jobs whose GPUs still work.
    return _most_within(gpus_stopped.values(), window_s) >= max(many, len(working))


def _most_within(moments: Iterable[float], window_s: float) -> int:
    times = sorted(moments)
    return max((bisect_right(times, at + window_s) - n for n, at in enumerate(times)), default=0)


class _Pass:
    def __init__(
        self,
        snapshot: Snapshot,
        assessments: Mapping[RunKey, Assessment],
        keeps: Iterable[Keep],
        state: IdleState,
        config: Config,
    ) -> None:
        self.snapshot, self.assessments, self.config = snapshot, assessments, config
        self.settings, self.now = config.idle, snapshot.at
        self.kept = {(keep.job_ref, keep.owner) for keep in keeps if keep.until > self.now}
        self.before = state.cases
        self.cases: dict[RunKey, Case] = {}
        # What is dated after now came before the clock was set back, and counts from now.
        self.releases = [
            (min(at, self.now), mode) for at, mode in state.releases if self.now - at < _HOUR_S
        ]
        self.decisions: list[Decision] = []
        self.idle_gpus: dict[RunKey, float] = {}
        # An outage outlasts the jobs that it hit, so a halt holds until some GPU is seen to work.
        dark = not any(Activity.WORKING in seen.gpus.values() for seen in assessments.values())
        mass_idle = _is_mass_idle(snapshot.running, assessments, self.settings)
        self.halted = mass_idle or (state.halted and dark)
        began, ended = self.outage = min(state.outage[0], self.now), min(state.outage[1], self.now)
        if self.halted and dark:
            goes_on = self.now - ended <= self.settings.mass_idle_window_s
            self.outage = (began if goes_on else self.now, self.now)
        self.stirring = {
            job.array_id
            for job in snapshot.running
            if job.kind in _SOCIAL and job.array_id and not self._is_silent(job)
        }

    def run(self) -> Review:
        for job in self.snapshot.running:
            seen = self.assessments.get(job.key) or Assessment(activity=Activity.NOT_MEASURED)
            if seen.unused or job.key in self.before:
                self._consider(job, seen)
        if not self.halted:
            # A rehearsal must neither use up the cap nor stand in for a real release.
            for mode in (Mode.ENFORCE, Mode.ADVISE):
                self._release_what_helps(mode)
        state = IdleState(self.cases, tuple(self.releases), self.halted, self.outage)
        return Review(self.decisions, state, self.idle_gpus)

    def _is_silent(self, job: Job) -> bool:
        seen = self.assessments.get(job.key)
        return seen is not None and seen.activity in _SILENT and bool(seen.unused)

    def _consider(self, job: Job, seen: Assessment) -> None:
        case = self.before.get(job.key) or Case()
        mode = self.config.mode_for(self.settings, job)
        exempt = self.settings.exempt.selects(job) or any(
            (ref, job.user) in self.kept for ref in (job.id, job.label, job.array_id)
        )
        if case.warned:
            case = self._follow_up(job, seen, case, case.warned, mode, exempt)
        if seen.unused and not exempt and not self.halted and mode is not Mode.OBSERVE:
            self.idle_gpus[job.key] = len(seen.unused) * min(1.0, job.held.gpus)
            if not case.warned:
                case = self._open(job, seen, case, mode)
        self.cases[job.key] = case

    def _follow_up(
        self, job: Job, seen: Assessment, case: Case, warned: Warned, mode: Mode, exempt: bool
    ) -> Case:
        """Withdraws the warning unless everything that it said still holds."""
        if warned.released_at is not None and warned.mode is Mode.ENFORCE:
            # If the release did not take, start again from the warning.
            lingers = abs(self.now - warned.released_at) > max(self.settings.grace_s, 60)
            return case.unwarned() if lingers else case
        if exempt:
            why = "it is exempt"
        elif mode is not warned.mode:
            why = "the site changed its policy"
        elif self._is_checkpointing(seen, warned):
            return case
        elif seen.activity is Activity.NOT_MEASURED:
            why = "it is not being measured"
        elif seen.since != warned.since or not seen.unused:
            if (seen.sign_at or 0.0) <= warned.since:
                why = "its idle time has to be measured afresh"
            else:
                why = "it is working again"
                case = replace(case, reprieves=min(case.reprieves + 1, _MAX_REPRIEVES))
        elif self._spared(job, seen):
            why = "it may not be released now"
        else:
            return case
        reason = notices.withdrawal(why, too_late=warned.released_at is not None)
        self._decide(Action.WITHDRAW, job, warned.mode, reason, warned.occasion)
        return case.unwarned()

    def _is_checkpointing(self, seen: Assessment, warned: Warned) -> bool:
        """The host may stir to write the checkpoint. The GPUs may not, and nothing may later."""
        return (
            warned.signalled_at is not None
            and seen.activity is not Activity.NOT_MEASURED
            and seen.still_since <= warned.since
            and warned.signalled_at < seen.since <= warned.signalled_at + self.settings.checkpoint_s
        )

    def _open(self, job: Job, seen: Assessment, case: Case, mode: Mode) -> Case:
        spared = self._spared(job, seen)
        excused_s = max(0.0, self.outage[1] - max(self.outage[0], seen.since))
        due = seen.seen_at - seen.since - excused_s >= self._patience_s(seen) * 2**case.reprieves
        slow_starter = seen.activity is Activity.NEVER_USED and not seen.silent_s
        untold = spared or mode is Mode.ADVISE
        if (slow_starter or (due and untold)) and seen.activity not in case.reported:
            reason = notices.report(job, seen, self.config)
            self._decide(Action.REPORT, job, mode, reason, seen.activity.value)
            case = replace(case, reported=(*case.reported, seen.activity))
        if spared or not due:
            return case
        occasion = f"{case.lapsed} {self.now // _RETRY_S:.0f}"
        warned = Warned(at=self.now, mode=mode, since=seen.since, occasion=occasion)
        reason = notices.warning(job, seen, self.config)
        self._decide(Action.WARN, job, mode, reason, warned.occasion)
        return replace(case, warned=warned)

    def _patience_s(self, seen: Assessment) -> float:
        if seen.activity is Activity.SERVER_WAITING:
            return self.settings.server_after_s
        if seen.activity is Activity.NEVER_USED and not seen.holds_memory:
            return self.settings.never_used_after_s
        return self.settings.abandoned_after_s

    def _spared(self, job: Job, seen: Assessment) -> bool:
        """Whether it may only be reported."""
        if seen.activity is Activity.HUNG and not self.settings.release_hung:
            return True
        if seen.activity is Activity.PARTLY_USED and not self.settings.release_partly_used:
            return True
        if seen.activity in _SILENT and job.kind in _SOCIAL and job.array_id in self.stirring:
            return True
        unsaved = job.holds_state or (job.kind is Kind.INTERACTIVE and seen.holds_memory)
        return unsaved and not self.settings.releasable.selects(job)

    def _release_what_helps(self, mode: Mode) -> None:
        warnings = {
            key: case.warned
            for key, case in self.cases.items()
            if case.warned and case.warned.mode is mode
        }
        leaving = {key for key, warned in warnings.items() if warned.released_at is not None}
        ripe = [
            job
            for job in self.snapshot.running
            if (warned := warnings.get(job.key))
            and warned.released_at is None
            and self.assessments[job.key].seen_at >= warned.at + self.settings.grace_s
            and self.now > warned.at
        ]
        # Those that were already signalled come first, so that the choice does not wander.
        ripe.sort(key=lambda job: (not warnings[job.key].signalled_at, warnings[job.key].since))
        room = self.settings.max_releases_per_hour - sum(m is mode for _, m in self.releases)
        if self.settings.only_when_needed:
            helpful: Iterable[Relief] = reliefs(self.snapshot, ripe, leaving, room)
        else:
            everything = "this site releases all idle jobs"
            helpful = (Relief((job,), everything) for job in ripe[: max(0, room)])
        for relief in helpful:
            self._take_next_step(relief, warnings)

    def _take_next_step(self, relief: Relief, warnings: Mapping[RunKey, Warned]) -> None:
        saving = [job for job in relief.jobs if not self._has_saved(job, warnings[job.key])]
        for job in saving or relief.jobs:
            warned = warnings[job.key]
            if not saving:
                reason = notices.release(job, self.assessments[job.key], warned.at, relief.purpose)
                self._decide(Action.RELEASE, job, warned.mode, reason, warned.occasion)
                self.releases.append((self.now, warned.mode))
                warned = replace(warned, released_at=self.now)
            elif warned.signalled_at is None:
                reason = notices.checkpoint(self.settings, relief.purpose)
                self._decide(Action.CHECKPOINT, job, warned.mode, reason, warned.occasion)
                warned = replace(warned, signalled_at=self.now)
            self.cases[job.key] = replace(self.cases[job.key], warned=warned)

    def _has_saved(self, job: Job, warned: Warned) -> bool:
        if warned.signalled_at is None:
            return not job.wants_checkpoint
        seen = self.assessments[job.key]
        return seen.seen_at >= max(warned.signalled_at, seen.since) + self.settings.checkpoint_s

    def _decide(self, action: Action, job: Job, mode: Mode, reason: str, occasion: str) -> None:
        seen = self.assessments.get(job.key)
        self.decisions.append(
            Decision(
                policy=Policy.IDLE,
                action=action,
                job=job,
                at=self.now,
                mode=mode,
                reason=reason,
                evidence=notices.evidence(seen) if seen else {},
                occasion=occasion,
            )
        )
