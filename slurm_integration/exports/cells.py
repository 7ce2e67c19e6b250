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


def frame_of(header: Sequence[str], rows: Iterable[tuple[int, Sequence[str]]]) -> pl.DataFrame:
    listed = list(rows)
    positions = used_positions(header)
    return pl.DataFrame(
        {PLACE: [place for place, _ in listed]}
        | {name: [cells[at] for _, cells in listed] for name, at in positions.items()},
        schema={PLACE: pl.UInt32} | dict.fromkeys(positions, pl.String),
    )
