"""The sentences and figures that the terminal, the pages and the mail all share."""

from datetime import datetime

from gputrim.common.decide.rightsize import describe
from gputrim.common.records.jobs import Resources, State
from gputrim.common.records.runs import GpuUsage, Origin
from gputrim.common.report.hours import Hours
from gputrim.common.report.job import JobReport, OtherRun, Work
from gputrim.common.report.phases import Phase
from gputrim.common.report.text import printable
from gputrim.common.report.usage import QueueRow, UsageReport, UsageRow
from gputrim.common.units import format_duration, format_size

MISSING = "-"
_PLACEHOLDER_PRICE = "Costs use a placeholder price, because [prices] is not set."
OTHER_RUN_HEADERS = ("Run", "Started", "State", "Time", "Effective", "Cost")
QUEUE_HEADERS = ("Priority class", "Runs", "Mean wait", "Over 1h")
PHASE_NAMES = {
    Phase.STARTING: "starting up",
    Phase.WORKING: "kernels running",
    Phase.WAITING: "between kernels",
    Phase.IDLE: "idle",
    Phase.HUNG: "hung",
    Phase.NOT_MEASURED: "not measured",
}
ORIGINS = {
    None: "not measured",
    Origin.MEASURED: "measured",
    Origin.SIMULATED: "simulated GPUs",
    Origin.JOBSTATS: "imported from Jobstats",
    Origin.SACCT: "imported from sacct, peaks only",
}


def number(value: float | None) -> str:
    """About three digits, and never an exponent."""
    if value is None:
        return MISSING
    size = abs(value)
    if size < 5e-5:
        return "0"
    places = 0 if size >= 100 else 1 if size >= 10 else 2 if size >= 0.1 else 4
    return f"{value:,.{places}f}"


def count(value: float) -> str:
    """Of GPUs or CPUs, which are usually whole."""
    return f"{value:,.2f}".rstrip("0").removesuffix(".")


def money(amount: float | None) -> str:
    return f"{amount:.2f}" if amount is not None and 10 <= amount < 100 else number(amount)


def percent(share: float | None) -> str:
    return MISSING if share is None else f"{share:.0%}"


def duration(seconds: float | None) -> str:
    return MISSING if seconds is None else format_duration(seconds)


def size(mib: float | None) -> str:
    return MISSING if mib is None else format_size(mib)


def moment(at: float) -> str:
    return datetime.fromtimestamp(at).astimezone().strftime("%Y-%m-%d %H:%M %Z")


def plural(how_many: float, noun: str) -> str:
    return f"{count(how_many)} {noun}{'' if how_many == 1 else 's'}"


def headline(hours: Hours, currency: str) -> str:
    cost = f"{money(hours.cost)} {currency}"
    if hours.wasted_cost is None:
        return f"{cost} spent; use not measured"
    unknown = hours.not_measured_gpu_hours / hours.allocated_gpu_hours
    caveat = f", with {unknown:.0%} not measured" if unknown >= 0.1 else ""
    return f"{money(hours.wasted_cost)} of {cost} wasted{caveat}"


def job_status(report: JobReport) -> str:
    job = report.job
    state = job.state.replace("_", " ").capitalize().replace("gpu", "GPU")
    if job.started_at is None:
        reason = f" ({job.pending_reason})" if job.pending_reason else ""
        return f"{state} for {duration(report.queued_s)}{reason}."
    ran = "for" if job.state is State.RUNNING else "after"
    return (
        f"{state} {ran} {duration(report.runtime_s)}. Started {moment(job.started_at)}, "
        f"after {duration(report.queued_s)} in the queue."
    )


def job_requests(report: JobReport) -> list[tuple[str, str, str, float | None]]:
    """What, how much was asked for, how much was used, and the one as a share of the other."""
    job, asked = report.job, report.job.requested
    measured = [gpu for gpu in report.gpus if gpu.usage.peak_busy is not None or gpu.unused]
    if _is_split_evenly(report):
        measured = []
    touched = sum(not gpu.unused for gpu in measured)
    used = f"{touched} of {len(report.gpus)} used" if measured else MISSING
    if job.trimmed:
        used = f"trimmed to {describe(job.held)}"
    share = touched / len(report.gpus) if measured and not job.trimmed else None
    rows = [("GPUs", describe(asked), used, share)]
    cores, peak_mib = report.mean_cpu_cores, report.peak_host_memory_mib
    if asked.cpus or cores is not None:
        used = MISSING if cores is None else f"{cores:.1f} on average"
        rows.append(
            ("CPUs", count(asked.cpus) if asked.cpus else MISSING, used, _part(cores, asked.cpus))
        )
    if asked.host_memory_mib or peak_mib is not None:
        used = MISSING if peak_mib is None else f"{size(peak_mib)} at peak"
        rows.append(
            (
                "Host memory",
                size(asked.host_memory_mib),
                used,
                _part(peak_mib, asked.host_memory_mib),
            )
        )
    if limit_s := asked.time_limit_s:
        rows.append(
            ("Time", duration(limit_s), duration(report.runtime_s), report.runtime_s / limit_s)
        )
    return rows


def _part(used: float | None, asked: float | None) -> float | None:
    return used / asked if used is not None and asked else None


def _is_split_evenly(report: JobReport) -> bool:
    return report.origin is Origin.SACCT and sum(not gpu.unused for gpu in report.gpus) > 1


def job_notes(report: JobReport) -> list[str]:
    notes = [_PLACEHOLDER_PRICE] if report.price_is_placeholder else []
    if _is_split_evenly(report):
        notes.append("Slurm sums its peaks over a job's GPUs; here they are split evenly.")
    if report.shared:
        notes.append("It shared a GPU. The figures are its own part of the card.")
    if report.reserves_pool:
        notes.append("Its framework reserves GPU memory up front, so the peak is not its need.")
    if report.job.is_rerun:
        notes.append("This is the rerun of a trimmed attempt, with the original request.")
    return notes


def gpu_memory(gpu: GpuUsage, held: Resources) -> str:
    total_mib = held.gpu_memory_mib or gpu.memory_total_mib
    return size(gpu.peak_memory_mib) + (f" of {size(total_mib)}" if total_mib else "")


def phase_seconds(report: JobReport) -> list[tuple[Phase, float]]:
    least_s = max(report.runtime_s / 200, 0.5)
    return [(phase, seconds) for phase, seconds in report.seconds.items() if seconds >= least_s]


def all_runs(runs: int, hours: Hours, currency: str) -> str:
    allocated = number(hours.allocated_gpu_hours)
    return f"All {runs:,} runs: {allocated} GPU-hours, {headline(hours, currency)}."


def other_run(run: OtherRun) -> tuple[str, ...]:
    return (
        run.id,
        moment(run.started_at),
        run.state.replace("_", " "),
        duration(run.runtime_s),
        percent(run.hours.efficiency),
        money(run.hours.cost),
    )


def hours_parts(hours: Hours) -> list[tuple[str, float]]:
    parts = {
        "effective": hours.effective_gpu_hours,
        "underused": hours.underused_gpu_hours,
        "idle": hours.idle_gpu_hours,
        "not measured": hours.not_measured_gpu_hours,
    }
    least = hours.allocated_gpu_hours / 2000
    return [(name, value) for name, value in parts.items() if value and value > least]


def work_rate(work: Work) -> str:
    if work.per_s < 0.1:
        return f"{duration(1 / work.per_s)} for each {work.unit.removesuffix('s')}"
    return f"{number(work.per_s)} {work.unit}/s"


def work_price(work: Work) -> str:
    many = {1000: "thousand", 1_000_000: "million"}.get(work.priced_per)
    return f"per {many} {work.unit}" if many else f"per {work.unit.removesuffix('s')}"


def job_summary(report: JobReport) -> str:
    """A few sentences for the end of a job's output."""
    sentences = [
        f"Job {report.job.display_id}: {headline(report.hours, report.currency)} "
        f"({ORIGINS[report.origin]}).",
        report.diagnosis.reason,
        *(f"{advice.title}." for advice in report.advice[:1]),
        f"For more, run: gputrim report {report.job.display_id}",
    ]
    return " ".join(sentences)


def usage_title(report: UsageReport) -> str:
    query = report.query
    owner = " and ".join(name for name in (query.user, query.account) if name is not None)
    grouping = query.by.replace("gpu-type", "GPU type")
    return f"GPU usage{f' of {owner}' if owner else ''} by {grouping}"


def usage_cells(report: UsageReport) -> tuple[list[str], list[list[str]]]:
    """The headers, and the rows down to the total. Columns that say nothing are left out."""

    def cells(row: UsageRow) -> dict[str, str]:
        hours = row.hours
        return {
            "GPU-hours": row.name or "(none)",
            "Runs": f"{row.runs:,}",
            "Unallocated": number(row.unallocated_gpu_hours),
            "Allocated": number(hours.allocated_gpu_hours),
            "Effective": number(hours.effective_gpu_hours),
            "Underused": number(hours.underused_gpu_hours),
            "Idle": number(hours.idle_gpu_hours),
            "Unmeasured": number(hours.not_measured_gpu_hours),
            "Freed": number(hours.freed_gpu_hours),
            f"Cost {report.currency}": money(hours.cost),
            f"Wasted {report.currency}": money(hours.wasted_cost),
        }

    rows = [cells(row) for row in (*report.rows, report.rest, report.total) if row]
    empty = {
        header
        for header in ("Unallocated", "Unmeasured", "Freed")
        if all(row[header] in (MISSING, "0") for row in rows[:-1])
    }
    headers = [header for header in rows[0] if header not in empty]
    return headers, [[row[header] for header in headers] for row in rows]


def queue_cells(queue: QueueRow) -> tuple[str, ...]:
    long_share = percent(queue.waited_over_an_hour / queue.runs)
    return queue.qos or "(default)", f"{queue.runs:,}", duration(queue.mean_wait_s), long_share


def usage_notes(report: UsageReport) -> list[str]:
    hours, query = report.total.hours, report.query
    notes = []
    if (unallocated := report.total.unallocated_gpu_hours) is not None:
        whole = report.watched_s >= 0.99 * (query.until - query.since)
        watched = "" if whole else f" in the {duration(report.watched_s)} that gputrim watched"
        notes.append(f"{number(unallocated)} GPU-hours were unallocated{watched}.")
    if hours.freed_gpu_hours or hours.rerun_gpu_hours:
        worth = f"At the listed prices that is {money(hours.freed_cost)} {report.currency}."
        if report.owned_hardware:
            worth = "That is capacity for other jobs, not cash saved."
        notes.append(
            f"Trimming freed {number(hours.freed_gpu_hours)} GPU-hours, net of "
            f"{number(hours.rerun_gpu_hours)} lost to reruns. {worth}"
        )
    if report.released_jobs:
        left = report.released_gpu_hours_at_most
        notes.append(
            f"gputrim released {plural(report.released_jobs, 'idle job')}"
            + (f", with at most {number(left)} GPU-hours still to run." if left else ".")
        )
    if report.price_is_placeholder:
        notes.append(_PLACEHOLDER_PRICE)
    if report.simulated:
        notes.append("These figures include runs on simulated GPUs.")
    return notes


def digest(report: UsageReport) -> tuple[str, str]:
    """The subject and text of one user's week, by workload."""
    hours, currency = report.total.hours, report.currency
    lines = [
        f"In the week to {moment(report.query.until)} your jobs held "
        f"{number(hours.allocated_gpu_hours)} GPU-hours; {percent(hours.efficiency)} of the "
        "measured time was effective.",
        "",
        *(f"  {row.name}: {headline(row.hours, currency)}" for row in report.rows),
        "",
        *usage_notes(report),
        "To see why, and what to change, run: gputrim report JOB",
    ]
    subject = f"gputrim: {headline(hours, currency)} last week"
    return subject, "\n".join(map(printable, lines))
