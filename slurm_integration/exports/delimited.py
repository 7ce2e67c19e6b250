"""`sacct -P` and `-p`, with any delimiter, as sacct wrote them or as a spreadsheet saved them.

sacct quotes nothing, so a job name or a submit line may hold the delimiter or a newline. Lines with
the right number of cells are split all at once; the few others are pieced together one by one.
"""

import csv
import re
from collections.abc import Iterator, Sequence

import polars as pl

from gputrim.slurm_integration.exports import columns
from gputrim.slurm_integration.exports.cells import PLACE, Cells, frame_of, tidy, used_positions

_TEXT = pl.col("text")
_DEFAULT_WIDTH = 10  # a table that was turned into this form keeps headings such as "TimelimitR"
_UNIT_SEPARATOR = "\x1f"
_TRES_ITEM = re.compile(r"([a-z][\w/:.\-]*)=\S*")
_MOST_LINES_IN_A_ROW = 500


def read_delimited(header_line: str, delimiter: str, batches: list[pl.DataFrame]) -> Cells:
    """Empties `batches` as it goes."""
    if "," not in delimiter and header_line.endswith(","):
        # A spreadsheet cut each line at its commas, and saved them padded to the longest.
        header_line = header_line.rstrip(",")
        batches[:] = [lines.with_columns(_TEXT.str.strip_chars_end(",")) for lines in batches]
    headings = [heading.strip(' "') for heading in header_line.split(delimiter)]
    header = [columns.canonical(name, cut=len(name) == _DEFAULT_WIDTH) for name in headings]
    without_header = pl.when(header_line != _TEXT).then(_TEXT).otherwise(pl.lit(""))
    batches[:] = [lines.with_columns(without_header) for lines in batches]
    if unquoted := _unquoted(pl.concat(batches), delimiter, len(header)):
        batches[:], delimiter = unquoted, _UNIT_SEPARATOR

    spare = _TEXT.str.count_matches(delimiter, literal=True).cast(pl.Int64) + 1 - len(header)
    # Beside a short line, the right number of cells may be chance.
    is_short = (pl.col("spare") < 0) & (_TEXT != "")
    beside_short = is_short.shift(1, fill_value=False) | is_short.shift(-1, fill_value=False)
    is_whole = (pl.col("spare") == 0) & ~beside_short
    wanted = {name: _TEXT.struct[at] for name, at in used_positions(header).items()}
    rows, ragged = [], []
    while batches:
        lines = batches.pop(0).with_columns(spare=spare).with_columns(whole=is_whole)
        split = lines.filter("whole").select(PLACE, _TEXT.str.splitn(delimiter, len(header)))
        rows.append(tidy(split.select(PLACE, **wanted)))
        ragged += lines.filter(~pl.col("whole")).select(PLACE, "text").rows()
    mender = _Mender(header, delimiter)
    mender.mend(ragged)
    rows.append(frame_of(header, mender.rows))
    return Cells(mender.with_spills(pl.concat(rows)), problems=mender.problems)


def _unquoted(lines: pl.DataFrame, delimiter: str, width: int) -> list[pl.DataFrame]:
    """The rows with their CSV quoting undone, if they have any."""
    edge = re.escape(delimiter)
    if len(delimiter) > 1 or not lines["text"].str.contains(f'(^|{edge})"').any():
        return []
    first = lines[PLACE][0]

    def rows() -> Iterator[tuple[int, str]]:
        text = (f"{line}\n" for line in lines["text"])
        reader, place = csv.reader(text, delimiter=delimiter, strict=True), first
        for cells in reader:
            spans_lines = first + reader.line_num > place + 1
            if spans_lines and any(cell.count(delimiter) >= width - 1 for cell in cells):
                raise csv.Error("a quote swallowed whole rows")
            yield place, _UNIT_SEPARATOR.join(cells)
            place = first + reader.line_num

    try:
        return list(pl.DataFrame(rows(), lines.schema, orient="row").iter_slices(50_000))
    except csv.Error:
        return []  # the quotes are part of what a user typed


class _Mender:
    """Makes rows of the lines that have too many or too few delimiters."""

    def __init__(self, header: Sequence[str], delimiter: str) -> None:
        self.rows: list[tuple[int, Sequence[str]]] = []
        self.problems: dict[int, str] = {}
        self._spills: list[tuple[int, str]] = []  # further lines of a row's first or last cell
        self._header = header
        self._delimiter = delimiter
        self._shapes = [columns.shape(name).fullmatch for name in header]
        open_ended = columns.FREE_TEXT | (columns.COMMA_LISTS if delimiter == "," else set())
        self._may_hold_delimiter = [name in open_ended for name in header]
        telling = [at for at, name in enumerate(header) if name in columns.IDS + columns.TIMES]
        self._telling = telling[0] if telling else 0
        edges = (name for name in (header[-1], header[0]) if name in columns.FREE_TEXT)
        self._spilling = next(edges, None)

    def mend(self, lines: Sequence[tuple[int, str]]) -> None:
        at = 0
        while at < len(lines):
            place, text = lines[at]
            taken = 1
            if text.strip(self._delimiter + ' "\t'):
                taken = self._take_row(lines, at) or self._set_aside(place, text)
            at += taken

    def with_spills(self, rows: pl.DataFrame) -> pl.DataFrame:
        """A stray line belongs to the row beside it, if that has text for it to continue."""
        name = self._spilling
        if not self._spills or name not in rows.columns:
            return rows
        is_tail = name == self._header[-1]
        spills = pl.DataFrame(self._spills, {"at": pl.UInt32, "more": pl.String}, orient="row")
        spills = spills.join_asof(
            rows.select(PLACE, name).sort(PLACE),
            left_on="at",
            right_on=PLACE,
            strategy="backward" if is_tail else "forward",
        )
        for place in spills.filter(pl.col(name).fill_null("") == "")["at"]:
            self.problems[place] = "it is not a row of the table"
        more = spills.filter(pl.col(name) != "").group_by(PLACE).agg(pl.col("more").str.join("\n"))
        pieces = (name, "more") if is_tail else ("more", name)
        joined = pl.concat_str(pieces, separator="\n", ignore_nulls=True).alias(name)
        texts = rows.select(PLACE, name).join(more, on=PLACE, how="left", maintain_order="left")
        return rows.with_columns(texts.select(joined).to_series())

    def _take_row(self, lines: Sequence[tuple[int, str]], at: int) -> int:
        """Adds the row that starts on this line, and counts its lines: 0 if there is none."""
        place, text = lines[at]
        if self._telling == 0 and not self._starts_row(text):
            return 0
        for taken in range(1, _MOST_LINES_IN_A_ROW):
            if cells := self._fit(self._split(text)):
                self.rows.append((place, cells))
                return taken
            if at + taken == len(lines):
                break
            next_place, next_text = lines[at + taken]
            if next_place != place + taken or self._starts_row(next_text):
                break
            text += "\n" + next_text
        return 0

    def _set_aside(self, place: int, text: str) -> int:
        cells = self._split(text)
        if len(cells) == len(self._header):
            self.rows.append(
                (place, cells)
            )  # its odd cell will be named, if it is one that matters
        elif self._spilling and not self._starts_row(text):
            self._spills.append((place, text))
        else:
            count = len(cells)
            self.problems[place] = f"it has {count} cells where the header has {len(self._header)}"
        return 1

    def _starts_row(self, text: str) -> bool:
        cells = text.split(self._delimiter, self._telling + 1)[: self._telling + 1]
        return (
            len(cells) > self._telling
            and cells[-1][:1].isdigit()
            and all(fits(cell) for fits, cell in zip(self._shapes, cells, strict=False))
        )

    def _split(self, text: str) -> list[str]:
        pieces = text.split(self._delimiter)
        return _with_tres_whole(pieces) if self._delimiter == "," else pieces

    def _fit(self, pieces: Sequence[str]) -> list[str] | None:
        """Gives each column a cell of its shape. Spare pieces go to the last text that can."""
        spare = len(pieces) - len(self._header)
        if spare < 0:
            return None
        # For each column, the numbers of spare pieces that the columns before it may have taken.
        feasible = [[spare]]
        for at in reversed(range(len(self._header))):
            after = feasible[-1]
            options = range(after[-1] + 1) if self._may_hold_delimiter[at] else after
            fitting = [taken for taken in options if self._shapes[at](pieces[at + taken])]
            if not fitting:
                return None
            feasible.append(fitting)
        if feasible.pop()[0] != 0:
            return None
        cells, taken = [], 0
        for at, after in enumerate(reversed(feasible)):
            until = next(count for count in after if count >= taken)
            cells.append(self._delimiter.join(pieces[at + taken : at + until + 1]))
            taken = until
        return cells


def _with_tres_whole(pieces: Sequence[str]) -> list[str]:
    """Puts "cpu=1" and "mem=4G" together again. A name that comes twice starts the next list."""
    cells: list[str] = []
    names: set[str] = set()
    for piece in pieces:
        item = _TRES_ITEM.fullmatch(piece)
        if item and names and item[1] not in names and "vmem" not in names:
            cells[-1] += f",{piece}"
            names.add(item[1])
        else:
            cells.append(piece)
            names = {item[1]} if item else set()
    return cells
