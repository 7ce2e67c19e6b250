"""An audit, a backtest and a replay, for a terminal."""

from collections.abc import Callable, Iterator, Sequence

from rich.console import RenderableType
from rich.padding import Padding

from gputrim.common.replay.audit import Audit, Owner
from gputrim.common.replay.comparison import WIDE_NODES, Comparison
from gputrim.common.replay.scores import WARM_UP, BoundScore, PointScore, Scores
from gputrim.common.report.terminal import line, table
from gputrim.common.report.wording import duration, moment, money, number, plural

Parts = Iterator[RenderableType]

_MOST_OWNERS = 10


def audit_parts(audit: Audit) -> Parts:
    period = (
        f", {moment(audit.since)} to {moment(audit.until)}" if audit.since and audit.until else ""
    )
    yield line(f"{plural(audit.jobs, 'job')} ran, {audit.gpu_jobs:,} with GPUs{period}")
    yield line(f"{number(audit.gpu_hours)} GPU-hours, {money(audit.cost)} {audit.currency}", "bold")
    if audit.gpu_hours:
        parts = [
            ("Active", audit.active_gpu_hours, audit.active_cost),
            ("Allocated but idle", audit.idle_gpu_hours, audit.idle_cost),
            ("  on cards never used", audit.never_used_gpu_hours or None, None),
            ("Not measured", audit.not_measured_gpu_hours, audit.not_measured_cost),
            ("Unallocated", audit.unallocated_gpu_hours, audit.unallocated_cost),
        ]
        measured = audit.active_gpu_hours or audit.idle_gpu_hours
        whole = audit.gpu_hours + (audit.unallocated_gpu_hours or 0)
        rows = [
            (name, number(hours), f"{hours / whole:.0%}", money(cost) if cost is not None else "")
            for name, hours, cost in parts
            if hours is not None and (hours or measured)
        ]
        yield from (line(), table(("", "GPU-hours", "Part", audit.currency), rows, (0,)))
        yield from _owners("User", audit.users, audit.currency)
        yield from _owners("Account", audit.accounts, audit.currency)
    if audit.workloads:
        yield from (line(), line("Most worth fixing", "bold"))
    for rank, fix in enumerate(audit.workloads, 1):
        gain = "would start sooner"
        if fix.saved_gpu_hours:
            cost = f"{money(fix.saved_cost)} {audit.currency}"
            gain = f"would save {number(fix.saved_gpu_hours)} ({cost})"
        yield line(
            f"{rank:>2}. {fix.user}, {fix.name[:40] or '(no name)'}: {plural(fix.jobs, 'job')}, "
            f"{number(fix.gpu_hours)} GPU-hours; {gain}"
        )
        yield Padding.indent(line(f"{fix.reason[0].upper()}{fix.reason[1:]}.", "dim"), 4)
        yield line(f"    {fix.sbatch}")
    yield from _notes("What this data cannot show", audit.cannot_show)


def _owners(kind: str, owners: Sequence[Owner], currency: str) -> Parts:
    if not any(owner.name for owner in owners):
        return
    rows = [
        (
            owner.name or "(none)",
            f"{owner.jobs:,}",
            number(owner.gpu_hours),
            *(
                number(hours if owner.not_measured_gpu_hours < owner.gpu_hours else None)
                for hours in (owner.active_gpu_hours, owner.idle_gpu_hours)
            ),
            number(owner.not_measured_gpu_hours),
            money(owner.cost),
        )
        for owner in owners[:_MOST_OWNERS]
    ]
    headers = (kind, "Jobs", "GPU-hours", "Active", "Idle", "Not measured", currency)
    yield from (line(), table(headers, rows, (0,)))
    if len(owners) > len(rows):
        yield line(f"and {len(owners) - len(rows):,} more, listed by --json", "dim")


def backtest_parts(scores: Scores) -> Parts:
    yield line(
        f"{plural(scores.jobs, 'job')} predicted, each from those that ended before it was "
        f"submitted. {scores.scored_jobs:,} scored: the first {WARM_UP:.0%} are history only."
    )
    yield from _points("Runtime", scores.runtime)
    yield from _points("gputrim, by group", scores.runtime_by_group)
    yield from _bounds("Runtime bound", scores.runtime_bound)
    yield from _bounds("GPU memory bound", scores.gpu_memory_bound)
    notes = [
        "Accuracy is the mean of min(predicted, actual) / max(predicted, actual).",
        "Slack is the part of a bound that went unused, weighted by the jobs' size.",
        f"{scores.jobs_with_gpu_memory:,} scored jobs have GPU memory figures. Live trimming rests "
        "on an agent's measurements, not on these."
        if scores.jobs_with_gpu_memory
        else "This history has no GPU memory figures, so there are no bounds to check.",
    ]
    yield from _notes("Notes", notes)


def _points(title: str, scores: Sequence[PointScore]) -> Parts:
    rows = [
        (
            s.name,
            f"{s.jobs:,}",
            f"{s.accuracy:.3f}",
            duration(s.mean_error_h * 3600),
            f"{s.within_2x:.1%}",
        )
        for s in scores
    ]
    if rows:
        yield from (
            line(),
            table((title, "Jobs", "Accuracy", "Mean error", "Within 2x"), rows, (0,)),
        )


def _bounds(title: str, scores: Sequence[BoundScore]) -> Parts:
    rows = [
        (
            s.name,
            f"{s.jobs:,}",
            f"{s.coverage:.1%}",
            "{:.1%} to {:.1%}".format(*s.coverage_interval),
            f"{s.slack:.0%}",
        )
        for s in scores
    ]
    if rows:
        yield from (line(), table((title, "Jobs", "Covered", "95% interval", "Slack"), rows, (0,)))


def replay_parts(comparison: Comparison) -> Parts:
    stock, ours = comparison.stock, comparison.gputrim
    figures: list[tuple[str, float | None, float | None, Callable[[float | None], str]]] = [
        ("Mean wait", stock.mean_wait_s, ours.mean_wait_s, duration),
        ("95th percentile of waits", stock.p95_wait_s, ours.p95_wait_s, duration),
        ("Longest wait", stock.longest_wait_s, ours.longest_wait_s, duration),
        (
            f"Mean wait, {WIDE_NODES}+ nodes",
            stock.wide_mean_wait_s,
            ours.wide_mean_wait_s,
            duration,
        ),
        ("Mean bounded slowdown", stock.mean_bounded_slowdown, ours.mean_bounded_slowdown, number),
        ("GPU-hours held", stock.gpu_hours, ours.gpu_hours, number),
    ]
    rows = [
        (name, show(before), show(after), f"{after / before:.2f}x" if before else "")
        for name, before, after, show in figures
        if before is not None and after is not None
    ]
    yield line(f"{plural(comparison.jobs, 'job')}, simulated")
    yield from (line(), table(("", "Stock Slurm", "gputrim", "Ratio"), rows, (0,)), line())
    if ours.trimmed_jobs or ours.released_jobs:
        yield line(
            f"Trimmed {ours.trimmed_jobs:,}; reran {ours.rerun_jobs:,}, at a cost of "
            f"{number(ours.rerun_gpu_hours)} GPU-hours; released {ours.released_jobs:,} as idle."
        )
    yield line(
        f"By ten minutes or more, {plural(comparison.jobs_better_off, 'job')} would have ended "
        f"sooner and {comparison.jobs_worse_off:,} later. On average, "
        f"{comparison.users_worse_off:,} of {plural(comparison.users, 'user')} would be worse off."
    )
    if comparison.worst_off:
        losers = [
            (one.user, f"{one.jobs:,}", duration(one.mean_delay_s), duration(one.worst_delay_s))
            for one in comparison.worst_off
        ]
        yield from (line(), table(("Worse off", "Jobs", "Mean delay", "Worst"), losers, (0,)))
    yield from _notes("What the simulation supposes", comparison.notes)


def _notes(title: str, notes: Sequence[str]) -> Parts:
    yield from (line(), line(title, "bold"))
    yield table(("", ""), (("-", note) for note in notes), (0, 1))
