"""sacct's default table: a header, a ruler of dashes, and cells padded to its widths."""

import re

import polars as pl

from gputrim.slurm_integration.exports import columns
from gputrim.slurm_integration.exports.cells import PLACE, Cells, frame_of, tidy, used_positions

_TEXT = pl.col("text")


def read_fixed_width(header_line: str, ruler: str, lines: pl.DataFrame) -> Cells:
    spans = [slice(*dashes.span()) for dashes in re.finditer("-+", ruler)]
    headings = [header_line[span] for span in spans]
    header = [columns.canonical(heading, cut=" " not in heading) for heading in headings]
    width = spans[-1].stop
    lines = _rejoined(lines, width).filter(
        ~_TEXT.str.strip_chars().is_in(["", header_line.strip(), ruler.strip()])
    )
    # sacct pads by bytes, so a row with other than ASCII in it is cut by bytes too.
    by_bytes = (_TEXT.str.len_bytes() > _TEXT.str.len_chars()) & ~_fits_ruler(spans)
    wide = frame_of(
        header,
        (
            (place, [text.encode()[span].decode(errors="replace") for span in spans])
            for place, text in lines.filter(by_bytes).iter_rows()
        ),
    )
    cells = {
        name: _TEXT.str.slice(spans[at].start, spans[at].stop - spans[at].start)
        for name, at in used_positions(header).items()
    }
    plain = tidy(lines.filter(_fits_ruler(spans)).select(PLACE, **cells))
    askew = lines.filter(~by_bytes & ~_fits_ruler(spans))[PLACE]
    problems = dict.fromkeys(askew, "its cells do not line up with the header")
    return Cells(pl.concat([plain, wide]), problems=problems)


def _fits_ruler(spans: list[slice]) -> pl.Expr:
    return pl.all_horizontal(_TEXT.str.slice(span.stop, 1).is_in([" ", ""]) for span in spans)


def _rejoined(lines: pl.DataFrame, width: int) -> pl.DataFrame:
    """A newline in a cell leaves short lines that add up to one full row."""
    is_short = _TEXT.str.len_bytes() < width
    pieces: list[str] = []
    rows: list[tuple[int, str]] = []
    previous = 0
    for place, text in lines.filter(is_short).iter_rows():
        if place != previous + 1 or len("\n".join([*pieces, text]).encode()) > width + 1:
            pieces = []
        pieces.append(text)
        rows.append((place, text))
        previous = place
        if len(("\n".join(pieces)).encode()) == width + 1:
            rows[-len(pieces) :] = [(place + 1 - len(pieces), "\n".join(pieces))]
            pieces = []
    return pl.concat([lines.filter(~is_short), pl.DataFrame(rows, lines.schema, orient="row")])
