"""What a job, and each of its GPUs, is doing."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from gputrim.common.config.idle import IdleSettings
from gputrim.common.decide.watch import Part, Watch
from gputrim.common.records.jobs import Job, Kind, Slot


class Activity(StrEnum):
    STARTING = "starting up"
    WORKING = "working"
    CPU_PAUSE = "pausing"  # its GPUs rest while the host works, or have not rested for long
    NEVER_USED = "never used"
    ABANDONED = "abandoned"
    PARTLY_USED = "partly used"
    SERVER_WAITING = "waiting for requests"
    HUNG = "probably hung"
    NOT_MEASURED = "not measured"


@dataclass(frozen=True, slots=True, kw_only=True)
class Assessment:
    activity: Activity
    gpus: Mapping[Slot, Activity] = field(default_factory=dict)
    unused: tuple[Slot, ...] = ()  # cards that it has held for long to no purpose
    seen_at: float = 0.0  # everything is measured up to here
    since: float = 0.0  # when the silence, the hang or the disuse began
    silent_s: float = 0.0  # measured time with no sign of work on any GPU or host
    rested_s: float = 0.0  # measured time with no sign of work on any GPU
    sign_at: float | None = None  # the last sign of any kind
    worked_at: float = 0.0  # the last work on a GPU, or rise of its own counter
    still_since: float = 0.0  # the last of those, growth on a card, or gap in its measurements
    holds_memory: bool = True  # GPU memory is in use, or is not known to be free


_UNMEASURED = Part()


def assess(job: Job, watch: Watch, settings: IdleSettings, now: float) -> Assessment:
    if job.kind is Kind.RESERVATION:
        return _assess_reservation(job, watch, settings, now)
    cards = {slot: watch.card(slot) or _UNMEASURED for slot in job.slots}
    fresh = {s: c for s, c in cards.items() if c.activity.is_fresh(now, settings.max_gap_s)}
    gpus = dict.fromkeys(cards, Activity.NOT_MEASURED)
    if not fresh:
        return Assessment(activity=Activity.NOT_MEASURED, gpus=gpus)
    hosts = [watch.hosts.get(node, _UNMEASURED) for node in {slot.node for slot in cards}]
    hosts += watch.hosts.values()
    parts = [*cards.values(), *hosts]
    complete = len(cards) >= job.held.gpus and all(
        part.activity.is_fresh(now, settings.max_gap_s) for part in parts
    )
    seen_at = min(part.activity.seen_at for part in (parts if complete else fresh.values()))
    grew_at = max(part.grew_at for part in parts)
    since = max(grew_at, *[part.activity.quiet_since for part in parts])
    silent_s = max(0.0, seen_at - since) if complete else 0.0
    card_sign_at = max(card.activity.sign_at or 0.0 for card in cards.values())

    patience_s = settings.abandoned_after_s
    resting = _resting(job, watch, settings, list(cards.values()), complete, silent_s, now)
    for slot, card in fresh.items():
        if card.activity.sign_at and card.activity.quiet_s < patience_s / 10:
            gpus[slot] = Activity.WORKING
        elif card_sign_at - card.activity.quiet_since >= patience_s:
            gpus[slot] = Activity.ABANDONED if card.activity.sign_at else Activity.NEVER_USED
        else:
            gpus[slot] = resting
    wasted = (Activity.NEVER_USED, Activity.ABANDONED)
    unused = tuple(slot for slot, activity in gpus.items() if activity in wasted)

    stalled_since = max(grew_at, *[part.progress.quiet_since for part in parts])
    forgotten = resting is Activity.SERVER_WAITING and silent_s >= settings.server_after_s
    if resting in wasted or forgotten:
        activity, unused = resting, job.slots
    elif complete and seen_at - stalled_since >= patience_s and _spins(cards, patience_s):
        activity, since, unused = Activity.HUNG, stalled_since, job.slots
        gpus |= {slot: Activity.HUNG for slot in gpus if gpus[slot] is Activity.WORKING}
    elif unused:
        activity = Activity.PARTLY_USED
        since = min(cards[slot].activity.quiet_since for slot in unused)
    else:
        activity = Activity.WORKING if Activity.WORKING in gpus.values() else resting
    host_sign_at = max(host.activity.sign_at or 0.0 for host in hosts)
    counted_at = max(host.counted_at for host in hosts)
    return Assessment(
        activity=activity,
        gpus=gpus,
        unused=unused,
        seen_at=seen_at,
        since=since,
        silent_s=silent_s,
        rested_s=min(card.activity.quiet_s for card in fresh.values()),
        sign_at=max(card_sign_at, host_sign_at) or None,
        worked_at=max(counted_at, *[card.progress.sign_at or 0.0 for card in cards.values()]),
        still_since=max(
            counted_at, *[max(card.grew_at, card.progress.quiet_since) for card in cards.values()]
        ),
        holds_memory=not all(card.is_empty for card in cards.values()),
    )


def _resting(
    job: Job,
    watch: Watch,
    settings: IdleSettings,
    cards: list[Part],
    complete: bool,
    silent_s: float,
    now: float,
) -> Activity:
    """What it means that a card of this job does nothing."""
    if not complete:
        return Activity.NOT_MEASURED
    started_at = job.started_at or now
    # Only a card that was watched from the start is known never to have been used.
    untouched = all(
        card.activity.sign_at is None
        and card.activity.quiet_since <= started_at + settings.max_gap_s
        for card in cards
    )
    starting = untouched and now - started_at < settings.startup_s
    if starting and silent_s < settings.never_used_after_s:
        return Activity.STARTING
    if job.kind is Kind.SERVICE or watch.serves_requests:
        return Activity.SERVER_WAITING
    if untouched:
        return Activity.NEVER_USED
    return Activity.ABANDONED if silent_s >= settings.abandoned_after_s else Activity.CPU_PAUSE


def _spins(cards: Mapping[Slot, Part], for_s: float) -> bool:
    return any(c.activity.quiet_s == 0 and c.progress.quiet_s >= for_s for c in cards.values())


def _assess_reservation(job: Job, watch: Watch, settings: IdleSettings, now: float) -> Assessment:
    """It runs no process to measure: the scheduler itself says that it is empty."""
    empty = watch.empty
    if not empty.is_fresh(now, settings.max_gap_s):
        activity = Activity.NOT_MEASURED
    elif empty.quiet_s >= settings.abandoned_after_s:
        activity = Activity.ABANDONED
    else:
        activity = Activity.CPU_PAUSE
    return Assessment(
        activity=activity,
        gpus=dict.fromkeys(job.slots, activity),
        unused=job.slots if activity is Activity.ABANDONED else (),
        seen_at=empty.seen_at,
        since=empty.quiet_since,
        silent_s=0.0 if activity is Activity.NOT_MEASURED else empty.quiet_s,
        holds_memory=False,
    )
