"""Where a history comes from, and which form it has."""

import gzip
import io
import itertools
import re
import sys
import zlib
from pathlib import Path
from typing import TextIO, cast

import polars as pl

from gputrim.common.config.slurm import SlurmSettings
from gputrim.common.errors import GputrimError
from gputrim.slurm_integration.commands import SlurmCommands
from gputrim.slurm_integration.exports import columns
from gputrim.slurm_integration.exports.cells import PLACE, Cells
from gputrim.slurm_integration.exports.delimited import read_delimited
from gputrim.slurm_integration.exports.fixed_width import read_fixed_width
from gputrim.slurm_integration.exports.json_export import read_json

FIELDS = (
    "JobID,JobIDRaw,User,Account,Partition,QOS,JobName,State,Submit,Eligible,Start,End,ElapsedRaw,"
    "TimelimitRaw,AllocTRES,NTasks,TRESUsageInMax,AdminComment,WorkDir,SubmitLine"
)
EXPORT_HINT = f"export with: sacct -a -D -P -S now-90days -o {FIELDS}"

_LIVE_TIMEOUT_S = 1800
_CHUNK_CHARACTERS = 1 << 24
_MOST_TITLE_LINES = 50
_GZIP_MAGIC = b"\x1f\x8b"
_RULER = re.compile(r"-+( -+)* *")
_DELIMITER = re.compile(r"""[^\w"' ]+""")


def read_live(settings: SlurmSettings, days: int) -> Cells:
    slurm = SlurmCommands(settings.bin_dir, settings.conf, _LIVE_TIMEOUT_S)
    window = f"--starttime=now-{days}days"
    options = ("--allusers", "--duplicates", "--parsable2", "--delimiter=\x1f", window)
    return _read(io.StringIO(slurm.run("sacct", *options, f"--format={FIELDS}")), "sacct's answer")


def read_file(path: Path) -> Cells:
    """The path "-" is standard input."""
    from_stdin = path == Path("-")
    name = "standard input" if from_stdin else str(path)
    try:
        with cast(io.BufferedReader, sys.stdin.buffer) if from_stdin else path.open("rb") as raw:
            packed = raw.peek(2).startswith(_GZIP_MAGIC)
            stream = gzip.GzipFile(fileobj=raw) if packed else raw
            return _read(io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace"), name)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise GputrimError(f"{name} is a damaged gzip file: {error}") from error
    except OSError as error:
        raise GputrimError(f"cannot read {name}: {error.strerror}") from error


def _read(text: TextIO, name: str) -> Cells:
    for number, line in enumerate(itertools.islice(text, _MOST_TITLE_LINES), 1):
        if line.lstrip().startswith("{"):
            return read_json(line + text.read(), name)
        header = line.rstrip("\n")
        delimiters = _DELIMITER.findall(header)
        delimiter = max(delimiters, key=delimiters.count, default=None)
        headings = {columns.canonical(cell.strip('"')) for cell in header.split(delimiter)}
        if len(headings.intersection(columns.USED)) < 2 or "sacct " in header:
            continue
        if delimiter:
            return read_delimited(header, delimiter, _lines(text, number + 1))
        if _RULER.fullmatch(ruler := text.readline().rstrip("\n")):
            return read_fixed_width(header, ruler, pl.concat(_lines(text, number + 2)))
    raise GputrimError(
        f"{name} has no header line with sacct's column names, or is not UTF-8; {EXPORT_HINT}"
    )


def _lines(text: TextIO, number: int) -> list[pl.DataFrame]:
    """Numbered lines, in batches that can each be let go once they are split into cells."""
    batches: list[pl.DataFrame] = []
    while (chunk := text.read(_CHUNK_CHARACTERS) + text.readline()) or not batches:
        lines = pl.DataFrame({"text": chunk.removesuffix("\n").split("\n")})
        batches.append(lines.with_row_index(PLACE, offset=number))
        number += len(lines)
    return batches
