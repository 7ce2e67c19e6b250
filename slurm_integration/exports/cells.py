"""A history as text cells, whichever way it was exported."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import polars as pl

from gputrim.slurm_integration.exports.columns import USED

PLACE = "place"


@dataclass(slots=True)
class Cells:
    """`rows` has a text column for each used column of the export, and the row's `PLACE`."""

    rows: pl.DataFrame
    place_name: str = "line"
    problems: dict[int, str] = field(default_factory=dict)  # why the row at a place is left out


def used_positions(header: Sequence[str]) -> dict[str, int]:
    return {name: header.index(name) for name in USED if name in header}


def tidy(rows: pl.DataFrame) -> pl.DataFrame:
    """Without padding or empty rows, and with null for an empty cell."""
    stripped = pl.col(pl.String).str.strip_chars()
    rows = rows.with_columns(stripped).with_columns(
        pl.when(pl.col(pl.String) != "").then(pl.col(pl.String))
    )
    return rows.filter(pl.any_horizontal(pl.col(pl.String).is_not_null()))


def frame_of(header: Sequence[str], rows: Iterable[tuple[int, Sequence[str]]]) -> pl.DataFrame:
    listed = list(rows)
    positions = used_positions(header)
    frame = pl.DataFrame(
        {PLACE: [place for place, _ in listed]}
        | {name: [cells[at] for _, cells in listed] for name, at in positions.items()},
        schema={PLACE: pl.UInt32} | dict.fromkeys(positions, pl.String),
    )
    return tidy(frame)
