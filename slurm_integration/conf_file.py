"""Reads slurm.conf from disk, for what must be known while no controller answers."""

import re
from collections.abc import Iterator
from pathlib import Path

from gputrim.common.errors import GputrimError

_COMMENT = re.compile(r"(?<!\\)#.*")
_INCLUDE = re.compile(r"include\s+(.+)", re.IGNORECASE)
_SETTING = re.compile(r'(\w+)\s*=\s*(?:"([^"]*)"|(\S*))')
_MAX_DEPTH = 10


def read_settings(path: Path) -> dict[str, list[str]]:
    """Every value of each setting, by its lower-case name, with included files read in place."""
    settings: dict[str, list[str]] = {}
    for line in _lines(path, path.parent, settings, depth=0):
        for name, quoted, plain in _SETTING.findall(line):
            settings.setdefault(name.lower(), []).append(quoted or plain)
    return settings


def read_lines(path: Path) -> list[dict[str, str]]:
    """The settings of each line, for a file such as gres.conf in which a line is a record."""
    found = map(_SETTING.findall, _lines(path, path.parent, {}, depth=0))
    return [{name.lower(): quoted or plain for name, quoted, plain in line} for line in found]


def _lines(path: Path, base: Path, settings: dict[str, list[str]], depth: int) -> Iterator[str]:
    if depth > _MAX_DEPTH:
        raise GputrimError(f"{path} includes itself")
    try:
        text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    except OSError as error:
        raise GputrimError(f"cannot read {path}: {error.strerror}") from error
    if "\0" in text:
        raise GputrimError(f"{path} is not a text file that Slurm could read")
    for line in re.sub(r"\\\s*\n", "", _COMMENT.sub("", text)).splitlines():
        if included := _INCLUDE.fullmatch(line.strip()):
            name = included[1].replace("%c", settings.get("clustername", [""])[-1].lower())
            yield from _lines(base / name, base, settings, depth + 1)
        else:
            yield line
