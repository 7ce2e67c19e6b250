"""Durations and sizes, as people type and read them."""

import math
import re

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_MIB = {"k": 1 / 1024, "m": 1, "g": 1024, "t": 1024**2}
_NUMBER = r"(\d{1,12}(?:\.\d{1,12})?)\s*"
_DURATION_PART = re.compile(_NUMBER + r"([smhdw])\s*")
_SIZE = re.compile(_NUMBER + r"([kmgt])(?:i?b)?")


def parse_duration_s(text: str) -> float:
    """Reads "90s", "2h" or "1d 12h"."""
    cleaned = text.strip().lower()
    if not cleaned or _DURATION_PART.sub("", cleaned):
        raise ValueError(f"{text!r} is not a duration; write it like 90s, 15m, 2h or 30d")
    return sum(float(count) * _SECONDS[unit] for count, unit in _DURATION_PART.findall(cleaned))


def parse_size_mib(text: str) -> int:
    """Reads "12G", "12GiB" or "512M" in binary units, as Slurm does, and rounds up."""
    match = _SIZE.fullmatch(text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size; write it like 512M or 12G")
    return math.ceil(float(match[1]) * _MIB[match[2]])


def format_duration(seconds: float) -> str:
    """The two largest units: "45s", "2h 5m", "3d"."""
    whole = round(seconds)
    for large, small in ("dh", "hm", "ms"):
        count, rest = divmod(whole, _SECONDS[large])
        if count:
            rest //= _SECONDS[small]
            return f"{count}{large} {rest}{small}" if rest else f"{count}{large}"
    return f"{whole}s"


def format_size(mib: float) -> str:
    if mib < 1024:
        return f"{mib:.0f} MiB"
    return f"{mib / 1024:.1f}".removesuffix(".0") + " GiB"
