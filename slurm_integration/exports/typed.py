"""Text cells as typed values. A row with a cell that cannot be read is named and left out."""

import re
from collections.abc import Callable
from dataclasses import astuple
from typing import Any

import polars as pl

from gputrim.common.errors import GputrimError
from gputrim.slurm_integration import formats
from gputrim.slurm_integration.exports.cells import PLACE, Cells
from gputrim.slurm_integration.exports.columns import IDS, TIMES, shape
from gputrim.slurm_integration.exports.times import unix_times

_TRES = pl.Schema(
    {
        "gpus": pl.Int64,
        "shards": pl.Int64,
        "gpu_type": pl.String,
        "cpus": pl.Int64,
        "host_memory_mib": pl.Int64,
        "nodes": pl.Int64,
    }
)
_COUNTS = ("ElapsedRaw", "TimelimitRaw", "NNodes", "AllocNodes", "NCPUS", "AllocCPUS", "NTasks")
_COUNT = re.compile(r"(\d{1,3}(?:[,. \xa0']\d{3})+|\d{1,15})(?:[.,]0{1,2})?")
_GRES = re.compile(r"gpu(?::([^:,(]*[^\d:,(][^:,(]*))?(?::(\d+))?")


def typed(cells: Cells, rows: pl.DataFrame) -> pl.DataFrame:
    """`rows` are jobs or steps from `cells`, whose `problems` this adds to."""
    tres = next((name for name in ("AllocTRES", "AllocGRES", "ReqTRES") if name in rows), None)
    parsers: dict[str, tuple[Callable[[str], Any], pl.DataType]] = {
        "State": (lambda text: formats.parse_state(text).value, pl.String()),
        "Elapsed": (formats.parse_duration_s, pl.Int64()),
        "Timelimit": (formats.parse_duration_s, pl.Int64()),
    } | dict.fromkeys(_COUNTS, (_count, pl.Int64()))
    if tres:
        parsers[tres] = (_gres if tres == "AllocGRES" else _tres, pl.Struct(_TRES))
    texts = {name: _without_unset(rows[name]) for name in (*TIMES, *parsers) if name in rows}
    values = unix_times({name: texts[name] for name in TIMES if name in texts})
    values |= {name: mapped(texts[name], *parsers[name]) for name in parsers if name in texts}
    for name in set(IDS).intersection(rows.columns):
        texts[name] = rows[name].fill_null("")
        is_id = texts[name].str.contains(f"^(?:{shape(name).pattern})$")
        values[name] = texts[name].set(~is_id, None)

    broken: set[int] = set()
    for name, value in sorted(values.items()):
        bad = texts[name].is_not_null() & value.is_null()
        for place, text in zip(rows[PLACE].filter(bad), texts[name].filter(bad), strict=True):
            if name == tres and text.endswith("+"):
                raise GputrimError(
                    f"{name} is cut short on line {place} ({text!r}); "
                    f"export with sacct -P, or widen it with -o {name}%200"
                )
            cells.problems.setdefault(place, f"{name} cannot be {text[:40]!r}")
            broken.add(place)
    rows = rows.with_columns(**values).filter(~pl.col(PLACE).is_in(list(broken)))
    if tres:
        return rows.unnest(tres)
    return rows.with_columns(pl.lit(None, kind).alias(name) for name, kind in _TRES.items())


def mapped(texts: pl.Series, parse: Callable[[str], Any], kind: pl.DataType) -> pl.Series:
    """Parses each distinct text once. What cannot be parsed is null."""

    def or_none(text: str) -> Any:
        try:
            return parse(text)
        except ValueError:
            return None

    distinct = texts.drop_nulls().unique()
    parsed = pl.Series([or_none(text) for text in distinct], dtype=kind, strict=False)
    places = pl.int_range(len(distinct), dtype=pl.UInt32, eager=True)
    return parsed.gather(
        texts.replace_strict(distinct, places, default=None, return_dtype=pl.UInt32)
    )


def _without_unset(texts: pl.Series) -> pl.Series:
    lower = texts.str.slice(0, 16).str.to_lowercase()
    # A narrow column shows "Partition_Limit" as "Partition_" or "Partition+".
    unset = lower.is_in(list(formats.NO_VALUE)) | lower.str.starts_with("partition")
    return texts.set(unset.fill_null(False), None)


def _count(text: str) -> int:
    if match := _COUNT.fullmatch(text):
        return int(re.sub(r"\D", "", match[1]))
    return formats.parse_count(text)


def _tres(text: str) -> dict[str, Any]:
    if text.endswith("+"):
        raise ValueError("cut short")
    return dict(zip(_TRES, astuple(formats.parse_tres(text)), strict=True))


def _gres(text: str) -> dict[str, Any]:
    """AllocGRES, which releases before 20.11 have: "gpu:a100:2"."""
    items = (f"gres/gpu:{kind}={count or 1}" for kind, count in _GRES.findall(text))
    return _tres(",".join(items).replace(":=", "="))
