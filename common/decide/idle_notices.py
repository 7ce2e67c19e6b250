"""What idle release tells a job's owner."""

from gputrim.common.config.idle import IdleSettings
from gputrim.common.config.root import Config
from gputrim.common.decide.activity import Activity, Assessment
from gputrim.common.records.decisions import Evidence
from gputrim.common.records.jobs import Job, Kind
from gputrim.common.units import format_duration

_MAX_NAMED_GPUS = 16


def report(job: Job, seen: Assessment, config: Config) -> str:
    gpus = len(seen.unused) * min(1.0, job.held.gpus)
    price = gpus * config.prices.per_hour(job.held.gpu_type)
    cost = f"That costs {price:.2f} {config.prices.currency} an hour"
    if seen.activity is Activity.PARTLY_USED:
        advice = f"ask for {len(job.slots) - len(seen.unused)} next time"
    elif seen.activity is Activity.NEVER_USED and not seen.silent_s:
        advice = "if it needs no GPU, run it without one"
    else:
        advice = "please check it, and end it if it is done"
    return f"{_finding(job, seen)}. {cost}; {advice}."


def warning(job: Job, seen: Assessment, config: Config) -> str:
    settings = config.idle
    fate = "scaled to zero" if job.kind is Kind.SERVICE else "ended"
    condition = " if its GPUs are needed" if settings.only_when_needed else ""
    keep = format_duration(min(7200, settings.max_keep_s)).replace(" ", "")
    return (
        f"{_finding(job, seen)}. Unless that changes, it will be {fate} after "
        f"{format_duration(settings.grace_s)}{condition}. To keep it: "
        f"gputrim keep {job.display_id} --for {keep} --reason TEXT"
    )


def withdrawal(why: str, *, too_late: bool) -> str:
    shadow = " Had releases been enforced, it would have been ended by now." if too_late else ""
    return f"The idle warning is withdrawn: {why}.{shadow}"


def checkpoint(settings: IdleSettings, purpose: str) -> str:
    time = format_duration(settings.checkpoint_s)
    return f"It is still idle and {purpose}: it gets its signal, and {time} to save its state."


def release(job: Job, seen: Assessment, warned_at: float, purpose: str) -> str:
    ago = format_duration(seen.seen_at - warned_at)
    return f"{_finding(job, seen)}, its owner was warned {ago} ago, and {purpose}."


def evidence(seen: Assessment) -> Evidence:
    return {
        "activity": seen.activity.value,
        "silent_s": round(seen.silent_s),
        "unused_gpus": len(seen.unused),
        "holds_gpu_memory": seen.holds_memory,
        "measured_until": seen.seen_at or None,
    }


def _finding(job: Job, seen: Assessment) -> str:
    time = format_duration(seen.seen_at - seen.since)
    if job.kind is Kind.RESERVATION:
        return f"Nothing has run in this placement group for {time}"
    match seen.activity:
        case Activity.HUNG:
            return f"It is probably hung: {time} at full GPU use with no memory traffic or power"
        case Activity.PARTLY_USED:
            names = [f"{slot.node}:{slot.gpu_index}" for slot in seen.unused]
            listed = ", ".join(names[:_MAX_NAMED_GPUS]) + ", ..." * (len(names) > _MAX_NAMED_GPUS)
            return f"{len(names)} of its {len(job.slots)} GPUs ({listed}) did nothing for {time}"
        case Activity.SERVER_WAITING:
            return f"It has answered no request for {time}"
        case Activity.NEVER_USED if not seen.silent_s:
            age = format_duration(seen.seen_at - (job.started_at or seen.since))
            return f"It has worked for {age} without using its GPUs"
        case Activity.NEVER_USED:
            return f"It never used its GPUs, and has shown no CPU or I/O activity for {time}"
        case _:
            return f"It has shown no GPU, CPU or I/O activity for {time}"
