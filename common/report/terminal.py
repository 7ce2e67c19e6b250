"""Reports for a terminal. Every cell and line goes through `printable`, and none is markup."""

import math
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from gputrim.common.decide.rightsize import describe
from gputrim.common.records.runs import Series
from gputrim.common.report import wording as words
from gputrim.common.report.diagnosis import evidence_phrases
from gputrim.common.report.job import JobReport
from gputrim.common.report.phases import mean
from gputrim.common.report.text import printable
from gputrim.common.report.top import TopReport
from gputrim.common.report.usage import UsageReport

_BARS = "_▁▂▃▄▅▆▇█"
_SPARKLINE_WIDTH = 32
_PIPED_WIDTH = 160


def _width() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else _PIPED_WIDTH


def show(parts: Iterable[RenderableType]) -> None:
    console = Console(width=_width())
    with console.capture() as captured:
        for part in parts:
            console.print(part, crop=False)
    print("\n".join(text.rstrip() for text in captured.get().splitlines()))


def sparkline(series: Series, top: float = 1.0, width: int = _SPARKLINE_WIDTH) -> str:
    """`_` is zero, and a blank was not measured."""
    width = min(width, len(series))
    cells = (
        mean(series[cell * len(series) // width : (cell + 1) * len(series) // width])
        for cell in range(width)
    )
    return "".join(
        " " if value is None else _BARS[math.ceil(8 * min(value / top, 1))] for value in cells
    )


def line(text: str = "", style: str = "") -> Text:
    return Text(printable(text), style)


def table(headers: Sequence[str], rows: Iterable[Sequence[str]], left: Sequence[int]) -> Table:
    columns = (
        Column(line(header), justify="left" if at in left else "right", overflow="fold")
        for at, header in enumerate(headers)
    )
    grid = Table(*columns, box=None, pad_edge=False, header_style="dim", show_header=any(headers))
    for row in rows:
        grid.add_row(*map(line, row))
    return grid


def _unfolded(grid: Table) -> Table:
    """Runs past the terminal's edge sooner than break an id that people copy; Ray's are long."""
    for column in grid.columns:
        column.min_width = max(cell_len(str(cell)) for cell in (column.header, *column.cells))
    return grid


def _short(name: str, most: int = 28) -> str:
    shown = printable(name)
    return shown if len(shown) <= most else f"{shown[: most - 1]}…"


def job_parts(report: JobReport) -> Iterator[RenderableType]:
    job, diagnosis = report.job, report.diagnosis
    owner = ", ".join(filter(None, (job.user, job.account, job.partition)))
    yield line(f"Job {job.display_id}  {_short(job.name, 60)}  ({owner})", "bold")
    yield line(words.job_status(report))
    if job.started_at is None:
        yield line(f"It asks for {describe(job.requested)}.")
        return
    yield line()
    headline = words.headline(report.hours, report.currency)
    origin = f" ({words.ORIGINS[report.origin]})" if report.origin else ""
    yield line(f"{headline}{origin}", "bold")
    yield line(f"Diagnosis: {diagnosis.bottleneck}. {diagnosis.reason}")
    if evidence := evidence_phrases(diagnosis):
        yield line(f"While it worked: {', '.join(evidence)}.", "dim")
    yield from map(line, words.job_notes(report))
    if report.gpus:
        yield from (line(), _gpu_table(report))
    yield line()
    yield table(("", "Asked", "Used"), (row[:3] for row in words.job_requests(report)), (0, 1, 2))
    yield from (line(), table(("", ""), _job_figures(report), (0, 1)))
    if hours := report.all_runs_hours:
        yield from (line(), line(words.all_runs(report.all_runs, hours, report.currency), "bold"))
        others = map(words.other_run, report.other_runs)
        yield _unfolded(table(words.OTHER_RUN_HEADERS, others, (0, 1, 2)))
    yield from _advice(report)


def _gpu_table(report: JobReport) -> Table:
    rows = []
    for gpu in report.gpus:
        usage = gpu.usage
        busy = words.percent(usage.mean_busy)
        if usage.mean_busy is None and usage.peak_busy is not None:
            busy = f"peak {usage.peak_busy:.0%}"
        memory = words.gpu_memory(usage, report.job.held)
        rows.append((gpu.name, busy, memory, "never used" if gpu.unused else sparkline(gpu.busy)))
    layers = report.layers
    if layers and (work := layers.series.get("work_per_s")):
        top = max(value or 0 for value in work) or 1
        rows.append((f"{layers.work_unit}/s", "", "", sparkline(work, top)))
    return table(("GPU", "Busy", "Peak memory", "Start to end" if layers else ""), rows, (0, 3))


def _job_figures(report: JobReport) -> Iterator[tuple[str, str]]:
    hours = report.hours
    phases = (
        f"{words.duration(seconds)} {words.PHASE_NAMES[phase]}"
        for phase, seconds in words.phase_seconds(report)
    )
    yield "Wall clock", ", ".join(phases) or words.duration(report.runtime_s)
    parts = ", ".join(f"{words.number(value)} {name}" for name, value in words.hours_parts(hours))
    yield "GPU-hours", f"{words.number(hours.allocated_gpu_hours)}: {parts}".removesuffix(": ")
    if report.energy_kwh is not None:
        yield "GPU energy", f"{words.number(report.energy_kwh)} kWh"
    for work in report.work:
        price = f"{words.money(work.cost)} {report.currency} {words.work_price(work)}"
        yield "Work", f"{work.total:,.0f} {work.unit}, {words.work_rate(work)}, {price}"


def _advice(report: JobReport) -> Iterator[RenderableType]:
    if report.advice:
        yield from (line(), line("What to change", "bold"))
    for rank, advice in enumerate(report.advice, start=1):
        saves = f" (saves up to {words.money(advice.saves_up_to)} {report.currency})"
        yield line(f"{rank}. {advice.title}{saves if advice.saves_up_to else ''}")
        yield Padding.indent(line(advice.detail, "dim"), 3)
    if report.request:
        request = line(f"   {report.request}", "bold")
        request.no_wrap, request.overflow = True, "ignore"  # a break would be pasted with it
        yield from (line(), Group(request))


def usage_parts(report: UsageReport) -> Iterator[RenderableType]:
    query = report.query
    yield line(
        f"{words.usage_title(report)}, {words.moment(query.since)} to {words.moment(query.until)}"
    )
    if not report.rows:
        yield line("No GPU job ran in this period.")
    else:
        yield from (line(words.headline(report.total.hours, report.currency), "bold"), line())
        yield _usage_table(report)
    if report.queues:
        yield line()
        yield table(words.QUEUE_HEADERS, map(words.queue_cells, report.queues), (0,))
    if notes := words.usage_notes(report):
        yield from map(line, ["", *notes])


def _usage_table(report: UsageReport) -> Table:
    headers, rows = words.usage_cells(report)
    columns = {header: list(cells) for header, *cells in zip(headers, *rows, strict=True)}
    columns[headers[0]] = [_short(name, _width() // 3) for name in columns[headers[0]]]
    # A figure that is folded onto two lines cannot be read, so a narrow terminal gets fewer.
    for spare in ("Underused", "Runs", "Freed", "Idle", "Unallocated"):
        if sum(max(map(len, [name, *cells])) + 2 for name, cells in columns.items()) > _width():
            columns.pop(spare, None)
    grid = table(list(columns), zip(*columns.values(), strict=True), (0,))
    grid.rows[-1].style = "bold"
    return grid


def top_parts(report: TopReport) -> Iterator[RenderableType]:
    simulated = " (simulated GPUs)" if report.simulated else ""
    yield line(
        f"{words.moment(report.at)}: {words.plural(report.running_jobs, 'job')} running, "
        f"{report.pending_jobs:,} waiting{simulated}"
    )
    yield line()
    types = (
        (
            one.gpu_type or "(untyped)",
            words.count(one.unallocated_gpus),
            words.count(one.allocated_gpus),
            words.count(one.unavailable_gpus),
            words.count(one.waiting_gpus),
        )
        for one in report.types
    )
    yield table(("GPUs", "Unallocated", "Allocated", "Down", "Waited for"), types, (0,))
    if not report.running_jobs:
        return
    yield line()
    yield line(
        f"Of those allocated, {words.count(report.effective_gpus)} are effective, "
        f"{words.count(report.wasted_gpus)} wasted ({words.money(report.wasted_per_hour)} "
        f"{report.currency} an hour) and {words.count(report.not_measured_gpus)} not measured.",
        "bold",
    )
    jobs = [
        (
            one.job.display_id,
            _short(one.job.user, 12),
            _short(one.job.name, 20),
            words.count(one.job.held.gpus),
            f"{words.percent(mean(one.busy)):>4} {sparkline(one.busy, width=8)}",
            words.duration(report.at - one.job.key.started_at),
            words.money(one.wasted_per_hour),
            one.activity or "",
        )
        for one in report.jobs
    ]
    if jobs:
        yield line()
        headers = ("Job", "User", "Name", "GPUs", "Busy", "Time", "Waste/h", "State")
        yield _unfolded(table(headers, jobs, (0, 1, 2, 4, 7)))
    if len(jobs) < report.running_jobs:
        yield line(
            f"{words.plural(report.running_jobs - len(jobs), 'other job')} not shown.", "dim"
        )
