"""Times as sacct prints them, and as spreadsheets rewrite them."""

import time
from collections.abc import Mapping, Sequence

import polars as pl

from gputrim.common.errors import GputrimError

_SACCT = "%Y-%m-%dT%H:%M:%S"
_CLOCKS = ("%H:%M:%S%.f", "%H:%M", "%I:%M:%S %p", "%I:%M %p")
_PLAIN_DATES = ("%Y-%m-%dT", "%Y-%m-%d ", "%Y/%m/%d ", "%d.%m.%Y ", "%d-%b-%Y ", "%d %b %Y ")
_DAY_OR_MONTH_FIRST = r"^(\d{1,2})[/-](\d{1,2})[/-](\d{2}|\d{4}),? (.*)$"
_SPREADSHEET_DAYS = (30_000, 80_000)  # 1982 to 2119, counted from the end of 1899
_UNIX_EPOCH_DAY = 25_569
_LATEST_S = 2**33


def unix_times(texts: Mapping[str, pl.Series]) -> dict[str, pl.Series]:
    """Null where a cell is no time. One with no zone is in this machine's, as sacct's are."""
    times = {name: _local(_parsed(text, [_SACCT])) for name, text in texts.items()}
    left = {name: text.filter(times[name].is_null()).drop_nulls() for name, text in texts.items()}
    others = pl.concat([pl.Series(dtype=pl.String), *left.values()]).unique()
    if others.is_empty():
        return times
    read = _other_times(others)
    return {
        name: times[name].fill_null(text.replace_strict(others, read, default=None))
        for name, text in texts.items()
    }


def _other_times(texts: pl.Series) -> pl.Series:
    numbers = texts.str.replace(",", ".").cast(pl.Float64, strict=False)
    is_days = numbers.is_between(*_SPREADSHEET_DAYS).all() and (numbers % 1 != 0).any()
    if is_days:
        times = _local(((numbers - _UNIX_EPOCH_DAY) * 86400).round())
    else:
        times = numbers.set(~numbers.is_between(0, _LATEST_S).fill_null(True), None)
    if not times.has_nulls():
        return times
    zoned = texts.str.replace("Z$", "+00:00").str.replace(" ", "T")
    times = times.fill_null(_parsed(zoned, [f"{_SACCT}%.f%#z"]))
    plain = [date + clock for clock in _CLOCKS for date in _PLAIN_DATES]
    return times.fill_null(_local(_parsed(_year_first(texts), plain)))


def _year_first(texts: pl.Series) -> pl.Series:
    """Rewrites 1/31/2027 and 31/1/27. A file in which nothing settles the order is refused."""
    parts = texts.str.extract_groups(_DAY_OR_MONTH_FIRST).struct.unnest().drop_nulls()
    if parts.is_empty():
        return texts
    first, second = parts["1"].cast(pl.Int8), parts["2"].cast(pl.Int8)
    day_first = bool((first > 12).any())
    if day_first == (second > 12).any() and (first != second).any():
        example = texts.filter(texts.str.contains(_DAY_OR_MONTH_FIRST)).min()
        raise GputrimError(
            f"cannot tell the day from the month in {example!r}; save dates as YYYY-MM-DD HH:MM:SS"
        )
    order = "${3}-${2}-${1} ${4}" if day_first else "${3}-${1}-${2} ${4}"
    rewritten = texts.str.replace(_DAY_OR_MONTH_FIRST, order)
    return rewritten.str.replace(r"^(\d\d-\d{1,2}-\d{1,2} )", "20${1}")


def _parsed(texts: pl.Series, formats: Sequence[str]) -> pl.Series:
    seconds = pl.Series(dtype=pl.Float64).extend_constant(None, len(texts))
    for pattern in formats:
        if seconds.has_nulls():
            found = texts.str.to_datetime(pattern, time_unit="ms", strict=False, cache=False)
            read = found.dt.epoch("ms") / 1000
            seconds = seconds.fill_null(
                read.set(~read.is_between(0, _LATEST_S).fill_null(True), None)
            )
    return seconds


def _local(wall_clock_s: pl.Series) -> pl.Series:
    hours = (wall_clock_s // 3600 * 3600).cast(pl.Int64)
    offsets_s = {
        hour: time.mktime((*time.gmtime(hour)[:8], -1)) - hour
        for hour in hours.unique().drop_nulls()
    }
    return wall_clock_s + hours.replace_strict(offsets_s, default=None, return_dtype=pl.Float64)
