"""What accounting says that jobs used: Jobstats' summaries, and Slurm's own peaks."""

import binascii
import zlib
from typing import Any

import polars as pl
from pydantic_core import from_json

from gputrim.common.records.runs import Origin
from gputrim.common.replay.attempts import CARD
from gputrim.slurm_integration import formats
from gputrim.slurm_integration.exports.cells import PLACE
from gputrim.slurm_integration.exports.typed import mapped

_MIB = 1024**2
_GZIP = 31
_LARGEST_CARD_MIB = 1 << 20
# Slurm samples every 30 s by default, so a short job can read zero whatever it did.
_LONG_ENOUGH_S = 120
_RAW_HOST = pl.Schema({"row": pl.UInt32, "cpu_s": pl.Float64, "bytes": pl.Float64})
_RAW_CARD = pl.Schema(
    {"row": pl.UInt32, "node": pl.String, "gpu_index": pl.String}
    | dict.fromkeys(("mean_busy", "peak_memory_mib", "memory_total_mib"), pl.Float64)
)
_USAGE_COLUMNS = ("TRESUsageInMax", "TRESUsageInAve", "TRESUsageInTot")


def with_jobstats(jobs: pl.DataFrame) -> tuple[pl.DataFrame, int]:
    """Adds `cards` and the host figures, and counts the summaries that could not be decoded."""
    encoded = pl.col("AdminComment").str.extract(r"JS1:([A-Za-z0-9+/=]{8,})")
    summaries = jobs.select("row", encoded).drop_nulls()
    batches = [summaries.clear(), *summaries.iter_slices(20_000)]
    decoded = pl.concat(map(_decoded, batches))
    found = jobs.select("row", "runtime_s").join(
        decoded, on="row", how="left", maintain_order="left"
    )
    figures = found.select(
        "cards",
        origin=pl.when(pl.col("cards").is_not_null()).then(pl.lit(Origin.JOBSTATS.value)),
        mean_cpu_cores=_within(pl.col("cpu_s") / pl.col("runtime_s"), 1e7),
        peak_host_memory_mib=_within(pl.col("bytes") / _MIB, 1e12).ceil().cast(pl.Int64),
    )
    return jobs.drop("AdminComment").hstack(figures), len(summaries) - len(decoded)


def _decoded(summaries: pl.DataFrame) -> pl.DataFrame:
    cards: list[tuple[Any, ...]] = []
    hosts = []
    for row, text in summaries.rows():
        try:
            nodes = from_json(zlib.decompress(binascii.a2b_base64(text), _GZIP))["nodes"]
            found = _cards(row, nodes)
            hosts.append((row, _total(nodes, "total_time"), _total(nodes, "used_memory")))
            cards += found
        except (ValueError, zlib.error, KeyError, TypeError, AttributeError, OverflowError):
            continue
    by_card = pl.DataFrame(cards, _RAW_CARD, orient="row", strict=False).with_columns(
        _within(pl.col("mean_busy") / 100, 1),
        _within(pl.col("peak_memory_mib") / _MIB, _LARGEST_CARD_MIB).ceil(),
        _within(pl.col("memory_total_mib") / _MIB, _LARGEST_CARD_MIB).ceil(),
        pl.col("gpu_index").cast(pl.Int64, strict=False).fill_null(0),
    )
    by_job = by_card.group_by("row").agg(cards=pl.struct(list(CARD.to_schema())).cast(CARD))
    return pl.DataFrame(hosts, _RAW_HOST, orient="row").join(by_job, on="row", how="left")


def _cards(row: int, nodes: dict[str, Any]) -> list[tuple[Any, ...]]:
    cards = []
    for name, node in nodes.items():
        busy = node.get("gpu_utilization") or {}
        used = node.get("gpu_used_memory") or {}
        total = node.get("gpu_total_memory") or {}
        for card in total | used | busy:
            figures = (busy.get(card), used.get(card), total.get(card))
            cards.append((row, name, card, *(f if f is None else float(f) for f in figures)))
    return cards


def _total(nodes: dict[str, Any], name: str) -> float | None:
    values = [node.get(name) for node in nodes.values()]
    return None if None in values else float(sum(values))


def _within(value: pl.Expr, most: float) -> pl.Expr:
    return pl.when(value.is_between(0, most)).then(value)


def has_usage(rows: pl.DataFrame) -> pl.Expr:
    present = [pl.col(name).is_not_null() for name in (*_USAGE_COLUMNS, "MaxRSS") if name in rows]
    return pl.any_horizontal(pl.lit(False), *present)


def step_figures(steps: pl.DataFrame) -> pl.DataFrame:
    """Of each step: one task's peaks, each summed over that task's GPUs."""

    def figure(name: str) -> pl.Series:
        lists = (pl.lit(",") + pl.col(column) for column in _USAGE_COLUMNS)
        rests = (items.str.splitn(f",{name}=", 2).struct[1] for items in lists)
        return steps.select(pl.coalesce(rests).str.splitn(",", 2).struct[0]).to_series()

    return steps.select(
        *(PLACE, "Cluster", "id", "step", "Start", "NTasks"),
        percent=figure("gres/gpuutil").cast(pl.Float64, strict=False),
        gpu_mib=_sizes_mib(figure("gres/gpumem")),
        host_mib=_sizes_mib(figure("mem").fill_null(steps["MaxRSS"])),
    )


def _sizes_mib(texts: pl.Series) -> pl.Series:
    """In usage, a bare number is bytes."""

    def unit_mib(unit: str) -> float:
        return (formats.parse_memory_mib(f"{_MIB}{unit}", bare_unit_mib=1 / _MIB) or 0) / _MIB

    numbers = texts.str.strip_chars_end("KMGTP").cast(pl.Float64, strict=False)
    units = mapped(texts.str.strip_chars_start("0123456789."), unit_mib, pl.Float64())
    return (numbers * units).ceil().cast(pl.Int64, strict=False)


def with_peaks(jobs: pl.DataFrame, steps: pl.DataFrame) -> pl.DataFrame:
    """Adds Slurm's peaks for one card, where Jobstats says nothing. Steps name their job's row."""
    steps = steps.join(jobs.select("row", "gpus", "nodes"), on="row")
    gpus, percent = pl.col("gpus").clip(1), pl.col("percent")
    is_script = pl.col("step").is_in(["", "batch", "extern", "interactive"])
    tasks = pl.when(is_script).then(1).otherwise("NTasks")
    cards_of_task = (
        pl.when(pl.col("step") == "")
        .then(gpus)
        .when(is_script)
        .then(gpus / pl.col("nodes"))
        # With the number of tasks unknown, suppose the fewest cards that explain the reading.
        .otherwise(
            pl.coalesce(gpus / tasks.clip(pl.col("nodes")), (percent / 100).ceil().clip(1, gpus), 1)
        )
        .clip(1)
    )
    host_mib = pl.col("host_mib") * tasks
    peaks = steps.group_by("row").agg(
        peak_busy=(_within(percent / 100 / gpus, 1) * gpus / cards_of_task).clip(0, 1).max(),
        peak_gpu_memory_mib=_within(pl.col("gpu_mib") / cards_of_task, _LARGEST_CARD_MIB)
        .max()
        .ceil()
        .cast(pl.Int64),
        sacct_host_mib=pl.when(tasks.is_not_null().all()).then(host_mib.max()),
    )
    found = jobs.select("row").join(peaks, on="row", how="left", maintain_order="left")
    jobs = jobs.hstack(found.drop("row"))
    busy, memory_mib = pl.col("peak_busy"), pl.col("peak_gpu_memory_mib")
    # Unsupported cards and MIG slices read zero. Believe a zero only beside like cards that do not.
    collects = (busy > 0).any().over("partition", "gpu_type") & (
        pl.col("runtime_s") >= _LONG_ENOUGH_S
    )
    collects &= ~pl.col("gpu_type").fill_null("").str.contains(r"\dg\.\d+gb")
    usable = pl.col("origin").is_null() & (pl.col("gpus") > 0)
    jobs = jobs.with_columns(
        pl.when(usable & ((busy > 0) | collects)).then(busy),
        pl.when(usable & ((memory_mib > 0) | (collects & (busy == 0)))).then(memory_mib),
        pl.coalesce("peak_host_memory_mib", pl.col("sacct_host_mib").replace(0, None)),
    )
    known = busy.is_not_null() | memory_mib.is_not_null()
    return jobs.with_columns(
        origin=pl.coalesce("origin", pl.when(known).then(pl.lit(Origin.SACCT.value)))
    )
