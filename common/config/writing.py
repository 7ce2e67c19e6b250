"""Writes gputrim.toml from a dictionary for each section."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

Settings = Mapping[str, Any]


def merged(base: Settings, changes: Settings) -> Settings:
    return {**base} | {
        name: merged(base.get(name, {}), value) if isinstance(value, Mapping) else value
        for name, value in changes.items()
    }


def write_toml(path: Path, settings: Settings) -> None:
    # JSON with " = " between key and value is a TOML inline table.
    lines = (f"{k} = {json.dumps(v, separators=(', ', ' = '))}\n" for k, v in settings.items())
    path.write_text("".join(lines))
